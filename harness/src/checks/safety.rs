//! The safety checks. They look at addresses and driver calls, and take the subject's word for nothing.

use allocheck_model::sim::Misuse;
use allocheck_model::trace::Slot;
use allocheck_model::{Action, Bytes, DriverCall, GIB, Span, StreamId};

use super::{Live, Scene};
use crate::check::Checked;
use crate::{Check, Reached};

/// What the safety checks remember: the streams that have had work on a freed block. With one alone,
/// no reuse can be a race.
#[derive(Debug, Default)]
pub(crate) struct Safety {
    first_stream: Option<StreamId>,
    several_streams: bool,
}

impl Safety {
    /// Notes a `record_stream`.
    pub fn note_use(scene: &mut Scene, slot: Slot, stream: StreamId) {
        // Work that is captured into a graph does not run.
        let runs = !scene.pools().is_capturing();
        let block = scene.live.get_mut(slot);
        if runs && stream != block.request.stream && !block.other_streams.contains(&stream) {
            block.other_streams.push(stream);
        }
    }

    /// Takes a block off the live ones, with work on it queued on every stream that uses it.
    #[inline]
    pub fn retire(&mut self, scene: &mut Scene, slot: Slot) -> Live {
        let (block, merges) = scene.live.remove(slot);
        scene.coverage().add(Reached::Merges, merges);
        scene.coverage().add(Reached::CrossStreamFrees, !block.other_streams.is_empty());
        if block.span.size > Bytes::ZERO {
            for &stream in block.other_streams.iter().chain([&block.request.stream]) {
                scene.executor.device.touch(stream, block.span);
                self.several_streams |= *self.first_stream.get_or_insert(stream) != stream;
            }
        }
        block
    }

    /// Checks a new block, and adds it to the live ones.
    #[inline]
    pub fn admit(&self, scene: &mut Scene, slot: Slot, mut block: Live) -> Checked {
        let Live { span, request, tells_size, .. } = block;
        scene.coverage().made_if(Check::Size, tells_size && request.size > Bytes::ZERO);
        if span.size < request.size {
            let evidence = format!("a request for {} got {span}", request.size);
            return Err(Check::Size.broken(evidence).at(span));
        }
        if span.size > Bytes::ZERO {
            let alignment = scene.features().alignment.max(Bytes(request.alignment.into()));
            let (has_others, is_the_drivers) =
                (scene.live.with_bytes() > 0, !scene.features().own_memory);
            let could_race = self.several_streams
                || self.first_stream.is_some_and(|first| first != request.stream);
            let coverage = scene.coverage();
            coverage.made_if(Check::Overlap, has_others);
            coverage.made_if(Check::Alignment, alignment > Bytes(1));
            coverage.made_if(Check::Containment, is_the_drivers);
            coverage.made_if(Check::LiveRelease, is_the_drivers);
            coverage.made_if(Check::StreamOrder, is_the_drivers && could_race);
            if alignment > Bytes(1) && !span.address.is_aligned(alignment) {
                let evidence = format!("{} is not a multiple of {alignment}", span.address);
                return Err(Check::Alignment.broken(evidence).at(span));
            }
            block.region =
                if scene.features().own_memory { span } else { Self::region_holding(scene, span)? };
        }
        let has_room = scene.live.insert(slot, block).map_err(|other| {
            let evidence = format!("the new block, {span}, overlaps a live one, {}", other.span);
            Check::Overlap.broken(evidence).at(span)
        })?;
        scene.coverage().add(Reached::Splits, has_room);
        scene.coverage().add(Reached::HugeBlocks, span.size.0 > 4 * GIB);
        if span.size == Bytes::ZERO || scene.features().own_memory {
            return Ok(());
        }
        if let Some(other) = scene.executor.device.races_with(request.stream, span) {
            let stream = request.stream;
            let evidence = format!("{span} went to {stream} while {other} may still use it");
            return Err(Check::StreamOrder.broken(evidence).at(span));
        }
        Self::check_physical_overlap(scene, span)
    }

    #[inline]
    fn region_holding(scene: &Scene, span: Span) -> Result<Span, Box<crate::Violation>> {
        let evidence = match scene.device().region_at(span.address) {
            None => format!("{span} is not in memory that the driver gave"),
            Some(region) if !region.span.contains(span) => {
                format!("{span} runs past the end of its segment, {}", region.span)
            }
            Some(region) if region.reservation && !scene.device().backs(span) => {
                format!("{span} has pages that are not mapped and accessible")
            }
            Some(region) => return Ok(region.span),
        };
        Err(Check::Containment.broken(evidence).at(span))
    }

    /// Two addresses can show the same page.
    #[inline]
    fn check_physical_overlap(scene: &Scene, span: Span) -> Checked {
        if !scene.device().has_aliases() {
            return Ok(());
        }
        let aliases = scene.device().aliases(span);
        match aliases.into_iter().find_map(|alias| scene.live.overlapping(alias).next()) {
            None => Ok(()),
            Some(other) => {
                let evidence = format!("{span} shares physical pages with {}", other.span);
                Err(Check::Overlap.broken(evidence).at(span))
            }
        }
    }

    pub fn check_physical_overlaps(scene: &Scene) -> Checked {
        let blocks = scene.device().has_aliases().then(|| scene.live.in_address_order());
        blocks
            .into_iter()
            .flatten()
            .try_for_each(|block| Self::check_physical_overlap(scene, block.span))
    }

    /// Checks that the driver saw no misuse during one op.
    #[inline]
    pub fn check_driver_contract(scene: &mut Scene) -> Checked {
        let seen = scene.device().seen();
        if seen.calls.is_empty() && seen.misuse.is_none() {
            return Ok(());
        }
        scene.coverage().made(Check::DriverContract);
        match &scene.device().seen().misuse {
            None => Ok(()),
            Some(misuse @ Misuse::EarlyUnmap(span, _)) => {
                Err(Check::StreamOrder.broken(misuse.to_string()).at(*span))
            }
            Some(misuse) => Err(Check::DriverContract.broken(misuse.to_string())),
        }
    }

    pub fn check_driver_call(
        scene: &mut Scene,
        call @ DriverCall { action, span }: DriverCall,
    ) -> Checked {
        let reached = match action {
            Action::SegmentAlloc => Reached::Segments,
            Action::SegmentFree => Reached::Releases,
            Action::SegmentMap => Reached::Maps,
            Action::SegmentUnmap => Reached::Unmaps,
            Action::Refused => Reached::Refusals,
            Action::Reserve | Action::Unreserve => return Ok(()),
        };
        scene.coverage().add(reached, true);
        if action == Action::SegmentAlloc {
            let beside = [span.address - Bytes(1), span.end()];
            let adjacent = beside.into_iter().any(|byte| scene.device().region_at(byte).is_some());
            scene.coverage().add(Reached::AdjacentSegments, adjacent);
        }
        if !action.releases() {
            return Ok(());
        }
        scene.coverage().made_if(Check::StreamOrder, action == Action::SegmentUnmap);
        match scene.live.overlapping(span).next() {
            None => Ok(()),
            Some(block) => {
                let evidence = format!("{call} took memory from a live block, {}", block.span);
                Err(Check::LiveRelease.broken(evidence).at(block.span))
            }
        }
    }
}
