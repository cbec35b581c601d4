//! One trace, made ready to be run many times under other policies and on other GPUs (R60).

use std::sync::OnceLock;

use allocheck_harness::{
    Bounds, CannotRun, Executor, Judgement, Replay, Subject, Violation, replay_without_model,
};
use allocheck_impls::{Basic, Fast, Full};
use allocheck_model::reference::model_of;
use allocheck_model::{Allocator, Bytes, Contract, Op, Policy, Setup, Trace};

use crate::lifetimes::peak_load;

/// Only the model follows a peer's policy.
fn model_or<A: Allocator + 'static>(fast: fn(&Setup) -> A, setup: &Setup) -> Box<dyn Allocator> {
    let is_peer = setup.policy.as_ref().is_some_and(|policy| policy.family().is_peer());
    if is_peer { model_of(setup) } else { Box::new(fast(setup)) }
}

/// The fastest allocator that follows the setup's policy and keeps all its statistics.
pub fn allocator_for(setup: &Setup) -> Box<dyn Allocator> {
    model_or(Fast::<Full>::new, setup)
}

/// Replays a trace on that allocator, with every check but those against the model.
pub fn replay_alone(trace: &Trace) -> Result<Replay, CannotRun> {
    replay_without_model(&|setup, _| allocator_for(setup), trace)
}

/// The allocator with only its counters, on its device and with no checks. It takes every request,
/// whatever contract the trace was saved with.
pub(crate) fn unchecked(setup: &Setup) -> Executor {
    let setup = Setup { contract: Contract::default(), ..setup.clone() };
    Executor::start(model_or(Fast::<Basic>::new, &setup), &setup)
}

/// What a trace is run on.
pub enum Contender<'a> {
    /// Our own allocator for a policy.
    Policy(Policy),
    /// Any subject, with every check, and the policy that it claims.
    Subject(&'a dyn Subject, Option<Policy>),
}

impl Contender<'_> {
    /// The policy that it follows.
    pub fn policy(&self) -> Option<&Policy> {
        match self {
            Contender::Policy(policy) => Some(policy),
            Contender::Subject(_, policy) => policy.as_ref(),
        }
    }
}

/// A trace that is ready for what-ifs.
pub struct WhatIf {
    /// The trace with its answers, if they still apply. Its own policy is run on these.
    recorded: Option<Trace>,
    /// The trace without them.
    trace: Trace,
    /// The ops as an allocator without `record_stream` must get them, if their order differs.
    late: OnceLock<Option<Vec<Op>>>,
    lower_bound: Bytes,
}

impl WhatIf {
    /// The trace on its own GPU, or with this capacity and limit.
    pub fn new(mut trace: Trace, capacity: Option<Bytes>, limit: Option<Bytes>) -> WhatIf {
        trace.change_setup(None, capacity, limit);
        let has_answers = !(trace.expectations.is_empty() && trace.setup.start.is_empty());
        let recorded = (has_answers && trace.setup.policy.is_some()).then(|| trace.clone());
        trace.forget_answers();
        let trace = Trace { inferred: trace.inferred, ..Trace::new(trace.setup, trace.ops) };
        let lower_bound = peak_load(&trace);
        WhatIf { recorded, trace, late: OnceLock::new(), lower_bound }
    }

    /// The trace's GPU and limit, under its own policy.
    pub fn setup(&self) -> &Setup {
        &self.trace.setup
    }

    /// The same under a contender's.
    pub(crate) fn setup_for(&self, contender: &Contender) -> Setup {
        Setup { policy: contender.policy().cloned(), ..self.trace.setup.clone() }
    }

    /// What had to be guessed.
    pub fn inferred(&self) -> &[String] {
        &self.trace.inferred
    }

    /// How many ops a run has.
    pub fn length(&self) -> usize {
        self.trace.ops.len()
    }

    /// The most bytes that are requested at once, which no policy can do with less than.
    pub fn lower_bound(&self) -> Bytes {
        self.lower_bound
    }

    /// The trace with its recorded answers, if they apply to this contender.
    pub(crate) fn recorded_trace(&self, contender: &Contender) -> Option<&Trace> {
        let is_own = |trace: &&Trace| {
            let policies = trace.setup.policy.as_ref().zip(contender.policy());
            policies.is_some_and(|(own, other)| own.is_equivalent(other))
        };
        self.recorded.as_ref().filter(is_own)
    }

    /// Runs the trace on its own GPU: all of it, or as far as a moment of that run's course.
    pub fn replay(
        &self,
        contender: &Contender,
        until: Option<usize>,
    ) -> Result<Replay, Unmeasured> {
        let Some(recorded) = self.recorded_trace(contender) else {
            return self.replay_on(contender, self.setup_for(contender), until);
        };
        let run = |trace: &Trace| match contender {
            Contender::Policy(_) => sound(replay_alone(trace)?),
            Contender::Subject(subject, _) => {
                sound(subject.replay_confirmed(trace, Bounds::default())?)
            }
        };
        until.map_or_else(|| run(recorded), |until| run(&first_ops(recorded, until)))
    }

    /// The same on any GPU, with invented addresses.
    pub(crate) fn replay_on(
        &self,
        contender: &Contender,
        setup: Setup,
        until: Option<usize>,
    ) -> Result<Replay, Unmeasured> {
        if let Contender::Subject(subject, _) = contender {
            let ops = self.trace.ops[..until.unwrap_or(self.length())].to_vec();
            return sound(subject.replay_confirmed(&Trace::new(setup, ops), Bounds::default())?);
        }
        let run = unchecked(&setup);
        let ops = self.ops_for(&run);
        Ok(run.replay(&ops[..until.unwrap_or(ops.len())]))
    }

    /// Whether all get their memory, libraries and other processes too. A failed request ends the run.
    pub fn fits(&self, contender: &Contender, setup: Setup) -> Result<bool, Unmeasured> {
        if let Contender::Subject(..) = contender {
            return Ok(self.replay_on(contender, setup, None)?.shortages() == 0);
        }
        let mut run = unchecked(&setup);
        Ok(self.ops_for(&run).iter().all(|op| run.apply(op).is_ok()) && run.refused_claims() == 0)
    }

    fn ops_for(&self, run: &Executor) -> &[Op] {
        let ops = &self.trace.ops;
        let reorder =
            || Some(self.trace.completion_order()?.iter().map(|&at| ops[at].clone()).collect());
        if run.features().record_stream {
            ops
        } else {
            self.late.get_or_init(reorder).as_ref().unwrap_or(ops)
        }
    }
}

/// The first `count` ops of a trace, with their recorded answers.
pub(crate) fn first_ops(trace: &Trace, count: usize) -> Trace {
    let mut start = Trace::new(trace.setup.clone(), trace.ops[..count].to_vec());
    start.expectations.extend(trace.expectations.iter().take_while(|e| e.after <= count).cloned());
    start
}

/// Why a contender has no figures on a trace.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{why}")]
pub struct Unmeasured {
    why: String,
    /// What that comes to.
    pub judgement: Judgement,
}

impl From<CannotRun> for Unmeasured {
    fn from(CannotRun(why): CannotRun) -> Unmeasured {
        let mut judgement = Judgement::default();
        judgement.doubt(&why);
        Unmeasured { why, judgement }
    }
}

impl From<Unmeasured> for CannotRun {
    fn from(unmeasured: Unmeasured) -> CannotRun {
        CannotRun(unmeasured.why)
    }
}

/// The figures of an allocator that broke a check mean nothing.
pub(crate) fn sound(replay: Replay) -> Result<Replay, Unmeasured> {
    let Some(Violation { check, evidence, .. }) = &replay.run.violation else { return Ok(replay) };
    Err(Unmeasured {
        why: format!(
            "it fails the check `{check}` on this trace ({evidence}); `allocheck replay` shows more"
        ),
        judgement: Judgement::of_run(&replay.run, replay.repeats, false),
    })
}
