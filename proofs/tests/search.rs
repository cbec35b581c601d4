//! The exhaustive search, at a depth that takes seconds.

use allocheck_impls::{Fast, Full};
use allocheck_planted::Bug;
use allocheck_proofs::search::{POLICIES, search};

#[test]
fn the_fast_allocator_equals_the_model_on_every_sequence_of_four_moves() {
    let states = POLICIES.map(|policy| {
        let searched = search(&|setup, _| Box::new(Fast::<Full>::new(setup)), policy, 4);
        searched.unwrap_or_else(|failure| panic!("{failure}")).states
    });
    // Pinned, so that a change which merges more states, or reaches fewer, is noticed.
    assert_eq!(states, [14_165, 16_313, 16_313, 26_919, 16_263]);
}

#[test]
fn one_move_reaches_a_state_for_each_request() {
    let searched = search(Bug::None.subject().factory(), "pytorch", 1).unwrap();
    // The start, 3 ops that change nothing, and 12 requests: each granted, or refused 1 to 3 times.
    assert_eq!((searched.states, searched.sequences), (1 + 12, 1 + 3 + 12 * 4));
}

#[test]
fn a_broken_rule_yields_a_shortest_counterexample() {
    for (bug, policy, depth) in [
        (Bug::SplitsAtThreshold, "pytorch", 1),
        (Bug::RetryCountedOnFailure, "pytorch", 1),
        (Bug::IgnoresRecordedStreams, "pytorch", 2),
        // The request that closes each sequence is the one that finds the block.
        (Bug::OversizeAtThreshold, "pytorch,max_split_size_mb:20", 1),
        (Bug::TrimRoundsOutward, "pytorch,expandable_segments:True", 4),
    ] {
        let subject = bug.subject();
        assert!(search(subject.factory(), policy, depth - 1).is_ok(), "{bug}");
        assert!(search(subject.factory(), policy, depth).is_err(), "{bug}");
    }
}
