//! What the peers have in common: regions from the driver, cut into chunks, with the free ones in lists.

use std::collections::BTreeMap;

use slab::Slab;

use crate::{
    Address, Allocation, Block, BlockState, Bytes, Counter, Counters, Device, DriverError, Home,
    Request, Segment, Span,
};

/// A chunk, until it is joined to another or released.
pub type ChunkId = usize;

/// A list of free chunks. Lists are numbered from 0, and need no making.
pub type ListId = usize;

/// A free chunk's place in its list: its size class, then what breaks ties.
type Rank = (u64, u64);

#[derive(Clone, Copy, Debug)]
struct Chunk {
    span: Span,
    /// The neighbours in the same region.
    below: Option<ChunkId>,
    above: Option<ChunkId>,
    /// Where it is filed, if it is free.
    filed: Option<(ListId, Rank)>,
}

/// An allocator's memory. Chunks join only within one region and one list.
#[derive(Debug, Default)]
pub struct Chunks {
    chunks: Slab<Chunk>,
    lists: Vec<BTreeMap<Rank, ChunkId>>,
    classes: Option<fn(Bytes) -> u64>,
    filings: u64,
    requested: Bytes,
    allocated: Bytes,
    reserved: Bytes,
}

impl Chunks {
    /// Lists that go by the class of a size and then newest first, not by size and then address.
    pub fn newest_first(class: fn(Bytes) -> u64) -> Chunks {
        Chunks { classes: Some(class), ..Chunks::default() }
    }

    /// Where a chunk lies.
    pub fn span(&self, id: ChunkId) -> Span {
        self.chunks[id].span
    }

    /// How many chunks there are, live or free.
    pub fn count(&self) -> usize {
        self.chunks.len()
    }

    /// The bytes obtained from the driver.
    pub fn reserved(&self) -> Bytes {
        self.reserved
    }

    /// The smallest chunk of a list that holds `size`, the lowest on a tie.
    pub fn best_fit(&self, list: ListId, size: Bytes) -> Option<ChunkId> {
        self.first_from_class(list, size.0)
    }

    /// The first chunk of a list that is of this class or a higher one.
    pub fn first_from_class(&self, list: ListId, class: u64) -> Option<ChunkId> {
        self.lists.get(list)?.range((class, 0)..).next().map(|(_, id)| *id)
    }

    /// The free chunk that is exactly `span`, in a list that goes by size and address.
    pub fn find(&self, list: ListId, span: Span) -> Option<ChunkId> {
        self.lists.get(list)?.get(&(span.size.0, span.address.0)).copied()
    }

    /// Obtains a region and files it in `list` as one chunk.
    pub fn grow(
        &mut self,
        device: &mut dyn Device,
        list: ListId,
        size: Bytes,
    ) -> Result<ChunkId, DriverError> {
        let span = Span::new(device.malloc(size)?, size);
        self.reserved += size;
        let id = self.chunks.insert(Chunk { span, below: None, above: None, filed: None });
        self.file(id, list);
        Ok(id)
    }

    /// Hands out the low `size` bytes of a free chunk. The rest stays in its list.
    pub fn take(&mut self, id: ChunkId, size: Bytes, request: Request) -> Allocation {
        let list = self.unfile(id);
        let Chunk { span, above, .. } = self.chunks[id];
        if size < span.size {
            let span = Span::between(span.address + size, span.end());
            let rest = self.chunks.insert(Chunk { span, below: None, above: None, filed: None });
            self.chunks[id].span.size = size;
            self.link(id, Some(rest));
            self.link(rest, above);
            self.file(rest, list);
        }
        self.requested += request.size;
        self.allocated += size;
        Allocation::new(span.address, size, id as u64)
    }

    /// Frees a block into `list`.
    pub fn give_back(&mut self, allocation: Allocation, request: Request, list: ListId) {
        if allocation.address != Address::NULL {
            let id = allocation.handle as ChunkId;
            self.requested -= request.size;
            self.allocated -= self.span(id).size;
            self.join_and_file(id, list);
        }
    }

    /// Moves every chunk of one list into another.
    pub fn absorb(&mut self, from: ListId, into: ListId) {
        while let Some(id) = self.first_from_class(from, 0) {
            self.unfile(id);
            self.join_and_file(id, into);
        }
    }

    /// The free chunks that are whole regions, list by list and in each list's order.
    pub fn idle_regions(&self) -> Vec<ChunkId> {
        let free = self.lists.iter().flat_map(BTreeMap::values).copied();
        free.filter(|&id| self.chunks[id].below.or(self.chunks[id].above).is_none()).collect()
    }

    /// Returns every idle region to the driver.
    pub fn release_idle_regions(&mut self, device: &mut dyn Device) {
        for id in self.idle_regions() {
            if device.free(self.span(id).address).is_ok() {
                self.unfile(id);
                self.reserved -= self.chunks.remove(id).span.size;
            }
        }
    }

    /// The requested, allocated and reserved bytes.
    pub fn counters(&self) -> Counters {
        Counters::default()
            .with(Counter::Requested, self.requested.0)
            .with(Counter::Allocated, self.allocated.0)
            .with(Counter::Reserved, self.reserved.0)
    }

    /// Each region as a segment.
    pub fn layout(&self) -> Vec<Segment> {
        let region = |first: &Chunk| {
            let chunks = std::iter::successors(Some(first), |c| Some(&self.chunks[c.above?]));
            let state = |c: &Chunk| c.filed.map_or(BlockState::Live, |_| BlockState::Free);
            let blocks: Vec<_> = chunks.map(|c| Block { span: c.span, state: state(c) }).collect();
            let span = Span::new(first.span.address, blocks.iter().map(|b| b.span.size).sum());
            Segment { span, home: Home::default(), expandable: false, blocks }
        };
        self.chunks
            .iter()
            .map(|(_, chunk)| chunk)
            .filter(|c| c.below.is_none())
            .map(region)
            .collect()
    }

    fn join_and_file(&mut self, mut id: ChunkId, list: ListId) {
        let in_list = |other: &ChunkId| self.chunks[*other].filed.is_some_and(|(l, _)| l == list);
        let Chunk { below, above, .. } = self.chunks[id];
        let (below, above) = (below.filter(in_list), above.filter(in_list));
        if let Some(below) = below {
            self.unfile(below);
            self.join(below, id);
            id = below;
        }
        if let Some(above) = above {
            self.unfile(above);
            self.join(id, above);
        }
        self.file(id, list);
    }

    fn join(&mut self, low: ChunkId, high: ChunkId) {
        let high = self.chunks.remove(high);
        self.chunks[low].span.size += high.span.size;
        self.link(low, high.above);
    }

    fn link(&mut self, low: ChunkId, high: Option<ChunkId>) {
        self.chunks[low].above = high;
        if let Some(high) = high {
            self.chunks[high].below = Some(low);
        }
    }

    fn file(&mut self, id: ChunkId, list: ListId) {
        let Span { address, size } = self.span(id);
        self.filings += 1;
        let rank = self.classes.map_or((size.0, address.0), |class| (class(size), !self.filings));
        if self.lists.len() <= list {
            self.lists.resize_with(list + 1, BTreeMap::new);
        }
        self.lists[list].insert(rank, id);
        self.chunks[id].filed = Some((list, rank));
    }

    fn unfile(&mut self, id: ChunkId) -> ListId {
        let (list, rank) = self.chunks[id].filed.take().expect("the chunk is free");
        self.lists[list].remove(&rank);
        list
    }
}
