//! The offset-allocator crate as a subject: a sub-allocator over one range that it takes at the first request.

use allocheck_model::{Address, AllocError, Allocation, Allocator, Bytes, Device, Request, Setup};
use rustc_hash::FxHashMap;

/// The crate counts in 32 bits, so it is given units of this many bytes.
const UNIT: u64 = 256;

/// The crate's own default.
const USUAL_NODES: u32 = 128 * 1024;

/// The one adapter, which is both checked and timed.
pub(crate) struct OffsetAllocator {
    size: Bytes,
    base: Address,
    /// How many blocks, live or free, the crate makes room for.
    pub nodes: u32,
    heap: Option<offset_allocator::Allocator>,
    /// The crate's handle cannot be taken apart, so for a caller that cannot keep it, it is kept here.
    handles: FxHashMap<Address, offset_allocator::Allocation>,
}

impl OffsetAllocator {
    pub fn new(setup: &Setup) -> OffsetAllocator {
        let size =
            setup.device.capacity.min(Bytes(UNIT * u64::from(u32::MAX))).down(setup.device.page);
        let (base, heap, handles) = Default::default();
        OffsetAllocator { size, base, nodes: USUAL_NODES, heap, handles }
    }

    /// The crate's own answer to a request for at least one byte.
    #[inline(always)]
    pub fn allocate(
        &mut self,
        device: &mut dyn Device,
        size: Bytes,
    ) -> Option<offset_allocator::Allocation> {
        let heap = match &mut self.heap {
            Some(heap) => heap,
            None => self.take_range(device)?,
        };
        heap.allocate(size.0.div_ceil(UNIT).try_into().ok()?)
    }

    #[inline(always)]
    pub fn release(&mut self, handle: offset_allocator::Allocation) {
        if let Some(heap) = &mut self.heap {
            heap.free(handle);
        }
    }

    #[cold]
    fn take_range(&mut self, device: &mut dyn Device) -> Option<&mut offset_allocator::Allocator> {
        self.base = (self.size > Bytes::ZERO).then(|| device.malloc(self.size))?.ok()?;
        let units = (self.size.0 / UNIT) as u32;
        Some(self.heap.insert(offset_allocator::Allocator::with_max_allocs(units, self.nodes)))
    }
}

impl Allocator for OffsetAllocator {
    fn alloc(
        &mut self,
        device: &mut dyn Device,
        request: Request,
    ) -> Result<Allocation, AllocError> {
        if request.size == Bytes::ZERO {
            return Ok(Allocation::NULL);
        }
        if request.size >= Request::TOO_LARGE {
            return Err(AllocError::OUT_OF_MEMORY);
        }
        let handle = self.allocate(device, request.size).ok_or(AllocError::OUT_OF_MEMORY)?;
        let address = self.base + Bytes(UNIT) * handle.offset.into();
        self.handles.insert(address, handle);
        Ok(Allocation::new(address, request.size.up(Bytes(UNIT)), 0))
    }

    fn free(&mut self, _: &mut dyn Device, block: Allocation, _: Request) {
        if let Some(handle) = self.handles.remove(&block.address) {
            self.release(handle);
        }
    }
}
