//! Gets the real PyTorch and RMM allocators ready to load: finds or fetches each, and builds its bridge.

mod bridge;
mod python;
mod rmm;
mod torch;

use std::path::PathBuf;

pub use rmm::rmm;
pub use torch::torch;

/// Which copy of a peer is meant.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Source {
    /// The one that the user's Python has.
    Installed,
    /// A release, fetched with the user's pip and cached.
    Release(String),
    /// A folder: an unpacked package, or a developer's build.
    Folder(PathBuf),
}

/// A peer's allocator behind the symbols of `allocheck.h`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Bridge {
    /// The shared library to load.
    pub path: PathBuf,
    /// The peer's own library, which makes the CUDA calls.
    pub peer: PathBuf,
    /// The peer's version, as major.minor.
    pub version: String,
}

/// `2.11` of `2.11.0+cu130`.
fn major_minor(version: &str) -> String {
    version.trim().split('.').take(2).collect::<Vec<_>>().join(".")
}
