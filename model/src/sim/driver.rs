//! The simulated driver's entry points: what each call checks, answers and logs.

use super::{Call, EndlessCalls, Heartbeat, Misuse, Region, SimDevice, StreamOp};
use crate::{
    Action, Address, Bytes, Device, DriverCall, DriverError, Event, MemoryInfo, PageHandle,
    PageHandles, ShimReport, Span, StreamId,
};

/// The most driver calls that one op may make before it counts as endless.
const CALLS_PER_OP: u32 = 20_000_000;

/// How many more calls a futile one counts as: a refusal, or the free of what was just obtained. Mapping
/// page by page takes many calls, but few of those.
const FUTILE_WEIGHT: u32 = 100;

/// What the driver's allocations are multiples of.
const MALLOC_ALIGNMENT: Bytes = Bytes(512);

impl SimDevice {
    /// Counts a call, and refuses it if a refusal is due.
    fn enter(&mut self, call: Call) -> Result<(), DriverError> {
        self.seen.count += 1;
        if self.seen.count > CALLS_PER_OP {
            std::panic::panic_any(EndlessCalls);
        }
        if !self.faults.refuses(call) {
            return Ok(());
        }
        self.seen.injected = true;
        Err(if call.obtains() { DriverError::OutOfMemory } else { DriverError::Unknown })
    }

    /// The same for a call on an event. A wait for one that is made up would finish work yet to come.
    fn enter_with(&mut self, call: Call, event: Event) -> Result<(), DriverError> {
        if !self.streams.knows(event) {
            return self
                .illegal(DriverError::InvalidValue, "an event that was never recorded".into());
        }
        if Heartbeat::is_watched() && self.seen.events.insert(event.0) {
            Heartbeat::beat();
        }
        self.enter(call)
    }

    fn illegal<T>(&mut self, error: DriverError, what: String) -> Result<T, DriverError> {
        self.seen.misuse.get_or_insert_with(|| Misuse::Illegal(format!("{what}: {error}")));
        Err(error)
    }

    fn log(&mut self, action: Action, span: Span) {
        DriverCall::log(&mut self.seen.calls, action, span);
        self.script.advance(action);
        if action != Action::Refused {
            Heartbeat::beat();
        }
    }

    /// Passes on the result of a call for memory or addresses, and logs it if it is a refusal.
    fn obtained<T>(&mut self, size: Bytes, got: Result<T, DriverError>) -> Result<T, DriverError> {
        self.seen.count += FUTILE_WEIGHT * u32::from(got.is_err());
        got.inspect_err(|_| self.log(Action::Refused, Span::new(Address::NULL, size)))
    }

    fn take_memory(&mut self, size: Bytes) -> Result<Address, DriverError> {
        self.enter(Call::Malloc)?;
        let wanted = self.script.answer(Action::SegmentAlloc, size)?;
        if self.shares_a_page(size) && self.script.dictated() == Ok(None) {
            return self.take_shared(size.up(MALLOC_ALIGNMENT), wanted);
        }
        self.take_pages(size, wanted)
    }

    fn take_pages(&mut self, size: Bytes, wanted: Option<Address>) -> Result<Address, DriverError> {
        if size > self.ledger.free() {
            return Err(DriverError::OutOfMemory);
        }
        let size = size.up(self.page);
        self.ledger.charge(size)?;
        self.space.take(size, wanted).inspect_err(|_| self.ledger.refund(size))
    }

    /// The real driver packs allocations of up to half a page into shared pages.
    fn shares_a_page(&self, size: Bytes) -> bool {
        size.0 <= self.page.0 / 2
    }

    fn take_shared(
        &mut self,
        size: Bytes,
        wanted: Option<Address>,
    ) -> Result<Address, DriverError> {
        if size > self.shared_room.size {
            self.shared_room = Span::new(self.take_pages(self.page, wanted)?, self.page);
        }
        let address = self.shared_room.address;
        self.shared_room = Span::between(address + size, self.shared_room.end());
        *self.shared_pages.entry(self.page_of(address)).or_default() += 1;
        Ok(address)
    }

    fn page_of(&self, address: Address) -> Address {
        Address(Bytes(address.0).down(self.page).0)
    }

    fn return_memory(&mut self, span: Span) {
        let page = self.page_of(span.address);
        if let Some(sharers) = self.shared_pages.get_mut(&page) {
            *sharers -= 1;
            if *sharers > 0 {
                return;
            }
            self.shared_pages.remove(&page);
            if self.page_of(self.shared_room.address) == page {
                self.shared_room = Span::default();
            }
        }
        self.ledger.refund(span.size.up(self.page));
        self.space.give_back(page);
    }

    /// Whether `span` is whole pages of one reservation.
    fn in_reservation(&self, span: Span) -> bool {
        let whole_pages =
            span.address.is_aligned(self.page) && span.size.down(self.page) == span.size;
        let region = self.region_at(span.address);
        whole_pages
            && span.size > Bytes::ZERO
            && region.is_some_and(|region| region.reservation && region.span.contains(span))
    }
}

impl Device for SimDevice {
    fn malloc(&mut self, size: Bytes) -> Result<Address, DriverError> {
        if size == Bytes::ZERO {
            return self.illegal(DriverError::InvalidValue, "an allocation of no bytes".into());
        }
        let taken = self.take_memory(size);
        let span = Span::new(self.obtained(size, taken)?, size);
        self.regions.insert(span.address, Region { span, reservation: false });
        self.malloced += size;
        self.log(Action::SegmentAlloc, span);
        Ok(span.address)
    }

    fn free(&mut self, address: Address) -> Result<(), DriverError> {
        if address == Address::NULL {
            return Ok(());
        }
        let Some(&Region { span, reservation: false }) = self.regions.get(&address) else {
            let what = format!("cudaFree of {address}, which is not a live result of cudaMalloc");
            return self.illegal(DriverError::InvalidValue, what);
        };
        self.enter(Call::Free)?;
        if self.seen.calls.last() == Some(&DriverCall { action: Action::SegmentAlloc, span }) {
            self.seen.count += FUTILE_WEIGHT;
        }
        self.streams.finish_all();
        self.regions.remove(&address);
        self.malloced -= span.size;
        self.return_memory(span);
        self.log(Action::SegmentFree, span);
        Ok(())
    }

    fn reserve(&mut self, size: Bytes) -> Result<Address, DriverError> {
        if size == Bytes::ZERO || size.down(self.page) != size {
            let what = format!("a reservation of {size}, which is not whole pages");
            return self.illegal(DriverError::InvalidValue, what);
        }
        let wanted = self.script.reservation();
        let taken = self.enter(Call::Reserve).and_then(|()| self.space.take(size, wanted?));
        let span = Span::new(self.obtained(Bytes::ZERO, taken)?, size);
        self.regions.insert(span.address, Region { span, reservation: true });
        self.log(Action::Reserve, span);
        Ok(span.address)
    }

    fn unreserve(&mut self, span: Span) -> Result<(), DriverError> {
        let reserved = self.regions.get(&span.address) == Some(&Region { span, reservation: true });
        if !reserved || self.pages.any_mapped(span) {
            let what = format!("cuMemAddressFree of {span}, which is not an unmapped reservation");
            return self.illegal(DriverError::InvalidValue, what);
        }
        self.enter(Call::Unreserve)?;
        self.regions.remove(&span.address);
        self.space.give_back(span.address);
        self.log(Action::Unreserve, span);
        Ok(())
    }

    fn map(&mut self, span: Span, page: Bytes) -> Result<(), DriverError> {
        let whole_pages = page > Bytes::ZERO && page.down(self.page) == page;
        if !whole_pages || !self.in_reservation(span) || self.pages.any_mapped(span) {
            let what = format!("a mapping of {span}, which is not unmapped pages of a reservation");
            return self.illegal(DriverError::InvalidValue, what);
        }
        let steps = [Call::Create, Call::Map, Call::SetAccess];
        let charged = steps.into_iter().try_for_each(|call| self.enter(call)).and_then(|()| {
            self.script.answer(Action::SegmentMap, span.size)?;
            self.ledger.charge(span.size)
        });
        self.obtained(Bytes::ZERO, charged)?;
        self.pages.map_pooled(span);
        self.log(Action::SegmentMap, span);
        Ok(())
    }

    fn unmap(&mut self, span: Span) -> Result<(), DriverError> {
        if !self.in_reservation(span) || self.pages.cuts_a_handle(span) {
            let what = format!("cuMemUnmap of {span}, which is not whole mappings");
            return self.illegal(DriverError::InvalidValue, what);
        }
        self.enter(Call::Unmap)?;
        if let Some(stream) = self.work.unordered(&self.streams, None, span) {
            self.seen.misuse.get_or_insert(Misuse::EarlyUnmap(span, stream));
        }
        // A mapping is logged once it is usable, so undoing one that never was is not logged either.
        let was_logged = self.pages.any_usable(span);
        self.ledger.refund(self.pages.unmap(span));
        if was_logged {
            self.log(Action::SegmentUnmap, span);
        }
        Ok(())
    }

    fn record_event(&mut self, stream: StreamId) -> Result<Event, DriverError> {
        self.enter(Call::RecordEvent)?;
        Heartbeat::beat();
        Ok(self.streams.record(stream))
    }

    fn event_finished(&mut self, event: Event) -> Result<bool, DriverError> {
        self.enter_with(Call::QueryEvent, event).map(|()| self.streams.is_finished(event))
    }

    fn wait_event(&mut self, event: Event) -> Result<(), DriverError> {
        self.enter_with(Call::Wait, event).map(|()| self.streams.finish_to(event))
    }

    fn stream_wait_event(&mut self, stream: StreamId, event: Event) -> Result<(), DriverError> {
        self.enter_with(Call::Wait, event).map(|()| self.streams.order_after(stream, event))
    }

    fn wait_stream(&mut self, stream: StreamId) -> Result<(), DriverError> {
        self.enter(Call::Wait).map(|()| self.streams.apply(StreamOp::Done, stream))
    }

    fn stream_finished(&mut self, stream: StreamId) -> Result<bool, DriverError> {
        self.enter(Call::QueryEvent).map(|()| self.streams.is_done(stream))
    }

    fn wait_all(&mut self) -> Result<(), DriverError> {
        self.enter(Call::Wait).map(|()| self.streams.finish_all())
    }

    fn memory_info(&mut self) -> MemoryInfo {
        self.ledger.memory_info()
    }

    fn recorded_address(&self) -> Option<Address> {
        self.script.block
    }

    fn dictate(&mut self, answer: Option<Address>) {
        self.script.dictate(answer);
    }

    fn report(&mut self, report: ShimReport) {
        match report {
            ShimReport::Illegal(what) => {
                _ = self.illegal::<()>(DriverError::InvalidValue, what.into());
            }
            ShimReport::AsyncFree => self.hides_stream_order = true,
        }
    }

    fn is_mapped(&mut self, span: Span) -> bool {
        self.backs(span)
    }

    fn page_handles(&mut self) -> Option<&mut dyn PageHandles> {
        Some(self)
    }
}

impl PageHandles for SimDevice {
    fn create(&mut self, size: Bytes) -> Result<PageHandle, DriverError> {
        if size == Bytes::ZERO || size.down(self.page) != size {
            let what = format!("cuMemCreate of {size}, which is not whole pages");
            return self.illegal(DriverError::InvalidValue, what);
        }
        let charged = self
            .enter(Call::Create)
            .and(self.script.dictated())
            .and_then(|_| self.ledger.charge(size));
        self.obtained(Bytes::ZERO, charged)?;
        Heartbeat::beat();
        Ok(self.pages.create(size))
    }

    fn release(&mut self, handle: PageHandle) -> Result<(), DriverError> {
        if self.pages.size_of(handle).is_none() {
            let what = "cuMemRelease of a handle that is not held".into();
            return self.illegal(DriverError::InvalidValue, what);
        }
        self.enter(Call::Release)?;
        self.ledger.refund(self.pages.release(handle));
        Heartbeat::beat();
        Ok(())
    }

    fn map_handle(&mut self, span: Span, handle: PageHandle) -> Result<(), DriverError> {
        let vacant = self.in_reservation(span) && !self.pages.any_mapped(span);
        let Some(size) = self.pages.size_of(handle).filter(|_| vacant) else {
            let what = format!("cuMemMap of {span}, which needs unmapped pages and a held handle");
            return self.illegal(DriverError::InvalidValue, what);
        };
        if size != span.size {
            let what = format!("cuMemMap of {} with a handle of {size}", span.size);
            return self.illegal(DriverError::NotSupported, what);
        }
        let entered = self.enter(Call::Map);
        self.obtained(Bytes::ZERO, entered)?;
        self.pages.map_handle(span, handle);
        Heartbeat::beat();
        Ok(())
    }

    fn set_access(&mut self, span: Span) -> Result<(), DriverError> {
        if !self.in_reservation(span) || !self.pages.all_mapped(span) {
            let what = format!("cuMemSetAccess on {span}, which is not mapped");
            return self.illegal(DriverError::InvalidValue, what);
        }
        let entered = self.enter(Call::SetAccess);
        self.obtained(Bytes::ZERO, entered)?;
        if self.pages.allow_access(span) {
            self.log(Action::SegmentMap, span);
        }
        Ok(())
    }
}
