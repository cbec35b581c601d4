//! The fast allocator as an [`Allocator`].

use allocheck_model::policy::Settings;
use allocheck_model::{
    Address, AllocError, Allocation, Allocator, Block, BlockState, Bytes, Counter, Counters,
    Device, Features, MemoryStats, PoolId, PoolOp, Request, Segment, Span, StreamId,
};

use super::{Fast, State, Stats};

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
        self.try_adopt(segment, requests).unwrap_or_else(|error| panic!("{error}"))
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
