//! CuPy 14's `MemoryPool`: best fit in one arena for each stream, which grows by exactly what is asked.
//!
//! CuPy breaks a tie by the address of a host object. Here a recording breaks it, or else the lowest
//! address. Regions of one size are released lowest first, where CuPy has no fixed order.

use super::{ChunkId, Chunks, ListId, Peer, rounded};
use crate::{
    AllocError, Allocation, Allocator, Bytes, Counter, Counters, Device, Features, Oom, PoolId,
    Request, Segment, Span,
};

pub(super) const PEER: Peer = Peer {
    name: "cupy",
    defaults: &[],
    new: |_, setup| {
        let limit = setup.limit.filter(|limit| *limit > Bytes::ZERO);
        Box::new(Cupy { chunks: Chunks::default(), limit, retries: 0 })
    },
};

const STEP: Bytes = Bytes(512);

struct Cupy {
    chunks: Chunks,
    limit: Option<Bytes>,
    retries: u64,
}

impl Cupy {
    fn lookup(&self, device: &dyn Device, arena: ListId, size: Bytes) -> Option<ChunkId> {
        let lowest = self.chunks.best_fit(arena, size)?;
        let tied = |address| Span::new(address, self.chunks.span(lowest).size);
        let recorded = device.recorded_address().and_then(|at| self.chunks.find(arena, tied(at)));
        recorded.or(Some(lowest))
    }

    /// There are three tries: the last follows a collection of Python's garbage.
    fn grow(&mut self, device: &mut dyn Device, arena: ListId, size: Bytes) -> Option<ChunkId> {
        (0..3).find_map(|attempt| {
            if attempt > 0 {
                self.retries += u64::from(attempt == 1);
                self.chunks.release_idle_regions(device);
            }
            let allowed = self.limit.is_none_or(|limit| self.chunks.reserved() + size <= limit);
            allowed.then(|| self.chunks.grow(device, arena, size).ok()).flatten()
        })
    }

    fn failure(&self, size: Bytes) -> AllocError {
        let limit = self.limit.map(|limit| format!(", limit set to: {} bytes", grouped(limit)));
        AllocError::OutOfMemory(Oom::Message(format!(
            "Out of memory allocating {} bytes (allocated so far: {} bytes{}).",
            grouped(size),
            grouped(self.chunks.reserved()),
            limit.unwrap_or_default()
        )))
    }
}

/// `1,024`.
fn grouped(size: Bytes) -> String {
    match size.0 / 1000 {
        0 => size.0.to_string(),
        thousands => format!("{},{:03}", grouped(Bytes(thousands)), size.0 % 1000),
    }
}

impl Allocator for Cupy {
    fn alloc(
        &mut self,
        device: &mut dyn Device,
        request: Request,
    ) -> Result<Allocation, AllocError> {
        let Some(size) = rounded(request, STEP)? else { return Ok(Allocation::NULL) };
        let arena = request.stream.0 as ListId;
        let chunk = self.lookup(device, arena, size).or_else(|| self.grow(device, arena, size));
        let chunk = chunk.ok_or_else(|| self.failure(size))?;
        Ok(self.chunks.take(chunk, size, request))
    }

    fn free(&mut self, _: &mut dyn Device, allocation: Allocation, request: Request) {
        self.chunks.give_back(allocation, request, request.stream.0 as ListId);
    }

    fn features(&self) -> Features {
        Features { streams: true, empty_cache: true, merges: true, ..Features::default() }
    }

    fn empty_cache(&mut self, device: &mut dyn Device, _: Option<PoolId>) {
        self.chunks.release_idle_regions(device);
    }

    fn counters(&self) -> Counters {
        self.chunks.counters().with(Counter::Retries, self.retries)
    }

    fn layout(&self) -> Option<Vec<Segment>> {
        Some(self.chunks.layout())
    }
}
