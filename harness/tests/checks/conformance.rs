//! Departures from the model, and what is left open.

use allocheck_harness::Check;
use allocheck_harness::model::{AllocError, Bytes, Counter, Oom};

use crate::liar::{HONEST, Lies, UNCOUNTED, layout};

#[test]
fn a_divergence_gives_both_answers() {
    let other = |policy| Lies { policy: Some(policy), ..HONEST };
    let counters = |counters: allocheck_harness::model::Counters| counters.with(Counter::Ooms, 1);
    let ties = "a = alloc 20M; b = alloc 20M; free a; free b; alloc 20M";
    for (lies, lines, check, answers) in [
        (
            other("documented"),
            "alloc 3M",
            Check::Placement,
            ["4MiB at 0x7efffec00000", "3MiB at 0x7efffec00000"],
        ),
        (
            other("pytorch@2.16"),
            ties,
            Check::Placement,
            ["20MiB at 0x7efffec00000", "20MiB at 0x7efffd800000"],
        ),
        (
            other("documented"),
            "alloc 12M",
            Check::DriverCalls,
            ["segment_alloc 20MiB at 0x7efffec00000", "segment_alloc 12MiB at 0x7efffec00000"],
        ),
        (
            Lies { flushes: false, layout: |_| None, features: |f| f.merges = false, ..HONEST },
            "a = alloc 1; free a; empty_cache; refuse free",
            Check::DriverCalls,
            ["none", "segment_free at 0x7effffe00000"],
        ),
        (
            Lies { answer: |a| a.map_err(|_| AllocError::TooLarge), ..HONEST },
            "alloc 90G",
            Check::Placement,
            ["too large", "out of memory"],
        ),
        (Lies { counters, ..HONEST }, "alloc 1", Check::Statistics, ["1", "0"]),
        (
            Lies { stats: |stats| stats.segment.all.peak = 7, ..HONEST },
            "alloc 1",
            Check::Statistics,
            ["7", "1"],
        ),
    ] {
        let violation = lies.replay(&format!("policy pytorch; {lines}")).run.violation.unwrap();
        assert_eq!((violation.check, violation.answers), (check, Some(answers.map(String::from))));
    }
}

#[test]
fn a_failure_need_not_be_explained_but_must_be_the_models() {
    let terse = Lies { answer: |answer| answer.map_err(|_| AllocError::OUT_OF_MEMORY), ..HONEST };
    let run = terse.replay("policy pytorch; alloc 90G; alloc 2^60").run;
    assert!(run.violation.is_none() && run.coverage.skipped().contains(&Check::OomMessage));
    let answer =
        |a: Result<_, _>| a.map_err(|_| AllocError::OutOfMemory(Oom::Message("no".into())));
    assert_eq!(
        Lies { answer, ..HONEST }.breaks("policy pytorch; alloc 90G"),
        Some(Check::OomMessage)
    );
    let gives_up = Lies { request: |request| request.size = Bytes(1 << 60), ..terse };
    assert_eq!(gives_up.breaks("policy pytorch; alloc 1"), Some(Check::Placement));
}

#[test]
fn a_layout_must_be_the_models() {
    let lies = layout!(UNCOUNTED, |s| s[0].expandable = true);
    assert_eq!(lies.breaks("policy pytorch; alloc 20M"), Some(Check::Layout));
}

#[test]
fn the_history_of_inactive_splits_is_open_once_two_streams_are_used() {
    let history = Lies {
        stats: |stats| stats.inactive_split.all.freed += i64::from(stats.allocation.all.freed > 0),
        ..HONEST
    };
    let other = Lies {
        stats: |stats| stats.segment.all.freed += i64::from(stats.allocation.all.freed > 0),
        ..HONEST
    };
    let used_on = |second| {
        format!("policy pytorch; a = alloc 1; use a @s1; use a @{second}; use a @s1; free a")
    };
    assert_eq!(history.breaks(&used_on("s1")), Some(Check::Statistics));
    assert_eq!(history.breaks(&used_on("s2")), None);
    assert_eq!(other.breaks(&used_on("s2")), Some(Check::Statistics));
}

#[test]
fn the_order_of_releases_is_open_once_two_pools_are_released() {
    // The two versions release equal segments in opposite orders.
    let lies = Lies { policy: Some("pytorch@2.16"), ..HONEST };
    let flush = |pools| {
        format!(
            "policy pytorch; {pools}; a = alloc 20M; b = alloc 20M; free a; free b; empty_cache"
        )
    };
    assert_eq!(
        lies.breaks(&flush("pool p1; release p1; pool p2; pool p3")),
        Some(Check::DriverCalls)
    );
    assert_eq!(lies.breaks(&flush("pool p1; release p1; pool p2; release p2")), None);
}

#[test]
fn the_model_of_each_peer_waits_as_its_subject_does() {
    for peer in ["bfc", "cupy", "rmm", "tlsf"] {
        let lines = format!(
            "policy {peer}; capacity 64M; a = alloc 20M @s1; free a; b = alloc 20M @s2; free b; done s2; alloc 40M; alloc 1G"
        );
        assert_eq!(HONEST.breaks(&lines), None, "{peer}");
    }
}

#[test]
fn a_wait_of_the_models_finishes_its_earlier_events_too() {
    let lines = "policy pytorch; a = alloc 1; b = alloc 1 in p1; alloc 1 in p1; use a @s1; use b @s1; \
                 free a; free b; release p1; empty_cache p1; alloc 1; expect offset 0";
    let replay = HONEST.replay(lines);
    assert_eq!((replay.run.violation, replay.mismatches), (None, vec![]));
}

#[test]
fn the_model_sees_the_recorded_address_that_settles_a_tie() {
    let lines = "policy cupy; a = alloc 2M; b = alloc 2M; free a; free b; alloc 2M; expect address";
    for address in ["0x7effffe00000", "0x7effffc00000"] {
        let replay = HONEST.replay(&format!("{lines} {address}"));
        assert_eq!((replay.run.violation, replay.mismatches), (None, vec![]));
    }
}
