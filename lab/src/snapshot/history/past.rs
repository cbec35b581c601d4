//! The walk through a history from its end, where the layout is known, to its start (R55, R58).

use allocheck_model::sim::DeviceSpec;
use allocheck_model::{Bytes, Home, PoolId};
use rustc_hash::FxHashMap;

use super::is_release;
use crate::error::ReadError;
use crate::snapshot::ranges::Ranges;
use crate::snapshot::{Entry, Event, Snapshot, start};

/// What the walk finds.
pub(super) struct Past {
    /// The memory held at the start.
    pub ranges: Ranges,
    pub first_reserved: Bytes,
    pub peak_reserved: Bytes,
    /// The owner of each `alloc`, or nothing if there are no private pools (R58).
    pub owners: Vec<PoolId>,
    /// The home of each `segment_map`.
    pub map_homes: Vec<Home>,
    /// For each `free_requested` that does not complete at once, the request before which it does.
    pub completions: FxHashMap<usize, Option<usize>>,
}

impl Past {
    pub fn of(snapshot: &Snapshot) -> Result<Past, ReadError> {
        let (entries, settings) = (&snapshot.entries, snapshot.policy.settings());
        let mut ranges = Ranges::new(&snapshot.segments, settings.large_segment);
        let has_pools = snapshot.segments.iter().any(|s| s.home.owner != PoolId::DEFAULT)
            || entries.iter().any(|entry| entry.pool != PoolId::DEFAULT);
        let mut reserved =
            snapshot.segments.iter().fold(0, |sum, s| s.span.size.0.saturating_add(sum));
        let mut peak = reserved;
        let (mut owners, mut map_homes) = (Vec::new(), Vec::new());
        let (mut completions, mut completed) = (FxHashMap::default(), FxHashMap::default());
        let (mut next_request, mut next_owner) = (None, PoolId::DEFAULT);
        // A free that is last before a flush may have been completed by it, in a job that has such frees.
        let waits = |index: usize| {
            entries[index].event == Event::FreeRequested && !completes_at_once(entries, index)
        };
        // A request cannot fail for want of the very block that has just become free.
        let waited_for_the_flush = |three: &[Entry]| {
            let (freed, failure) = (three[1], three[2]);
            completes_at_once(three, 0)
                && (failure.event, failure.stream) == (Event::Oom, freed.stream)
                && failure.span.size == freed.span.size.up(Bytes(512))
        };
        let has_pending =
            (0..entries.len()).any(waits) || entries.windows(3).any(waited_for_the_flush);
        let mut flush_follows = false;
        for (index, entry) in entries.iter().enumerate().rev() {
            let address = entry.span.address;
            let flush_is_next = flush_follows;
            flush_follows = match entry.event {
                Event::FreeCompleted => flush_follows,
                event => has_pending && (event == Event::Oom || is_release(entry)),
            };
            let at_once = |free| !flush_is_next && completes_at_once(entries, free);
            match entry.event {
                Event::Alloc if has_pools => {
                    let labelled = ranges.at(address).map_or(entry.pool, |range| range.home.owner);
                    (next_request, next_owner) = (Some(index), labelled.max(entry.pool));
                    owners.push(next_owner);
                }
                Event::Alloc | Event::Oom => (next_request, next_owner) = (Some(index), entry.pool),
                Event::FreeCompleted if index == 0 || !at_once(index - 1) => {
                    completed.insert(address, next_request.unwrap_or(entries.len()));
                }
                Event::FreeRequested if !at_once(index) => {
                    completions.insert(index, completed.remove(&address));
                }
                Event::FreeCompleted | Event::FreeRequested => {}
                Event::SegmentFree | Event::SegmentUnmap => {
                    reserved = reserved.saturating_add(entry.span.size.0);
                    peak = peak.max(reserved);
                    ranges.undo(entry);
                }
                Event::SegmentAlloc | Event::SegmentMap => {
                    if entry.event == Event::SegmentMap {
                        let request = next_request.map_or(entry, |index| &entries[index]);
                        map_homes.push(start::home_of(request, next_owner, settings));
                    }
                    reserved = reserved.saturating_sub(entry.span.size.0);
                    ranges.undo(entry);
                }
            }
        }
        if peak > DeviceSpec::LARGEST.0 / 4 {
            return Err(ReadError::Content("its segments are larger than any device".into()));
        }
        owners.reverse();
        map_homes.reverse();
        let (first_reserved, peak_reserved) = (Bytes(reserved), Bytes(peak));
        Ok(Past { ranges, first_reserved, peak_reserved, owners, map_homes, completions })
    }
}

#[inline]
fn completes_at_once(entries: &[Entry], index: usize) -> bool {
    matches!(&entries[index..], [free, next, ..] if free.event == Event::FreeRequested
        && next.event == Event::FreeCompleted
        && next.span.address == free.span.address)
}
