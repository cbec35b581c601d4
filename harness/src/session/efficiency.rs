//! The efficiency checks. Like the safety checks, they need nothing from the subject but its answers.

use std::collections::VecDeque;

use allocheck_model::{AllocError, AllocId, Allocation, MIB, Op, PoolId, Request, Span};

use super::{Live, Session};
use crate::{Check, Stage, Violation};

/// How many freed blocks are remembered as ones that the subject could use again.
const REMEMBERED: usize = 8;

#[derive(Debug, Default)]
pub(super) struct Efficiency {
    /// The last op, if it was a request that failed with no refusal injected.
    just_failed: Option<(Request, PoolId)>,
    /// The newest blocks to be freed whose memory the subject still holds.
    freed: VecDeque<(Span, Request, Option<PoolId>)>,
}

impl Efficiency {
    #[inline]
    pub fn something_happened(&mut self) {
        self.just_failed = None;
    }

    #[inline]
    pub fn freed(&mut self, block: &Live) {
        self.freed.truncate(REMEMBERED - 1);
        self.freed.push_front((block.span, block.request, block.owner));
    }

    pub fn released(&mut self, span: Span) {
        self.freed.retain(|(freed, ..)| !freed.overlaps(span));
    }

    /// The op that tries the last one again, if that failed.
    pub fn retry(&self, id: AllocId) -> Option<Op> {
        self.just_failed.map(|(request, pool)| Op::Alloc { id, request, pool })
    }
}

impl Session {
    #[inline]
    pub(super) fn judge_efficiency(
        &mut self,
        request: Request,
        pool: PoolId,
        answer: &Result<Allocation, AllocError>,
    ) {
        let seen = self.device.seen();
        let grew = seen.calls.iter().any(|call| call.action.grows());
        let failed = (answer.is_err() && !seen.injected).then_some((request, pool));
        let is_retry =
            std::mem::replace(&mut self.efficiency.just_failed, failed) == Some((request, pool));
        // The request that the `reuse` check makes is not the trace's, and is judged there.
        if self.safety_only || self.stage == Stage::Reuse {
            return;
        }
        let could_reuse = !self.efficiency.freed.is_empty();
        self.reach().made_if(Check::NeedlessOom, is_retry);
        self.reach().made_if(Check::NeedlessGrowth, could_reuse);
        let Ok(block) = answer else { return };
        if is_retry {
            let evidence = format!("a request for {} failed, and at once succeeded", request.size);
            self.find(
                *Check::NeedlessOom.broken(evidence).at(Span::new(block.address, request.size)),
            );
        } else if grew && let Some(cached) = self.cached_block_for(request) {
            let evidence =
                format!("a request for {} got new memory while {cached} was idle", request.size);
            self.find(*Check::NeedlessGrowth.broken(evidence).at(cached));
        }
    }

    /// A block that served a like request before, and that nothing uses now.
    fn cached_block_for(&mut self, request: Request) -> Option<Span> {
        let owner = self.pools.owner(request.stream).filter(|_| !self.pools.is_routing());
        let is_like = |earlier: &Request| {
            (earlier.stream, earlier.alignment) == (request.stream, request.alignment)
                && (request.size.0..=request.size.0.saturating_add(MIB)).contains(&earlier.size.0)
                && (earlier.size.0 <= MIB) == (request.size.0 <= MIB)
        };
        let alike = self
            .efficiency
            .freed
            .iter()
            .filter(|f| owner.is_some() && f.2 == owner && is_like(&f.1));
        alike.map(|(span, ..)| *span).find(|&span| {
            self.live.overlapping(span).next().is_none()
                && self.device.races_with(request.stream, span).is_none()
        })
    }

    pub(super) fn find(&mut self, finding: Violation) {
        if self.run.violation_of(finding.check).is_none() {
            self.run.findings.push(self.documented(finding));
        }
    }
}
