//! Two-level segregated fit, as in OffsetAllocator: one heap, with eight size classes to a doubling.
//!
//! Offsets have 32 bits and count units of 256 bytes. The heap is taken at the first request, and is
//! all of the limit or the GPU unless `heap_size` is set. A request can fail while a chunk would hold
//! it, since it looks only in classes whose every size would.

use super::{Chunks, Peer, room, rounded};
use crate::policy::{Options, Value};
use crate::{
    AllocError, Allocation, Allocator, Bytes, Counters, Device, Features, Request, Segment, Setup,
};

pub(super) const PEER: Peer = Peer {
    name: "tlsf",
    defaults: &[("heap_size", Value::Size(Bytes::ZERO)), ("nodes", Value::Count(128 * 1024))],
    new: |options, setup| Box::new(Tlsf::new(options, setup)),
};

const UNIT: Bytes = Bytes(256);

struct Tlsf {
    chunks: Chunks,
    heap: Bytes,
    /// The size of the table that live and free chunks share.
    nodes: u64,
}

impl Tlsf {
    fn new(options: &Options, setup: &Setup) -> Tlsf {
        let named = Some(options.size("heap_size")).filter(|size| *size > Bytes::ZERO);
        let heap = named.unwrap_or(room(setup)).min(UNIT * u32::MAX.into()).down(UNIT);
        Tlsf { chunks: Chunks::newest_first(class), heap, nodes: options.count("nodes") }
    }
}

/// The class that a chunk is filed under: its size as a float with three bits of mantissa.
fn class(size: Bytes) -> u64 {
    let units = size.0 / UNIT.0;
    match units.max(1).ilog2().checked_sub(3) {
        None => units,
        Some(exponent) => 8 * (u64::from(exponent) + 1) + (units >> exponent & 7),
    }
}

/// The lowest class in which every chunk holds `size`.
fn sufficient_class(size: Bytes) -> u64 {
    class(size - UNIT) + 1
}

impl Allocator for Tlsf {
    fn alloc(
        &mut self,
        device: &mut dyn Device,
        request: Request,
    ) -> Result<Allocation, AllocError> {
        let Some(size) = rounded(request, UNIT)? else { return Ok(Allocation::NULL) };
        if self.chunks.reserved() < self.heap {
            self.chunks.grow(device, 0, self.heap)?;
        }
        let has_node = self.chunks.count() as u64 + 1 < self.nodes;
        let chunk = self.chunks.first_from_class(0, sufficient_class(size)).filter(|_| has_node);
        Ok(self.chunks.take(chunk.ok_or(AllocError::OUT_OF_MEMORY)?, size, request))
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
