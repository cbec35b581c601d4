//! Each allocator's hot path, called as its own users would call it.

use std::hint::black_box;

use allocheck_impls::{Basic, Fast, Handle, Locked};
use allocheck_model::sim::SimDevice;
use allocheck_model::{Address, Bytes, Setup, StreamId};

use super::{Step, Workload};

/// An allocator with its slots.
pub trait Contender {
    /// Runs the steps.
    fn run(&mut self, steps: &[Step]);
}

/// The two calls that are timed.
pub trait Timed {
    /// What a caller keeps in order to free.
    type Token: Copy;
    /// The token of a request that failed. Freeing it does nothing.
    const NOTHING: Self::Token;

    /// Requests a block.
    fn alloc(&mut self, size: u64, stream: u32) -> Self::Token;
    /// Frees a block on the stream that it was requested on.
    fn free(&mut self, token: Self::Token, stream: u32);

    /// This allocator, with the workload's slots filled.
    fn filled(self, workload: &Workload) -> Box<dyn Contender>
    where
        Self: Sized + 'static,
    {
        let mut contender =
            Box::new(Slotted { allocator: self, slots: vec![Self::NOTHING; workload.slots] });
        contender.run(&workload.fill);
        contender
    }
}

struct Slotted<A: Timed> {
    allocator: A,
    slots: Vec<A::Token>,
}

impl<A: Timed> Contender for Slotted<A> {
    fn run(&mut self, steps: &[Step]) {
        for &Step { size, slot, stream } in steps {
            let slot = &mut self.slots[slot as usize];
            if size > 0 {
                *slot = self.allocator.alloc(size, stream);
            } else {
                self.allocator.free(*slot, stream);
            }
        }
    }
}

impl Timed for (Fast<Basic>, SimDevice) {
    type Token = Handle;
    const NOTHING: Handle = Handle::NULL;

    #[inline]
    fn alloc(&mut self, size: u64, stream: u32) -> Handle {
        let block = self.0.allocate(&mut self.1, Bytes(size), StreamId(stream));
        block.inspect(|block| _ = black_box(block.address)).map_or(Self::NOTHING, Handle::from)
    }

    #[inline]
    fn free(&mut self, handle: Handle, _: u32) {
        self.0.release(&mut self.1, handle);
    }
}

impl Timed for (Locked, SimDevice) {
    type Token = Address;
    const NOTHING: Address = Address::NULL;

    #[inline]
    fn alloc(&mut self, size: u64, stream: u32) -> Address {
        let block = self.0.lock().allocate(&mut self.1, Bytes(size), StreamId(stream));
        block.map_or(Self::NOTHING, |block| block.address)
    }

    #[inline]
    fn free(&mut self, address: Address, _: u32) {
        self.0.lock().release(&mut self.1, address).expect("only live blocks are freed");
    }
}

impl Timed for offset_allocator::Allocator {
    type Token = Option<offset_allocator::Allocation>;
    const NOTHING: Self::Token = None;

    #[inline]
    fn alloc(&mut self, size: u64, _: u32) -> Self::Token {
        let block = self.allocate(size.div_ceil(512) as u32)?;
        black_box(block.offset);
        Some(block)
    }

    #[inline]
    fn free(&mut self, block: Self::Token, _: u32) {
        if let Some(block) = block {
            offset_allocator::Allocator::free(self, block);
        }
    }
}

/// The fast allocator, freed by handle.
pub fn fast(setup: &Setup, workload: &Workload) -> Box<dyn Contender> {
    (Fast::<Basic>::new(setup), SimDevice::new(&setup.device)).filled(workload)
}

/// The fast allocator under PyTorch's contract.
pub fn fast_locked(setup: &Setup, workload: &Workload) -> Box<dyn Contender> {
    (Locked::new(setup), SimDevice::new(&setup.device)).filled(workload)
}

/// The offset-allocator crate over the whole device, in units of 512 bytes.
pub fn offset_allocator(setup: &Setup, workload: &Workload) -> Box<dyn Contender> {
    let units = u32::try_from(setup.device.capacity.0 / 512).unwrap_or(u32::MAX);
    offset_allocator::Allocator::with_max_allocs(units, 2 * workload.slots as u32 + 16)
        .filled(workload)
}
