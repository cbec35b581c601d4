//! A warm start: taking over a segment that the device already holds (R55).

use allocheck_model::{Address, Allocation, Block, BlockState, Bytes, Segment, Span};

use super::{Fast, Handle, State, Stats};

/// The low bits of an address hold a block's state.
const ADDRESS_STEP: Bytes = Bytes(256);

/// A segment that no allocator could hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the segment of {segment} cannot be adopted: {why}")]
pub struct BadSegment {
    segment: Span,
    why: &'static str,
}

impl<S: Stats> Fast<S> {
    /// Takes over a segment. `requests` has the requested size of each live block, and the result has
    /// their allocations, both in address order.
    pub fn try_adopt(
        &mut self,
        segment: &Segment,
        requests: &[Bytes],
    ) -> Result<Vec<Allocation>, BadSegment> {
        // The arena follows its links unchecked, so nothing malformed may get into it.
        self.check_adoptable(segment, requests)
            .map_err(|why| BadSegment { segment: segment.span, why })?;
        let Segment { span, home, expandable, .. } = *segment;
        let bin = self.pair(home.owner, home.stream).for_kind(home.kind);
        self.tuning.has_expandable_segments |= expandable;
        self.reconsider_plain();
        let page = if expandable { self.tuning.page(home.kind) } else { 0 };
        let mut rest = self.add_segment(bin, span.address.0, span.size.0, page, State::Free);
        self.bins[bin.index()].insert(&self.blocks, rest);
        let mapped = span.size - segment.bytes(BlockState::Unmapped);
        self.count_driver_call(home.kind, mapped.0, 1, !expandable);
        let mut live = Vec::new();
        for Block { span, state } in segment.blocks.iter().filter(|b| b.state != BlockState::Free) {
            // The gauges must move as if the block had been cut from the middle of the rest.
            let was_whole = self.blocks[rest].is_whole();
            let whole_size = self.blocks[rest].size;
            let block = self.carve(bin, rest, *span);
            let ends = [self.blocks[block].below.id(), self.blocks[block].above.id()];
            rest = ends[1];
            if *state == BlockState::Unmapped {
                self.file_unmapped(bin, block);
                continue;
            }
            let requested = requests[live.len()].0;
            self.blocks.make_live(Handle { block, bin }, requested);
            self.stats.allocated(home.kind, span.size.0, requested);
            self.count_oversize(span.size.0, 1);
            if !expandable {
                let free_ends = ends.map(|end| i64::from(self.blocks[end].is(State::Free)));
                let count = free_ends[0] + free_ends[1] - i64::from(!was_whole);
                let bytes = (whole_size * u64::from(was_whole)) as i64 - span.size.0 as i64;
                self.stats.inactive_splits_changed(home.kind, count, bytes);
            }
            live.push(Allocation::new(span.address, span.size, Handle { block, bin }.into()));
        }
        Ok(live)
    }

    fn check_adoptable(&self, segment: &Segment, requests: &[Bytes]) -> Result<(), &'static str> {
        let Segment { span, expandable, ref blocks, .. } = *segment;
        let mut reached = span.address;
        for block in blocks {
            let is_next = block.span.address == reached && reached.is_aligned(ADDRESS_STEP);
            if !is_next || block.span.size == Bytes::ZERO {
                return Err("its blocks do not follow each other at multiples of 256 bytes");
            }
            if block.state == BlockState::Pending
                || block.state == BlockState::Unmapped && !expandable
            {
                return Err(
                    "it has a pending block, or an unmapped one though it is not expandable",
                );
            }
            reached = block.span.end();
        }
        if blocks.is_empty() || reached != span.end() {
            return Err("its blocks do not fill it");
        }
        if span.address == Address::NULL || span.end().0 > 1 << 63 {
            return Err("no driver gives such addresses");
        }
        let below_end = self.segments.range(..span.end().0).next_back();
        if below_end.is_some_and(|(base, other)| base + other.size > span.address.0) {
            return Err("it overlaps another");
        }
        let live = blocks.iter().filter(|block| block.state == BlockState::Live);
        if live.count() != requests.len() {
            return Err("it needs one request for each live block");
        }
        Ok(())
    }
}
