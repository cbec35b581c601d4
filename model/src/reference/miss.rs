//! What happens when the cache cannot serve a request (R15, R16, R21).

use super::heap::BlockId;
use super::{Need, Reference, sizes};
use crate::{AllocError, BlockState, Bytes, Device, Home, Kind, Oom, OomFigures, PoolId, Span};

impl Reference {
    /// R15: stops at the first step that yields a block. The cache is not searched again.
    pub(super) fn miss(&mut self, device: &mut dyn Device, need: Need) -> Option<BlockId> {
        let may_release = self.family.rules().releases_in_capture || !self.owners.capturing();
        if may_release {
            self.collect_garbage(device);
        }
        if let Some(id) = self.grow(device, need).or_else(|| self.borrow(need)) {
            return Some(id);
        }
        if may_release
            && self.release_oversize(device, need)
            && let Some(id) = self.grow(device, need)
        {
            return Some(id);
        }
        // D5: the documented policy does not try again.
        if self.is_documented() || self.owners.suspends() {
            return None;
        }
        self.flush(device, None);
        self.stats.num_alloc_retries += 1;
        self.grow(device, need)
    }

    /// R8, D2, D6: the size of the segment that a request opens.
    fn want(&self, need: Need) -> Bytes {
        let Need { size, .. } = need;
        match (self.is_documented(), self.settings.expandable) {
            (true, true) => size.up(self.page(need.home.kind)),
            (true, false) => Bytes(sizes::documented::segment(size.0)),
            (false, _) => Bytes(sizes::pytorch::segment(size.0, self.settings.large_segment.0)),
        }
    }

    /// R16.
    fn grow(&mut self, device: &mut dyn Device, need: Need) -> Option<BlockId> {
        let want = self.want(need);
        if self.limit.is_some_and(|limit| self.stats.reserved_bytes.bytes() + want > limit) {
            return None;
        }
        match (self.settings.expandable, self.is_documented()) {
            (true, true) => self.map_in_arena(device, want, need.home),
            (true, false) => self.expand(device, need),
            (false, _) => {
                let span = Span::new(device.malloc(want).ok()?, want);
                self.count_reserved(need.home.kind, want.0 as i64, false);
                Some(self.heap.add(span, need.home, None, BlockState::Free))
            }
        }
    }

    /// R28: the default owner looks among the ordinary blocks of each pool that lends.
    fn borrow(&mut self, need: Need) -> Option<BlockId> {
        if need.home.owner != PoolId::DEFAULT {
            return None;
        }
        let in_pool = |owner| Need { home: Home { owner, ..need.home }, ..need };
        self.owners.lenders().into_iter().find_map(|owner| self.lookup(in_pool(owner), false))
    }

    /// R34, R36, R38: counts one driver call, which released memory if `change` is negative.
    pub(super) fn count_reserved(&mut self, kind: Kind, change: i64, expandable: bool) {
        self.stats.reserved_bytes.shift(kind, change);
        self.stats.num_device_alloc += i64::from(change > 0);
        self.stats.num_device_free += i64::from(change < 0);
        if !expandable {
            self.stats.segment.shift(kind, change.signum());
            if change.unsigned_abs() >= self.settings.max_split.0 {
                self.stats.oversize_segments.shift(change.signum());
            }
        }
    }

    /// R21, R40.
    pub(super) fn fail(&mut self, device: &mut dyn Device, need: Need) -> AllocError {
        self.stats.num_ooms += 1;
        let size = |id| self.heap.block(id).size;
        let private_free = (self.owners.private())
            .flat_map(|owner| [Kind::Small, Kind::Large].map(|kind| (owner, kind)))
            .flat_map(|(owner, kind)| self.heap.free_in_pool(owner, kind));
        let largest_free = self.heap.free_blocks(need.home, Bytes::ZERO).next_back();
        AllocError::OutOfMemory(Oom::Figures(Box::new(OomFigures {
            family: self.family,
            expandable: self.settings.expandable,
            want: self.want(need),
            exceeded_reserve: (self.settings.reservation.map(|chosen| chosen.on(self.total)))
                .filter(|chosen| {
                    self.settings.expandable
                        && *chosen < self.want(need)
                        && self.want(need) <= self.total
                }),
            card: device.memory_info(),
            limit: self.limit,
            allocated: self.stats.allocated_bytes.bytes(),
            reserved: self.stats.reserved_bytes.bytes(),
            private_free: private_free.map(size).sum(),
            largest_free: largest_free.map_or(Bytes::ZERO, size),
        })))
    }
}
