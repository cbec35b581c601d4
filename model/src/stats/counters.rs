//! The counters that are compared after every op.

use serde::{Deserialize, Serialize};
use strum::{Display, EnumCount, EnumString, VariantArray, VariantNames};

use crate::Bytes;

/// One figure of an allocator's present state.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
    Display,
    EnumCount,
    EnumString,
    VariantArray,
    VariantNames,
    Serialize,
    Deserialize,
)]
#[strum(serialize_all = "snake_case", ascii_case_insensitive)]
#[serde(rename_all = "snake_case")]
pub enum Counter {
    /// Bytes asked for by live and pending blocks.
    Requested,
    /// Bytes in live blocks.
    Allocated,
    /// Bytes in live and pending blocks.
    Active,
    /// Bytes obtained from the driver.
    Reserved,
    /// Bytes in free blocks that are only part of an ordinary segment.
    InactiveSplit,
    /// The number of live blocks.
    Allocations,
    /// How often the cache was flushed to try again.
    Retries,
    /// How many requests ran out of memory.
    Ooms,
}

impl Counter {
    /// Every counter, in order.
    pub const ALL: &[Counter] = <Counter as VariantArray>::VARIANTS;

    /// A value of this counter, with its unit.
    pub fn show(self, value: u64) -> String {
        if self <= Counter::InactiveSplit { Bytes(value).to_string() } else { value.to_string() }
    }
}

/// The values of those counters that an allocator keeps.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Counters {
    values: [u64; Counter::COUNT],
    known: u8,
}

impl Counters {
    /// These counters and one more.
    #[inline]
    #[must_use]
    pub fn with(mut self, counter: Counter, value: u64) -> Counters {
        self.values[counter as usize] = value;
        self.known |= 1 << counter as u8;
        self
    }

    /// The value, if it is kept.
    #[inline]
    pub fn get(&self, counter: Counter) -> Option<u64> {
        (self.known >> counter as u8 & 1 == 1).then_some(self.values[counter as usize])
    }

    /// Whether none is kept.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.known == 0
    }

    /// Whether there is a counter that both keep.
    #[inline]
    pub fn shares_one_with(&self, other: &Counters) -> bool {
        self.known & other.known != 0
    }

    /// Each counter that is kept, with its value.
    pub fn iter(&self) -> impl Iterator<Item = (Counter, u64)> {
        Counter::ALL.iter().filter_map(|&counter| Some((counter, self.get(counter)?)))
    }

    /// The first counter that both keep and that differs, with this value and the other.
    #[inline]
    pub fn difference(&self, other: &Counters) -> Option<(Counter, u64, u64)> {
        let differing = (0..Counter::COUNT)
            .fold(0, |bits, i| bits | u8::from(self.values[i] != other.values[i]) << i);
        let first = (differing & self.known & other.known).trailing_zeros() as usize;
        Some((*Counter::ALL.get(first)?, self.values[first], other.values[first]))
    }
}

impl FromIterator<(Counter, u64)> for Counters {
    fn from_iter<I: IntoIterator<Item = (Counter, u64)>>(values: I) -> Counters {
        values.into_iter().fold(Counters::default(), |all, (name, value)| all.with(name, value))
    }
}
