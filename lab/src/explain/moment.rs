//! The allocator's memory at the failure, from a snapshot or a trace.

use allocheck_harness::{CannotRun, Replay};
use allocheck_model::policy::Family;
use allocheck_model::reference::sizes::{documented, pytorch};
use allocheck_model::sim::GpuUse;
use allocheck_model::trace::{Expect, NewBlock, Resolver};
use allocheck_model::{
    Address, BlockState, Bytes, Policy, PoolId, Request, Segment, StreamId, Trace,
};
use rustc_hash::FxHashMap;

use super::ExplainError;
use super::read::{Message, Record, message_in};
use crate::gpus::gpu_note;
use crate::job::{Job, StackId, Stacks};
use crate::snapshot::{Event, Snapshot};
use crate::what_if::{first_ops, replay_alone, sound};

/// The request that failed.
#[derive(Clone, Copy, Debug)]
pub struct FailedRequest {
    /// What was asked for. A snapshot has it rounded.
    pub size: Bytes,
    /// Its stream.
    pub stream: StreamId,
    /// The private pool that it was for, or the default owner.
    pub owner: PoolId,
    /// Who asked.
    pub stack: StackId,
    /// What the GPU had free, where that was recorded.
    pub free: Option<Bytes>,
    /// Its index among the ops of the history.
    pub op: usize,
}

/// The segments at the last failure. With none, a snapshot's as it was taken, or a trace's at its peak.
#[derive(Clone, Debug, Default)]
pub struct Moment {
    /// The policy that made them.
    pub policy: Policy,
    /// The segments, in address order.
    pub layout: Vec<Segment>,
    /// What their blocks in use were asked for.
    pub requested: Bytes,
    /// The request that failed.
    pub failure: Option<FailedRequest>,
    /// The call stacks of the blocks and of the failure.
    pub stacks: Stacks,
    origins: FxHashMap<Address, StackId>,
    /// The whole GPU, where a trace simulates it.
    pub(super) card: Option<GpuUse>,
    /// The real message, where a recording has it.
    pub(super) message: Option<Message>,
    pub(super) notes: Vec<String>,
}

impl Moment {
    /// The moment that a record shows, and its history if it has one.
    pub(super) fn of(record: Record) -> Result<(Moment, Option<Job>), ExplainError> {
        match record {
            Record::Snapshot(snapshot) => Moment::of_snapshot(snapshot),
            Record::Trace(mut job) => {
                job.trace.setup.policy.get_or_insert_default();
                Ok((Moment::of_trace(&job)?, Some(job)))
            }
        }
    }

    fn of_snapshot(snapshot: Snapshot) -> Result<(Moment, Option<Job>), ExplainError> {
        let job = (!snapshot.entries.is_empty()).then(|| snapshot.to_job()).transpose()?;
        let mut moment = Moment {
            policy: snapshot.policy.clone(),
            layout: snapshot.segments.clone(),
            requested: snapshot.tensors.iter().map(|tensor| tensor.requested).sum(),
            stacks: snapshot.stacks.clone(),
            origins: snapshot.tensors.iter().map(|t| (t.span.address, t.stack)).collect(),
            notes: gpu_note(snapshot.gpu, &snapshot.gpus).into_iter().collect(),
            ..Moment::default()
        };
        let (Some(oom), Some(history)) = (snapshot.ooms().last(), &job) else {
            return Ok((moment, job));
        };
        let done = recorded_failure(&history.trace).expect("an `oom` entry becomes an answer").0;
        if snapshot.entries[oom.index..].iter().any(|entry| entry.event != Event::Oom) {
            let replay = replay_until(&history.trace, done)?;
            if replay.matched < replay.recorded {
                moment.notes.push(format!(
                    "the layout at the failure is approximate: its replay reproduces {} of {} \
                     addresses",
                    replay.matched, replay.recorded
                ));
            }
            moment.take_layout(history, replay);
        }
        if oom.survived {
            moment.notes.push("the job caught this failure and went on".into());
        }
        let free = Some(oom.device_free);
        moment.failure = failure_at(history, done).map(|failure| FailedRequest { free, ..failure });
        Ok((moment, job))
    }

    fn of_trace(job: &Job) -> Result<Moment, ExplainError> {
        let trace = &job.trace;
        let recorded = recorded_failure(trace);
        let course = sound(replay_alone(trace)?).map_err(CannotRun::from)?.course;
        let replay = replay_until(trace, course.last_oom.unwrap_or(course.fullest))?;
        let recorded = recorded.filter(|(done, _)| Some(*done) == course.last_oom);
        let card = replay.cards.iter().find(|(gpu, _)| *gpu == trace.setup.device.gpu);
        let mut moment = Moment {
            policy: trace.setup.policy.clone().unwrap_or_default(),
            failure: course.last_oom.and_then(|done| failure_at(job, done)),
            stacks: job.stacks.clone(),
            card: card.map(|(_, card)| card.clone()).filter(|_| !trace.room_is_assumed),
            message: recorded
                .and_then(|(_, text)| message_in(text?))
                .filter(|m| m.figures.free.is_some()),
            notes: job.notes.clone(),
            ..Moment::default()
        };
        moment.take_layout(job, replay);
        Ok(moment)
    }

    fn take_layout(&mut self, job: &Job, replay: Replay) {
        self.layout = replay.layout.iter().flatten().flat_map(Segment::mapped_runs).collect();
        self.requested = replay.last.requested;
        self.origins = replay.live.iter().map(|&(at, id)| (at, job.origin(id))).collect();
    }

    /// Where the block in use at an address was allocated.
    pub fn stack_at(&self, address: Address) -> StackId {
        self.origins.get(&address).copied().unwrap_or_default()
    }

    pub(super) fn reserved(&self) -> Bytes {
        self.layout.iter().map(|segment| segment.span.size).sum()
    }

    /// The free blocks of private pools.
    pub(super) fn private_free(&self) -> Bytes {
        let private = self.layout.iter().filter(|s| s.home.owner != PoolId::DEFAULT);
        private.map(|segment| segment.bytes(BlockState::Free)).sum()
    }

    /// A request as the policy rounds it, and the segment that it would open (R5-R8).
    pub(super) fn sizes(&self, request: Bytes) -> (Bytes, Bytes) {
        let settings = self.policy.settings();
        let (size, segment) = match self.policy.family() {
            _ if request >= Request::TOO_LARGE => (Request::TOO_LARGE.0, Request::TOO_LARGE.0),
            Family::Peer(_) => (request.0, request.0),
            Family::Documented => {
                let size = documented::round(request.0.max(1));
                (size, if settings.expandable { size } else { documented::segment(size) })
            }
            _ => {
                let size = pytorch::round(request.0.max(1), &settings.divisions);
                (size, pytorch::segment(size, settings.large_segment.0))
            }
        };
        (Bytes(size), Bytes(segment))
    }
}

fn replay_until(trace: &Trace, done: usize) -> Result<Replay, ExplainError> {
    Ok(sound(replay_alone(&first_ops(trace, done))?).map_err(CannotRun::from)?)
}

/// How many ops are done at the last recorded failure, and its message.
fn recorded_failure(trace: &Trace) -> Option<(usize, Option<&str>)> {
    trace.expectations.iter().rev().find_map(|expectation| match &expectation.what {
        Expect::Oom(message) => Some((expectation.after, message.as_deref())),
        _ => None,
    })
}

fn failure_at(job: &Job, done: usize) -> Option<FailedRequest> {
    let (last, earlier) = job.trace.ops[..done].split_last()?;
    let mut resolver = Resolver::after_start(&job.trace.setup);
    earlier.iter().for_each(|op| _ = resolver.resolve(op));
    // An earlier request of the same name may have failed too.
    resolver.forget(last.id()?);
    let NewBlock { id, request, routing, .. } = *resolver.resolve(last)?.new_block()?;
    let (Request { size, stream, .. }, owner) = (request, routing.owner);
    Some(FailedRequest { size, stream, owner, stack: job.origin(id), free: None, op: done - 1 })
}
