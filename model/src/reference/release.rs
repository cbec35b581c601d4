//! The three ways in which memory goes back to the driver (R17-R20).

use super::heap::BlockId;
use super::{Need, Reference};
use crate::policy::Settings;
use crate::{Bytes, Device, Kind, PoolId};

impl Reference {
    /// R17, R18: what collection brings `reserved` down to, if it is on.
    pub(super) fn collection_target(&self) -> Option<Bytes> {
        Some(Bytes((self.settings.gc_threshold? * self.limit?.0 as f64) as u64))
    }

    /// R18: rounds that each release the older half of the idle large segments.
    pub(super) fn collect_garbage(&mut self, device: &mut dyn Device) {
        let Some(target) = self.collection_target() else { return };
        while self.stats.reserved_bytes.bytes() > target {
            let mut idle = self.heap.free_in_pool(PoolId::DEFAULT, Kind::Large);
            idle.retain(|&id| self.heap.is_whole(id));
            let total_age: u64 = idle.iter().map(|&id| self.heap.age(id)).sum();
            let count = idle.len() as u64;
            idle.retain(|&id| self.is_idle_segment(id) && self.heap.age(id) * count >= total_age);
            let released: Bytes = idle.into_iter().map(|id| self.release(device, id)).sum();
            if released == Bytes::ZERO {
                return;
            }
        }
    }

    /// R19: says whether enough was released to try the driver again.
    pub(super) fn release_oversize(&mut self, device: &mut dyn Device, need: Need) -> bool {
        let max_split = self.settings.max_split;
        if max_split == Settings::NO_MAX_SPLIT {
            return false;
        }
        let goal = need.size.max(max_split);
        // The search ends at the first block that reaches the goal, even one that cannot be released.
        let ends_the_search = |&id: &BlockId| {
            self.heap.block(id).size >= goal && self.heap.segment(id).page.is_some()
        };
        let oversize = self.heap.free_blocks(need.home, max_split);
        let oversize = oversize.take_while(|id| !ends_the_search(id));
        let mut oversize: Vec<BlockId> = oversize.filter(|&id| self.is_idle_segment(id)).collect();
        if let Some(&enough) = oversize.iter().find(|&&id| self.heap.block(id).size >= goal) {
            oversize = vec![enough];
        }
        let mut released = Bytes::ZERO;
        while let Some(largest) = oversize.pop().filter(|_| released < goal) {
            released += self.release(device, largest);
        }
        released >= goal
    }

    /// R20, R26, R27: `empty_cache()`, or the end of the one `MemPool` that is named.
    pub(super) fn flush(&mut self, device: &mut dyn Device, only: Option<PoolId>) {
        if only.is_none() && !self.owners.suspends() {
            self.await_events(device, None);
            self.sweep(device, PoolId::DEFAULT, Kind::Large);
            self.sweep(device, PoolId::DEFAULT, Kind::Small);
        }
        for pool in self.owners.released() {
            match only {
                Some(named) if named != pool => continue,
                Some(_) => self.await_events(device, only),
                None => {}
            }
            self.sweep(device, pool, Kind::Small);
            self.sweep(device, pool, Kind::Large);
            if self.heap.segments().all(|segment| segment.home.owner != pool) {
                self.owners.forget(pool);
                self.heap.forget(pool);
            }
        }
        self.return_empty_arena(device);
    }

    /// R20: idle ordinary segments go first, then the free pages of expandable ones.
    fn sweep(&mut self, device: &mut dyn Device, owner: PoolId, kind: Kind) {
        let free = self.heap.free_in_pool(owner, kind).into_iter();
        let (expandable, ordinary): (Vec<_>, Vec<_>) =
            free.partition(|&id| self.heap.segment(id).page.is_some());
        for id in ordinary {
            if self.heap.is_whole(id) {
                self.release(device, id);
            }
        }
        for id in expandable {
            match self.is_documented() {
                true => self.return_pages_at_once(device, id),
                false => self.trim(device, id),
            }
        }
    }

    /// Whether a free block is all of an ordinary segment.
    fn is_idle_segment(&self, id: BlockId) -> bool {
        self.heap.is_whole(id) && self.heap.segment(id).page.is_none()
    }

    /// Calls `cudaFree` on an idle segment, and returns the bytes that went.
    fn release(&mut self, device: &mut dyn Device, id: BlockId) -> Bytes {
        let segment = self.heap.segment(id);
        let (size, kind) = (segment.span.size, segment.home.kind);
        if device.free(segment.span.address).is_err() {
            return Bytes::ZERO;
        }
        self.heap.remove(id);
        self.count_reserved(kind, -(size.0 as i64), false);
        size
    }
}
