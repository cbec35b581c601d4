//! The free blocks of one size class, in order: a treap that is entered at its least block.
//!
//! The blocks that come and go are nearly always among the lowest of their class, under a crowd that
//! stays. So the treap's left spine is linked upwards, from the least block to the root, and an op
//! costs the logarithm of the block's rank rather than of the class's size.
//!
//! A block on the spine keeps the next one up as its first child. Its second is, as anywhere else, the
//! subtree of the blocks that follow it. Links are cells, so that a search can hand back the very link
//! that is to be changed.

use std::cell::Cell;

use super::blocks::{BlockId, Blocks, EDGE};

pub(super) type Link = Cell<BlockId>;

const UP: usize = 0;
const LOWER: usize = 0;
const HIGHER: usize = 1;

/// Priorities need only look random beside the keys, so they are not stored. The edge's is 0.
#[inline]
fn priority(block: BlockId) -> u32 {
    let mixed = block.wrapping_mul(0x9e37_79b1);
    (mixed ^ mixed >> 15).wrapping_mul(0x85eb_ca6b)
}

/// A block in a treap, and the way to it.
#[derive(Clone, Copy)]
pub(super) struct Position<'a> {
    pub block: BlockId,
    link: &'a Link,
    /// For a block on the spine, the one before it there, or the edge.
    spine_before: Option<BlockId>,
}

/// Climbs the spine to the first block that is not `too_early`, or to the edge above the root.
#[inline(always)]
fn climb<'a>(
    least: &'a Link,
    blocks: &'a Blocks,
    too_early: impl Fn(BlockId) -> bool,
) -> (BlockId, &'a Link) {
    let (mut before, mut link) = (EDGE, least);
    while link.get() != EDGE && too_early(link.get()) {
        (before, link) = (link.get(), &blocks[link.get()].children[UP]);
    }
    (before, link)
}

/// The first block that is not `too_early`.
#[inline(always)]
pub(super) fn first<'a>(
    least: &'a Link,
    blocks: &'a Blocks,
    too_early: impl Fn(BlockId) -> bool,
) -> Option<Position<'a>> {
    let (before, link) = climb(least, blocks, &too_early);
    let mut best = Position { block: link.get(), link, spine_before: Some(before) };
    if before != EDGE {
        let mut link = &blocks[before].children[HIGHER];
        while link.get() != EDGE {
            let early = too_early(link.get());
            if !early {
                best = Position { block: link.get(), link, spine_before: None };
            }
            link = &blocks[link.get()].children[usize::from(early)];
        }
    }
    (best.block != EDGE).then_some(best)
}

/// The greatest block of a treap that has one.
pub(super) fn last(least: &Link, blocks: &Blocks) -> BlockId {
    let end = |from, side: usize| {
        let next =
            |block: &BlockId| Some(blocks[*block].children[side].get()).filter(|b| *b != EDGE);
        std::iter::successors(Some(from), next).last().unwrap_or(from)
    };
    end(end(least.get(), UP), HIGHER)
}

/// Where a block that is in the treap is.
#[inline(always)]
pub(super) fn find<'a>(least: &'a Link, blocks: &'a Blocks, block: BlockId) -> Position<'a> {
    let (before, link) =
        climb(least, blocks, |other| other != block && blocks.precedes(other, block));
    if link.get() == block {
        return Position { block, link, spine_before: Some(before) };
    }
    let mut link = &blocks[before].children[HIGHER];
    while link.get() != block {
        debug_assert_ne!(link.get(), EDGE, "a free block is in its bin");
        link = &blocks[link.get()].children[usize::from(blocks.precedes(link.get(), block))];
    }
    Position { block, link, spine_before: None }
}

#[inline(always)]
pub(super) fn insert(least: &Link, blocks: &Blocks, block: BlockId) {
    if least.get() != EDGE {
        return insert_among_others(least, blocks, block);
    }
    blocks[block].children.iter().for_each(|child| child.set(EDGE));
    least.set(block);
}

#[inline]
fn insert_among_others(least: &Link, blocks: &Blocks, block: BlockId) {
    let ([first_child, second_child], rank) = (&blocks[block].children, priority(block));
    let (before, spine_link) = climb(least, blocks, |other| blocks.precedes(other, block));
    let mut link = &blocks[before].children[HIGHER];
    if priority(before) > rank {
        while priority(link.get()) > rank {
            link = &blocks[link.get()].children[usize::from(blocks.precedes(link.get(), block))];
        }
        return deal(link.replace(block), blocks, block, [first_child, second_child]);
    }
    // It joins the spine, and takes under it what follows it as far as the next of a higher priority.
    second_child.set(EDGE);
    if before != EDGE {
        deal(link.get(), blocks, block, [link, second_child]);
    }
    let mut next = spine_link.replace(block);
    while next != EDGE && priority(next) < rank {
        next = blocks[next].children[UP].replace(second_child.replace(next));
    }
    first_child.set(next);
}

/// Splits a subtree into the blocks before `pivot` and those after it.
#[inline]
fn deal<'a>(mut rest: BlockId, blocks: &'a Blocks, pivot: BlockId, mut ends: [&'a Link; 2]) {
    while rest != EDGE {
        let side = usize::from(!blocks.precedes(rest, pivot));
        ends[side].set(rest);
        ends[side] = &blocks[rest].children[1 - side];
        rest = ends[side].get();
    }
    ends.iter().for_each(|end| end.set(EDGE));
}

/// Hangs two subtrees on one link. Every block of `lower` comes before every block of `higher`.
#[inline]
fn unite<'a>(mut link: &'a Link, blocks: &'a Blocks, mut lower: BlockId, mut higher: BlockId) {
    while lower.min(higher) != EDGE {
        let lower_on_top = priority(lower) > priority(higher);
        let top = if lower_on_top { lower } else { higher };
        link.set(top);
        link = &blocks[top].children[usize::from(lower_on_top)];
        (lower, higher) = if lower_on_top { (link.get(), higher) } else { (lower, link.get()) };
    }
    link.set(lower | higher);
}

impl Position<'_> {
    #[inline(always)]
    pub fn remove(self, blocks: &Blocks) {
        let [mut first_child, mut following] =
            blocks[self.block].children.each_ref().map(Cell::get);
        if following != EDGE {
            let Some(before) = self.spine_before else {
                return unite(self.link, blocks, first_child, following);
            };
            // Of the blocks that followed it, those that outrank the one before join the spine.
            while priority(following) > priority(before) {
                let lower = blocks[following].children[LOWER].replace(first_child);
                (first_child, following) = (following, lower);
            }
            if following != EDGE {
                let link = &blocks[before].children[HIGHER];
                unite(link, blocks, link.get(), following);
            }
        }
        self.link.set(first_child);
    }
}
