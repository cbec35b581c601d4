//! Recordings of a real allocator: a header, then one JSON object for each op and its answers.

mod read;
mod write;

pub(super) use read::read;
pub use write::{is_recordable, recording};
