//! Edges that generated cases rarely or never reach.

use allocheck_harness::{InProcess, Replay, Subject};
use allocheck_impls::fast::Totals;
use allocheck_impls::{Fast, Full};
use allocheck_model::sim::SimDevice;
use allocheck_model::{Action, Allocation, Allocator, Bytes, PoolId, PoolOp, Setup, StreamId};

/// Runs lines on the fast allocator in lockstep with the model, and holds both to their expectations.
fn agreed(lines: &str) -> Replay {
    let trace = lines.replace("; ", "\n").parse().unwrap();
    let replay = InProcess::new(|setup, _| Fast::<Full>::new(setup)).replay(&trace).unwrap();
    assert_eq!((&replay.run.violation, &replay.mismatches[..]), (&None, &[][..]));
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

fn fresh() -> (Fast<Full>, SimDevice) {
    (Fast::new(&Setup::default()), SimDevice::new(&Default::default()))
}

#[test]
fn a_made_up_handle_is_refused_before_it_is_followed() {
    // The arena has the edge and 32 blocks, four apart.
    for handle in [5, 33 * 4, 1 << 31] {
        let (mut allocator, mut device) = fresh();
        let block = allocator.allocate(&mut device, Bytes(1), StreamId(0)).unwrap();
        let free = || allocator.release(&mut device, Allocation { handle, ..block }.into());
        let panic = std::panic::catch_unwind(std::panic::AssertUnwindSafe(free)).unwrap_err();
        assert_eq!(panic.downcast_ref(), Some(&"the handle is not one of this allocator's"));
    }
}

#[test]
fn a_pool_that_has_gone_leaves_its_bins_to_the_next() {
    let (mut allocator, mut device) = fresh();
    for pool in (1..5).map(PoolId) {
        allocator.pool(&mut device, pool, PoolOp::Open { capture: None });
        let block = allocator.allocate(&mut device, Bytes(1), StreamId(0)).unwrap();
        // The high half of a handle is its bin.
        assert_eq!(block.handle >> 32, 0);
        allocator.release(&mut device, block.into());
        allocator.pool(&mut device, pool, PoolOp::Close);
        allocator.pool(&mut device, pool, PoolOp::Release);
        allocator.flush(&mut device, None);
    }
}

#[test]
fn streams_are_swept_in_the_order_of_their_handles() {
    let (mut allocator, mut device) = fresh();
    let blocks = [(0, 0x900), (1, 0x100)].map(|(stream, handle)| {
        allocator.rank_next_stream(handle);
        allocator.allocate(&mut device, Bytes(1), StreamId(stream)).unwrap()
    });
    blocks.into_iter().for_each(|block| allocator.release(&mut device, block.into()));
    allocator.flush(&mut device, None);
    let frees = device.seen().calls.iter().filter(|call| call.action == Action::SegmentFree);
    let freed: Vec<_> = frees.map(|call| call.span.address).collect();
    assert_eq!(freed, [blocks[1].address, blocks[0].address]);
}

#[test]
fn the_totals_that_the_proofs_run_move_as_the_allocators_do() {
    let mut totals = Totals::<u64>::default();
    totals.allocate(1024, 600);
    totals.allocate(512, 1);
    totals.free(1024);
    totals.complete(1024, 600);
    assert_eq!(totals, Totals { allocations: 1, allocated: 512, active: 512, requested: 1 });
}

#[test]
fn expandable_segments_are_swept_after_their_setting_has_gone() {
    agreed(
        "policy pytorch,expandable_segments:True; a = alloc 1; free a; \
         settings expandable_segments:False; empty_cache; expect reserved 0",
    );
}

#[test]
fn ages_are_kept_once_collection_is_switched_on() {
    agreed(
        "policy pytorch; limit 120M; settings garbage_collection_threshold:0.5; \
         a = alloc 20M; b = alloc 20M; c = alloc 20M; alloc 2M @s1; \
         free c; alloc 2M @s1; free a; free b; alloc 30M; expect reserved 90M",
    );
}
