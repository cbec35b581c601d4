//! A subject's side of every task, wherever it runs.

use std::borrow::Cow;

use allocheck_harness::{CannotRun, Plan, Replay, Run, Subject, Transcript, trace_of};
use allocheck_model::{Bytes, Trace};

use crate::CardShare;
use crate::task::{Host, Reply, Task};
use crate::timing::{Sample, Timing};

/// A race need not show every time, so a trace gets this many runs to show it.
const TRIES_WITH_THREADS: usize = 20;

/// A subject, wherever it runs.
pub struct Runner {
    pub(crate) host: Box<dyn Host>,
    pub(crate) threads: usize,
    pub(crate) card: Option<CardShare>,
}

impl Runner {
    fn run(&self, task: &Task) -> Result<Run, CannotRun> {
        match self.host.perform(task)? {
            Reply::Run(run) => Ok(*run),
            _ => unreachable!("a case is answered with a run"),
        }
    }

    /// The card that it is on. No trace or workload that it runs takes more than the share.
    pub fn card(&self) -> Option<&CardShare> {
        self.card.as_ref()
    }

    fn confined<'a>(&self, trace: &'a Trace) -> Cow<'a, Trace> {
        let mut trace = Cow::Borrowed(trace);
        self.card.iter().for_each(|card| card.confine(trace.to_mut()));
        trace
    }

    /// A replay with its figures, which one on several threads does not have.
    pub(crate) fn replay_on_one_thread(&self, trace: &Trace) -> Result<Replay, CannotRun> {
        Ok(match self.host.perform(&Task::Replay(self.confined(trace)))? {
            Reply::Replay(replay) => *replay,
            Reply::Run(run) => Replay { run: *run, ..Replay::default() },
            _ => unreachable!("a trace is answered with a replay or a crash"),
        })
    }

    /// What the subject answers to each op.
    pub fn transcribe(&self, trace: &Trace) -> Result<Transcript, CannotRun> {
        match self.host.perform(&Task::Transcribe(self.confined(trace)))? {
            Reply::Transcript(transcript) => Ok(*transcript),
            Reply::Run(run) => Ok(Transcript { violation: run.violation, ..Transcript::default() }),
            _ => unreachable!("a trace is answered with a transcript or a crash"),
        }
    }

    /// Times one run of a workload.
    pub(crate) fn time(&self, timing: &Timing) -> Result<Sample, CannotRun> {
        let mut confined = Cow::Borrowed(timing);
        if let Some(CardShare { share, .. }) = self.card {
            let (name, needed) = (&timing.workload.name, timing.workload.peak_requested());
            if needed > share {
                let [needed, share] = [needed, share].map(Bytes::approximate);
                return Err(CannotRun(format!(
                    "{name} needs {needed} of the card, where the share is {share}; --share sets it"
                )));
            }
            confined.to_mut().capacity = Some(share);
        }
        match self.host.perform(&Task::Time(confined))? {
            Reply::Sample(sample) => Ok(sample),
            Reply::Run(run) => {
                let cause =
                    run.violation.map(|violation| violation.to_string()).unwrap_or_default();
                Err(CannotRun(format!("it cannot be timed on {}: {cause}", timing.workload.name)))
            }
            _ => unreachable!("a workload is answered with a sample or a crash"),
        }
    }
}

impl Subject for Runner {
    fn explore(&self, plan: &Plan, tape: &[u64]) -> Result<Run, CannotRun> {
        if self.threads == 1 {
            return self.run(&Task::Explore(Cow::Borrowed(plan), Cow::Borrowed(tape)));
        }
        let trace = trace_of(plan, tape)?;
        let run = self.run(&Task::Threaded(Cow::Borrowed(&trace), self.threads))?;
        Ok(Run { trace: run.violation.is_some().then_some(trace), ..run })
    }

    fn replay(&self, trace: &Trace) -> Result<Replay, CannotRun> {
        if self.threads == 1 {
            return self.replay_on_one_thread(trace);
        }
        let mut run = Run::default();
        for _ in 0..TRIES_WITH_THREADS {
            run = self.run(&Task::Threaded(self.confined(trace), self.threads))?;
            if run.violation.is_some() {
                break;
            }
        }
        Ok(Replay {
            run,
            skipped_expectations: trace.expectations.len() as u64,
            ..Replay::default()
        })
    }
}
