//! The model's device in lockstep. It gives the model the very answers that the subject got.

use allocheck_model::sim::{SimDevice, StreamOp, Streams};
use allocheck_model::{
    Action, Address, Bytes, Device, DriverCall, DriverError, Event, MemoryInfo, Span, StreamId,
};

/// Where the model's range goes if the subject obtained none. The op has diverged by then.
const NOWHERE: Address = Address(0xe000_0000_0000_0000);

pub(super) struct ReplayDevice<'a> {
    pub original: &'a SimDevice,
    /// The subject's calls that the model has yet to get to.
    pub answers: std::slice::Iter<'a, DriverCall>,
    /// The model's own calls.
    pub calls: &'a mut Vec<DriverCall>,
    /// The model waits for its own streams, so that a wait that only one side makes shows.
    pub streams: &'a mut Streams,
}

impl ReplayDevice<'_> {
    fn obtain(
        &mut self,
        action: Action,
        at: Option<Address>,
        size: Bytes,
    ) -> Result<Address, DriverError> {
        let answer = self.answers.find(|call| !call.action.releases());
        if answer.is_some_and(|call| call.action == Action::Refused) {
            let size = if action == Action::SegmentAlloc { size } else { Bytes::ZERO };
            self.log(Action::Refused, Span::new(Address::NULL, size))?;
            return Err(DriverError::OutOfMemory);
        }
        let address = at.or(answer.map(|call| call.span.address)).unwrap_or(NOWHERE);
        self.log(action, Span::new(address, size)).map(|()| address)
    }

    fn log(&mut self, action: Action, span: Span) -> Result<(), DriverError> {
        DriverCall::log(self.calls, action, span);
        Ok(())
    }
}

impl Device for ReplayDevice<'_> {
    fn malloc(&mut self, size: Bytes) -> Result<Address, DriverError> {
        self.obtain(Action::SegmentAlloc, None, size)
    }

    /// The call names no size, so none is logged or compared.
    fn free(&mut self, address: Address) -> Result<(), DriverError> {
        self.streams.finish_all();
        self.log(Action::SegmentFree, Span::new(address, Bytes::ZERO))
    }

    fn reserve(&mut self, size: Bytes) -> Result<Address, DriverError> {
        self.obtain(Action::Reserve, None, size)
    }

    fn unreserve(&mut self, span: Span) -> Result<(), DriverError> {
        self.log(Action::Unreserve, span)
    }

    fn map(&mut self, span: Span, _: Bytes) -> Result<(), DriverError> {
        self.obtain(Action::SegmentMap, Some(span.address), span.size).map(drop)
    }

    fn unmap(&mut self, span: Span) -> Result<(), DriverError> {
        self.log(Action::SegmentUnmap, span)
    }

    fn record_event(&mut self, stream: StreamId) -> Result<Event, DriverError> {
        Ok(self.streams.record(stream))
    }

    fn event_finished(&mut self, event: Event) -> Result<bool, DriverError> {
        Ok(self.streams.is_finished(event))
    }

    fn wait_event(&mut self, event: Event) -> Result<(), DriverError> {
        self.streams.finish_to(event);
        Ok(())
    }

    fn stream_wait_event(&mut self, stream: StreamId, event: Event) -> Result<(), DriverError> {
        self.streams.order_after(stream, event);
        Ok(())
    }

    fn wait_stream(&mut self, stream: StreamId) -> Result<(), DriverError> {
        self.streams.apply(StreamOp::Done, stream);
        Ok(())
    }

    fn stream_finished(&mut self, stream: StreamId) -> Result<bool, DriverError> {
        Ok(self.streams.is_done(stream))
    }

    fn wait_all(&mut self) -> Result<(), DriverError> {
        self.streams.finish_all();
        Ok(())
    }

    fn recorded_address(&self) -> Option<Address> {
        self.original.recorded_address()
    }

    fn memory_info(&mut self) -> MemoryInfo {
        self.original.ledger().memory_info()
    }
}
