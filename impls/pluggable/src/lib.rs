//! The fast allocator for `torch.cuda.memory.CUDAPluggableAllocator`, with the symbols of `allocheck.h`.
//!
//! Install it with `allocheck.install()`, which also sets the `record_stream` hook that PyTorch leaves
//! out by default (R62). No panic crosses these functions.
#![allow(unsafe_code, reason = "this is the C boundary")]

mod cards;
mod errors;

use std::ffi::{CStr, c_char, c_int};

use allocheck_model::{Address, Allocator, Bytes, Counter, MemoryStats};

pub use cards::Stream;
use errors::contained;

/// A block of `size` bytes for use on `stream`.
///
/// PyTorch would make a tensor at address 0 of a null result, so under PyTorch a failure is thrown as one of
/// its own errors (R64). Elsewhere the result is null, and `allocheck_last_error` has the message.
#[unsafe(no_mangle)]
pub extern "C-unwind" fn allocheck_malloc(size: usize, device: c_int, stream: Stream) -> u64 {
    let block = contained(|| cards::open(device)?.allocate(Bytes(size as u64), stream));
    block
        .unwrap_or_else(|| {
            errors::throw_under_pytorch();
            Address::NULL
        })
        .0
}

/// Takes a block back.
#[unsafe(no_mangle)]
pub extern "C" fn allocheck_free(block: u64, _size: usize, device: c_int, _stream: usize) {
    if block != 0 && contained(|| cards::open(device)?.release(Address(block))).is_none() {
        errors::print_last();
    }
}

/// Notes that a block is in use on `stream` too. PyTorch also calls this for memory that is not ours.
#[unsafe(no_mangle)]
pub extern "C" fn allocheck_record_stream(block: u64, stream: Stream) {
    contained(|| Ok(cards::opened().any(|mut card| card.share(Address(block), stream))));
}

/// Returns cached memory to the driver, on every GPU.
#[unsafe(no_mangle)]
pub extern "C" fn allocheck_empty_cache() {
    contained(|| Ok(cards::opened().map(|mut card| card.empty_cache()).count()));
}

/// Sets the policy, spelt as on allocheck's command line, for the GPUs that have not been used yet.
/// Returns null, or what is wrong with it.
///
/// # Safety
/// `policy` must be a C string.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn allocheck_set_policy(policy: *const c_char, limit: u64) -> *const c_char {
    // SAFETY: the caller's promise.
    let policy = unsafe { CStr::from_ptr(policy) }.to_string_lossy();
    let limit = Some(Bytes(limit)).filter(|_| limit != u64::MAX);
    contained(|| cards::configure(&policy, limit)).map_or_else(errors::last, |()| std::ptr::null())
}

/// The same, as allocheck calls it.
///
/// # Safety
/// `policy` must be a C string.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn allocheck_configure(
    policy: *const c_char,
    _settings: *const c_char,
    limit: u64,
) {
    // SAFETY: the caller's promise.
    if !unsafe { allocheck_set_policy(policy, limit) }.is_null() {
        errors::print_last();
    }
}

/// The message of this thread's last failure.
#[unsafe(no_mangle)]
pub extern "C" fn allocheck_last_error() -> *const c_char {
    errors::last()
}

/// What every address is a multiple of.
#[unsafe(no_mangle)]
pub extern "C" fn allocheck_alignment() -> usize {
    512
}

/// The counters, added up over the GPUs that have been used.
#[unsafe(no_mangle)]
pub extern "C" fn allocheck_counters(values: &mut [u64; Counter::ALL.len()]) {
    *values = [0; _];
    contained(|| {
        for counters in cards::opened().map(|mut card| card.allocator.fast().counters()) {
            counters.iter().for_each(|(counter, value)| values[counter as usize] += value);
        }
        Ok(())
    });
}

/// One GPU's `memory_stats()` as JSON, which lasts until this thread's next call; or null.
#[unsafe(no_mangle)]
pub extern "C" fn allocheck_stats_json(device: c_int) -> *const c_char {
    let stats = contained(|| Ok(cards::open(device)?.allocator.fast().memory_stats()));
    stats.flatten().as_ref().map(MemoryStats::by_key).map_or(std::ptr::null(), |stats| {
        errors::keep(serde_json::json!(stats).to_string());
        errors::last()
    })
}
