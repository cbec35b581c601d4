//! Runs subjects by name: finds them, keeps their failures, and times them.

pub mod bench;
pub mod saved;
mod subjects;

pub use subjects::{Loaded, Purpose, SubjectName, catalogue};
