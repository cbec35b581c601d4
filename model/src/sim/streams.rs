//! How far each stream has got.
//!
//! Each piece of queued work gets a tick from its stream. An event is a stream and a tick.

use serde::{Deserialize, Serialize};
use strum::{Display, EnumString};

use crate::{Event, StreamId};

const TICK_BITS: u32 = 48;

/// What a trace can say of a stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Display, EnumString, Serialize, Deserialize)]
#[strum(serialize_all = "lowercase", ascii_case_insensitive)]
pub enum StreamOp {
    /// The work queued so far finishes.
    Done,
    /// So does that, and from now on work finishes as soon as it is queued.
    Drain,
    /// From now on work waits again.
    Hold,
}

#[derive(Clone, Debug, Default)]
struct Stream {
    queued: u64,
    finished: u64,
    idle: bool,
    /// From each of these ticks on, its work runs after that tick of every stream.
    waits: Vec<(u64, Vec<u64>)>,
}

impl Stream {
    fn waited_for_at(&self, tick: u64) -> &[u64] {
        let in_force = &self.waits[..self.waits.partition_point(|(from, _)| *from <= tick)];
        in_force.last().map_or(&[], |(_, ticks)| ticks)
    }
}

/// The streams of one device.
#[derive(Clone, Debug)]
pub struct Streams {
    streams: Vec<Stream>,
    start_idle: bool,
}

fn parts(event: Event) -> (StreamId, u64) {
    (StreamId((event.0 >> TICK_BITS) as u32), event.0 & ((1 << TICK_BITS) - 1))
}

impl Streams {
    /// Streams with no work yet.
    pub fn new(start_idle: bool) -> Streams {
        Streams { streams: Vec::new(), start_idle }
    }

    #[inline]
    fn stream(&mut self, id: StreamId) -> &mut Stream {
        let index = id.0 as usize;
        if index >= self.streams.len() {
            self.streams.resize(index + 1, Stream { idle: self.start_idle, ..Stream::default() });
        }
        &mut self.streams[index]
    }

    /// Queues one piece of work, and returns its tick.
    #[inline]
    pub(super) fn queue(&mut self, id: StreamId) -> u64 {
        let stream = self.stream(id);
        stream.queued += 1;
        let tick = stream.queued;
        if stream.idle {
            self.finish(id, tick);
        }
        tick
    }

    /// An event that follows all work queued on the stream so far.
    pub fn record(&mut self, id: StreamId) -> Event {
        Event(u64::from(id.0) << TICK_BITS | self.queue(id))
    }

    /// Whether [`record`](Self::record) can have given this event.
    pub(super) fn knows(&self, event: Event) -> bool {
        let (id, tick) = parts(event);
        self.streams.get(id.0 as usize).is_some_and(|stream| (1..=stream.queued).contains(&tick))
    }

    /// Whether the work before an event has finished.
    pub fn is_finished(&self, event: Event) -> bool {
        let (id, tick) = parts(event);
        self.settled(id, None) >= tick
    }

    /// Whether all of a stream's work has finished.
    pub fn is_done(&self, id: StreamId) -> bool {
        self.streams.get(id.0 as usize).is_none_or(|stream| stream.finished >= stream.queued)
    }

    /// The last tick of `id` that has finished, or that later work on `waiter` runs after.
    #[inline]
    pub(super) fn settled(&self, id: StreamId, waiter: Option<StreamId>) -> u64 {
        let get = |id: StreamId| self.streams.get(id.0 as usize);
        let waited_for = waiter.and_then(get).and_then(|s| s.waits.last()?.1.get(id.0 as usize));
        get(id).map_or(0, |stream| stream.finished).max(waited_for.copied().unwrap_or(0))
    }

    /// Finishes the work before an event.
    pub fn finish_to(&mut self, event: Event) {
        let (id, tick) = parts(event);
        self.finish(id, tick);
    }

    fn finish(&mut self, id: StreamId, tick: u64) {
        let stream = self.stream(id);
        stream.finished = stream.finished.max(tick);
        if stream.waits.is_empty() {
            return;
        }
        let waited_for = stream.waited_for_at(tick).to_vec();
        stream.waits.drain(..stream.waits.partition_point(|(from, _)| *from <= tick));
        for (other, tick) in self.streams.iter_mut().zip(waited_for) {
            other.finished = other.finished.max(tick);
        }
    }

    /// Finishes all the work of every stream.
    pub fn finish_all(&mut self) {
        for stream in &mut self.streams {
            stream.finished = stream.queued;
            stream.waits.clear();
        }
    }

    /// Makes later work on a stream run after an event, and after all that the event runs after.
    pub fn order_after(&mut self, id: StreamId, event: Event) {
        let (source, tick) = parts(event);
        let inherited = self.stream(source).waited_for_at(tick).to_vec();
        let mut ticks = self.stream(id).waited_for_at(u64::MAX).to_vec();
        ticks.resize(self.streams.len(), 0);
        for (other, tick) in inherited.into_iter().enumerate().chain([(source.0 as usize, tick)]) {
            ticks[other] = ticks[other].max(tick);
        }
        let stream = self.stream(id);
        stream.queued += 1;
        stream.waits.push((stream.queued, ticks));
    }

    /// Does what a trace says.
    pub fn apply(&mut self, op: StreamOp, id: StreamId) {
        let stream = self.stream(id);
        let queued = stream.queued;
        match op {
            StreamOp::Hold => return stream.idle = false,
            StreamOp::Drain => stream.idle = true,
            StreamOp::Done => {}
        }
        self.finish(id, queued);
    }
}
