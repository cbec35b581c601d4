//! The fast allocator.
//!
//! This file is the hot path: a hit and a free. Blocks live in one arena (`blocks`), and each pool and
//! stream has a bin that finds the best fit in a few steps (`bin`). All else is out of line.

mod adopt;
pub mod arithmetic;
mod bin;
mod blocks;
mod fresh_pages;
mod growth;
mod interface;
mod pools;
mod reclaim;
mod stats;
mod streams;
mod treap;
mod tuning;
mod virtual_memory;

use std::collections::BTreeMap;

use allocheck_model::{
    Address, AllocError, Allocation, Bytes, Device, Kind, MemoryStats, Request, Setup, StreamId,
};

pub use adopt::BadSegment;
pub use stats::{Basic, Figure, Full, Stats, Totals};

use bin::{Bin, BinId};
use blocks::{BlockId, Blocks, EDGE, State};
use fresh_pages::FreshPages;
use pools::Pools;
use streams::Streams;
use tuning::Tuning;

/// An address-exact caching allocator that frees by handle.
///
/// `S` says which statistics it keeps.
#[derive(Debug)]
pub struct Fast<S: Stats = Basic> {
    blocks: Blocks,
    /// Small and large bins alternate, in pairs of one owner and stream.
    bins: Vec<Bin>,
    /// The default owner's small bin for each stream, or [`BinId::NONE`].
    default_bins: Vec<BinId>,
    /// Whether a request needs only rounding to 512, a lookup and a split.
    plain: bool,
    stats: S,
    tuning: Tuning,
    segments: BTreeMap<u64, SegmentRecord>,
    streams: Streams,
    pools: Pools,
    fresh_pages: Option<FreshPages>,
    /// Lookups in the default large pool while collection is on.
    clock: u64,
    /// The statistics that no hit moves.
    rare: Box<MemoryStats>,
}

#[derive(Clone, Copy, Debug)]
struct SegmentRecord {
    size: u64,
    bin: BinId,
    /// Splits and merges keep the lower block's id, so this never changes.
    first: BlockId,
    /// 0 for an ordinary segment.
    page: u64,
    /// The clock when it last became all free.
    idle_since: u64,
}

/// Names a live block. It must go back to the allocator that it came from, once.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Handle {
    block: BlockId,
    bin: BinId,
}

impl Handle {
    /// The handle of a request for no bytes.
    pub const NULL: Handle = Handle { block: EDGE, bin: BinId(0) };
}

impl From<Allocation> for Handle {
    #[inline]
    fn from(allocation: Allocation) -> Handle {
        Handle { block: allocation.handle as u32, bin: BinId((allocation.handle >> 32) as u32) }
    }
}

impl From<Handle> for u64 {
    #[inline]
    fn from(handle: Handle) -> u64 {
        u64::from(handle.bin.0) << 32 | u64::from(handle.block)
    }
}

impl<S: Stats> Fast<S> {
    /// An empty allocator under the setup's policy, or under `pytorch` if it names none.
    pub fn new(setup: &Setup) -> Fast<S> {
        let tuning = Tuning::new(setup);
        let rare = MemoryStats { max_split_size: tuning.max_split as i64, ..Default::default() };
        Fast {
            blocks: Blocks::new(tuning.rules.oldest_segment_first),
            bins: Vec::new(),
            default_bins: Vec::new(),
            plain: tuning.is_plain(),
            stats: S::default(),
            segments: BTreeMap::new(),
            streams: Streams::default(),
            pools: Pools::default(),
            fresh_pages: None,
            clock: 0,
            rare: Box::new(rare),
            tuning,
        }
    }

    /// The statistics that it keeps on the hot path.
    pub fn stats(&self) -> &S {
        &self.stats
    }

    /// Hands out a block. [`Handle::from`] the result is all that a free needs.
    #[inline(always)]
    pub fn allocate(
        &mut self,
        device: &mut dyn Device,
        requested: Bytes,
        stream: StreamId,
    ) -> Result<Allocation, AllocError> {
        let requested = requested.0;
        if self.plain
            && requested.wrapping_sub(1) < Request::TOO_LARGE.0 - 1
            && let Some(&pair) = self.default_bins.get(stream.0 as usize)
        {
            let size = arithmetic::to_quantum(requested);
            let bin = pair.for_size(size);
            if let Some(home) = self.bins.get(bin.index())
                && let Some(block) = home.take_quickly(&self.blocks, size)
            {
                return Ok(self.hand_out(Handle { block, bin }, size, home.least_spare, requested));
            }
        }
        self.allocate_by_all_rules(device, requested, stream)
    }

    #[inline(never)]
    fn allocate_by_all_rules(
        &mut self,
        device: &mut dyn Device,
        requested: u64,
        stream: StreamId,
    ) -> Result<Allocation, AllocError> {
        if requested.wrapping_sub(1) >= Request::TOO_LARGE.0 - 1 {
            return if requested == 0 { Ok(Allocation::NULL) } else { Err(AllocError::TooLarge) };
        }
        if self.streams.has_pending() && !self.pools.suspended {
            self.poll(device);
        }
        let size = self.tuning.round(requested);
        let bin = self.route(stream).for_size(size);
        let handle = match self.take_cached(bin, size, self.tuning.expandable) {
            Some(block) => Handle { block, bin },
            None => self.miss(device, bin, size)?,
        };
        let whole = size >= self.tuning.max_split && !self.tuning.expandable;
        let least_spare = if whole { u64::MAX } else { self.bins[handle.bin.index()].least_spare };
        Ok(self.hand_out(handle, size, least_spare, requested))
    }

    /// Takes the block that the policy picks out of its bin.
    #[inline(always)]
    fn take_cached(&mut self, id: BinId, size: u64, takes_expandable: bool) -> Option<BlockId> {
        let (bin, blocks, tuning) = (&self.bins[id.index()], &self.blocks, &self.tuning);
        self.clock += u64::from(tuning.collect_above.is_some() && bin.is_collected());
        let mut found = bin.best(blocks, size)?;
        while !takes_expandable && blocks[found].is_expandable() {
            found = bin.after(blocks, found)?;
        }
        // Only a block with room to grow can have a successor of smaller reach.
        while blocks.room_above(found) > 0
            && let Some(next) = bin.after(blocks, found)
            && blocks.reach(next) < blocks.reach(found)
        {
            found = next;
        }
        let too_big = arithmetic::too_big_from(size, tuning.max_split, tuning.non_split_rounding);
        (blocks[found].size < too_big).then(|| bin.remove(blocks, found)).map(|()| found)
    }

    /// Makes a block that is in no bin live, less a spare end of at least `least_spare` bytes.
    #[inline(always)]
    fn hand_out(
        &mut self,
        handle: Handle,
        size: u64,
        least_spare: u64,
        requested: u64,
    ) -> Allocation {
        let Handle { block, bin } = handle;
        let node = &self.blocks[block];
        let (address, whole_size) = (node.address(), node.size);
        let (is_ordinary, was_whole) = (!node.is_expandable(), node.is_whole());
        let splits = whole_size - size >= least_spare;
        let size = if splits { size } else { whole_size };
        self.stats.allocated(bin.kind(), size, requested);
        if S::FULL {
            if is_ordinary && !was_whole {
                self.stats.inactive_splits_changed(bin.kind(), -i64::from(!splits), -(size as i64));
            } else if is_ordinary {
                let spare = (whole_size - size) as i64;
                self.stats.inactive_splits_changed(bin.kind(), splits.into(), spare);
            }
            self.count_oversize(size, 1);
        }
        if splits {
            let spare = self.blocks.split_live(handle, size, requested);
            self.bins[bin.index()].insert(&self.blocks, spare);
        } else {
            self.blocks.make_live(handle, requested);
        }
        Allocation::new(Address(address), Bytes(size), handle.into())
    }

    /// Takes a block back.
    ///
    /// # Panics
    /// If the handle names no live block.
    #[inline(always)]
    pub fn release(&mut self, device: &mut dyn Device, handle: Handle) {
        if !self.blocks.is_named(handle, State::Live) {
            return self.release_unusual(device, handle);
        }
        self.count_free(handle);
        self.complete(device, handle);
    }

    #[inline(always)]
    fn count_free(&mut self, handle: Handle) {
        let size = self.blocks[handle.block].size;
        self.stats.freed(handle.bin.kind(), size);
        if S::FULL {
            self.count_oversize(size, -1);
        }
    }

    #[inline(always)]
    fn count_oversize(&mut self, size: u64, change: i64) {
        if size >= self.tuning.max_split {
            self.rare.oversize_allocations.shift(change);
        }
    }

    /// Makes a freed block free.
    #[inline(always)]
    fn complete(&mut self, device: &mut dyn Device, Handle { block, bin }: Handle) {
        let size = self.blocks[block].size;
        self.stats.completed(bin.kind(), size, self.blocks.requested(block));
        let (block, neighbours) = self.absorb_free_neighbours(bin, block);
        if S::FULL && !self.blocks[block].is_expandable() {
            let (is_split, merged) = (!self.blocks[block].is_whole(), self.blocks[block].size);
            let bytes = (merged * u64::from(is_split)) as i64 - (merged - size) as i64;
            self.stats.inactive_splits_changed(bin.kind(), i64::from(is_split) - neighbours, bytes);
        }
        self.bins[bin.index()].insert(&self.blocks, block);
        if self.tuning.watches_idle_segments && self.blocks[block].is_whole() {
            self.segment_became_idle(device, block);
        }
    }

    /// Marks a block free and merges it. Returns the result, in no bin, and how many it took in.
    #[inline(always)]
    fn absorb_free_neighbours(&mut self, bin: BinId, mut block: BlockId) -> (BlockId, i64) {
        let bin = &self.bins[bin.index()];
        let (below, above) = (self.blocks[block].below, self.blocks[block].above);
        let mut neighbours = 0;
        if above.is_free() {
            bin.remove(&self.blocks, above.id());
            self.blocks.merge(block, above.id());
            neighbours += 1;
        }
        if below.is_free() {
            bin.remove(&self.blocks, below.id());
            self.blocks.merge(below.id(), block);
            (block, neighbours) = (below.id(), neighbours + 1);
        }
        self.blocks.set_state(block, State::Free);
        (block, neighbours)
    }

    /// To be called when anything that `plain` depends on may have changed.
    fn reconsider_plain(&mut self) {
        self.plain =
            self.tuning.is_plain() && !self.streams.has_pending() && !self.pools.is_routing();
    }

    /// The segment that holds an address, with its base.
    fn segment_at(&mut self, address: u64) -> (u64, &mut SegmentRecord) {
        let found = self.segments.range_mut(..=address).next_back();
        found.map(|(base, record)| (*base, record)).expect("every block lies in a segment")
    }

    fn reserved(&self) -> u64 {
        self.rare.reserved_bytes.bytes().0
    }

    /// Counts a driver call that obtained memory (`sign` 1) or released it (`sign` -1).
    fn count_driver_call(&mut self, kind: Kind, size: u64, sign: i64, ordinary: bool) {
        let rare = &mut self.rare;
        rare.reserved_bytes.shift(kind, sign * size as i64);
        *(if sign > 0 { &mut rare.num_device_alloc } else { &mut rare.num_device_free }) += 1;
        if ordinary {
            rare.segment.shift(kind, sign);
            rare.oversize_segments.shift(sign * i64::from(size >= self.tuning.max_split));
        }
    }
}
