//! Decides a claim about 64-bit arithmetic for every input.
//!
//! The product's arithmetic is generic over [`Word`](allocheck_model::word::Word). Run on [`Symbol`]s it
//! builds a circuit, and a SAT solver looks for an input at which the claim is false or at which any
//! sum or difference wraps. If there is none, the claim is proved.

mod circuit;
mod symbol;

pub use circuit::Bit;
pub use symbol::Symbol;

/// A claim's inputs, and what it assumes of them.
pub struct Given {
    inputs: Vec<(&'static str, Symbol)>,
    assumed: Bit,
    /// When a counterexample is tried again, its values.
    fixed: Option<Vec<(&'static str, u64)>>,
}

impl Given {
    /// Any 64-bit value.
    pub fn any(&mut self, name: &'static str) -> Symbol {
        let value = self.fixed.as_ref().map(|values| values[self.inputs.len()].1.into());
        let symbol = value.unwrap_or_else(Symbol::input);
        self.inputs.push((name, symbol));
        symbol
    }

    /// Leaves out the inputs at which `condition` is false.
    pub fn assume(&mut self, condition: Bit) {
        self.assumed = self.assumed & condition;
    }
}

/// Inputs that meet a claim's assumptions and break it.
#[derive(Debug, PartialEq, Eq)]
pub struct Counterexample {
    /// Each input's name and value.
    pub inputs: Vec<(&'static str, u64)>,
    /// Whether a sum or a difference wraps there.
    pub wraps: bool,
}

/// Builds a claim's circuit, and returns its inputs and the bit that says that it is broken.
fn build(
    claim: &dyn Fn(&mut Given) -> Bit,
    fixed: Option<Vec<(&'static str, u64)>>,
) -> (Given, Bit) {
    circuit::clear();
    let mut given = Given { inputs: Vec::new(), assumed: true.into(), fixed };
    let holds = claim(&mut given);
    let broken = given.assumed & (!holds | circuit::any_wrap());
    (given, broken)
}

/// Proves that a claim holds, with no wrap, at every input that it assumes.
///
/// # Panics
/// If no input meets the assumptions, so that anything could be proved.
pub fn prove(claim: impl Fn(&mut Given) -> Bit) -> Result<(), Counterexample> {
    let (given, broken) = build(&claim, None);
    assert!(circuit::can_hold(given.assumed), "the assumptions contradict each other");
    if !circuit::can_hold(broken) {
        return Ok(());
    }
    let inputs: Vec<_> = given.inputs.iter().map(|(name, input)| (*name, input.value())).collect();
    // On constants every gate is worked out directly, so this does not rest on the solver.
    assert_eq!(build(&claim, Some(inputs.clone())).1, true.into(), "{inputs:?} breaks the claim");
    Err(Counterexample { inputs, wraps: circuit::any_wrap().value() })
}
