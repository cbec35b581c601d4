//! Other people's allocators as [`Allocator`](allocheck_model::Allocator)s, unmodified and with no GPU.
//!
//! Everything here but [`peers`] is meant for a process that can be thrown away, since foreign code may
//! crash, hang or keep global state.
#![cfg(target_os = "linux")]
#![allow(unsafe_code, reason = "this is the C boundary")]

mod exceptions;
pub mod exit;
mod inspect;
mod library;
pub mod peers;
mod program;
pub mod shim;

pub use inspect::LibraryFile;
pub use library::Library;
pub use program::Program;

/// Why a foreign allocator cannot be made ready.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct LoadError(pub String);

impl LoadError {
    /// A function that puts `what` before an error.
    fn about<E: std::fmt::Display>(what: impl std::fmt::Display) -> impl FnOnce(E) -> LoadError {
        move |error| LoadError(format!("{what}: {error}"))
    }
}
