//! The arena of blocks, each linked to its neighbours in its segment.
//!
//! With many blocks, an op costs what its cache misses cost. So a block is half a cache line, and its
//! links say whether its neighbours are free: a free never waits to read a neighbour that is live.
//!
//! Ids are not checked against the arena's length, which saves up to a tenth of an op. The arena never
//! shrinks, every id in a link was made by it, and a caller's handle goes through [`Blocks::is_named`].
//! Builds with debug assertions, as the tests and the fuzz targets are, check every id.
#![allow(unsafe_code, reason = "the benchmarks show that it pays")]

use std::cell::Cell;
use std::collections::BTreeMap;
use std::ops::Index;

use allocheck_model::{Address, Bytes, Span};

use super::{BinId, Handle};

/// Where a block is in the arena, in the 8-byte steps that a processor can index by.
pub(super) type BlockId = u32;

/// How far apart ids are.
const ID_STEP: BlockId = (size_of::<Node>() / 8) as BlockId;

#[inline(always)]
fn index_of(id: BlockId) -> usize {
    (id / ID_STEP) as usize
}

/// Block 0 stands beyond both ends of every segment, and for an empty tree. Writes to it are harmless.
pub(super) const EDGE: BlockId = 0;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum State {
    /// The edge, or an id that is not in use.
    Absent,
    Live,
    /// Live, and recorded on other streams.
    Shared,
    Pending,
    Free,
    Unmapped,
}

/// Addresses are multiples of 256 at least, which leaves their low bits for these.
const STATE_BITS: u64 = 7;
const EXPANDABLE_BIT: u64 = 8;

/// Stands for any difference between a block and its request that is too large to keep in the block.
const HUGE_PADDING: u32 = u32::MAX;

/// A block's id, and whether that block is free.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Neighbour(u32);

impl Neighbour {
    #[inline]
    fn new(id: BlockId, state: State) -> Neighbour {
        Neighbour(id | u32::from(state == State::Free))
    }

    #[inline]
    pub fn id(self) -> BlockId {
        self.0 & !1
    }

    #[inline]
    pub fn is_free(self) -> bool {
        self.0 & 1 == 1
    }
}

#[derive(Clone, Debug, Default)]
#[repr(align(32))]
pub(super) struct Node {
    tagged_address: u64,
    pub size: u64,
    pub below: Neighbour,
    pub above: Neighbour,
    /// A free block's links in its bin. One that was handed out keeps its bin and its padding here.
    pub children: [Cell<u32>; 2],
}

impl Node {
    #[inline]
    pub fn address(&self) -> u64 {
        self.tagged_address & !(STATE_BITS | EXPANDABLE_BIT)
    }

    #[inline]
    pub fn is(&self, state: State) -> bool {
        self.tagged_address & STATE_BITS == state as u64
    }

    #[inline]
    pub fn is_expandable(&self) -> bool {
        self.tagged_address & EXPANDABLE_BIT != 0
    }

    #[inline]
    pub fn is_whole(&self) -> bool {
        self.below.0 | self.above.0 == 0
    }

    /// Whether, if free, it is a segment that `cudaFree` can take.
    pub fn is_whole_ordinary(&self) -> bool {
        self.is_whole() && !self.is_expandable()
    }

    pub fn span(&self) -> Span {
        Span::new(Address(self.address()), Bytes(self.size))
    }

    #[inline]
    fn tag(&mut self, state: State) {
        self.tagged_address = self.tagged_address & !STATE_BITS | state as u64;
    }
}

#[derive(Debug)]
pub(super) struct Blocks {
    nodes: Vec<Node>,
    /// The number of each block's segment, if the policy breaks ties by age; otherwise empty.
    ages: Vec<u64>,
    segments_made: u64,
    /// The ids that are not in use, linked through their first child.
    unused: BlockId,
    /// The requested size of each block whose padding is [`HUGE_PADDING`] or more.
    heavily_padded: BTreeMap<BlockId, u64>,
}

impl Index<BlockId> for Blocks {
    type Output = Node;

    #[inline(always)]
    fn index(&self, id: BlockId) -> &Node {
        debug_assert!(self.has(id));
        // SAFETY: as the module's documentation says.
        unsafe { &*self.nodes.as_ptr().byte_add(id as usize * 8) }
    }
}

impl Blocks {
    pub fn new(oldest_first: bool) -> Blocks {
        let ages = vec![0; usize::from(oldest_first)];
        let (nodes, heavily_padded) = (vec![Node::default()], BTreeMap::new());
        Blocks { nodes, ages, segments_made: 0, unused: EDGE, heavily_padded }
    }

    /// Whether a caller's handle names a block in that state. A block that went to another bin than its
    /// own would leave links behind that lead anywhere.
    #[inline(always)]
    pub fn is_named(&self, Handle { block, bin }: Handle, state: State) -> bool {
        assert!(self.has(block), "the handle is not one of this allocator's");
        self[block].is(state) && self[block].children[0].get() == bin.0
    }

    /// What was asked for when a block was handed out.
    #[inline(always)]
    pub fn requested(&self, id: BlockId) -> u64 {
        match self[id].children[1].get() {
            HUGE_PADDING => self.heavily_padded_request(id),
            padding => self[id].size - u64::from(padding),
        }
    }

    #[cold]
    fn heavily_padded_request(&self, id: BlockId) -> u64 {
        self.heavily_padded[&id]
    }

    #[inline(always)]
    fn note_request(&mut self, id: BlockId, bin: BinId, requested: u64) {
        let padding = match u32::try_from(self[id].size.wrapping_sub(requested)) {
            Ok(padding) if padding != HUGE_PADDING => padding,
            _ => self.note_heavily_padded(id, requested),
        };
        self.node_mut(id).children = [bin.0, padding].map(Cell::new);
    }

    #[cold]
    fn note_heavily_padded(&mut self, id: BlockId, requested: u64) -> u32 {
        self.heavily_padded.insert(id, requested);
        HUGE_PADDING
    }

    #[inline(always)]
    fn has(&self, id: BlockId) -> bool {
        // The rotation makes an id that is between two blocks a huge index.
        (id.rotate_right(ID_STEP.ilog2()) as usize) < self.nodes.len()
    }

    #[inline(always)]
    fn node_mut(&mut self, id: BlockId) -> &mut Node {
        debug_assert!(self.has(id));
        // SAFETY: as the module's documentation says.
        unsafe { &mut *self.nodes.as_mut_ptr().byte_add(id as usize * 8) }
    }

    /// Changes a block's state, and tells its neighbours.
    #[inline(always)]
    pub fn set_state(&mut self, id: BlockId, state: State) {
        let node = self.node_mut(id);
        node.tag(state);
        let (below, above) = (node.below.id(), node.above.id());
        self.node_mut(below).above = Neighbour::new(id, state);
        self.node_mut(above).below = Neighbour::new(id, state);
    }

    #[inline(always)]
    pub fn make_live(&mut self, Handle { block: id, bin }: Handle, requested: u64) {
        self.note_request(id, bin, requested);
        self.set_state(id, State::Live);
    }

    /// Makes the low `size` bytes of a free block live, and returns the rest as a new free block.
    #[inline(always)]
    pub fn split_live(
        &mut self,
        Handle { block: id, bin }: Handle,
        size: u64,
        requested: u64,
    ) -> BlockId {
        let below = self[id].below.id();
        let rest = self.cut(id, size, [State::Live, State::Free]);
        self.node_mut(id).tag(State::Live);
        self.note_request(id, bin, requested);
        self.node_mut(below).above = Neighbour::new(id, State::Live);
        rest
    }

    /// The unmapped bytes directly above a block.
    #[inline]
    pub fn room_above(&self, id: BlockId) -> u64 {
        let above = self[id].is_expandable().then(|| &self[self[id].above.id()]);
        above.filter(|above| above.is(State::Unmapped)).map_or(0, |above| above.size)
    }

    pub fn reach(&self, id: BlockId) -> u64 {
        self[id].size + self.room_above(id)
    }

    /// Whether the free block `a` is chosen before the free block `b`.
    #[inline(always)]
    pub fn precedes(&self, a: BlockId, b: BlockId) -> bool {
        let key = |id: BlockId, tie: u64| u128::from(self[id].size) << 64 | u128::from(tie);
        if !self.ages.is_empty() {
            let (age_a, age_b) = (self.ages[index_of(a)], self.ages[index_of(b)]);
            if age_a != age_b {
                return key(a, age_a) < key(b, age_b);
            }
        }
        key(a, self[a].tagged_address) < key(b, self[b].tagged_address)
    }

    /// A block and those above it in its segment.
    pub fn upwards(&self, from: BlockId) -> impl Iterator<Item = BlockId> {
        std::iter::successors(Some(from), |&id| Some(self[id].above.id()).filter(|&id| id != EDGE))
    }

    #[inline(always)]
    fn add(&mut self, node: Node) -> BlockId {
        if self.unused == EDGE {
            self.make_room();
        }
        let id = self.unused;
        self.unused = std::mem::replace(self.node_mut(id), node).children[0].get();
        id
    }

    /// Adds a fixed number of ids, so that no single op touches much new memory.
    #[cold]
    fn make_room(&mut self) {
        let first = self.nodes.len() as BlockId * ID_STEP;
        let end = first.checked_add(32 * ID_STEP).expect("there are fewer than 2^30 blocks");
        let linked = |next| Node { children: [next, EDGE].map(Cell::new), ..Node::default() };
        self.nodes
            .extend((first + ID_STEP..end).step_by(ID_STEP as usize).chain([EDGE]).map(linked));
        if !self.ages.is_empty() {
            self.ages.resize(self.nodes.len(), 0);
        }
        self.unused = first;
    }

    /// The only block of a new segment.
    pub fn add_whole(
        &mut self,
        address: u64,
        size: u64,
        state: State,
        expandable: bool,
    ) -> BlockId {
        assert!(address.is_multiple_of(256), "the driver aligns to 256 bytes");
        let tagged_address = address | state as u64 | if expandable { EXPANDABLE_BIT } else { 0 };
        let id = self.add(Node { tagged_address, size, ..Node::default() });
        self.segments_made += 1;
        if let Some(age) = self.ages.get_mut(index_of(id)) {
            *age = self.segments_made;
        }
        id
    }

    #[inline(always)]
    pub fn discard(&mut self, id: BlockId) {
        let next = std::mem::replace(&mut self.unused, id);
        let node = self.node_mut(id);
        node.children[0].set(next);
        node.tagged_address = State::Absent as u64;
    }

    /// Cuts a vacant block down to `size`, and returns the rest as a new block in the same `state`.
    #[inline(always)]
    pub fn split(&mut self, id: BlockId, size: u64, state: State) -> BlockId {
        self.cut(id, size, [state; 2])
    }

    #[inline(always)]
    fn cut(&mut self, id: BlockId, size: u64, [low_state, state]: [State; 2]) -> BlockId {
        let Node { tagged_address, size: whole, above, .. } = self[id];
        let (tagged_address, below) = (tagged_address + size, Neighbour::new(id, low_state));
        let rest =
            self.add(Node { tagged_address, size: whole - size, below, above, ..Node::default() });
        self.node_mut(above.id()).below = Neighbour::new(rest, state);
        let low = self.node_mut(id);
        (low.size, low.above) = (size, Neighbour::new(rest, state));
        if !self.ages.is_empty() {
            self.ages[index_of(rest)] = self.ages[index_of(id)];
        }
        rest
    }

    /// Adds `high` to `low`, its neighbour below. [`set_state`](Self::set_state) must follow.
    #[inline(always)]
    pub fn merge(&mut self, low: BlockId, high: BlockId) {
        let Node { size, above, .. } = self[high];
        let merged = self.node_mut(low);
        (merged.size, merged.above) = (merged.size + size, above);
        self.discard(high);
    }
}
