//! A miss: the ways of getting a block that the cache does not have, in order.

use allocheck_model::policy::Family;
use allocheck_model::{AllocError, Bytes, Device, Kind, MIB, Oom, OomFigures, PoolId};

use crate::placement::Need;
use crate::{Bug, Planted};

impl Planted {
    pub(crate) fn miss(&mut self, device: &mut dyn Device, need: Need) -> Option<u64> {
        self.collect_garbage(device);
        if self.has(Bug::LimitFailsAtOnce) && self.passes_limit(self.want(need)) {
            return None;
        }
        (self.grow(device, need))
            .or_else(|| self.borrow_from_pool(need))
            .or_else(|| self.take_from_other_stream(device, need))
            .or_else(|| self.release_oversize(device, need).then(|| self.grow(device, need))?)
            .or_else(|| self.recover(device, need))
    }

    /// Flushes the cache and tries again.
    fn recover(&mut self, device: &mut dyn Device, need: Need) -> Option<u64> {
        if self.pools.is_routing() {
            return None;
        }
        let waits_last = self.has(Bug::RecoveryIgnoresWhatReturns);
        if !waits_last && !self.has(Bug::RecoverySkipsPending) {
            self.await_events(device, None);
        }
        self.sweep_default_pools(device);
        if !self.has(Bug::RecoverySkipsPools) {
            self.sweep_released_pools(device, None);
        }
        if waits_last {
            self.await_events(device, None);
        }
        let cached = if self.exact || waits_last { None } else { self.lookup(need) };
        let found = cached.or_else(|| self.grow(device, need));
        self.totals.retries += i64::from(found.is_none() || !self.has(Bug::RetryCountedOnFailure));
        found
    }

    /// The size of the segment that a request opens.
    fn want(&self, need: Need) -> u64 {
        let size = need.padded();
        let shared_below = 10 * MIB + u64::from(self.has(Bug::SharedSegmentAtThreshold));
        match need.home.kind {
            Kind::Large if size < shared_below => self.settings.large_segment.0,
            _ => size.next_multiple_of(2 * MIB),
        }
    }

    fn passes_limit(&self, want: u64) -> bool {
        let after = self.totals.reserved + want as i64;
        let after = after + i64::from(self.has(Bug::LimitExcludesItself));
        self.limit.is_some_and(|limit| after > limit as i64)
    }

    fn grow(&mut self, device: &mut dyn Device, need: Need) -> Option<u64> {
        let mut want = self.want(need);
        if self.passes_limit(want) {
            return None;
        }
        if self.settings.expandable {
            return self.expand(device, need);
        }
        if self.has(Bug::GrowthDoubles) {
            want = want.max(self.totals.reserved as u64);
        }
        let mut answer = device.malloc(Bytes(want));
        while answer.is_err() && self.has(Bug::BackoffNeverEnds) {
            want = (want - want / 10).next_multiple_of(2 * MIB);
            if want < need.padded() {
                break;
            }
            answer = device.malloc(Bytes(want));
        }
        if answer.is_ok() || self.has(Bug::RefusalCountedAsReserved) {
            self.totals.reserved += want.min(self.total) as i64;
        }
        let base = answer.ok()?.0;
        self.blocks.add_segment(base, want, need.home, None);
        Some(base)
    }

    /// Moves an idle segment of another stream to the request's, which must run after its work.
    fn take_from_other_stream(&mut self, device: &mut dyn Device, need: Need) -> Option<u64> {
        if self.exact || need.home.owner != PoolId::DEFAULT {
            return None;
        }
        let base = self.blocks.free_in_pool(need.home.owner, need.home.kind).find(|&base| {
            self.blocks.is_idle_segment(base) && self.blocks.at(base).size >= need.padded()
        })?;
        let block = self.blocks.at(base);
        let awaited = if self.has(Bug::TakerWaitsForWrongEvent) { need.home } else { block.home };
        let event = device.record_event(awaited.stream).ok()?;
        device.stream_wait_event(need.home.stream, event).ok()?;
        if !self.has(Bug::TakenSegmentStaysListed) {
            self.blocks.take(base);
        }
        self.blocks.add_segment(base, block.size, need.home, None);
        Some(base)
    }

    pub(crate) fn fail(&mut self, device: &mut dyn Device, need: Need) -> AllocError {
        self.totals.ooms += 1;
        let free = self.blocks.free.iter();
        let private = free.clone().rev().take_while(|entry| entry.0.owner != PoolId::DEFAULT);
        let private_free = Bytes(private.map(|entry| entry.1).sum());
        let own = self.blocks.free.range((need.home, 0, 0)..(need.home, u64::MAX, 0)).next_back();
        let allocated = Bytes(self.totals.allocated.max(0) as u64);
        AllocError::OutOfMemory(Oom::Figures(Box::new(OomFigures {
            exceeded_reserve: None,
            family: Family::Pytorch2_11,
            expandable: self.settings.expandable,
            want: Bytes(if self.has(Bug::MessageShowsRequest) {
                need.size
            } else {
                self.want(need)
            }),
            card: device.memory_info(),
            limit: self.limit.map(Bytes),
            allocated,
            // The message subtracts these, and must print whatever a bug has done to them.
            reserved: Bytes(self.totals.reserved.max(0) as u64).max(allocated + private_free),
            private_free,
            largest_free: Bytes(own.map_or(0, |entry| entry.1)),
        })))
    }
}
