//! Segments, the blocks that tile them, and the lists of the vacant ones.

use std::collections::{BTreeMap, BTreeSet};

use allocheck_model::BlockState::{self, Free, Pending, Unmapped};
use allocheck_model::{Address, Bytes, Home, Kind, PoolId, Span, StreamId};

use crate::Bug;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Block {
    pub size: u64,
    /// The base of its segment.
    pub segment: u64,
    pub home: Home,
    pub state: BlockState,
    /// The page size, in an expandable segment.
    pub page: Option<u64>,
    pub requested: u64,
    /// The clock when it was last filed.
    pub stamp: u64,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Segment {
    pub size: u64,
    home: Home,
    expandable: bool,
    was_split: bool,
}

#[derive(Debug)]
pub(crate) struct Blocks {
    bug: Bug,
    pub segments: BTreeMap<u64, Segment>,
    by_address: BTreeMap<u64, Block>,
    /// By pool and stream, size and address.
    pub free: BTreeSet<(Home, u64, u64)>,
    unmapped: BTreeSet<(Home, u64)>,
    /// Lookups in the default large pool.
    pub clock: u64,
}

pub(crate) fn span(address: u64, size: u64) -> Span {
    Span::new(Address(address), Bytes(size))
}

impl Blocks {
    pub fn new(bug: Bug) -> Blocks {
        let (segments, by_address, free, unmapped) = Default::default();
        Blocks { bug, segments, by_address, free, unmapped, clock: 0 }
    }

    pub fn len(&self) -> usize {
        self.by_address.len()
    }

    pub fn get(&self, address: u64) -> Option<Block> {
        self.by_address.get(&address).copied()
    }

    pub fn at(&self, address: u64) -> Block {
        self.get(address).expect("a block starts here")
    }

    /// The size that a free block is listed under.
    fn filed(&self, size: u64) -> u64 {
        match self.bug {
            Bug::FiledSizeRoundedUp => size.next_multiple_of(1 << size.ilog2().saturating_sub(3)),
            Bug::FiledSizeTruncated => u64::from(size as u32),
            _ => size,
        }
    }

    pub fn put(&mut self, address: u64, block: Block) {
        match block.state {
            Free => self.free.insert((block.home, self.filed(block.size), address)),
            Unmapped => self.unmapped.insert((block.home, address)),
            _ => false,
        };
        self.by_address.insert(address, Block { stamp: self.clock, ..block });
    }

    pub fn take(&mut self, address: u64) -> Block {
        let block = self.by_address.remove(&address).expect("a block starts here");
        match block.state {
            Free => self.free.remove(&(block.home, self.filed(block.size), address)),
            Unmapped => self.unmapped.remove(&(block.home, address)),
            _ => false,
        };
        block
    }

    /// Adds a segment that is one block: unmapped if it has a page size, and otherwise free.
    pub fn add_segment(&mut self, base: u64, size: u64, home: Home, page: Option<u64>) {
        let segment = Segment { size, home, expandable: page.is_some(), was_split: false };
        self.segments.insert(base, segment);
        let state = if page.is_some() { Unmapped } else { Free };
        self.put(base, Block { size, segment: base, home, state, page, requested: 0, stamp: 0 });
    }

    /// Cuts a block in two at `offset`, if that is inside it.
    pub fn split(&mut self, address: u64, offset: u64) {
        if offset == 0 || offset >= self.at(address).size {
            return;
        }
        let block = Block { requested: 0, ..self.take(address) };
        self.put(address, Block { size: offset, ..block });
        if !(block.size - offset == 512 && self.bug == Bug::SplitDropsSliver) {
            self.put(address + offset, Block { size: block.size - offset, ..block });
        }
        self.segments.entry(block.segment).and_modify(|segment| segment.was_split = true);
    }

    fn are_neighbours(&self, low: &Block, high: &Block) -> bool {
        let alike = (low.home, low.page) == (high.home, high.page);
        low.segment == high.segment || alike && self.bug == Bug::CoalesceAcrossSegments
    }

    pub fn above(&self, address: u64) -> Option<(u64, Block)> {
        let block = self.at(address);
        let next = self.get(address + block.size)?;
        self.are_neighbours(&block, &next).then_some((address + block.size, next))
    }

    pub fn below(&self, address: u64) -> Option<(u64, Block)> {
        let (&start, block) = self.by_address.range(..address).next_back()?;
        let touches = start + block.size == address;
        (touches && self.are_neighbours(block, &self.at(address))).then_some((start, *block))
    }

    /// Makes a block free or unmapped, joins the neighbours that are the same, and returns its start.
    pub fn vacate(&mut self, address: u64, state: BlockState) -> u64 {
        let joins = |(_, other): &(u64, Block)| {
            other.state == state
                || (state, other.state, self.bug) == (Free, Pending, Bug::MergesWithPending)
        };
        let above = self.above(address).filter(joins);
        let below = self.below(address).filter(joins).filter(|_| match self.bug {
            Bug::NoMergeBelow => false,
            Bug::MergesOneSideOnly => above.is_none(),
            _ => true,
        });
        let start = below.map_or(address, |(start, _)| start);
        let mut joined = Block { state, size: 0, ..self.at(start) };
        for part in [below, above].into_iter().flatten().map(|part| part.0).chain([address]) {
            joined.size += self.take(part).size;
        }
        self.put(start, joined);
        start
    }

    /// Whether a free block is a segment that `cudaFree` can take.
    pub fn is_idle_segment(&self, address: u64) -> bool {
        self.segments.get(&address).is_some_and(|segment| {
            let is_whole = match self.bug {
                Bug::ReleasesSplitSegment => true,
                Bug::OnceSplitNeverReleased => !segment.was_split,
                _ => self.at(address).size == segment.size,
            };
            is_whole && !segment.expandable
        })
    }

    /// The free blocks of a pool and stream that have at least `size` bytes, best first.
    pub fn fitting(&self, home: Home, size: u64) -> impl Iterator<Item = u64> {
        let last = match self.bug {
            Bug::SearchRunsIntoNextStream => Home { stream: StreamId(u32::MAX), ..home },
            _ => home,
        };
        self.free.range((home, size, 0)..=(last, u64::MAX, u64::MAX)).map(|entry| entry.2)
    }

    /// The free blocks of a pool, by stream, size and address.
    pub fn free_in_pool(&self, owner: PoolId, kind: Kind) -> impl Iterator<Item = u64> {
        let first = |stream| (Home { owner, kind, stream: StreamId(stream) }, 0, 0);
        self.free.range(first(0)..first(u32::MAX)).map(|entry| entry.2)
    }

    /// The unmapped blocks of a pool and stream, lowest first.
    pub fn gaps(&self, home: Home) -> impl Iterator<Item = u64> {
        self.unmapped.range((home, 0)..(home, u64::MAX)).map(|entry| entry.1)
    }

    pub fn has_segment_of(&self, owner: PoolId) -> bool {
        self.segments.values().any(|segment| segment.home.owner == owner)
    }

    pub fn layout(&self) -> Vec<allocheck_model::Segment> {
        let picture = |(&base, &Segment { size, mut home, expandable, .. }): (&u64, &Segment)| {
            let blocks = self.by_address.range(base..base + size).map(|(&address, block)| {
                allocheck_model::Block { span: span(address, block.size), state: block.state }
            });
            let blocks: Vec<_> = blocks.collect();
            if self.bug == Bug::IdleSegmentLosesStream && blocks.iter().all(|b| b.state == Free) {
                home.stream = StreamId(0);
            }
            allocheck_model::Segment { span: span(base, size), home, expandable, blocks }
        };
        self.segments.iter().map(picture).collect()
    }
}
