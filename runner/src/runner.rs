//! A subject's side of every task, wherever it runs.

use std::borrow::Cow;
use std::sync::Arc;

use allocheck_harness::{
    Bounds, CannotRun, Check, Class, Plan, Replay, Run, Subject, Transcript, trace_of,
};
use allocheck_model::{Bytes, Trace};

use crate::GpuShare;
use crate::task::{Host, Reply, Task};
use crate::timing::{Sample, Timing};

/// A race need not show every time, so a trace gets this many runs to show it.
const TRIES_WITH_THREADS: usize = 20;

/// A subject, wherever it runs. A clone is the same subject.
#[derive(Clone)]
pub struct Runner {
    pub(crate) host: Arc<dyn Host>,
    pub(crate) threads: usize,
    pub(crate) card: Option<GpuShare>,
    /// Whether it is the model, which cannot but agree with itself.
    pub(crate) is_the_model: bool,
}

impl Runner {
    fn run(&self, task: Task, bounds: Bounds) -> Result<Run, CannotRun> {
        let Reply::Run(mut run) = self.host.perform(task, bounds)? else {
            unreachable!("a case is answered with a run");
        };
        self.discount(&mut run);
        Ok(*run)
    }

    /// Adds a run from several threads to one that found nothing. That alone would not do, since
    /// threads reorder the ops, which hides the bugs that depend on their order.
    fn race(&self, mut earlier: Run, trace: &Trace, bounds: Bounds) -> Result<Run, CannotRun> {
        if earlier.violation.is_some() || earlier.cut.is_some() {
            return Ok(earlier);
        }
        let mut run = self.run(Task::Threaded(Cow::Borrowed(trace), self.threads), bounds)?;
        run.findings.retain(|finding| earlier.violation_of(finding.check).is_none());
        run.findings.append(&mut earlier.findings);
        run.coverage.absorb(&earlier.coverage);
        Ok(Run { ops: run.ops + earlier.ops, ..run })
    }

    /// Counts the checks that cannot fail for this subject as skipped.
    fn discount(&self, run: &mut Run) {
        let is_moot = |check: &&Check| self.is_the_model && check.class() == Class::Conformance;
        Check::ALL.iter().filter(is_moot).for_each(|check| run.coverage.blind(*check));
    }

    /// The GPU that it is on. No trace or workload that it runs takes more than the share.
    pub fn card(&self) -> Option<&GpuShare> {
        self.card.as_ref()
    }

    fn confined<'a>(&self, trace: &'a Trace) -> Cow<'a, Trace> {
        let mut trace = Cow::Borrowed(trace);
        self.card.iter().for_each(|card| card.confine(trace.to_mut()));
        trace
    }

    /// The same subject, called from one thread only.
    pub(crate) fn on_one_thread(&self) -> Runner {
        Runner { threads: 1, ..self.clone() }
    }

    /// Runs a trace on one thread. A case that crashes leaves no answers.
    fn run_trace(&self, task: Task, bounds: Bounds) -> Result<Transcript, CannotRun> {
        let without_answers = |replay| Transcript { answers: Vec::new(), replay };
        let mut transcript = match self.host.perform(task, bounds)? {
            Reply::Transcript(transcript) => *transcript,
            Reply::Replay(replay) => without_answers(*replay),
            Reply::Run(run) => without_answers(Replay { run: *run, ..Replay::default() }),
            Reply::Sample(_) => unreachable!("only a workload is timed"),
        };
        self.discount(&mut transcript.replay.run);
        Ok(transcript)
    }

    /// A replay on one thread, with what the subject answers to each op.
    pub fn transcribe(&self, trace: &Trace, bounds: Bounds) -> Result<Transcript, CannotRun> {
        self.run_trace(Task::Transcribe(self.confined(trace)), bounds)
    }

    /// Times one run of a workload. The inner error is how that run ended instead.
    pub(crate) fn time(
        &self,
        timing: &Timing,
        bounds: Bounds,
    ) -> Result<Result<Sample, Box<Run>>, CannotRun> {
        let mut confined = Cow::Borrowed(timing);
        if let Some(GpuShare { share, .. }) = self.card {
            let (name, needed) = (&timing.workload.name, timing.workload.peak_requested());
            if needed > share {
                let [needed, share] = [needed, share].map(Bytes::approximate);
                return Err(CannotRun(format!(
                    "{name} needs {needed} of the GPU, where the share is {share}; --share sets it"
                )));
            }
            let device = &mut confined.to_mut().setup.device;
            device.capacity = device.capacity.min(share);
        }
        Ok(match self.host.perform(Task::Time(confined), bounds)? {
            Reply::Sample(sample) => Ok(sample),
            Reply::Run(run) => Err(run),
            _ => unreachable!("a workload is answered with a sample or a crash"),
        })
    }
}

impl Subject for Runner {
    fn explore_within(&self, plan: &Plan, tape: &[u64], bounds: Bounds) -> Result<Run, CannotRun> {
        if self.threads == 1 {
            return self.run(Task::Explore(Cow::Borrowed(plan), Cow::Borrowed(tape)), bounds);
        }
        let trace = trace_of(plan, tape)?;
        let in_order = self.run_trace(Task::Replay(Cow::Borrowed(&trace)), bounds)?.replay.run;
        let run = self.race(in_order, &trace, bounds)?;
        let found_something = run.violation.is_some() || !run.findings.is_empty();
        Ok(Run { trace: found_something.then_some(trace), ..run })
    }

    fn replay_within(&self, trace: &Trace, bounds: Bounds) -> Result<Replay, CannotRun> {
        let trace = self.confined(trace);
        let mut replay = self.run_trace(Task::Replay(Cow::Borrowed(&trace)), bounds)?.replay;
        if self.threads > 1 {
            for _ in 0..TRIES_WITH_THREADS {
                replay.run = self.race(replay.run, &trace, bounds)?;
            }
        }
        Ok(replay)
    }
}
