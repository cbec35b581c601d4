//! Segments, size classes, splits and merges.

use allocheck_impls::fast::arithmetic as fast;
use allocheck_model::MIB;
use allocheck_model::reference::sizes::{self, Extent, documented, is_small, pytorch};
use allocheck_model::word::Word;
use allocheck_proofs::solver::{Bit, Given, Symbol};

use crate::{between, holds_only_of, request, rounded, word};

/// The segment for a size, given `L`.
type Segment = fn(Symbol, Symbol) -> Symbol;

/// Any `L` that the settings accept.
fn large_segment(given: &mut Given) -> Symbol {
    let large = between(given, "L", 11 * MIB, MIB << 30);
    given.assume(large.is_multiple_of(MIB));
    large
}

#[test]
fn a_segment_holds_its_request() {
    let shared_up_to_20: Segment = |size, large| fast::segment_size(size, large, word(20 * MIB));
    let models: [Segment; 2] = [|size, _| documented::segment(size), pytorch::segment];
    for real in models {
        holds_only_of(real, shared_up_to_20, |given, segment| {
            let size = rounded(given);
            let segment = segment(size, large_segment(given));
            size.at_most(segment) & segment.is_multiple_of(512)
        });
    }
}

#[test]
fn the_fast_allocator_opens_the_models_segments() {
    let segment = |size, shared, alone_from| fast::segment_size(size, shared, word(alone_from));
    holds_only_of(10 * MIB, 10 * MIB + 1, |given, alone_from| {
        let (size, large) = (rounded(given), large_segment(given));
        segment(size, large, alone_from).equals(pytorch::segment(size, large))
    });
    holds_only_of(20 * MIB, 10 * MIB, |given, alone_from| {
        let size = documented::round(request(given));
        segment(size, word(20 * MIB), alone_from).equals(documented::segment(size))
    });
    holds_only_of(0, 10 * MIB, |given, alone_from| {
        let size = rounded(given);
        segment(size, word(20 * MIB), alone_from).equals(sizes::up(size, word(2 * MIB)))
    });
}

/// Any block that holds `size`.
fn block_for(given: &mut Given, size: Symbol) -> Symbol {
    let block = given.any("block");
    given.assume(block.is_multiple_of(512) & size.at_most(block));
    block
}

#[test]
fn the_fast_allocator_refuses_the_models_blocks() {
    type TooBig = fn(Symbol, Symbol, Symbol) -> Symbol;
    let may_wrap: TooBig = |size, m, n| Symbol::select(size.below(m), m, size + n);
    holds_only_of(fast::too_big_from as TooBig, may_wrap, |given, too_big_from| {
        let size = rounded(given);
        let (block, m, n) = (block_for(given, size), given.any("M"), given.any("N"));
        block.below(too_big_from(size, m, n)) ^ pytorch::refuses(block, size, m, n)
    });
}

#[test]
fn size_classes_keep_order_and_are_inside_the_bin() {
    type Class = fn(Symbol) -> Symbol;
    let truncated: Class = |size| fast::class(size & word(u32::MAX.into()));
    holds_only_of(fast::class as Class, truncated, |given, class| {
        let (lower, higher) = (given.any("lower"), given.any("higher"));
        given.assume(lower.at_most(higher));
        class(lower).at_most(class(higher)) & class(higher).below(word(fast::CLASSES as u64))
    });
}

#[test]
fn a_split_leaves_a_rest_that_its_pool_can_use() {
    type Splits = fn(Symbol, Symbol, Symbol) -> Bit;
    let whenever_it_fits: Splits = |block, size, _| size.at_most(block);
    let models: [Splits; 2] = [
        |block, size, _| documented::splits(block, size, is_small(size)),
        |block, size, m| pytorch::splits(block, size, is_small(size), m),
    ];
    for real in models {
        holds_only_of(real, whenever_it_fits, |given, splits| {
            let size = rounded(given);
            let block = block_for(given, size);
            let rest = block - size;
            let is_usable = word(512).at_most(rest) & (is_small(size) | !is_small(rest));
            splits(block, size, given.any("M")).implies(is_usable)
        });
    }
}

/// The bytes from `start` up to `end`.
fn extent(given: &mut Given, start: Symbol, end: Symbol) -> Extent<Symbol> {
    given.assume(start.at_most(end));
    Extent { address: start, size: end - start }
}

fn end(extent: Extent<Symbol>) -> Symbol {
    extent.address + extent.size
}

#[test]
fn a_split_tiles_its_block() {
    type Split = fn(Extent<Symbol>, Symbol) -> (Extent<Symbol>, Extent<Symbol>);
    let rest_keeps_its_size: Split = |block, size| {
        let (low, rest) = sizes::split(block, size);
        (low, Extent { size: block.size, ..rest })
    };
    holds_only_of(sizes::split as Split, rest_keeps_its_size, |given, split| {
        let (start, stop, size) = (given.any("start"), given.any("end"), given.any("size"));
        let block = extent(given, start, stop);
        given.assume(size.at_most(block.size));
        let (low, rest) = split(block, size);
        // The ends are the block's, so the parts lie in whatever segment it did.
        let tiles =
            low.address.equals(start) & end(low).equals(rest.address) & end(rest).equals(stop);
        tiles & low.size.equals(size) & (low.size + rest.size).equals(block.size)
    });
}

#[test]
fn a_merge_spans_exactly_its_two_blocks() {
    type Join = fn(Extent<Symbol>, Extent<Symbol>) -> Extent<Symbol>;
    let starts_at_the_upper: Join = |low, high| sizes::join(high, low);
    holds_only_of(sizes::join as Join, starts_at_the_upper, |given, join| {
        let [start, middle, stop] = ["start", "middle", "end"].map(|name| given.any(name));
        let (low, high) = (extent(given, start, middle), extent(given, middle, stop));
        let joined = join(low, high);
        joined.address.equals(start)
            & end(joined).equals(stop)
            & (joined.size - low.size).equals(high.size)
    });
}
