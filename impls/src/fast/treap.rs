//! The free blocks of one size class, in order: a treap that is entered at its least block.
//!
//! The blocks that come and go are nearly always among the lowest of their class, under a crowd that
//! stays. So the treap's left spine is linked upwards, from the least block to the root, and an op
//! costs the logarithm of the block's rank rather than of the class's size.
//!
//! Most blocks share the lowest priority, and up to the first that does not, they lie on the spine with
//! nothing under them. So a class of a few blocks is a sorted list, with no rotation for the processor
//! to mispredict, and only a crowd is a tree.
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

/// The priority that all but one block in [`LIST_LENGTH`] share.
const LOWEST: u32 = u32::MAX - u32::MAX / LIST_LENGTH;

/// How long the runs of blocks of the lowest priority are, on average.
const LIST_LENGTH: u32 = 32;

/// Priorities need only look random beside the keys, so they are not stored. The edge's is the lowest.
#[inline]
fn priority(block: BlockId) -> u32 {
    let mixed = block.wrapping_mul(0x9e37_79b1);
    (mixed ^ mixed >> 15).wrapping_mul(0x85eb_ca6b).max(LOWEST)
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
pub(super) fn first(
    least: &Link,
    blocks: &Blocks,
    too_early: impl Fn(BlockId) -> bool,
) -> Option<BlockId> {
    let (before, link) = climb(least, blocks, &too_early);
    let mut best = link.get();
    if before != EDGE {
        let mut next = blocks[before].children[HIGHER].get();
        while next != EDGE {
            let early = too_early(next);
            best = if early { best } else { next };
            next = blocks[next].children[usize::from(early)].get();
        }
    }
    (best != EDGE).then_some(best)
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

/// Adds a block to a treap that is not empty.
#[inline(always)]
pub(super) fn insert(least: &Link, blocks: &Blocks, block: BlockId) {
    let (before, link) = climb(least, blocks, |other| blocks.precedes(other, block));
    let is_list = priority(block).max(priority(before)) == LOWEST;
    if !is_list || blocks[before].children[HIGHER].get() != EDGE {
        return insert_by_priority(before, link, blocks, block);
    }
    blocks[block].children[UP].set(link.replace(block));
    blocks[block].children[HIGHER].set(EDGE);
}

/// Starts a treap that is empty.
#[inline(always)]
pub(super) fn plant(least: &Link, blocks: &Blocks, block: BlockId) {
    blocks[block].children.iter().for_each(|child| child.set(EDGE));
    least.set(block);
}

#[inline(never)]
fn insert_by_priority(before: BlockId, spine_link: &Link, blocks: &Blocks, block: BlockId) {
    let ([first_child, second_child], rank) = (&blocks[block].children, priority(block));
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

/// Takes a block out, and says whether that leaves the treap empty.
#[inline(always)]
pub(super) fn remove(least: &Link, blocks: &Blocks, block: BlockId) -> bool {
    let [next, following] = blocks[block].children.each_ref().map(Cell::get);
    if least.get() != block || following != EDGE {
        remove_among_others(least, blocks, block);
        return false;
    }
    least.set(next);
    next == EDGE
}

#[inline(never)]
fn remove_among_others(least: &Link, blocks: &Blocks, block: BlockId) {
    let [mut first_child, mut following] = blocks[block].children.each_ref().map(Cell::get);
    let (before, spine_link) =
        climb(least, blocks, |other| other != block && blocks.precedes(other, block));
    let mut link = &blocks[before].children[HIGHER];
    if spine_link.get() != block {
        while link.get() != block {
            assert_ne!(link.get(), EDGE, "a free block is in its bin");
            link = &blocks[link.get()].children[usize::from(blocks.precedes(link.get(), block))];
        }
        return unite(link, blocks, first_child, following);
    }
    // Of the blocks that followed it, those that the one before does not outrank join the spine.
    while following != EDGE && priority(following) >= priority(before) {
        let lower = blocks[following].children[LOWER].replace(first_child);
        (first_child, following) = (following, lower);
    }
    if following != EDGE {
        unite(link, blocks, link.get(), following);
    }
    spine_link.set(first_child);
}

#[cfg(test)]
mod tests {
    use super::super::blocks::State;
    use super::*;

    const CROWD: u64 = 20_000;

    /// Asserts that `members`, which are in order, are what a treap holds, and that none is far in.
    fn assert_holds(least: &Link, blocks: &Blocks, members: &[BlockId]) {
        let mut previous = None;
        for &member in members {
            let steps = Cell::new(0);
            let found = first(least, blocks, |other| {
                steps.update(|steps| steps + 1);
                previous.is_some_and(|previous| !blocks.precedes(previous, other))
            });
            assert_eq!(found, Some(member));
            assert!(steps.get() < 16 * LIST_LENGTH, "{} steps", steps.get());
            previous = found;
        }
        assert_eq!(Some(last(least, blocks)), previous);
    }

    #[test]
    fn no_order_of_frees_makes_a_crowd_a_long_list() {
        let orders: [fn(u64) -> u64; 3] = [|n| n, |n| CROWD - 1 - n, |n| n * 7919 % CROWD];
        for order in orders {
            let (mut blocks, least) = (Blocks::new(false), Link::new(EDGE));
            let add = |n| blocks.add_whole(512 * (n + 1), 512, State::Free, false);
            let all: Vec<_> = (0..CROWD).map(add).collect();
            let mut in_turn = (0..CROWD).map(|n| all[order(n) as usize]);
            plant(&least, &blocks, in_turn.next().unwrap());
            in_turn.for_each(|block| insert(&least, &blocks, block));
            assert_holds(&least, &blocks, &all);

            let odd = (0..CROWD).map(order).filter(|n| n % 2 == 1);
            odd.for_each(|n| assert!(!remove(&least, &blocks, all[n as usize])));
            assert_holds(&least, &blocks, &all.iter().copied().step_by(2).collect::<Vec<_>>());
        }
    }
}
