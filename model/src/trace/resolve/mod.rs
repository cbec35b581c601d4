//! What an op means, given the ops before it. Everything that walks a trace asks a [`Resolver`].

mod pools;

use std::sync::Arc;

pub use pools::{PoolCalls, Pools, Routing};

use super::{Op, Setup, StartSegment};
use crate::sim::{Holder, Refusal, StreamOp};
use crate::{AllocId, Bytes, Features, Policy, PoolId, Request, StreamId};

/// Where a live block is kept. Slots are used again, so a table by slot is as small as it can be.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Slot(pub u32);

impl Slot {
    /// Its place in a table.
    #[inline]
    pub fn index(self) -> usize {
        self.0 as usize
    }

    /// Puts a value at its place in a table, which grows as needed.
    #[inline]
    pub fn fill<T: Clone>(self, table: &mut Vec<T>, value: T) {
        match table.get_mut(self.index()) {
            Some(place) => *place = value,
            None => table.resize(self.index() + 1, value),
        }
    }
}

/// A request that applies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct NewBlock {
    /// Its name in the trace.
    pub id: AllocId,
    /// What later steps call it.
    pub slot: Slot,
    /// What is asked for, less what the allocator does not take.
    pub request: Request,
    /// The pool that it goes to.
    pub routing: Routing,
}

/// An op that applies, in the terms of an allocator and its device.
#[derive(Clone, Debug, PartialEq)]
pub enum Step<'op> {
    /// Asks for a block.
    Alloc(NewBlock),
    /// Asks for a block between the calls that enter a pool and those that leave it.
    AllocInPool(NewBlock, Box<[PoolCalls; 2]>),
    /// Frees a block. Its slot may be that of the next request.
    Free(Slot),
    /// `record_stream`.
    Use(Slot, StreamId),
    /// `empty_cache`, of everything or of one released pool.
    EmptyCache(Option<PoolId>),
    /// Makes, enters, leaves or releases a pool.
    Pool(PoolCalls),
    /// Applies a settings string, which gives this policy.
    Configure(&'op str, Arc<Policy>),
    /// Changes the device, and calls no allocator.
    Device(DeviceChange),
}

/// What happens on the device without the allocator's doing.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum DeviceChange {
    /// A stream finishes, or is held.
    Stream(StreamOp, StreamId),
    /// The driver is to fail some calls.
    Refuse(Refusal),
    /// Someone else is to hold this much memory.
    Claim(Holder, Bytes),
}

/// Turns ops into steps. It knows which blocks are live, which pools are open, and the settings in force.
#[derive(Debug)]
pub struct Resolver {
    features: Features,
    policy: Option<Arc<Policy>>,
    pools: Pools,
    slots_by_id: Vec<Option<Slot>>,
    vacant: Vec<Slot>,
    slot_count: u32,
}

impl Resolver {
    /// For an allocator that has these features and holds nothing yet.
    pub fn new(setup: &Setup, features: Features) -> Resolver {
        Resolver {
            features: setup.contract.narrow(features),
            policy: setup.policy.clone().map(Arc::new),
            pools: Pools::new(setup.policy.as_ref()),
            slots_by_id: Vec::new(),
            vacant: Vec::new(),
            slot_count: 0,
        }
    }

    /// For reading a trace with no allocator at hand. Every op is taken, and every request succeeds.
    pub fn for_reading(setup: &Setup) -> Resolver {
        let setup = Setup { policy: setup.policy.clone(), ..Setup::default() };
        Resolver::new(&setup, Features { aligned_requests: true, ..Features::CACHING })
    }

    /// The same, with the blocks of the starting layout live.
    pub fn after_start(setup: &Setup) -> Resolver {
        let mut resolver = Resolver::for_reading(setup);
        for op in setup.start.iter().flat_map(StartSegment::requests) {
            resolver.resolve(&op);
        }
        resolver
    }

    /// From now on, ops on pools and on settings do not apply.
    pub fn ignore_pools_and_settings(&mut self) {
        (self.features.pools, self.features.configure) = (false, false);
    }

    /// What the next op means, or nothing if it does not apply.
    #[inline(always)]
    pub fn resolve<'op>(&mut self, op: &'op Op) -> Option<Step<'op>> {
        let features = &self.features;
        match *op {
            Op::Alloc { id, request, pool: PoolId::DEFAULT } => {
                self.new_block(id, request).map(Step::Alloc)
            }
            Op::Alloc { id, request, pool } => self.request_in_pool(id, request, pool),
            Op::Free(id) => self.forget(id).map(Step::Free),
            Op::Use(id, stream) => {
                let slot = self.slot_of(id).filter(|_| features.record_stream)?;
                Some(Step::Use(slot, stream))
            }
            Op::EmptyCache(only) => {
                (features.empty_cache && self.pools.flush(only)).then_some(Step::EmptyCache(only))
            }
            Op::Pool(pool, options) => self.pools_if_taken()?.create(pool, options).map(Step::Pool),
            Op::Enter(pool) => self.pools_if_taken()?.enter(pool).map(Step::Pool),
            Op::Capture(pool, stream) => {
                self.pools_if_taken()?.capture(pool, stream).map(Step::Pool)
            }
            Op::Leave(pool) => self.pools_if_taken()?.leave(pool).map(Step::Pool),
            Op::Release(pool) => self.pools_if_taken()?.release(pool).map(Step::Pool),
            Op::Configure(ref conf) => self.configure(conf),
            Op::Stream(op, stream) => Some(Step::Device(DeviceChange::Stream(op, stream))),
            Op::Refuse(refusal) => Some(Step::Device(DeviceChange::Refuse(refusal))),
            Op::Claim(holder, size) => Some(Step::Device(DeviceChange::Claim(holder, size))),
        }
    }

    fn pools_if_taken(&mut self) -> Option<&mut Pools> {
        self.features.pools.then_some(&mut self.pools)
    }

    /// What a request means that names no pool.
    #[inline(always)]
    pub fn new_block(&mut self, id: AllocId, mut request: Request) -> Option<NewBlock> {
        if self.features.admissible(request.size) != request.size || self.slot_of(id).is_some() {
            return None;
        }
        if !self.features.streams {
            request.stream = StreamId(0);
        }
        if !self.features.aligned_requests {
            request.alignment = 0;
        }
        let routing = self.pools.routing(request.stream);
        Some(NewBlock { id, slot: self.name(id), request, routing })
    }

    fn request_in_pool<'op>(
        &mut self,
        id: AllocId,
        request: Request,
        pool: PoolId,
    ) -> Option<Step<'op>> {
        let block = self.new_block(id, request)?;
        let Some(enter) = self.pools_if_taken().and_then(|pools| pools.enter(pool)) else {
            return Some(Step::Alloc(block));
        };
        let routing = self.pools.routing(block.request.stream);
        let leave = self.pools.leave(pool).expect("the pool has just been entered");
        Some(Step::AllocInPool(NewBlock { routing, ..block }, Box::new([enter, leave])))
    }

    fn configure<'op>(&mut self, conf: &'op str) -> Option<Step<'op>> {
        let policy = self.policy.as_mut().filter(|_| self.features.configure)?;
        *policy = Arc::new(policy.reconfigured(conf).ok()?);
        Some(Step::Configure(conf, policy.clone()))
    }

    /// Makes a block live, such as one of a starting layout.
    #[inline(always)]
    pub fn name(&mut self, id: AllocId) -> Slot {
        let slot = self.vacant.pop().unwrap_or(Slot(self.slot_count));
        self.slot_count = self.slot_count.max(slot.0 + 1);
        let index = id.0 as usize;
        if index >= self.slots_by_id.len() {
            self.make_room_for(index);
        }
        self.slots_by_id[index] = Some(slot);
        slot
    }

    #[inline]
    fn make_room_for(&mut self, index: usize) {
        // Ids mostly count up, and a push is much cheaper than a resize.
        if index > self.slots_by_id.len() {
            self.slots_by_id.resize(index, None);
        }
        self.slots_by_id.push(None);
    }

    /// Makes a block no longer live, such as one whose request has failed.
    #[inline(always)]
    pub fn forget(&mut self, id: AllocId) -> Option<Slot> {
        let slot = self.slots_by_id.get_mut(id.0 as usize)?.take()?;
        self.vacant.push(slot);
        Some(slot)
    }

    /// Notes that a request has failed or called the driver, and so may have flushed the cache.
    #[inline]
    pub fn note_possible_flush(&mut self) {
        self.pools.note_flush_of_all();
    }

    /// The calls that make a pool of a starting layout, unless it has been made.
    pub fn adopt_pool(&mut self, pool: PoolId) -> Option<PoolCalls> {
        self.pools.create(pool, Default::default())
    }

    /// The slot of a block, if it is live.
    #[inline(always)]
    pub fn slot_of(&self, id: AllocId) -> Option<Slot> {
        *self.slots_by_id.get(id.0 as usize)?
    }

    /// The live blocks, in the order of their ids.
    pub fn live(&self) -> impl Iterator<Item = (AllocId, Slot)> {
        (0..).zip(&self.slots_by_id).filter_map(|(id, slot)| Some((AllocId(id), (*slot)?)))
    }

    /// The most blocks that have been live at once.
    pub fn slot_count(&self) -> usize {
        self.slot_count as usize
    }

    /// An id that no op has had.
    pub fn unused_id(&self) -> AllocId {
        AllocId(self.slots_by_id.len() as u32)
    }

    /// What the allocator takes and promises, under the setup's contract.
    #[inline]
    pub fn features(&self) -> &Features {
        &self.features
    }

    /// The claimed policy, with the settings that are now in force.
    #[inline]
    pub fn policy(&self) -> Option<&Policy> {
        self.policy.as_deref()
    }

    /// The private pools.
    #[inline]
    pub fn pools(&self) -> &Pools {
        &self.pools
    }
}

impl Step<'_> {
    /// The request that it makes, if any.
    #[inline]
    pub fn new_block(&self) -> Option<&NewBlock> {
        match self {
            Step::Alloc(block) | Step::AllocInPool(block, _) => Some(block),
            Step::Free(_)
            | Step::Use(..)
            | Step::EmptyCache(_)
            | Step::Pool(_)
            | Step::Configure(..)
            | Step::Device(_) => None,
        }
    }
}
