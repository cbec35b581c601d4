//! The vocabulary of allocheck, and the definition of what is right.
//!
//! - [`Allocator`] is what gets checked, and [`Device`] is what it gets memory from.
//! - [`sim::SimDevice`] is a GPU that stores nothing.
//! - [`Policy`] names a set of rules, and [`reference::Reference`] follows them plainly.
//! - [`trace::Trace`] is a list of ops, as people write it and as failures are saved.

mod allocator;
pub mod contract;
mod device;
mod layout;
mod oom;
pub mod peers;
pub mod policy;
pub mod reference;
pub mod sim;
mod size_text;
pub mod stats;
mod subject_contract;
mod suggest;
pub mod trace;
mod units;
pub mod word;
mod wrapper;

pub use allocator::{AllocError, Allocation, Allocator, Features, PoolOp, PoolOptions, Request};
pub use device::{
    Action, Device, DriverCall, DriverError, Event, MemoryInfo, PageHandle, PageHandles,
    ProcessUse, ShimReport,
};
pub use layout::{Block, BlockState, Home, Kind, Segment};
pub use oom::{Oom, OomFigures};
pub use policy::Policy;
pub use size_text::SizeError;
pub use stats::{Counter, Counters, MemoryStats};
pub use subject_contract::Contract;
pub use suggest::suggest;
pub use trace::{Op, Setup, Trace};
pub use units::{Address, AllocId, Bytes, GIB, KIB, MIB, PoolId, Span, StreamId};
pub use wrapper::DeviceWrapper;
