//! Lies about counters and layouts. No trace here claims a policy unless a rule needs one.

use allocheck_harness::Check;
use allocheck_harness::model::Counter::{self, *};
use allocheck_harness::model::{Allocation, BlockState, Bytes, Counters, Kind, PoolId, StreamId};

use crate::liar::{HONEST, Lies, UNCOUNTED, layout};

/// Moves a counter, once it is not 0.
fn off(counters: Counters, counter: Counter, by: i64) -> Counters {
    let value = counters.get(counter).unwrap();
    counters.with(counter, if value == 0 { 0 } else { value.strict_add_signed(by) })
}

#[track_caller]
fn assert_starts(lies: Lies, lines: &str, start: &str) {
    let evidence = lies.evidence(lines);
    assert!(evidence.starts_with(start), "`{evidence}` is not `{start}`");
}

#[test]
fn each_wrong_counter_is_named() {
    type Miscount = fn(Counters) -> Counters;
    let cases: [(Miscount, &str); 10] = [
        (|c| off(c, Active, 2 << 20), "counter-order"),
        (|c| off(c, Active, -1), "counter-order"),
        (|c| off(c, Allocated, -25), "counter-order"),
        (|c| off(c, Allocated, -24), "recount: `allocated` is 1000, but the live blocks have 1KiB"),
        (|c| off(c, Reserved, 1), "recount: `reserved`"),
        (|c| off(c, Allocations, 1), "recount: `allocations`"),
        (|c| off(c, Requested, 1), "recount: `requested`"),
        (|c| off(c, Requested, -1), "recount: `requested`"),
        (|c| off(c, Active, 1), "recount: `active`"),
        (|c| off(c, InactiveSplit, 1), "recount: `inactive_split`"),
    ];
    for (counters, start) in cases {
        assert_starts(Lies { counters, ..HONEST }, "alloc 1000", start);
    }
}

#[test]
fn requested_may_hold_up_to_the_pending_bytes_more() {
    let pending = "a = alloc 512; alloc 1024; use a @s1; free a";
    let counters = |c: Counters| off(c, Requested, i64::from(c.get(Active) != c.get(Allocated)));
    assert_eq!(HONEST.breaks(pending), None);
    assert_starts(Lies { counters, ..HONEST }, pending, "recount: `requested`");
}

#[test]
fn a_block_whose_size_is_not_told_may_be_larger_than_its_request() {
    let untold = Lies { answer: |answer| answer.map(|a| Allocation { size: None, ..a }), ..HONEST };
    assert_eq!(untold.breaks("policy pytorch; a = alloc 1; alloc 19M; free a; alloc 0"), None);
    // Once every live block has a size, the counter is checked again.
    let counters = |c: Counters| match c.get(Allocated) {
        Some(0) if c.get(Reserved) != Some(0) => Counters::default().with(Allocated, 512),
        _ => c,
    };
    assert_starts(Lies { counters, ..untold }, "a = alloc 1; free a", "recount: `allocated`");
}

#[test]
fn each_way_of_not_tiling_is_noticed() {
    for (lies, start) in [
        (layout!(UNCOUNTED, |s| s[0].span.size += Bytes(512)), "tiling: the segment of"),
        (layout!(UNCOUNTED, |s| s.push(s[0].clone())), "tiling: the segment of"),
        (layout!(UNCOUNTED, |s| s[0].blocks[0].span.size += Bytes(1)), "tiling: the block of"),
        (layout!(UNCOUNTED, |s| s[0].blocks.truncate(1)), "tiling: the blocks of the segment"),
        (layout!(UNCOUNTED, |s| s.clear()), "tiling: the layout lacks the live"),
        (
            layout!(UNCOUNTED, |s| s[0].blocks.last_mut().unwrap().span.size = Bytes::ZERO),
            "tiling: the block of",
        ),
        (
            layout!(UNCOUNTED, |s| s[0].blocks.iter_mut().for_each(|b| b.state = BlockState::Live)),
            "tiling: the layout's live block",
        ),
    ] {
        assert_starts(lies, "alloc 512", start);
    }
    let hides_idle = layout!(UNCOUNTED, |s| s.retain(|segment| segment.blocks.len() > 1));
    assert_starts(hides_idle, "a = alloc 512; free a", "tiling: the segments have 0");
    let answer = |answer: Result<_, _>| answer.map(|a| Allocation { size: Some(Bytes(1)), ..a });
    assert_starts(Lies { answer, ..UNCOUNTED }, "alloc 1", "tiling: the layout's live block");
}

#[test]
fn merging_is_checked_where_it_is_promised() {
    let unmerged = layout!(UNCOUNTED, |s| if s[0].blocks.len() == 2 {
        let (live, free) = (BlockState::Live, BlockState::Free);
        s[0] = s[0].clone().tiled([live, free, free, free].map(|state| (Bytes(512 << 10), state)));
    });
    let violation = unmerged.replay("alloc 512K").run.violation.unwrap();
    assert_eq!(violation.check, Check::Merging);
    assert_eq!(violation.focus.unwrap().end().0 % (2 << 20), (1 << 20) + 1);
    let run = Lies { features: |f| f.merges = false, ..unmerged }.replay("alloc 512K").run;
    assert!(run.violation.is_none() && run.coverage.skipped().contains(&Check::Merging));
}

#[test]
fn pools_are_checked_where_they_are_promised() {
    let other_stream = layout!(HONEST, |s| s[0].home.stream = StreamId(1));
    let other_owner = layout!(HONEST, |s| s[0].home.owner = PoolId(1));
    let other_kind = layout!(HONEST, |s| s[0].home.kind = Kind::Large);
    let mixed = Some(Check::PoolMixing);
    for (lies, lines, check) in [
        (other_stream, "alloc 1", mixed),
        (Lies { features: |f| f.separate_pools = false, ..other_stream }, "alloc 1", None),
        (other_owner, "pool p1; alloc 1", mixed),
        (other_owner, "pool p1 use_on_oom; alloc 1", None),
        (other_owner, "pool p1 use_on_oom; alloc 1 in p2", mixed),
        (other_kind, "policy pytorch; alloc 1M", mixed),
        (other_kind, "alloc 1M", None),
    ] {
        assert_eq!(lies.breaks(lines), check, "{lines}");
    }
}

#[test]
fn what_a_flush_leaves_is_named() {
    let idle = Lies { flushes: false, ..UNCOUNTED };
    let expandable = "policy pytorch,expandable_segments:True";
    let kept_at = |lines: &str| {
        let violation = idle.replay(&format!("{lines}; empty_cache")).run.violation.unwrap();
        assert_eq!(violation.check, Check::EmptyCache, "{lines}");
        violation.step + 1 == crate::liar::trace(&format!("{lines}; empty_cache")).ops.len()
    };
    for (lines, is_at_fault) in [
        ("a = alloc 1; free a".to_owned(), true),
        ("a = alloc 1 in p1; free a".to_owned(), false),
        ("a = alloc 1; free a; enter p1".to_owned(), false),
        ("policy pytorch; a = alloc 1; use a @s1; free a".to_owned(), true),
        ("policy pytorch; a = alloc 60M; free a; a = alloc 2M".to_owned(), false),
        (format!("{expandable}; alloc 20M; a = alloc 20M; alloc 2M; free a"), true),
        (format!("{expandable}; alloc 19M; a = alloc 21M; alloc 2M; free a"), true),
        (format!("{expandable}; alloc 19M; a = alloc 21M-512; alloc 2M; free a"), false),
        (format!("{expandable}; alloc 20M+512; a = alloc 21M; alloc 2M; free a"), false),
    ] {
        assert_eq!(kept_at(&lines), is_at_fault, "{lines}");
    }
}

#[test]
fn a_leak_shows_with_no_layout_and_no_counters() {
    let silent = Lies { flushes: false, layout: |_| None, ..UNCOUNTED };
    assert_eq!(silent.evidence("alloc 1"), "leak: 2MiB was never given back");
    assert_eq!(silent.breaks("refuse free; alloc 1"), None);
    let skipped = silent.replay("alloc 0").run.coverage.skipped();
    let needs_more = [Check::CounterOrder, Check::Recount, Check::Tiling, Check::EmptyCache];
    assert!(
        needs_more.iter().all(|check| skipped.contains(check)) && !skipped.contains(&Check::Leak)
    );
    let skipped = HONEST.replay("alloc 0").run.coverage.skipped();
    assert!(needs_more.iter().all(|check| !skipped.contains(check)));
}
