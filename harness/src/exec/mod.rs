//! Runs ops on an allocator. Nothing here judges: a [`Session`](crate::Session) adds the checks.

mod caller;

use allocheck_model::sim::SimDevice;
use allocheck_model::trace::{DeviceChange, NewBlock, Resolver, Slot, Step};
use allocheck_model::{
    Address, AllocError, AllocId, Allocation, Allocator, Bytes, Counter, Counters, Features, Op,
    PoolId, Request, Segment, Setup,
};
use serde::{Deserialize, Serialize};

pub use caller::{Caller, Response};

/// The three sizes of an allocator's memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Usage {
    /// What callers asked for.
    pub requested: Bytes,
    /// What their blocks take.
    pub allocated: Bytes,
    /// What the driver has given.
    pub reserved: Bytes,
}

impl Usage {
    #[inline]
    pub(crate) fn raise_to(&mut self, now: Usage) {
        self.requested = self.requested.max(now.requested);
        self.allocated = self.allocated.max(now.allocated);
        self.reserved = self.reserved.max(now.reserved);
    }
}

/// An allocator on a device.
pub struct Executor {
    pub(crate) allocator: Box<dyn Allocator>,
    pub(crate) device: SimDevice,
    pub(crate) resolver: Resolver,
    caller: Caller,
    /// What the live blocks were asked for, and what they take.
    requested: u64,
    allocated: u64,
    refused_claims: u64,
}

impl Executor {
    /// Puts an empty allocator on the setup's device. A starting layout is not taken.
    pub fn start(allocator: Box<dyn Allocator>, setup: &Setup) -> Executor {
        let resolver = Resolver::new(setup, allocator.features());
        Executor::new(allocator, SimDevice::new(&setup.device), resolver)
    }

    pub(crate) fn new(
        allocator: Box<dyn Allocator>,
        device: SimDevice,
        resolver: Resolver,
    ) -> Executor {
        let (caller, requested, allocated, refused_claims) = Default::default();
        Executor { allocator, device, resolver, caller, requested, allocated, refused_claims }
    }

    /// Runs one op, or ignores it if it does not apply. The error is that of a request.
    #[inline(always)]
    pub fn apply(&mut self, op: &Op) -> Result<(), AllocError> {
        self.device.begin_op();
        // Naming the two common steps here lets the compiler keep them in registers.
        match *op {
            Op::Alloc { id, request, pool: PoolId::DEFAULT } => {
                let Some(new) = self.resolver.new_block(id, request) else { return Ok(()) };
                self.run(&Step::Alloc(new))
            }
            Op::Free(id) => {
                let Some(slot) = self.resolver.forget(id) else { return Ok(()) };
                self.run(&Step::Free(slot))
            }
            _ => self.apply_any(op),
        }
    }

    #[inline(never)]
    fn apply_any(&mut self, op: &Op) -> Result<(), AllocError> {
        self.resolver.resolve(op).map_or(Ok(()), |step| self.run(&step))
    }

    #[inline(always)]
    fn run(&mut self, step: &Step) -> Result<(), AllocError> {
        match self.execute(step) {
            Some(Err(error)) => Err(error),
            Some(Ok(_)) | None => Ok(()),
        }
    }

    /// Runs a step that the resolver has just given.
    #[inline(always)]
    pub(crate) fn execute(&mut self, step: &Step) -> Option<Response> {
        match *step {
            Step::Free(slot) => _ = self.give_up(slot),
            Step::Device(change) => {
                self.refused_claims += u64::from(!change_device(&mut self.device, change));
            }
            _ => {}
        }
        let response = self.caller.call(&mut *self.allocator, &mut self.device, step)?;
        self.note_response(step.new_block()?, response.as_ref().ok());
        Some(response)
    }

    #[inline(always)]
    fn note_response(&mut self, new: &NewBlock, block: Option<&Allocation>) {
        if block.is_none() || !self.device.seen().calls.is_empty() {
            self.resolver.note_possible_flush();
        }
        match block {
            Some(block) => self.count(block, new.request),
            None => _ = self.resolver.forget(new.id),
        }
    }

    /// The sums wrap, since nothing has yet checked the sizes that a subject tells.
    #[inline(always)]
    fn count(&mut self, block: &Allocation, request: Request) {
        self.requested = self.requested.wrapping_add(request.size.0);
        self.allocated = self.allocated.wrapping_add(block.size.unwrap_or(request.size).0);
    }

    /// Takes a block that came another way: from a starting layout, or from another thread.
    pub(crate) fn receive(&mut self, slot: Slot, block: Allocation, request: Request) {
        self.caller.keep(slot, block, request);
        self.count(&block, request);
    }

    /// The block in a slot, which is about to be freed.
    #[inline(always)]
    pub(crate) fn give_up(&mut self, slot: Slot) -> (Allocation, Request) {
        let (block, request) = self.caller.block(slot);
        self.requested = self.requested.wrapping_sub(request.size.0);
        self.allocated = self.allocated.wrapping_sub(block.size.unwrap_or(request.size).0);
        (block, request)
    }

    /// What the allocator takes and promises.
    #[inline]
    pub fn features(&self) -> &Features {
        self.resolver.features()
    }

    /// How often a library or another process has found no room on the GPU.
    #[inline]
    pub fn refused_claims(&self) -> u64 {
        self.refused_claims
    }

    /// The bytes that the live blocks were asked for, and the bytes that they take.
    #[inline]
    pub fn live_bytes(&self) -> (Bytes, Bytes) {
        (Bytes(self.requested), Bytes(self.allocated))
    }

    /// The sizes now.
    #[inline]
    pub fn usage(&self) -> Usage {
        self.usage_by(&self.allocator.counters())
    }

    /// What the counters say, and for one that is not kept, what is seen of the live blocks.
    #[inline]
    pub(crate) fn usage_by(&self, counters: &Counters) -> Usage {
        Usage {
            requested: Bytes(counters.get(Counter::Requested).unwrap_or(self.requested)),
            allocated: Bytes(counters.get(Counter::Allocated).unwrap_or(self.allocated)),
            reserved: self.device.held(),
        }
    }

    /// The allocator's segments in address order, a reservation as its mapped runs.
    pub fn layout(&self) -> Option<Vec<Segment>> {
        self.allocator.layout().map(normalized)
    }

    /// The live blocks, in the order of their ids.
    pub(crate) fn live(&self) -> Vec<(Address, AllocId)> {
        self.resolver.live().map(|(id, slot)| (self.caller.block(slot).0.address, id)).collect()
    }
}

/// Makes a change on the device, and says whether it had room for that.
pub fn change_device(device: &mut SimDevice, change: DeviceChange) -> bool {
    match change {
        DeviceChange::Stream(op, stream) => device.streams_mut().apply(op, stream),
        DeviceChange::Refuse(refusal) => device.refuse(refusal),
        DeviceChange::Claim(holder, size) => return device.ledger_mut().set(holder, size).is_ok(),
    }
    true
}

pub(crate) fn normalized(mut layout: Vec<Segment>) -> Vec<Segment> {
    let reservations: Vec<_> = layout.extract_if(.., |segment| segment.expandable).collect();
    layout.extend(reservations.iter().flat_map(Segment::mapped_runs));
    layout.sort_unstable_by_key(|segment| segment.span.address);
    layout
}
