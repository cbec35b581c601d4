//! A stand-in for the CUDA runtime, the driver and NVML, which forwards to whatever [`Device`] is lent
//! to it. It simulates nothing itself.
//!
//! A call that it does not know ends the case and is reported by name. It is never answered with success.

mod calls;
mod contents;
mod elf;
mod names;
mod unknown;

use std::cell::Cell;
use std::collections::BTreeSet;
use std::fs::File;
use std::io::Write;
use std::os::fd::{AsRawFd, IntoRawFd};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::NonNull;
use std::sync::{Mutex, OnceLock};

use allocheck_model::sim::EndlessCalls;
use allocheck_model::{Device, StreamId};
use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_NOW};
use nix::sys::memfd::{MFdFlags, memfd_create};

use super::exit;
use crate::LoadError;

/// The libraries that it stands in for, with the prefixes of their functions.
const LIBRARIES: [(&[&str], &[&str]); 3] = [
    (
        &["libcudart.so.12", "libcudart.so.13", "libcudart.so.11.0", "libcudart.so"],
        &["cuda", "__cuda"],
    ),
    (&["libcuda.so.1", "libcuda.so"], &["cu"]),
    (&["libnvidia-ml.so.1"], &["nvml"]),
];

/// Makes the shim the process's CUDA libraries. `wanted` are names that must resolve, known or not.
pub fn install(wanted: &BTreeSet<String>) -> Result<(), LoadError> {
    let mut symbols: Vec<_> = names::known().collect();
    let missing = wanted.iter().filter(|name| names::find(name).is_none());
    symbols.extend(missing.filter_map(|name| Some((name.as_str(), unknown::stub(name)?))));
    for (sonames, prefixes) in LIBRARIES {
        let is_its_own =
            |(name, _): &mut (&str, usize)| prefixes.iter().any(|p| name.starts_with(p));
        let own: Vec<_> = symbols.extract_if(.., is_its_own).collect();
        sonames.iter().try_for_each(|soname| load(soname, &own))?;
    }
    Ok(())
}

/// The loader takes a library that is already loaded for any later one of the same soname.
fn load(soname: &str, symbols: &[(&str, usize)]) -> Result<(), LoadError> {
    let about = || LoadError::about(format!("cannot make the shim for {soname}"));
    let mut file =
        File::from(memfd_create(soname, MFdFlags::MFD_CLOEXEC).map_err(|e| about()(e.into()))?);
    file.write_all(&elf::library(soname, symbols)).map_err(about())?;
    let path = format!("/proc/self/fd/{}", file.as_raw_fd());
    // The loader knows a library by its path, so that number must not come up again.
    let _ = file.into_raw_fd();
    // SAFETY: the library has no code.
    let loaded = unsafe { Library::open(Some(&path), RTLD_NOW | RTLD_GLOBAL) };
    loaded.map(std::mem::forget).map_err(super::library::loader_error)
}

/// A `cudaStream_t`. Handles sort as stream numbers do, and stream 0 is the null handle.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(transparent)]
pub struct StreamHandle(usize);

impl From<StreamId> for StreamHandle {
    #[inline]
    fn from(stream: StreamId) -> StreamHandle {
        StreamHandle((stream.0 as usize) << 8)
    }
}

/// The handles of the legacy and per-thread default streams, 1 and 2, come out as stream 0.
impl From<StreamHandle> for StreamId {
    fn from(handle: StreamHandle) -> StreamId {
        StreamId((handle.0 >> 8) as u32 % StreamId::LIMIT)
    }
}

thread_local! {
    static LENT: Cell<Option<NonNull<dyn Device>>> = const { Cell::new(None) };
    static REFUSED: Cell<bool> = const { Cell::new(false) };
    static LOANS: Cell<u64> = const { Cell::new(0) };
}

static KEPT: OnceLock<Mutex<Box<dyn Device + Send>>> = OnceLock::new();

/// Puts `device` behind the shim for this thread while `call` runs.
pub fn lend<T>(device: &mut dyn Device, call: impl FnOnce() -> T) -> T {
    struct Loan(Option<NonNull<dyn Device>>);
    impl Drop for Loan {
        fn drop(&mut self) {
            LENT.set(self.0);
        }
    }
    // SAFETY: only the lifetime changes, and the pointer is taken back before that ends.
    let device = unsafe {
        std::mem::transmute::<NonNull<dyn Device + '_>, NonNull<dyn Device>>(device.into())
    };
    let _loan = Loan(LENT.replace(Some(device)));
    forget_refusals();
    LOANS.set(LOANS.get() + 1);
    call()
}

/// Puts `device` behind the shim for good, on every thread, whenever none is lent.
pub fn keep(device: Box<dyn Device + Send>) {
    KEPT.get_or_init(|| Mutex::new(device));
}

pub(super) fn forget_refusals() {
    REFUSED.set(false);
}

/// Whether a call on this thread has failed since that was last forgotten, as it is at each loan.
pub(super) fn refused_a_call() -> bool {
    REFUSED.get()
}

fn with_device<T>(call: impl FnOnce(&mut dyn Device) -> T) -> T {
    // A lent device that calls CUDA itself reaches the one that is kept.
    let lent = LENT.take();
    let result = catch_unwind(AssertUnwindSafe(|| match (lent, KEPT.get()) {
        // SAFETY: it is lent to this thread, whose lender is waiting, and this is the only pointer.
        (Some(mut device), _) => call(unsafe { device.as_mut() }),
        (None, Some(device)) => call(&mut **device.lock().expect("a panic ends the process")),
        (None, None) => exit::cannot_run(
            "the subject called CUDA from a thread of its own or between ops, which cannot be checked",
        ),
    }));
    LENT.set(lent);
    result.unwrap_or_else(|panic| match panic.is::<EndlessCalls>() {
        true => exit::now(exit::ENDLESS_CALLS),
        false => exit::cannot_run("the simulated device panicked, which is a bug in allocheck"),
    })
}
