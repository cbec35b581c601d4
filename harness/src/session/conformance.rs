//! The conformance checks: the subject and the model in lockstep.
//!
//! Left open, because PyTorch's own answer depends on a hash order or on the rest of the machine: the
//! history of the `inactive_split` gauges once several streams have events, the order in which
//! released pools are swept, and an out-of-memory message's free and per-process figures.

use allocheck_model::reference::model_of;
use allocheck_model::sim::{SimDevice, Streams};
use allocheck_model::{
    Action, AllocError, Allocation, Allocator, Bytes, Device, DriverCall, MemoryStats, Oom,
    Segment, Setup, Span, StreamId,
};

use super::echo::Echo;
use super::{Session, normalized};
use crate::Check;
use crate::check::Checked;
use crate::guard::guarded;

type Answer = Result<Allocation, AllocError>;

pub(super) struct Lockstep {
    model: Box<dyn Allocator>,
    pub streams: Streams,
    /// The model's driver calls in the last op.
    calls: Vec<DriverCall>,
    first_used_stream: Option<StreamId>,
    several_streams_used: bool,
}

impl Lockstep {
    pub fn new(setup: &Setup) -> Lockstep {
        Lockstep {
            model: model_of(setup),
            streams: Streams::new(setup.device.idle_streams),
            calls: Vec::new(),
            first_used_stream: None,
            several_streams_used: false,
        }
    }

    /// Makes a call of the model, with the answers that the subject just got from `device`.
    #[inline]
    pub fn run<T>(
        &mut self,
        device: &SimDevice,
        call: impl FnOnce(&mut dyn Allocator, &mut dyn Device) -> T,
    ) -> T {
        self.calls.clear();
        let (calls, streams) = (&mut self.calls, &mut self.streams);
        let mut echo =
            Echo { original: device, answers: device.seen().calls.iter(), calls, streams };
        call(&mut *self.model, &mut echo)
    }

    pub fn adopt(&mut self, segment: &Segment, requests: &[Bytes]) -> Vec<Allocation> {
        self.model.adopt(segment, requests)
    }

    pub fn note_use(&mut self, stream: StreamId) {
        self.several_streams_used |= *self.first_used_stream.get_or_insert(stream) != stream;
    }
}

fn describe(answer: &Answer) -> String {
    match answer {
        Ok(Allocation { address, size: Some(size), .. }) => Span::new(*address, *size).to_string(),
        Ok(Allocation { address, .. }) => format!("a block at {address}"),
        Err(AllocError::OutOfMemory(_)) => "out of memory".to_owned(),
        Err(AllocError::TooLarge) => "too large".to_owned(),
    }
}

/// The calls in the form in which they are compared.
fn comparable(calls: &[DriverCall], any_release_order: bool) -> Vec<DriverCall> {
    let mut calls = calls.to_vec();
    for call in calls.iter_mut().filter(|call| call.action == Action::SegmentFree) {
        call.span.size = Bytes::ZERO;
    }
    if any_release_order {
        calls.split_mut(|call| !call.action.releases()).for_each(<[_]>::sort_unstable);
    }
    calls
}

impl Session {
    #[inline]
    pub(super) fn check_answer(&mut self, answer: &Answer, expected: &Answer) -> Checked {
        self.reach().made(Check::Placement);
        match (answer, expected) {
            (Ok(got), Ok(want))
                if got.address == want.address && (got.size == want.size || got.size.is_none()) =>
            {
                Ok(())
            }
            (
                Err(AllocError::TooLarge | AllocError::OutOfMemory(Oom::Unexplained)),
                Err(AllocError::TooLarge),
            )
            | (Err(AllocError::OutOfMemory(Oom::Unexplained)), Err(_)) => Ok(()),
            (Err(AllocError::OutOfMemory(got)), Err(AllocError::OutOfMemory(want))) => {
                self.reach().made_if(Check::OomMessage, *want != Oom::Unexplained);
                let differs = || Check::OomMessage.broken("the messages differ");
                match got.agrees_with(want) {
                    true => Ok(()),
                    false => Err(differs().answers(got.to_string(), want.to_string())),
                }
            }
            _ => {
                let differs = Check::Placement.broken("the answers differ");
                let mut violation = differs.answers(describe(answer), describe(expected));
                let block = answer.as_ref().or(expected.as_ref()).ok();
                violation.focus = block.map(|b| Span::new(b.address, b.size.unwrap_or(Bytes(1))));
                Err(violation)
            }
        }
    }

    /// Compares the driver calls and the counters of the op that both have just made.
    #[inline]
    pub(super) fn check_against_model(&mut self) -> Checked {
        let Some(lockstep) = &self.model else { return Ok(()) };
        let (got, want) = (&self.device.seen().calls, &lockstep.calls);
        if !(got.is_empty() && want.is_empty()) && got != want {
            let any_order = self.pools.released_count() > 1;
            let (got, want) = (comparable(got, any_order), comparable(want, any_order));
            if got != want {
                let differs = Check::DriverCalls.broken("the calls differ");
                return Err(differs.answers(DriverCall::list(&got), DriverCall::list(&want)));
            }
        }
        let counters = lockstep.model.counters();
        if let Some((counter, got, want)) = self.counters.difference(&counters) {
            let differs = Check::Statistics.broken(format!("`{counter}` differs"));
            return Err(differs.answers(counter.show(got), counter.show(want)));
        }
        self.reach().made(Check::DriverCalls);
        self.run.reach.made_if(Check::Statistics, self.counters.shares_one_with(&counters));
        Ok(())
    }

    /// Compares the layout and all statistics.
    pub(super) fn check_state_against_model(&mut self, layout: Option<Vec<Segment>>) -> Checked {
        let Some(lockstep) = &self.model else { return Ok(()) };
        if let Some((got, want)) = layout.and_then(|got| Some((got, lockstep.model.layout()?))) {
            self.run.reach.made(Check::Layout);
            check_same_layout(&got, &normalized(want))?;
        }
        let stats = guarded(|| self.subject.memory_stats())?;
        let Some((got, want)) = stats.and_then(|got| Some((got, lockstep.model.memory_stats()?)))
        else {
            return Ok(());
        };
        self.run.reach.made(Check::Statistics);
        let is_open =
            |key: &str| lockstep.several_streams_used && MemoryStats::depends_on_stream_order(key);
        let pairs =
            (got != want).then(|| got.by_key().into_iter().zip(want.by_key().into_values()));
        match pairs.into_iter().flatten().find(|((key, got), want)| got != want && !is_open(key)) {
            None => Ok(()),
            Some(((key, got), want)) => {
                let differs = Check::Statistics.broken(format!("`{key}` differs"));
                Err(differs.answers(got.to_string(), want.to_string()))
            }
        }
    }
}

fn check_same_layout(got: &[Segment], want: &[Segment]) -> Checked {
    let Some(index) = (0..got.len().max(want.len())).find(|&i| got.get(i) != want.get(i)) else {
        return Ok(());
    };
    let show =
        |layout: &[Segment]| layout.get(index).map_or("no segment".into(), Segment::to_string);
    let mut violation = Check::Layout.broken("a segment differs").answers(show(got), show(want));
    violation.focus = got.get(index).map(|segment| segment.span);
    Err(violation)
}
