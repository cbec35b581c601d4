//! The listed faults of real allocators. `docs/findings.md` describes each.
//!
//! A violation is put down to a listed fault only if the version, the check and the trace all fit, and a
//! condition is no wider than its fault needs, so that a new fault is still a failure.

use std::collections::BTreeSet;

use allocheck_harness::{Check, Class, Violation};
use allocheck_model::policy::Settings;
use allocheck_model::sim::Call;
use allocheck_model::{Op, PoolId, StreamId, Trace};

use crate::subjects::Known;

struct Fault {
    name: &'static str,
    /// The peer with its version.
    subjects: &'static [&'static str],
    shows_as: fn(&Violation) -> bool,
    happened: fn(&History) -> bool,
}

const EVERY_TORCH: &[&str] = &["torch@2.5", "torch@2.11", "torch@2.16"];

/// For a fault that corrupts the allocator's state, after which any check may be the first to tell.
fn any_failure(violation: &Violation) -> bool {
    violation.check.class() != Class::Efficiency
}

fn crash(violation: &Violation) -> bool {
    violation.check == Check::Crash
}

const FAULTS: &[Fault] = &[
    Fault {
        name: "pool-miscounts-pages",
        subjects: EVERY_TORCH,
        shows_as: |v| crash(v) && v.evidence.contains("cudaMalloc_count"),
        happened: |history| history.expandable,
    },
    // The count may also reach 0 too soon, and the pool is then used after it is destroyed.
    Fault {
        name: "pool-miscounts-pages",
        subjects: EVERY_TORCH,
        shows_as: any_failure,
        happened: |history| history.released_an_expandable_pool,
    },
    Fault {
        name: "refused-map-not-undone",
        subjects: EVERY_TORCH,
        shows_as: |v| crash(v) && v.evidence.contains("handles_"),
        happened: |history| history.expandable && history.refused(&[Call::Map, Call::SetAccess]),
    },
    Fault {
        name: "refused-unmap-not-undone",
        subjects: EVERY_TORCH,
        shows_as: any_failure,
        happened: |history| {
            history.expandable && history.refused(&[Call::Unmap, Call::Release, Call::Unreserve])
        },
    },
    Fault {
        name: "refused-event-lost",
        subjects: EVERY_TORCH,
        shows_as: |v| crash(v) || v.check == Check::StreamOrder,
        happened: |history| {
            history.used && history.refused(&[Call::RecordEvent, Call::QueryEvent, Call::Wait])
        },
    },
    Fault {
        name: "split-segment-released",
        subjects: EVERY_TORCH,
        shows_as: any_failure,
        happened: |history| history.max_split_came_late && history.ends_in_a_request,
    },
    Fault {
        name: "borrow-from-open-pool",
        subjects: &["torch@2.11", "torch@2.16"],
        shows_as: any_failure,
        happened: |history| history.requested_beside_open_lender,
    },
    Fault {
        name: "use-forgotten-in-pool",
        subjects: EVERY_TORCH,
        shows_as: |v| v.check == Check::StreamOrder || v.check.class() == Class::Conformance,
        happened: |history| history.used_while_routing,
    },
    Fault {
        name: "size-wraps",
        subjects: &["rmm@25.12"],
        shows_as: any_failure,
        happened: |history| history.largest_request > u64::MAX - 255,
    },
    Fault {
        name: "absorbed-list-race",
        subjects: &["rmm@25.12"],
        shows_as: |v| v.check == Check::StreamOrder,
        happened: |history| history.streams.len() >= 3,
    },
];

/// What a trace did up to a violation, as far as the faults care.
#[derive(Default)]
struct History {
    expandable: bool,
    max_split_came_late: bool,
    used: bool,
    used_while_routing: bool,
    requested_beside_open_lender: bool,
    released_an_expandable_pool: bool,
    ends_in_a_request: bool,
    largest_request: u64,
    streams: BTreeSet<StreamId>,
    refusals: Vec<Call>,
}

impl History {
    fn of(trace: &Trace, step: usize) -> History {
        let mut policy = trace.setup.policy.clone().unwrap_or_default();
        let mut history =
            History { expandable: policy.settings().expandable, ..History::default() };
        let (mut open, mut lenders) = (BTreeSet::<PoolId>::new(), BTreeSet::new());
        let mut expandable_pools = BTreeSet::new();
        for op in trace.ops.iter().take(step + 1) {
            history.ends_in_a_request = matches!(op, Op::Alloc { .. });
            match op {
                Op::Alloc { request, pool, .. } => {
                    if policy.settings().expandable {
                        expandable_pools.extend(open.iter().chain([pool]).copied());
                    }
                    history.largest_request = history.largest_request.max(request.size.0);
                    history.streams.insert(request.stream);
                    history.requested_beside_open_lender |= !lenders.is_disjoint(&open);
                }
                Op::Use(..) => {
                    history.used = true;
                    history.used_while_routing |= !open.is_empty();
                }
                Op::Pool(pool, options) if options.use_on_oom => _ = lenders.insert(*pool),
                Op::Enter(pool) | Op::Capture(pool, _) => _ = open.insert(*pool),
                Op::Leave(pool) => _ = open.remove(pool),
                Op::Release(pool) => {
                    history.released_an_expandable_pool |= expandable_pools.contains(pool)
                }
                Op::Refuse(refusal) => history.refusals.push(refusal.call),
                Op::Configure(conf) => {
                    let Ok(next) = policy.reconfigured(conf) else { continue };
                    let (before, after) = (policy.settings(), next.settings());
                    // While expandable segments are on, even an oversize block is split.
                    let splitting = |settings: &Settings| (settings.max_split, settings.expandable);
                    history.max_split_came_late |= after.max_split != Settings::NO_MAX_SPLIT
                        && splitting(after) != splitting(before);
                    history.expandable |= after.expandable;
                    policy = next;
                }
                _ => {}
            }
        }
        history
    }

    fn refused(&self, calls: &[Call]) -> bool {
        self.refusals.iter().any(|call| *call == Call::Any || calls.contains(call))
    }
}

/// Names the listed fault of `subject`, such as `torch@2.11`, that a violation is.
pub(super) fn of(subject: String) -> Box<Known> {
    Box::new(move |violation: &Violation, trace: &Trace| {
        let history = History::of(trace, violation.step);
        let fits = |fault: &&Fault| {
            fault.subjects.contains(&subject.as_str())
                && (fault.shows_as)(violation)
                && (fault.happened)(&history)
        };
        FAULTS.iter().find(fits).map(|fault| fault.name)
    })
}
