//! The driver's calls on a real GPU.

use std::collections::{BTreeMap, BTreeSet};
use std::ptr::null_mut;

use allocheck_model::{
    Address, Bytes, Device, DriverError, Event, MemoryInfo, PageHandle, PageHandles, Span, StreamId,
};
use cudarc::driver::sys::{self, CUevent, CUresult, CUstream};

use crate::NoGpu;
use crate::context::{Context, check, driver};

/// One GPU. Whatever is still held through it goes back to the driver when it is dropped.
#[derive(Debug)]
pub struct CudaDevice {
    pub(crate) context: Context,
    gpu: u32,
    /// Handles by stream number. They are kept as numbers, so that the device can change threads.
    streams: Vec<usize>,
    own_streams: Vec<usize>,
    /// Handles by event number.
    events: Vec<usize>,
    spare_events: Vec<Event>,
    allocations: BTreeMap<Address, Bytes>,
    reservations: BTreeSet<Span>,
    mappings: BTreeMap<Address, Bytes>,
    handles: BTreeSet<u64>,
}

impl CudaDevice {
    /// The GPU with this index.
    pub fn open(gpu: u32) -> Result<CudaDevice, NoGpu> {
        let (streams, own_streams, events, spare_events) = Default::default();
        let (allocations, reservations, mappings, handles) = Default::default();
        let context = Context::open(gpu)?;
        Ok(CudaDevice {
            context,
            gpu,
            streams,
            own_streams,
            events,
            spare_events,
            allocations,
            reservations,
            mappings,
            handles,
        })
    }

    /// The GPU's name.
    pub fn name(&self) -> String {
        self.context.name()
    }

    /// The number of a stream that someone else made, which is the next one if it is new. A device is
    /// given either such streams or bare numbers, for which it makes its own.
    ///
    /// # Safety
    /// `handle` must be a `CUstream` that is valid whenever its number is used.
    #[inline]
    pub unsafe fn adopt_stream(&mut self, handle: usize) -> StreamId {
        let known = self.streams.iter().position(|known| *known == handle);
        StreamId(known.unwrap_or_else(|| {
            self.streams.push(handle);
            self.streams.len() - 1
        }) as u32)
    }

    /// Whether work on a stream is being captured into a graph.
    pub fn is_capturing(&mut self, stream: StreamId) -> Result<bool, DriverError> {
        let (stream, mut status) =
            (self.stream(stream)?, sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE);
        check(driver!(self.context, cuStreamIsCapturing(stream, &mut status)))?;
        Ok(status != sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE)
    }

    /// Whether there is memory at an address that was not obtained through this device.
    pub fn is_anothers(&self, address: Address) -> bool {
        let allocations = self.allocations.iter().map(|(start, size)| Span::new(*start, *size));
        let mut own = allocations.chain(self.reservations.iter().copied());
        let (attribute, mut kind) =
            (sys::CUpointer_attribute::CU_POINTER_ATTRIBUTE_MEMORY_TYPE, 0u32);
        let found = driver!(
            self.context,
            cuPointerGetAttribute((&raw mut kind).cast(), attribute, address.0)
        );
        check(found).is_ok() && !own.any(|span| span.contains(Span::new(address, Bytes(1))))
    }

    pub(crate) fn stream(&mut self, id: StreamId) -> Result<CUstream, DriverError> {
        while self.streams.len() <= id.0 as usize {
            let mut stream = null_mut();
            check(driver!(
                self.context,
                cuStreamCreate(&mut stream, sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32)
            ))?;
            self.streams.push(stream as usize);
            self.own_streams.push(stream as usize);
        }
        Ok(self.streams[id.0 as usize] as CUstream)
    }

    fn event(&self, event: Event) -> Result<CUevent, DriverError> {
        let handle = self.events.get(event.0 as usize).ok_or(DriverError::InvalidValue)?;
        Ok(*handle as CUevent)
    }

    fn held_pages(&self, handle: PageHandle) -> Result<u64, DriverError> {
        self.handles.get(&handle.0).copied().ok_or(DriverError::InvalidValue)
    }

    fn location(&self) -> sys::CUmemLocation {
        sys::CUmemLocation {
            type_: sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE,
            id: self.context.device,
        }
    }

    /// One page, whose handle is let go at once: the memory then lasts exactly as long as the mapping.
    fn map_page(&mut self, page: Span) -> Result<(), DriverError> {
        let handle = self.create(page.size)?;
        let mapped = self.map_handle(page, handle);
        self.release(handle).and(mapped)
    }

    /// Gives back all memory and addresses, once all work has finished. It keeps streams and events.
    pub fn give_everything_back(&mut self) {
        // A refusal leaves nothing more to try, and the driver takes it all when the process ends.
        let _ = self.wait_all();
        for (address, size) in self.mappings.clone() {
            let _ = self.unmap(Span::new(address, size));
        }
        self.handles.clone().into_iter().for_each(|handle| _ = self.release(PageHandle(handle)));
        self.reservations.clone().into_iter().for_each(|span| _ = self.unreserve(span));
        self.allocations.clone().into_keys().for_each(|address| _ = self.free(address));
        self.spare_events = (0..self.events.len() as u64).map(Event).collect();
    }
}

fn has_finished(result: CUresult) -> Result<bool, DriverError> {
    if result == CUresult::CUDA_ERROR_NOT_READY { Ok(false) } else { check(result).map(|()| true) }
}

impl Device for CudaDevice {
    fn malloc(&mut self, size: Bytes) -> Result<Address, DriverError> {
        let mut address = Address::NULL;
        check(driver!(self.context, cuMemAlloc_v2(&mut address.0, size.0 as usize)))?;
        self.allocations.insert(address, size);
        Ok(address)
    }

    fn free(&mut self, address: Address) -> Result<(), DriverError> {
        // The driver only says that it may wait.
        self.wait_all()?;
        check(driver!(self.context, cuMemFree_v2(address.0)))
            .map(|()| _ = self.allocations.remove(&address))
    }

    fn reserve(&mut self, size: Bytes) -> Result<Address, DriverError> {
        let mut address = Address::NULL;
        check(driver!(
            self.context,
            cuMemAddressReserve(&mut address.0, size.0 as usize, 0, 0, 0)
        ))?;
        self.reservations.insert(Span::new(address, size));
        Ok(address)
    }

    fn unreserve(&mut self, span: Span) -> Result<(), DriverError> {
        check(driver!(self.context, cuMemAddressFree(span.address.0, span.size.0 as usize)))?;
        self.reservations.remove(&span);
        Ok(())
    }

    fn map(&mut self, span: Span, page: Bytes) -> Result<(), DriverError> {
        // Page by page, what cannot fit would take the whole GPU before it failed.
        if span.size > self.memory_info().free {
            let all_at_once = self.create(span.size)?;
            self.release(all_at_once)?;
        }
        let mut mapped = Span::new(span.address, Bytes::ZERO);
        let mut result = Ok(());
        while result.is_ok() && mapped != span {
            let next = Span::new(mapped.end(), page.min(span.size - mapped.size));
            result = self.map_page(next).map(|()| mapped.size += next.size);
        }
        result.and_then(|()| self.set_access(span)).inspect_err(|_| {
            if mapped.size > Bytes::ZERO {
                let _ = self.unmap(mapped);
            }
        })
    }

    fn unmap(&mut self, span: Span) -> Result<(), DriverError> {
        check(driver!(self.context, cuMemUnmap(span.address.0, span.size.0 as usize)))?;
        self.mappings.extract_if(span.address..span.end(), |_, _| true).for_each(drop);
        Ok(())
    }

    fn record_event(&mut self, stream: StreamId) -> Result<Event, DriverError> {
        let stream = self.stream(stream)?;
        if self.spare_events.is_empty() {
            let mut event = null_mut();
            check(driver!(
                self.context,
                cuEventCreate(&mut event, sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32)
            ))?;
            self.spare_events.push(Event(self.events.len() as u64));
            self.events.push(event as usize);
        }
        let event = self.spare_events[self.spare_events.len() - 1];
        let handle = self.event(event)?;
        check(driver!(self.context, cuEventRecord(handle, stream)))?;
        self.spare_events.pop();
        Ok(event)
    }

    fn event_finished(&mut self, event: Event) -> Result<bool, DriverError> {
        let event = self.event(event)?;
        has_finished(driver!(self.context, cuEventQuery(event)))
    }

    fn wait_event(&mut self, event: Event) -> Result<(), DriverError> {
        let event = self.event(event)?;
        check(driver!(self.context, cuEventSynchronize(event)))
    }

    fn drop_event(&mut self, event: Event) {
        if self.event(event).is_ok() {
            self.spare_events.push(event);
        }
    }

    fn stream_wait_event(&mut self, stream: StreamId, event: Event) -> Result<(), DriverError> {
        let (stream, event) = (self.stream(stream)?, self.event(event)?);
        check(driver!(self.context, cuStreamWaitEvent(stream, event, 0)))
    }

    fn wait_stream(&mut self, stream: StreamId) -> Result<(), DriverError> {
        let stream = self.stream(stream)?;
        check(driver!(self.context, cuStreamSynchronize(stream)))
    }

    fn stream_finished(&mut self, stream: StreamId) -> Result<bool, DriverError> {
        let stream = self.stream(stream)?;
        has_finished(driver!(self.context, cuStreamQuery(stream)))
    }

    fn wait_all(&mut self) -> Result<(), DriverError> {
        check(driver!(self.context, cuCtxSynchronize()))
    }

    fn memory_info(&mut self) -> MemoryInfo {
        let (mut free, mut total) = (0, 0);
        // A GPU that cannot say has nothing to give.
        let _ = driver!(self.context, cuMemGetInfo_v2(&mut free, &mut total));
        MemoryInfo {
            gpu: self.gpu,
            total: Bytes(total as u64),
            free: Bytes(free as u64),
            processes: Vec::new(),
        }
    }

    fn page_handles(&mut self) -> Option<&mut dyn PageHandles> {
        Some(self)
    }
}

impl PageHandles for CudaDevice {
    fn create(&mut self, size: Bytes) -> Result<PageHandle, DriverError> {
        let properties = sys::CUmemAllocationProp {
            type_: sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED,
            location: self.location(),
            // SAFETY: zero is a valid value of every field, and asks for nothing special.
            ..unsafe { std::mem::zeroed() }
        };
        let mut handle = 0;
        check(driver!(self.context, cuMemCreate(&mut handle, size.0 as usize, &properties, 0)))?;
        self.handles.insert(handle);
        Ok(PageHandle(handle))
    }

    fn release(&mut self, handle: PageHandle) -> Result<(), DriverError> {
        let handle = self.held_pages(handle)?;
        check(driver!(self.context, cuMemRelease(handle)))
            .map(|()| _ = self.handles.remove(&handle))
    }

    fn map_handle(&mut self, span: Span, handle: PageHandle) -> Result<(), DriverError> {
        let handle = self.held_pages(handle)?;
        check(driver!(self.context, cuMemMap(span.address.0, span.size.0 as usize, 0, handle, 0)))?;
        self.mappings.insert(span.address, span.size);
        Ok(())
    }

    fn set_access(&mut self, span: Span) -> Result<(), DriverError> {
        let flags = sys::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
        let access = sys::CUmemAccessDesc { location: self.location(), flags };
        check(driver!(
            self.context,
            cuMemSetAccess(span.address.0, span.size.0 as usize, &access, 1)
        ))
    }
}

impl Drop for CudaDevice {
    fn drop(&mut self) {
        self.give_everything_back();
        self.events
            .iter()
            .for_each(|event| _ = driver!(self.context, cuEventDestroy_v2(*event as CUevent)));
        self.own_streams
            .iter()
            .for_each(|stream| _ = driver!(self.context, cuStreamDestroy_v2(*stream as CUstream)));
    }
}
