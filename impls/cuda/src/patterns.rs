//! Checks the bytes themselves: each block is filled with a word of its own, and read back after its free.
//!
//! A read is owed by every stream that uses the block, and is only made once that stream has to have
//! finished. So an allocator that hands the bytes out early has them overwritten first. Until then the
//! read waits on the host: all streams share the GPU's queue of copies, where one that is held up would
//! stop all the others.

use std::collections::BTreeMap;
use std::ptr::{NonNull, null_mut};

use allocheck_model::{Address, Bytes, Device, DriverError, Span, StreamId};
use cudarc::driver::sys;

use crate::CudaDevice;
use crate::context::{Context, check, driver};

/// The most reads that are made at once.
const READS: usize = 96;

/// The words in one read. A longer block is read at both ends and at a place between.
const WINDOW: usize = 1024;

#[derive(Clone, Copy, Debug)]
struct Read {
    block: Span,
    window: Span,
    word: u32,
}

/// A block that does not hold what was written to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error(
    "on the GPU, {stream} read {found:#x} at {address} in the block of {block}, which was filled with {word:#x}"
)]
pub struct Corruption {
    /// The block.
    pub block: Span,
    /// The stream that read it.
    pub stream: StreamId,
    address: Address,
    word: u32,
    found: u32,
}

/// The fills and reads on one GPU.
#[derive(Debug)]
pub struct Patterns {
    context: Context,
    /// Room for [`READS`] windows, in host memory that the GPU writes directly.
    pinned: NonNull<[u32; WINDOW]>,
    owed: BTreeMap<StreamId, Vec<Read>>,
    fills: u32,
    /// The first that was found.
    pub corruption: Option<Corruption>,
}

// SAFETY: the pinned memory belongs to this value alone, and the driver takes calls from any thread.
unsafe impl Send for Patterns {}

/// Whole words only; blocks are aligned.
fn words_of(block: Span) -> u64 {
    block.size.0 / 4
}

impl Patterns {
    /// Gets the GPU ready.
    pub fn new(card: &mut CudaDevice) -> Result<Patterns, DriverError> {
        let (context, mut host) = (card.context, null_mut());
        let size = READS * size_of::<[u32; WINDOW]>();
        check(driver!(context, cuMemHostAlloc(&mut host, size, sys::CU_MEMHOSTALLOC_DEVICEMAP)))?;
        let pinned = NonNull::new(host.cast()).ok_or(DriverError::Unknown)?;
        let mut patterns =
            Patterns { context, pinned, owed: BTreeMap::new(), fills: 0, corruption: None };
        // Streams take some of the GPU's memory at their first use, which is not the subject's to lose.
        let scratch = Span::new(card.malloc(Bytes::mib(2))?, Bytes::mib(2));
        for stream in (0..6).map(StreamId) {
            let word = patterns.fill(card, scratch, stream)?;
            patterns.read_later(scratch, word, stream);
            patterns.run(card, stream)?;
        }
        card.free(scratch.address).map(|()| patterns)
    }

    /// Fills a new block on its stream, after that stream's reads, and returns the word.
    pub fn fill(
        &mut self,
        card: &mut CudaDevice,
        block: Span,
        stream: StreamId,
    ) -> Result<u32, DriverError> {
        self.run(card, stream)?;
        self.fills += 1;
        let (word, handle) = (self.fills.wrapping_mul(0x9e37_79b1), card.stream(stream)?);
        if words_of(block) > 0 {
            check(driver!(
                self.context,
                cuMemsetD32Async(block.address.0, word, words_of(block) as usize, handle)
            ))?;
        }
        card.wait_stream(stream).map(|()| word)
    }

    /// Notes that a stream has yet to read a block, which it does when it is [run](Self::run).
    pub fn read_later(&mut self, block: Span, word: u32, stream: StreamId) {
        let length = words_of(block).min(WINDOW as u64);
        if length == 0 {
            return;
        }
        let last = words_of(block) - length;
        let starts = [0, last, u64::from(word) % (last + 1)];
        let reads = starts.into_iter().take(if last == 0 { 1 } else { 3 }).map(|start| {
            let window = Span::new(block.address + Bytes(4 * start), Bytes(4 * length));
            Read { block, window, word }
        });
        self.owed.entry(stream).or_default().extend(reads);
    }

    /// Makes the reads that a stream owes, and looks at what they find.
    pub fn run(&mut self, card: &mut CudaDevice, stream: StreamId) -> Result<(), DriverError> {
        let reads = self.owed.remove(&stream).unwrap_or_default();
        reads.chunks(READS).try_for_each(|some| self.read(card, some, stream))
    }

    fn read(
        &mut self,
        card: &mut CudaDevice,
        reads: &[Read],
        stream: StreamId,
    ) -> Result<(), DriverError> {
        let handle = card.stream(stream)?;
        // There are no more reads than slots, and a slot is not looked at before the stream is waited for.
        let slot = |index: usize| self.pinned.as_ptr().wrapping_add(index).cast::<u32>();
        for (index, Read { window, .. }) in reads.iter().enumerate() {
            check(driver!(
                self.context,
                cuMemcpyDtoHAsync_v2(
                    slot(index).cast(),
                    window.address.0,
                    window.size.0 as usize,
                    handle
                )
            ))?;
        }
        card.wait_stream(stream)?;
        for (index, &Read { block, window, word }) in reads.iter().enumerate() {
            // SAFETY: the stream has finished, so the GPU has written these words and no longer does.
            let words =
                unsafe { std::slice::from_raw_parts(slot(index), words_of(window) as usize) };
            if let Some(at) = words.iter().position(|found| *found != word) {
                let (address, found) = (window.address + Bytes(4 * at as u64), words[at]);
                self.corruption.get_or_insert(Corruption { block, stream, address, word, found });
            }
        }
        Ok(())
    }

    /// Runs every stream that owes a read, even if one of them fails.
    pub fn run_all(&mut self, card: &mut CudaDevice) -> Result<(), DriverError> {
        let owing: Vec<_> = self.owed.keys().copied().collect();
        let results: Vec<_> = owing.into_iter().map(|stream| self.run(card, stream)).collect();
        results.into_iter().collect()
    }
}

impl Drop for Patterns {
    fn drop(&mut self) {
        let _ = driver!(self.context, cuCtxSynchronize());
        // The pointer is the one that the driver gave, and nothing uses it any more.
        let _ = driver!(self.context, cuMemFreeHost(self.pinned.as_ptr().cast()));
    }
}
