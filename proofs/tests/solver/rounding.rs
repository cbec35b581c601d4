//! Rounding, under each policy and every table of divisions.

use allocheck_impls::fast::arithmetic as fast;
use allocheck_model::MIB;
use allocheck_model::reference::sizes::{documented, pytorch, up};
use allocheck_model::word::Word;
use allocheck_proofs::solver::{Bit, Given, Symbol, prove};

use crate::{holds_only_of, request, word};

type Table = [Symbol; 16];
type Rule = fn(Symbol, &Table) -> Symbol;

const MODELS: [Rule; 2] = [|request, _| documented::round(request), pytorch::round];

/// Any table that the settings accept: each entry is 0 or a power of two.
fn table(given: &mut Given) -> Table {
    std::array::from_fn(|_| {
        let choice = given.any("log2 of the divisions, or bit 6 for none");
        Symbol::select((choice & word(64)).equals(0), word(1).shift_left(choice), word(0))
    })
}

fn holds_of_each_policy(
    broken: Rule,
    claim: impl Fn(&mut Given, &dyn Fn(Symbol) -> Symbol) -> Bit,
) {
    for real in MODELS {
        holds_only_of(real, broken, |given, rule| {
            let table = table(given);
            claim(given, &|request| rule(request, &table))
        });
    }
}

#[test]
fn rounding_never_shrinks() {
    let rounds_down: Rule = |request, _| request & !word(511);
    holds_of_each_policy(rounds_down, |given, round| {
        let request = request(given);
        request.at_most(round(request))
    });
}

#[test]
fn rounding_gives_a_multiple_of_512_up_to_2_to_the_60() {
    let one_division_skips_it: Rule = |request, table| {
        Symbol::select(table[0].equals(1), request, pytorch::round(request, table))
    };
    holds_of_each_policy(one_division_skips_it, |given, round| {
        let size = round(request(given));
        size.is_multiple_of(512) & size.at_most(word(1 << 60))
    });
}

#[test]
fn rounding_is_monotone() {
    let steps_change_off_a_step: Rule = |request, _| {
        up(request, Symbol::select(request.below(word(3 * MIB)), word(2 * MIB), word(512)))
    };
    holds_of_each_policy(steps_change_off_a_step, |given, round| {
        let (lower, higher) = (request(given), request(given));
        given.assume(lower.at_most(higher));
        round(lower).at_most(round(higher))
    });
}

#[test]
fn rounding_is_idempotent() {
    let always_adds_a_step: Rule = |request, _| (request | word(511)) + word(1);
    holds_of_each_policy(always_adds_a_step, |given, round| {
        let size = round(request(given));
        round(size).equals(size)
    });
}

#[test]
fn rounding_would_wrap_without_the_limit_on_requests() {
    for round in MODELS {
        let proof = prove(|given| {
            let request = given.any("request");
            request.at_most(round(request, &[word(0); 16]))
        });
        assert!(proof.unwrap_err().wraps);
    }
}

/// The fast allocator keeps each entry's logarithm, and indexes the table by its slot.
fn fast_divisions(request: Symbol, table: &Table, slot: Symbol) -> Symbol {
    let entry =
        |found, (index, entry): (u64, &Symbol)| Symbol::select(slot.equals(index), *entry, found);
    fast::to_division(request, (0..).zip(table).fold(word(0), entry).log2())
}

#[test]
fn the_fast_allocator_rounds_as_the_model() {
    let no_divisions: Rule = |request, _| pytorch::round(request, &[word(0); 16]);
    let rules: [[Rule; 3]; 3] = [
        [
            MODELS[0],
            |request, _| fast::to_documented(request),
            |request, _| fast::to_quantum(request),
        ],
        [
            no_divisions,
            |request, _| fast::to_quantum(request),
            |request, _| fast::to_documented(request),
        ],
        [
            MODELS[1],
            |request, table| fast_divisions(request, table, fast::division_slot(request)),
            |request, table| fast_divisions(request, table, fast::division_slot(request + request)),
        ],
    ];
    for [model, real, broken] in rules {
        holds_only_of(real, broken, |given, rule| {
            let (request, table) = (request(given), table(given));
            rule(request, &table).equals(model(request, &table))
        });
    }
}

#[test]
fn a_slot_is_inside_the_table() {
    let unclamped: fn(Symbol) -> Symbol = |request| request.shift_right(word(20)).log2();
    holds_only_of(fast::division_slot as fn(_) -> _, unclamped, |given, slot| {
        slot(given.any("request")).below(word(16))
    });
}
