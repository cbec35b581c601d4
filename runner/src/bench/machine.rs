//! What the times were measured on.

use serde::Serialize;
use sysinfo::{CpuRefreshKind, RefreshKind, System};

/// The machine and the build.
#[derive(Clone, Debug, Serialize)]
pub struct Machine {
    /// The processor's name.
    pub cpu: String,
    /// How many threads can run at once.
    pub cores: usize,
    /// The operating system.
    pub os: &'static str,
    /// The instruction set.
    pub arch: &'static str,
    /// Whether this is a release build. The times of any other say little.
    pub release: bool,
}

impl Machine {
    /// This one.
    pub fn this() -> Machine {
        let system =
            System::new_with_specifics(RefreshKind::nothing().with_cpu(CpuRefreshKind::nothing()));
        Machine {
            cpu: system.cpus().first().map_or("unknown", |cpu| cpu.brand().trim()).to_owned(),
            cores: std::thread::available_parallelism().map_or(1, usize::from),
            os: std::env::consts::OS,
            arch: std::env::consts::ARCH,
            release: !cfg!(debug_assertions),
        }
    }
}
