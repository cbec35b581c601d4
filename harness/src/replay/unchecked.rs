//! Runs ops with no checks and no model, for the many what-ifs of a trusted allocator.

use allocheck_model::sim::SimDevice;
use allocheck_model::{
    AllocError, AllocId, Allocation, Allocator, Bytes, Counter, Features, Op, Policy, PoolId,
    Request, Segment, Setup, StreamId,
};

use super::{Course, Replay, Usage};
use crate::session::normalized;
use crate::session::pools::Pools;

/// An allocator on a device. Ops mean what they do to a [`Session`](crate::Session).
pub struct Unchecked {
    allocator: Box<dyn Allocator>,
    features: Features,
    policy: Option<Policy>,
    device: SimDevice,
    pools: Pools,
    /// By id, so it is fastest if the ids of freed blocks are used again.
    live: Vec<Option<(Allocation, Request)>>,
    requested: Bytes,
    allocated: Bytes,
    refused_claims: u64,
}

impl Unchecked {
    /// Puts an empty allocator on the setup's device. A starting layout is not taken.
    pub fn start(allocator: Box<dyn Allocator>, setup: &Setup) -> Unchecked {
        Unchecked {
            features: allocator.features(),
            allocator,
            policy: setup.policy.clone(),
            device: SimDevice::new(&setup.device),
            pools: Pools::new(setup.policy.as_ref()),
            live: Vec::new(),
            requested: Bytes::ZERO,
            allocated: Bytes::ZERO,
            refused_claims: 0,
        }
    }

    /// Runs one op, or ignores it if it does not apply.
    #[inline]
    pub fn apply(&mut self, op: &Op) -> Result<(), AllocError> {
        self.device.begin_op();
        match *op {
            Op::Alloc { id, request, pool: PoolId::DEFAULT } => return self.alloc(id, request),
            Op::Free(id) => self.free(id),
            _ => return self.apply_rare(op),
        }
        Ok(())
    }

    fn apply_rare(&mut self, op: &Op) -> Result<(), AllocError> {
        let Unchecked { allocator, device, features, .. } = self;
        match *op {
            Op::Alloc { id, request, pool } => {
                let entered = self.pool_op(&Op::Enter(pool));
                let answer = self.alloc(id, request);
                entered.then(|| self.pool_op(&Op::Leave(pool)));
                return answer;
            }
            Op::Use(id, stream) if features.record_stream => {
                if let Some(Some((block, _))) = self.live.get(id.0 as usize) {
                    allocator.record_stream(device, *block, stream);
                }
            }
            Op::Stream(op, stream) => device.streams_mut().apply(op, stream),
            Op::EmptyCache(only) if features.empty_cache && self.pools.may_flush(only) => {
                self.pools.note_flush(only);
                allocator.empty_cache(device, only);
            }
            Op::Refuse(refusal) => device.refuse(refusal),
            Op::Claim(holder, size) => {
                self.refused_claims += u64::from(device.ledger_mut().set(holder, size).is_err());
            }
            Op::Configure(ref conf) if features.configure => {
                if let Some(Ok(policy)) = self.policy.as_ref().map(|old| old.reconfigured(conf)) {
                    allocator.configure(device, conf, policy.settings());
                    self.policy = Some(policy);
                }
            }
            _ => drop(self.pool_op(op)),
        }
        Ok(())
    }

    #[inline]
    fn alloc(&mut self, id: AllocId, mut request: Request) -> Result<(), AllocError> {
        let slot = id.0 as usize;
        if self.live.len() <= slot {
            self.live.resize(slot + 1, None);
        } else if self.live[slot].is_some() {
            return Ok(());
        }
        request.stream = if self.features.streams { request.stream } else { StreamId(0) };
        request.alignment *= u32::from(self.features.aligned_requests);
        let answer = self.allocator.alloc(&mut self.device, request);
        if answer.is_err() || !self.device.seen().calls.is_empty() {
            self.pools.note_flush(None);
        }
        let block = answer?;
        self.requested += request.size;
        self.allocated += block.size.unwrap_or(request.size);
        self.live[slot] = Some((block, request));
        Ok(())
    }

    #[inline]
    fn free(&mut self, id: AllocId) {
        if let Some((block, request)) = self.live.get_mut(id.0 as usize).and_then(Option::take) {
            self.requested -= request.size;
            self.allocated -= block.size.unwrap_or(request.size);
            self.allocator.free(&mut self.device, block, request);
        }
    }

    fn pool_op(&mut self, op: &Op) -> bool {
        let changes = self.features.pools.then(|| self.pools.translate(op)).flatten();
        let Some((pool, changes)) = changes else { return false };
        for change in changes.into_iter().flatten() {
            self.allocator.pool(&mut self.device, pool, change);
        }
        true
    }

    /// What the allocator takes and promises.
    pub fn features(&self) -> &Features {
        &self.features
    }

    /// How often a library or another process has found no room on the card.
    pub fn refused_claims(&self) -> u64 {
        self.refused_claims
    }

    /// The sizes now.
    #[inline]
    pub fn usage(&self) -> Usage {
        Usage::told(&self.allocator.counters(), (self.requested, self.allocated), &self.device)
    }

    /// The allocator's segments in address order, a reservation as its mapped runs.
    pub fn layout(&self) -> Option<Vec<Segment>> {
        self.allocator.layout().map(normalized)
    }

    /// Runs all the ops, and reports as a replay does, with nothing checked or compared.
    pub fn replay(mut self, ops: &[Op]) -> Replay {
        let mut replay = Replay { course: Course::of_length(ops.len()), ..Replay::default() };
        replay.note_usage(0, Usage::default());
        for (moment, op) in (1..).zip(ops) {
            if let Err(error) = self.apply(op) {
                replay.note_oom(moment, &error);
            }
            replay.course.note_calls(&self.device.seen().calls);
            replay.note_usage(moment, self.usage());
        }
        replay.refused_claims = self.refused_claims;
        replay.course.retries = self.allocator.counters().get(Counter::Retries);
        replay.note_stats(self.allocator.memory_stats());
        replay.layout = self.layout();
        let live = (0..).zip(&self.live).filter_map(|(id, slot)| Some((slot.as_ref()?, id)));
        replay.live = live.map(|((block, _), id)| (block.address, AllocId(id))).collect();
        replay
    }
}
