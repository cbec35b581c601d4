//! What gets checked, wherever it runs.

use allocheck_model::reference::model_of;
use allocheck_model::{Allocator, Device, Setup, Trace};
use serde::{Deserialize, Serialize};

use crate::{Bounds, Check, Coverage, Cut, Plan, Replay, Violation, generate, replay_watched};

/// Runs whole cases, each on a fresh allocator. A foreign one does so in another process.
pub trait Subject: Sync {
    /// Runs the case that a tape spells, or as much of it as the bounds allow.
    fn explore_within(&self, plan: &Plan, tape: &[u64], bounds: Bounds) -> Result<Run, CannotRun>;

    /// Runs a trace, or as much of it as the bounds allow.
    fn replay_within(&self, trace: &Trace, bounds: Bounds) -> Result<Replay, CannotRun>;

    /// Runs the case that a tape spells, however long it takes.
    fn explore(&self, plan: &Plan, tape: &[u64]) -> Result<Run, CannotRun> {
        self.explore_within(plan, tape, Bounds::default())
    }

    /// Runs a trace, however long it takes.
    fn replay(&self, trace: &Trace) -> Result<Replay, CannotRun> {
        self.replay_within(trace, Bounds::default())
    }

    /// Runs a trace, and once more if the machine's load may have caused its violation.
    fn replay_confirmed(&self, trace: &Trace, bounds: Bounds) -> Result<Replay, CannotRun> {
        self.confirmed(self.replay_within(trace, bounds)?, trace, bounds)
    }

    /// The second half of that, for a replay that has been made.
    fn confirmed(
        &self,
        mut replay: Replay,
        trace: &Trace,
        bounds: Bounds,
    ) -> Result<Replay, CannotRun> {
        if replay.run.violation.as_ref().is_some_and(|violation| violation.may_be_load) {
            let again = self.replay_within(trace, bounds)?.run;
            replay.repeats = Some(again.violation.is_some());
        }
        Ok(replay)
    }
}

/// The job could not be done, which says nothing about the allocator.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error, Serialize, Deserialize)]
#[error("{0}")]
pub struct CannotRun(pub String);

/// How one case went.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Run {
    /// The ops that were checked, with those that free everything at the end.
    pub ops: u64,
    /// What it reached.
    pub coverage: Coverage,
    /// The first violation of the worst class that was broken.
    pub violation: Option<Violation>,
    /// The first violation of all, if a worse one followed it.
    pub earlier: Option<Violation>,
    /// Why it did not run to its end, unless a check stopped it.
    pub cut: Option<Cut>,
    /// The first violation of each efficiency check.
    pub findings: Vec<Violation>,
    /// What was run, if it was generated and there is a violation or a finding.
    pub trace: Option<Trace>,
}

impl Run {
    /// Notes a violation that is worse than any so far.
    pub fn worsen(&mut self, violation: Violation) {
        let milder = self.violation.replace(violation);
        self.earlier = self.earlier.take().or(milder);
    }

    /// The violation of one check, whether it stopped the run or not.
    pub fn violation_of(&self, check: Check) -> Option<&Violation> {
        self.violation.iter().chain(&self.findings).find(|violation| violation.check == check)
    }
}

/// The case that a tape spells when the model answers it, for running on subjects in other ways.
pub fn trace_of(plan: &Plan, tape: &[u64]) -> Result<Trace, CannotRun> {
    let mut ops = Vec::new();
    generate::explore(&|setup, _| model_of(setup), plan, tape, &mut ops)?;
    Ok(Trace::new(generate::setup_of(plan, tape), ops))
}

/// Makes a fresh allocator, which may take memory from the device at once.
pub type Factory<'a> = dyn Fn(&Setup, &mut dyn Device) -> Box<dyn Allocator> + 'a;

/// A subject that runs in this process.
pub struct InProcess(Box<SharedFactory>);

type SharedFactory = dyn Fn(&Setup, &mut dyn Device) -> Box<dyn Allocator> + Send + Sync;

impl InProcess {
    /// The subject whose allocators `new` makes.
    pub fn new<A: Allocator + 'static>(
        new: impl Fn(&Setup, &mut dyn Device) -> A + Send + Sync + 'static,
    ) -> InProcess {
        InProcess::boxed(move |setup, device| Box::new(new(setup, device)))
    }

    /// The same, for allocators whose type is chosen at run time.
    pub fn boxed(
        new: impl Fn(&Setup, &mut dyn Device) -> Box<dyn Allocator> + Send + Sync + 'static,
    ) -> InProcess {
        InProcess(Box::new(new))
    }

    /// What makes its allocators.
    pub fn factory(&self) -> &Factory<'_> {
        &self.0
    }
}

impl Subject for InProcess {
    fn explore_within(&self, plan: &Plan, tape: &[u64], bounds: Bounds) -> Result<Run, CannotRun> {
        generate::explore(&self.0, plan, tape, &mut bounds.watcher())
    }

    fn replay_within(&self, trace: &Trace, bounds: Bounds) -> Result<Replay, CannotRun> {
        replay_watched(&self.0, trace, &mut bounds.watcher(), &mut ())
    }
}
