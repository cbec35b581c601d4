//! What each op means, given those before it.

use allocheck_model::trace::{Resolver, Routing, Slot, Step};
use allocheck_model::{Features, PoolId, StreamId, Trace};

fn trace(lines: &str) -> Trace {
    lines.replace("; ", "\n").parse().unwrap()
}

/// Which ops apply for an allocator with these features.
fn applied(features: Features, lines: &str) -> Vec<bool> {
    let trace = trace(lines);
    let mut resolver = Resolver::new(&trace.setup, features);
    trace.ops.iter().map(|op| resolver.resolve(op).is_some()).collect()
}

fn last_routing(lines: &str) -> Routing {
    let trace = trace(lines);
    let mut resolver = Resolver::for_reading(&trace.setup);
    let steps: Vec<_> = trace.ops.iter().filter_map(|op| resolver.resolve(op)).collect();
    steps.last().unwrap().new_block().unwrap().routing
}

#[test]
fn a_block_is_live_from_its_request_to_its_first_free() {
    let lines = "a = alloc 1; use a @s1; free a; free a; use a @s1";
    assert_eq!(applied(Features::CACHING, lines), [true, true, true, false, false]);
}

#[test]
fn what_an_allocator_does_not_take_does_not_apply() {
    let lines = "a = alloc 1 @s1; use a @s2; empty_cache; enter p1; done s1";
    assert_eq!(applied(Features::default(), lines), [true, false, false, false, true]);
    assert_eq!(
        applied(Features::CACHING, "contract max-size:1KiB; alloc 1KiB; alloc 2KiB"),
        [true, false]
    );

    let trace = trace("alloc 1 @s1");
    let step = Resolver::new(&trace.setup, Features::default()).resolve(&trace.ops[0]).unwrap();
    assert_eq!(step.new_block().unwrap().request.stream, StreamId(0));
}

#[test]
fn a_released_pool_is_never_valid_again() {
    let lines =
        "enter p1; release p1; leave p1; release p1; enter p1; empty_cache p1; empty_cache p1";
    assert_eq!(applied(Features::CACHING, lines), [true, false, true, true, false, true, false]);
}

#[test]
fn the_policy_decides_between_open_pools() {
    for (policy, owner) in [("pytorch@2.5", 1), ("pytorch@2.11", 2)] {
        let routing = last_routing(&format!("policy {policy}; enter p1; enter p2; alloc 1"));
        assert_eq!((routing.owner, routing.is_contested), (PoolId(owner), true));
    }
    let beside_a_capture = Routing { any_is_open: true, ..Routing::default() };
    assert_eq!(last_routing("capture p1 @s1; alloc 1"), beside_a_capture);
    assert_eq!(last_routing("alloc 1 in p3").owner, PoolId(3));
}

#[test]
fn slots_are_used_again() {
    let trace = trace("a = alloc 1; b = alloc 1; free a; c = alloc 1; free c");
    let mut resolver = Resolver::for_reading(&trace.setup);
    let last = trace.ops.iter().filter_map(|op| resolver.resolve(op)).last();
    assert_eq!((last, resolver.slot_count()), (Some(Step::Free(Slot(0))), 2));
}

#[test]
fn a_second_free_does_not_overtake_one_that_waits_for_a_stream() {
    let lines = "a = alloc 1; use a @s1; free a; use a @s1; free a; alloc 1; done s1; alloc 1";
    assert_eq!(trace(lines).completion_order(), Some(vec![0, 1, 5, 6, 2, 7]));
}

#[test]
fn a_use_on_its_own_stream_does_not_delay_the_free_of_a_starting_block() {
    let start = "segment 0x200000 2MiB small @s1; w = block 0x200000 512";
    let order = trace(&format!("{start}; use w @s1; free w; alloc 1")).completion_order();
    assert_eq!(order, Some(vec![0, 1, 2]));
}
