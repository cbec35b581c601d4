//! How the real driver answers, as a suite that any [`Device`] can be held to.
//!
//! The answers are those of an NVIDIA H200 with driver 580. The suite needs about 64 MiB and an
//! otherwise quiet GPU, and gives everything back.

use std::fmt::Debug;

use crate::DriverError::{InvalidValue, NotSupported, OutOfMemory};
use crate::{Address, Bytes, Device, DriverError, GIB, MIB, PageHandles, Span, StreamId};

/// Runs the suite, and returns a line for each answer that is not the real driver's.
pub fn departures(device: &mut dyn Device) -> Vec<String> {
    let mut suite = Suite { device, departures: Vec::new() };
    for part in [Suite::small_allocations, Suite::edge_calls, Suite::virtual_memory, Suite::events]
    {
        let free = suite.free_bytes();
        let result = part(&mut suite);
        suite.expect("a call that must succeed", result, Ok(()));
        let after = suite.free_bytes();
        suite.expect("the free bytes once all is given back", after, free);
    }
    suite.departures
}

struct Suite<'a> {
    device: &'a mut dyn Device,
    departures: Vec<String>,
}

impl Suite<'_> {
    fn expect<T: Debug + PartialEq>(&mut self, what: &str, got: T, real: T) {
        if got != real {
            self.departures.push(format!("{what}: {got:?}, where the real driver gives {real:?}"));
        }
    }

    fn answer<T>(
        &mut self,
        what: &str,
        call: impl FnOnce(&mut dyn Device) -> Result<T, DriverError>,
        real: Result<(), DriverError>,
    ) {
        let got = call(self.device).map(drop);
        self.expect(what, got, real);
    }

    fn free_bytes(&mut self) -> Bytes {
        self.device.memory_info().free
    }

    /// Six in a row: small ones share pages, and larger ones take whole pages.
    fn small_allocations(&mut self) -> Result<(), DriverError> {
        for (size, pages, stride) in [
            (1, 1, Some(512)),
            (513, 1, Some(1024)),
            (MIB, 3, Some(MIB)),
            (MIB + 1, 6, None),
            (3 * MIB + 1, 12, None),
        ] {
            let before = self.free_bytes();
            let addresses =
                (0..6).map(|_| self.device.malloc(Bytes(size))).collect::<Result<Vec<_>, _>>()?;
            let taken = before.saturating_sub(self.free_bytes());
            self.expect(
                &format!("the cost of six times {size} bytes"),
                taken,
                Bytes::mib(2 * pages),
            );
            if let Some(stride) = stride {
                self.expect("the second one's address", addresses[1], addresses[0] + Bytes(stride));
            }
            addresses.into_iter().try_for_each(|address| self.device.free(address))?;
        }
        Ok(())
    }

    fn edge_calls(&mut self) -> Result<(), DriverError> {
        let total = self.device.memory_info().total;
        self.answer("allocating no bytes", |d| d.malloc(Bytes::ZERO), Err(InvalidValue));
        self.answer("allocating twice the GPU", |d| d.malloc(total * 2), Err(OutOfMemory));
        self.answer("allocating 2^64 - 1", |d| d.malloc(Bytes(u64::MAX)), Err(OutOfMemory));
        let address = self.device.malloc(Bytes::mib(4))?;
        self.answer(
            "freeing an interior pointer",
            |d| d.free(address + Bytes(512)),
            Err(InvalidValue),
        );
        self.device.free(address)?;
        self.answer("freeing again", |d| d.free(address), Err(InvalidValue));
        self.device.free(Address::NULL)
    }

    fn virtual_memory(&mut self) -> Result<(), DriverError> {
        fn pages(device: &mut dyn Device) -> Result<&mut dyn PageHandles, DriverError> {
            device.page_handles().ok_or(NotSupported)
        }
        let (size, too_much) =
            (Bytes::mib(4), (self.device.memory_info().total * 2).up(Bytes::mib(2)));
        self.answer("creating half a page", |d| pages(d)?.create(Bytes::mib(1)), Err(InvalidValue));
        self.answer("creating twice the GPU", |d| pages(d)?.create(too_much), Err(OutOfMemory));
        let range = Span::new(self.device.reserve(Bytes(1024 * GIB))?, Bytes(1024 * GIB));
        let at = |offset, length| Span::new(range.address + Bytes::mib(offset), Bytes::mib(length));
        let before = self.free_bytes();
        let (first, second) =
            (pages(self.device)?.create(size)?, pages(self.device)?.create(size)?);

        let map =
            |span, handle| move |device: &mut dyn Device| pages(device)?.map_handle(span, handle);
        self.answer("mapping off the granularity", map(at(1, 4), first), Err(InvalidValue));
        self.answer("mapping half a handle", map(at(0, 2), first), Err(NotSupported));
        self.answer("mapping", map(at(0, 4), first), Ok(()));
        self.answer("mapping over a mapping", map(at(0, 4), second), Err(InvalidValue));
        self.answer("mapping next to a mapping", map(at(4, 4), second), Ok(()));
        self.answer("mapping a handle again", map(at(64, 4), second), Ok(()));
        self.answer("access across two mappings", |d| pages(d)?.set_access(at(0, 8)), Ok(()));
        self.answer(
            "access to unmapped pages",
            |d| pages(d)?.set_access(at(32, 4)),
            Err(InvalidValue),
        );
        self.answer("unmapping half a mapping", |d| d.unmap(at(0, 2)), Err(InvalidValue));
        self.answer("freeing a mapped reservation", |d| d.unreserve(range), Err(InvalidValue));

        pages(self.device)?.release(first)?;
        let taken = before.saturating_sub(self.free_bytes());
        self.expect("what two handles take while one is released but mapped", taken, size * 2);
        self.device.unmap(at(0, 8))?;
        let taken = before.saturating_sub(self.free_bytes());
        self.expect("what they take once it is unmapped", taken, size);
        self.answer("unmapping unmapped pages", |d| d.unmap(at(0, 4)), Ok(()));
        self.device.unmap(at(64, 4))?;
        pages(self.device)?.release(second)?;
        self.device.unreserve(range)
    }

    fn events(&mut self) -> Result<(), DriverError> {
        let event = self.device.record_event(StreamId(1))?;
        self.device.stream_wait_event(StreamId(2), event)?;
        self.device.wait_stream(StreamId(2))?;
        let finished = self.device.event_finished(event)?;
        self.expect(
            "whether an event has finished once a stream that waits for it has",
            finished,
            true,
        );
        self.device.drop_event(event);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sim::{DeviceSpec, SimDevice};

    #[test]
    fn the_simulated_device_answers_as_the_real_driver() {
        assert_eq!(departures(&mut SimDevice::new(&DeviceSpec::default())), [""; 0]);
    }

    #[test]
    fn a_device_with_other_pages_does_not() {
        let spec = DeviceSpec { page: Bytes(64 << 10), ..DeviceSpec::default() };
        assert!(
            departures(&mut SimDevice::new(&spec))[0].starts_with("the cost of six times 1 bytes")
        );
    }
}
