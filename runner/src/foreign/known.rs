//! The listed faults of real allocators. `docs/findings.md` describes each.
//!
//! A violation is put down to a listed fault only if the version, the check and the trace all fit, and a
//! condition is no wider than its fault needs, so that a new fault is still a failure.

use std::collections::{BTreeMap, BTreeSet};

use allocheck_harness::{Check, Class, Violation};
use allocheck_model::policy::Settings;
use allocheck_model::{Op, PoolId, StreamId, Trace};

use crate::subjects::Known;

struct Fault {
    name: &'static str,
    /// The peer with its version.
    subjects: &'static [&'static str],
    shows_as: fn(Check) -> bool,
    happened: fn(&History) -> bool,
}

const EVERY_TORCH: &[&str] = &["torch@2.5", "torch@2.11", "torch@2.16"];

/// Once a block is in a state that the model's is not, any comparison may be the first to tell.
fn diverges(check: Check) -> bool {
    check.class() == Class::Conformance
}

const FAULTS: &[Fault] = &[
    Fault {
        name: "use-forgotten-in-pool",
        subjects: EVERY_TORCH,
        shows_as: |check| check == Check::StreamOrder || diverges(check),
        happened: |history| history.used_while_routing,
    },
    Fault {
        name: "borrow-from-open-pool",
        subjects: &["torch@2.11", "torch@2.16"],
        shows_as: |check| check.class() != Class::Efficiency,
        happened: |history| history.requested_beside_open_lender,
    },
    Fault {
        name: "split-segment-released",
        subjects: EVERY_TORCH,
        shows_as: |check| check.class() != Class::Efficiency,
        happened: |history| history.max_split_came_late && history.ends_in_a_request,
    },
    Fault {
        name: "absorbed-list-race",
        subjects: &["rmm@25.12"],
        shows_as: |check| check == Check::StreamOrder,
        happened: |history| history.streams.len() >= 3,
    },
    Fault {
        name: "size-wraps",
        subjects: &["rmm@25.12"],
        shows_as: |check| check.class() == Class::Safety,
        happened: |history| history.last_request > u64::MAX - 255,
    },
];

/// What a trace did up to a violation, as far as the faults care.
#[derive(Default)]
struct History {
    used_while_routing: bool,
    requested_beside_open_lender: bool,
    max_split_came_late: bool,
    ends_in_a_request: bool,
    last_request: u64,
    streams: BTreeSet<StreamId>,
    expandable_in_pool: bool,
    refused: BTreeSet<String>,
}

impl History {
    fn of(trace: &Trace, step: usize) -> History {
        let mut history = History::default();
        let mut policy = trace.setup.policy.clone().unwrap_or_default();
        let (mut open, mut lenders) = (BTreeMap::new(), BTreeSet::new());
        for op in trace.ops.iter().take(step + 1) {
            history.ends_in_a_request = matches!(op, Op::Alloc { .. });
            match op {
                Op::Alloc { request, pool, .. } => {
                    history.last_request = request.size.0;
                    history.streams.insert(request.stream);
                    history.requested_beside_open_lender |=
                        lenders.iter().any(|pool| open.contains_key(pool));
                    history.expandable_in_pool |= policy.settings().expandable
                        && (*pool != PoolId::DEFAULT || !open.is_empty());
                }
                Op::Use(..) => history.used_while_routing |= !open.is_empty(),
                Op::Pool(pool, options) if options.use_on_oom => _ = lenders.insert(*pool),
                Op::Enter(pool) | Op::Capture(pool, _) => _ = open.insert(*pool, ()),
                Op::Leave(pool) => _ = open.remove(pool),
                Op::Refuse(refusal) => _ = history.refused.insert(refusal.call.to_string()),
                Op::Configure(conf) => {
                    let Ok(next) = policy.reconfigured(conf) else { continue };
                    let (before, after) = (policy.settings(), next.settings());
                    history.max_split_came_late |=
                        after.max_split != Settings::NO_MAX_SPLIT && after != before;
                    policy = next;
                }
                _ => {}
            }
        }
        history
    }
}

/// Names the listed fault of `subject`, such as `torch@2.11`, that a violation is.
pub(super) fn of(subject: String) -> Box<Known> {
    Box::new(move |violation: &Violation, trace: &Trace| {
        let history = History::of(trace, violation.step);
        let fits = |fault: &&Fault| {
            fault.subjects.contains(&subject.as_str())
                && (fault.shows_as)(violation.check)
                && (fault.happened)(&history)
        };
        FAULTS.iter().find(fits).map(|fault| fault.name)
    })
}
