//! The reservations behind a snapshot's expandable segments, and the GPU that they imply (R29).

use std::collections::BTreeMap;

use allocheck_model::{Address, Bytes, Home};
use rustc_hash::FxHashMap;

use super::ranges::Ranges;
use super::{Entry, Event};

/// Where the expandable segments lie. A snapshot shows only their mapped pages.
#[derive(Default)]
pub(super) struct Reservations {
    /// The base of each that the history begins with.
    pub first_bases: FxHashMap<Home, Address>,
    /// The least distance between the bases of two that existed at once.
    least_distance: Option<Bytes>,
}

impl Reservations {
    /// `homes` has the home of each `segment_map`, in order.
    pub fn of(start: &Ranges, entries: &[Entry], homes: &[Home]) -> Reservations {
        let mut found = Reservations::default();
        let maps = entries.iter().filter(|entry| entry.event == Event::SegmentMap).zip(homes);
        for range in start.iter().filter(|range| range.expandable) {
            found.first_bases.entry(range.home).or_insert(range.span.address);
        }
        // The lowest pages may be unmapped at the start, and show only later.
        for (entry, home) in maps {
            if let Some(base) = found.first_bases.get_mut(home)
                && entry.span.address < *base
                && start.iter().all(|r| !(entry.span.address..*base).contains(&r.span.address))
                && *base - entry.span.address < Bytes::mib(4096)
            {
                *base = entry.span.address;
            }
        }
        let mut bases = found.first_bases.clone();
        let mut mapped: BTreeMap<Address, Bytes> = BTreeMap::new();
        for range in start.iter().filter(|range| range.expandable) {
            *mapped.entry(bases[&range.home]).or_default() += range.span.size;
        }
        found.note_distances(&mapped, Address(0)..=Address(u64::MAX));
        let mut homes = homes.iter();
        for Entry { event, span, .. } in entries {
            if *event == Event::SegmentUnmap
                && let Some((&base, left)) = mapped.range_mut(..=span.address).next_back()
            {
                *left = left.saturating_sub(span.size);
                (*left == Bytes::ZERO).then(|| mapped.remove(&base));
            } else if *event == Event::SegmentMap
                && let Some(home) = homes.next()
            {
                let below = mapped.range(..=span.address).next_back().map(|(base, _)| *base);
                let base =
                    below.filter(|base| bases.get(home) == Some(base)).unwrap_or(span.address);
                bases.insert(*home, base);
                let size = mapped.entry(base).or_default();
                *size = Bytes(size.0.saturating_add(span.size.0));
                let above = mapped.range(base..).nth(1).map_or(base, |(above, _)| *above);
                found.note_distances(&mapped, below.unwrap_or(base)..=above);
            }
        }
        found
    }

    fn note_distances(
        &mut self,
        mapped: &BTreeMap<Address, Bytes>,
        within: std::ops::RangeInclusive<Address>,
    ) {
        let bases = mapped.range(within).map(|(base, _)| *base);
        let distances = bases.clone().zip(bases.skip(1)).map(|(low, high)| high - low);
        self.least_distance = distances.chain(self.least_distance).min();
    }

    /// The largest GPU whose reservations would not have overlapped.
    pub fn largest_gpu(&self, large_page: Bytes) -> Option<Bytes> {
        let size = self.least_distance?.saturating_sub(large_page);
        Some(Bytes(size.0 / 9 * 8).down(Bytes::mib(2)))
    }
}
