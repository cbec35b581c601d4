//! The interface of everything that gets checked.

use serde::{Deserialize, Serialize};

use crate::policy::Settings;
use crate::{
    Address, Bytes, Counters, Device, DriverError, MemoryStats, Oom, PoolId, Segment, StreamId,
};

/// A device memory allocator.
///
/// Only [`alloc`](Self::alloc) and [`free`](Self::free) are required. An allocator gets the other
/// ops if its [`features`](Self::features) ask for them, and each report that it gives (counters,
/// layout, statistics) unlocks more checks. The caller owns the device and lends it for each call.
///
/// ```
/// use allocheck_model::{AllocError, Allocation, Allocator, Device, Request};
///
/// /// No cache at all: every request goes to the driver.
/// struct Direct;
///
/// impl Allocator for Direct {
///     fn alloc(&mut self, device: &mut dyn Device, request: Request) -> Result<Allocation, AllocError> {
///         if request.size.0 == 0 {
///             return Ok(Allocation::NULL);
///         }
///         Ok(Allocation::at(device.malloc(request.size)?))
///     }
///
///     fn free(&mut self, device: &mut dyn Device, allocation: Allocation, _: Request) {
///         device.free(allocation.address).expect("the address came from the driver");
///     }
/// }
/// ```
#[allow(unused_variables, reason = "the names document the optional methods")]
pub trait Allocator {
    /// Hands out a block of at least the requested size.
    fn alloc(
        &mut self,
        device: &mut dyn Device,
        request: Request,
    ) -> Result<Allocation, AllocError>;

    /// Takes back what `alloc` answered to `request`.
    fn free(&mut self, device: &mut dyn Device, allocation: Allocation, request: Request);

    /// Which ops it takes, and what it promises.
    fn features(&self) -> Features {
        Features::default()
    }

    /// Notes that a live block is in use on `stream` too.
    fn record_stream(&mut self, device: &mut dyn Device, allocation: Allocation, stream: StreamId) {
    }

    /// Returns cached memory to the driver: all that it may, or only that of one released pool.
    fn empty_cache(&mut self, device: &mut dyn Device, only: Option<PoolId>) {}

    /// Changes a private pool. The caller sends only valid sequences.
    fn pool(&mut self, device: &mut dyn Device, pool: PoolId, op: PoolOp) {}

    /// Changes settings at run time (R48). `conf` is the text that `settings` came from.
    fn configure(&mut self, device: &mut dyn Device, conf: &str, settings: &Settings) {}

    /// Takes over a segment that the device already holds, as a warm start does (R55).
    ///
    /// `requests` has the requested size of each live block, and the result has their allocations,
    /// both in address order.
    fn adopt(&mut self, segment: &Segment, requests: &[Bytes]) -> Vec<Allocation> {
        Vec::new()
    }

    /// The counters that it keeps. This is called after every op.
    fn counters(&self) -> Counters {
        Counters::default()
    }

    /// Its segments, in any order.
    fn layout(&self) -> Option<Vec<Segment>> {
        None
    }

    /// All that PyTorch's `memory_stats()` has.
    fn memory_stats(&self) -> Option<MemoryStats> {
        None
    }

    /// Another way in to this very allocator, if it may be called from several threads at once.
    fn for_another_thread(&self) -> Option<Box<dyn Allocator + Send>> {
        None
    }
}

/// What a caller asks for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Request {
    /// The bytes that the caller will use.
    pub size: Bytes,
    /// The stream that it will use them on.
    pub stream: StreamId,
    /// A power of two that the address must be a multiple of, or 0 for the allocator's own.
    pub alignment: u32,
}

impl Request {
    /// The least size that PyTorch refuses without trying (R4).
    pub const TOO_LARGE: Bytes = Bytes(1 << 60);

    /// `size` bytes on `stream`.
    pub const fn new(size: Bytes, stream: StreamId) -> Request {
        Request { size, stream, alignment: 0 }
    }
}

/// A block that was handed out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Allocation {
    /// The first byte.
    pub address: Address,
    /// The block's whole size, if the allocator tells it.
    pub size: Option<Bytes>,
    /// Anything that the allocator wants back at the free.
    pub handle: u64,
}

impl Allocation {
    /// The answer to a request for no bytes.
    pub const NULL: Allocation = Allocation::new(Address::NULL, Bytes::ZERO, 0);

    /// A block of a known size.
    pub const fn new(address: Address, size: Bytes, handle: u64) -> Allocation {
        Allocation { address, size: Some(size), handle }
    }

    /// A block of which only the address is told.
    pub const fn at(address: Address) -> Allocation {
        Allocation { address, size: None, handle: 0 }
    }
}

/// Why a request failed. A failure is an outcome like any other, and the allocator stays usable.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum AllocError {
    /// No memory could be found.
    #[error("{0}")]
    OutOfMemory(Oom),
    /// The request is [`Request::TOO_LARGE`] or more.
    #[error("CUDA out of memory. Tried to allocate more than 1EB memory.")]
    TooLarge,
}

impl AllocError {
    /// Out of memory, with nothing more to say.
    pub const OUT_OF_MEMORY: AllocError = AllocError::OutOfMemory(Oom::Unexplained);
}

impl From<DriverError> for AllocError {
    fn from(_: DriverError) -> AllocError {
        AllocError::OUT_OF_MEMORY
    }
}

/// A change to a private pool (R25-R28).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum PoolOp {
    /// Adds one to the use count, making the pool if it is new, as a `MemPool` object does.
    Retain(PoolOptions),
    /// Retains the pool and opens a routing to it.
    Open {
        /// The one stream that a graph capture takes; `use_mem_pool` takes all.
        capture: Option<StreamId>,
    },
    /// Closes the pool's routing.
    Close,
    /// Takes one from the use count.
    Release,
}

/// The options of a `MemPool` (R28).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct PoolOptions {
    /// Its blocks are never split.
    pub no_split: bool,
    /// The default owner may borrow its free blocks rather than fail.
    pub use_on_oom: bool,
}

/// Which ops an allocator takes, and what it promises. The default is `alloc` and `free` on one
/// stream, with addresses that are multiples of 256.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Features {
    /// It takes requests on several streams.
    pub streams: bool,
    /// It takes [`Allocator::record_stream`].
    pub record_stream: bool,
    /// It takes [`Allocator::empty_cache`].
    pub empty_cache: bool,
    /// It takes [`Allocator::pool`].
    pub pools: bool,
    /// It takes [`Allocator::configure`].
    pub configure: bool,
    /// It takes [`Allocator::adopt`].
    pub adopt: bool,
    /// It honours [`Request::alignment`].
    pub aligned_requests: bool,
    /// Every address is a multiple of this.
    pub alignment: Bytes,
    /// Free neighbours in its layout are always merged.
    pub merges: bool,
    /// A request is served only from a segment of its own owner, kind and stream.
    pub separate_pools: bool,
    /// Its memory and its streams are not the device's, so neither containment nor order can be judged.
    pub own_memory: bool,
    /// It gets no larger request.
    pub max_size: Option<Bytes>,
    /// It gets only requests that are multiples of this.
    pub size_multiple: Option<Bytes>,
    /// It may fail a request that would take it beyond this much, whatever the GPU has free.
    pub max_total: Option<Bytes>,
}

impl Features {
    /// The size nearest to `size` that it may be asked for.
    #[inline]
    pub fn admissible(&self, size: Bytes) -> Bytes {
        let most = self.max_size.unwrap_or(Bytes(u64::MAX));
        match self.size_multiple {
            Some(step) if step > Bytes::ZERO => size.min(most.down(step)).up(step),
            _ => size.min(most),
        }
    }

    /// What PyTorch's allocator has, and warm starts.
    pub const CACHING: Features = Features {
        streams: true,
        record_stream: true,
        empty_cache: true,
        pools: true,
        configure: true,
        adopt: true,
        aligned_requests: false,
        alignment: Bytes(512),
        merges: true,
        separate_pools: true,
        own_memory: false,
        max_size: None,
        size_multiple: None,
        max_total: None,
    };
}

impl Default for Features {
    fn default() -> Features {
        Features {
            streams: false,
            record_stream: false,
            empty_cache: false,
            pools: false,
            configure: false,
            adopt: false,
            aligned_requests: false,
            alignment: Bytes(256),
            merges: false,
            separate_pools: false,
            own_memory: false,
            max_size: None,
            size_multiple: None,
            max_total: None,
        }
    }
}
