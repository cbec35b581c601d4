//! What an allocator counts: a few counters after every op, and all of `memory_stats()`.

mod counters;
mod memory_stats;
mod summary;

pub use counters::{Counter, Counters};
pub use memory_stats::{Gauge, MemoryStats, PoolGauge};
