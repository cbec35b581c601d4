//! The efficiency checks. Like the safety checks, they need nothing from the subject but its answers.

use std::collections::VecDeque;

use allocheck_model::trace::{NewBlock, Step};
use allocheck_model::{AllocId, Allocation, Bytes, DriverCall, MIB, Op, PoolId, Request, Span};

use super::{Live, Scene};
use crate::{Check, Stage};

/// How many freed blocks are remembered as ones that the subject could use again.
const REMEMBERED: usize = 8;

#[derive(Debug, Default)]
pub(crate) struct Efficiency {
    /// The last op, if it was a request that failed with no failure injected, and the pool that it named.
    just_failed: Option<(Request, PoolId)>,
    /// The newest blocks to be freed whose memory the subject still holds.
    freed: VecDeque<(Span, Request, Option<PoolId>)>,
}

impl Efficiency {
    #[inline]
    pub fn note_other_step(&mut self) {
        self.just_failed = None;
    }

    #[inline]
    pub fn note_free(&mut self, block: &Live) {
        if block.span.size > Bytes::ZERO {
            self.freed.truncate(REMEMBERED - 1);
            self.freed.push_front((block.span, block.request, block.owner));
        }
    }

    pub fn note_driver_call(&mut self, call: DriverCall) {
        if call.action.releases() {
            self.freed.retain(|(freed, ..)| !freed.overlaps(call.span));
        }
    }

    /// Says whether the request repeats one that has just failed.
    #[inline]
    pub fn note_request(&mut self, scene: &Scene, step: &Step, was_served: bool) -> bool {
        let pool =
            if let Step::AllocInPool(_, around) = step { around[0].pool } else { PoolId::DEFAULT };
        let request = step.new_block().map(|new| (new.request, pool));
        let failed = request.filter(|_| !was_served && !scene.device().seen().injected);
        std::mem::replace(&mut self.just_failed, failed) == request
    }

    /// The op that tries the last one again, if that failed.
    pub fn retry(&self, id: AllocId) -> Option<Op> {
        self.just_failed.map(|(request, pool)| Op::Alloc { id, request, pool })
    }

    #[inline]
    pub fn judge(
        &self,
        scene: &mut Scene,
        new: &NewBlock,
        block: Option<&Allocation>,
        is_retry: bool,
    ) {
        // The request that the `reuse` check makes is not the trace's, and is judged there.
        if scene.stage == Stage::Reuse {
            return;
        }
        scene.coverage().made_if(Check::NeedlessOom, is_retry);
        scene.coverage().made_if(Check::NeedlessGrowth, !self.freed.is_empty());
        let (Some(block), size) = (block, new.request.size) else { return };
        let grew = scene.device().seen().calls.iter().any(|call| call.action.grows());
        if is_retry {
            let evidence = format!("a request for {size} failed, and at once succeeded");
            scene.warn(*Check::NeedlessOom.broken(evidence).at(Span::new(block.address, size)));
        } else if grew
            && !new.routing.any_is_open
            && let Some(cached) = self.cached_block_for(scene, new.request)
        {
            let evidence = format!("a request for {size} got new memory while {cached} was idle");
            scene.warn(*Check::NeedlessGrowth.broken(evidence).at(cached));
        }
    }

    /// A block of the default pool that served a like request before, and that nothing uses now.
    fn cached_block_for(&self, scene: &mut Scene, request: Request) -> Option<Span> {
        let is_like = |earlier: &Request| {
            (earlier.stream, earlier.alignment) == (request.stream, request.alignment)
                && (request.size.0..=request.size.0.saturating_add(MIB)).contains(&earlier.size.0)
                && (earlier.size.0 <= MIB) == (request.size.0 <= MIB)
        };
        let alike = (self.freed.iter())
            .filter(|(_, earlier, owner)| *owner == Some(PoolId::DEFAULT) && is_like(earlier));
        alike.map(|(span, ..)| *span).find(|&span| {
            scene.live.overlapping(span).next().is_none()
                && scene.executor.device.races_with(request.stream, span).is_none()
        })
    }
}
