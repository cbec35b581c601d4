//! PyTorch's expandable segments (R29-R33).

use super::heap::{Block, BlockId};
use super::{Need, Reference};
use crate::{BlockState, Bytes, Device, Kind, Span};

impl Reference {
    /// R29, D6.
    pub(super) fn page(&self, kind: Kind) -> Bytes {
        match kind {
            Kind::Large if !self.is_documented() => self.settings.large_segment,
            _ => Bytes::mib(2),
        }
    }

    /// R10, R30: the smallest block that fits, unless it could grow and the next one cannot as far.
    pub(super) fn best_fit(&self, need: Need, takes_expandable: bool) -> Option<BlockId> {
        let is_expandable = |id| self.heap.segment(id).page.is_some();
        let mut fitting = self.heap.free_blocks(need.home, need.size);
        if !takes_expandable {
            return fitting.find(|&id| !is_expandable(id));
        }
        let mut best = fitting.next()?;
        while is_expandable(best)
            && let Some(next) = fitting.next().filter(|&next| self.reach(next) < self.reach(best))
        {
            best = next;
        }
        Some(best)
    }

    /// R30: a free block's size, with the unmapped addresses that follow it.
    fn reach(&self, id: BlockId) -> Bytes {
        let block = self.heap.block(id);
        let gap = self.heap.if_in(BlockState::Unmapped, block.above);
        block.size + gap.map_or(Bytes::ZERO, |gap| self.heap.block(gap).size)
    }

    /// R31, R32: maps pages until the free block at the start of a run holds the request.
    pub(super) fn expand(&mut self, device: &mut dyn Device, need: Need) -> Option<BlockId> {
        let start = self.lowest_run(need).or_else(|| self.reserve(device, need))?;
        let page = self.heap.segment(start).page.expect("only expandable segments have runs");
        loop {
            let first = self.heap.block(start);
            let (have, gap) = match first.state {
                BlockState::Free if first.size >= need.size => return Some(start),
                BlockState::Free => (first.size, first.above?),
                _ => (Bytes::ZERO, start),
            };
            let Block { address, size, .. } = *self.heap.block(gap);
            let pages = Span::new(address, size.min((need.size - have).up(page)));
            device.map(pages, page).ok()?;
            let mapped = self.heap.cut(gap, pages);
            self.heap.vacate(mapped, BlockState::Free);
            self.count_reserved(need.home.kind, pages.size.0 as i64, true);
        }
    }

    /// R31: the start of the lowest run of free and unmapped blocks that is long enough.
    fn lowest_run(&self, need: Need) -> Option<BlockId> {
        let vacant = |state| matches!(state, BlockState::Free | BlockState::Unmapped);
        self.heap.unmapped_blocks(need.home).find_map(|gap| {
            let start =
                self.heap.if_in(BlockState::Free, self.heap.block(gap).below).unwrap_or(gap);
            let run = self.heap.upwards(start).take_while(|block| vacant(block.state));
            (run.map(|block| block.size).sum::<Bytes>() >= need.size).then_some(start)
        })
    }

    /// R29, V6: the size of a new reservation.
    fn reservation(&self, kind: Kind) -> Bytes {
        let full = self.total + Bytes(self.total.0 / 8);
        let chosen =
            self.settings.reservation.map_or(full, |chosen| chosen.on(self.total).min(full));
        chosen.up(self.page(kind)).max(self.page(kind))
    }

    fn reserve(&mut self, device: &mut dyn Device, need: Need) -> Option<BlockId> {
        let (size, page) = (self.reservation(need.home.kind), self.page(need.home.kind));
        let span = Span::new(device.reserve(size).ok()?, size);
        if self.family.rules().checks_reservation
            && need.size > size
            && device.unreserve(span).is_ok()
        {
            return None;
        }
        Some(self.heap.add(span, need.home, Some(page), BlockState::Unmapped))
    }

    /// R33: unmaps the pages that lie wholly inside a free block.
    pub(super) fn trim(&mut self, device: &mut dyn Device, id: BlockId) {
        let segment = self.heap.segment(id);
        let (reservation, home) = (segment.span, segment.home);
        let page = segment.page.expect("only expandable segments are trimmed");
        let offset = self.heap.block(id).address - reservation.address;
        let (start, end) = (offset.up(page), (offset + self.heap.block(id).size).down(page));
        if start >= end {
            return;
        }
        let pages = Span::new(reservation.address + start, end - start);
        if device.wait_stream(home.stream).and_then(|()| device.unmap(pages)).is_err() {
            return;
        }
        let unmapped = self.heap.cut(id, pages);
        let joined = self.heap.vacate(unmapped, BlockState::Unmapped);
        self.count_reserved(home.kind, -(pages.size.0 as i64), true);
        if self.heap.is_whole(joined) && device.unreserve(reservation).is_ok() {
            self.heap.remove(joined);
        }
    }
}
