//! Each allocator's hot path, called as its own users would call it.

use std::hint::black_box;

use allocheck_harness::{Caller, Factory, change_device};
use allocheck_impls::{Basic, Fast, Handle, Locked};
use allocheck_model::trace::{self, Resolver};
use allocheck_model::{
    Address, Allocation, Allocator, Bytes, Device, Features, Op, Request, Setup, StreamId,
};

use super::workload::Verb;
use super::{SharedDevice, Step, Workload};
use crate::subjects::sub_allocator::OffsetAllocator;

/// An allocator with its slots.
pub trait HotPath {
    /// What the allocator takes.
    fn features(&self) -> Features;
    /// Makes the workload's slots. Its `fill` steps are to be run next.
    fn prepare(&mut self, workload: &Workload);
    /// Runs some of the workload's steps.
    fn run(&mut self, steps: &[Step]);
    /// How many requests have failed so far.
    fn failed(&self) -> u64;
    /// What makes the same allocator, with slots of its own, on another thread; if it can be shared.
    fn twin(&self) -> Option<Box<Twin>>;
}

type Twin = dyn FnOnce(&Setup) -> Box<dyn HotPath> + Send;

/// The calls that are timed.
pub(crate) trait Timed: Sized + 'static {
    /// What a caller keeps in order to free.
    type Token: Copy;
    /// The token of a request that failed. Nothing that is done with it has any effect.
    const NOTHING: Self::Token;

    fn alloc(&mut self, device: &mut dyn Device, step: Step) -> Option<Self::Token>;
    fn free(&mut self, device: &mut dyn Device, token: Self::Token, step: Step);
    /// The way in for the ops that are not on the hot path.
    fn allocator(&mut self) -> &mut dyn Allocator;
    fn record_stream(&mut self, _: &mut dyn Device, _: Self::Token, _: Step) {}
    fn make_room_for(&mut self, _blocks: usize) {}
    fn twin(&self, _: SharedDevice) -> Option<Box<Twin>> {
        None
    }
    /// Makes calls, and says whether they ended without an exception for running out of memory.
    #[inline(always)]
    fn catching(calls: impl FnOnce()) -> bool {
        calls();
        true
    }
}

struct Slotted<A: Timed> {
    allocator: A,
    features: Features,
    device: SharedDevice,
    slots: Vec<A::Token>,
    others: Vec<Op>,
    resolver: Resolver,
    failed: u64,
}

pub(crate) fn hot_path(
    mut allocator: impl Timed,
    setup: &Setup,
    device: SharedDevice,
) -> Box<dyn HotPath> {
    let features = setup.contract.narrow(allocator.allocator().features());
    let resolver = Resolver::new(setup, features);
    let (slots, others, failed) = Default::default();
    Box::new(Slotted { allocator, features, device, slots, others, resolver, failed })
}

impl<A: Timed> Slotted<A> {
    #[inline(always)]
    fn run_until_thrown(&mut self, steps: &mut std::slice::Iter<Step>) {
        let Slotted { allocator, features, device, slots, others, resolver, failed } = self;
        let slots = slots.as_mut_slice();
        for &step in steps {
            let slot = &mut slots[step.slot as usize];
            if step.verb == Verb::Alloc {
                *slot = allocator.alloc(device, step).unwrap_or_else(|| nothing::<A>(failed));
            } else if step.verb == Verb::Free {
                allocator.free(device, *slot, step);
            } else {
                rare_step(allocator, device, *slot, step, (features, others, resolver));
            }
        }
    }
}

impl<A: Timed> HotPath for Slotted<A> {
    fn features(&self) -> Features {
        self.features
    }

    fn prepare(&mut self, workload: &Workload) {
        self.allocator.make_room_for(workload.slots);
        self.slots = vec![A::NOTHING; workload.slots];
        self.others.clone_from(&workload.others);
    }

    fn run(&mut self, steps: &[Step]) {
        let mut rest = steps.iter();
        while !A::catching(|| self.run_until_thrown(&mut rest)) {
            let thrower = steps[steps.len() - rest.len() - 1];
            if thrower.verb == Verb::Alloc {
                self.slots[thrower.slot as usize] = nothing::<A>(&mut self.failed);
            }
        }
    }

    fn failed(&self) -> u64 {
        self.failed
    }

    fn twin(&self) -> Option<Box<Twin>> {
        self.allocator.twin(self.device.clone())
    }
}

#[cold]
fn nothing<A: Timed>(failed: &mut u64) -> A::Token {
    *failed += 1;
    A::NOTHING
}

/// Apart, so that the loop has two branches and no jump table.
#[inline(never)]
fn rare_step<A: Timed>(
    allocator: &mut A,
    device: &mut SharedDevice,
    token: A::Token,
    step: Step,
    (features, others, resolver): (&Features, &[Op], &mut Resolver),
) {
    if step.verb == Verb::Other {
        device.lend(|device| match resolver.resolve(&others[step.size as usize]) {
            Some(trace::Step::Device(change)) => _ = change_device(device, change),
            Some(step) => _ = Caller::default().call(allocator.allocator(), device, &step),
            None => {}
        });
    } else if features.record_stream {
        allocator.record_stream(device, token, step);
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
    fn alloc(&mut self, device: &mut dyn Device, step: Step) -> Option<Handle> {
        let block = self.allocate(device, Bytes(step.size), step.request().stream);
        block.inspect(|block| _ = black_box(block.address)).ok().map(Handle::from)
    }

    #[inline(always)]
    fn free(&mut self, device: &mut dyn Device, handle: Handle, _: Step) {
        self.release(device, handle);
    }

    fn allocator(&mut self) -> &mut dyn Allocator {
        self
    }

    fn record_stream(&mut self, _: &mut dyn Device, handle: Handle, step: Step) {
        self.share(handle, step.request().stream);
    }
}

impl Timed for Locked {
    type Token = Address;
    const NOTHING: Address = Address::NULL;

    #[inline(always)]
    fn alloc(&mut self, device: &mut dyn Device, step: Step) -> Option<Address> {
        let block = self.lock().allocate(device, Bytes(step.size), step.request().stream);
        block.ok().map(|block| block.address)
    }

    #[inline(always)]
    fn free(&mut self, device: &mut dyn Device, address: Address, _: Step) {
        self.lock().release(device, address).expect("only live blocks are freed");
    }

    fn allocator(&mut self) -> &mut dyn Allocator {
        self
    }

    fn record_stream(&mut self, _: &mut dyn Device, address: Address, step: Step) {
        self.lock().share(address, step.request().stream).expect("only live blocks are used");
    }

    fn twin(&self, device: SharedDevice) -> Option<Box<Twin>> {
        let same = self.clone();
        Some(Box::new(|setup| hot_path(same, setup, device)))
    }
}

impl Timed for OffsetAllocator {
    type Token = Option<offset_allocator::Allocation>;
    const NOTHING: Self::Token = None;

    #[inline(always)]
    fn alloc(&mut self, device: &mut dyn Device, step: Step) -> Option<Self::Token> {
        self.allocate(device, Bytes(step.size))
            .inspect(|block| _ = black_box(block.offset))
            .map(Some)
    }

    #[inline(always)]
    fn free(&mut self, _: &mut dyn Device, block: Self::Token, _: Step) {
        if let Some(block) = block {
            self.release(block);
        }
    }

    fn allocator(&mut self) -> &mut dyn Allocator {
        self
    }

    fn make_room_for(&mut self, blocks: usize) {
        self.nodes = 2 * blocks as u32 + 16;
    }
}

/// The library's own two functions are called with nothing of ours around them.
#[cfg(target_os = "linux")]
impl Timed for allocheck_foreign::Library {
    type Token = Address;
    const NOTHING: Address = Address::NULL;

    #[inline(always)]
    fn alloc(&mut self, _: &mut dyn Device, step: Step) -> Option<Address> {
        Some(self.bare_malloc(step.request())).filter(|block| *block != Address::NULL)
    }

    #[inline(always)]
    fn free(&mut self, _: &mut dyn Device, block: Address, step: Step) {
        if block != Address::NULL {
            self.bare_free(block, step.request());
        }
    }

    fn allocator(&mut self) -> &mut dyn Allocator {
        self
    }

    fn record_stream(&mut self, device: &mut dyn Device, block: Address, step: Step) {
        Allocator::record_stream(self, device, Allocation::at(block), step.request().stream);
    }

    fn twin(&self, device: SharedDevice) -> Option<Box<Twin>> {
        let same = *self;
        Some(Box::new(move |setup| hot_path(same, setup, device)))
    }

    #[inline(always)]
    fn catching(calls: impl FnOnce()) -> bool {
        Self::catching(calls)
    }
}

impl Timed for Box<dyn Allocator> {
    type Token = Option<Allocation>;
    const NOTHING: Self::Token = None;

    fn alloc(&mut self, device: &mut dyn Device, step: Step) -> Option<Self::Token> {
        (**self).alloc(device, step.request()).ok().map(Some)
    }

    fn free(&mut self, device: &mut dyn Device, block: Self::Token, step: Step) {
        if let Some(block) = block {
            (**self).free(device, block, step.request());
        }
    }

    fn allocator(&mut self) -> &mut dyn Allocator {
        &mut **self
    }

    fn record_stream(&mut self, device: &mut dyn Device, block: Self::Token, step: Step) {
        if let Some(block) = block {
            (**self).record_stream(device, block, step.request().stream);
        }
    }
}

/// The fast allocator, freed by handle and with few statistics.
pub fn fast(setup: &Setup, device: SharedDevice) -> Box<dyn HotPath> {
    hot_path(Fast::<Basic>::new(setup), setup, device)
}

/// The fast allocator under PyTorch's contract.
pub fn fast_locked(setup: &Setup, device: SharedDevice) -> Box<dyn HotPath> {
    hot_path(Locked::new(setup), setup, device)
}

/// The offset-allocator crate.
pub fn offset_allocator(setup: &Setup, device: SharedDevice) -> Box<dyn HotPath> {
    hot_path(OffsetAllocator::new(setup), setup, device)
}

pub(crate) fn through_the_trait(
    new: &Factory,
    setup: &Setup,
    mut device: SharedDevice,
) -> Box<dyn HotPath> {
    hot_path(new(setup, &mut device), setup, device)
}
