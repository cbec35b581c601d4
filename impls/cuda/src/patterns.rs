//! Checks the bytes themselves: each block is filled with a word of its own, and read back at its free.
//!
//! A read is queued on every stream that uses the block, behind a gate: a wait on a word of host memory.
//! So the stream really is busy with those bytes until the gate is opened, and an allocator that hands them
//! out early has them overwritten first. Opening a gate early is always allowed, and only hides faults. It
//! is done before anything that waits, so that nothing can wait on a closed gate.

use std::ptr::{NonNull, null_mut};
use std::sync::atomic::{AtomicU32, Ordering};

use allocheck_model::{Address, Bytes, Device, DriverError, Span, StreamId};
use cudarc::driver::sys;

use crate::CudaDevice;
use crate::context::{Context, check, driver};

/// Streams beyond these are not held, since a card has 8 queues and a held stream blocks the one it is on.
const HELD_STREAMS: usize = 6;

/// The most reads that wait on one stream, which is far from filling its queue.
const READS: usize = 96;

/// The words in one read. A longer block is read at both ends and at a place between.
const WINDOW: usize = 1024;

/// Host memory that the card reads and writes directly.
#[repr(C)]
struct Pinned {
    gates: [AtomicU32; HELD_STREAMS],
    windows: [[[u32; WINDOW]; READS]; HELD_STREAMS],
}

#[derive(Clone, Copy, Debug)]
struct Read {
    block: Span,
    window: Span,
    word: u32,
}

/// A block that does not hold what was written to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error(
    "on the card, {stream} read {found:#x} at {address} in the block of {block}, which was filled with {word:#x}"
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

/// The fills and reads on one card.
#[derive(Debug)]
pub struct Patterns {
    context: Context,
    pinned: NonNull<Pinned>,
    /// The card's address of the gates.
    gates: u64,
    reads: [Vec<Read>; HELD_STREAMS],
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
    /// Gets the card's streams ready.
    pub fn new(card: &mut CudaDevice) -> Result<Patterns, DriverError> {
        let (context, mut host, mut gates) = (card.context, null_mut(), 0);
        check(driver!(
            context,
            cuMemHostAlloc(&mut host, size_of::<Pinned>(), sys::CU_MEMHOSTALLOC_DEVICEMAP)
        ))?;
        let pinned = NonNull::new(host.cast::<Pinned>()).ok_or(DriverError::Unknown)?;
        // SAFETY: the memory is new and large enough, and zeros are a valid value.
        unsafe { pinned.write_bytes(0, 1) };
        let mut patterns = Patterns {
            context,
            pinned,
            gates,
            reads: Default::default(),
            fills: 0,
            corruption: None,
        };
        check(driver!(context, cuMemHostGetDevicePointer_v2(&mut gates, host, 0)))?;
        patterns.gates = gates;
        // The driver sets some things up at their first use, and may wait for the whole card to do it.
        let scratch = Span::new(card.malloc(Bytes::mib(2))?, Bytes::mib(2));
        for stream in (0..HELD_STREAMS as u32).map(StreamId) {
            let word = patterns.fill(card, scratch, stream)?;
            patterns.read_later(card, scratch, word, stream)?;
            patterns.run(card, stream)?;
        }
        card.free(scratch.address).map(|()| patterns)
    }

    fn gate(&self, index: usize) -> &AtomicU32 {
        // SAFETY: the memory lives as long as `self`, and the card only reads the gates.
        unsafe { &(*self.pinned.as_ptr()).gates[index] }
    }

    /// Fills a new block on its stream, and returns the word.
    pub fn fill(
        &mut self,
        card: &mut CudaDevice,
        block: Span,
        stream: StreamId,
    ) -> Result<u32, DriverError> {
        self.fills += 1;
        let (word, handle) = (self.fills.wrapping_mul(0x9e37_79b1), card.stream(stream)?);
        if words_of(block) > 0 {
            check(driver!(
                self.context,
                cuMemsetD32Async(block.address.0, word, words_of(block) as usize, handle)
            ))?;
        }
        self.run(card, stream).map(|()| word)
    }

    /// Queues reads of a block on a stream, which stays busy with them until it is [run](Self::run).
    pub fn read_later(
        &mut self,
        card: &mut CudaDevice,
        block: Span,
        word: u32,
        stream: StreamId,
    ) -> Result<(), DriverError> {
        let (index, length) = (stream.0 as usize, words_of(block).min(WINDOW as u64));
        if index >= HELD_STREAMS || length == 0 {
            return Ok(());
        }
        if self.reads[index].len() + 3 > READS {
            self.run(card, stream)?;
        }
        let handle = card.stream(stream)?;
        if self.reads[index].is_empty() {
            let (gate, next) = (
                self.gates + 4 * index as u64,
                self.gate(index).load(Ordering::Relaxed).wrapping_add(1),
            );
            let at_least = sys::CUstreamWaitValue_flags::CU_STREAM_WAIT_VALUE_GEQ as u32;
            check(driver!(self.context, cuStreamWaitValue32_v2(handle, gate, next, at_least)))?;
        }
        let last = words_of(block) - length;
        for start in
            [0, last, u64::from(word) % (last + 1)].into_iter().take(if last == 0 { 1 } else { 3 })
        {
            let window = Span::new(block.address + Bytes(4 * start), Bytes(4 * length));
            // SAFETY: the slot is inside the pinned memory, and is not read before the stream is waited for.
            let slot =
                unsafe { &raw mut (*self.pinned.as_ptr()).windows[index][self.reads[index].len()] };
            self.reads[index].push(Read { block, window, word });
            check(driver!(
                self.context,
                cuMemcpyDtoHAsync_v2(slot.cast(), window.address.0, window.size.0 as usize, handle)
            ))?;
        }
        Ok(())
    }

    /// Opens a stream's gate, waits for the stream, and looks at what it read.
    pub fn run(&mut self, card: &mut CudaDevice, stream: StreamId) -> Result<(), DriverError> {
        let index = stream.0 as usize;
        let reads = self.reads.get_mut(index).map(std::mem::take).unwrap_or_default();
        if !reads.is_empty() {
            self.gate(index).fetch_add(1, Ordering::SeqCst);
        }
        card.wait_stream(stream)?;
        for (slot, Read { block, window, word }) in reads.into_iter().enumerate() {
            // SAFETY: the stream has finished, so the card no longer writes to this slot.
            let words = unsafe {
                &(&(*self.pinned.as_ptr()).windows[index][slot])[..words_of(window) as usize]
            };
            if let Some(at) = words.iter().position(|found| *found != word) {
                let address = window.address + Bytes(4 * at as u64);
                self.corruption.get_or_insert(Corruption {
                    block,
                    stream,
                    address,
                    word,
                    found: words[at],
                });
            }
        }
        Ok(())
    }

    /// Runs every stream that is held, even if one of them fails.
    pub fn run_all(&mut self, card: &mut CudaDevice) -> Result<(), DriverError> {
        let held: Vec<_> =
            (0..HELD_STREAMS).filter(|index| !self.reads[*index].is_empty()).collect();
        let results: Vec<_> =
            held.into_iter().map(|index| self.run(card, StreamId(index as u32))).collect();
        results.into_iter().collect()
    }
}

impl Drop for Patterns {
    fn drop(&mut self) {
        (0..HELD_STREAMS).for_each(|index| _ = self.gate(index).fetch_add(1, Ordering::SeqCst));
        let _ = driver!(self.context, cuCtxSynchronize());
        // The pointer is the one that the driver gave, and nothing uses it any more.
        let _ = driver!(self.context, cuMemFreeHost(self.pinned.as_ptr().cast()));
    }
}
