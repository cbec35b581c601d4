//! Taking a mutex that is held for tens of nanoseconds at a time.
//!
//! Each change of hands moves the allocator's state to another core, which costs several ops. So a thread
//! that finds the lock taken stays away for a moment, and the holder gets through a run of ops undisturbed.

use std::sync::{LockResult, Mutex, MutexGuard};

/// How many spins a thread stays away for before each try. After the last it sleeps until its turn.
const ABSENCES: [u32; 4] = [32, 64, 128, 256];

/// [`Mutex::lock`], with more throughput when threads compete.
#[inline]
pub fn lock_patiently<T>(mutex: &Mutex<T>) -> LockResult<MutexGuard<'_, T>> {
    // The error may hold the guard of a poisoned mutex, so it is dropped before the wait.
    mutex.try_lock().ok().map_or_else(|| wait_for(mutex), Ok)
}

#[cold]
fn wait_for<T>(mutex: &Mutex<T>) -> LockResult<MutexGuard<'_, T>> {
    let try_later = |spins| {
        (0..spins).for_each(|_| std::hint::spin_loop());
        mutex.try_lock().ok()
    };
    ABSENCES.into_iter().find_map(try_later).map_or_else(|| mutex.lock(), Ok)
}
