//! The things that are asked of a subject, in a form that can be sent to another process.

use std::borrow::Cow;

use allocheck_harness::{
    Bounds, CannotRun, Factory, Plan, Replay, Run, Session, Transcript, Watcher, catch_crash,
    generate, replay_watched, transcribe,
};
use allocheck_model::{Setup, Trace};
use serde::{Deserialize, Serialize};

use crate::timing::{self, HotPath, Sample, SharedDevice, Timing};

/// One run of a fresh allocator.
#[derive(Serialize, Deserialize)]
#[allow(clippy::large_enum_variant, reason = "there is one at a time")]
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
pub(crate) trait Host: Send + Sync {
    /// Any task whose case crashes or is killed is answered with a [`Reply::Run`].
    fn perform(&self, task: Task, bounds: Bounds) -> Result<Reply, CannotRun>;
}

/// This process.
pub(crate) struct Local {
    pub allocators: allocheck_harness::InProcess,
    /// Without one, the allocator is timed through its trait.
    pub hot_paths: Option<Box<MakeHotPath>>,
}

impl Local {
    pub fn perform_watched(
        &self,
        task: &Task,
        watcher: &mut dyn Watcher,
    ) -> Result<Reply, CannotRun> {
        let new: &Factory = self.allocators.factory();
        Ok(match task {
            Task::Explore(plan, tape) => {
                Reply::Run(generate::explore(new, plan, tape, watcher)?.into())
            }
            Task::Replay(trace) => {
                Reply::Replay(replay_watched(new, trace, watcher, &mut ())?.into())
            }
            Task::Threaded(trace, threads) => {
                Reply::Run(Session::run_threaded(new, trace, *threads, watcher)?.into())
            }
            Task::Transcribe(trace) => Reply::Transcript(transcribe(new, trace, watcher)?.into()),
            Task::Time(timing) => {
                let make = |setup: &Setup, device| match &self.hot_paths {
                    Some(make) => make(setup, device),
                    None => timing::through_the_trait(new, setup, device),
                };
                match catch_crash(|| timing.run(make))? {
                    Ok(sample) => Reply::Sample(sample),
                    Err(crash) => {
                        Reply::Run(Run { violation: Some(*crash), ..Run::default() }.into())
                    }
                }
            }
        })
    }
}

impl Host for Local {
    fn perform(&self, task: Task, bounds: Bounds) -> Result<Reply, CannotRun> {
        self.perform_watched(&task, &mut bounds.watcher())
    }
}
