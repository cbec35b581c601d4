//! What a run reached, so that a pass means something.

use std::collections::BTreeSet;

use allocheck_model::policy::Key;
use serde::{Deserialize, Serialize};
use strum::{Display, EnumCount, VariantArray};

use crate::Check;

/// Something that a run may get to. Each is judged from outside the subject, except retries.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Display, EnumCount, VariantArray)]
#[strum(serialize_all = "snake_case")]
pub enum Reached {
    /// A request succeeded.
    Allocations,
    /// It left vacant bytes directly above its block.
    Splits,
    /// A block was freed next to vacant bytes of its segment.
    Merges,
    /// A `cudaMalloc` succeeded.
    Segments,
    /// It began or ended where another did.
    AdjacentSegments,
    /// A `cudaFree`.
    Releases,
    /// Pages were mapped.
    Maps,
    /// Pages were unmapped.
    Unmaps,
    /// The driver refused memory.
    Refusals,
    /// The subject counted a flush and a second try.
    Retries,
    /// A request failed.
    Ooms,
    /// A block was freed while in use on another stream.
    CrossStreamFrees,
    /// A request went to a private pool.
    PoolAllocations,
    /// A block of more than 4 GiB was handed out.
    HugeBlocks,
}

/// Counts of what was reached, over one case or many.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Reach {
    counts: [u64; Reached::COUNT],
    /// The most blocks that were live at once.
    pub most_live: usize,
    /// How many cases were given up because the subject was too slow for them.
    pub cut_short: u64,
    /// One bit for each check that the subject gave the means to make.
    made: u32,
    /// Each pair of settings that were on together; a setting is also paired with itself.
    pub setting_pairs: BTreeSet<(Key, Key)>,
}

impl Reach {
    #[inline]
    pub(crate) fn add(&mut self, what: Reached, count: impl Into<u64>) {
        self.counts[what as usize] += count.into();
    }

    #[inline]
    pub(crate) fn made(&mut self, check: Check) {
        self.made |= 1 << check as u32;
    }

    /// How often something was reached.
    pub fn count(&self, what: Reached) -> u64 {
        self.counts[what as usize]
    }

    /// Every count.
    pub fn counts(&self) -> impl Iterator<Item = (Reached, u64)> {
        Reached::VARIANTS.iter().copied().zip(self.counts)
    }

    /// The checks that were never made.
    pub fn skipped(&self) -> Vec<Check> {
        Check::ALL.iter().copied().filter(|check| self.made >> *check as u32 & 1 == 0).collect()
    }

    /// Adds what another run reached.
    pub fn absorb(&mut self, other: &Reach) {
        self.counts.iter_mut().zip(other.counts).for_each(|(sum, count)| *sum += count);
        self.most_live = self.most_live.max(other.most_live);
        self.cut_short += other.cut_short;
        self.made |= other.made;
        self.setting_pairs.extend(&other.setting_pairs);
    }
}
