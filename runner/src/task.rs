//! The things that are asked of a subject, in a form that can be sent to another process.

use std::borrow::Cow;

use allocheck_harness::{
    CannotRun, Factory, Plan, Replay, Run, Session, Transcript, generate, replay, transcribe,
};
use allocheck_model::{Op, Setup, Trace};
use serde::{Deserialize, Serialize};

use crate::timing::{self, HotPath, Sample, SharedDevice, Timing};

/// One run of a fresh allocator.
#[derive(Serialize, Deserialize)]
pub(crate) enum Task<'a> {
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
pub(crate) type MakeHotPath = dyn Fn(&Setup, SharedDevice) -> Box<dyn HotPath> + Send + Sync;

/// Somewhere that tasks can be run.
pub(crate) trait Host: Sync {
    fn perform(&self, task: &Task) -> Result<Reply, CannotRun>;
}

/// This process.
pub(crate) struct Local {
    pub allocators: allocheck_harness::InProcess,
    /// Without one, the allocator is timed through its trait.
    pub hot_paths: Option<Box<MakeHotPath>>,
}

impl Local {
    /// Runs a task. `before_op` is told of each op's index, and of the op itself if it is generated.
    pub fn perform_watched(
        &self,
        task: &Task,
        before_op: &mut dyn FnMut(usize, Option<&Op>),
    ) -> Result<Reply, CannotRun> {
        let new: &Factory = self.allocators.factory();
        Ok(match task {
            Task::Explore(plan, tape) => Reply::Run(
                generate::explore(new, plan, tape, &mut |step, op| before_op(step, Some(op)))?
                    .into(),
            ),
            Task::Replay(trace) => {
                Reply::Replay(replay(new, trace, &mut |step, _| before_op(step, None))?.into())
            }
            Task::Threaded(trace, threads) => {
                Reply::Run(Session::run_threaded(new, trace, *threads)?.into())
            }
            Task::Transcribe(trace) => Reply::Transcript(transcribe(new, trace)?.into()),
            Task::Time(timing) => {
                Reply::Sample(timing.run(|setup, device| match &self.hot_paths {
                    Some(make) => make(setup, device),
                    None => timing::through_the_trait(new, setup, device),
                }))
            }
        })
    }
}

impl Host for Local {
    fn perform(&self, task: &Task) -> Result<Reply, CannotRun> {
        self.perform_watched(task, &mut |_, _| {})
    }
}
