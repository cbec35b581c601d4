//! What each call does. The runtime and the driver mostly differ only in names, which `names` has.

use std::cell::Cell;
use std::ffi::{CStr, c_char, c_int};
use std::sync::{LazyLock, Mutex, MutexGuard};

use allocheck_model::{
    Address, Bytes, DriverError, Event, PageHandle, PageHandles, ShimReport, Span, StreamId,
};

use super::{LOANS, StreamHandle, names, unknown, with_device};
use crate::exit;

/// A status other than success. The runtime and the driver agree on these numbers.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Status(pub c_int);

pub(super) const NOT_READY: Status = Status(600);
const INVALID_VALUE: Status = Status(DriverError::InvalidValue as c_int);
const INVALID_DEVICE: Status = Status(101);
const INVALID_HANDLE: Status = Status(400);

impl From<DriverError> for Status {
    fn from(error: DriverError) -> Status {
        Status(error as c_int)
    }
}

pub(super) type Answer = Result<(), Status>;

/// A pointer for a result, which may be null.
pub(super) type Out<'a, T> = Option<&'a mut T>;

/// The size of a page, as the virtual-memory calls report it.
const GRANULARITY: u64 = 2 << 20;

/// Asking about the same work this often in one op is a wait, which a real stream would end.
const POLLS_THAT_MAKE_A_WAIT: u32 = 1_000;

/// Streams that the subject makes are numbered from here, above those of any generated case.
const FIRST_OWN_STREAM: u32 = 64;

/// What the CUDA libraries keep and a device does not.
#[derive(Default)]
struct Objects {
    /// By handle less one. The inner `None` is an event that was never recorded.
    events: Vec<Option<Option<Event>>>,
    spare_events: Vec<usize>,
    streams_made: u32,
    captures: u32,
}

fn objects() -> MutexGuard<'static, Objects> {
    static OBJECTS: LazyLock<Mutex<Objects>> = LazyLock::new(Mutex::default);
    OBJECTS.lock().expect("a panic ends the process")
}

thread_local! {
    pub(super) static LAST_ERROR: Cell<c_int> = const { Cell::new(0) };
    /// The op, what was last asked about in it, and how often in a row.
    static POLLS: Cell<(u64, usize, u32)> = const { Cell::new((0, 0, 0)) };
}

pub(super) fn put<T>(out: Out<T>, value: T) -> Answer {
    *out.ok_or(INVALID_VALUE)? = value;
    Ok(())
}

fn span(address: u64, size: u64) -> Span {
    Span::new(Address(address), Bytes(size))
}

pub(super) fn only_device(index: c_int) -> Answer {
    if index == 0 { Ok(()) } else { Err(INVALID_DEVICE) }
}

pub(super) fn malloc(out: Out<u64>, size: u64) -> Answer {
    put(out, with_device(|device| device.malloc(Bytes(size)))?.0)
}

/// The runtime, unlike the driver, answers a request for nothing.
pub(super) fn malloc_or_null(out: Out<u64>, size: u64) -> Answer {
    if size == 0 { put(out, 0) } else { malloc(out, size) }
}

pub(super) fn free(address: u64) -> Answer {
    Ok(with_device(|device| device.free(Address(address)))?)
}

pub(super) fn free_async(address: u64) -> Answer {
    with_device(|device| device.report(ShimReport::AsyncFree));
    free(address)
}

fn illegal(what: &'static str) -> Answer {
    with_device(|device| device.report(ShimReport::Illegal(what)));
    Err(INVALID_VALUE)
}

pub(super) fn memory_info(free: Out<u64>, total: Out<u64>) -> Answer {
    let info = with_device(|device| device.memory_info());
    // Callers pass null for the figure that they do not want.
    let _ = (put(free, info.free.0), put(total, info.total.0));
    Ok(())
}

/// Only the type of the memory is known, and it is always the device's.
pub(super) fn pointer_attribute(out: Out<c_int>, which: c_int, address: u64) -> Answer {
    const MEMORY_TYPE: c_int = 2;
    const DEVICE_MEMORY: c_int = 2;
    if which != MEMORY_TYPE {
        exit::cannot_run(format!("the shim lacks attribute {which} of cuPointerGetAttribute"));
    }
    let is_memory = with_device(|device| device.is_mapped(Span::new(Address(address), Bytes(1))));
    if is_memory { put(out, DEVICE_MEMORY) } else { Err(INVALID_VALUE) }
}

/// The fields up to `totalGlobalMem`, which lie alike in every version, and zeros for the next.
#[repr(C)]
pub(super) struct Properties {
    name: [u8; 288],
    total: u64,
    rest: [u8; 432],
}

pub(super) fn properties(out: Out<Properties>, index: c_int) -> Answer {
    only_device(index)?;
    let total = with_device(|device| device.memory_info().total.0);
    let mut properties = Properties { name: [0; _], total, rest: [0; _] };
    name(properties.name.first_chunk_mut()).and(put(out, properties))
}

pub(super) fn name(out: Out<[u8; 10]>) -> Answer {
    put(out, *b"stand-in\0\0")
}

/// Only the virtual-memory calls are offered, of all that an attribute can announce.
pub(super) fn attribute(out: Out<c_int>, attribute: c_int) -> Answer {
    const VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED: c_int = 102;
    put(out, c_int::from(attribute == VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED))
}

pub(super) fn granularity(out: Out<u64>) -> Answer {
    put(out, GRANULARITY)
}

pub(super) fn reserve(out: Out<u64>, size: u64) -> Answer {
    put(out, with_device(|device| device.reserve(Bytes(size)))?.0)
}

pub(super) fn unreserve(address: u64, size: u64) -> Answer {
    Ok(with_device(|device| device.unreserve(span(address, size)))?)
}

fn with_pages<T>(
    call: impl FnOnce(&mut dyn PageHandles) -> Result<T, DriverError>,
) -> Result<T, Status> {
    Ok(with_device(|device| call(device.page_handles().ok_or(DriverError::NotSupported)?))?)
}

/// The start of a `CUmemAllocationProp`. In it and in an [`Access`], a type of 0 is `INVALID`.
#[repr(C)]
pub(super) struct PageProperties {
    allocation_type: c_int,
    handle_types: c_int,
    location_type: c_int,
}

/// A `CUmemAccessDesc`.
#[repr(C)]
pub(super) struct Access {
    location_type: c_int,
    location: c_int,
    flags: c_int,
}

pub(super) fn create_pages(out: Out<u64>, size: u64, pages: Option<&PageProperties>) -> Answer {
    if pages.is_none_or(|pages| pages.allocation_type == 0 || pages.location_type == 0) {
        return illegal("cuMemCreate with no allocation type or no location in its properties");
    }
    put(out, with_pages(|pages| pages.create(Bytes(size)))?.0)
}

pub(super) fn release_pages(handle: u64) -> Answer {
    with_pages(|pages| pages.release(PageHandle(handle)))
}

pub(super) fn map(address: u64, size: u64, offset: u64, handle: u64) -> Answer {
    match offset {
        0 => with_pages(|pages| pages.map_handle(span(address, size), PageHandle(handle))),
        _ => Err(DriverError::NotSupported.into()),
    }
}

pub(super) fn set_access(address: u64, size: u64, access: Option<&Access>, count: usize) -> Answer {
    if access.filter(|_| count > 0).is_none_or(|access| access.location_type == 0) {
        return illegal("cuMemSetAccess with no location in its descriptor");
    }
    with_pages(|pages| pages.set_access(span(address, size)))
}

pub(super) fn unmap(address: u64, size: u64) -> Answer {
    Ok(with_device(|device| device.unmap(span(address, size)))?)
}

pub(super) fn create_event(out: Out<usize>) -> Answer {
    let mut objects = objects();
    let index = objects.spare_events.pop().unwrap_or(objects.events.len());
    let count = objects.events.len().max(index + 1);
    objects.events.resize(count, None);
    objects.events[index] = Some(None);
    put(out, index + 1)
}

/// What an event handle stands for, which `change` may replace.
fn event(handle: usize, change: Option<Option<Option<Event>>>) -> Result<Option<Event>, Status> {
    let mut objects = objects();
    let slot = objects.events.get_mut(handle.wrapping_sub(1)).ok_or(INVALID_HANDLE)?;
    let recorded = slot.ok_or(INVALID_HANDLE)?;
    *slot = change.unwrap_or(*slot);
    Ok(recorded)
}

/// Tells the device of an event that nothing refers to any more.
fn drop_event(event: Option<Event>) {
    event.into_iter().for_each(|event| with_device(|device| device.drop_event(event)));
}

pub(super) fn destroy_event(handle: usize) -> Answer {
    drop_event(event(handle, Some(None))?);
    objects().spare_events.push(handle - 1);
    Ok(())
}

pub(super) fn record_event(handle: usize, stream: StreamHandle) -> Answer {
    let recorded = with_device(|device| device.record_event(stream.into()))?;
    event(handle, Some(Some(Some(recorded)))).map(drop_event)
}

/// The answer to a query of work that may have `finished`. A subject that spins on it waits for it.
fn poll(finished: bool, about: usize, wait: impl FnOnce() -> Answer) -> Answer {
    if finished {
        return Ok(());
    }
    let (loan, last, count) = POLLS.get();
    let count = if (loan, last) == (LOANS.get(), about) { count + 1 } else { 1 };
    POLLS.set((LOANS.get(), about, count));
    if count < POLLS_THAT_MAKE_A_WAIT { Err(NOT_READY) } else { wait() }
}

pub(super) fn query_event(handle: usize) -> Answer {
    let Some(event) = event(handle, None)? else { return Ok(()) };
    poll(with_device(|device| device.event_finished(event))?, handle, || wait_event(handle))
}

pub(super) fn wait_event(handle: usize) -> Answer {
    let Some(event) = event(handle, None)? else { return Ok(()) };
    Ok(with_device(|device| device.wait_event(event))?)
}

pub(super) fn stream_wait_event(stream: StreamHandle, handle: usize) -> Answer {
    let Some(event) = event(handle, None)? else { return Ok(()) };
    Ok(with_device(|device| device.stream_wait_event(stream.into(), event))?)
}

pub(super) fn create_stream(out: Out<StreamHandle>) -> Answer {
    let mut objects = objects();
    objects.streams_made += 1;
    let number = FIRST_OWN_STREAM + objects.streams_made % (StreamId::LIMIT - FIRST_OWN_STREAM);
    put(out, StreamId(number).into())
}

pub(super) fn query_stream(stream: StreamHandle) -> Answer {
    poll(with_device(|device| device.stream_finished(stream.into()))?, !stream.0, || {
        wait_stream(stream)
    })
}

pub(super) fn wait_stream(stream: StreamHandle) -> Answer {
    Ok(with_device(|device| device.wait_stream(stream.into()))?)
}

pub(super) fn wait_all() -> Answer {
    Ok(with_device(|device| device.wait_all())?)
}

pub(super) fn change_captures(change: i32) -> Answer {
    let mut objects = objects();
    objects.captures = objects.captures.checked_add_signed(change).ok_or(INVALID_VALUE)?;
    Ok(())
}

/// While a graph is captured, every stream counts as having joined the capture.
pub(super) fn capture_status(out: Out<c_int>) -> Answer {
    put(out, c_int::from(objects().captures > 0))
}

pub(super) fn error_name(status: c_int) -> *const c_char {
    let name = match status {
        0 => c"no error",
        1 => c"invalid argument",
        2 => c"out of memory",
        400 => c"invalid resource handle",
        600 => c"device not ready",
        801 => c"operation not supported",
        _ => c"unknown error",
    };
    name.as_ptr()
}

/// A driver function by its name. `found` gets 0 if there is one, and 1 if not.
pub(super) fn entry_point(name: *const c_char, out: Out<usize>, found: Out<c_int>) -> Answer {
    // SAFETY: the caller passes a C string, as it must to the real library.
    let name = unsafe { CStr::from_ptr(name) }.to_string_lossy();
    // A caller uses the logging functions if they exist, and does without if they do not.
    let stub = || (!name.starts_with("cuLogs")).then(|| unknown::stub(&name)).flatten();
    let address = names::find(&name).or_else(stub);
    let _ = put(found, c_int::from(address.is_none()));
    put(out, address.unwrap_or(0))
}
