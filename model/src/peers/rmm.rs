//! RMM's `pool_memory_resource`: best fit in a list for each stream, which borrow from each other.
//!
//! The limit is the pool's maximum size. RMM visits other lists in the order of their events' handles;
//! here that is the order in which their streams were first used. The initial region is taken at the
//! first request. A list that absorbs another has its event recorded again, which RMM should do.

use super::{ChunkId, Chunks, ListId, Peer};
use crate::policy::Value;
use crate::{
    Address, AllocError, Allocation, Allocator, Bytes, Counters, Device, DriverError, Event,
    Features, Request, Segment, StreamId,
};

pub(super) const PEER: Peer = Peer {
    name: "rmm",
    defaults: &[("initial_pool_size", Value::Size(Bytes::ZERO))],
    new: |options, setup| {
        let maximum = setup.limit.map(|limit| limit.down(STEP));
        let initial = options.size("initial_pool_size").min(maximum.unwrap_or(Request::TOO_LARGE));
        let initial = Some(initial.down(STEP)).filter(|size| *size > Bytes::ZERO);
        Box::new(Rmm { chunks: Chunks::default(), lists: Vec::new(), initial, maximum })
    },
};

const STEP: Bytes = Bytes(256);

struct Rmm {
    chunks: Chunks,
    lists: Vec<List>,
    /// The initial region, until it is taken.
    initial: Option<Bytes>,
    maximum: Option<Bytes>,
}

struct List {
    stream: StreamId,
    /// Follows the work on every chunk in the list.
    event: Option<Event>,
    /// The driver refused the last event, so the stream itself must be waited for.
    event_is_stale: bool,
}

impl Rmm {
    fn list_of(&mut self, stream: StreamId) -> ListId {
        self.lists.iter().position(|list| list.stream == stream).unwrap_or_else(|| {
            self.lists.push(List { stream, event: None, event_is_stale: false });
            self.lists.len() - 1
        })
    }

    fn record(&mut self, device: &mut dyn Device, list: ListId) {
        let list = &mut self.lists[list];
        let event = device.record_event(list.stream).ok();
        list.event_is_stale = event.is_none();
        if let Some(old) = std::mem::replace(&mut list.event, event) {
            device.drop_event(old);
        }
    }

    fn wait(&self, device: &mut dyn Device, own: ListId, other: ListId) -> Result<(), DriverError> {
        match self.lists[other] {
            List { event: Some(event), .. } => {
                device.stream_wait_event(self.lists[own].stream, event)
            }
            List { stream, event_is_stale: true, .. } => device.wait_stream(stream),
            _ => Ok(()),
        }
    }

    fn find(
        &mut self,
        device: &mut dyn Device,
        own: ListId,
        size: Bytes,
    ) -> Result<ChunkId, DriverError> {
        if let Some(chunk) = self.chunks.best_fit(own, size) {
            return Ok(chunk);
        }
        let others = (0..self.lists.len()).filter(|list| *list != own);
        for other in others.clone() {
            if let Some(chunk) = self.chunks.best_fit(other, size) {
                return self.wait(device, own, other).map(|()| chunk);
            }
        }
        for other in others {
            self.wait(device, own, other)?;
            self.chunks.absorb(other, own);
            self.record(device, own);
            if let Some(chunk) = self.chunks.best_fit(own, size) {
                return Ok(chunk);
            }
        }
        self.grow(device, own, size)
    }

    fn grow(
        &mut self,
        device: &mut dyn Device,
        own: ListId,
        size: Bytes,
    ) -> Result<ChunkId, DriverError> {
        let pool = self.chunks.reserved();
        let left = self.maximum.map(|maximum| maximum.saturating_sub(pool).up(STEP));
        let mut ask = match left {
            None => pool,
            Some(left) if size <= left => Bytes(left.0 / 2),
            Some(_) => return Err(DriverError::OutOfMemory),
        };
        loop {
            match self.chunks.grow(device, own, ask.max(size)) {
                Err(_) if ask > size => ask = Bytes(ask.0 / 2),
                answer => return answer,
            }
        }
    }
}

impl Allocator for Rmm {
    fn alloc(
        &mut self,
        device: &mut dyn Device,
        request: Request,
    ) -> Result<Allocation, AllocError> {
        // RMM has no largest request, so even an exabyte goes to the driver.
        let size = match request.size.0.checked_next_multiple_of(STEP.0) {
            Some(0) => return Ok(Allocation::NULL),
            size => Bytes(size.ok_or(AllocError::OUT_OF_MEMORY)?),
        };
        if let Some(initial) = self.initial {
            let default = self.list_of(StreamId(0));
            self.chunks.grow(device, default, initial)?;
            self.initial = None;
        }
        let own = self.list_of(request.stream);
        let chunk = self.find(device, own, size)?;
        Ok(self.chunks.take(chunk, size, request))
    }

    fn free(&mut self, device: &mut dyn Device, allocation: Allocation, request: Request) {
        if allocation.address != Address::NULL {
            let list = self.list_of(request.stream);
            self.record(device, list);
            self.chunks.give_back(allocation, request, list);
        }
    }

    fn features(&self) -> Features {
        Features { streams: true, ..Features::default() }
    }

    fn counters(&self) -> Counters {
        self.chunks.counters()
    }

    fn layout(&self) -> Option<Vec<Segment>> {
        Some(self.chunks.layout())
    }
}
