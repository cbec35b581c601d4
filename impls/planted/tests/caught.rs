//! The checks catch every planted bug, and the shrinker leaves no line to drop.

use allocheck_harness::{Budget, Campaign, Failure, InProcess, Plan, Subject};
use allocheck_model::{Policy, Trace};
use allocheck_planted::{Bug, Planted};

fn subject(bug: Bug) -> InProcess {
    InProcess::new(move |setup, _| Planted::new(bug, setup))
}

fn failure(bug: Bug, seed: u64, cases: u64) -> Option<Failure> {
    let plan = Plan { drawn: Planted::SETTINGS.to_vec(), ..Plan::claiming([Policy::default()]) };
    let campaign =
        Campaign { plan: Some(&plan), seed, budget: Budget::Cases(cases), ..Campaign::default() };
    campaign.run(&subject(bug)).unwrap().failure
}

#[test]
fn with_no_bug_it_passes() {
    failure(Bug::None, 0, 1_400).inspect(|failure| panic!("{failure}"));
}

#[test]
fn every_bug_is_caught_and_shrunk_until_no_line_can_go() {
    for (&bug, seed) in Bug::ALL[1..].iter().flat_map(|bug| (0..5).map(move |seed| (bug, seed))) {
        let failure =
            failure(bug, seed, 30_000).unwrap_or_else(|| panic!("{bug} escaped seed {seed}"));
        assert!(failure.minimal && failure.trace.ops.len() <= 8, "{bug}, seed {seed}: {failure}");

        let saved: Trace = failure.trace.to_string().parse().unwrap();
        let check_of =
            |trace: &Trace| subject(bug).replay(trace).unwrap().run.violation.map(|v| v.check);
        assert_eq!(check_of(&saved), Some(failure.violation.check), "{bug}, seed {seed}");
        for line in 0..saved.ops.len() {
            let mut shorter = saved.clone();
            shorter.ops.remove(line);
            assert_ne!(
                check_of(&shorter),
                Some(failure.violation.check),
                "{bug}, seed {seed}: {failure}"
            );
        }
    }
}
