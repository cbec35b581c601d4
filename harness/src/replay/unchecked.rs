//! Runs ops with no checks and no model, for the many what-ifs of a trusted allocator.

use allocheck_model::sim::SimDevice;
use allocheck_model::{
    AllocError, AllocId, Allocation, Allocator, Bytes, Counter, Features, Op, Policy, PoolId,
    Request, Segment, Setup, StreamId,
};

use super::{Course, Replay, Usage};
use crate::session::normalized;
use crate::session::pools::Pools;

/// Runs the ops that name no block, with no checks.
pub struct BlocklessOps {
    features: Features,
    policy: Option<Policy>,
    pools: Pools,
}

impl BlocklessOps {
    /// For an allocator that has just been made under `setup`.
    pub fn new(allocator: &dyn Allocator, setup: &Setup) -> BlocklessOps {
        let (features, pools) = (allocator.features(), Pools::new(setup.policy.as_ref()));
        BlocklessOps { features, policy: setup.policy.clone(), pools }
    }

    /// Runs one op, and says whether it applied.
    pub fn apply(
        &mut self,
        allocator: &mut dyn Allocator,
        device: &mut SimDevice,
        op: &Op,
    ) -> bool {
        match *op {
            Op::Stream(op, stream) => device.streams_mut().apply(op, stream),
            Op::EmptyCache(only) if self.features.empty_cache && self.pools.may_flush(only) => {
                self.pools.note_flush(only);
                allocator.empty_cache(device, only);
            }
            Op::Refuse(refusal) => device.refuse(refusal),
            Op::Claim(holder, size) => return device.ledger_mut().set(holder, size).is_ok(),
            Op::Configure(ref conf) if self.features.configure => {
                let Some(Ok(policy)) = self.policy.as_ref().map(|old| old.reconfigured(conf))
                else {
                    return false;
                };
                allocator.configure(device, conf, policy.settings());
                self.policy = Some(policy);
            }
            _ => {
                let changes = self.features.pools.then(|| self.pools.translate(op)).flatten();
                let Some((pool, changes)) = changes else { return false };
                for change in changes.into_iter().flatten() {
                    allocator.pool(device, pool, change);
                }
            }
        }
        true
    }
}

/// An allocator on a device. Ops mean what they do to a [`Session`](crate::Session).
pub struct Unchecked {
    allocator: Box<dyn Allocator>,
    device: SimDevice,
    others: BlocklessOps,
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
            others: BlocklessOps::new(&*allocator, setup),
            allocator,
            device: SimDevice::new(&setup.device),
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
        let Unchecked { allocator, device, others, .. } = self;
        match *op {
            Op::Alloc { id, request, pool } => {
                let entered = others.apply(&mut **allocator, device, &Op::Enter(pool));
                let answer = self.alloc(id, request);
                if entered {
                    self.others.apply(&mut *self.allocator, &mut self.device, &Op::Leave(pool));
                }
                return answer;
            }
            Op::Use(id, stream) if others.features.record_stream => {
                if let Some(Some((block, _))) = self.live.get(id.0 as usize) {
                    allocator.record_stream(device, *block, stream);
                }
            }
            _ => {
                let applied = others.apply(&mut **allocator, device, op);
                self.refused_claims += u64::from(!applied && matches!(op, Op::Claim(..)));
            }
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
        request.stream = if self.features().streams { request.stream } else { StreamId(0) };
        request.alignment *= u32::from(self.features().aligned_requests);
        let answer = self.allocator.alloc(&mut self.device, request);
        if answer.is_err() || !self.device.seen().calls.is_empty() {
            self.others.pools.note_flush(None);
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

    /// What the allocator takes and promises.
    pub fn features(&self) -> &Features {
        &self.others.features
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
        let mut replay =
            Replay { has_figures: true, course: Course::of_length(ops.len()), ..Replay::default() };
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
