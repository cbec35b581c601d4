//! Claims about the shipped arithmetic, for all 64-bit inputs. Each also shows that nothing wraps.
//!
//! A claim is written once, about any rule. It is proved of the real one, and must be refuted for a
//! broken twin, which shows that the proof can fail.

mod blocks;
mod counters;
mod rounding;
mod symbols;

use allocheck_model::Request;
use allocheck_model::word::Word;
use allocheck_proofs::solver::{Bit, Given, Symbol, prove};

/// Proves `claim` of the `real` rule, and refutes it for the `broken` one.
#[track_caller]
fn holds_only_of<R: Copy>(real: R, broken: R, claim: impl Fn(&mut Given, R) -> Bit) {
    assert_eq!(prove(|given| claim(given, real)), Ok(()));
    assert!(prove(|given| claim(given, broken)).is_err(), "the broken twin was proved too");
}

fn word(value: u64) -> Symbol {
    value.into()
}

/// Any value from `least` to `most`.
fn between(given: &mut Given, name: &'static str, least: u64, most: u64) -> Symbol {
    let value = given.any(name);
    given.assume(word(least).at_most(value) & value.at_most(word(most)));
    value
}

/// Any request that is not turned away before it is rounded (R4).
fn request(given: &mut Given) -> Symbol {
    between(given, "request", 1, Request::TOO_LARGE.0 - 1)
}

/// Any size that a request can be rounded to.
fn rounded(given: &mut Given) -> Symbol {
    let size = between(given, "size", 512, Request::TOO_LARGE.0);
    given.assume(size.is_multiple_of(512));
    size
}
