//! One trace, made ready to be run many times under other policies and on other cards (R60).

use std::ops::Range;

use allocheck_harness::{CannotRun, Replay, Subject, Unchecked, replay_without_model};
use allocheck_impls::{Basic, Fast, Full};
use allocheck_model::reference::model_of;
use allocheck_model::trace::StartSegment;
use allocheck_model::{AllocId, Allocator, Bytes, Op, Policy, Setup, Trace};
use rustc_hash::FxHashMap;

fn is_peer(setup: &Setup) -> bool {
    setup.policy.as_ref().is_some_and(|policy| policy.family().is_peer())
}

/// The fastest allocator that follows the setup's policy and keeps all its statistics.
pub fn allocator_for(setup: &Setup) -> Box<dyn Allocator> {
    if is_peer(setup) { model_of(setup) } else { Box::new(Fast::<Full>::new(setup)) }
}

/// Replays a trace on that allocator, with every check but those against the model.
pub fn replay_alone(trace: &Trace) -> Result<Replay, CannotRun> {
    replay_without_model(&|setup, _| allocator_for(setup), trace)
}

/// The allocator with only its counters, on its device and with no checks.
pub fn unchecked(setup: &Setup) -> Unchecked {
    let fast = || Box::new(Fast::<Basic>::new(setup));
    Unchecked::start(if is_peer(setup) { model_of(setup) } else { fast() }, setup)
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

/// The ops in one order.
struct Ops {
    named: Vec<Op>,
    /// The same with the ids of freed blocks used again, which keeps a run in the cache.
    compact: Vec<Op>,
}

impl Ops {
    fn new(named: Vec<Op>) -> Ops {
        // Id 0 is never live, and stands for any block that is not.
        let (mut slots, mut vacant, mut made) = (FxHashMap::default(), Vec::new(), 0);
        let mut compact = named.clone();
        for op in &mut compact {
            match op {
                Op::Alloc { id, .. } => {
                    *id = *slots.entry(*id).or_insert_with(|| {
                        made += u32::from(vacant.is_empty());
                        vacant.pop().unwrap_or(AllocId(made))
                    });
                }
                Op::Free(id) => {
                    *id = slots.remove(id).inspect(|id| vacant.push(*id)).unwrap_or_default()
                }
                Op::Use(id, _) => *id = slots.get(id).copied().unwrap_or_default(),
                _ => {}
            }
        }
        Ops { named, compact }
    }
}

/// A trace that is ready for what-ifs.
pub struct WhatIf {
    /// The trace with its answers, if they still apply. Its own policy is run on these.
    recorded: Option<Trace>,
    setup: Setup,
    inferred: Vec<String>,
    ops: Ops,
    /// The ops for an allocator without `record_stream`, where they differ.
    late: Option<Ops>,
    lower_bound: Bytes,
}

impl WhatIf {
    /// The trace on its own card, or with this capacity and limit.
    pub fn new(mut trace: Trace, capacity: Option<Bytes>, limit: Option<Bytes>) -> WhatIf {
        trace.change_setup(None, capacity, limit);
        let has_answers = !(trace.expectations.is_empty() && trace.setup.start.is_empty());
        let recorded = (has_answers && trace.setup.policy.is_some()).then(|| trace.clone());
        trace.forget_answers();
        let late = trace.completion_order();
        WhatIf {
            recorded,
            lower_bound: peak_load(&trace),
            late: late.map(|order| Ops::new(order.iter().map(|&n| trace.ops[n].clone()).collect())),
            ops: Ops::new(trace.ops),
            setup: trace.setup,
            inferred: trace.inferred,
        }
    }

    /// The trace's card and limit, under its own policy.
    pub fn setup(&self) -> &Setup {
        &self.setup
    }

    /// The same under a contender's.
    pub fn setup_for(&self, contender: &Contender) -> Setup {
        Setup { policy: contender.policy().cloned(), ..self.setup.clone() }
    }

    /// What had to be guessed.
    pub fn inferred(&self) -> &[String] {
        &self.inferred
    }

    /// How many ops a run has.
    pub fn length(&self) -> usize {
        self.ops.named.len()
    }

    /// The most bytes that are requested at once, which no policy can do with less than.
    pub fn lower_bound(&self) -> Bytes {
        self.lower_bound
    }

    /// The trace with its recorded answers, if they apply to this contender.
    pub fn recorded_trace(&self, contender: &Contender) -> Option<&Trace> {
        let is_own = |trace: &&Trace| {
            let policies = trace.setup.policy.as_ref().zip(contender.policy());
            policies.is_some_and(|(own, other)| own.is_equivalent(other))
        };
        self.recorded.as_ref().filter(is_own)
    }

    /// Runs the trace on its own card: all of it, or as far as a moment of that run's course. Only
    /// then does [`Replay::live`] have the trace's ids.
    pub fn replay(&self, contender: &Contender, until: Option<usize>) -> Result<Replay, CannotRun> {
        let Some(recorded) = self.recorded_trace(contender) else {
            return self.replay_on(contender, self.setup_for(contender), until);
        };
        let run = |trace: &Trace| match contender {
            Contender::Policy(_) => sound(replay_alone(trace)?),
            Contender::Subject(subject, _) => sound(subject.replay(trace)?),
        };
        until.map_or_else(|| run(recorded), |until| run(&first_ops(recorded, until)))
    }

    /// The same on any card, with invented addresses.
    pub fn replay_on(
        &self,
        contender: &Contender,
        setup: Setup,
        until: Option<usize>,
    ) -> Result<Replay, CannotRun> {
        if let Contender::Subject(subject, _) = contender {
            let ops = self.ops.named[..until.unwrap_or(self.length())].to_vec();
            return sound(subject.replay(&Trace::new(setup, ops))?);
        }
        let run = unchecked(&setup);
        let ops = self.ops_for(&run);
        Ok(run.replay(until.map_or(&ops.compact, |until| &ops.named[..until])))
    }

    /// Whether all get their memory, libraries and other processes too. A failed request ends the run.
    pub fn fits(&self, contender: &Contender, setup: Setup) -> Result<bool, CannotRun> {
        if let Contender::Subject(..) = contender {
            return Ok(self.replay_on(contender, setup, None)?.failures() == 0);
        }
        let mut run = unchecked(&setup);
        Ok(self.ops_for(&run).compact.iter().all(|op| run.apply(op).is_ok())
            && run.refused_claims() == 0)
    }

    fn ops_for(&self, run: &Unchecked) -> &Ops {
        self.late.as_ref().filter(|_| !run.features().record_stream).unwrap_or(&self.ops)
    }
}

/// The first `count` ops of a trace, with their recorded answers.
pub(crate) fn first_ops(trace: &Trace, count: usize) -> Trace {
    let mut start = Trace::new(trace.setup.clone(), trace.ops[..count].to_vec());
    start.expectations.extend(trace.expectations.iter().take_while(|e| e.after <= count).cloned());
    start
}

/// The figures of an allocator that broke a check mean nothing.
pub(crate) fn sound(replay: Replay) -> Result<Replay, CannotRun> {
    match &replay.run.violation {
        None => Ok(replay),
        Some(violation) => Err(CannotRun(format!(
            "it fails the check `{}` on this trace ({}); `allocheck replay` shows more",
            violation.check, violation.evidence
        ))),
    }
}

/// Each block's size, and the steps for which its bytes are taken. A step is an op, or a block of
/// the starting layout. Requests for no bytes are left out.
pub fn lifetimes(trace: &Trace) -> Vec<(Range<usize>, Bytes)> {
    let first: Vec<Op> = trace.setup.start.iter().flat_map(StartSegment::requests).collect();
    let order = trace.completion_order().unwrap_or_else(|| (0..trace.ops.len()).collect());
    let end = first.len() + order.len();
    let (mut lives, mut live) = (Vec::new(), FxHashMap::default());
    for (step, op) in first.iter().chain(order.iter().map(|&index| &trace.ops[index])).enumerate() {
        match op {
            Op::Alloc { id, request, .. } if request.size > Bytes::ZERO => {
                live.entry(*id).or_insert_with(|| {
                    lives.push((step..end, request.size));
                    lives.len() - 1
                });
            }
            Op::Free(id) => live.remove(id).into_iter().for_each(|index| lives[index].0.end = step),
            _ => {}
        }
    }
    lives
}

fn peak_load(trace: &Trace) -> Bytes {
    let mut changes = vec![0i128; trace.ops.len() + 1];
    for (life, size) in lifetimes(trace) {
        changes[life.start] += i128::from(size.0);
        changes[life.end] -= i128::from(size.0);
    }
    let loads = changes
        .into_iter()
        .scan(0, |load, change| Some(*load + change).inspect(|now| *load = *now));
    Bytes(loads.max().unwrap_or(0).try_into().unwrap_or(u64::MAX))
}
