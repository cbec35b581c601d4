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
    /// It left vacant bytes directly above its block, which are not just its rounding.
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
pub struct Coverage {
    counts: [u64; Reached::COUNT],
    /// The most blocks that were live at once.
    pub most_live: usize,
    /// How many requests got bytes.
    pub served: u64,
    /// How many failed with no model beside them that failed too.
    pub failed_alone: u64,
    /// One bit for each check that could have failed.
    made: u32,
    /// One bit for each check that something in the run kept from seeing what it looks for.
    blinded: u32,
    /// Each pair of settings that were on together; a setting is also paired with itself.
    pub setting_pairs: BTreeSet<(Key, Key)>,
}

impl Coverage {
    #[inline]
    pub(crate) fn add(&mut self, what: Reached, count: impl Into<u64>) {
        self.counts[what as usize] += count.into();
    }

    #[inline]
    pub(crate) fn made(&mut self, check: Check) {
        self.made |= 1 << check as u32;
    }

    #[inline]
    pub(crate) fn made_if(&mut self, check: Check, could_have_failed: bool) {
        self.made |= u32::from(could_have_failed) << check as u32;
    }

    /// Counts a check as skipped, in this run and in any that absorbs it.
    pub fn blind(&mut self, check: Check) {
        self.blinded |= 1 << check as u32;
    }

    /// How often something was reached.
    pub fn count(&self, what: Reached) -> u64 {
        self.counts[what as usize]
    }

    /// Every count.
    pub fn counts(&self) -> impl Iterator<Item = (Reached, u64)> {
        Reached::VARIANTS.iter().copied().zip(self.counts)
    }

    /// The checks that could not have failed.
    pub fn skipped(&self) -> Vec<Check> {
        // Expectations belong to a trace, and are counted one by one there.
        let made = self.made & !self.blinded | 1 << Check::Expectation as u32;
        Check::ALL.iter().copied().filter(|check| made >> *check as u32 & 1 == 0).collect()
    }

    /// Adds what another run reached.
    pub fn absorb(&mut self, other: &Coverage) {
        self.counts.iter_mut().zip(other.counts).for_each(|(sum, count)| *sum += count);
        self.most_live = self.most_live.max(other.most_live);
        self.served += other.served;
        self.failed_alone += other.failed_alone;
        self.blinded |= other.blinded;
        self.made |= other.made;
        self.setting_pairs.extend(&other.setting_pairs);
    }
}
