//! A small, plain allocator with bugs that can be switched on.
//!
//! With [`Bug::None`] it follows `pytorch@2.11` under the settings in [`Planted::SETTINGS`]. It is an
//! allocator of its own so that neither the model nor the fast one carries a deliberate fault.

mod bugs;

use std::collections::{BTreeMap, BTreeSet};

use allocheck_model::policy::Key;
use allocheck_model::{
    Address, AllocError, Allocation, Allocator, BlockState, Bytes, Counter, Counters, Device,
    Event, Features, Home, Kind, MIB, PoolId, Request, Segment, Setup, Span, StreamId,
};

pub use bugs::Bug;

/// The allocator.
#[derive(Debug)]
pub struct Planted {
    bug: Bug,
    limit: u64,
    segments: BTreeMap<u64, (u64, Home)>,
    blocks: BTreeMap<u64, Block>,
    /// By pool and stream, size and address.
    free: BTreeSet<(Home, u64, u64)>,
    pending: Vec<(u64, Vec<Event>)>,
    allocated: u64,
    reserved: u64,
}

#[derive(Clone, Debug)]
struct Block {
    size: u64,
    segment: u64,
    home: Home,
    state: BlockState,
    streams: BTreeSet<StreamId>,
}

impl Planted {
    /// The settings that it follows.
    pub const SETTINGS: &[Key] = &[];

    /// An empty allocator with one bug.
    pub fn new(bug: Bug, setup: &Setup) -> Planted {
        let limit = setup.effective_limit().map_or(u64::MAX, |limit| limit.0);
        let (segments, blocks, free, pending) = Default::default();
        Planted { bug, limit, segments, blocks, free, pending, allocated: 0, reserved: 0 }
    }

    fn put(&mut self, address: u64, block: Block) {
        if block.state == BlockState::Free {
            self.free.insert((block.home, block.size, address));
        }
        self.blocks.insert(address, block);
    }

    fn take(&mut self, address: u64) -> Block {
        let block = self.blocks.remove(&address).expect("a block starts here");
        self.free.remove(&(block.home, block.size, address));
        block
    }

    fn grow(&mut self, device: &mut dyn Device, home: Home, size: u64) -> Option<u64> {
        let size =
            if size > MIB && size < 10 * MIB { 20 * MIB } else { size.next_multiple_of(2 * MIB) };
        if self.reserved + size > self.limit {
            return None;
        }
        let segment = device.malloc(Bytes(size)).ok()?.0;
        self.reserved += size;
        self.segments.insert(segment, (size, home));
        self.put(
            segment,
            Block { size, segment, home, state: BlockState::Free, streams: BTreeSet::new() },
        );
        Some(segment)
    }

    fn make_free(&mut self, mut address: u64) {
        let mut block = Block { state: BlockState::Free, ..self.take(address) };
        let (segment, home, bug) = (block.segment, block.home, self.bug);
        let joins = |other: &Block| {
            let same_segment = other.segment == segment || bug == Bug::CoalesceAcrossSegments;
            other.state == BlockState::Free && other.home == home && same_segment
        };
        if self.blocks.get(&(address + block.size)).is_some_and(joins) {
            block.size += self.take(address + block.size).size;
        }
        if let Some((&below, other)) = self.blocks.range(..address).next_back()
            && below + other.size == address
            && joins(other)
            && bug != Bug::NoMergeBelow
        {
            block = Block { size: other.size + block.size, ..self.take(below) };
            address = below;
        }
        self.put(address, block);
    }

    fn complete_pending(&mut self, mut finished: impl FnMut(Event) -> bool) {
        let done = self.pending.extract_if(.., |(_, events)| events.iter().all(|e| finished(*e)));
        for (address, _) in done.collect::<Vec<_>>() {
            self.make_free(address);
        }
    }
}

impl Allocator for Planted {
    fn alloc(
        &mut self,
        device: &mut dyn Device,
        request: Request,
    ) -> Result<Allocation, AllocError> {
        if request.size == Bytes::ZERO {
            return Ok(Allocation::NULL);
        }
        let size = (request.size.0.wrapping_add(511) & !511).max(512);
        let wrapped = self.bug == Bug::RoundingWraps && size < request.size.0;
        if request.size >= Request::TOO_LARGE && !wrapped {
            return Err(AllocError::TooLarge);
        }
        self.complete_pending(|event| device.event_finished(event) == Ok(true));
        let kind = if size <= MIB { Kind::Small } else { Kind::Large };
        let home = Home { owner: PoolId::DEFAULT, kind, stream: request.stream };
        let cached = self.free.range((home, size, 0)..=(home, u64::MAX, u64::MAX)).next();
        let found =
            cached.map(|entry| entry.2).or_else(|| self.grow(device, home, size)).or_else(|| {
                self.empty_cache(device, None);
                self.grow(device, home, size)
            });
        let address = found.ok_or(AllocError::OUT_OF_MEMORY)?;

        let mut block = self.take(address);
        let least_spare = match kind {
            Kind::Small => 512,
            Kind::Large if self.bug == Bug::SplitsAtThreshold => MIB,
            Kind::Large => MIB + 1,
        };
        if block.size - size >= least_spare {
            self.put(address + size, Block { size: block.size - size, ..block.clone() });
            block.size = size;
        }
        self.allocated += block.size;
        let allocation = Allocation::new(Address(address), Bytes(block.size), 0);
        self.put(address, Block { state: BlockState::Live, ..block });
        Ok(allocation)
    }

    fn free(&mut self, device: &mut dyn Device, allocation: Allocation, _: Request) {
        let Some(block) = self.blocks.get_mut(&allocation.address.0) else { return };
        self.allocated -= block.size;
        let streams = std::mem::take(&mut block.streams);
        if streams.is_empty() || self.bug == Bug::IgnoresRecordedStreams {
            return self.make_free(allocation.address.0);
        }
        block.state = BlockState::Pending;
        // A block whose event is refused stays pending for good, which is safe.
        if let Ok(events) = streams.into_iter().map(|stream| device.record_event(stream)).collect()
        {
            self.pending.push((allocation.address.0, events));
        }
    }

    fn features(&self) -> Features {
        Features { pools: false, configure: false, adopt: false, ..Features::CACHING }
    }

    fn record_stream(&mut self, _: &mut dyn Device, allocation: Allocation, stream: StreamId) {
        let block = self.blocks.get_mut(&allocation.address.0);
        if let Some(block) = block.filter(|block| block.home.stream != stream) {
            block.streams.insert(stream);
        }
    }

    fn empty_cache(&mut self, device: &mut dyn Device, _: Option<PoolId>) {
        self.complete_pending(|event| device.wait_event(event).is_ok());
        let mut idle: Vec<_> = self.free.iter().copied().collect();
        idle.sort_by_key(|(home, ..)| home.kind == Kind::Small);
        for (_, size, address) in idle {
            let Some(&(whole, _)) = self.segments.get(&address) else { continue };
            let is_idle = size == whole || self.bug == Bug::ReleasesSplitSegment;
            if is_idle && device.free(Address(address)).is_ok() {
                self.take(address);
                self.segments.remove(&address);
                self.reserved -= if self.bug == Bug::ReservedNotLowered { 0 } else { whole };
            }
        }
    }

    fn counters(&self) -> Counters {
        Counters::default()
            .with(Counter::Allocated, self.allocated)
            .with(Counter::Reserved, self.reserved)
    }

    fn layout(&self) -> Option<Vec<Segment>> {
        let span = |address, size| Span::new(Address(address), Bytes(size));
        let segments = self.segments.iter().map(|(&base, &(size, home))| {
            let blocks = self.blocks.range(base..base + size).map(|(&address, block)| {
                allocheck_model::Block { span: span(address, block.size), state: block.state }
            });
            Segment { span: span(base, size), home, expandable: false, blocks: blocks.collect() }
        });
        Some(segments.collect())
    }
}
