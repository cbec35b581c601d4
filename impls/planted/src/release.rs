//! The three ways in which segments go back to the driver: collection, oversize blocks and a flush.

use allocheck_model::policy::Settings;
use allocheck_model::{Address, Device, Kind, PoolId};

use crate::placement::Need;
use crate::{Bug, Planted};

impl Planted {
    /// Calls `cudaFree` on an idle segment, and returns the bytes that went.
    fn release(&mut self, device: &mut dyn Device, base: u64) -> u64 {
        if device.free(Address(base)).is_err() {
            return 0;
        }
        let size = self.blocks.segments.remove(&base).map_or(0, |segment| segment.size);
        if !self.has(Bug::ReleasedSegmentStaysCached) {
            self.blocks.take(base);
        }
        if !self.has(Bug::ReservedNotLowered) {
            self.totals.reserved -= size as i64;
        }
        size
    }

    fn idle_segments(&self, owner: PoolId, kind: Kind) -> Vec<u64> {
        let free = self.blocks.free_in_pool(owner, kind);
        free.filter(|&address| self.blocks.is_idle_segment(address)).collect()
    }

    /// Releases the older idle large segments, in rounds, while too much is reserved.
    pub(crate) fn collect_garbage(&mut self, device: &mut dyn Device) {
        let limit = self.limit.or(self.has(Bug::CollectsWithoutLimit).then_some(0));
        let Some((share, limit)) = self.settings.gc_threshold.zip(limit) else { return };
        while self.totals.reserved > (share * limit as f64) as i64 {
            let mut idle = self.idle_segments(PoolId::DEFAULT, Kind::Large);
            let age = |base: &u64| self.blocks.clock - self.blocks.at(*base).stamp;
            let (total, count) = (idle.iter().map(age).sum::<u64>(), idle.len() as u64);
            idle.retain(|base| match self.has(Bug::CollectsYoungest) {
                true => age(base) * count <= total,
                false => age(base) * count >= total,
            });
            if idle.into_iter().map(|base| self.release(device, base)).sum::<u64>() == 0 {
                return;
            }
        }
    }

    /// Says whether enough was released to try the driver again.
    pub(crate) fn release_oversize(&mut self, device: &mut dyn Device, need: Need) -> bool {
        if self.settings.max_split == Settings::NO_MAX_SPLIT {
            return false;
        }
        let goal = need.size.max(self.settings.max_split.0);
        let mut oversize: Vec<_> =
            self.blocks.fitting(need.home, self.settings.max_split.0).collect();
        if !self.has(Bug::OversizeFreesMappedPages) {
            oversize.retain(|&address| self.blocks.is_idle_segment(address));
        }
        if let Some(&enough) = oversize.iter().find(|&&base| self.blocks.at(base).size >= goal) {
            return self.release(device, enough) > 0;
        }
        let mut released = 0;
        while let Some(largest) = oversize.pop().filter(|_| released < goal) {
            let size = self.release(device, largest);
            released += if self.has(Bug::OversizeMiscounted) { 0 } else { size };
        }
        released >= goal
    }

    fn sweep(&mut self, device: &mut dyn Device, owner: PoolId, kind: Kind) {
        for base in self.idle_segments(owner, kind) {
            self.release(device, base);
        }
        if self.settings.expandable {
            for address in self.blocks.free_in_pool(owner, kind).collect::<Vec<_>>() {
                self.trim(device, address);
            }
        }
    }

    pub(crate) fn sweep_default_pools(&mut self, device: &mut dyn Device) {
        self.sweep(device, PoolId::DEFAULT, Kind::Large);
        if !self.has(Bug::FlushSkipsSmallPool) {
            self.sweep(device, PoolId::DEFAULT, Kind::Small);
        }
    }

    pub(crate) fn sweep_released_pools(&mut self, device: &mut dyn Device, only: Option<PoolId>) {
        for (pool, uses) in self.pools.use_counts() {
            if (uses == 0 || self.has(Bug::FlushSweepsHeldPool)) && only.is_none_or(|p| p == pool) {
                self.sweep(device, pool, Kind::Small);
                self.sweep(device, pool, Kind::Large);
                if uses == 0 && !self.blocks.has_segment_of(pool) {
                    self.pools.forget(pool);
                }
            }
        }
    }
}
