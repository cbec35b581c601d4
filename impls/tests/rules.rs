//! Rules that no recording exercises, worked by hand. Each trace runs on the fast allocator in
//! lockstep with the model, so it holds both to the answer.

use allocheck_harness::{InProcess, Subject};
use allocheck_impls::{Fast, Full};

macro_rules! scenarios {
    ($($name:ident: $text:literal,)*) => {$(
        #[test]
        fn $name() {
            let trace = $text.replace("; ", "\n").parse().unwrap();
            let replay = InProcess::new(|setup, _| Fast::<Full>::new(setup)).replay(&trace).unwrap();
            assert_eq!((replay.run.violation, replay.mismatches), (None, vec![]));
            assert_eq!((replay.skipped_expectations, replay.ignored), (0, vec![]));
        }
    )*};
}

scenarios! {
    an_expandable_block_ends_the_search_for_an_oversize_segment:
        "policy pytorch; capacity 512MiB; limit 486MiB; a = alloc 256MiB; \
         settings expandable_segments:True; settings max_split_size_mb:21; b = alloc 128MiB; \
         free b; free a; alloc 128MiB; expect retries 1",
    nothing_and_too_much_change_nothing:
        "policy pytorch; a = alloc 0; expect address 0; use a @s1; free a; alloc 2^60; \
         expect oom \"CUDA out of memory. Tried to allocate more than 1EB memory.\"; \
         expect reserved 0, ooms 0; alloc 2^60-1; expect ooms 1",
    blocks_may_be_of_any_size:
        "policy pytorch; capacity 64PiB; a = alloc 32PiB+1; expect size 32PiB+512; free a; \
         alloc 5TiB; expect offset 0; alloc 1PiB; expect offset 5TiB",
    ties_go_to_the_lowest_address_in_2_11:
        "policy pytorch; a = alloc 20MiB; b = alloc 20MiB; free a; free b; alloc 20MiB; \
         expect blocks 20MiB live | 20MiB free",
    ties_go_to_the_oldest_segment_in_2_16:
        "policy pytorch@2.16; a = alloc 20MiB; b = alloc 20MiB; free a; free b; alloc 20MiB; \
         expect blocks 20MiB free | 20MiB live",
    the_limit_may_be_reached_exactly:
        "policy pytorch,per_process_memory_fraction:0.5; capacity 44MiB; alloc 20MiB; alloc 1; \
         expect ok; alloc 1 @s1; expect oom",
    the_documented_policy_does_not_retry:
        "policy documented; capacity 40MiB; a = alloc 20MiB; free a; alloc 30MiB; expect oom; \
         expect reserved 20MiB, retries 0",
    the_cache_is_not_searched_after_a_flush:
        "policy pytorch; capacity 20MiB; a = alloc 8MiB; alloc 12MiB; use a @s1; free a; alloc 8MiB; \
         expect oom; expect free 8MiB",
    a_slow_stream_holds_up_only_its_own_blocks:
        "policy pytorch; a = alloc 20MiB; b = alloc 20MiB; use a @s1; use b @s2; free a; free b; \
         expect allocated 0, requested 40MiB; done s2; alloc 20MiB; expect blocks 20MiB live | 20MiB pending",
    the_newest_routing_wins:
        "policy pytorch; enter p1; capture p2 @s0; alloc 20MiB; alloc 20MiB @s1; \
         expect layout 0x7efffd800000 20MiB large @s1 in p1: 20MiB live | \
         0x7efffec00000 20MiB large @s0 in p2: 20MiB live",
    the_oldest_routing_wins_in_2_5:
        "policy pytorch@2.5; enter p1; capture p2 @s0; alloc 20MiB; \
         expect layout 0x7efffec00000 20MiB large @s0 in p1: 20MiB live",
    a_routing_suspends_the_retry:
        "policy pytorch; capacity 40MiB; a = alloc 30MiB; free a; alloc 20MiB in p1; expect oom; \
         expect retries 0",
    only_a_capture_suspends_it_in_2_16:
        "policy pytorch@2.16; capacity 40MiB; a = alloc 30MiB; free a; capture p2; alloc 20MiB; \
         expect oom; leave p2; alloc 20MiB in p1; expect ok",
    the_default_owner_borrows_before_it_flushes:
        "policy pytorch; capacity 20MiB; pool p1 use_on_oom; a = alloc 20MiB in p1; free a; alloc 4MiB; \
         expect size 4MiB; expect retries 0",
    a_no_split_pool_hands_out_whole_segments:
        "policy pytorch; pool p1 no_split; alloc 1 in p1; expect size 2MiB",
    a_mem_pool_is_swept_alone_when_it_ends:
        "policy pytorch; a = alloc 1; b = alloc 20MiB in p1; use b @s1; free a; free b; release p1; \
         empty_cache p1; expect blocks 2MiB free",
    a_captured_use_gets_no_event:
        "policy pytorch; a = alloc 20MiB; capture p1; use a @s1; free a; leave p1; alloc 20MiB; \
         expect reserved 20MiB",
    a_real_use_during_a_routing_does:
        "policy pytorch; a = alloc 20MiB; enter p1; use a @s1; free a; leave p1; alloc 20MiB; \
         expect reserved 40MiB",
    expandable_blocks_are_skipped_once_the_setting_is_off:
        "policy pytorch,expandable_segments:True; alloc 2MiB; settings expandable_segments:False; \
         alloc 2MiB; expect reserved 40MiB; expect stat segment.all.current 1",
    documented_small_requests_share_a_page_until_the_last_goes:
        "policy documented,expandable_segments:True; a = alloc 1; b = alloc 1; expect offset 512; \
         use b @s1; free a; free b; expect reserved 2MiB; done s1; alloc 2MiB; expect offset 2MiB; \
         expect reserved 2MiB",
    the_documented_arena_reuses_addresses_only_once_it_ends:
        "policy documented,expandable_segments:True; capacity 2MiB; \
         a = alloc 1; free a; a = alloc 1; free a; a = alloc 1; free a; a = alloc 1; free a; \
         a = alloc 1; free a; a = alloc 1; free a; a = alloc 1; free a; a = alloc 1; free a; \
         a = alloc 1; free a; a = alloc 1; free a; a = alloc 1; free a; a = alloc 1; free a; \
         a = alloc 1; free a; a = alloc 1; free a; a = alloc 1; free a; a = alloc 1; \
         expect offset 30MiB; free a; alloc 1; expect offset 0",
    a_whole_reservation_raises_the_mean_age_and_is_not_collected:
        "policy pytorch@2.16,expandable_segments:True,expandable_segments_reserve:0.1; limit 16GiB; \
         a = alloc 8GiB; free a; settings garbage_collection_threshold:0.1,expandable_segments:False; \
         b = alloc 2MiB; free b; alloc 1; expect stat num_device_free 0",
    a_warm_start_has_its_holes:
        "policy pytorch; segment 0x200000 20MiB large @s1; a = block 0x600000 4MiB for 3MiB; \
         b = block 0xa00000 2MiB; segment 0x2000000 2MiB small in p1; \
         expect requested 5MiB, allocated 6MiB, reserved 22MiB, inactive_split 14MiB; \
         alloc 3MiB @s1; expect address 0x200000; free a; alloc 1 in p1; expect address 0x2000000",
    a_warm_starts_expandable_blocks_are_skipped_if_the_setting_is_off:
        "policy pytorch; segment 0x200000 40MiB large expandable; a = block 0x200000 4MiB; \
         unmapped 0x1600000 20MiB; alloc 1; alloc 5MiB; expect reserved 42MiB",
    a_warm_start_may_be_expandable:
        "policy pytorch,expandable_segments:True; segment 0x200000 100MiB large expandable; \
         unmapped 0x200000 20MiB; a = block 0x1600000 4MiB; unmapped 0x2a00000 60MiB; \
         expect reserved 20MiB; alloc 30MiB; expect offset 24MiB; expect reserved 40MiB",
}
