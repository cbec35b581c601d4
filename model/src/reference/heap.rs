//! Segments, the blocks that tile them, and the order of the vacant ones (R2, R3, R9, R14).
//!
//! A block is linked only to its neighbours in its own segment, so nothing can join across segments.

use std::collections::BTreeSet;

use rustc_hash::FxHashMap;
use slab::Slab;

use super::sizes::{self, Extent};
use crate::{Address, BlockState, Bytes, Home, Kind, PoolId, Span};

/// Names a block. Of two that are split or joined, the lower keeps its name.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct BlockId(pub u32);

#[derive(Clone, Copy, Debug)]
pub(super) struct Block {
    pub address: Address,
    pub size: Bytes,
    pub state: BlockState,
    pub requested: Bytes,
    pub below: Option<BlockId>,
    pub above: Option<BlockId>,
    segment: u32,
    /// The collection clock when it last became free (R17).
    stamp: u64,
}

impl Block {
    fn extent(&self) -> Extent<u64> {
        Extent { address: self.address.0, size: self.size.0 }
    }
}

#[derive(Clone, Debug)]
pub(super) struct Segment {
    pub span: Span,
    pub home: Home,
    /// The page size of an expandable segment.
    pub page: Option<Bytes>,
    /// How many segments were made before it where age counts (V1), and 0 where it does not.
    serial: u64,
    first: BlockId,
}

/// A free block's position in its pool and stream (R9, V1).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Rank {
    size: Bytes,
    serial: u64,
    address: Address,
    id: BlockId,
}

#[derive(Clone, Debug, Default)]
pub(super) struct Heap {
    segments: Slab<Segment>,
    blocks: Slab<Block>,
    free: FxHashMap<Home, BTreeSet<Rank>>,
    unmapped: FxHashMap<Home, BTreeSet<(Address, BlockId)>>,
    oldest_first: bool,
    made: u64,
    /// Only the default large pool is ever collected, so only its clock is kept.
    clock: u64,
    inactive_split_change: (i64, i64),
}

/// What can be asked.
impl Heap {
    pub fn new(oldest_first: bool) -> Heap {
        Heap { oldest_first, ..Heap::default() }
    }

    pub fn block(&self, id: BlockId) -> &Block {
        &self.blocks[id.0 as usize]
    }

    /// The segment that a block is in.
    pub fn segment(&self, id: BlockId) -> &Segment {
        &self.segments[self.block(id).segment as usize]
    }

    pub fn segments(&self) -> impl Iterator<Item = &Segment> {
        self.segments.iter().map(|(_, segment)| segment)
    }

    /// R2: whether a block is its segment's only one.
    pub fn is_whole(&self, id: BlockId) -> bool {
        self.block(id).size == self.segment(id).span.size
    }

    /// A neighbour, if there is one and it is in this state.
    pub fn if_in(&self, state: BlockState, neighbour: Option<BlockId>) -> Option<BlockId> {
        neighbour.filter(|&id| self.block(id).state == state)
    }

    /// A block and those above it in the same segment, in order.
    pub fn upwards(&self, from: BlockId) -> impl Iterator<Item = &Block> {
        std::iter::successors(Some(self.block(from)), |block| Some(self.block(block.above?)))
    }

    /// The free blocks of a pool and stream that have at least `size` bytes, in R9 order.
    pub fn free_blocks(&self, home: Home, size: Bytes) -> impl DoubleEndedIterator<Item = BlockId> {
        static NONE: BTreeSet<Rank> = BTreeSet::new();
        let ranks = self.free.get(&home).unwrap_or(&NONE);
        ranks.range(Rank { size, ..Rank::default() }..).map(|rank| rank.id)
    }

    /// The free blocks of a pool on all streams, in R9 order.
    pub fn free_in_pool(&self, owner: PoolId, kind: Kind) -> Vec<BlockId> {
        let in_pool = self.free.iter().filter(|(home, _)| (home.owner, home.kind) == (owner, kind));
        let mut streams: Vec<_> = in_pool.collect();
        streams.sort_by_key(|(home, _)| home.stream);
        streams.into_iter().flat_map(|(_, ranks)| ranks).map(|rank| rank.id).collect()
    }

    /// The unmapped blocks of a pool and stream, lowest first.
    pub fn unmapped_blocks(&self, home: Home) -> impl Iterator<Item = BlockId> {
        self.unmapped.get(&home).into_iter().flatten().map(|(_, id)| *id)
    }

    /// R17: how many lookups a free block has sat through.
    pub fn age(&self, id: BlockId) -> u64 {
        self.clock - self.block(id).stamp
    }

    pub fn layout(&self) -> Vec<crate::Segment> {
        let picture = |segment: &Segment| crate::Segment {
            span: segment.span,
            home: segment.home,
            expandable: segment.page.is_some(),
            blocks: (self.upwards(segment.first))
                .map(|b| crate::Block { span: Span::new(b.address, b.size), state: b.state })
                .collect(),
        };
        self.segments().map(picture).collect()
    }
}

/// What can be done. Each change unlists the vacant blocks that it touches, and settles them again.
impl Heap {
    /// Adds a segment that is one block.
    pub fn add(
        &mut self,
        span: Span,
        home: Home,
        page: Option<Bytes>,
        state: BlockState,
    ) -> BlockId {
        let first = BlockId(self.blocks.vacant_key() as u32);
        let serial = if self.oldest_first { self.made } else { 0 };
        self.made += 1;
        let segment = self.segments.insert(Segment { span, home, page, serial, first }) as u32;
        let (Span { address, size }, requested) = (span, Bytes::ZERO);
        let (below, above, stamp) = (None, None, self.clock);
        self.blocks.insert(Block { address, size, state, requested, below, above, segment, stamp });
        self.settle(first, state);
        first
    }

    /// Removes the segment of a whole block.
    pub fn remove(&mut self, id: BlockId) {
        self.unlist(id);
        self.segments.remove(self.blocks.remove(id.0 as usize).segment as usize);
    }

    /// R27: drops the lists of a pool that has no segment left.
    pub fn forget(&mut self, owner: PoolId) {
        self.free.retain(|home, _| home.owner != owner);
        self.unmapped.retain(|home, _| home.owner != owner);
    }

    /// R12: the low `size` bytes of a free block become live, and the rest stays free.
    pub fn claim(&mut self, id: BlockId, size: Bytes, requested: Bytes) {
        self.unlist(id);
        if let Some(rest) = self.split(id, size) {
            self.settle(rest, BlockState::Free);
        }
        self.block_mut(id).requested = requested;
        self.settle(id, BlockState::Live);
    }

    /// R23: a live block becomes pending.
    pub fn mark_pending(&mut self, id: BlockId) {
        self.settle(id, BlockState::Pending);
    }

    /// R14: a block becomes free or unmapped, and joins the neighbours that are the same.
    pub fn vacate(&mut self, mut id: BlockId, state: BlockState) -> BlockId {
        self.unlist(id);
        if let Some(above) = self.if_in(state, self.block(id).above) {
            self.unlist(above);
            self.join(id, above);
        }
        if let Some(below) = self.if_in(state, self.block(id).below) {
            self.unlist(below);
            self.join(below, id);
            id = below;
        }
        self.settle(id, state);
        id
    }

    /// Makes `span`, which lies in a vacant block, a block of its own, ready to change state.
    pub fn cut(&mut self, holder: BlockId, span: Span) -> BlockId {
        let Block { address, state, .. } = *self.block(holder);
        self.unlist(holder);
        let mut middle = holder;
        if span.address > address {
            middle = self.split(holder, span.address - address).expect("the span is in the block");
            self.settle(holder, state);
        }
        if let Some(high) = self.split(middle, span.size) {
            self.settle(high, state);
        }
        self.settle(middle, state);
        middle
    }

    /// R17: a lookup advances its pool's clock.
    pub fn tick(&mut self, home: Home) {
        self.clock += u64::from((home.owner, home.kind) == (PoolId::DEFAULT, Kind::Large));
    }

    /// How the number and the bytes of the inactive splits have changed since the last call.
    pub fn take_inactive_split_change(&mut self) -> (i64, i64) {
        std::mem::take(&mut self.inactive_split_change)
    }

    fn block_mut(&mut self, id: BlockId) -> &mut Block {
        &mut self.blocks[id.0 as usize]
    }

    /// Leaves a block its low `size` bytes. The rest, if there is any, is a new block.
    fn split(&mut self, id: BlockId, size: Bytes) -> Option<BlockId> {
        let whole = *self.block(id);
        let (low, rest) = sizes::split(whole.extent(), size.0);
        if rest.size == 0 {
            return None;
        }
        let rest = Block { address: Address(rest.address), size: Bytes(rest.size), ..whole };
        let rest = BlockId(self.blocks.insert(rest) as u32);
        self.block_mut(id).size = Bytes(low.size);
        self.link(id, Some(rest));
        self.link(rest, whole.above);
        Some(rest)
    }

    fn join(&mut self, low: BlockId, high: BlockId) {
        let high = self.blocks.remove(high.0 as usize);
        self.block_mut(low).size = Bytes(sizes::join(self.block(low).extent(), high.extent()).size);
        self.link(low, high.above);
    }

    fn link(&mut self, low: BlockId, high: Option<BlockId>) {
        self.block_mut(low).above = high;
        if let Some(high) = high {
            self.block_mut(high).below = Some(low);
        }
    }

    /// Gives a block that is not listed its state, and lists it if that is a vacant one.
    fn settle(&mut self, id: BlockId, state: BlockState) {
        (self.block_mut(id).state, self.block_mut(id).stamp) = (state, self.clock);
        self.set_listed(id, true);
    }

    fn unlist(&mut self, id: BlockId) {
        self.set_listed(id, false);
    }

    #[inline(always)]
    fn set_listed(&mut self, id: BlockId, listed: bool) {
        fn set<T: Ord>(members: &mut BTreeSet<T>, member: T, listed: bool) {
            let changed = if listed { members.insert(member) } else { members.remove(&member) };
            assert!(changed, "a vacant block is listed exactly once");
        }
        let Block { address, size, state, .. } = *self.block(id);
        let Segment { home, serial, page, span, .. } = *self.segment(id);
        match state {
            BlockState::Free => {
                set(self.free.entry(home).or_default(), Rank { size, serial, address, id }, listed);
                // R37.
                if page.is_none() && size < span.size {
                    let sign = if listed { 1 } else { -1 };
                    self.inactive_split_change.0 += sign;
                    self.inactive_split_change.1 += sign * size.0 as i64;
                }
            }
            BlockState::Unmapped => {
                set(self.unmapped.entry(home).or_default(), (address, id), listed)
            }
            BlockState::Live | BlockState::Pending => {}
        }
    }
}
