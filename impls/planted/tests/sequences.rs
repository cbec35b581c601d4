//! Sequences worked out one by one: for each reported defect and each check, a bug and a trace that shows it.

use std::collections::BTreeSet;

use allocheck_harness::Check::{self, *};
use allocheck_harness::Subject;
use allocheck_model::Trace;
use allocheck_planted::Bug::{self, *};

/// The lines of a trace are separated by `;`. One that names no policy has no model.
#[rustfmt::skip]
const SEQUENCES: &[(Bug, Check, &str)] = &[
    // Those of public reports.
    (RecoveryIgnoresWhatReturns, NeedlessOom, "capacity 20M; a = alloc 8M; alloc 12M; use a @s1; free a; alloc 8M"),
    (RecoverySkipsPending, OomMessage, "policy pytorch; capacity 20M; a = alloc 20M; use a @s1; free a; alloc 20M"),
    (RecoverySkipsPools, OomMessage, "policy pytorch; a = alloc 60G in p1; free a; release p1; alloc 70G"),
    (OneEventQueue, NeedlessGrowth, "a = alloc 20M; b = alloc 20M; use a @s1; use b @s2; free a; free b; done s2; alloc 20M"),
    (OversizeMiscounted, Statistics, "policy pytorch,max_split_size_mb:40; capacity 128M; a = alloc 50M; b = alloc 50M; free a; free b; alloc 90M"),
    (OversizeFreesMappedPages, DriverContract, "policy pytorch,expandable_segments:True,max_split_size_mb:40; capacity 100M; a = alloc 60M; alloc 20M; free a; alloc 80M"),
    (OneDivisionSkipsRounding, Alignment, "policy pytorch,roundup_power2_divisions:1; alloc 1025; alloc 1025"),
    (TwoDivisionsIgnored, Placement, "policy pytorch,roundup_power2_divisions:[>:2]; alloc 514M"),
    (CollectsWithoutLimit, DriverCalls, "policy pytorch,garbage_collection_threshold:0.8; a = alloc 20M; free a; alloc 40M"),
    (DeletedPoolStillLends, Crash, "capacity 40M; pool p1 use_on_oom; a = alloc 40M in p1; free a; release p1; empty_cache p1; alloc 20M; alloc 20M; alloc 20M"),
    (FailedMapNotRolledBack, Containment, "policy pytorch,expandable_segments:True; refuse set-access; refuse unmap; alloc 60M; alloc 60M"),
    (HugeBlockNotSplit, Placement, "policy pytorch; a = alloc 4G; free a; alloc 2M; alloc 4G"),
    (TakerWaitsForWrongEvent, StreamOrder, "capacity 2M; a = alloc 1M @s1; free a; alloc 512K @s2"),
    (TakenSegmentStaysListed, Overlap, "capacity 2M; a = alloc 1M; free a; alloc 1M @s1; alloc 1M"),
    (CoalesceAcrossSegments, Containment, "a = alloc 20M; b = alloc 20M; free a; free b; alloc 40M"),
    (GrowthDoubles, DriverCalls, "policy pytorch; alloc 8G; alloc 1G"),
    (BackoffNeverEnds, Hang, "capacity 0; alloc 256"),
    (RoundingWraps, Size, "alloc 256; alloc 2^64-1"),
    (IgnoresAlignment, Alignment, "alloc 256; alloc 256 align 4096"),
    (ReservedNotLowered, Recount, "a = alloc 512; free a; empty_cache"),
    (LimitFailsAtOnce, Placement, "policy pytorch; limit 1G; a = alloc 512M; free a; alloc 768M"),
    (FiledSizeTruncated, Placement, "policy pytorch; a = alloc 4G; free a; alloc 2G"),
    (FiledSizeRoundedUp, Overlap, "a = alloc 33K; alloc 512; free a; alloc 36K"),
    (StaleLength, Size, "a = alloc 200; alloc 200; free a; alloc 250"),
    (OnceSplitNeverReleased, EmptyCache, "a = alloc 1M; b = alloc 1M; free a; free b; empty_cache"),
    // The checks that those leave out.
    (ReleasesSplitSegment, LiveRelease, "a = alloc 1; alloc 1; free a; empty_cache"),
    (OnePageMappedTwice, Overlap, "policy pytorch,expandable_segments:True; alloc 40M"),
    (UnmapsWithoutWaiting, StreamOrder, "policy pytorch,expandable_segments:True; a = alloc 1; free a; empty_cache"),
    (ActiveMissesUnsplitEnd, CounterOrder, "alloc 19M"),
    (SplitDropsSliver, Tiling, "a = alloc 1024; alloc 512; free a; alloc 512"),
    (NoMergeBelow, Merging, "a = alloc 1; b = alloc 1; alloc 1; free a; free b"),
    (SmallFallsBackToLarge, PoolMixing, "policy pytorch; alloc 2M; alloc 1"),
    (RepeatedUseNeverCompletes, Leak, "a = alloc 1; use a @s1; use a @s1"),
    (RepeatedUseNeverCompletes, Reuse, "capacity 20M; a = alloc 20M; use a @s1; use a @s1"),
    (IdleSegmentLosesStream, Layout, "policy pytorch; a = alloc 1 @s1; free a"),
    (MessageShowsRequest, OomMessage, "policy pytorch; capacity 2M; alloc 3M"),
];

fn broken(bug: Bug, lines: &str) -> Vec<Check> {
    let trace: Trace = lines.replace(';', "\n").parse().unwrap();
    let run = bug.subject().replay(&trace).unwrap().run;
    run.violation.iter().chain(&run.findings).map(|violation| violation.check).collect()
}

#[test]
fn each_sequence_breaks_its_check_with_the_bug_and_none_without() {
    let wrong = SEQUENCES.iter().filter_map(|&(bug, check, lines)| {
        let (with, without) = (broken(bug, lines), broken(Bug::None, lines));
        (with.first() != Some(&check) || !without.is_empty())
            .then(|| format!("{bug} breaks {with:?}, and no bug breaks {without:?}"))
    });
    assert_eq!(wrong.collect::<Vec<_>>(), [""; 0]);
}

#[test]
fn every_check_has_a_sequence() {
    let mut covered: BTreeSet<_> = SEQUENCES.iter().map(|(_, check, _)| *check).collect();
    covered.extend(broken(BlockTableFills, &"alloc 32;".repeat(254)));
    // That one is of a saved trace, not of an allocator.
    covered.insert(Expectation);
    assert_eq!(Vec::from_iter(covered), Check::ALL);
}

#[test]
fn a_table_of_254_blocks_holds_253_requests_and_their_spare_end() {
    let requests = |count| format!("policy pytorch{}", "; alloc 32".repeat(count));
    assert_eq!(broken(BlockTableFills, &requests(253)), []);
    assert_eq!(broken(BlockTableFills, &requests(254))[0], Placement);
}

#[test]
fn pytorch_itself_does_not_look_again_after_a_flush() {
    let (.., lines) = SEQUENCES[0];
    assert_eq!(broken(Bug::None, &format!("policy pytorch; {lines}")), [NeedlessOom]);
}
