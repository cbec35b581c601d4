//! Each update of the fast allocator's totals keeps reserved >= active >= allocated >= live requested.
//!
//! What is assumed of a step's block is what tiling gives: it lies in bytes of the state that it leaves.

use allocheck_impls::fast::Totals;
use allocheck_model::word::Word;
use allocheck_proofs::solver::{Bit, Given, Symbol};

use crate::{holds_only_of, word};

/// An update for a block's size and request.
type Step = fn(&mut Totals<Symbol>, Symbol, Symbol);

struct Books {
    totals: Totals<Symbol>,
    reserved: Symbol,
    /// The `requested` total also has the pending blocks' requests, so this is kept beside it.
    live_requested: Symbol,
    /// The block of the step: its size and its request.
    block: (Symbol, Symbol),
}

impl Books {
    /// Any books that are in order, and any block that holds its request.
    fn any(given: &mut Given) -> Books {
        let [allocations, allocated, active, requested] =
            ["allocations", "allocated", "active", "requested"].map(|name| given.any(name));
        let books = Books {
            totals: Totals { allocations, allocated, active, requested },
            reserved: given.any("reserved"),
            live_requested: given.any("live requested"),
            block: (given.any("size"), given.any("request")),
        };
        given.assume(books.are_in_order() & books.block.1.at_most(books.block.0));
        books
    }

    fn are_in_order(&self) -> Bit {
        let Totals { allocated, active, requested, .. } = self.totals;
        let chain = [self.live_requested, allocated, active, self.reserved];
        let links = chain.windows(2).map(|pair| pair[0].at_most(pair[1]));
        links.fold(requested.at_most(active), |all, link| all & link)
    }

    fn are_in_order_after(mut self, step: Step) -> Bit {
        step(&mut self.totals, self.block.0, self.block.1);
        self.are_in_order()
    }
}

#[test]
fn an_allocation_keeps_the_order() {
    let active_by_request: Step = |totals, size, request| {
        totals.allocate(size, request);
        totals.active = totals.active - size + request;
    };
    holds_only_of(Totals::allocate as Step, active_by_request, |given, step| {
        let mut books = Books::any(given);
        let (size, request) = books.block;
        let is_free = size.at_most(books.reserved - books.totals.active);
        given.assume(is_free & books.totals.allocations.below(word(u64::MAX)));
        books.live_requested = books.live_requested + request;
        books.are_in_order_after(step)
    });
}

#[test]
fn a_free_keeps_the_order() {
    let real: Step = |totals, size, _| totals.free(size);
    let lowers_active_instead: Step = |totals, size, _| totals.active = totals.active - size;
    holds_only_of(real, lowers_active_instead, |given, step| {
        let mut books = Books::any(given);
        let ((size, request), Totals { allocations, allocated, .. }) = (books.block, books.totals);
        given.assume(
            size.at_most(allocated)
                & request.at_most(books.live_requested)
                & !allocations.equals(0),
        );
        books.live_requested = books.live_requested - request;
        // The other live blocks hold their requests.
        given.assume(books.live_requested.at_most(allocated - size));
        books.are_in_order_after(step)
    });
}

#[test]
fn a_completed_free_keeps_the_order() {
    let forgets_the_request: Step = |totals, size, _| totals.complete(size, word(0));
    holds_only_of(Totals::complete as Step, forgets_the_request, |given, step| {
        let books = Books::any(given);
        let ((size, request), Totals { allocated, active, requested, .. }) =
            (books.block, books.totals);
        given.assume(size.at_most(active - allocated) & request.at_most(requested));
        // The other active blocks hold their requests.
        given.assume((requested - request).at_most(active - size));
        books.are_in_order_after(step)
    });
}
