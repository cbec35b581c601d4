//! Each allocator's hot path, called as its own users would call it.

use std::hint::black_box;

use allocheck_harness::Factory;
use allocheck_impls::{Basic, Fast, Handle, Locked};
use allocheck_model::{Address, Allocation, Allocator, Bytes, Device, Request, Setup, StreamId};

use super::workload::Verb;
use super::{SharedDevice, Step, Workload};

/// An allocator with its slots.
pub trait HotPath {
    /// Makes the workload's slots, and fills them.
    fn fill(&mut self, workload: &Workload);
    /// Runs some of the workload's steps.
    fn run(&mut self, steps: &[Step]);
    /// What makes the same allocator, with slots of its own, on another thread; if it can be shared.
    fn twin(&self) -> Option<Box<Twin>>;
}

type Twin = dyn FnOnce() -> Box<dyn HotPath> + Send;

/// The calls that are timed.
pub(crate) trait Timed: Sized + 'static {
    /// What a caller keeps in order to free.
    type Token: Copy;
    /// The token of a request that failed. Nothing that is done with it has any effect.
    const NOTHING: Self::Token;

    fn alloc(&mut self, device: &mut dyn Device, step: Step) -> Self::Token;
    fn free(&mut self, device: &mut dyn Device, token: Self::Token, step: Step);
    fn record_stream(&mut self, _: &mut dyn Device, _: Self::Token, _: Step) {}
    fn empty_cache(&mut self, _: &mut dyn Device) {}
    fn make_room_for(&mut self, _blocks: usize) {}
    fn twin(&self, _: SharedDevice) -> Option<Box<Twin>> {
        None
    }
}

struct Slotted<A: Timed> {
    allocator: A,
    device: SharedDevice,
    slots: Vec<A::Token>,
}

pub(crate) fn hot_path(allocator: impl Timed, device: SharedDevice) -> Box<dyn HotPath> {
    Box::new(Slotted { allocator, device, slots: Vec::new() })
}

impl<A: Timed> HotPath for Slotted<A> {
    fn fill(&mut self, workload: &Workload) {
        self.allocator.make_room_for(workload.slots);
        self.slots = vec![A::NOTHING; workload.slots];
        self.run(&workload.fill);
    }

    fn run(&mut self, steps: &[Step]) {
        let Slotted { allocator, device, slots } = self;
        let slots = slots.as_mut_slice();
        for &step in steps {
            let slot = &mut slots[step.slot as usize];
            if step.verb == Verb::Alloc {
                *slot = allocator.alloc(device, step);
            } else if step.verb == Verb::Free {
                allocator.free(device, *slot, step);
            } else {
                rare_step(allocator, device, *slot, step);
            }
        }
    }

    fn twin(&self) -> Option<Box<Twin>> {
        self.allocator.twin(self.device.clone())
    }
}

/// Apart, so that the loop has two branches and no jump table.
#[inline(never)]
fn rare_step<A: Timed>(allocator: &mut A, device: &mut dyn Device, token: A::Token, step: Step) {
    match step.verb {
        Verb::Use => allocator.record_stream(device, token, step),
        _ => allocator.empty_cache(device),
    }
}

impl Step {
    #[inline]
    pub(crate) fn request(self) -> Request {
        Request::new(Bytes(self.size), StreamId(self.stream.into()))
    }
}

impl Timed for Fast<Basic> {
    type Token = Handle;
    const NOTHING: Handle = Handle::NULL;

    #[inline(always)]
    fn alloc(&mut self, device: &mut dyn Device, step: Step) -> Handle {
        let block = self.allocate(device, Bytes(step.size), step.request().stream);
        block.inspect(|block| _ = black_box(block.address)).map_or(Self::NOTHING, Handle::from)
    }

    #[inline(always)]
    fn free(&mut self, device: &mut dyn Device, handle: Handle, _: Step) {
        self.release(device, handle);
    }

    fn record_stream(&mut self, _: &mut dyn Device, handle: Handle, step: Step) {
        self.share(handle, step.request().stream);
    }

    fn empty_cache(&mut self, device: &mut dyn Device) {
        self.flush(device, None);
    }
}

impl Timed for Locked {
    type Token = Address;
    const NOTHING: Address = Address::NULL;

    #[inline(always)]
    fn alloc(&mut self, device: &mut dyn Device, step: Step) -> Address {
        let block = self.lock().allocate(device, Bytes(step.size), step.request().stream);
        block.map_or(Self::NOTHING, |block| block.address)
    }

    #[inline(always)]
    fn free(&mut self, device: &mut dyn Device, address: Address, _: Step) {
        self.lock().release(device, address).expect("only live blocks are freed");
    }

    fn record_stream(&mut self, _: &mut dyn Device, address: Address, step: Step) {
        self.lock().share(address, step.request().stream).expect("only live blocks are used");
    }

    fn empty_cache(&mut self, device: &mut dyn Device) {
        self.lock().fast().flush(device, None);
    }

    fn twin(&self, device: SharedDevice) -> Option<Box<Twin>> {
        let same = self.clone();
        Some(Box::new(|| hot_path(same, device)))
    }
}

/// Over 2 TiB in units of 512 bytes, so that it rounds as PyTorch does.
impl Timed for offset_allocator::Allocator {
    type Token = Option<offset_allocator::Allocation>;
    const NOTHING: Self::Token = None;

    #[inline(always)]
    fn alloc(&mut self, _: &mut dyn Device, step: Step) -> Self::Token {
        self.allocate(step.size.div_ceil(512) as u32).inspect(|block| _ = black_box(block.offset))
    }

    #[inline(always)]
    fn free(&mut self, _: &mut dyn Device, block: Self::Token, _: Step) {
        if let Some(block) = block {
            offset_allocator::Allocator::free(self, block);
        }
    }

    fn make_room_for(&mut self, blocks: usize) {
        *self = offset_allocator::Allocator::with_max_allocs(u32::MAX, 2 * blocks as u32 + 16);
    }
}

/// The library's own two functions are called with nothing of ours around them.
#[cfg(target_os = "linux")]
impl Timed for allocheck_foreign::Library {
    type Token = u64;
    const NOTHING: u64 = 0;

    #[inline(always)]
    fn alloc(&mut self, _: &mut dyn Device, step: Step) -> u64 {
        (self.malloc)(step.size, 0, step.request().stream.into())
    }

    #[inline(always)]
    fn free(&mut self, _: &mut dyn Device, block: u64, step: Step) {
        if block != 0 {
            (self.free)(block, step.size, 0, step.request().stream.into());
        }
    }

    fn record_stream(&mut self, device: &mut dyn Device, block: u64, step: Step) {
        Allocator::record_stream(
            self,
            device,
            Allocation::at(Address(block)),
            step.request().stream,
        );
    }

    fn empty_cache(&mut self, device: &mut dyn Device) {
        Allocator::empty_cache(self, device, None);
    }

    fn twin(&self, device: SharedDevice) -> Option<Box<Twin>> {
        let same = *self;
        Some(Box::new(move || hot_path(same, device)))
    }
}

impl Timed for Box<dyn Allocator> {
    type Token = Option<Allocation>;
    const NOTHING: Self::Token = None;

    fn alloc(&mut self, device: &mut dyn Device, step: Step) -> Self::Token {
        (**self).alloc(device, step.request()).ok()
    }

    fn free(&mut self, device: &mut dyn Device, block: Self::Token, step: Step) {
        if let Some(block) = block {
            (**self).free(device, block, step.request());
        }
    }

    fn record_stream(&mut self, device: &mut dyn Device, block: Self::Token, step: Step) {
        if let Some(block) = block.filter(|_| self.features().record_stream) {
            (**self).record_stream(device, block, step.request().stream);
        }
    }

    fn empty_cache(&mut self, device: &mut dyn Device) {
        if self.features().empty_cache {
            (**self).empty_cache(device, None);
        }
    }
}

/// The fast allocator, freed by handle.
pub fn fast(setup: &Setup, device: SharedDevice) -> Box<dyn HotPath> {
    hot_path(Fast::<Basic>::new(setup), device)
}

/// The fast allocator under PyTorch's contract.
pub fn fast_locked(setup: &Setup, device: SharedDevice) -> Box<dyn HotPath> {
    hot_path(Locked::new(setup), device)
}

/// The offset-allocator crate.
pub fn offset_allocator(_: &Setup, device: SharedDevice) -> Box<dyn HotPath> {
    hot_path(offset_allocator::Allocator::with_max_allocs(1, 2), device)
}

pub(crate) fn through_the_trait(
    new: &Factory,
    setup: &Setup,
    mut device: SharedDevice,
) -> Box<dyn HotPath> {
    hot_path(new(setup, &mut device), device)
}
