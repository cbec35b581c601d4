//! Did a change make an allocator different, fatter or slower? Whether it made it wrong is a campaign's
//! question.

mod difference;
mod summary;

use std::time::Duration;

use allocheck_harness::{CannotRun, Failure, Subject};
use allocheck_model::{Bytes, Policy, Trace};
use serde::Serialize;

pub use difference::shortest_difference;
pub use summary::markdown;

use crate::Loaded;
use crate::bench::{Race, Times, Workload};

/// One side of the gate.
pub struct Side<'a> {
    /// The subject as it was typed.
    pub name: &'a str,
    /// The subject.
    pub loaded: &'a Loaded,
    /// The policy that it runs under.
    pub policy: Option<Policy>,
}

impl Side<'_> {
    /// The trace under this side's policy, with the trace's settings if it has them.
    fn own_version_of(&self, trace: &Trace) -> Trace {
        let conf = trace.setup.policy.as_ref().map(Policy::conf).filter(|conf| !conf.is_empty());
        let with_settings = |own: &Policy| Policy::new(own.family(), &conf.clone()?).ok();
        let mut own = trace.clone();
        own.forget_answers();
        own.setup.policy = self
            .policy
            .as_ref()
            .map(|policy| with_settings(policy).unwrap_or_else(|| policy.clone()));
        own.setup.limit = own.setup.limit.filter(|_| self.loaded.plan.limits);
        own
    }
}

/// What the gate lets through.
#[derive(Clone, Copy, Debug)]
pub struct Thresholds {
    /// The share by which peak reserved may grow.
    pub memory: f64,
    /// The share by which an op may be slower, beyond the noise.
    pub slowdown: f64,
    /// Whether any difference in behaviour fails.
    pub same_placement: bool,
}

/// The two sides on one trace.
#[derive(Clone, Debug, Serialize)]
pub struct MemoryRow {
    /// The trace's name.
    pub trace: String,
    /// Peak reserved, old and new.
    pub peak_reserved: [Bytes; 2],
    /// Failed requests, old and new.
    pub ooms: [u64; 2],
    /// The check that the new side broke on it.
    pub violation: Option<String>,
}

/// The two sides on one workload.
#[derive(Clone, Debug, Serialize)]
pub struct SpeedRow {
    /// The workload's name.
    pub workload: String,
    /// The median time of an op, old and new.
    pub ns_per_op: [f64; 2],
    /// New over old: the median of the rounds.
    pub ratio: f64,
    /// The least that the ratio can be, given the noise.
    pub ratio_at_least: f64,
}

/// All that the gate measured.
#[derive(Debug, Default)]
pub struct Findings {
    /// The checks that the new side failed.
    pub failures: Vec<Failure>,
    /// The shortest trace that was found on which the sides differ.
    pub difference: Option<Failure>,
    /// Memory, by trace.
    pub memory: Vec<MemoryRow>,
    /// Speed, by workload.
    pub speed: Vec<SpeedRow>,
}

/// Runs a trace on both sides.
pub fn memory(sides: &[Side; 2], name: &str, trace: &Trace) -> Result<MemoryRow, CannotRun> {
    let [old, new] = sides.each_ref().map(|side| {
        let trace = side.own_version_of(trace);
        let mut replay = side.loaded.subject.replay(&trace)?;
        replay.run.violation.take_if(|violation| (side.loaded.known)(violation, &trace).is_some());
        Ok::<_, CannotRun>(replay)
    });
    let (old, new) = (old?, new?);
    // An old side that broke has no figures to be held to.
    let old = if old.run.violation.is_some() { &new } else { &old };
    Ok(MemoryRow {
        trace: name.to_owned(),
        peak_reserved: [old.peak.reserved, new.peak.reserved],
        ooms: [old.ooms, new.ooms],
        violation: new.run.violation.as_ref().map(ToString::to_string),
    })
}

/// Times both sides in turn. What looks slower is timed again at greater length, and must look so again.
pub fn speed(
    sides: &[Side; 2],
    workload: &Workload,
    thresholds: Thresholds,
) -> Result<SpeedRow, CannotRun> {
    let measure = |rounds| {
        let race = Race { rounds, slice: Duration::from_millis(40), threads: 1 };
        let entrants = sides.each_ref().map(|side| (side.loaded, side.policy.clone()));
        let times: Vec<Times> =
            race.run(&entrants, workload, &|| {})?.into_iter().flatten().collect();
        let ratios = times[1].over(&times[0]);
        // Noise only ever adds time, so the best rounds are compared as well as the paired ones.
        let best = times[1].quantile(0.0) / times[0].quantile(0.0);
        Ok(SpeedRow {
            workload: workload.name.clone(),
            ns_per_op: [times[0].typical(), times[1].typical()],
            ratio: ratios.typical(),
            ratio_at_least: ratios.quantile(0.25).min(best),
        })
    };
    match measure(7)? {
        row if row.ratio_at_least > 1.0 + thresholds.slowdown => measure(21),
        row => Ok(row),
    }
}

impl Findings {
    /// Why the gate fails; nothing if it passes.
    pub fn reasons(&self, thresholds: Thresholds) -> Vec<String> {
        let mut reasons = Vec::new();
        for Failure { violation, trace, .. } in &self.failures {
            let (check, ops) = (violation.check, trace.ops.len());
            reasons.push(format!("the {} check `{check}` fails in {ops} ops", check.class()));
        }
        if let Some(difference) = self.difference.as_ref().filter(|_| thresholds.same_placement) {
            reasons.push(format!("placement differs in {} ops", difference.trace.ops.len()));
        }
        for MemoryRow { trace, peak_reserved: [old, new], ooms, violation } in &self.memory {
            if let Some(violation) = violation {
                reasons.push(format!("a check fails on {trace}: {violation}"));
            } else if ooms[1] > ooms[0] {
                reasons.push(format!(
                    "out-of-memory errors on {trace} rose from {} to {}",
                    ooms[0], ooms[1]
                ));
            } else if ooms[1] == ooms[0] && new.0 as f64 > old.0 as f64 * (1.0 + thresholds.memory)
            {
                let [old, new] = [old, new].map(|size| size.approximate());
                reasons.push(format!("peak reserved memory on {trace} grew from {old} to {new}"));
            }
        }
        for row in self.speed.iter().filter(|row| row.ratio_at_least > 1.0 + thresholds.slowdown) {
            reasons.push(format!("an op on {} is {:.2} times slower", row.workload, row.ratio));
        }
        reasons
    }
}
