//! The known bugs of real allocators. `docs/findings.md` describes each.
//!
//! A violation is put down to one only if three things hold: it is a symptom of that bug, the trace has
//! the bug's trigger, and the violation is gone once the trigger is taken out. So another bug in the same
//! code is still a failure.

mod triggers;

#[cfg(test)]
mod tests;

use allocheck_harness::Check::{self, *};
use allocheck_harness::{Campaign, Stage, Subject, Violation};
use allocheck_model::Trace;
use allocheck_model::sim::Call;

use crate::Runner;
use crate::subjects::Known;

struct KnownBug {
    name: &'static str,
    /// The releases that have it.
    releases: &'static [&'static str],
    /// Each a check, with a part of its evidence.
    symptoms: &'static [(Check, &'static str)],
    /// Takes the trigger out of a trace that ends with the violation, and says whether it was there.
    remove_trigger: fn(&mut Trace) -> bool,
}

const EVERY_TORCH: &[&str] = &["torch@2.5", "torch@2.11", "torch@2.16"];

/// A block that becomes free too early shows at once, or in what the model then does differently.
const FREED_TOO_EARLY: &[(Check, &str)] =
    &[(StreamOrder, ""), (Placement, ""), (DriverCalls, ""), (Statistics, "")];

const BUGS: &[KnownBug] = &[
    KnownBug {
        name: "use-forgotten-in-pool",
        releases: &["torch@2.5", "torch@2.11"],
        symptoms: FREED_TOO_EARLY,
        remove_trigger: |trace| triggers::uses_while_routing(trace, false),
    },
    KnownBug {
        name: "use-forgotten-in-pool",
        releases: &["torch@2.16"],
        symptoms: FREED_TOO_EARLY,
        remove_trigger: |trace| triggers::uses_while_routing(trace, true),
    },
    KnownBug {
        name: "split-segment-released",
        releases: EVERY_TORCH,
        symptoms: &[(LiveRelease, "segment_free"), (DriverContract, "cudaFree"), (DriverCalls, "")],
        remove_trigger: triggers::late_split_limit,
    },
    KnownBug {
        name: "borrow-from-open-pool",
        releases: &["torch@2.11", "torch@2.16"],
        symptoms: &[
            (Crash, "already recording"),
            (Statistics, "`ooms`"),
            (Placement, ""),
            (DriverCalls, ""),
        ],
        remove_trigger: |trace| triggers::request_beside_open_lender(trace, true),
    },
    // Where the driver was out of memory too, the exception passes for that, and the pool is left held.
    KnownBug {
        name: "borrow-from-open-pool",
        releases: &["torch@2.11", "torch@2.16"],
        symptoms: &[(EmptyCache, "the free ")],
        remove_trigger: |trace| triggers::request_beside_open_lender(trace, false),
    },
    KnownBug {
        name: "pool-miscounts-pages",
        releases: EVERY_TORCH,
        symptoms: &[(Crash, "cudaMalloc_count")],
        remove_trigger: triggers::expandable_pools,
    },
    // The count may also reach 0 too soon, and the pool is then used after it is destroyed.
    KnownBug {
        name: "pool-miscounts-pages",
        releases: EVERY_TORCH,
        symptoms: &[(Tiling, "live"), (PoolMixing, ""), (OomMessage, ""), (Crash, "SIGSEGV")],
        remove_trigger: triggers::release_of_expandable_pool,
    },
    KnownBug {
        name: "refused-map-not-undone",
        releases: EVERY_TORCH,
        symptoms: &[(Crash, "handles_"), (Crash, "CUDA error"), (Crash, "CUDA kernel errors")],
        remove_trigger: |trace| {
            triggers::has_expandable_segments(trace)
                && triggers::injected_failures(trace, &[Call::Map, Call::SetAccess])
        },
    },
    KnownBug {
        name: "refused-unmap-not-undone",
        releases: EVERY_TORCH,
        symptoms: &[(Crash, ""), (Containment, "not mapped")],
        remove_trigger: |trace| {
            triggers::has_expandable_segments(trace)
                && triggers::injected_failures(
                    trace,
                    &[Call::Unmap, Call::Release, Call::Unreserve],
                )
        },
    },
    KnownBug {
        name: "refused-event-lost",
        releases: EVERY_TORCH,
        symptoms: &[(Crash, ""), (StreamOrder, "")],
        remove_trigger: |trace| {
            triggers::has_uses(trace)
                && triggers::injected_failures(
                    trace,
                    &[Call::RecordEvent, Call::QueryEvent, Call::Wait],
                )
        },
    },
    KnownBug {
        name: "size-wraps",
        releases: &["rmm@25.12"],
        symptoms: &[(Containment, "")],
        remove_trigger: triggers::size_that_wraps,
    },
    KnownBug {
        name: "absorbed-list-race",
        releases: &["rmm@25.12"],
        symptoms: &[(StreamOrder, "went to")],
        remove_trigger: triggers::third_stream,
    },
];

/// Runs a trace, and gives its first violation. It gives an error if it cannot tell.
type Replayer<'a> = dyn Fn(&Trace) -> Result<Option<Violation>, ()> + 'a;

/// The bug among `bugs` that a violation is.
fn identify(
    bugs: &[&KnownBug],
    violation: &Violation,
    trace: &Trace,
    replay: &Replayer,
) -> Option<&'static str> {
    let is_symptom = |(check, part): &(Check, &str)| {
        violation.check == *check && violation.evidence.contains(part)
    };
    let mut candidates =
        bugs.iter().enumerate().filter(|(_, bug)| bug.symptoms.iter().any(is_symptom));
    candidates.find_map(|(index, bug)| {
        let ops = trace.ops.iter().take(violation.step + 1).cloned().collect();
        let mut spared = Trace::new(trace.setup.clone(), ops);
        (bug.remove_trigger)(&mut spared).then_some(())?;
        match replay(&spared).ok()? {
            // The trace was cut, so how it ends is no part of what was seen.
            Some(left) if left.stage == Stage::Op || violation.stage != Stage::Op => {
                // One case can have the triggers of several bugs.
                let others = [&bugs[..index], &bugs[index + 1..]].concat();
                let other = identify(&others, &left, &spared, replay)?;
                Some(if left.check == violation.check { other } else { bug.name })
            }
            _ => Some(bug.name),
        }
    })
}

fn bugs_of(release: &str) -> Vec<&'static KnownBug> {
    BUGS.iter().filter(|bug| bug.releases.contains(&release)).collect()
}

/// Names the known bug of a release, such as `torch@2.11`, that a violation of `subject` is.
pub(super) fn of(release: &str, subject: Runner) -> Box<Known> {
    let bugs = bugs_of(release);
    let replay = move |trace: &Trace| {
        let run = subject.replay_within(trace, Campaign::default().bounds()).map_err(drop)?.run;
        if run.cut.is_some() { Err(()) } else { Ok(run.earlier.or(run.violation)) }
    };
    Box::new(move |violation, trace| identify(&bugs, violation, trace, &replay))
}
