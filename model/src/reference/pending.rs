//! Blocks that other streams use, and the events that they wait for once freed (R22-R24, R26).

use std::collections::{BTreeMap, VecDeque};

use rustc_hash::FxHashMap;

use super::Reference;
use super::heap::BlockId;
use crate::{Device, Event, PoolId, StreamId};

#[derive(Clone, Debug, Default)]
pub(super) struct Pending {
    blocks: FxHashMap<BlockId, Shared>,
    /// Each stream's events, oldest first.
    events: BTreeMap<StreamId, VecDeque<(Event, BlockId)>>,
    /// Freed blocks whose events are still to be recorded.
    deferred: Vec<BlockId>,
}

/// A live or pending block that was recorded on other streams.
#[derive(Clone, Debug, Default)]
struct Shared {
    /// The streams that have no event yet, and whether each was only recorded during a capture.
    streams: BTreeMap<StreamId, bool>,
    unfinished_events: usize,
}

impl Reference {
    /// R22.
    pub(super) fn note_use(&mut self, id: BlockId, stream: StreamId) {
        if stream != self.heap.segment(id).home.stream {
            let shared = self.pending.blocks.entry(id).or_default();
            *shared.streams.entry(stream).or_insert(true) &= self.owners.capturing();
        }
    }

    /// R23, R26: makes a freed block pending if it has recorded streams, and says whether it had.
    pub(super) fn make_pending(&mut self, device: &mut dyn Device, id: BlockId) -> bool {
        let Some(shared) = self.pending.blocks.get_mut(&id) else { return false };
        self.heap.mark_pending(id);
        if self.owners.suspends() {
            shared.streams.retain(|_, only_captured| !*only_captured);
            self.pending.deferred.push(id);
        } else {
            self.record_events(device, id);
        }
        true
    }

    /// Records an event on each of a pending block's streams. One that is refused is tried later.
    fn record_events(&mut self, device: &mut dyn Device, id: BlockId) {
        let Pending { blocks, events, deferred } = &mut self.pending;
        let shared = blocks.get_mut(&id).expect("a pending block is shared");
        shared.streams.retain(|&stream, _| {
            let Ok(event) = device.record_event(stream) else { return true };
            events.entry(stream).or_default().push_back((event, id));
            shared.unfinished_events += 1;
            false
        });
        if !shared.streams.is_empty() {
            deferred.push(id);
        }
        self.complete_if_ready(device, id);
    }

    fn complete_if_ready(&mut self, device: &mut dyn Device, id: BlockId) {
        let shared = &self.pending.blocks[&id];
        if shared.streams.is_empty() && shared.unfinished_events == 0 {
            self.pending.blocks.remove(&id);
            self.complete(device, id);
        }
    }

    /// R24: passes each stream's finished events, up to the first that is not.
    pub(super) fn poll_events(&mut self, device: &mut dyn Device) {
        if self.pending.blocks.is_empty() {
            return;
        }
        for stream in self.streams_with_events(device) {
            while let Some(&(event, id)) = self.pending.events[&stream].front()
                && device.event_finished(event) == Ok(true)
            {
                self.pending.events.entry(stream).or_default().pop_front();
                self.pass_event(device, event, id);
            }
        }
        self.pending.events.retain(|_, queue| !queue.is_empty());
    }

    /// R20: waits for every event, or for those of one pool's blocks.
    pub(super) fn await_events(&mut self, device: &mut dyn Device, only: Option<PoolId>) {
        self.stats.num_sync_all_streams += 1;
        for stream in self.streams_with_events(device) {
            for (event, id) in self.pending.events.remove(&stream).unwrap_or_default() {
                let wanted = only.is_none_or(|pool| pool == self.heap.segment(id).home.owner);
                if wanted && device.wait_event(event).is_ok() {
                    self.pass_event(device, event, id);
                } else {
                    self.pending.events.entry(stream).or_default().push_back((event, id));
                }
            }
        }
    }

    /// Records the deferred events first (R26).
    fn streams_with_events(&mut self, device: &mut dyn Device) -> Vec<StreamId> {
        for id in std::mem::take(&mut self.pending.deferred) {
            self.record_events(device, id);
        }
        self.pending.events.keys().copied().collect()
    }

    fn pass_event(&mut self, device: &mut dyn Device, event: Event, id: BlockId) {
        device.drop_event(event);
        self.pending.blocks.entry(id).or_default().unfinished_events -= 1;
        self.complete_if_ready(device, id);
    }
}
