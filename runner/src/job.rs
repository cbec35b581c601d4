//! The things that are asked of a subject, in a form that can be sent to another process.

use std::borrow::Cow;

use allocheck_harness::{
    CannotRun, Factory, Plan, Replay, Run, Session, Subject, Transcript, generate, replay,
    trace_of, transcribe,
};
use allocheck_model::{Op, Setup, Trace};
use serde::{Deserialize, Serialize};

use crate::bench::{self, Contender, Sample, SharedDevice, Timing};

/// A race need not show every time, so a trace gets this many runs to show it.
const TRIES_WITH_THREADS: usize = 20;

/// One run of a fresh allocator.
#[derive(Serialize, Deserialize)]
pub(crate) enum Job<'a> {
    Explore(Cow<'a, Plan>, Cow<'a, [u64]>),
    Replay(Cow<'a, Trace>),
    Threaded(Cow<'a, Trace>, usize),
    Transcribe(Cow<'a, Trace>),
    Time(Cow<'a, Timing>),
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Reply {
    Run(Box<Run>),
    Replay(Box<Replay>),
    Transcript(Box<Transcript>),
    Sample(Sample),
}

/// Makes an allocator that is called directly, for timing.
pub(crate) type MakeContender = dyn Fn(&Setup, SharedDevice) -> Box<dyn Contender> + Send + Sync;

/// Somewhere that jobs can be run.
pub(crate) trait Host: Sync {
    fn perform(&self, job: &Job) -> Result<Reply, CannotRun>;
}

/// This process.
pub(crate) struct Local {
    pub allocators: allocheck_harness::InProcess,
    /// Without one, the allocator is timed through its trait.
    pub contenders: Option<Box<MakeContender>>,
}

impl Local {
    /// Runs a job. `before_op` is told of each op's index, and of the op itself if it is generated.
    pub fn perform_watched(
        &self,
        job: &Job,
        before_op: &mut dyn FnMut(usize, Option<&Op>),
    ) -> Result<Reply, CannotRun> {
        let new: &Factory = self.allocators.factory();
        Ok(match job {
            Job::Explore(plan, tape) => Reply::Run(
                generate::explore(new, plan, tape, &mut |step, op| before_op(step, Some(op)))?
                    .into(),
            ),
            Job::Replay(trace) => {
                Reply::Replay(replay(new, trace, &mut |step, _| before_op(step, None))?.into())
            }
            Job::Threaded(trace, threads) => {
                Reply::Run(Session::run_threaded(new, trace, *threads)?.into())
            }
            Job::Transcribe(trace) => Reply::Transcript(transcribe(new, trace)?.into()),
            Job::Time(timing) => {
                Reply::Sample(timing.run(|setup, device| match &self.contenders {
                    Some(make) => make(setup, device),
                    None => bench::through_the_trait(new, setup, device),
                }))
            }
        })
    }
}

impl Host for Local {
    fn perform(&self, job: &Job) -> Result<Reply, CannotRun> {
        self.perform_watched(job, &mut |_, _| {})
    }
}

/// A subject, wherever it runs.
pub struct Runner {
    pub(crate) host: Box<dyn Host>,
    pub(crate) threads: usize,
}

impl Runner {
    fn run(&self, job: &Job) -> Result<Run, CannotRun> {
        match self.host.perform(job)? {
            Reply::Run(run) => Ok(*run),
            _ => unreachable!("a case is answered with a run"),
        }
    }

    /// What the subject answers to each op.
    pub fn transcribe(&self, trace: &Trace) -> Result<Transcript, CannotRun> {
        match self.host.perform(&Job::Transcribe(Cow::Borrowed(trace)))? {
            Reply::Transcript(transcript) => Ok(*transcript),
            Reply::Run(run) => Ok(Transcript { violation: run.violation, ..Transcript::default() }),
            _ => unreachable!("a trace is answered with a transcript or a crash"),
        }
    }

    /// Times one run of a workload.
    pub fn time(&self, timing: &Timing) -> Result<Sample, CannotRun> {
        match self.host.perform(&Job::Time(Cow::Borrowed(timing)))? {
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
            return self.run(&Job::Explore(Cow::Borrowed(plan), Cow::Borrowed(tape)));
        }
        let trace = trace_of(plan, tape)?;
        let run = self.run(&Job::Threaded(Cow::Borrowed(&trace), self.threads))?;
        Ok(Run { trace: run.violation.is_some().then_some(trace), ..run })
    }

    fn replay(&self, trace: &Trace) -> Result<Replay, CannotRun> {
        if self.threads == 1 {
            return Ok(match self.host.perform(&Job::Replay(Cow::Borrowed(trace)))? {
                Reply::Replay(replay) => *replay,
                Reply::Run(run) => Replay { run: *run, ..Replay::default() },
                _ => unreachable!("a trace is answered with a replay or a crash"),
            });
        }
        let mut run = Run::default();
        for _ in 0..TRIES_WITH_THREADS {
            run = self.run(&Job::Threaded(Cow::Borrowed(trace), self.threads))?;
            if run.violation.is_some() {
                break;
            }
        }
        Ok(Replay { run, unchecked_count: trace.expectations.len() as u64, ..Replay::default() })
    }
}
