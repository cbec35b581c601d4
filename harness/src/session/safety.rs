//! The safety checks. They look at addresses and driver calls, and take the subject's word for nothing.

use allocheck_model::sim::Misuse;
use allocheck_model::{Action, Bytes, DriverCall, GIB, Span, StreamId};

use super::{Live, Session};
use crate::check::Checked;
use crate::{Check, Reached};

/// The streams that have had work on a freed block. With one alone, no reuse can be a race.
#[derive(Debug, Default)]
pub(super) struct WorkStreams {
    first: Option<StreamId>,
    several: bool,
}

impl WorkStreams {
    #[inline]
    pub fn add(&mut self, stream: StreamId) {
        self.several |= *self.first.get_or_insert(stream) != stream;
    }

    #[inline]
    fn has_other_than(&self, stream: StreamId) -> bool {
        self.several || self.first.is_some_and(|first| first != stream)
    }
}

impl Session {
    /// Checks a new block, and adds it to the live ones.
    #[inline]
    pub(super) fn admit(&mut self, mut block: Live) -> Checked {
        let Live { span, request, .. } = block;
        let tells_size = block.allocation.size.is_some();
        self.reach().made_if(Check::Size, tells_size && request.size > Bytes::ZERO);
        if span.size < request.size {
            let evidence = format!("a request for {} got {span}", request.size);
            return Err(Check::Size.broken(evidence).at(span));
        }
        if span.size > Bytes::ZERO {
            let alignment = self.features.alignment.max(Bytes(request.alignment.into()));
            let (has_others, is_the_drivers) =
                (self.live.with_bytes() > 0, !self.features.own_memory);
            let could_race = self.work_streams.has_other_than(request.stream);
            let reach = self.reach();
            reach.made_if(Check::Overlap, has_others);
            reach.made_if(Check::Alignment, alignment > Bytes(1));
            reach.made_if(Check::Containment, is_the_drivers);
            reach.made_if(Check::LiveRelease, is_the_drivers);
            reach.made_if(Check::StreamOrder, is_the_drivers && could_race);
            if alignment > Bytes(1) && !span.address.is_aligned(alignment) {
                let evidence = format!("{} is not a multiple of {alignment}", span.address);
                return Err(Check::Alignment.broken(evidence).at(span));
            }
            block.region = if self.features.own_memory { span } else { self.region_holding(span)? };
        }
        let has_room = self.live.insert(block).map_err(|other| {
            let evidence = format!("the new block, {span}, overlaps a live one, {}", other.span);
            Check::Overlap.broken(evidence).at(span)
        })?;
        self.reach().add(Reached::Splits, has_room);
        self.reach().add(Reached::HugeBlocks, span.size.0 > 4 * GIB);
        if span.size == Bytes::ZERO || self.features.own_memory {
            return Ok(());
        }
        if let Some(other) = self.device.races_with(request.stream, span) {
            let stream = request.stream;
            let evidence = format!("{span} went to {stream} while {other} may still use it");
            return Err(Check::StreamOrder.broken(evidence).at(span));
        }
        self.check_physical_overlap(span)
    }

    #[inline]
    fn region_holding(&self, span: Span) -> Result<Span, Box<crate::Violation>> {
        let evidence = match self.device.region_at(span.address) {
            None => format!("{span} is not in memory that the driver gave"),
            Some(region) if !region.span.contains(span) => {
                format!("{span} runs past the end of its segment, {}", region.span)
            }
            Some(region) if region.reservation && !self.device.backs(span) => {
                format!("{span} has pages that are not mapped and accessible")
            }
            Some(region) => return Ok(region.span),
        };
        Err(Check::Containment.broken(evidence).at(span))
    }

    /// Two addresses can show the same page.
    #[inline]
    fn check_physical_overlap(&self, span: Span) -> Checked {
        if !self.device.has_aliases() {
            return Ok(());
        }
        let aliases = self.device.aliases(span);
        match aliases.into_iter().find_map(|alias| self.live.overlapping(alias).next()) {
            None => Ok(()),
            Some(other) => {
                let evidence = format!("{span} shares physical pages with {}", other.span);
                Err(Check::Overlap.broken(evidence).at(span))
            }
        }
    }

    pub(super) fn check_physical_overlaps(&self) -> Checked {
        let blocks = self.device.has_aliases().then(|| self.live.in_address_order());
        blocks.into_iter().flatten().try_for_each(|block| self.check_physical_overlap(block.span))
    }

    /// Checks what the subject asked of the driver during one op.
    #[inline]
    pub(super) fn check_driver_calls(&mut self) -> Checked {
        let seen = self.device.seen();
        if seen.calls.is_empty() && seen.misuse.is_none() {
            return Ok(());
        }
        let count = seen.calls.len();
        self.reach().made(Check::DriverContract);
        for index in 0..count {
            self.check_driver_call(self.device.seen().calls[index])?;
        }
        match &self.device.seen().misuse {
            None => Ok(()),
            Some(misuse @ Misuse::EarlyUnmap(span, _)) => {
                Err(Check::StreamOrder.broken(misuse.to_string()).at(*span))
            }
            Some(misuse) => Err(Check::DriverContract.broken(misuse.to_string())),
        }
    }

    fn check_driver_call(&mut self, call @ DriverCall { action, span }: DriverCall) -> Checked {
        let reached = match action {
            Action::SegmentAlloc => Reached::Segments,
            Action::SegmentFree => Reached::Releases,
            Action::SegmentMap => Reached::Maps,
            Action::SegmentUnmap => Reached::Unmaps,
            Action::Refused => Reached::Refusals,
            Action::Reserve | Action::Unreserve => return Ok(()),
        };
        self.reach().add(reached, true);
        if action == Action::SegmentAlloc {
            let beside = [span.address - Bytes(1), span.end()];
            let adjacent = beside.into_iter().any(|byte| self.device.region_at(byte).is_some());
            self.reach().add(Reached::AdjacentSegments, adjacent);
        }
        if action.grows() {
            self.service.grew(&self.device);
        }
        if !action.releases() {
            return Ok(());
        }
        self.reach().made_if(Check::StreamOrder, action == Action::SegmentUnmap);
        self.efficiency.released(span);
        self.service.released(span);
        // A pool that goes too early is best caught before anything uses it again.
        if self.pools.released_count() > 0 {
            self.next_recount = 0;
        }
        match self.live.overlapping(span).next() {
            None => Ok(()),
            Some(block) => {
                let evidence = format!("{call} took memory from a live block, {}", block.span);
                Err(Check::LiveRelease.broken(evidence).at(block.span))
            }
        }
    }
}
