//! Just enough of a GPU's contents to run fills and reads, which finish at once.
//!
//! Only what a memset wrote can be read back. The rest reads as zeros.

use std::sync::{LazyLock, Mutex, MutexGuard};

use allocheck_model::DriverError;
use rangemap::RangeMap;

use super::calls::{Answer, Out, put};

fn words() -> MutexGuard<'static, RangeMap<u64, u32>> {
    static WORDS: LazyLock<Mutex<RangeMap<u64, u32>>> = LazyLock::new(Mutex::default);
    WORDS.lock().expect("a panic ends the process")
}

pub(super) fn fill(address: u64, word: u32, count: u64) -> Answer {
    if count > 0 {
        words().insert(address..address.saturating_add(4 * count), word);
    }
    Ok(())
}

pub(super) fn read(host: usize, address: u64, size: u64) -> Answer {
    if host == 0 || !(host as u64 | address | size).is_multiple_of(4) {
        return Err(DriverError::NotSupported.into());
    }
    // SAFETY: the caller has `size` bytes there, as for the real driver.
    let host = unsafe { std::slice::from_raw_parts_mut(host as *mut u32, size as usize / 4) };
    let index = |at: u64| (at.clamp(address, address + size) - address) as usize / 4;
    host.fill(0);
    for (at, word) in words().overlapping(address..address + size) {
        host[index(at.start)..index(at.end)].fill(*word);
    }
    Ok(())
}

pub(super) fn allocate_on_host(out: Out<usize>, size: usize) -> Answer {
    // SAFETY: `calloc` has no preconditions.
    put(out, unsafe { libc::calloc(size, 1) } as usize)
}

pub(super) fn free_on_host(memory: usize) -> Answer {
    // SAFETY: the caller passes what `allocate_on_host` gave, as it must to the real driver.
    unsafe { libc::free(memory as *mut libc::c_void) };
    Ok(())
}
