//! The blocks that the subject has handed out, as seen from outside.

use std::collections::BTreeMap;

use allocheck_model::trace::Slot;
use allocheck_model::{Address, AllocId, Allocation, Bytes, PoolId, Request, Span, StreamId};

/// A live block.
#[derive(Clone, Debug, Default)]
pub struct Live {
    /// Its name in the trace.
    pub id: AllocId,
    /// What was asked for.
    pub request: Request,
    /// Its bytes: the whole block if the subject tells its size, and otherwise the request.
    pub span: Span,
    /// The driver's range that it lies in.
    pub region: Span,
    pub(super) tells_size: bool,
    /// The owner that it was routed to, if only one could be.
    pub(crate) owner: Option<PoolId>,
    pub(super) other_streams: Vec<StreamId>,
    /// The slots of the nearest live blocks below and above.
    neighbours: [Option<Slot>; 2],
    /// Its index in `LiveBlocks::listed`.
    position: u32,
}

impl Live {
    pub(crate) fn new(
        id: AllocId,
        request: Request,
        block: &Allocation,
        owner: Option<PoolId>,
    ) -> Live {
        let span = Span::new(block.address, block.size.unwrap_or(request.size));
        Live { id, request, span, tells_size: block.size.is_some(), owner, ..Live::default() }
    }
}

#[derive(Debug, Default)]
pub(crate) struct LiveBlocks {
    /// By slot. One that is vacant holds the default.
    blocks: Vec<Live>,
    /// Every block but the empty ones.
    by_address: BTreeMap<Address, Slot>,
    /// Roughly oldest first, for picking one by index.
    listed: Vec<Slot>,
    most: usize,
    /// How many of the blocks have bytes but no told size.
    pub unsized_count: usize,
}

impl LiveBlocks {
    pub fn len(&self) -> usize {
        self.listed.len()
    }

    pub fn most(&self) -> usize {
        self.most
    }

    /// How many are not empty.
    pub fn with_bytes(&self) -> usize {
        self.by_address.len()
    }

    /// One of the blocks. Low indices tend to be old.
    #[inline]
    pub fn nth(&self, index: usize) -> &Live {
        self.at(self.listed[index])
    }

    pub fn newest(&self) -> Option<&Live> {
        self.listed.last().map(|slot| self.at(*slot))
    }

    pub fn get_mut(&mut self, slot: Slot) -> &mut Live {
        &mut self.blocks[slot.index()]
    }

    fn at(&self, slot: Slot) -> &Live {
        &self.blocks[slot.index()]
    }

    pub fn in_address_order(&self) -> impl Iterator<Item = &Live> {
        self.by_address.values().map(|slot| self.at(*slot))
    }

    /// The blocks that have a byte in `span`, highest first.
    pub fn overlapping(&self, span: Span) -> impl Iterator<Item = &Live> {
        let below_end = self.by_address.range(..span.end()).rev().map(|(_, slot)| self.at(*slot));
        below_end.take_while(move |block| block.span.end() > span.address)
    }

    /// The vacant bytes directly below and above a block, within its region.
    #[inline]
    pub fn gaps(&self, block: &Live) -> [Span; 2] {
        let [below, above] = block.neighbours.map(|slot| slot.map(|slot| self.at(slot).span));
        let floor = below.map_or(Address::NULL, Span::end).max(block.region.address);
        let ceiling = above.map_or(Address(u64::MAX), |span| span.address).min(block.region.end());
        [Span::between(floor, block.span.address), Span::between(block.span.end(), ceiling)]
    }

    /// A block whose size is not told may be all of its region, unless another lies in that too.
    #[inline]
    fn is_cut_from_a_larger(&self, block: &Live) -> bool {
        let shares_region = |slot: &Slot| self.at(*slot).region == block.region;
        block.tells_size || block.neighbours.iter().flatten().any(shares_region)
    }

    /// Adds a block that lies in its region, and says whether it has room above it.
    /// If it overlaps another, that one is the error.
    #[inline]
    pub fn insert(&mut self, slot: Slot, mut block: Live) -> Result<bool, &Live> {
        let mut has_room = false;
        if block.span.size > Bytes::ZERO {
            let below =
                self.by_address.range(..block.span.end()).next_back().map(|(_, slot)| *slot);
            let above = match below {
                Some(below) if self.at(below).span.end() > block.span.address => {
                    return Err(self.at(below));
                }
                Some(below) => self.at(below).neighbours[1],
                None => self.by_address.values().next().copied(),
            };
            block.neighbours = [below, above];
            self.link(block.neighbours, [Some(slot); 2]);
            self.by_address.insert(block.span.address, slot);
            has_room = self.is_cut_from_a_larger(&block) && is_room(self.gaps(&block)[1]);
            self.unsized_count += usize::from(!block.tells_size);
        }
        block.position = self.listed.len() as u32;
        self.listed.push(slot);
        self.most = self.most.max(self.listed.len());
        slot.fill(&mut self.blocks, block);
        Ok(has_room)
    }

    /// Gives the block below a new upper neighbour, and the one above a new lower one.
    #[inline]
    fn link(&mut self, [below, above]: [Option<Slot>; 2], [lower, upper]: [Option<Slot>; 2]) {
        if let Some(below) = below {
            self.get_mut(below).neighbours[1] = upper;
        }
        if let Some(above) = above {
            self.get_mut(above).neighbours[0] = lower;
        }
    }

    /// Removes a block, and says whether it had room on either side.
    #[inline]
    pub fn remove(&mut self, slot: Slot) -> (Live, bool) {
        let block = std::mem::take(self.get_mut(slot));
        let mut had_room = false;
        if block.span.size > Bytes::ZERO {
            had_room =
                self.is_cut_from_a_larger(&block) && self.gaps(&block).into_iter().any(is_room);
            self.link(block.neighbours, block.neighbours);
            self.by_address.remove(&block.span.address);
            self.unsized_count -= usize::from(!block.tells_size);
        }
        self.listed.swap_remove(block.position as usize);
        if let Some(&moved) = self.listed.get(block.position as usize) {
            self.get_mut(moved).position = block.position;
        }
        (block, had_room)
    }
}

/// Less than this may be no more than the rounding of a block whose size is not told.
fn is_room(gap: Span) -> bool {
    gap.size >= Bytes(512)
}
