//! Blocks that are in use on other streams, from `record_stream` to their last event.

use std::collections::VecDeque;

use allocheck_model::{Device, Event, PoolId, StreamId};
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::{BlockId, Fast, Handle, State, Stats};

#[derive(Debug, Default)]
pub(super) struct Streams {
    sharing: FxHashMap<BlockId, Sharing>,
    /// By ascending stream. An empty queue stays, to keep its buffer.
    queues: Vec<(StreamId, VecDeque<(Event, Handle)>)>,
    /// Pending blocks that still lack an event.
    unrecorded: Vec<Handle>,
    pending: usize,
    /// Where each stream stands in the order of streams, if that is not by number.
    ranks: Vec<u64>,
}

#[derive(Debug, Default)]
struct Sharing {
    /// The streams with no event yet, and whether each has real work and not just captured work.
    streams: SmallVec<[(StreamId, bool); 2]>,
    events: u32,
}

fn rank(ranks: &[u64], stream: StreamId) -> u64 {
    ranks.get(stream.0 as usize).copied().unwrap_or(stream.0.into())
}

impl Streams {
    pub fn rank(&self, stream: StreamId) -> u64 {
        rank(&self.ranks, stream)
    }

    #[inline]
    pub fn has_pending(&self) -> bool {
        self.pending > 0
    }
}

impl<S: Stats> Fast<S> {
    /// For a caller that numbers streams as it meets them: gives the next number its handle, by which
    /// streams are ordered (R9).
    pub fn rank_next_stream(&mut self, handle: u64) {
        self.streams.ranks.push(handle);
    }

    /// Notes that a live block is in use on `stream` too.
    pub fn share(&mut self, handle: Handle, stream: StreamId) {
        if handle == Handle::NULL || self.bins[handle.bin.index()].home.stream == stream {
            return;
        }
        let is_named = |state| self.blocks.is_named(handle, state);
        assert!(is_named(State::Live) || is_named(State::Shared), "the handle names no live block");
        self.blocks.set_state(handle.block, State::Shared);
        let streams = &mut self.streams.sharing.entry(handle.block).or_default().streams;
        match streams.binary_search_by_key(&stream, |(known, _)| *known) {
            Ok(index) => streams[index].1 |= !self.pools.capturing,
            Err(index) => streams.insert(index, (stream, !self.pools.capturing)),
        }
    }

    /// Frees the null block or a shared one.
    #[inline(never)]
    pub(super) fn release_unusual(&mut self, device: &mut dyn Device, handle: Handle) {
        if handle == Handle::NULL {
            return;
        }
        assert!(self.blocks.is_named(handle, State::Shared), "the handle names no live block");
        self.count_free(handle);
        self.blocks.set_state(handle.block, State::Pending);
        self.streams.pending += 1;
        self.plain = false;
        if self.pools.suspended {
            self.streams.sharing.entry(handle.block).or_default().streams.retain(|(_, real)| *real);
            self.streams.unrecorded.push(handle);
        } else {
            self.record(device, handle);
        }
    }

    fn record(&mut self, device: &mut dyn Device, handle: Handle) {
        let Streams { sharing, queues, unrecorded, ranks, .. } = &mut self.streams;
        let Sharing { streams, events } = sharing.entry(handle.block).or_default();
        streams.retain(|&mut (stream, _)| {
            let recorded = device.record_event(stream).map(|event| {
                let index = queues
                    .binary_search_by_key(&rank(ranks, stream), |(known, _)| rank(ranks, *known));
                let index = index.unwrap_or_else(|index| {
                    queues.insert(index, (stream, VecDeque::new()));
                    index
                });
                queues[index].1.push_back((event, handle));
                *events += 1;
            });
            recorded.is_err()
        });
        if streams.is_empty() { self.settle(device, handle, 0) } else { unrecorded.push(handle) }
    }

    /// Counts `passed` of a block's events, and completes it if it waits for nothing more.
    fn settle(&mut self, device: &mut dyn Device, handle: Handle, passed: u32) {
        let sharing = self.streams.sharing.entry(handle.block).or_default();
        sharing.events -= passed;
        if sharing.events == 0 && sharing.streams.is_empty() {
            self.streams.sharing.remove(&handle.block);
            self.streams.pending -= 1;
            self.reconsider_plain();
            self.complete(device, handle);
        }
    }

    fn record_the_rest(&mut self, device: &mut dyn Device) {
        for handle in std::mem::take(&mut self.streams.unrecorded) {
            self.record(device, handle);
        }
    }

    /// Completes what has finished, without waiting.
    #[inline(never)]
    pub(super) fn poll(&mut self, device: &mut dyn Device) {
        self.record_the_rest(device);
        for index in 0..self.streams.queues.len() {
            while let Some((event, handle)) = (self.streams.queues[index].1)
                .pop_front_if(|(event, _)| device.event_finished(*event).unwrap_or(false))
            {
                device.drop_event(event);
                self.settle(device, handle, 1);
            }
        }
    }

    /// Waits for the pending blocks of one pool, or of all.
    pub(super) fn synchronize(&mut self, device: &mut dyn Device, only: Option<PoolId>) {
        self.rare.num_sync_all_streams += 1;
        self.record_the_rest(device);
        for index in 0..self.streams.queues.len() {
            let mut queue = std::mem::take(&mut self.streams.queues[index].1);
            queue.retain(|&(event, handle)| {
                let owner = self.bins[handle.bin.index()].home.owner;
                let passed = only.unwrap_or(owner) == owner && device.wait_event(event).is_ok();
                if passed {
                    device.drop_event(event);
                    self.settle(device, handle, 1);
                }
                !passed
            });
            self.streams.queues[index].1 = queue;
        }
    }
}
