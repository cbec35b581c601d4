//! A shared library as an allocator. `bridges/include/allocheck.h` declares the symbols.

use std::ffi::{CStr, CString, c_char, c_int};

use allocheck_model::policy::Settings;
use allocheck_model::sim::Heartbeat;
use allocheck_model::{
    Address, AllocError, Allocation, Allocator, Block, BlockState, Bytes, Counter, Counters,
    Device, Features, Home, Kind, MemoryStats, Oom, PoolId, PoolOp, Request, Segment, Setup, Span,
    StreamId,
};
use libloading::os::unix::{Library as Loaded, RTLD_GLOBAL, RTLD_LAZY, RTLD_NOW};

use super::exceptions::Exception;
use super::shim::{self, StreamHandle};
use super::{LibraryFile, exceptions};
use crate::LoadError;

type Counted = [u64; Counter::ALL.len()];
type OnSegment = extern "C" fn(&mut Vec<Segment>, &ToldSegment);
type OnBlock = extern "C" fn(&mut Vec<Segment>, u64, u32);

#[repr(C)]
struct ToldSegment {
    address: u64,
    size: u64,
    stream: StreamHandle,
    pool: u32,
    is_small: u32,
    is_expandable: u32,
}

#[repr(u32)]
#[derive(Clone, Copy)]
enum PoolCall {
    Retain,
    NoSplit,
    UseOnOom,
    Enter,
    Capture,
    Close,
    Release,
    Sweep,
}

/// A library that is loaded, for good. Every copy is the same allocator.
#[derive(Clone, Copy, Debug)]
pub struct Library {
    malloc: extern "C-unwind" fn(u64, c_int, StreamHandle) -> u64,
    free: extern "C-unwind" fn(u64, u64, c_int, StreamHandle),
    record_stream: Option<extern "C-unwind" fn(u64, StreamHandle)>,
    empty_cache: Option<extern "C-unwind" fn()>,
    counters: Option<extern "C" fn(&mut Counted)>,
    block_size: Option<extern "C" fn(u64) -> u64>,
    alignment: Option<extern "C" fn() -> u64>,
    last_error: Option<extern "C" fn() -> *const c_char>,
    configure: Option<extern "C-unwind" fn(*const c_char, *const c_char, u64)>,
    reconfigure: Option<extern "C-unwind" fn(*const c_char)>,
    layout: Option<extern "C" fn(&mut Vec<Segment>, OnSegment, OnBlock)>,
    pool: Option<extern "C-unwind" fn(u32, PoolCall, StreamHandle)>,
    memory_stats: Option<extern "C" fn(&mut MemoryStats)>,
}

fn c_string(text: impl ToString) -> CString {
    CString::new(text.to_string().replace('\0', "")).expect("it has no NUL left")
}

/// The loader's own words, which the crate keeps as the source of its error.
pub(super) fn loader_error(error: libloading::Error) -> LoadError {
    LoadError(std::error::Error::source(&error).unwrap_or(&error).to_string())
}

impl Library {
    /// Loads what every case of this library would otherwise load for itself.
    pub fn preload_dependencies(file: &LibraryFile) {
        if file.is_cpp {
            // SAFETY: it is the system's C++ runtime. If it is missing, the library's own load says so.
            std::mem::forget(unsafe {
                Loaded::open(Some("libstdc++.so.6"), RTLD_NOW | RTLD_GLOBAL)
            });
        }
    }

    /// Loads the library, and so runs its initializers. A function that it lacks matters only if called.
    ///
    /// # Safety
    /// The library's code may do anything to this process, now or in any call. The process must be
    /// there to be lost, or the library sound and given back only the blocks that it handed out.
    pub unsafe fn open(file: &LibraryFile) -> Result<Library, LoadError> {
        Library::load(file, RTLD_LAZY)
    }

    /// Loads it with every symbol bound, so that no fork has to bind them again.
    ///
    /// # Safety
    /// As for [`open`](Self::open).
    pub unsafe fn open_for_forks(file: &LibraryFile) -> Result<Library, LoadError> {
        Library::load(file, RTLD_NOW)
    }

    fn load(file: &LibraryFile, binding: c_int) -> Result<Library, LoadError> {
        /// SAFETY: `F` must be the type that `allocheck.h` gives the symbol.
        unsafe fn find<F: Copy>(loaded: &Loaded, name: Option<String>) -> Option<F> {
            // SAFETY: passed on to the caller.
            unsafe { loaded.get::<F>(name?.as_str()).ok().map(|symbol| *symbol) }
        }
        let [malloc, free] = file.functions.clone().map(Some);
        let missing =
            || LoadError(format!("{}: its functions cannot be found", file.path.display()));
        // SAFETY: both callers are unsafe, and pass on the risk of running the library.
        // Each field has the type that the header declares.
        unsafe {
            let loaded = Loaded::open(Some(&file.path), binding).map_err(loader_error)?;
            let loaded = &*std::mem::ManuallyDrop::new(loaded);
            Ok(Library {
                malloc: find(loaded, malloc).ok_or_else(missing)?,
                free: find(loaded, free).ok_or_else(missing)?,
                record_stream: find(loaded, file.optional("record_stream")),
                empty_cache: find(loaded, file.optional("empty_cache")),
                counters: find(loaded, file.optional("counters")),
                block_size: find(loaded, file.optional("block_size")),
                alignment: find(loaded, file.optional("alignment")),
                last_error: find(loaded, file.optional("last_error")),
                configure: find(loaded, file.optional("configure")),
                reconfigure: find(loaded, file.optional("reconfigure")),
                layout: find(loaded, file.optional("layout")),
                pool: find(loaded, file.optional("pool")),
                memory_stats: find(loaded, file.optional("memory_stats")),
            })
        }
    }

    /// Tells it the policy and the limit, if it asks for them.
    #[must_use]
    pub fn configured(self, setup: &Setup, device: &mut dyn Device) -> Library {
        if let Some(configure) = self.configure {
            let policy = setup.policy.clone().unwrap_or_default();
            let (name, conf) = (c_string(&policy), c_string(policy.conf()));
            let limit = setup.limit.map_or(u64::MAX, |limit| limit.0);
            call(device, || configure(name.as_ptr(), conf.as_ptr(), limit));
        }
        self
    }

    /// Its allocation function with nothing around it, for timing. Call it inside [`catching`](Self::catching).
    #[inline(always)]
    pub fn bare_malloc(&self, request: Request) -> Address {
        Address((self.malloc)(request.size.0, 0, request.stream.into()))
    }

    /// Its other function, likewise.
    #[inline(always)]
    pub fn bare_free(&self, block: Address, request: Request) {
        (self.free)(block.0, request.size.0, 0, request.stream.into());
    }

    /// Runs bare calls, and says whether they ended without an exception that means out of memory.
    pub fn catching(calls: impl FnOnce()) -> bool {
        shim::forget_refusals();
        match exceptions::catch(calls) {
            Ok(()) => true,
            Err(exception) if shim::refused_a_call() || exception.is_out_of_memory() => false,
            Err(exception) => exception.terminate(),
        }
    }

    fn failure(&self) -> AllocError {
        let Some(text) = self.last_error.map(|last| last()).filter(|text| !text.is_null()) else {
            return AllocError::OUT_OF_MEMORY;
        };
        // SAFETY: the header asks for a C string.
        match unsafe { CStr::from_ptr(text) }.to_string_lossy() {
            text if text == AllocError::TooLarge.to_string() => AllocError::TooLarge,
            text => AllocError::OutOfMemory(Oom::Message(text.into_owned())),
        }
    }

    fn call_pool(&self, device: &mut dyn Device, pool: PoolId, op: PoolCall, stream: StreamId) {
        self.pool.and_then(|function| call(device, || function(pool.0, op, stream.into())));
    }
}

/// Calls the library with the device behind the shim. An exception is a crash unless the driver
/// gave cause for it.
fn call<T>(device: &mut dyn Device, function: impl FnOnce() -> T) -> Option<T> {
    call_or_excuse(device, function, |_, _| false)
}

fn call_or_excuse<T>(
    device: &mut dyn Device,
    function: impl FnOnce() -> T,
    excused: impl FnOnce(&Exception, &mut dyn Device) -> bool,
) -> Option<T> {
    Heartbeat::beat();
    match shim::lend(device, || exceptions::catch(function)) {
        Ok(result) => Some(result),
        Err(exception) if shim::refused_a_call() || excused(&exception, device) => None,
        Err(exception) => exception.terminate(),
    }
}

impl Allocator for Library {
    fn alloc(
        &mut self,
        device: &mut dyn Device,
        request: Request,
    ) -> Result<Allocation, AllocError> {
        let is_an_answer = |exception: &Exception, device: &mut dyn Device| {
            exception.is_out_of_memory() || request.size > device.memory_info().free
        };
        match call_or_excuse(device, || self.bare_malloc(request), is_an_answer) {
            None => Err(AllocError::OUT_OF_MEMORY),
            Some(Address::NULL) if request.size == Bytes::ZERO => Ok(Allocation::NULL),
            Some(Address::NULL) => Err(self.failure()),
            Some(address) => {
                let size = self.block_size.map(|block_size| Bytes(block_size(address.0)));
                Ok(Allocation { size, ..Allocation::at(address) })
            }
        }
    }

    fn free(&mut self, device: &mut dyn Device, block: Allocation, request: Request) {
        // PyTorch never passes on a null pointer.
        if block.address != Address::NULL {
            call(device, || self.bare_free(block.address, request));
        }
    }

    fn features(&self) -> Features {
        let usual = Features::default();
        Features {
            streams: true,
            record_stream: self.record_stream.is_some(),
            empty_cache: self.empty_cache.is_some(),
            pools: self.pool.is_some(),
            configure: self.reconfigure.is_some(),
            alignment: self.alignment.map_or(usual.alignment, |alignment| Bytes(alignment())),
            merges: self.layout.is_some(),
            separate_pools: self.layout.is_some(),
            ..usual
        }
    }

    fn record_stream(&mut self, device: &mut dyn Device, block: Allocation, stream: StreamId) {
        let record = self.record_stream.filter(|_| block.address != Address::NULL);
        record.and_then(|record| call(device, || record(block.address.0, stream.into())));
    }

    fn empty_cache(&mut self, device: &mut dyn Device, only: Option<PoolId>) {
        match only {
            Some(pool) => self.call_pool(device, pool, PoolCall::Sweep, StreamId(0)),
            None => _ = self.empty_cache.and_then(|empty_cache| call(device, || empty_cache())),
        }
    }

    fn pool(&mut self, device: &mut dyn Device, pool: PoolId, op: PoolOp) {
        let mut send = |call, stream: Option<StreamId>| {
            self.call_pool(device, pool, call, stream.unwrap_or_default())
        };
        match op {
            PoolOp::Retain(options) => {
                send(PoolCall::Retain, None);
                options.no_split.then(|| send(PoolCall::NoSplit, None));
                options.use_on_oom.then(|| send(PoolCall::UseOnOom, None));
            }
            PoolOp::Open { capture: None } => send(PoolCall::Enter, None),
            PoolOp::Open { capture } => send(PoolCall::Capture, capture),
            PoolOp::Close => send(PoolCall::Close, None),
            PoolOp::Release => send(PoolCall::Release, None),
        }
    }

    fn configure(&mut self, device: &mut dyn Device, conf: &str, _: &Settings) {
        let conf = c_string(conf);
        self.reconfigure.and_then(|reconfigure| call(device, || reconfigure(conf.as_ptr())));
    }

    fn counters(&self) -> Counters {
        let Some(counters) = self.counters else {
            return self.memory_stats().map(|stats| stats.counters()).unwrap_or_default();
        };
        let mut values = [u64::MAX; _];
        counters(&mut values);
        Counter::ALL.iter().copied().zip(values).filter(|(_, value)| *value != u64::MAX).collect()
    }

    fn layout(&self) -> Option<Vec<Segment>> {
        let mut layout = Vec::new();
        self.layout?(&mut layout, add_segment, add_block);
        Some(layout)
    }

    fn memory_stats(&self) -> Option<MemoryStats> {
        let (function, mut stats) = (self.memory_stats?, MemoryStats::default());
        function(&mut stats);
        Some(stats)
    }

    fn for_another_thread(&self) -> Option<Box<dyn Allocator + Send>> {
        Some(Box::new(*self))
    }
}

extern "C" fn add_segment(layout: &mut Vec<Segment>, told: &ToldSegment) {
    let kind = if told.is_small != 0 { Kind::Small } else { Kind::Large };
    layout.push(Segment {
        span: Span::new(Address(told.address), Bytes(told.size)),
        home: Home { owner: PoolId(told.pool), kind, stream: told.stream.into() },
        expandable: told.is_expandable != 0,
        blocks: Vec::new(),
    });
}

extern "C" fn add_block(layout: &mut Vec<Segment>, size: u64, state: u32) {
    use BlockState::{Free, Live, Pending, Unmapped};
    let (Some(segment), Some(&state)) =
        (layout.last_mut(), [Live, Pending, Free, Unmapped].get(state as usize))
    else {
        super::exit::cannot_run(
            "the library's layout has a block with no segment, or in no known state",
        );
    };
    let address = segment.blocks.last().map_or(segment.span.address, |block| block.span.end());
    segment.blocks.push(Block { span: Span::new(address, Bytes(size)), state });
}
