//! A miss: getting memory from the driver, and failing to.

use allocheck_model::{AllocError, Bytes, Device, Home, Kind, Oom, OomFigures, PoolId};

use super::{BinId, BlockId, Fast, Handle, SegmentRecord, State, Stats};

impl<S: Stats> Fast<S> {
    /// Finds a block of at least `size` bytes that is in no bin.
    #[cold]
    pub(super) fn miss(
        &mut self,
        device: &mut dyn Device,
        bin: BinId,
        size: u64,
    ) -> Result<Handle, AllocError> {
        let frozen = self.pools.capturing && !self.tuning.rules.releases_in_capture;
        if !frozen {
            self.collect(device);
        }
        let mut found = self.grow(device, bin, size).or_else(|| self.borrow(bin, size));
        if found.is_none() && !frozen && self.shed_oversize(device, bin, size) {
            found = self.grow(device, bin, size);
        }
        if found.is_none() && !self.pools.suspended && !self.tuning.is_documented() {
            self.flush(device, None);
            self.rare.num_alloc_retries += 1;
            found = self.grow(device, bin, size);
        }
        found.ok_or_else(|| self.out_of_memory(device, bin, size))
    }

    fn grow(&mut self, device: &mut dyn Device, bin: BinId, size: u64) -> Option<Handle> {
        let want = self.tuning.segment_size(size);
        if self.reserved() + want > self.tuning.limit.unwrap_or(u64::MAX) {
            return None;
        }
        let block = if !self.tuning.expandable {
            let address = device.malloc(Bytes(want)).ok()?;
            self.count_driver_call(bin.kind(), want, 1, true);
            self.add_segment(bin, address.0, want, 0, State::Free)
        } else if self.tuning.is_documented() {
            self.map_fresh_pages(device, bin, want)?
        } else {
            self.expand(device, bin, size)?
        };
        Some(Handle { block, bin })
    }

    fn borrow(&mut self, own: BinId, size: u64) -> Option<Handle> {
        let Home { owner: PoolId::DEFAULT, kind, stream } = self.bins[own.index()].home else {
            return None;
        };
        let lenders = self.pools.private.values().filter(|p| p.options.use_on_oom && p.uses > 0);
        let bins: Vec<_> =
            lenders.filter_map(|p| Some(p.pairs.get(&stream)?.for_kind(kind))).collect();
        bins.into_iter()
            .find_map(|bin| Some(Handle { block: self.take_cached(bin, size, false)?, bin }))
    }

    /// Records a new segment, and returns its one block, which is not filed anywhere yet.
    pub(super) fn add_segment(
        &mut self,
        bin: BinId,
        address: u64,
        size: u64,
        page: u64,
        state: State,
    ) -> BlockId {
        let first = self.blocks.add_whole(address, size, state, page != 0);
        self.segments
            .insert(address, SegmentRecord { size, bin, first, page, idle_since: self.clock });
        self.bins[bin.index()].cover(size);
        if let Some(pool) = self.pools.private.get_mut(&self.bins[bin.index()].home.owner) {
            pool.segments += 1;
        }
        first
    }

    /// Forgets the segment of a whole block that is not filed anywhere.
    pub(super) fn remove_segment(&mut self, bin: BinId, block: BlockId) {
        self.segments.remove(&self.blocks[block].address());
        self.blocks.discard(block);
        if let Some(pool) = self.pools.private.get_mut(&self.bins[bin.index()].home.owner) {
            pool.segments -= 1;
        }
    }

    fn out_of_memory(&mut self, device: &mut dyn Device, bin: BinId, size: u64) -> AllocError {
        self.rare.num_ooms += 1;
        let pairs = self.pools.private.values().flat_map(|pool| pool.pairs.values());
        let private = pairs.flat_map(|pair| [*pair, pair.for_kind(Kind::Large)]);
        let private_free = private.flat_map(|bin| self.bins[bin.index()].in_order(&self.blocks, 0));
        let allocated = self.stats.counters().get(allocheck_model::Counter::Allocated);
        AllocError::OutOfMemory(Oom::Figures(Box::new(OomFigures {
            family: self.tuning.family,
            expandable: self.tuning.expandable,
            want: Bytes(self.tuning.segment_size(size)),
            exceeded_reserve: (self.tuning.chosen_reserve()).filter(|reserve| {
                self.tuning.expandable
                    && (reserve.0 + 1..=self.tuning.total).contains(&self.tuning.segment_size(size))
            }),
            card: device.memory_info(),
            limit: self.tuning.limit.map(Bytes),
            allocated: Bytes(allocated.unwrap_or_default()),
            reserved: Bytes(self.reserved()),
            private_free: Bytes(private_free.map(|block| self.blocks[block].size).sum()),
            largest_free: Bytes(self.bins[bin.index()].largest(&self.blocks)),
        })))
    }
}
