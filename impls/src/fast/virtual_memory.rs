//! PyTorch's expandable segments: one reservation, mapped and unmapped by the page.

use allocheck_model::{Address, Bytes, Device, Span};

use super::{BinId, BlockId, Fast, State, Stats};

impl<S: Stats> Fast<S> {
    /// Maps pages until a free block holds `size` bytes, and takes that block out of its bin.
    pub(super) fn expand(
        &mut self,
        device: &mut dyn Device,
        bin: BinId,
        size: u64,
    ) -> Option<BlockId> {
        let start = self.run_with_room(bin, size).or_else(|| self.reserve(device, bin, size))?;
        let page = self.segment_at(self.blocks[start].address()).1.page;
        while !self.blocks[start].is(State::Free) || self.blocks[start].size < size {
            let (gap, have) = match self.blocks[start].is(State::Free) {
                true => (self.blocks[start].above.id(), self.blocks[start].size),
                false => (start, 0),
            };
            let (address, room) = (self.blocks[gap].address(), self.blocks[gap].size);
            let length = room.min((size - have).next_multiple_of(page));
            if length == 0 {
                return None;
            }
            device.map(Span::new(Address(address), Bytes(length)), Bytes(page)).ok()?;
            self.count_driver_call(bin.kind(), length, 1, false);
            self.bins[bin.index()].unmapped.remove(&address);
            if length < room {
                let rest = self.blocks.split(gap, length, State::Unmapped);
                self.bins[bin.index()].unmapped.insert(address + length, rest);
            }
            let (merged, _) = self.absorb_free_neighbours(bin, gap);
            self.bins[bin.index()].insert(&self.blocks, merged);
        }
        self.bins[bin.index()].remove(&self.blocks, start);
        Some(start)
    }

    fn run_with_room(&self, bin: BinId, size: u64) -> Option<BlockId> {
        let is = |block: BlockId, state| self.blocks[block].is(state);
        let starts = self.bins[bin.index()].unmapped.values().map(|&gap| {
            Some(self.blocks[gap].below.id()).filter(|&below| is(below, State::Free)).unwrap_or(gap)
        });
        starts.into_iter().find(|&start| {
            let end = self.blocks[start].address() + size;
            (self.blocks.upwards(start))
                .take_while(|&block| is(block, State::Free) || is(block, State::Unmapped))
                .any(|block| self.blocks[block].span().end().0 >= end)
        })
    }

    fn reserve(&mut self, device: &mut dyn Device, bin: BinId, size: u64) -> Option<BlockId> {
        let (length, page) =
            (self.tuning.reservation_size(bin.kind()), self.tuning.page(bin.kind()));
        let address = device.reserve(Bytes(length)).ok()?.0;
        if self.tuning.rules.checks_reservation
            && length < size
            && device.unreserve(Span::new(Address(address), Bytes(length))).is_ok()
        {
            return None;
        }
        let block = self.add_segment(bin, address, length, page, State::Unmapped);
        self.bins[bin.index()].unmapped.insert(address, block);
        Some(block)
    }

    /// Unmaps the pages that a free block covers, and drops a reservation that has none left.
    pub(super) fn unmap_whole_pages(
        &mut self,
        device: &mut dyn Device,
        bin: BinId,
        block: BlockId,
    ) {
        let (address, size) = (self.blocks[block].address(), self.blocks[block].size);
        let (base, segment) = self.segment_at(address);
        let page = segment.page;
        let head = (page - (address - base) % page) % page;
        let length = size.saturating_sub(head) / page * page;
        let pages = Span::new(Address(address + head), Bytes(length));
        let stream = self.bins[bin.index()].home.stream;
        if length == 0 || device.wait_stream(stream).is_err() || device.unmap(pages).is_err() {
            return;
        }
        self.count_driver_call(bin.kind(), length, -1, false);
        let gap = self.carve(bin, block, pages);
        let gap = self.file_unmapped(bin, gap);
        if self.blocks[gap].is_whole() && device.unreserve(self.blocks[gap].span()).is_ok() {
            self.bins[bin.index()].unmapped.remove(&base);
            self.remove_segment(bin, gap);
        }
    }

    /// Cuts `span` out of a free block, whose ends stay free. The result is not filed anywhere.
    pub(super) fn carve(&mut self, bin: BinId, mut block: BlockId, span: Span) -> BlockId {
        let bin = &self.bins[bin.index()];
        bin.remove(&self.blocks, block);
        let head = span.address.0 - self.blocks[block].address();
        if head > 0 {
            let low = block;
            block = self.blocks.split(low, head, State::Free);
            bin.insert(&self.blocks, low);
        }
        if self.blocks[block].size > span.size.0 {
            let high = self.blocks.split(block, span.size.0, State::Free);
            bin.insert(&self.blocks, high);
        }
        block
    }

    /// Marks a block unmapped, merges it with its like, and files the result.
    pub(super) fn file_unmapped(&mut self, bin: BinId, mut block: BlockId) -> BlockId {
        let unmapped = &mut self.bins[bin.index()].unmapped;
        let (below, above) = (self.blocks[block].below.id(), self.blocks[block].above.id());
        if self.blocks[above].is(State::Unmapped) {
            unmapped.remove(&self.blocks[above].address());
            self.blocks.merge(block, above);
        }
        if self.blocks[below].is(State::Unmapped) {
            self.blocks.merge(below, block);
            block = below;
        }
        self.blocks.set_state(block, State::Unmapped);
        unmapped.insert(self.blocks[block].address(), block);
        block
    }
}
