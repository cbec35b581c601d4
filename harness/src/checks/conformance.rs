//! The conformance checks: the subject and the model in lockstep.
//!
//! Left open, because PyTorch's own answer depends on a hash order or on the rest of the machine: the
//! history of the `inactive_split` gauges once several streams have events, the order in which
//! released pools are swept, and an out-of-memory message's free and per-process figures.

use allocheck_model::reference::model_of;
use allocheck_model::sim::{SimDevice, Streams};
use allocheck_model::trace::{DeviceChange, Slot, Step};
use allocheck_model::{
    Action, AllocError, Allocation, Allocator, Bytes, DriverCall, MemoryStats, Oom, Request,
    Segment, Setup, Span, StreamId,
};

use super::Scene;
use super::replay_device::ReplayDevice;
use crate::Check;
use crate::check::Checked;
use crate::exec::{Caller, Response, normalized};
use crate::guard::guarded;

/// The model, which takes each step after the subject.
pub(crate) struct Conformance {
    model: Box<dyn Allocator>,
    caller: Caller,
    pub streams: Streams,
    /// The model's driver calls in the last step.
    calls: Vec<DriverCall>,
    first_used_stream: Option<StreamId>,
    several_streams_used: bool,
}

impl Conformance {
    pub fn new(setup: &Setup) -> Conformance {
        Conformance {
            model: model_of(setup),
            caller: Caller::default(),
            streams: Streams::new(setup.device.idle_streams),
            calls: Vec::new(),
            first_used_stream: None,
            several_streams_used: false,
        }
    }

    /// Takes a step on the model, with the answers that the subject has just had from `device`.
    #[inline]
    pub fn follow(&mut self, step: &Step, device: &SimDevice) -> Option<Response> {
        if let Step::Device(DeviceChange::Stream(op, stream)) = *step {
            self.streams.apply(op, stream);
        } else if let Step::Use(_, stream) = *step {
            self.several_streams_used |= *self.first_used_stream.get_or_insert(stream) != stream;
        }
        self.calls.clear();
        let (calls, streams) = (&mut self.calls, &mut self.streams);
        let answers = device.seen().calls.iter();
        let mut device = ReplayDevice { original: device, answers, calls, streams };
        self.caller.call(&mut *self.model, &mut device, step)
    }

    /// Gives the model a segment of the starting layout, whose live blocks have these slots.
    pub fn adopt(&mut self, segment: &Segment, requests: &[Bytes], slots: &[Slot]) {
        let blocks = self.model.adopt(segment, requests);
        for ((block, &size), &slot) in blocks.into_iter().zip(requests).zip(slots) {
            self.caller.keep(slot, block, Request::new(size, segment.home.stream));
        }
    }
}

fn describe(answer: &Response) -> String {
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

impl Conformance {
    #[inline]
    pub fn check_response(scene: &mut Scene, answer: &Response, expected: &Response) -> Checked {
        scene.coverage().made(Check::Placement);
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
                scene.coverage().made_if(Check::OomMessage, *want != Oom::Unexplained);
                if got.agrees_with(want) {
                    return Ok(());
                }
                let differs = Check::OomMessage.broken("the messages differ");
                Err(differs.answers(got.to_string(), want.to_string()))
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
    pub fn check_step(&self, scene: &mut Scene) -> Checked {
        let (got, want) = (&scene.device().seen().calls, &self.calls);
        if !(got.is_empty() && want.is_empty()) && got != want {
            let any_order = scene.pools().released_count() > 1;
            let (got, want) = (comparable(got, any_order), comparable(want, any_order));
            if got != want {
                let differs = Check::DriverCalls.broken("the calls differ");
                return Err(differs.answers(DriverCall::list(&got), DriverCall::list(&want)));
            }
        }
        let counters = self.model.counters();
        if let Some((counter, got, want)) = scene.counters.difference(&counters) {
            let differs = Check::Statistics.broken(format!("`{counter}` differs"));
            return Err(differs.answers(counter.show(got), counter.show(want)));
        }
        scene.coverage().made(Check::DriverCalls);
        scene.run.coverage.made_if(Check::Statistics, scene.counters.shares_one_with(&counters));
        Ok(())
    }

    /// Compares the layout and all statistics.
    pub fn check_state(&self, scene: &mut Scene, layout: Option<Vec<Segment>>) -> Checked {
        if let Some((got, want)) = layout.and_then(|got| Some((got, self.model.layout()?))) {
            scene.run.coverage.made(Check::Layout);
            check_same_layout(&got, &normalized(want))?;
        }
        let stats = guarded(|| scene.executor.allocator.memory_stats())?;
        let Some((got, want)) = stats.and_then(|got| Some((got, self.model.memory_stats()?)))
        else {
            return Ok(());
        };
        scene.run.coverage.made(Check::Statistics);
        let is_open =
            |key: &str| self.several_streams_used && MemoryStats::depends_on_stream_order(key);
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
