//! Arithmetic that runs on `u64` in the product and on symbols in a proof.

use std::ops::{Add, BitAnd, BitOr, Not, Sub};

/// A 64-bit unsigned number. Code that is generic over it cannot branch on a value.
pub trait Word:
    Copy
    + From<u64>
    + Add<Output = Self>
    + Sub<Output = Self>
    + BitAnd<Output = Self>
    + BitOr<Output = Self>
    + Not<Output = Self>
{
    /// The result of a comparison.
    type Bit: Copy
        + From<bool>
        + BitAnd<Output = Self::Bit>
        + BitOr<Output = Self::Bit>
        + Not<Output = Self::Bit>;

    /// `self < other`.
    fn below(self, other: Self) -> Self::Bit;
    /// `then` if the condition holds, else `otherwise`. Both are evaluated.
    fn select(condition: Self::Bit, then: Self, otherwise: Self) -> Self;
    /// The position of the highest set bit; 0 for 0.
    fn log2(self) -> Self;
    /// Shifted left by `bits` modulo 64.
    fn shift_left(self, bits: Self) -> Self;
    /// Shifted right by `bits` modulo 64.
    fn shift_right(self, bits: Self) -> Self;

    /// `self <= other`.
    #[inline]
    fn at_most(self, other: Self) -> Self::Bit {
        !other.below(self)
    }

    /// The larger of the two.
    #[inline]
    fn larger(self, other: Self) -> Self {
        Self::select(self.below(other), other, self)
    }
}

impl Word for u64 {
    type Bit = bool;

    #[inline]
    fn below(self, other: u64) -> bool {
        self < other
    }
    #[inline]
    fn select(condition: bool, then: u64, otherwise: u64) -> u64 {
        if condition { then } else { otherwise }
    }
    #[inline]
    fn log2(self) -> u64 {
        u64::from((self | 1).ilog2())
    }
    #[inline]
    fn shift_left(self, bits: u64) -> u64 {
        self << (bits % 64)
    }
    #[inline]
    fn shift_right(self, bits: u64) -> u64 {
        self >> (bits % 64)
    }
}
