//! Just enough of a card's contents to run fills and reads, in stream order and behind waits on host words.
//!
//! Only what a memset wrote can be read back. The rest reads as zeros.

use std::collections::{BTreeMap, VecDeque};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{LazyLock, Mutex};

use allocheck_model::{DriverError, StreamId};
use rangemap::RangeMap;

use super::calls::{Answer, Out, put};
use super::{StreamHandle, exit};

pub(super) enum Work {
    Fill { address: u64, word: u32, count: u64 },
    Read { host: usize, address: u64, size: u64 },
    WaitFor { host: usize, value: u32 },
}

#[derive(Default)]
struct Contents {
    words: RangeMap<u64, u32>,
    /// The work that is held up, by stream.
    queues: BTreeMap<StreamId, VecDeque<Work>>,
}

static CONTENTS: LazyLock<Mutex<Contents>> = LazyLock::new(Mutex::default);

impl Work {
    /// Does the work, and says whether it could.
    fn run(&self, words: &mut RangeMap<u64, u32>) -> bool {
        match *self {
            Work::Fill { count: 0, .. } => {}
            Work::Fill { address, word, count } => {
                words.insert(address..address.saturating_add(4 * count), word)
            }
            Work::Read { host, address, size } => {
                // SAFETY: the caller keeps `size` bytes there until the stream is done, as for the real driver.
                let host =
                    unsafe { std::slice::from_raw_parts_mut(host as *mut u32, size as usize / 4) };
                let index = |at: u64| (at.clamp(address, address + size) - address) as usize / 4;
                host.fill(0);
                words
                    .overlapping(address..address + size)
                    .for_each(|(at, word)| host[index(at.start)..index(at.end)].fill(*word));
            }
            Work::WaitFor { host, value } => {
                // SAFETY: it is a word of the host memory that the stand-in gave out.
                let now = unsafe { AtomicU32::from_ptr(host as *mut u32) }.load(Ordering::SeqCst);
                return now.wrapping_sub(value) as i32 >= 0;
            }
        }
        true
    }
}

/// Does all the work that can be done, and says whether any of `stream`'s, or of any stream's, is left.
fn is_held_up(stream: Option<StreamId>, new: Option<Work>) -> bool {
    let Contents { words, queues } = &mut *CONTENTS.lock().expect("a panic ends the process");
    if let Some((stream, work)) = stream.zip(new) {
        queues.entry(stream).or_default().push_back(work);
    }
    queues.retain(|_, queue| {
        while queue.pop_front_if(|work| work.run(words)).is_some() {}
        !queue.is_empty()
    });
    stream.map_or(!queues.is_empty(), |stream| queues.contains_key(&stream))
}

pub(super) fn queue(stream: StreamHandle, work: Work) -> Answer {
    if matches!(work, Work::Read { host, address, size } if host == 0 || !(host as u64 | address | size).is_multiple_of(4))
    {
        return Err(DriverError::NotSupported.into());
    }
    is_held_up(Some(stream.into()), Some(work));
    Ok(())
}

/// For a call that waits for one stream, or for all.
pub(super) fn finish(stream: Option<StreamHandle>) {
    if is_held_up(stream.map(StreamId::from), None) {
        exit::cannot_run(
            "a stream that waits on a host word was waited for, which would block for ever",
        );
    }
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
