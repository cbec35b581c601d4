//! Memory that a case shares with its supervisor, so that what it did outlives its crash.
#![allow(unsafe_code, reason = "the memory is shared across a fork")]

use std::io;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};

use allocheck_model::Op;
use nix::libc;

/// Room for some million ops. Only the pages that are written cost anything.
const ROOM: usize = 64 << 20;

#[repr(C)]
pub(super) struct Journal {
    /// Changes with every op of the subject's.
    pub pulse: AtomicU64,
    /// The index of the op that is running.
    pub step: AtomicUsize,
    length: AtomicUsize,
    ops: std::cell::UnsafeCell<[u8; ROOM]>,
}

impl Journal {
    /// An empty journal that forks of this process will share.
    pub fn shared() -> io::Result<&'static Journal> {
        let (access, flags) = (
            libc::PROT_READ | libc::PROT_WRITE,
            libc::MAP_SHARED | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE,
        );
        // SAFETY: a new mapping that is never undone, and all zeros are an empty journal.
        unsafe {
            match libc::mmap(std::ptr::null_mut(), size_of::<Journal>(), access, flags, -1, 0) {
                libc::MAP_FAILED => Err(io::Error::last_os_error()),
                address => Ok(&*address.cast()),
            }
        }
    }

    pub fn clear(&self) {
        self.pulse.store(0, Relaxed);
        self.step.store(0, Relaxed);
        self.length.store(0, Relaxed);
    }

    /// For the case to call before each op.
    pub fn note(&self, step: usize, generated: Option<&Op>) {
        self.step.store(step, Relaxed);
        // SAFETY: one thread of the case writes, and the supervisor reads only once the case is dead.
        let room = unsafe { &mut (&mut *self.ops.get())[self.length.load(Relaxed)..] };
        if let Some(Ok(written)) = generated.map(|op| postcard::to_slice(op, room)) {
            self.length.fetch_add(written.len(), Relaxed);
        }
    }

    /// For the supervisor to call once the case is dead.
    pub fn ops(&self) -> Vec<Op> {
        // SAFETY: nothing writes any more.
        let mut rest =
            unsafe { (&*self.ops.get()).get(..self.length.load(Relaxed)).unwrap_or_default() };
        let next = || postcard::take_from_bytes(rest).ok().map(|(op, after)| (rest = after, op).1);
        std::iter::from_fn(next).collect()
    }
}
