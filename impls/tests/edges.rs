//! Edges that generated cases rarely or never reach. Mutation testing found each one untested.

use allocheck_harness::{InProcess, Replay, Subject};
use allocheck_impls::{Fast, Full};
use allocheck_model::sim::SimDevice;
use allocheck_model::{Bytes, Setup, StreamId};

/// Runs lines on the fast allocator in lockstep with the model, and holds both to their expectations.
fn agreed(lines: &str) -> Replay {
    let trace = lines.replace("; ", "\n").parse().unwrap();
    let replay = InProcess::new(|setup, _| Fast::<Full>::new(setup)).replay(&trace).unwrap();
    assert_eq!((&replay.run.violation, &replay.departures[..]), (&None, &[][..]));
    replay
}

#[test]
fn collection_stops_exactly_at_its_target() {
    agreed(
        "policy pytorch,garbage_collection_threshold:0.5; limit 120M; \
         a = alloc 20M; b = alloc 20M; c = alloc 20M; alloc 2M @s1; \
         free a; alloc 2M @s1; free b; free c; alloc 30M; expect reserved 90M",
    );
}

#[test]
fn the_documented_policy_leaves_no_large_rest_under_2_mib() {
    agreed(
        "policy documented; segment 0x200000 23.5M large; a = block 0x1780000 2M; \
         alloc 20M; expect size 21.5M",
    );
}

#[test]
fn a_warm_start_counts_the_hole_beside_a_lone_block() {
    agreed(
        "policy pytorch; segment 0x200000 20M large; a = block 0x200000 4M; \
         expect stat inactive_split.all.current 1",
    );
}

#[test]
fn the_documented_policy_takes_no_settings_at_run_time() {
    let lines = "policy documented; settings expandable_segments:True";
    assert_eq!(agreed(lines).ignored, [0]);
    let model = InProcess::boxed(|setup, _| allocheck_model::reference::model_of(setup));
    assert_eq!(model.replay(&lines.replace("; ", "\n").parse().unwrap()).unwrap().ignored, [0]);
}

#[test]
fn the_arena_of_blocks_grows_only_with_the_blocks_that_exist() {
    let mut allocator = Fast::<Full>::new(&Setup::default());
    let mut device = SimDevice::new(&Default::default());
    for _ in 0..10 {
        let allocate = |_| allocator.allocate(&mut device, Bytes(1), StreamId(0)).unwrap();
        let blocks: Vec<_> = (0..100).map(allocate).collect();
        // The low half of a handle is the block's place in the arena, in quarters of a block.
        assert!(blocks.iter().all(|block| (block.handle as u32) / 4 < 200));
        blocks.into_iter().for_each(|block| allocator.release(&mut device, block.into()));
    }
}
