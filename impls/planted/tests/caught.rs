//! Generated cases catch every planted bug, and the shrinker leaves no line to drop.

use std::time::Duration;

use allocheck_harness::generate::{explore, setup_of};
use allocheck_harness::{Budget, Campaign, Class, Factory, Plan, Reached, Subject};
use allocheck_model::{Bytes, Policy, Trace};
use allocheck_planted::{Bug, Planted, plan};

#[test]
fn with_no_bug_it_passes() {
    for (all_faults, cases) in [(false, 1_600), (true, 500)] {
        let plan = Plan { all_faults, ..plan() };
        let budget = Budget::Cases(cases);
        let campaign = Campaign { plan: Some(&plan), budget, ..Campaign::default() };
        let report = campaign.run(&Bug::None.subject()).unwrap();
        report.failure.inspect(|failure| panic!("{failure}"));
        if !all_faults {
            assert!(report.coverage.most_live > 100_000);
            assert_eq!(report.coverage.skipped(), []);
            let count = |what| report.coverage.count(what);
            assert!(count(Reached::Ooms) < count(Reached::Allocations) / 10);
        }
    }
}

#[test]
fn every_bug_is_caught_and_shrunk_until_no_line_can_go() {
    let (plan, bugs) = (plan(), &Bug::ALL[1..]);
    let mut short = 0;
    for (&bug, seed) in bugs.iter().zip(0..) {
        let shrink_time = Duration::MAX;
        let campaign = Campaign { plan: Some(&plan), seed, shrink_time, ..Campaign::default() };
        let failure = campaign.run(&bug.subject()).unwrap().failure;
        let failure = failure.unwrap_or_else(|| panic!("{bug} escaped seed {seed}"));
        short += usize::from(failure.trace.ops.len() <= 8);

        let saved: Trace = failure.trace.to_string().parse().unwrap();
        let smallest = saved.setup.device.capacity.min(saved.setup.limit.unwrap_or(Bytes::mib(1)));
        assert!(smallest >= Bytes::mib(1), "{bug}, seed {seed}: {failure}");
        let check_of =
            |trace: &Trace| bug.subject().replay(trace).unwrap().run.violation.map(|v| v.check);
        let wanted = Some(failure.violation.check);
        assert_eq!(check_of(&saved), wanted, "{bug}, seed {seed}");
        for line in 0..saved.ops.len() {
            let mut shorter = saved.clone();
            shorter.ops.remove(line);
            assert_ne!(check_of(&shorter), wanted, "{bug}, seed {seed}: {failure}");
        }
    }
    assert!(short * 10 >= bugs.len() * 9, "{short} of {} have at most 8 ops", bugs.len());
}

/// The allocator has settings, as a stranger's does, but the checks are told no policy.
fn is_unsafe_with_no_model(bug: Bug, tape: &[u64]) -> bool {
    let policy = setup_of(&Plan::claiming([Policy::default()]), tape).policy.unwrap();
    let new: &Factory =
        &|setup, _| Box::new(Planted::with_settings(bug, setup, policy.settings().clone()));
    let run = explore(new, &Plan::default(), tape, &mut ()).unwrap();
    run.violation.is_some_and(|violation| violation.check.class() == Class::Safety)
}

#[test]
fn every_unsafe_bug_breaks_a_safety_check_with_no_model() {
    let campaign = Campaign::default();
    let is_caught = |bug| (0..1_400).any(|case| is_unsafe_with_no_model(bug, &campaign.tape(case)));
    let escaped = Bug::ALL.iter().filter(|&&bug| bug.is_unsafe() && !is_caught(bug));
    assert_eq!(escaped.collect::<Vec<_>>(), [&Bug::None; 0]);
    assert!(!is_caught(Bug::None));
}
