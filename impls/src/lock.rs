//! A mutex that is held for tens of nanoseconds at a time.
//!
//! The standard one spends an atomic exchange at each unlock on learning whether to wake a thread, which is
//! a fifth of an op. Here nobody is woken: a waiting thread comes back by itself, so an unlock is a store.
//!
//! Each change of hands moves the allocator's state to another core, which costs several ops. So a thread
//! that finds the lock taken stays away for a moment, and the holder gets through a run of ops undisturbed.

use std::ops::{Deref, DerefMut};
use std::thread;
use std::time::Duration;

use spin::mutex::{SpinMutex, SpinMutexGuard};

/// How many spins a thread stays away for before each of its first tries.
const ABSENCES: [u32; 4] = [32, 64, 128, 256];

/// After those the holder is in the driver or has no core, and the thread sleeps this long between tries.
const NAP: Duration = Duration::from_micros(20);

/// A value that one thread has at a time.
#[derive(Debug)]
pub struct Lock<T>(SpinMutex<Held<T>>);

#[derive(Debug)]
struct Held<T> {
    value: T,
    poisoned: bool,
}

/// A thread panicked with the lock in hand, so the value may be half changed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the allocheck allocator panicked earlier")]
pub struct Poisoned;

/// The value of a [`Lock`], until this is dropped.
#[derive(Debug)]
pub struct Guard<'a, T> {
    held: SpinMutexGuard<'a, Held<T>>,
    /// A destructor may free a block while some other panic unwinds, which harms nothing.
    was_panicking: bool,
}

impl<T> Lock<T> {
    /// A lock that nobody has.
    pub fn new(value: T) -> Lock<T> {
        Lock(SpinMutex::new(Held { value, poisoned: false }))
    }

    /// Waits for the lock.
    #[inline]
    pub fn lock(&self) -> Result<Guard<'_, T>, Poisoned> {
        let held = self.0.try_lock().unwrap_or_else(|| self.wait());
        if held.poisoned {
            return Err(Poisoned);
        }
        Ok(Guard { held, was_panicking: thread::panicking() })
    }

    #[cold]
    fn wait(&self) -> SpinMutexGuard<'_, Held<T>> {
        let mut absences = ABSENCES.into_iter();
        loop {
            match absences.next() {
                Some(spins) => (0..spins).for_each(|_| std::hint::spin_loop()),
                None => thread::sleep(NAP),
            }
            if let Some(held) = self.0.try_lock() {
                return held;
            }
        }
    }
}

impl<T> Deref for Guard<'_, T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        &self.held.value
    }
}

impl<T> DerefMut for Guard<'_, T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut T {
        &mut self.held.value
    }
}

impl<T> Drop for Guard<'_, T> {
    #[inline]
    fn drop(&mut self) {
        if thread::panicking() && !self.was_panicking {
            self.held.poisoned = true;
        }
    }
}
