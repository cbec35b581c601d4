//! Times allocators on the same ops.

mod timed;
mod workload;

pub use timed::{Contender, Timed, fast, fast_locked, offset_allocator};
pub use workload::{Step, Workload};
