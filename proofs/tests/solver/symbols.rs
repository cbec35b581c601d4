//! The symbols compute what `u64` does, and the prover notices what it should.

use allocheck_model::word::Word;
use allocheck_proofs::solver::{Counterexample, Symbol, prove};

use crate::word;

fn operations<W: Word>(a: W, b: W) -> [W; 9] {
    let half = |value: W| value.shift_right(W::from(1));
    let smaller = W::select(a.below(b), a, b);
    let flag = W::select(a.at_most(b), W::from(1), W::from(0));
    let shifted = [a.shift_left(b), a.shift_right(b)];
    [
        half(a) + half(b),
        a.larger(b) - smaller,
        a & b,
        a | b,
        !a,
        a.log2(),
        flag,
        shifted[0],
        shifted[1],
    ]
}

#[test]
fn every_operation_agrees_with_u64() {
    let values = [0, 1, 63, 64, 0x9e37_79b9_7f4a_7c15, 1 << 63, u64::MAX];
    for (a, b) in values.into_iter().flat_map(|a| values.map(|b| (a, b))) {
        // Inputs that are only assumed to have these values go through the clauses; constants do not.
        let proof = prove(|given| {
            let (x, y) = (given.any("a"), given.any("b"));
            given.assume(x.equals(a) & y.equals(b));
            let got = operations(x, y).into_iter().chain(operations(word(a), word(b)));
            let pairs = got.zip(operations(a, b).into_iter().cycle());
            pairs.map(|(got, want)| got.equals(want)).reduce(|all, one| all & one).unwrap()
        });
        assert_eq!(proof, Ok(()));
    }
}

#[test]
fn the_one_input_that_wraps_is_found() {
    type Rule = fn(Symbol) -> Symbol;
    let rules: [(Rule, u64); 2] = [(|x| x + word(1), u64::MAX), (|x| x - word(1), 0)];
    for (rule, at) in rules {
        let proof = prove(|given| {
            let x = given.any("x");
            !rule(x).equals(x)
        });
        assert_eq!(proof, Err(Counterexample { inputs: vec![("x", at)], wraps: true }));
    }
}

#[test]
#[should_panic = "the assumptions contradict each other"]
fn nothing_is_proved_from_a_contradiction() {
    let _ = prove(|given| {
        let x = given.any("x");
        given.assume(x.below(word(1)) & word(1).below(x));
        false.into()
    });
}
