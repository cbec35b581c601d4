//! Giving memory back: collection, oversize segments, and the flush.

use allocheck_model::{Address, Device, Kind, PoolId};

use super::{BinId, BlockId, Fast, Stats};

impl<S: Stats> Fast<S> {
    #[inline(never)]
    pub(super) fn segment_became_idle(&mut self, device: &mut dyn Device, block: BlockId) {
        let clock = self.clock;
        let (_, segment) = self.segment_at(self.blocks[block].address());
        segment.idle_since = clock;
        let bin = segment.bin;
        self.unmap_fresh_pages(device, bin, block);
    }

    /// The free blocks of a pool that `wanted` picks, in the order of a sweep.
    fn pick(
        &self,
        owner: PoolId,
        kind: Kind,
        wanted: impl Fn(BlockId) -> bool,
    ) -> Vec<(BinId, BlockId)> {
        // Nothing smaller than the smallest segment or page can go back.
        let blocks = |bin: BinId| self.bins[bin.index()].in_order(&self.blocks, 2 << 20);
        let mut bins: Vec<_> = self.bins_of(owner, kind).collect();
        bins.sort_by_key(|bin| self.streams.rank(self.bins[bin.index()].home.stream));
        let all = bins.into_iter().flat_map(|bin| blocks(bin).map(move |b| (bin, b)));
        all.filter(|(_, block)| wanted(*block)).collect()
    }

    pub(super) fn collect(&mut self, device: &mut dyn Device) {
        let Some(target) = self.tuning.collect_above.filter(|t| self.reserved() > *t) else {
            return;
        };
        let idle = self.pick(PoolId::DEFAULT, Kind::Large, |b| self.blocks[b].is_whole());
        let since = |block: BlockId| self.segments[&self.blocks[block].address()].idle_since;
        let mut idle: Vec<_> = idle.into_iter().map(|(bin, b)| (bin, b, since(b))).collect();
        let mut before = usize::MAX;
        while self.reserved() > target && (1..before).contains(&idle.len()) {
            before = idle.len();
            let sum: u128 = idle.iter().map(|(_, _, since)| u128::from(*since)).sum();
            let mean = (sum / before as u128) as u64;
            idle.retain(|&(bin, block, since)| {
                since > mean
                    || self.blocks[block].is_expandable()
                    || !self.free_segment(device, bin, block)
            });
        }
    }

    /// Says whether enough went to make the driver worth asking again.
    pub(super) fn shed_oversize(&mut self, device: &mut dyn Device, bin: BinId, size: u64) -> bool {
        let mut owed = size.max(self.tuning.max_split);
        let oversize = self.bins[bin.index()].in_order(&self.blocks, self.tuning.max_split);
        let oversize = oversize.take_while(|&block| {
            self.blocks[block].size < owed || !self.blocks[block].is_expandable()
        });
        let idle: Vec<_> =
            oversize.filter(|&block| self.blocks[block].is_whole_ordinary()).collect();
        if let Some(&block) =
            idle.get(idle.partition_point(|&block| self.blocks[block].size < owed))
        {
            return self.free_segment(device, bin, block);
        }
        idle.into_iter().rev().any(|block| {
            let size = self.blocks[block].size;
            if self.free_segment(device, bin, block) {
                owed = owed.saturating_sub(size);
            }
            owed == 0
        })
    }

    /// Returns all that may be returned, or only the memory of one released pool.
    pub fn flush(&mut self, device: &mut dyn Device, only: Option<PoolId>) {
        if only.is_none() && !self.pools.suspended {
            self.synchronize(device, None);
            self.sweep(device, PoolId::DEFAULT, [Kind::Large, Kind::Small]);
        }
        let released = self.pools.private.iter().filter(|(_, pool)| pool.uses == 0);
        let released = released.map(|(id, _)| *id).filter(|id| only.unwrap_or(*id) == *id);
        for pool in released.collect::<Vec<_>>() {
            if only.is_some() {
                self.synchronize(device, only);
            }
            self.sweep(device, pool, [Kind::Small, Kind::Large]);
            self.pools.drop_if_empty(pool);
        }
        self.drop_unused_arena(device);
    }

    fn sweep(&mut self, device: &mut dyn Device, owner: PoolId, kinds: [Kind; 2]) {
        for kind in kinds {
            for (bin, block) in
                self.pick(owner, kind, |block| self.blocks[block].is_whole_ordinary())
            {
                self.free_segment(device, bin, block);
            }
            if !self.tuning.has_expandable_segments {
                continue;
            }
            for (bin, block) in self.pick(owner, kind, |block| self.blocks[block].is_expandable()) {
                if !self.tuning.is_documented() {
                    self.unmap_whole_pages(device, bin, block);
                } else if self.blocks[block].is_whole() {
                    self.unmap_fresh_pages(device, bin, block);
                }
            }
        }
    }

    /// Says whether the driver took it.
    fn free_segment(&mut self, device: &mut dyn Device, bin: BinId, block: BlockId) -> bool {
        let freed = device.free(Address(self.blocks[block].address())).is_ok();
        if freed {
            self.count_driver_call(bin.kind(), self.blocks[block].size, -1, true);
            self.bins[bin.index()].remove(&self.blocks, block);
            self.remove_segment(bin, block);
        }
        freed
    }
}
