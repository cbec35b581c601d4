//! Tries each of PyTorch's settings on the history (R60).

use allocheck_harness::CannotRun;
use allocheck_model::policy::Key;
use allocheck_model::{Bytes, Policy};
use rayon::prelude::*;
use serde::Serialize;

use crate::compare::useful_policies;
use crate::what_if::{Contender, WhatIf};

/// A setting must lower the peak by one part in this many to be worth advising.
const WORTHWHILE: u64 = 50;

/// What the history does under one setting.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Trial {
    /// The policy.
    #[serde(skip)]
    pub policy: Policy,
    /// Its `PYTORCH_CUDA_ALLOC_CONF`.
    pub conf: String,
    /// How many requests fail.
    pub ooms: u64,
    /// The most that is reserved.
    pub peak_reserved: Bytes,
    /// Whether it cures the last failure or, in a history with none, lowers the peak.
    pub helps: bool,
}

/// The job's own settings, then the others, the best first. There are none if the job's own settings
/// do not fail where the job did, since nothing can then be told from another's success.
pub(super) fn run(what_if: &WhatIf, failed: bool) -> Result<Vec<Trial>, CannotRun> {
    let own = what_if.setup().policy.clone().unwrap_or_default();
    if own.family().is_peer() {
        return Ok(Vec::new());
    }
    let mut policies = vec![own.clone()];
    let swept = useful_policies(what_if.setup()).into_iter().map(|(_, policy)| policy);
    for policy in swept.chain(own.with(Key::ExpandableSegments, "True")) {
        if policy.family() == own.family() && !policies.iter().any(|p| p.is_equivalent(&policy)) {
            policies.push(policy);
        }
    }
    let replay = |policy: &Policy| {
        let contender = Contender::Policy(policy.clone());
        what_if.replay_on(&contender, what_if.setup_for(&contender), None)
    };
    let runs = policies.par_iter().map(replay).collect::<Result<Vec<_>, _>>()?;
    let base = &runs[0];
    if failed && base.ooms == 0 {
        return Ok(Vec::new());
    }
    let trials = policies.into_iter().zip(&runs).map(|(policy, run)| {
        let peak = run.peak.reserved;
        let helps = match failed {
            // A failure that is new would make room for all that follows it.
            true => {
                run.ooms == 0
                    || run.ooms < base.ooms
                        && run.course.first_oom == base.course.first_oom
                        && run.course.last_oom < base.course.last_oom
                        && run.peak.requested >= base.peak.requested
            }
            false => run.ooms == 0 && peak + Bytes(peak.0 / WORTHWHILE) < base.peak.reserved,
        };
        let helps = helps && run.refused_claims <= base.refused_claims;
        Trial { conf: policy.conf(), policy, ooms: run.ooms, peak_reserved: peak, helps }
    });
    let mut trials: Vec<Trial> = trials.collect();
    // Under a tight limit every peak is near it, so fewer settings count for more than a lower one.
    trials[1..].sort_by_key(|t| (!t.helps, t.ooms, t.policy.named().count(), t.peak_reserved));
    Ok(trials)
}
