//! The checks, one class to a file. Each keeps its own state and looks at a [`Scene`]; none runs an op.

pub(crate) mod accounting;
mod conformance;
mod efficiency;
mod live;
mod picture;
mod replay_device;
mod safety;
mod service;

use allocheck_model::sim::SimDevice;
use allocheck_model::trace::Pools;
use allocheck_model::{Counters, Features, Policy, Segment};

pub(crate) use conformance::Conformance;
pub(crate) use efficiency::Efficiency;
pub use live::Live;
pub(crate) use live::LiveBlocks;
pub(crate) use safety::Safety;
pub(crate) use service::Service;

use crate::guard::guarded;
use crate::{Coverage, Executor, Run, Stage, Violation};

/// What every check may look at, and the run in which it notes what it could have found.
pub(crate) struct Scene {
    pub executor: Executor,
    pub live: LiveBlocks,
    /// The subject's counters after its last call.
    pub counters: Counters,
    /// The index of the op.
    pub step: usize,
    pub stage: Stage,
    pub run: Run,
}

impl Scene {
    #[inline]
    pub fn device(&self) -> &SimDevice {
        &self.executor.device
    }

    #[inline]
    pub fn features(&self) -> &Features {
        self.executor.features()
    }

    #[inline]
    pub fn pools(&self) -> &Pools {
        self.executor.resolver.pools()
    }

    #[inline]
    pub fn policy(&self) -> Option<&Policy> {
        self.executor.resolver.policy()
    }

    #[inline]
    pub fn coverage(&mut self) -> &mut Coverage {
        &mut self.run.coverage
    }

    pub fn layout(&self) -> Result<Option<Vec<Segment>>, Box<Violation>> {
        guarded(|| self.executor.layout())
    }

    /// A violation with its step and its picture.
    #[cold]
    pub fn documented(&self, violation: Violation) -> Violation {
        let picture = violation.focus.and_then(|focus| picture::around(self, focus));
        Violation { step: self.step, stage: self.stage, picture, ..violation }
    }

    /// Notes a violation of an efficiency check, unless that check has one already.
    fn warn(&mut self, warning: Violation) {
        if self.run.violation_of(warning.check).is_none() {
            self.run.findings.push(self.documented(warning));
        }
    }
}
