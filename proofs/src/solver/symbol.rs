//! A 64-bit word whose bits are wires.

use std::array::from_fn;
use std::ops::{Add, BitAnd, BitOr, Not, Sub};

use allocheck_model::word::Word;

use super::circuit::{self, Bit};

/// A [`Word`] that stands for any value. The lowest bit is first.
#[derive(Clone, Copy, Debug)]
pub struct Symbol([Bit; 64]);

impl Symbol {
    pub(super) fn input() -> Symbol {
        Symbol(from_fn(|_| Bit::input()))
    }

    pub(super) fn value(self) -> u64 {
        self.0.iter().rev().fold(0, |high, bit| high << 1 | u64::from(bit.value()))
    }

    /// `self == other`.
    pub fn equals(self, other: impl Into<Symbol>) -> Bit {
        let pairs = self.0.into_iter().zip(other.into().0);
        pairs.fold(true.into(), |so_far: Bit, (a, b)| so_far & !(a ^ b))
    }

    /// Whether it is a multiple of `step`, a power of two.
    pub fn is_multiple_of(self, step: u64) -> Bit {
        (self & (step - 1).into()).equals(0)
    }

    /// The sum with a carry in, and the carry out.
    fn ripple(self, other: Symbol, mut carry: Bit) -> (Symbol, Bit) {
        let sum = from_fn(|i| {
            let differ = self.0[i] ^ other.0[i];
            let digit = differ ^ carry;
            carry = differ.choose(carry, self.0[i]);
            digit
        });
        (Symbol(sum), carry)
    }

    /// A barrel shifter. `source` gives the bit that a step moves to a position.
    fn shift(self, bits: Symbol, source: fn(usize, usize) -> usize) -> Symbol {
        (0..6).fold(self, |word, stage| {
            let moved = |i| word.0.get(source(i, 1 << stage)).copied().unwrap_or(false.into());
            Symbol::select(bits.0[stage], Symbol(from_fn(moved)), word)
        })
    }
}

impl Word for Symbol {
    type Bit = Bit;

    fn below(self, other: Symbol) -> Bit {
        let pairs = self.0.into_iter().zip(other.0);
        pairs.fold(false.into(), |lower_bits, (a, b)| (a ^ b).choose(b, lower_bits))
    }

    fn select(condition: Bit, then: Symbol, otherwise: Symbol) -> Symbol {
        Symbol(from_fn(|i| condition.choose(then.0[i], otherwise.0[i])))
    }

    fn log2(self) -> Symbol {
        (0..64).fold(0.into(), |lower, i| Symbol::select(self.0[i], (i as u64).into(), lower))
    }

    fn shift_left(self, bits: Symbol) -> Symbol {
        self.shift(bits, usize::wrapping_sub)
    }

    fn shift_right(self, bits: Symbol) -> Symbol {
        self.shift(bits, usize::wrapping_add)
    }
}

impl From<u64> for Symbol {
    fn from(value: u64) -> Symbol {
        Symbol(from_fn(|i| (value >> i & 1 == 1).into()))
    }
}

impl Add for Symbol {
    type Output = Symbol;
    fn add(self, other: Symbol) -> Symbol {
        let (sum, carry) = self.ripple(other, false.into());
        circuit::note_wrap(carry);
        sum
    }
}

impl Sub for Symbol {
    type Output = Symbol;
    fn sub(self, other: Symbol) -> Symbol {
        let (difference, no_borrow) = self.ripple(!other, true.into());
        circuit::note_wrap(!no_borrow);
        difference
    }
}

impl BitAnd for Symbol {
    type Output = Symbol;
    fn bitand(self, other: Symbol) -> Symbol {
        Symbol(from_fn(|i| self.0[i] & other.0[i]))
    }
}

impl BitOr for Symbol {
    type Output = Symbol;
    fn bitor(self, other: Symbol) -> Symbol {
        Symbol(from_fn(|i| self.0[i] | other.0[i]))
    }
}

impl Not for Symbol {
    type Output = Symbol;
    fn not(self) -> Symbol {
        Symbol(self.0.map(Bit::not))
    }
}
