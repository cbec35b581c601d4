//! Best fit with coalescing, as in XLA, TensorFlow and JAX 0.11: one pool, in regions that double.
//!
//! Left out: the stamps that hold freed chunks back, alignments above 256, and the two-ended mode.

use super::{ChunkId, Chunks, Peer, room, rounded};
use crate::policy::{Options, Value};
use crate::{
    AllocError, Allocation, Allocator, Bytes, Counters, Device, Features, Request, Segment, Setup,
};

pub(super) const PEER: Peer = Peer {
    name: "bfc",
    defaults: &[
        ("allow_growth", Value::Flag(true)),
        ("garbage_collection", Value::Flag(false)),
        ("fragmentation_fraction", Value::Fraction(0.0)),
    ],
    new: |options, setup| Box::new(Bfc::new(options, setup)),
};

const STEP: Bytes = Bytes(256);

struct Bfc {
    chunks: Chunks,
    limit: Bytes,
    /// The size of the next region.
    next: Bytes,
    collects: bool,
    /// A chunk with this much to spare is split, even if that is less than half of it.
    most_spare: Bytes,
}

impl Bfc {
    fn new(options: &Options, setup: &Setup) -> Bfc {
        let limit = room(setup).min(Request::TOO_LARGE);
        let first = if options.flag("allow_growth") { limit.min(Bytes::mib(2)) } else { limit };
        Bfc {
            chunks: Chunks::default(),
            limit,
            next: first.up(STEP).max(STEP),
            collects: options.flag("garbage_collection"),
            most_spare: match options.fraction("fragmentation_fraction") {
                0.0 => Bytes::mib(128),
                fraction => Bytes((fraction * limit.0 as f64) as u64),
            },
        }
    }

    fn room_left(&self) -> Bytes {
        (self.limit - self.chunks.reserved()).down(STEP)
    }

    fn grow(&mut self, device: &mut dyn Device, size: Bytes) -> Option<ChunkId> {
        if size > self.room_left() {
            return None;
        }
        let was_enough = self.next >= size;
        while self.next < size {
            self.next += self.next;
        }
        let mut ask = self.next.min(self.room_left());
        while ask >= size {
            if let Ok(region) = self.chunks.grow(device, 0, ask) {
                if was_enough {
                    self.next = (self.next * 2).min(Request::TOO_LARGE);
                }
                return Some(region);
            }
            ask = Bytes((ask.0 as f32 * 0.9) as u64).up(STEP).min(ask - STEP);
        }
        None
    }

    /// Idle regions go only if that could make room for the request.
    fn collect_and_grow(&mut self, device: &mut dyn Device, size: Bytes) -> Option<ChunkId> {
        let idle = self.collects.then(|| self.chunks.idle_regions())?;
        let idle: Bytes = idle.into_iter().map(|region| self.chunks.span(region).size).sum();
        if idle == Bytes::ZERO || self.room_left() + idle < size {
            return None;
        }
        self.chunks.release_idle_regions(device);
        self.grow(device, size)
    }
}

impl Allocator for Bfc {
    fn alloc(
        &mut self,
        device: &mut dyn Device,
        request: Request,
    ) -> Result<Allocation, AllocError> {
        let Some(size) = rounded(request, STEP)? else { return Ok(Allocation::NULL) };
        let chunk = (self.chunks.best_fit(0, size))
            .or_else(|| self.grow(device, size))
            .or_else(|| self.collect_and_grow(device, size))
            .ok_or(AllocError::OUT_OF_MEMORY)?;
        let whole = self.chunks.span(chunk).size;
        let splits = whole - size >= size.min(self.most_spare);
        Ok(self.chunks.take(chunk, if splits { size } else { whole }, request))
    }

    fn free(&mut self, _: &mut dyn Device, allocation: Allocation, request: Request) {
        self.chunks.give_back(allocation, request, 0);
    }

    fn features(&self) -> Features {
        Features { merges: true, ..Features::default() }
    }

    fn counters(&self) -> Counters {
        self.chunks.counters()
    }

    fn layout(&self) -> Option<Vec<Segment>> {
        Some(self.chunks.layout())
    }
}
