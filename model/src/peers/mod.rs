//! The policies of allocators other than PyTorch's, one to a file.
//!
//! A policy is a [`Peer`]: a name, its settings, and a function that makes an [`Allocator`]. One in
//! this crate is a line of `BUILT_IN`, and one in another crate is a call of [`register`]:
//!
//! ```
//! use allocheck_model::peers::{self, Chunks, Peer};
//! use allocheck_model::{AllocError, Allocation, Allocator, Bytes, Counters, Device, Policy, Request};
//!
//! /// Best fit in regions of whole gibibytes.
//! #[derive(Default)]
//! struct Slabs(Chunks);
//!
//! impl Allocator for Slabs {
//!     fn alloc(&mut self, device: &mut dyn Device, request: Request) -> Result<Allocation, AllocError> {
//!         let Some(size) = peers::rounded(request, Bytes(256))? else { return Ok(Allocation::NULL) };
//!         let chunk = match self.0.best_fit(0, size) {
//!             Some(chunk) => chunk,
//!             None => self.0.grow(device, 0, size.up(Bytes::mib(1024)))?,
//!         };
//!         Ok(self.0.take(chunk, size, request))
//!     }
//!
//!     fn free(&mut self, _: &mut dyn Device, allocation: Allocation, request: Request) {
//!         self.0.give_back(allocation, request, 0);
//!     }
//!
//!     fn counters(&self) -> Counters {
//!         self.0.counters()
//!     }
//! }
//!
//! peers::register(&Peer { name: "slabs", defaults: &[], new: |_, _| Box::new(Slabs::default()) });
//! assert!("slabs".parse::<Policy>().is_ok());
//! ```

mod bfc;
mod chunks;
mod cupy;
mod rmm;
mod tlsf;

use std::cmp::Ordering;
use std::hash::{Hash, Hasher};
use std::sync::{PoisonError, RwLock};

pub use chunks::{ChunkId, Chunks, ListId};

use crate::policy::{Options, Value};
use crate::{AllocError, Allocator, Bytes, Request, Setup};

const BUILT_IN: &[&Peer] = &[&bfc::PEER, &cupy::PEER, &rmm::PEER, &tlsf::PEER];

static REGISTERED: RwLock<Vec<&Peer>> = RwLock::new(Vec::new());

/// A policy that is defined by an allocator of its own. Two with one name are the same.
#[derive(Debug)]
pub struct Peer {
    /// The name, in lower case.
    pub name: &'static str,
    /// Its settings, each with its default, which also says what it takes.
    pub defaults: &'static [(&'static str, Value)],
    /// Makes an empty allocator.
    pub new: fn(&Options, &Setup) -> Box<dyn Allocator>,
}

/// Makes a policy known by its name in this process.
pub fn register(peer: &'static Peer) {
    REGISTERED.write().unwrap_or_else(PoisonError::into_inner).push(peer);
}

/// Every peer, the built-in ones first.
pub fn all() -> Vec<&'static Peer> {
    [BUILT_IN, &REGISTERED.read().unwrap_or_else(PoisonError::into_inner)].concat()
}

/// A request rounded up to `step`, or nothing if it is for no bytes.
#[inline]
pub fn rounded(request: Request, step: Bytes) -> Result<Option<Bytes>, AllocError> {
    match request.size {
        Bytes::ZERO => Ok(None),
        size if size >= Request::TOO_LARGE => Err(AllocError::OUT_OF_MEMORY),
        size => Ok(Some(size.up(step))),
    }
}

/// What an allocator that sizes itself by the GPU takes the GPU to be: the limit, or all its pages.
fn room(setup: &Setup) -> Bytes {
    setup.limit.unwrap_or(setup.device.capacity.down(setup.device.page))
}

impl PartialEq for Peer {
    fn eq(&self, other: &Peer) -> bool {
        self.name == other.name
    }
}

impl Eq for Peer {}

impl Ord for Peer {
    fn cmp(&self, other: &Peer) -> Ordering {
        self.name.cmp(other.name)
    }
}

impl PartialOrd for Peer {
    fn partial_cmp(&self, other: &Peer) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl Hash for Peer {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.name.hash(state);
    }
}
