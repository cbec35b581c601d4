//! Which ops apply, when everything is recounted, and what a run says that it reached.

use allocheck_harness::model::{
    Address, Allocation, Bytes, Counter, Counters, Device, Features, Request, Setup, StreamId,
};
use allocheck_harness::{Check, Reached, Session};

use crate::liar::{Answer, HONEST, Lies, UNCOUNTED, layout, trace};

#[test]
fn an_op_that_does_not_apply_is_skipped() {
    let plain = Lies { features: |features| *features = Features::default(), ..HONEST };
    for (lies, lines, skipped) in [
        (
            plain,
            "policy pytorch; a = alloc 1 @s1; empty_cache; enter p1; settings max_split_size_mb:40; free a; free a",
            &[1, 2, 3, 5][..],
        ),
        (
            HONEST,
            "policy pytorch; settings max_split_size_mb:40; library 2M; library 90G; done s1",
            &[2],
        ),
        (
            HONEST,
            "enter p1; enter p1; capture p1; release p1; leave p1; leave p1; release p1; release p1; enter p1; capture p1",
            &[1, 2, 3, 5, 7, 8, 9],
        ),
        (HONEST, "capture p1 @s1; capture p2 @s1; capture p3 @s2; pool p1; pool p4", &[1, 3]),
        (
            HONEST,
            "pool p1; capture p1; leave p1; release p1; empty_cache p1; release p1; empty_cache p1; empty_cache p1",
            &[4, 7],
        ),
        (
            HONEST,
            "pool p1; pool p2; release p1; release p2; enter p3; empty_cache p1; empty_cache; leave p3; empty_cache p2",
            &[5, 8],
        ),
        (
            HONEST,
            "pool p1; pool p2; empty_cache; release p1; release p2; empty_cache p1; empty_cache p2",
            &[],
        ),
        (
            HONEST,
            "alloc 1; pool p1; release p1; alloc 1; empty_cache p1; pool p2; release p2; alloc 2M; empty_cache p2",
            &[8],
        ),
        (HONEST, "limit 0; pool p1; release p1; alloc 1; empty_cache p1", &[3]),
        (
            HONEST,
            "policy pytorch@2.5; enter p1; empty_cache; leave p1; release p1; empty_cache p1; empty_cache",
            &[1, 4],
        ),
    ] {
        let replay = lies.replay(lines);
        assert_eq!((replay.run.violation, &replay.ignored[..]), (None, skipped), "{lines}");
    }
    // A replay makes up for a subject that lacks `record_stream`, so this asks the session itself.
    let mut session =
        Session::start(&|setup, _| plain.allocator(setup), &Setup::default(), 2).unwrap();
    let ops = trace("a = alloc 1 @s1 align 4096; use a @s2").ops;
    assert_eq!([session.apply(&ops[0]), session.apply(&ops[1])], [true, false]);
    assert_eq!(session.live_block(0).request, Request::new(Bytes(1), StreamId(0)));
}

#[test]
fn a_run_counts_its_ops_and_what_they_reached() {
    let run = HONEST
        .replay(
            "policy pytorch; capacity 10G; a = alloc 1M; b = alloc 1M; use b @s1; use b @s1; free b; use a @s0; free a; \
             c = alloc 4G; d = alloc 4G+1 in p1; z = alloc 0; alloc 8G; free z; free c",
        )
        .run;
    // The end releases the pool, frees a block and empties the cache.
    assert_eq!((run.violation, run.ops, run.coverage.most_live), (None, 13 + 3, 3));
    let counts = run.coverage.counts().filter(|(_, count)| *count > 0);
    use Reached::*;
    assert_eq!(
        counts.collect::<Vec<_>>(),
        [
            (Allocations, 5),
            (Splits, 2),
            (Merges, 2),
            (Segments, 3),
            (AdjacentSegments, 2),
            (Releases, 3),
            (Refusals, 2),
            (Retries, 1),
            (Ooms, 1),
            (CrossStreamFrees, 1),
            (PoolAllocations, 1),
            (HugeBlocks, 1)
        ]
    );
    let ascending = HONEST.replay("addresses ascending; alloc 20M; alloc 20M").run;
    assert_eq!(ascending.coverage.count(AdjacentSegments), 1);
}

#[test]
fn a_long_case_is_recounted_every_32_ops_or_once_for_each_block() {
    let wrong_from_40_blocks = layout!(HONEST, |s| if s[0].blocks.len() > 40 {
        s.clear()
    });
    let wrong_from_70_blocks = layout!(HONEST, |s| if s[0].blocks.len() > 70 {
        s.clear()
    });
    let step = |lies: Lies, ops| lies.replay(&"alloc 1;".repeat(ops)).run.violation.unwrap().step;
    let always = layout!(HONEST, |s| s.clear());
    assert_eq!([step(always, 32), step(always, 33)], [0, 31]);
    assert_eq!([step(wrong_from_40_blocks, 200), step(wrong_from_70_blocks, 200)], [64, 130]);
}

#[test]
fn the_worst_consequence_is_the_one_reported() {
    let counters = |counters: Counters| counters.with(Counter::Allocations, 9);
    let answer = |answer: Result<Allocation, _>| {
        answer.map(|a| Allocation { address: Address(a.address.0 & !512), ..a })
    };
    let lies = Lies { counters, answer, ..HONEST };
    assert_eq!(lies.breaks("alloc 1"), Some(Check::Recount));
    let replay = lies.replay("alloc 1; alloc 1; alloc 1");
    let violation = replay.run.violation.unwrap();
    assert_eq!((violation.check, violation.step, replay.run.ops), (Check::Overlap, 1, 1));
}

#[test]
fn a_subject_that_cannot_be_made_has_crashed() {
    let mut session = Session::start(&|_, _| panic!("no driver"), &Setup::default(), 1).unwrap();
    assert!(session.has_stopped() && !session.apply(&trace("alloc 1").ops[0]));
    assert_eq!(session.finish().violation.unwrap().to_string(), "crash: no driver");
}

#[test]
fn a_starting_layout_is_adopted_or_else_requested() {
    let lines = "policy pytorch; segment 0x200000 20M large @s1 in p1; a = block 0x600000 4M; use a @s0; free a";
    let adopted = HONEST.replay(lines);
    let requested = Lies { features: |features| features.adopt = false, ..HONEST }.replay(lines);
    for (replay, segments) in [(adopted, 0), (requested, 1)] {
        assert_eq!((replay.run.violation, replay.ignored_count), (None, 0));
        assert_eq!(replay.run.coverage.count(Reached::Segments), segments);
    }
}

#[test]
fn a_failure_is_drawn_from_the_layout_or_else_from_outside() {
    let answer = |answer: Result<Allocation, _>| {
        answer.map(|a| if a.handle == 9 { Allocation { size: Some(Bytes(1)), ..a } } else { a })
    };
    let picture =
        |lies: Lies, lines: &str| lies.replay(lines).run.violation.unwrap().picture.unwrap();
    let hole =
        "alloc 1K;".repeat(4) + "a = alloc 2K;" + &"alloc 1K;".repeat(4) + "free a; alloc 2K";
    let told = picture(Lies { answer, ..UNCOUNTED }, &hole);
    assert_eq!(
        told.lines().collect::<Vec<_>>(),
        [
            "segment of 2MiB at 0x7effffe00000",
            "... | 1KiB live | 1KiB live | 1KiB live | 2KiB live | 1KiB live | 1KiB live | 1KiB live | 1KiB live | ...",
            "                                          ^^^^^^^^^",
        ]
    );
    let lines = "a = alloc 1K; alloc 1K; b = alloc 1K; alloc 1K; alloc 1K;".to_owned()
        + &"alloc 0;".repeat(4)
        + "free a; free b; alloc 1K";
    assert_eq!(
        picture(Lies { answer, layout: |_| None, ..UNCOUNTED }, &lines).lines().collect::<Vec<_>>(),
        [
            "segment of 2MiB at 0x7effffe00000",
            "[ 1KiB free | 1KiB live | 1KiB free | 1KiB live | 1KiB live | 2043KiB free ]",
            "  ^^^^^^^^^",
        ]
    );
}

#[test]
fn a_picture_leaves_out_the_segments_beside_the_block() {
    let empty = |answer: Answer| {
        answer
            .map(|a| Allocation { size: a.size.filter(|_| a.handle == 0).or(Some(Bytes(0))), ..a })
    };
    let short = |answer: Answer| {
        answer.map(|a| Allocation { size: a.size.map(|size| size - Bytes(a.handle)), ..a })
    };
    for (answer, order) in [(empty as fn(_) -> _, "ascending"), (short, "descending")] {
        let lies = Lies { answer, layout: |_| None, ..UNCOUNTED };
        let run = lies.replay(&format!("addresses {order}; alloc 20M; alloc 20M")).run;
        assert_eq!(run.violation.unwrap().picture.unwrap().matches("segment of").count(), 1);
    }
}

#[test]
fn every_stream_finishes_before_the_last_flush() {
    let before_flush =
        |device: &mut dyn Device| assert_eq!(device.stream_finished(StreamId(3)), Ok(true));
    let lies = Lies { before_flush, ..HONEST };
    assert_eq!(lies.breaks("a = alloc 1 @s3; free a; empty_cache"), Some(Check::Crash));
    for lines in [
        "alloc 1 @s3",
        "a = alloc 1; use a @s3",
        "segment 0x200000 20M large @s3; a = block 0x200000 4M",
    ] {
        assert_eq!(lies.breaks(lines), None, "{lines}");
    }
}

#[test]
fn a_crash_in_the_destructor_comes_after_the_last_op() {
    let violation = Lies { when_dropped: || panic!("late"), ..HONEST }
        .replay("alloc 1; alloc 1")
        .run
        .violation
        .unwrap();
    assert_eq!((violation.check, violation.step), (Check::Crash, 2));
}

#[test]
fn a_session_tells_how_it_stands() {
    let lies = Lies { counters: |counters| counters.with(Counter::Allocations, 9), ..HONEST };
    let mut session =
        Session::start(&|setup, _| lies.allocator(setup), &Setup::default(), 1).unwrap();
    session.apply(&trace("alloc 4G+1").ops[0]);
    assert_eq!(session.live_bytes(), (Bytes((4 << 30) + 1), Bytes((4 << 30) + 512)));
    assert_eq!(session.run().coverage.count(Reached::HugeBlocks), 1);
    assert_eq!(session.violation().map(|violation| violation.check), Some(Check::Recount));
}

#[test]
fn only_the_checks_that_had_no_means_are_skipped() {
    use Check::*;
    let skipped = |lies: Lies| {
        lies.replay("policy pytorch; alloc 1; a = alloc 1; free a; alloc 1 @s1")
            .run
            .coverage
            .skipped()
    };
    assert_eq!(skipped(HONEST), [OomMessage, NeedlessOom]);
    assert_eq!(skipped(UNCOUNTED), [CounterOrder, Recount, OomMessage, NeedlessOom]);
}
