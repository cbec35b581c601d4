//! A sign of life after each op of a foreign allocator, by which a watcher tells slow from stuck.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

static COUNTER: OnceLock<&AtomicU64> = OnceLock::new();

/// From now on, every op changes `counter`.
pub fn report_to(counter: &'static AtomicU64) {
    COUNTER.get_or_init(|| counter);
}

#[inline]
pub(crate) fn beat() {
    if let Some(counter) = COUNTER.get() {
        // Any change will do, so threads that race here lose nothing.
        counter.store(counter.load(Relaxed) + 1, Relaxed);
    }
}
