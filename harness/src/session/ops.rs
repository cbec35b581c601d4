//! Each op as calls of the subject and of the model, with the checks that follow them.

use allocheck_model::sim::StreamOp;
use allocheck_model::{
    AllocId, Allocation, Allocator, Device, Op, PoolId, PoolOp, Request, Span, StreamId,
};

use super::{Live, Session};
use crate::check::Checked;
use crate::guard::guarded;
use crate::{Reached, Violation};

impl Session {
    pub(super) fn perform(&mut self, op: &Op) -> Result<bool, Box<Violation>> {
        match *op {
            Op::Alloc { id, request, pool } => return self.alloc_in(id, request, pool),
            Op::Free(id) => {
                let Some(slot) = self.live.slot_of(id) else { return Ok(false) };
                self.free(slot)?;
            }
            Op::Use(id, stream) => match self.live.slot_of(id) {
                Some(slot) if self.features.record_stream => self.record_stream(slot, stream)?,
                _ => return Ok(false),
            },
            Op::Stream(op, stream) => self.change_stream(op, stream),
            Op::EmptyCache(only) if self.features.empty_cache && self.pools.may_flush(only) => {
                self.empty_cache(only)?;
            }
            Op::Refuse(refusal) => {
                self.device.refuse(refusal);
                if !refusal.call.takes_memory() {
                    (self.safety_only, self.model) = (true, None);
                    self.service.driver_is_broken = true;
                }
            }
            Op::Claim(holder, size) if self.device.ledger_mut().set(holder, size).is_ok() => {}
            Op::Configure(ref conf) if self.features.configure && self.configure(conf)? => {}
            _ if self.pool_op(op)? => self.check_driver_calls()?,
            _ => return Ok(false),
        }
        self.efficiency.something_happened();
        self.run.ops += 1;
        Ok(true)
    }

    fn alloc_in(
        &mut self,
        id: AllocId,
        request: Request,
        pool: PoolId,
    ) -> Result<bool, Box<Violation>> {
        let Some(request) = self.adapted(request).filter(|_| self.live.slot_of(id).is_none())
        else {
            return Ok(false);
        };
        let entered = pool != PoolId::DEFAULT && self.pool_op(&Op::Enter(pool))?;
        self.alloc(id, request, pool)?;
        if entered {
            self.pool_op(&Op::Leave(pool))?;
        }
        self.run.ops += 1;
        Ok(true)
    }

    /// A request without what the subject does not take; none if it does not take the size.
    #[inline]
    pub(super) fn adapted(&mut self, mut request: Request) -> Option<Request> {
        if self.features.admissible(request.size) != request.size {
            return None;
        }
        if !self.features.streams {
            request.stream = StreamId(0);
        }
        if !self.features.aligned_requests {
            request.alignment = 0;
        }
        self.streams = self.streams.max(request.stream.0 + 1);
        Some(request)
    }

    /// Says whether the op is one for pools and applies.
    fn pool_op(&mut self, op: &Op) -> Result<bool, Box<Violation>> {
        let changes = self.features.pools.then(|| self.pools.translate(op)).flatten();
        let Some((pool, changes)) = changes else { return Ok(false) };
        changes.into_iter().flatten().try_for_each(|change| self.change_pool(pool, change))?;
        Ok(true)
    }

    fn alloc(&mut self, id: AllocId, request: Request, pool: PoolId) -> Checked {
        let answer = guarded(|| self.subject.alloc(&mut self.device, request))?;
        self.check_driver_calls()?;
        let expected = self.model.as_mut().map(|m| m.run(&self.device, |m, d| m.alloc(d, request)));
        if let Ok(block) = answer {
            let model = expected.as_ref().and_then(|answer| answer.as_ref().ok().copied());
            let owner = self.pools.owner(request.stream);
            self.admit(Live::new(id, request, block, model.unwrap_or(Allocation::NULL), owner))?;
            self.note_served(request, Span::new(block.address, request.size));
            self.run.reach.add(Reached::Allocations, true);
            self.run.reach.add(Reached::PoolAllocations, owner != Some(PoolId::DEFAULT));
        } else if !matches!(expected, Some(Err(_))) {
            self.judge_failure(request);
        }
        self.run.reach.add(Reached::Ooms, answer.is_err());
        if answer.is_err() || !self.device.seen().calls.is_empty() {
            self.pools.note_flush(None);
        }
        self.note(Session::check_counters)?;
        if let Some(expected) = expected.filter(|_| self.model.is_some()) {
            self.note(|session| session.check_answer(&answer, &expected))?;
        }
        self.note(Session::check_against_model)?;
        self.judge_efficiency(request, pool, &answer);
        self.last_answer = Some((request, answer));
        Ok(())
    }

    /// Takes a block off the live ones, with work on it queued on every stream that uses it.
    #[inline]
    pub(super) fn retire(&mut self, slot: usize) -> Live {
        let (block, merges) = self.live.remove(slot);
        self.run.reach.add(Reached::Merges, merges);
        self.run.reach.add(Reached::CrossStreamFrees, !block.other_streams.is_empty());
        if block.span.size.0 > 0 {
            for &stream in block.other_streams.iter().chain([&block.request.stream]) {
                self.device.touch(stream, block.span);
                self.work_streams.add(stream);
            }
            self.efficiency.freed(&block);
        }
        block
    }

    pub(super) fn free(&mut self, slot: usize) -> Checked {
        let Live { allocation, model, request, .. } = self.retire(slot);
        self.call([allocation, model], |allocator, device, block| {
            allocator.free(device, block, request)
        })
    }

    fn record_stream(&mut self, slot: usize, stream: StreamId) -> Checked {
        self.streams = self.streams.max(stream.0 + 1);
        let block = self.live.get_mut(slot);
        // Work that is captured into a graph does not run.
        let is_new = stream != block.request.stream && !block.other_streams.contains(&stream);
        if is_new && !self.pools.capturing() {
            block.other_streams.push(stream);
        }
        let blocks = [block.allocation, block.model];
        if let Some(model) = &mut self.model {
            model.note_use(stream);
        }
        self.call(blocks, |allocator, device, block| allocator.record_stream(device, block, stream))
    }

    pub(super) fn change_stream(&mut self, op: StreamOp, stream: StreamId) {
        self.device.streams_mut().apply(op, stream);
        if let Some(model) = &mut self.model {
            model.streams.apply(op, stream);
        }
    }

    fn empty_cache(&mut self, only: Option<PoolId>) -> Checked {
        self.pools.note_flush(only);
        self.call([(); 2], |allocator, device, ()| allocator.empty_cache(device, only))?;
        if only.is_none() { self.note(Session::check_cache_is_empty) } else { Ok(()) }
    }

    pub(super) fn change_pool(&mut self, pool: PoolId, op: PoolOp) -> Checked {
        guarded(|| self.subject.pool(&mut self.device, pool, op))?;
        if let Some(model) = &mut self.model {
            model.run(&self.device, |model, device| model.pool(device, pool, op));
        }
        Ok(())
    }

    fn configure(&mut self, conf: &str) -> Result<bool, Box<Violation>> {
        let Some(Ok(policy)) = self.policy.as_ref().map(|policy| policy.reconfigured(conf)) else {
            return Ok(false);
        };
        self.call([(); 2], |allocator, device, ()| {
            allocator.configure(device, conf, policy.settings())
        })?;
        self.policy = Some(policy);
        self.service.settings_changed();
        Ok(true)
    }

    /// Makes one call of the subject and of the model, each with its own argument, and checks it.
    #[inline]
    fn call<T: Copy>(
        &mut self,
        [subjects, models]: [T; 2],
        call: impl Fn(&mut dyn Allocator, &mut dyn Device, T),
    ) -> Checked {
        guarded(|| call(&mut *self.subject, &mut self.device, subjects))?;
        self.check_driver_calls()?;
        self.note(Session::check_counters)?;
        if let Some(model) = &mut self.model {
            model.run(&self.device, |model, device| call(model, device, models));
        }
        self.note(Session::check_against_model)
    }
}
