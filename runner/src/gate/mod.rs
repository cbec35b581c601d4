//! Did a change make an allocator different, fatter or slower? Whether it made it wrong is a campaign's
//! question.

mod difference;
mod summary;

use std::time::Duration;

use allocheck_harness::{CannotRun, Failure, Replay};
use allocheck_model::{Bytes, Policy, Trace};
use serde::Serialize;

pub use summary::markdown;

use crate::Loaded;
use crate::bench::{Race, Times};
use crate::timing::Workload;

/// The search for a difference gets one case for this many of the campaign's.
const DIFFERENCE_SHARE: u64 = 8;

/// The standard workloads that are quick enough to time on any subject.
const TIMED: [&str; 2] = ["same-size", "live-1k"];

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
        let mut own = trace.clone();
        own.forget_answers();
        own.setup.policy = self.loaded.policy_in(&trace.setup, self.policy.as_ref());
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
    /// Peak reserved, old and new. A side that broke a check has no figures.
    pub peak_reserved: [Option<Bytes>; 2],
    /// How often a request, a library or another process went without memory, old and new.
    pub ooms: [Option<u64>; 2],
    /// The check that the new side broke on it, unless that is a listed fault.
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
pub struct Measured {
    /// The checks that the new side failed.
    pub failures: Vec<Failure>,
    /// The shortest trace that was found on which the sides differ.
    pub difference: Option<Failure>,
    /// Memory, by trace.
    pub memory: Vec<MemoryRow>,
    /// Speed, by workload.
    pub speed: Vec<SpeedRow>,
    /// The workloads that only the new side gets through.
    pub untimed: Vec<String>,
}

/// The comparison of two subjects.
pub struct Gate<'a> {
    /// Old and new.
    pub sides: [Side<'a>; 2],
    /// What is let through.
    pub thresholds: Thresholds,
    /// The user's traces, by name, which memory and speed are compared on.
    pub traces: Vec<(String, Trace)>,
    /// More of them, for memory alone.
    pub built_in: Vec<(String, Trace)>,
    /// Is told what comes next, and ends the gate if it gives an error.
    pub before_step: &'a dyn Fn(&str) -> Result<(), CannotRun>,
}

impl Gate<'_> {
    /// Compares the sides, once the new one has had its campaign of `cases` cases.
    pub fn measure(
        &self,
        failures: Vec<Failure>,
        seed: u64,
        cases: u64,
    ) -> Result<Measured, CannotRun> {
        let cases = (cases / DIFFERENCE_SHARE).clamp(200, 2_000);
        let difference = difference::shortest(self, seed, cases)?;
        let mut measured = Measured { failures, difference, ..Measured::default() };
        for (name, trace) in self.traces.iter().chain(&self.built_in) {
            (self.before_step)(&format!("memory on {name}"))?;
            measured.memory.push(memory(&self.sides, name, trace)?);
        }
        if !measured.failures.is_empty()
            || measured.memory.iter().any(|row| row.violation.is_some())
        {
            return Ok(measured);
        }
        let standard = TIMED.into_iter().filter_map(Workload::named);
        let own = self
            .traces
            .iter()
            .filter_map(|(name, trace)| Workload::from_trace(name, trace.clone()));
        for workload in standard.chain(own) {
            (self.before_step)(&format!("speed on {}", workload.name))?;
            match speed(&self.sides, &workload, self.thresholds) {
                Ok(row) => measured.speed.push(row),
                // The change may be the very one that mends the old side.
                Err(_) => {
                    time(&self.sides[1..], &workload, 1)?;
                    measured.untimed.push(workload.name);
                }
            }
        }
        Ok(measured)
    }
}

/// Runs a trace on both sides.
fn memory(sides: &[Side; 2], name: &str, trace: &Trace) -> Result<MemoryRow, CannotRun> {
    let [old, new] = sides.each_ref().map(|side| {
        let trace = side.own_version_of(trace);
        side.loaded.subject.replay_on_one_thread(&trace).map(|replay| (replay, trace))
    });
    let ((old, _), (new, trace)) = (old?, new?);
    let sound = [&old, &new].map(|replay| replay.run.violation.is_none().then_some(replay));
    let unlisted =
        new.run.violation.as_ref().filter(|v| (sides[1].loaded.known)(v, &trace).is_none());
    Ok(MemoryRow {
        trace: name.to_owned(),
        peak_reserved: sound.map(|replay| Some(replay?.peak.reserved)),
        ooms: sound.map(|replay| replay.map(Replay::shortages)),
        violation: unlisted.map(ToString::to_string),
    })
}

fn time(sides: &[Side], workload: &Workload, rounds: usize) -> Result<Vec<Times>, CannotRun> {
    let race = Race { rounds, slice: Duration::from_millis(40), threads: 1 };
    let entrants: Vec<_> = sides.iter().map(|side| (side.loaded, side.policy.clone())).collect();
    Ok(race.run(&entrants, workload, &|| {})?.into_iter().flatten().collect())
}

/// Times both sides in turn. What looks slower is timed again at greater length, and must look so again.
fn speed(
    sides: &[Side; 2],
    workload: &Workload,
    thresholds: Thresholds,
) -> Result<SpeedRow, CannotRun> {
    let measure = |rounds| {
        let times = time(sides, workload, rounds)?;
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

impl MemoryRow {
    fn reason(&self, thresholds: Thresholds) -> Option<String> {
        let MemoryRow { trace, peak_reserved: [old, new], ooms, violation } = self;
        if let Some(violation) = violation {
            return Some(format!("a check fails on {trace}: {violation}"));
        }
        let (old, new, old_ooms, new_ooms) = ((*old)?, (*new)?, ooms[0]?, ooms[1]?);
        if new_ooms > old_ooms {
            return Some(format!(
                "out-of-memory errors on {trace} rose from {old_ooms} to {new_ooms}"
            ));
        }
        let grew = new_ooms == old_ooms && new.0 as f64 > old.0 as f64 * (1.0 + thresholds.memory);
        let [old, new] = [old, new].map(Bytes::approximate);
        grew.then(|| format!("peak reserved memory on {trace} grew from {old} to {new}"))
    }
}

impl Measured {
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
        reasons.extend(self.memory.iter().filter_map(|row| row.reason(thresholds)));
        for row in self.speed.iter().filter(|row| row.ratio_at_least > 1.0 + thresholds.slowdown) {
            reasons.push(format!("an op on {} is {:.2} times slower", row.workload, row.ratio));
        }
        reasons
    }
}
