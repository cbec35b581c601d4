//! The offset-allocator crate as a subject: a sub-allocator over one range that it takes at the first request.

use allocheck_model::{Address, AllocError, Allocation, Allocator, Bytes, Device, Request, Setup};
use rustc_hash::FxHashMap;

/// The crate counts in 32 bits, so it is given units of this many bytes.
const UNIT: u64 = 256;

pub(super) struct OffsetAllocator {
    size: Bytes,
    base: Address,
    heap: Option<offset_allocator::Allocator>,
    /// The crate's handle cannot be taken apart, so it is kept here.
    handles: FxHashMap<Address, offset_allocator::Allocation>,
}

impl OffsetAllocator {
    pub fn new(setup: &Setup) -> OffsetAllocator {
        let size =
            setup.device.capacity.min(Bytes(UNIT * u64::from(u32::MAX))).down(setup.device.page);
        OffsetAllocator { size, base: Address::NULL, heap: None, handles: FxHashMap::default() }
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
        if self.heap.is_none() && self.size > Bytes::ZERO {
            self.base = device.malloc(self.size)?;
            self.heap = Some(offset_allocator::Allocator::new((self.size.0 / UNIT) as u32));
        }
        let units = u32::try_from(request.size.0.div_ceil(UNIT)).ok().zip(self.heap.as_mut());
        let handle = units
            .and_then(|(units, heap)| heap.allocate(units))
            .ok_or(AllocError::OUT_OF_MEMORY)?;
        let address = self.base + Bytes(UNIT) * handle.offset.into();
        self.handles.insert(address, handle);
        Ok(Allocation::new(address, request.size.up(Bytes(UNIT)), 0))
    }

    fn free(&mut self, _: &mut dyn Device, block: Allocation, _: Request) {
        if let Some((handle, heap)) = self.handles.remove(&block.address).zip(self.heap.as_mut()) {
            heap.free(handle);
        }
    }
}
