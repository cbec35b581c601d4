//! Which bytes each stream's unfinished work may still touch.

use std::collections::BTreeMap;

use super::Streams;
use crate::{Address, Span, StreamId};

/// How much work is listed before it is indexed anyway, which drops what later work covers.
const MOST_UNINDEXED: usize = 1 << 16;

#[derive(Debug, Default)]
pub(super) struct Work {
    /// One entry for each stream that has had work; there are few.
    queues: Vec<Queue>,
}

#[derive(Debug)]
struct Queue {
    stream: StreamId,
    last_tick: u64,
    /// Work is only indexed once another stream asks, so one stream alone pays for no lookups.
    unindexed: Vec<(Span, u64)>,
    /// Disjoint ranges by their start, each with its end and the latest tick that touches it.
    index: BTreeMap<Address, (Address, u64)>,
}

impl Work {
    #[inline]
    pub fn add(&mut self, streams: &mut Streams, stream: StreamId, span: Span) {
        let tick = streams.queue(stream);
        let found = self.queues.iter().position(|queue| queue.stream == stream);
        let position = found.unwrap_or_else(|| {
            let (unindexed, index) = Default::default();
            self.queues.push(Queue { stream, last_tick: 0, unindexed, index });
            self.queues.len() - 1
        });
        let queue = &mut self.queues[position];
        if streams.settled(stream, None) >= queue.last_tick {
            queue.unindexed.clear();
            queue.index.clear();
        }
        queue.last_tick = tick;
        queue.unindexed.push((span, tick));
        if queue.unindexed.len() > MOST_UNINDEXED {
            queue.update_index();
        }
    }

    /// A stream whose work on `span` has not finished and is not ordered before that of `user`.
    #[inline]
    pub fn unordered(
        &mut self,
        streams: &Streams,
        user: Option<StreamId>,
        span: Span,
    ) -> Option<StreamId> {
        self.queues.iter_mut().filter(|queue| Some(queue.stream) != user).find_map(|queue| {
            let settled = streams.settled(queue.stream, user);
            (queue.last_tick > settled && queue.touches(span, settled)).then_some(queue.stream)
        })
    }
}

impl Queue {
    fn touches(&mut self, span: Span, after_tick: u64) -> bool {
        self.update_index();
        let below_end = self.index.range(..span.end()).rev();
        below_end.take_while(|(_, (end, _))| *end > span.address).any(|(_, (_, t))| *t > after_tick)
    }

    fn update_index(&mut self) {
        for (span, tick) in self.unindexed.drain(..) {
            while let Some((&start, entry)) = self.index.range_mut(..span.end()).next_back() {
                let (end, earlier) = *entry;
                if end <= span.address {
                    break;
                }
                entry.0 = span.address;
                if end > span.end() {
                    self.index.insert(span.end(), (end, earlier));
                }
                if start <= span.address {
                    break;
                }
                self.index.remove(&start);
            }
            self.index.insert(span.address, (span.end(), tick));
        }
    }
}
