//! Other tools' files as allocheck traces.

pub mod formats;
pub mod input;
