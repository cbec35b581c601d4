//! The peer policies: worked examples, every check of the harness, and `tlsf` beside the real crate.

use allocheck_harness::{Budget, Campaign, InProcess, Plan, Subject};
use allocheck_model::policy::Family;
use allocheck_model::reference::model_of;
use allocheck_model::sim::SimDevice;
use allocheck_model::{Bytes, Policy, Request, Setup, StreamId, Trace, peers};
use fastrand::Rng;

fn model() -> InProcess {
    InProcess::boxed(|setup, _| model_of(setup))
}

#[test]
fn the_worked_examples_hold() {
    for example in [
        "policy bfc; alloc 1MiB; expect reserved 2MiB; alloc 600KiB; expect size 1MiB; alloc 5MiB; \
         expect size 8MiB; expect reserved 10MiB",
        // Half of it is not spare, but 128 MiB is.
        "policy bfc; alloc 384MiB; expect size 384MiB; expect reserved 512MiB",
        "policy bfc,fragmentation_fraction:0.5; alloc 384MiB; expect size 512MiB",
        // 16 MiB is refused, then 14.4, 12.96 and so on.
        "policy bfc; capacity 12MiB; limit 1GiB; alloc 9MiB; expect reserved 12230912",
        "policy bfc; limit 20MiB; a = alloc 8MiB; free a; alloc 16MiB; expect oom",
        "policy bfc,garbage_collection:True; limit 20MiB; a = alloc 8MiB; free a; alloc 16MiB; expect ok",
        "policy cupy; a = alloc 513; free a; alloc 1 @s1; expect reserved 1536; empty_cache; expect reserved 512",
        "policy rmm,initial_pool_size:4MiB; alloc 3MiB; expect reserved 4MiB; alloc 3MiB; \
         expect reserved 8MiB; alloc 3MiB; expect reserved 16MiB",
        "policy rmm; limit 100MiB; alloc 1; expect reserved 50MiB; alloc 50MiB+1; expect oom",
        // Neither list holds 4 MiB until they are joined.
        "policy rmm,initial_pool_size:4MiB; a = alloc 2MiB @s1; free a; alloc 4MiB @s2; expect reserved 4MiB",
        "policy tlsf,heap_size:131328; alloc 131328; expect oom; alloc 131072; expect ok",
        "policy tlsf,heap_size:147456; alloc 131328; expect ok",
    ] {
        let trace: Trace = example.replace("; ", "\n").parse().unwrap();
        let replay = model().replay(&trace).unwrap();
        assert!(replay.run.violation.is_none() && replay.skipped_expectations == 0, "{example}");
        assert_eq!(replay.mismatches, [], "{example}");
    }
}

#[test]
fn settings_are_checked_and_printed_back() {
    let policy: Policy = "BFC, allow_growth:False,".parse().unwrap();
    assert_eq!(policy.to_string(), "bfc,allow_growth:False");
    assert!(!policy.is_equivalent(&"bfc".parse().unwrap()));
    for (text, cause) in [
        ("bfc,allow_grwth:True", "did you mean `allow_growth`"),
        ("cupy,expandable_segments:True", "has none"),
        ("rmm,initial_pool_size:big", "a size such as"),
    ] {
        assert!(text.parse::<Policy>().unwrap_err().to_string().contains(cause), "{text}");
    }
}

#[test]
fn every_peer_passes_every_check() {
    let plain = peers::all().into_iter().map(|peer| Policy::plain(Family::Peer(peer)));
    let set = ["bfc,garbage_collection:True,allow_growth:False", "rmm,initial_pool_size:8MiB"];
    for policy in plain.chain(set.map(|text| text.parse().unwrap())) {
        let plan = Plan::claiming([policy.clone()]);
        let report =
            Campaign { plan: Some(&plan), budget: Budget::Cases(500), ..Campaign::default() }
                .run(&model());
        if let Some(failure) = report.unwrap().failure {
            panic!("{policy}\n{failure}");
        }
    }
}

#[test]
fn tlsf_places_every_block_as_the_offset_allocator_crate() {
    let (mut placed, mut refused) = (0, 0);
    for seed in 0..300 {
        let mut dice = Rng::with_seed(seed);
        let (units, nodes) =
            (dice.u32(1..=u32::MAX) >> dice.u32(..28) | 1, [20, 4096][dice.usize(..2)]);
        let heap = u64::from(units) * 256;
        let mut setup =
            Setup::under(format!("tlsf,heap_size:{heap},nodes:{nodes}").parse().unwrap());
        setup.device.capacity = Bytes(2 << 40);
        let (mut ours, mut device) = (model_of(&setup), SimDevice::new(&setup.device));
        let mut real = offset_allocator::Allocator::<u32>::with_max_allocs(units, nodes);
        let mut live = Vec::new();
        for _ in 0..1000 {
            if dice.u8(..5) < 2 && !live.is_empty() {
                let (block, request, theirs) = live.swap_remove(dice.usize(..live.len()));
                ours.free(&mut device, block, request);
                real.free(theirs);
                continue;
            }
            let size = f64::from(units).powf(dice.f64()) as u32;
            let request = Request::new(Bytes(u64::from(size) * 256 - dice.u64(..256)), StreamId(0));
            let (block, theirs) = (ours.alloc(&mut device, request).ok(), real.allocate(size));
            let offset =
                block.map(|b| (b.address - device.region_at(b.address).unwrap().span.address).0);
            assert_eq!(offset, theirs.map(|theirs| u64::from(theirs.offset) * 256), "seed {seed}");
            live.extend(block.zip(theirs).map(|(block, theirs)| (block, request, theirs)));
            *if block.is_some() { &mut placed } else { &mut refused } += 1;
        }
    }
    assert!(placed > 50_000 && refused > 10_000, "{placed} and {refused}");
}
