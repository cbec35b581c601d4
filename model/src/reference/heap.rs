//! Segments, the blocks that tile them, and the order of the vacant ones (R2, R3, R9, R14).
//!
//! A block is known by its segment and its address, so nothing can join across segments.

use std::collections::BTreeSet;

use rustc_hash::FxHashMap;

use super::sizes::{self, Extent};
use crate::{Address, BlockState, Bytes, Home, Kind, PoolId, Span, StreamId};

/// Segments are numbered as they are made, so the lower number is the older segment.
pub(super) type SegmentId = u64;

/// Where a block is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct Place {
    pub address: Address,
    pub segment: SegmentId,
}

impl Place {
    fn after(self, block: &Block) -> Place {
        Place { address: self.address + block.size, ..self }
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Block {
    pub size: Bytes,
    pub state: BlockState,
    pub requested: Bytes,
    /// The collection clock when it last became free (R17).
    pub stamp: u64,
}

#[derive(Clone, Debug)]
pub(super) struct Segment {
    pub span: Span,
    pub home: Home,
    /// The page size of an expandable segment.
    pub page: Option<Bytes>,
}

/// A free block's position in its pool and stream (R9, V1).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Rank {
    size: Bytes,
    /// The segment's number where age counts, and 0 where it does not.
    age: SegmentId,
    place: Place,
}

#[derive(Clone, Debug, Default)]
pub(super) struct Heap {
    segments: FxHashMap<SegmentId, Segment>,
    blocks: FxHashMap<Place, Block>,
    made: SegmentId,
    order: Order,
}

/// The free and the unmapped blocks. It is told of each that comes or goes.
#[derive(Clone, Debug, Default)]
struct Order {
    oldest_first: bool,
    free: FxHashMap<Home, BTreeSet<Rank>>,
    unmapped: FxHashMap<Home, BTreeSet<Place>>,
    /// Where each of them starts, by where it ends.
    starts: FxHashMap<Place, Place>,
    /// Only the default large pool is ever collected, so only its clock is kept.
    clock: u64,
    inactive_split_change: (i64, i64),
}

impl Order {
    /// Notes that a block of `segment` has appeared or, if not `present`, gone.
    fn note(&mut self, segment: &Segment, place: Place, block: &Block, present: bool) {
        fn set<T: Ord>(members: &mut BTreeSet<T>, member: T, present: bool) {
            let changed = if present { members.insert(member) } else { members.remove(&member) };
            assert!(changed, "a vacant block is listed exactly once");
        }
        match block.state {
            BlockState::Free => {
                let age = if self.oldest_first { place.segment } else { 0 };
                let rank = Rank { size: block.size, age, place };
                set(self.free.entry(segment.home).or_default(), rank, present);
                // R37.
                if segment.page.is_none() && block.size < segment.span.size {
                    let sign = if present { 1 } else { -1 };
                    self.inactive_split_change.0 += sign;
                    self.inactive_split_change.1 += sign * block.size.0 as i64;
                }
            }
            BlockState::Unmapped => {
                set(self.unmapped.entry(segment.home).or_default(), place, present);
            }
            BlockState::Live | BlockState::Pending => return,
        }
        let end = place.after(block);
        _ = if present { self.starts.insert(end, place) } else { self.starts.remove(&end) };
    }
}

/// One segment, open for change.
struct Edit<'a> {
    id: SegmentId,
    segment: &'a Segment,
    blocks: &'a mut FxHashMap<Place, Block>,
    order: &'a mut Order,
}

impl Edit<'_> {
    fn put(&mut self, extent: Extent<u64>, state: BlockState, requested: Bytes) -> Place {
        let place = Place { address: Address(extent.address), segment: self.id };
        let block = Block { size: Bytes(extent.size), state, requested, stamp: self.order.clock };
        self.blocks.insert(place, block);
        self.order.note(self.segment, place, &block, true);
        place
    }

    fn take(&mut self, address: Address) -> (Extent<u64>, Block) {
        let place = Place { address, segment: self.id };
        let block = self.blocks.remove(&place).expect("a block starts at this address");
        self.order.note(self.segment, place, &block, false);
        (Extent { address: address.0, size: block.size.0 }, block)
    }

    /// Puts back a piece of a vacant block, unless it is empty.
    fn put_piece(&mut self, piece: Extent<u64>, state: BlockState) {
        if piece.size > 0 {
            self.put(piece, state, Bytes::ZERO);
        }
    }
}

impl Heap {
    pub fn new(oldest_first: bool) -> Heap {
        Heap { order: Order { oldest_first, ..Order::default() }, ..Heap::default() }
    }

    fn edit(&mut self, id: SegmentId) -> Edit<'_> {
        Edit { id, segment: &self.segments[&id], blocks: &mut self.blocks, order: &mut self.order }
    }

    pub fn segment(&self, place: Place) -> &Segment {
        &self.segments[&place.segment]
    }

    pub fn segments(&self) -> impl Iterator<Item = &Segment> {
        self.segments.values()
    }

    pub fn block(&self, place: Place) -> Block {
        self.blocks[&place]
    }

    /// R2: whether a block is its segment's only one.
    pub fn is_whole(&self, place: Place) -> bool {
        self.block(place).size == self.segment(place).span.size
    }

    /// The block below, in the same segment, if it is free or unmapped.
    pub fn vacant_below(&self, place: Place) -> Option<(Place, Block)> {
        self.order.starts.get(&place).map(|&below| (below, self.block(below)))
    }

    /// A block and those above it in the same segment, in order.
    fn upwards(&self, mut next: Place) -> impl Iterator<Item = (Place, Block)> {
        std::iter::from_fn(move || {
            let block = *self.blocks.get(&next)?;
            let after = next.after(&block);
            Some((std::mem::replace(&mut next, after), block))
        })
    }

    /// The blocks above, in the same segment, nearest first.
    pub fn above(&self, place: Place) -> impl Iterator<Item = (Place, Block)> {
        self.upwards(place.after(&self.block(place)))
    }

    /// The free blocks of a pool and stream that have at least `size` bytes, in R9 order.
    pub fn free_blocks(&self, home: Home, size: Bytes) -> impl DoubleEndedIterator<Item = Place> {
        let ranks = self.order.free.get(&home).into_iter();
        ranks
            .flat_map(move |ranks| ranks.range(Rank { size, ..Rank::default() }..))
            .map(|r| r.place)
    }

    /// The free blocks of a pool on all streams, in R9 order.
    pub fn free_in_pool(&self, owner: PoolId, kind: Kind) -> Vec<Place> {
        let homes = self.order.free.keys().filter(|home| (home.owner, home.kind) == (owner, kind));
        let streams: BTreeSet<StreamId> = homes.map(|home| home.stream).collect();
        let blocks = |stream| self.free_blocks(Home { owner, kind, stream }, Bytes::ZERO);
        streams.into_iter().flat_map(blocks).collect()
    }

    /// The unmapped blocks of a pool and stream, lowest first.
    pub fn unmapped_blocks(&self, home: Home) -> impl Iterator<Item = Place> {
        self.order.unmapped.get(&home).into_iter().flatten().copied()
    }

    /// Adds a segment that is one block.
    pub fn add(&mut self, span: Span, home: Home, page: Option<Bytes>, state: BlockState) -> Place {
        self.made += 1;
        self.segments.insert(self.made, Segment { span, home, page });
        let extent = Extent { address: span.address.0, size: span.size.0 };
        self.edit(self.made).put(extent, state, Bytes::ZERO)
    }

    /// Removes the segment of a whole block.
    pub fn remove(&mut self, place: Place) {
        self.edit(place.segment).take(place.address);
        self.segments.remove(&place.segment);
    }

    /// R12: the low `size` bytes of a free block become live, and the rest stays free.
    pub fn claim(&mut self, place: Place, size: Bytes, requested: Bytes) {
        let mut edit = self.edit(place.segment);
        let (low, rest) = sizes::split(edit.take(place.address).0, size.0);
        edit.put(low, BlockState::Live, requested);
        edit.put_piece(rest, BlockState::Free);
    }

    /// R23: a live block becomes pending.
    pub fn mark_pending(&mut self, place: Place) {
        let mut edit = self.edit(place.segment);
        let (extent, block) = edit.take(place.address);
        edit.put(extent, BlockState::Pending, block.requested);
    }

    /// R14: a block becomes free or unmapped, and joins the neighbours that are the same.
    pub fn vacate(&mut self, place: Place, state: BlockState) -> Place {
        let alike =
            |(place, block): (Place, Block)| (block.state == state).then_some(place.address);
        let (below, above) =
            (self.vacant_below(place).and_then(alike), self.above(place).next().and_then(alike));
        let mut edit = self.edit(place.segment);
        let mut joined = edit.take(place.address).0;
        if let Some(below) = below {
            joined = sizes::join(edit.take(below).0, joined);
        }
        if let Some(above) = above {
            joined = sizes::join(joined, edit.take(above).0);
        }
        edit.put(joined, state, Bytes::ZERO)
    }

    /// Makes `span`, which lies in a vacant block, a block of its own, ready to change state.
    pub fn cut(&mut self, holder: Place, span: Span) -> Place {
        let (mut edit, start) = (self.edit(holder.segment), holder.address);
        let (extent, block) = edit.take(start);
        let (low, rest) = sizes::split(extent, (span.address - start).0);
        let (middle, high) = sizes::split(rest, span.size.0);
        edit.put_piece(low, block.state);
        edit.put_piece(high, block.state);
        edit.put(middle, block.state, Bytes::ZERO)
    }

    /// R17: a lookup advances its pool's clock.
    pub fn tick(&mut self, home: Home) {
        self.order.clock += u64::from((home.owner, home.kind) == (PoolId::DEFAULT, Kind::Large));
    }

    /// R17: how many lookups a free block has sat through.
    pub fn age(&self, place: Place) -> u64 {
        self.order.clock - self.block(place).stamp
    }

    /// How the number and the bytes of the inactive splits have changed since the last call.
    pub fn take_inactive_split_change(&mut self) -> (i64, i64) {
        std::mem::take(&mut self.order.inactive_split_change)
    }

    pub fn layout(&self) -> Vec<crate::Segment> {
        let picture = |(&id, segment): (&SegmentId, &Segment)| crate::Segment {
            span: segment.span,
            home: segment.home,
            expandable: segment.page.is_some(),
            blocks: (self.upwards(Place { address: segment.span.address, segment: id }))
                .map(|(place, Block { size, state, .. })| crate::Block {
                    span: Span::new(place.address, size),
                    state,
                })
                .collect(),
        };
        self.segments.iter().map(picture).collect()
    }
}
