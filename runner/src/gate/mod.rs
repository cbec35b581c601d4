//! Did a change make an allocator different, fatter or slower? Whether it made it wrong is a campaign's
//! question.

mod difference;
mod memory;
mod speed;
mod summary;

use allocheck_harness::{
    Bounds, Campaign, CannotRun, Cut, Failure, Judgement, Replay, Subject, Verdict,
};
use allocheck_model::{Contract, Policy, Trace};

pub use memory::MemoryRow;
pub use speed::SpeedRow;
pub use summary::markdown;

use crate::Loaded;
use crate::check::Checked;
use crate::timing::Workload;

/// The search for a difference gets one case for this many of the campaign's.
const DIFFERENCE_SHARE: u64 = 8;

/// The workloads that are timed on every gate.
const TIMED: [&str; 5] = ["same-size", "live-1k", "streams", "large", "live-100k"];

/// What the two sides are called in reasons.
const SIDES: [&str; 2] = ["the old side", "the new side"];

/// One side of the gate.
pub struct Side<'a> {
    /// The subject as it was typed.
    pub name: &'a str,
    /// The subject.
    pub loaded: &'a Loaded,
    /// The policy that it runs under.
    pub policy: Option<Policy>,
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

/// All that the gate measured.
#[derive(Debug, Default)]
pub struct Measured {
    /// What it all comes to, the new side's checks included.
    pub judgement: Judgement,
    /// The shortest trace that was found on which the sides differ.
    pub difference: Option<Failure>,
    /// A check that the new side broke in the search for a difference, and not in its campaign.
    pub stray: Option<Failure>,
    /// Memory, by trace.
    pub memory: Vec<MemoryRow>,
    /// Speed, by workload.
    pub speed: Vec<SpeedRow>,
    /// The workloads that could not be timed on both sides.
    pub untimed: Vec<String>,
    /// What was not compared, and why.
    pub skipped: Vec<String>,
    /// Set once a side has been too slow or the gate interrupted. Nothing more is then run.
    has_stopped: bool,
}

impl Measured {
    fn stop(&mut self, cut: Cut, side: usize, what: &str) {
        let mut judgement = Judgement::default();
        judgement.add_cut(cut, what);
        self.judgement.absorb(Some(SIDES[side]), judgement);
        self.skipped.push(format!("all from {what} on"));
        self.has_stopped = true;
    }
}

/// The comparison of two subjects.
pub struct Gate<'a> {
    /// Old and new.
    pub sides: [Side<'a>; 2],
    /// What is let through.
    pub thresholds: Thresholds,
    /// What both sides are spared.
    pub contract: Contract,
    /// The user's traces, by name, which memory, placement and speed are compared on.
    pub traces: Vec<(String, Trace)>,
    /// More of them, for memory and placement alone.
    pub built_in: Vec<(String, Trace)>,
    /// What can end any one run early.
    pub bounds: Bounds<'a>,
    /// Is told what comes next.
    pub before_step: &'a dyn Fn(&str),
}

impl Gate<'_> {
    /// Compares the sides, once the new one has had its campaign.
    pub fn measure(&self, checked: &Checked) -> Measured {
        let mut measured = Measured { judgement: checked.judgement.clone(), ..Measured::default() };
        // What has been found so far still stands.
        if let Err(error) = self.compare(&mut measured, checked) {
            measured.judgement.doubt(format!("the comparison could not be finished: {error}"));
            measured.skipped.push(format!("the rest of the comparison: {error}"));
        }
        measured
    }

    fn compare(&self, measured: &mut Measured, checked: &Checked) -> Result<(), CannotRun> {
        if checked.report.was_interrupted || checked.report.stopped_for_slowness() {
            measured.skipped.push("the comparison, since the checks did not finish".into());
            return Ok(());
        }
        let cases = (checked.report.cases / DIFFERENCE_SHARE).clamp(200, 2_000);
        self.search_for_difference(measured, checked.seed, cases)?;
        for (name, trace) in self.traces.iter().chain(&self.built_in) {
            if !measured.has_stopped {
                (self.before_step)(&format!("memory on {name}"));
                self.compare_on(measured, name, trace)?;
            }
        }
        let is_sound = checked.failures.is_empty()
            && measured.stray.is_none()
            && measured.memory.iter().all(|row| row.violation.is_none());
        if self.thresholds.same_placement && measured.difference.is_some() {
            measured.judgement.fail("placement differs");
        }
        if !is_sound {
            measured.skipped.push("speed, since a check has failed".into());
            return Ok(());
        }
        let standard = TIMED.into_iter().filter_map(Workload::named);
        let own = self.traces.iter().map(|(name, trace)| Workload::from_trace(name, trace.clone()));
        for workload in standard.chain(own.flatten()) {
            if !measured.has_stopped {
                (self.before_step)(&format!("speed on {}", workload.name));
                self.compare_speed(measured, &workload);
            }
        }
        Ok(())
    }

    /// The trace under one side's policy, with the trace's settings if it has them.
    fn version_for(&self, side: usize, trace: &Trace) -> Trace {
        let Side { loaded, policy, .. } = &self.sides[side];
        let mut own = trace.clone();
        own.forget_answers();
        own.setup.policy = loaded.policy_in(&trace.setup, policy.as_ref());
        own.setup.limit = own.setup.limit.filter(|_| loaded.plan.limits);
        own.setup.contract = self.contract.or(own.setup.contract);
        own
    }

    fn replay(&self, side: usize, trace: &Trace) -> Result<Replay, CannotRun> {
        self.sides[side].loaded.subject.on_one_thread().replay_confirmed(trace, self.bounds)
    }

    /// Judges a violation of the new side's on its version of a trace, and says what it is unless it is
    /// a known bug or may be the machine's.
    fn judge_new_side(
        &self,
        measured: &mut Measured,
        (replay, trace): (&Replay, &Trace),
        place: &str,
    ) -> Option<String> {
        let campaign = Campaign { known: &self.sides[1].loaded.known, ..Campaign::default() };
        let violation = campaign.failure_in(&replay.run, trace)?;
        let mut judgement = Judgement::default();
        judgement.add_violation(&violation, replay.repeats, &format!(" on {place}"));
        let fails = judgement.verdict() == Verdict::Fail;
        measured.judgement.absorb(None, judgement);
        fails.then(|| violation.to_string())
    }
}
