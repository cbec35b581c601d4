//! A device that is another device with something done around each call.

use crate::{
    Address, Bytes, Device, DriverError, Event, MemoryInfo, PageHandle, PageHandles, ShimReport,
    Span, StreamId,
};

/// Whatever implements this is a [`Device`] that forwards every call, say under a lock or a timer.
pub trait DeviceWrapper {
    /// Makes one call of the device inside.
    fn around<T>(&mut self, call: impl FnOnce(&mut dyn Device) -> T) -> T;
}

macro_rules! forward {
    (|$device:ident| $inner:expr; $($name:ident($($argument:ident: $type:ty),*) -> $result:ty;)*) => {$(
        fn $name(&mut self, $($argument: $type),*) -> $result {
            self.around(|$device| $inner.$name($($argument),*))
        }
    )*};
}

impl<W: DeviceWrapper> Device for W {
    forward! {
        |device| device;
        malloc(size: Bytes) -> Result<Address, DriverError>;
        free(address: Address) -> Result<(), DriverError>;
        reserve(size: Bytes) -> Result<Address, DriverError>;
        unreserve(span: Span) -> Result<(), DriverError>;
        map(span: Span, page: Bytes) -> Result<(), DriverError>;
        unmap(span: Span) -> Result<(), DriverError>;
        record_event(stream: StreamId) -> Result<Event, DriverError>;
        event_finished(event: Event) -> Result<bool, DriverError>;
        wait_event(event: Event) -> Result<(), DriverError>;
        drop_event(event: Event) -> ();
        stream_wait_event(stream: StreamId, event: Event) -> Result<(), DriverError>;
        wait_stream(stream: StreamId) -> Result<(), DriverError>;
        stream_finished(stream: StreamId) -> Result<bool, DriverError>;
        wait_all() -> Result<(), DriverError>;
        memory_info() -> MemoryInfo;
        report(report: ShimReport) -> ();
        is_mapped(span: Span) -> bool;
    }

    fn page_handles(&mut self) -> Option<&mut dyn PageHandles> {
        Some(self)
    }
}

impl<W: DeviceWrapper> PageHandles for W {
    forward! {
        |device| device.page_handles().ok_or(DriverError::NotSupported)?;
        create(size: Bytes) -> Result<PageHandle, DriverError>;
        release(handle: PageHandle) -> Result<(), DriverError>;
        map_handle(span: Span, handle: PageHandle) -> Result<(), DriverError>;
        set_access(span: Span) -> Result<(), DriverError>;
    }
}
