//! Runs subjects by name: finds them, keeps foreign ones in workers, gates them and times them.

pub mod bench;
pub mod check;
#[cfg(target_os = "linux")]
mod foreign;
pub mod gate;
pub mod invocation;
mod runner;
pub mod saved;
mod subjects;
mod task;
pub mod timing;

pub use runner::Runner;
pub use subjects::card::{DeviceName, GpuShare};
pub use subjects::{Loaded, Options, SubjectName, catalogue};

/// The argument that makes the `allocheck` binary a worker.
pub const WORKER_ARGUMENT: &str = "worker";

/// Serves the process that started this one, until it goes away.
pub fn serve_as_worker() -> std::io::Result<()> {
    #[cfg(target_os = "linux")]
    return foreign::serve();
    #[cfg(not(target_os = "linux"))]
    Err(std::io::ErrorKind::Unsupported.into())
}
