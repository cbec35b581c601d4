//! Blocks that other streams use, and the events that they wait for once freed.

use std::collections::{BTreeMap, VecDeque};

use allocheck_model::{BlockState, Device, Event, PoolId, StreamId};

use crate::blocks::Block;
use crate::{Bug, Planted};

#[derive(Debug, Default)]
pub(crate) struct Streams {
    shared: BTreeMap<u64, Shared>,
    /// Each stream's events, oldest first, with their blocks.
    queues: BTreeMap<StreamId, VecDeque<(Event, u64)>>,
    /// Blocks that were freed during a routing, whose events are still to be recorded.
    deferred: Vec<u64>,
}

/// A live or pending block that was recorded on other streams.
#[derive(Debug, Default)]
struct Shared {
    /// Each with whether it was only recorded during a capture.
    streams: BTreeMap<StreamId, bool>,
    unfinished: usize,
}

impl Planted {
    pub(crate) fn note_use(&mut self, address: u64, stream: StreamId) {
        let is_other = self.blocks.get(address).is_some_and(|block| block.home.stream != stream);
        if !is_other || self.has(Bug::IgnoresRecordedStreams) {
            return;
        }
        let shared = self.streams.shared.entry(address).or_default();
        match self.bug {
            Bug::RemembersOneStream => shared.streams.clear(),
            Bug::RepeatedUseNeverCompletes => {
                shared.unfinished += usize::from(shared.streams.contains_key(&stream));
            }
            _ => {}
        }
        *shared.streams.entry(stream).or_insert(true) &= self.pools.is_capturing();
    }

    /// Makes a freed block pending if it has recorded streams, and says whether it had.
    pub(crate) fn make_pending(&mut self, device: &mut dyn Device, address: u64) -> bool {
        let Some(shared) = self.streams.shared.get_mut(&address) else { return false };
        let block = self.blocks.take(address);
        self.blocks.put(address, Block { state: BlockState::Pending, ..block });
        if self.pools.is_routing() {
            shared.streams.retain(|_, only_captured| !*only_captured);
            self.streams.deferred.push(address);
        } else {
            self.record_events(device, address);
        }
        true
    }

    fn record_events(&mut self, device: &mut dyn Device, address: u64) {
        let shared = self.streams.shared.entry(address).or_default();
        shared.unfinished += shared.streams.len();
        for stream in std::mem::take(&mut shared.streams).into_keys() {
            let queue = if self.bug == Bug::OneEventQueue { StreamId(0) } else { stream };
            // A block whose event is refused stays pending for good, which is safe.
            if let Ok(event) = device.record_event(stream) {
                self.streams.queues.entry(queue).or_default().push_back((event, address));
            }
        }
        if shared.unfinished == 0 {
            self.streams.shared.remove(&address);
            self.complete(address);
        }
    }

    /// Takes each queue out for `visit`, once the deferred events are in them.
    fn for_queues(
        &mut self,
        device: &mut dyn Device,
        visit: impl Fn(&mut Planted, &mut dyn Device, &mut VecDeque<(Event, u64)>),
    ) {
        for address in std::mem::take(&mut self.streams.deferred) {
            self.record_events(device, address);
        }
        let mut queues = std::mem::take(&mut self.streams.queues);
        queues.values_mut().for_each(|queue| visit(self, device, queue));
        self.streams.queues = queues;
    }

    /// Passes each queue's finished events, up to the first that is not.
    pub(crate) fn poll_events(&mut self, device: &mut dyn Device) {
        self.for_queues(device, |planted, device, queue| {
            while let Some((_, address)) =
                queue.pop_front_if(|(event, _)| device.event_finished(*event) == Ok(true))
            {
                planted.pass_event(address);
            }
        });
    }

    /// Waits for every event, or for those of one pool's blocks.
    pub(crate) fn await_events(&mut self, device: &mut dyn Device, only: Option<PoolId>) {
        self.for_queues(device, |planted, device, queue| {
            queue.retain(|&(event, address)| {
                let owner = planted.blocks.get(address).map(|block| block.home.owner);
                let passed = (only.is_none() || only == owner) && device.wait_event(event).is_ok();
                if passed {
                    planted.pass_event(address);
                }
                !passed
            });
        });
    }

    fn pass_event(&mut self, address: u64) {
        let Some(shared) = self.streams.shared.get_mut(&address) else { return };
        shared.unfinished = shared.unfinished.saturating_sub(1);
        if shared.unfinished == 0 || self.has(Bug::FirstEventCompletes) {
            self.streams.shared.remove(&address);
            self.complete(address);
        }
    }
}
