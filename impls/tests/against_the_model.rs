//! The fast allocator in lockstep with the reference model.

use allocheck_harness::generate::tapes;
use allocheck_harness::{Budget, Campaign, Check, InProcess, Plan, Reached, Report, Subject};
use allocheck_impls::{Basic, ByAddress, Fast, Full, InvalidPointer, Locked};
use allocheck_model::sim::SimDevice;
use allocheck_model::{Allocator, Bytes, Setup, StreamId};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

fn passes(subject: &InProcess, plan: &Plan, cases: u64) -> Report {
    let campaign =
        Campaign { plan: Some(plan), budget: Budget::Cases(cases), ..Campaign::default() };
    let report = campaign.run(subject).unwrap();
    if let Some(failure) = &report.failure {
        panic!("{failure}");
    }
    report
}

#[test]
fn fast_agrees_under_every_policy_and_the_cases_reach_everything() {
    let plan = Plan::every_policy();
    let Report { coverage, findings, .. } =
        passes(&InProcess::new(|setup, _| Fast::<Basic>::new(setup)), &plan, 6_000);
    assert_eq!(coverage.counts().filter(|(_, count)| *count == 0).collect::<Vec<_>>(), []);
    assert_eq!(coverage.skipped(), []);
    assert!(coverage.most_live > 100_000);
    assert!(coverage.count(Reached::Ooms) < coverage.count(Reached::Allocations) / 2);
    assert_eq!(
        coverage.setting_pairs.iter().filter(|(a, b)| a != b).count(),
        plan.possible_pairs()
    );
    // An exact allocator has PyTorch's needless OOM too.
    assert!(
        findings.iter().any(|f| f.violation.check == Check::NeedlessOom && f.trace.ops.len() <= 8)
    );
}

#[test]
fn fast_locked_agrees_in_every_statistic() {
    passes(&InProcess::new(|setup, _| Locked::new(setup)), &Plan::every_policy(), 1_400);
}

#[test]
fn no_refusal_makes_the_fast_allocator_or_the_model_unsafe() {
    let plan = Plan { all_faults: true, ..Plan::every_policy() };
    passes(&InProcess::new(|setup, _| Fast::<Basic>::new(setup)), &plan, 1_400);
    passes(&InProcess::boxed(|setup, _| allocheck_model::reference::model_of(setup)), &plan, 1_400);
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn any_tape_is_a_case_that_passes(tape in tapes(0..200)) {
        let run = InProcess::new(|setup, _| Fast::<Full>::new(setup)).explore(&Plan::every_policy(), &tape).unwrap();
        prop_assert_eq!(run.violation, None);
    }

    #[test]
    fn the_basic_peaks_are_those_of_the_full_statistics(sizes in prop::collection::vec(1..30u64 << 20, 1..60)) {
        fn run<A: Allocator>(mut allocator: A, sizes: &[u64]) -> A {
            let (mut device, mut live) = (SimDevice::new(&Default::default()), Vec::new());
            for &size in sizes {
                let request = allocheck_model::Request::new(Bytes(size), StreamId(0));
                live.push((allocator.alloc(&mut device, request).unwrap(), request));
                if size % 3 > 0 {
                    let (block, request) = live.swap_remove(size as usize % live.len());
                    allocator.record_stream(&mut device, block, StreamId(size as u32 % 2));
                    allocator.free(&mut device, block, request);
                }
            }
            allocator
        }
        let peak = run(Fast::<Basic>::new(&Setup::default()), &sizes).stats().peak();
        let full = run(Fast::<Full>::new(&Setup::default()), &sizes).memory_stats().unwrap();
        let gauges = [full.allocation, full.allocated_bytes, full.active_bytes, full.requested_bytes];
        prop_assert_eq!([peak.allocations, peak.allocated, peak.active, peak.requested], gauges.map(|g| g.all.peak as u64));
    }
}

#[test]
fn a_pointer_that_starts_no_live_block_is_refused() {
    let (mut allocator, mut device) =
        (ByAddress::new(&Setup::default()), SimDevice::new(&Default::default()));
    let address = allocator.allocate(&mut device, Bytes(1024), StreamId(0)).unwrap().address;
    let inside = address + Bytes(512);
    assert_eq!(allocator.release(&mut device, inside), Err(InvalidPointer(inside)));
    assert_eq!(allocator.release(&mut device, address), Ok(()));
    assert_eq!(allocator.release(&mut device, address), Err(InvalidPointer(address)));
}

#[test]
#[should_panic = "the handle names no live block"]
fn a_handle_cannot_be_freed_twice() {
    let (mut allocator, mut device) =
        (Fast::<Basic>::new(&Setup::default()), SimDevice::new(&Default::default()));
    let handle = allocator.allocate(&mut device, Bytes(1), StreamId(0)).unwrap().into();
    allocator.release(&mut device, handle);
    allocator.release(&mut device, handle);
}
