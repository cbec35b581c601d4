//! The free blocks of one pool and stream, in the order in which they are chosen.
//!
//! Sizes are cut into classes, and two levels of bitmaps find the next class that has a block. Most
//! classes hold one block or none. Each is a treap all the same, so that no pattern of frees makes an
//! op linear.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::hint::select_unpredictable;

use allocheck_model::{Home, Kind, MIB, PoolId};

use super::arithmetic::{self, CLASSES};
use super::blocks::{BlockId, Blocks, EDGE};
use super::treap::{self, Link};

/// An index into the bins. Even ones are small, and the next is the large one of the same pair.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct BinId(pub u32);

impl BinId {
    /// A pair beyond all that exist.
    pub const NONE: BinId = BinId(u32::MAX - 1);

    #[inline]
    pub fn for_size(self, size: u64) -> BinId {
        BinId(self.0 | u32::from(size > MIB))
    }

    pub fn for_kind(self, kind: Kind) -> BinId {
        BinId(self.0 | kind as u32)
    }

    #[inline]
    pub fn kind(self) -> Kind {
        if self.0 & 1 == 0 { Kind::Small } else { Kind::Large }
    }

    #[inline]
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

#[derive(Debug)]
pub(super) struct Bin {
    /// Bit `w` is set if `words[w]` is not 0.
    summary: Cell<u64>,
    /// The least block of each class, as far as the largest segment needs.
    least: Vec<Link>,
    /// The smallest end that is split off its blocks.
    pub least_spare: u64,
    pub home: Home,
    /// Its unmapped blocks, by address.
    pub unmapped: BTreeMap<u64, BlockId>,
    /// One bit for each class that has a block.
    words: [Cell<u64>; CLASSES / 64],
}

#[inline]
fn class_of(size: u64) -> usize {
    arithmetic::class(size) as usize
}

impl Bin {
    pub fn new(home: Home, least_spare: u64) -> Bin {
        let (summary, least, unmapped) = Default::default();
        Bin { summary, least, least_spare, home, unmapped, words: [const { Cell::new(0) }; _] }
    }

    /// Whether it is part of the pool that garbage collection looks at.
    #[inline]
    pub fn is_collected(&self) -> bool {
        self.home.owner == PoolId::DEFAULT && self.home.kind == Kind::Large
    }

    /// Makes room for blocks of up to `size` bytes.
    pub fn cover(&mut self, size: u64) {
        self.least.resize(self.least.len().max(class_of(size) + 1), Link::new(EDGE));
    }

    /// The lowest class from `class` up that has a block.
    #[inline(always)]
    fn occupied_from(&self, class: usize) -> Option<usize> {
        let word = class / 64;
        let here = self.words[word].get() & !0 << (class % 64);
        let higher = self.summary.get() & !1 << word;
        if here | higher == 0 {
            return None;
        }
        // Which word has it cannot be predicted, so both are read.
        let next = higher.trailing_zeros() as usize % 64;
        let (word, bits) =
            select_unpredictable(here != 0, (word, here), (next, self.words[next].get()));
        Some(word * 64 + bits.trailing_zeros() as usize)
    }

    /// The first block, from `class` up, that is not `too_early`.
    #[inline(always)]
    fn first(
        &self,
        blocks: &Blocks,
        mut class: usize,
        too_early: impl Fn(BlockId) -> bool,
    ) -> Option<BlockId> {
        loop {
            class = self.occupied_from(class)?;
            if let Some(block) = treap::first(&self.least[class], blocks, &too_early) {
                return Some(block);
            }
            class += 1;
        }
    }

    /// The first block of at least `size` bytes.
    #[inline(always)]
    pub fn best(&self, blocks: &Blocks, size: u64) -> Option<BlockId> {
        self.first(blocks, class_of(size), |block| blocks[block].size < size)
    }

    /// Takes out the first block of at least `size` bytes if that is the least of its class, as it
    /// nearly always is.
    #[inline(always)]
    pub fn take_quickly(&self, blocks: &Blocks, size: u64) -> Option<BlockId> {
        let class = self.occupied_from(class_of(size))?;
        let block = self.least[class].get();
        (blocks[block].size >= size).then(|| self.remove_from(class, blocks, block)).map(|()| block)
    }

    /// The block that comes after one.
    pub fn after(&self, blocks: &Blocks, block: BlockId) -> Option<BlockId> {
        self.first(blocks, class_of(blocks[block].size), |other| !blocks.precedes(block, other))
    }

    /// Every block of at least `size` bytes, in order.
    pub fn in_order<'a>(&'a self, blocks: &'a Blocks, size: u64) -> impl Iterator<Item = BlockId> {
        std::iter::successors(self.best(blocks, size), |block| self.after(blocks, *block))
    }

    /// The size of the largest block.
    pub fn largest(&self, blocks: &Blocks) -> u64 {
        let Some(word) = self.summary.get().checked_ilog2() else { return 0 };
        let class = word * 64 + self.words[word as usize].get().ilog2();
        blocks[treap::last(&self.least[class as usize], blocks)].size
    }

    #[inline(always)]
    pub fn insert(&self, blocks: &Blocks, block: BlockId) {
        let class = class_of(blocks[block].size);
        let least = &self.least[class];
        if least.get() != EDGE {
            return treap::insert(least, blocks, block);
        }
        treap::plant(least, blocks, block);
        self.words[class / 64].update(|bits| bits | 1 << (class % 64));
        self.summary.update(|bits| bits | 1 << (class / 64));
    }

    #[inline(always)]
    pub fn remove(&self, blocks: &Blocks, block: BlockId) {
        self.remove_from(class_of(blocks[block].size), blocks, block);
    }

    #[inline(always)]
    fn remove_from(&self, class: usize, blocks: &Blocks, block: BlockId) {
        // Whether the class is now empty cannot be predicted, so nothing branches on it.
        let emptied = treap::remove(&self.least[class], blocks, block);
        let word = &self.words[class / 64 % 64];
        word.update(|bits| bits ^ u64::from(emptied) << (class % 64));
        self.summary.update(|bits| bits ^ u64::from(word.get() == 0) << (class / 64 % 64));
    }
}
