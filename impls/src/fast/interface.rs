//! The fast allocator as an [`Allocator`].

use allocheck_model::policy::Settings;
use allocheck_model::{
    Address, AllocError, Allocation, Allocator, Block, BlockState, Bytes, Counter, Counters,
    Device, Features, MemoryStats, PoolId, PoolOp, Request, Segment, Span, StreamId,
};

use super::{Fast, Handle, State, Stats};

impl<S: Stats> Allocator for Fast<S> {
    #[inline]
    fn alloc(
        &mut self,
        device: &mut dyn Device,
        request: Request,
    ) -> Result<Allocation, AllocError> {
        self.allocate(device, request.size, request.stream)
    }

    #[inline]
    fn free(&mut self, device: &mut dyn Device, allocation: Allocation, _: Request) {
        self.release(device, allocation.into());
    }

    fn features(&self) -> Features {
        Features { configure: !self.tuning.is_documented(), ..Features::CACHING }
    }

    fn record_stream(&mut self, _: &mut dyn Device, allocation: Allocation, stream: StreamId) {
        self.share(allocation.into(), stream);
    }

    fn empty_cache(&mut self, device: &mut dyn Device, only: Option<PoolId>) {
        self.flush(device, only);
    }

    fn pool(&mut self, _: &mut dyn Device, pool: PoolId, op: PoolOp) {
        self.change_pool(pool, op);
    }

    fn configure(&mut self, _: &mut dyn Device, _: &str, settings: &Settings) {
        self.tuning.reconfigure(settings);
        self.retune_bins();
        self.reconsider_plain();
    }

    fn adopt(&mut self, segment: &Segment, requests: &[Bytes]) -> Vec<Allocation> {
        let Segment { span, home, expandable, .. } = *segment;
        let bin = self.pair(home.owner, home.stream).for_kind(home.kind);
        self.tuning.has_expandable_segments |= expandable;
        self.reconsider_plain();
        let page = if expandable { self.tuning.page(home.kind) } else { 0 };
        let mut rest = self.add_segment(bin, span.address.0, span.size.0, page, State::Free);
        self.bins[bin.index()].insert(&self.blocks, rest);
        let mapped = span.size - segment.bytes(BlockState::Unmapped);
        self.count_driver_call(home.kind, mapped.0, 1, !expandable);
        let mut live = Vec::new();
        for Block { span, state } in segment.blocks.iter().filter(|b| b.state != BlockState::Free) {
            // The gauges must move as if the block had been cut from the middle of the rest.
            let was_whole = self.blocks[rest].is_whole();
            let whole_size = self.blocks[rest].size;
            let block = self.carve(bin, rest, *span);
            let ends = [self.blocks[block].below.id(), self.blocks[block].above.id()];
            rest = ends[1];
            if *state == BlockState::Unmapped {
                self.file_unmapped(bin, block);
                continue;
            }
            let requested = requests[live.len()].0;
            self.blocks.make_live(block, requested);
            self.stats.allocated(home.kind, span.size.0, requested);
            self.count_oversize(span.size.0, 1);
            if !expandable {
                let free_ends = ends.map(|end| i64::from(self.blocks[end].is(State::Free)));
                let count = free_ends[0] + free_ends[1] - i64::from(!was_whole);
                let bytes = (whole_size * u64::from(was_whole)) as i64 - span.size.0 as i64;
                self.stats.inactive_splits_changed(home.kind, count, bytes);
            }
            live.push(Allocation::new(span.address, span.size, Handle { block, bin }.into()));
        }
        live
    }

    #[inline]
    fn counters(&self) -> Counters {
        (self.stats.counters())
            .with(Counter::Reserved, self.reserved())
            .with(Counter::Retries, self.rare.num_alloc_retries as u64)
            .with(Counter::Ooms, self.rare.num_ooms as u64)
    }

    fn layout(&self) -> Option<Vec<Segment>> {
        let block = |id| {
            let node = &self.blocks[id];
            let state = match () {
                _ if node.is(State::Free) => BlockState::Free,
                _ if node.is(State::Pending) => BlockState::Pending,
                _ if node.is(State::Unmapped) => BlockState::Unmapped,
                _ => BlockState::Live,
            };
            Block { span: node.span(), state }
        };
        let segments = self.segments.iter().map(|(&base, segment)| Segment {
            span: Span::new(Address(base), Bytes(segment.size)),
            home: self.bins[segment.bin.index()].home,
            expandable: segment.page != 0,
            blocks: self.blocks.upwards(segment.first).map(block).collect(),
        });
        Some(segments.collect())
    }

    fn memory_stats(&self) -> Option<MemoryStats> {
        self.stats.memory_stats(&self.rare)
    }
}
