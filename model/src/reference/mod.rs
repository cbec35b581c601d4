//! The reference model: each policy's rules, written plainly.
//!
//! Comments cite the rules of `docs/policies.md` by number. This file holds what every policy does
//! on a hit and on a free. What happens on a miss is in `miss`, and the arithmetic is in [`sizes`].

mod arena;
mod expandable;
mod heap;
mod miss;
mod owners;
mod pending;
mod release;
pub mod sizes;

use crate::policy::{Family, Settings};
use crate::{
    Address, AllocError, Allocation, Allocator, BlockState, Bytes, Counters, Device, Features,
    Home, Kind, MemoryStats, PoolId, PoolOp, Request, Segment, Setup, StreamId,
};
use arena::Arena;
use heap::{BlockId, Heap};
use owners::Owners;
use pending::Pending;

/// A caching allocator that follows its policy to the letter.
#[derive(Clone, Debug)]
pub struct Reference {
    family: Family,
    settings: Settings,
    total: Bytes,
    limit: Option<Bytes>,
    heap: Heap,
    owners: Owners,
    pending: Pending,
    arena: Option<Arena>,
    stats: MemoryStats,
}

/// The model of the setup's policy.
pub fn model_of(setup: &Setup) -> Box<dyn Allocator> {
    match setup.policy.as_ref().map(|policy| (policy.family(), policy.options())) {
        Some((Family::Peer(peer), options)) => (peer.new)(options, setup),
        _ => Box::new(Reference::new(setup)),
    }
}

/// A request once it is rounded and routed.
#[derive(Clone, Copy, Debug)]
struct Need {
    size: Bytes,
    home: Home,
}

impl Reference {
    /// An empty allocator under the setup's policy, or under `pytorch` if it names none.
    pub fn new(setup: &Setup) -> Reference {
        let policy = setup.policy.clone().unwrap_or_default();
        let (family, settings) = (policy.family(), policy.settings().clone());
        Reference {
            family,
            total: setup.device.total(),
            limit: setup.effective_limit(),
            heap: Heap::new(family.rules().oldest_segment_first),
            owners: Owners::new(family.rules()),
            pending: Pending::default(),
            arena: None,
            stats: MemoryStats {
                max_split_size: settings.max_split.0 as i64,
                ..Default::default()
            },
            settings,
        }
    }

    fn is_documented(&self) -> bool {
        self.family == Family::Documented
    }

    /// R5-R7, R25.
    fn need(&self, request: Request) -> Need {
        let size = Bytes(match self.family {
            Family::Documented => sizes::documented::round(request.size.0),
            _ => sizes::pytorch::round(request.size.0, &self.settings.divisions),
        });
        let kind = if sizes::is_small(size.0) { Kind::Small } else { Kind::Large };
        let owner = self.owners.route(request.stream);
        Need { size, home: Home { owner, kind, stream: request.stream } }
    }

    /// R10, R11, R17, R30: the cached block that serves a request.
    fn lookup(&mut self, need: Need, takes_expandable: bool) -> Option<BlockId> {
        if self.collection_target().is_some() {
            self.heap.tick(need.home);
        }
        let best = self.best_fit(need, takes_expandable)?;
        let Settings { max_split, max_non_split_rounding, .. } = self.settings;
        let block = self.heap.block(best).size;
        let refused =
            sizes::pytorch::refuses(block.0, need.size.0, max_split.0, max_non_split_rounding.0);
        (!refused).then_some(best)
    }

    /// R12: whether a request takes only the low end of a block.
    fn splits(&self, block: Bytes, size: Bytes, home: Home) -> bool {
        let small = home.kind == Kind::Small;
        let by_size = match self.family {
            Family::Documented => sizes::documented::splits(block.0, size.0, small),
            _ => {
                let finely = small || self.settings.expandable;
                sizes::pytorch::splits(block.0, size.0, finely, self.settings.max_split.0)
            }
        };
        by_size && !self.owners.options(home.owner).no_split
    }

    /// Makes `size` bytes of a free block live, or all of it, and counts them (R36).
    fn hand_out(&mut self, id: BlockId, size: Bytes, requested: Bytes) -> Allocation {
        let kind = self.heap.segment(id).home.kind;
        self.heap.claim(id, size, requested);
        self.stats.allocation.shift(kind, 1);
        self.stats.allocated_bytes.shift(kind, size.0 as i64);
        self.stats.active.shift(kind, 1);
        self.stats.active_bytes.shift(kind, size.0 as i64);
        self.stats.requested_bytes.shift(kind, requested.0 as i64);
        if size >= self.settings.max_split {
            self.stats.oversize_allocations.shift(1);
        }
        self.count_inactive_splits(kind);
        Allocation::new(self.heap.block(id).address, size, id.0.into())
    }

    /// R13, R14, R36: a freed block becomes free.
    fn complete(&mut self, device: &mut dyn Device, id: BlockId) {
        let (block, kind) = (*self.heap.block(id), self.heap.segment(id).home.kind);
        let joined = self.heap.vacate(id, BlockState::Free);
        self.stats.active.shift(kind, -1);
        self.stats.active_bytes.shift(kind, -(block.size.0 as i64));
        self.stats.requested_bytes.shift(kind, -(block.requested.0 as i64));
        self.count_inactive_splits(kind);
        if self.is_documented() {
            self.return_pages_at_once(device, joined);
        }
    }

    /// R37: the net change since the last call is one rise or fall.
    fn count_inactive_splits(&mut self, kind: Kind) {
        let (count, bytes) = self.heap.take_inactive_split_change();
        self.stats.inactive_split.shift(kind, count);
        self.stats.inactive_split_bytes.shift(kind, bytes);
    }
}

fn block_of(allocation: Allocation) -> Option<BlockId> {
    (allocation.address != Address::NULL).then_some(BlockId(allocation.handle as u32))
}

impl Allocator for Reference {
    fn alloc(
        &mut self,
        device: &mut dyn Device,
        request: Request,
    ) -> Result<Allocation, AllocError> {
        // R4.
        match request.size {
            Bytes::ZERO => return Ok(Allocation::NULL),
            size if size >= Request::TOO_LARGE => return Err(AllocError::TooLarge),
            _ => {}
        }
        if !self.owners.suspends() {
            self.poll_events(device);
        }
        let need = self.need(request);
        let id = match self.lookup(need, self.settings.expandable) {
            Some(id) => id,
            None => self.miss(device, need).ok_or_else(|| self.fail(device, need))?,
        };
        let (block, home) = (self.heap.block(id).size, self.heap.segment(id).home);
        let size = if self.splits(block, need.size, home) { need.size } else { block };
        Ok(self.hand_out(id, size, request.size))
    }

    fn free(&mut self, device: &mut dyn Device, allocation: Allocation, _: Request) {
        let Some(id) = block_of(allocation) else { return };
        let (size, kind) = (self.heap.block(id).size, self.heap.segment(id).home.kind);
        self.stats.allocation.shift(kind, -1);
        self.stats.allocated_bytes.shift(kind, -(size.0 as i64));
        if size >= self.settings.max_split {
            self.stats.oversize_allocations.shift(-1);
        }
        if !self.make_pending(device, id) {
            self.complete(device, id);
        }
    }

    fn features(&self) -> Features {
        Features { configure: !self.is_documented(), ..Features::CACHING }
    }

    fn record_stream(&mut self, _: &mut dyn Device, allocation: Allocation, stream: StreamId) {
        if let Some(id) = block_of(allocation) {
            self.note_use(id, stream);
        }
    }

    fn empty_cache(&mut self, device: &mut dyn Device, only: Option<PoolId>) {
        self.flush(device, only);
    }

    fn pool(&mut self, _: &mut dyn Device, pool: PoolId, op: PoolOp) {
        self.owners.apply(pool, op);
    }

    fn configure(&mut self, _: &mut dyn Device, _: &str, settings: &Settings) {
        self.settings = settings.clone();
    }

    fn adopt(&mut self, segment: &Segment, requests: &[Bytes]) -> Vec<Allocation> {
        let page = segment.expandable.then(|| self.page(segment.home.kind));
        let mut rest = self.heap.add(segment.span, segment.home, page, BlockState::Free);
        let mut live = Vec::new();
        for block in segment.blocks.iter().filter(|block| block.state != BlockState::Free) {
            let id = self.heap.cut(rest, block.span);
            rest = self.heap.block(id).above.unwrap_or(rest);
            match block.state {
                BlockState::Unmapped => _ = self.heap.vacate(id, BlockState::Unmapped),
                _ => live.push(self.hand_out(id, block.span.size, requests[live.len()])),
            }
        }
        let mapped = segment.span.size - segment.bytes(BlockState::Unmapped);
        self.count_reserved(segment.home.kind, mapped.0 as i64, segment.expandable);
        live
    }

    fn counters(&self) -> Counters {
        self.stats.counters()
    }

    fn layout(&self) -> Option<Vec<Segment>> {
        Some(self.heap.layout())
    }

    fn memory_stats(&self) -> Option<MemoryStats> {
        Some(self.stats.clone())
    }
}
