//! Signs of life, by which another process tells a slow subject from a stuck one.
//!
//! The subject makes progress when one of its calls returns, and when it makes a driver call that gets
//! something done. A refused call is no progress, and nor is asking again about the same event.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// Counters that a watching process can read. All zeros is a valid state.
#[derive(Debug, Default)]
#[repr(C)]
pub struct Heartbeat {
    /// Changes whenever the subject makes progress.
    pub beats: AtomicU64,
    /// How many threads are in a call of the subject's. At 0 it is the harness that takes the time.
    pub calls_open: AtomicU64,
    /// How many ops have been done.
    pub ops: AtomicU64,
}

static WATCHED: OnceLock<&Heartbeat> = OnceLock::new();

impl Heartbeat {
    /// Makes this the one that the process reports to from now on.
    pub fn install(&'static self) {
        WATCHED.get_or_init(|| self);
    }

    pub(super) fn is_watched() -> bool {
        WATCHED.get().is_some()
    }

    /// Notes progress.
    #[inline]
    pub fn beat() {
        if let Some(watched) = WATCHED.get() {
            // Any change will do, so threads that race here lose nothing.
            watched.beats.store(watched.beats.load(Relaxed) + 1, Relaxed);
        }
    }

    /// Notes that so many more ops are done.
    pub fn count_ops(count: u64) {
        WATCHED.get().inspect(|watched| _ = watched.ops.fetch_add(count, Relaxed));
        Heartbeat::beat();
    }

    /// Makes a call of the subject's, which must not unwind.
    #[inline]
    pub fn during<T>(call: impl FnOnce() -> T) -> T {
        let watched = WATCHED.get();
        watched.inspect(|watched| _ = watched.calls_open.fetch_add(1, Relaxed));
        let result = call();
        if let Some(watched) = watched {
            watched.calls_open.fetch_sub(1, Relaxed);
            Heartbeat::beat();
        }
        result
    }
}
