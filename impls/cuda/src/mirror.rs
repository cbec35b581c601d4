//! A device that makes each call on the GPU and on the simulated device.
//!
//! The GPU gives the addresses, and may refuse. The simulated device keeps the share of memory, the
//! injected refusals and the streams' progress, so a case goes the same way on any GPU; and it is what
//! the checks read. A call that it rejects does not stay on the GPU.

use allocheck_model::{
    Address, Bytes, Device, DriverError, Event, MemoryInfo, PageHandle, PageHandles, ShimReport,
    Span, StreamId,
};

use crate::Card;

const PAGE: Bytes = Bytes::mib(2);

pub(crate) struct Mirror<'a> {
    pub card: &'a mut Card,
    pub simulated: &'a mut dyn Device,
}

type Result<T> = std::result::Result<T, DriverError>;

impl Mirror<'_> {
    /// Asks the GPU, unless `size` is beyond the share, and then the simulated device with the GPU's answer.
    fn obtain<R: Copy, T>(
        &mut self,
        size: Bytes,
        real: impl FnOnce(&mut Card) -> Result<R>,
        address: impl FnOnce(R) -> Address,
        simulated: impl FnOnce(&mut dyn Device) -> Result<T>,
        undo: impl FnOnce(&mut Card, R) -> Result<()>,
    ) -> Result<(R, T)> {
        let has_room = size <= self.simulated.memory_info().free;
        let got = if has_room { real(self.card) } else { Err(DriverError::OutOfMemory) };
        self.simulated.dictate(got.ok().map(address));
        match (got, simulated(self.simulated)) {
            (Ok(got), Ok(answer)) => Ok((got, answer)),
            (Ok(got), Err(error)) => {
                self.card.with_all_work_done(|card| undo(card, got));
                Err(error)
            }
            (Err(error), answer) => answer.and(Err(error)),
        }
    }

    /// What the simulated device has let through, the GPU must take.
    fn also(&mut self, real: impl FnOnce(&mut Card) -> Result<()>) -> Result<()> {
        let result = real(self.card);
        self.card.note(result);
        Ok(())
    }

    /// The same, for a call that takes memory away from under the reads.
    fn once_idle(&mut self, real: impl FnOnce(&mut Card) -> Result<()>) -> Result<()> {
        self.card.with_all_work_done(real);
        Ok(())
    }

    /// Lets the GPU's stream get as far as the simulated one has, and holds the real event to that.
    fn catch_up(&mut self, event: Event) -> Result<()> {
        let Some(&(stream, real)) = self.card.events.get(&event.0) else { return Ok(()) };
        self.also(|card| {
            card.patterns.run(&mut card.device, stream)?;
            card.device.wait_stream(stream)?;
            card.device.event_finished(real)?.then_some(()).ok_or(DriverError::Unknown)
        })
    }

    fn pages(&mut self) -> Result<&mut dyn PageHandles> {
        self.simulated.page_handles().ok_or(DriverError::NotSupported)
    }
}

impl Device for Mirror<'_> {
    fn malloc(&mut self, size: Bytes) -> Result<Address> {
        // Whole pages, so that how the driver packs small allocations need not be followed.
        let real = |card: &mut Card| card.device.malloc(size.up(PAGE));
        let undo = |card: &mut Card, address| card.device.free(address);
        Ok(self.obtain(size, real, |address| address, |device| device.malloc(size), undo)?.1)
    }

    fn free(&mut self, address: Address) -> Result<()> {
        self.simulated.free(address)?;
        self.once_idle(|card| card.device.free(address))
    }

    fn reserve(&mut self, size: Bytes) -> Result<Address> {
        let real = |card: &mut Card| card.device.reserve(size);
        let undo = |card: &mut Card, address| card.device.unreserve(Span::new(address, size));
        Ok(self
            .obtain(Bytes::ZERO, real, |address| address, |device| device.reserve(size), undo)?
            .1)
    }

    fn unreserve(&mut self, span: Span) -> Result<()> {
        self.simulated.unreserve(span)?;
        self.once_idle(|card| card.device.unreserve(span))
    }

    fn map(&mut self, span: Span, page: Bytes) -> Result<()> {
        let real = |card: &mut Card| card.device.map(span, page);
        let undo = |card: &mut Card, ()| card.device.unmap(span);
        self.obtain(span.size, real, |()| span.address, |device| device.map(span, page), undo)
            .map(drop)
    }

    fn unmap(&mut self, span: Span) -> Result<()> {
        self.simulated.unmap(span)?;
        self.once_idle(|card| card.device.unmap(span))
    }

    fn record_event(&mut self, stream: StreamId) -> Result<Event> {
        let event = self.simulated.record_event(stream)?;
        self.also(|card| {
            card.device
                .record_event(stream)
                .map(|real| _ = card.events.insert(event.0, (stream, real)))
        })?;
        Ok(event)
    }

    fn event_finished(&mut self, event: Event) -> Result<bool> {
        let finished = self.simulated.event_finished(event)?;
        if finished { self.catch_up(event).map(|()| true) } else { Ok(false) }
    }

    fn wait_event(&mut self, event: Event) -> Result<()> {
        self.simulated.wait_event(event)?;
        self.catch_up(event)
    }

    fn drop_event(&mut self, event: Event) {
        if let Some((_, real)) = self.card.events.remove(&event.0) {
            self.card.device.drop_event(real);
        }
    }

    fn stream_wait_event(&mut self, stream: StreamId, event: Event) -> Result<()> {
        self.simulated.stream_wait_event(stream, event)?;
        self.catch_up(event)
    }

    fn wait_stream(&mut self, stream: StreamId) -> Result<()> {
        self.simulated.wait_stream(stream)?;
        self.also(|card| card.patterns.run(&mut card.device, stream))
    }

    fn stream_finished(&mut self, stream: StreamId) -> Result<bool> {
        let finished = self.simulated.stream_finished(stream)?;
        self.also(
            |card| if finished { card.patterns.run(&mut card.device, stream) } else { Ok(()) },
        )?;
        Ok(finished)
    }

    fn wait_all(&mut self) -> Result<()> {
        self.simulated.wait_all()?;
        self.once_idle(|_| Ok(()))
    }

    fn memory_info(&mut self) -> MemoryInfo {
        self.simulated.memory_info()
    }

    fn report(&mut self, report: ShimReport) {
        self.simulated.report(report);
    }

    fn is_mapped(&mut self, span: Span) -> bool {
        self.simulated.is_mapped(span)
    }

    fn page_handles(&mut self) -> Option<&mut dyn PageHandles> {
        Some(self)
    }
}

impl PageHandles for Mirror<'_> {
    fn create(&mut self, size: Bytes) -> Result<PageHandle> {
        let real = |card: &mut Card| card.device.create(size);
        let simulated = |device: &mut dyn Device| {
            device.page_handles().ok_or(DriverError::NotSupported)?.create(size)
        };
        let undo = |card: &mut Card, handle| card.device.release(handle);
        let (real, handle) = self.obtain(size, real, |_| Address::NULL, simulated, undo)?;
        self.card.handles.insert(handle, real);
        Ok(handle)
    }

    fn release(&mut self, handle: PageHandle) -> Result<()> {
        self.pages()?.release(handle)?;
        self.also(|card| {
            card.device.release(card.handles.remove(&handle).ok_or(DriverError::InvalidValue)?)
        })
    }

    fn map_handle(&mut self, span: Span, handle: PageHandle) -> Result<()> {
        self.pages()?.map_handle(span, handle)?;
        self.also(|card| {
            card.device
                .map_handle(span, *card.handles.get(&handle).ok_or(DriverError::InvalidValue)?)
        })
    }

    fn set_access(&mut self, span: Span) -> Result<()> {
        self.pages()?.set_access(span)?;
        self.also(|card| card.device.set_access(span))
    }
}
