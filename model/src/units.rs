//! Quantities and identifiers that must not be mixed up.

use std::fmt;
use std::iter::Sum;
use std::ops::{Add, AddAssign, Mul, Sub, SubAssign};

use serde::{Deserialize, Serialize};

/// 1,024 bytes.
pub const KIB: u64 = 1 << 10;
/// 1,024 KiB.
pub const MIB: u64 = 1 << 20;
/// 1,024 MiB.
pub const GIB: u64 = 1 << 30;

macro_rules! newtype {
    ($(#[$doc:meta])* $name:ident($inner:ty)) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[derive(Serialize, Deserialize)]
        pub struct $name(pub $inner);
    };
}

newtype! {
    /// A number of bytes. It prints and parses exactly, as in `3MiB+1`.
    Bytes(u64)
}
newtype! {
    /// A device address.
    Address(u64)
}
newtype! {
    /// A stream. Streams are numbered from 0 in the order of their handles.
    StreamId(u32)
}
newtype! {
    /// The owner of a segment: a private pool, or [`PoolId::DEFAULT`].
    PoolId(u32)
}
newtype! {
    /// One allocation of a trace. Ids are small numbers, and none is used twice.
    AllocId(u32)
}

impl Bytes {
    /// No bytes.
    pub const ZERO: Bytes = Bytes(0);

    /// `count` MiB.
    pub const fn mib(count: u64) -> Bytes {
        Bytes(count * MIB)
    }

    /// The least multiple of `step` that is no smaller.
    pub const fn up(self, step: Bytes) -> Bytes {
        Bytes(self.0.next_multiple_of(step.0))
    }

    /// The greatest multiple of `step` that is no larger.
    pub const fn down(self, step: Bytes) -> Bytes {
        Bytes(self.0 - self.0 % step.0)
    }

    /// The difference, or zero if `other` is larger.
    pub const fn saturating_sub(self, other: Bytes) -> Bytes {
        Bytes(self.0.saturating_sub(other.0))
    }
}

impl Address {
    /// What a request for no bytes gets.
    pub const NULL: Address = Address(0);

    /// Whether this is a multiple of `alignment`.
    pub const fn is_aligned(self, alignment: Bytes) -> bool {
        self.0.is_multiple_of(alignment.0)
    }
}

impl StreamId {
    /// One more than the highest stream number.
    pub const LIMIT: u32 = 4096;
}

impl PoolId {
    /// The owner of everything outside private pools.
    pub const DEFAULT: PoolId = PoolId(0);
}

/// A range of addresses.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Span {
    /// The first byte.
    pub address: Address,
    /// The length.
    pub size: Bytes,
}

impl Span {
    /// The `size` bytes at `address`.
    pub const fn new(address: Address, size: Bytes) -> Span {
        Span { address, size }
    }

    /// The bytes from `start` up to `end`.
    pub fn between(start: Address, end: Address) -> Span {
        Span::new(start, end - start)
    }

    /// One past the last byte. It saturates, because a subject may answer with anything.
    pub const fn end(self) -> Address {
        Address(self.address.0.saturating_add(self.size.0))
    }

    /// Whether every byte of `inner` is in this span.
    pub fn contains(self, inner: Span) -> bool {
        self.address <= inner.address && inner.end() <= self.end()
    }

    /// Whether a byte is in both.
    pub fn overlaps(self, other: Span) -> bool {
        self.address.max(other.address) < self.end().min(other.end())
    }
}

macro_rules! operator {
    ($trait:ident::$method:ident, $left:ident, $right:ident => $output:ident) => {
        impl $trait<$right> for $left {
            type Output = $output;
            #[inline]
            fn $method(self, other: $right) -> $output {
                $output(self.0.$method(other.0))
            }
        }
    };
}

operator!(Add::add, Bytes, Bytes => Bytes);
operator!(Sub::sub, Bytes, Bytes => Bytes);
operator!(Add::add, Address, Bytes => Address);
operator!(Sub::sub, Address, Bytes => Address);
operator!(Sub::sub, Address, Address => Bytes);

impl Mul<u64> for Bytes {
    type Output = Bytes;
    fn mul(self, factor: u64) -> Bytes {
        Bytes(self.0 * factor)
    }
}

impl AddAssign for Bytes {
    #[inline]
    fn add_assign(&mut self, other: Bytes) {
        self.0 += other.0;
    }
}

impl SubAssign for Bytes {
    #[inline]
    fn sub_assign(&mut self, other: Bytes) {
        self.0 -= other.0;
    }
}

impl Sum for Bytes {
    fn sum<I: Iterator<Item = Bytes>>(sizes: I) -> Bytes {
        Bytes(sizes.map(|size| size.0).sum())
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{:#x}", self.0)
    }
}

impl fmt::Display for Span {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} at {}", self.size, self.address)
    }
}

impl fmt::Display for StreamId {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "s{}", self.0)
    }
}

impl fmt::Display for PoolId {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "p{}", self.0)
    }
}

/// The name of an allocation that was given none: `a` to `z`, then `a1` and so on.
impl fmt::Display for AllocId {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let letter = char::from(b'a' + (self.0 % 26) as u8);
        match self.0 / 26 {
            0 => write!(f, "{letter}"),
            round => write!(f, "{letter}{round}"),
        }
    }
}
