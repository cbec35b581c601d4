//! Logic gates as clauses of a SAT solver.
//!
//! Operators cannot take a context, so each thread has one circuit that they all add to.

use std::cell::RefCell;
use std::ops::{BitAnd, BitOr, BitXor, Not};

use batsat::{BasicSolver, Lit, SolverInterface, lbool};
use rustc_hash::FxHashMap;

/// A truth value that may depend on the inputs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Bit {
    /// It does not.
    Known(bool),
    /// The output of a gate, or an input.
    Wire(Lit),
}

use Bit::{Known, Wire};

#[derive(Default)]
struct Circuit {
    solver: BasicSolver,
    /// Each choice by its condition and its two sides, so that equal gates are one.
    gates: FxHashMap<[Option<(bool, u32)>; 3], Lit>,
    /// The carry or borrow out of every sum and difference so far.
    wraps: Vec<Bit>,
}

thread_local! {
    static CIRCUIT: RefCell<Circuit> = RefCell::default();
}

impl Circuit {
    fn wire(&mut self) -> Lit {
        Lit::new(self.solver.new_var_default(), true)
    }

    fn require_one_of(&mut self, bits: &[Bit]) {
        if !bits.contains(&Known(true)) {
            let wires =
                bits.iter().filter_map(|bit| if let Wire(lit) = bit { Some(*lit) } else { None });
            self.solver.add_clause_reuse(&mut wires.collect());
        }
    }

    /// The one kind of gate.
    fn choice(&mut self, condition: Bit, then: Bit, otherwise: Bit) -> Bit {
        let name = |bit| match bit {
            Known(value) => value.then_some((false, u32::MAX)),
            Wire(lit) => Some((lit.sign(), lit.var().idx())),
        };
        let key = [condition, then, otherwise].map(name);
        if let Some(&made) = self.gates.get(&key) {
            return Wire(made);
        }
        let wire = self.wire();
        self.gates.insert(key, wire);
        for (out, then, otherwise) in
            [(Wire(wire), then, otherwise), (Wire(!wire), !then, !otherwise)]
        {
            self.require_one_of(&[!condition, !then, out]);
            self.require_one_of(&[condition, !otherwise, out]);
            // This follows from the two above, and lets the solver see it without a guess.
            self.require_one_of(&[!then, !otherwise, out]);
        }
        Wire(wire)
    }
}

impl Bit {
    pub(super) fn input() -> Bit {
        Wire(CIRCUIT.with_borrow_mut(Circuit::wire))
    }

    /// `then` if this holds, else `otherwise`.
    pub fn choose(self, then: Bit, otherwise: Bit) -> Bit {
        match (self, then, otherwise) {
            (Known(true), ..) => then,
            (Known(false), ..) => otherwise,
            _ if then == otherwise => then,
            (_, Known(true), Known(false)) => self,
            (_, Known(false), Known(true)) => !self,
            _ => CIRCUIT.with_borrow_mut(|circuit| circuit.choice(self, then, otherwise)),
        }
    }

    /// Whether `other` holds wherever this does.
    pub fn implies(self, other: Bit) -> Bit {
        !self | other
    }

    /// Its value in the solution that was last found.
    pub(super) fn value(self) -> bool {
        match self {
            Known(value) => value,
            Wire(lit) => {
                CIRCUIT.with_borrow(|circuit| circuit.solver.value_lit(lit) == lbool::TRUE)
            }
        }
    }
}

pub(super) fn clear() {
    CIRCUIT.take();
}

pub(super) fn note_wrap(wrapped: Bit) {
    CIRCUIT.with_borrow_mut(|circuit| circuit.wraps.push(wrapped));
}

/// Whether any sum or difference has wrapped.
pub(super) fn any_wrap() -> Bit {
    let wraps = CIRCUIT.with_borrow(|circuit| circuit.wraps.clone());
    wraps.into_iter().fold(Known(false), Bit::bitor)
}

/// Whether some input makes `goal` hold.
pub(super) fn can_hold(goal: Bit) -> bool {
    CIRCUIT.with_borrow_mut(|circuit| {
        let answer = match goal {
            Known(false) => lbool::FALSE,
            Known(true) => circuit.solver.solve_limited(&[]),
            Wire(lit) => circuit.solver.solve_limited(&[lit]),
        };
        assert!(answer != lbool::UNDEF, "the solver has no budget to run out of");
        answer == lbool::TRUE
    })
}

impl From<bool> for Bit {
    fn from(value: bool) -> Bit {
        Known(value)
    }
}

impl Not for Bit {
    type Output = Bit;
    fn not(self) -> Bit {
        match self {
            Known(value) => Known(!value),
            Wire(lit) => Wire(!lit),
        }
    }
}

impl BitAnd for Bit {
    type Output = Bit;
    fn bitand(self, other: Bit) -> Bit {
        self.choose(other, Known(false))
    }
}

impl BitOr for Bit {
    type Output = Bit;
    fn bitor(self, other: Bit) -> Bit {
        self.choose(Known(true), other)
    }
}

impl BitXor for Bit {
    type Output = Bit;
    fn bitxor(self, other: Bit) -> Bit {
        self.choose(!other, other)
    }
}
