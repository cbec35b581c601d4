//! The documented policy's expandable segments: each is a run of pages in one arena.

use std::collections::BTreeMap;

use allocheck_model::{Address, Bytes, Device, MIB, Span};

use super::{BinId, BlockId, Fast, State, Stats};

const PAGE: u64 = 2 * MIB;

#[derive(Debug)]
pub(super) struct FreshPages {
    arena: Span,
    cursor: u64,
    /// The length of each maximal unmapped run, by its start.
    vacant: BTreeMap<u64, u64>,
}

impl FreshPages {
    fn choose(&self, size: u64) -> Option<u64> {
        if self.cursor + size <= self.arena.end().0 {
            return Some(self.cursor);
        }
        self.vacant.iter().find(|(_, length)| **length >= size).map(|(start, _)| *start)
    }

    fn occupy(&mut self, address: u64, size: u64) {
        let run = self.vacant.range(..=address).next_back();
        let (&start, &length) = run.expect("the chosen pages are vacant");
        self.vacant.remove(&start);
        let ends = [(start, address - start), (address + size, start + length - address - size)];
        self.vacant.extend(ends.into_iter().filter(|(_, length)| *length > 0));
        self.cursor = self.cursor.max(address + size);
    }

    fn vacate(&mut self, address: u64, size: u64) {
        let size = size + self.vacant.remove(&(address + size)).unwrap_or(0);
        match self.vacant.range_mut(..address).next_back() {
            Some((start, length)) if start + *length == address => *length += size,
            _ => drop(self.vacant.insert(address, size)),
        }
    }
}

impl<S: Stats> Fast<S> {
    pub(super) fn map_fresh_pages(
        &mut self,
        device: &mut dyn Device,
        bin: BinId,
        size: u64,
    ) -> Option<BlockId> {
        if self.fresh_pages.is_none() {
            let length = Bytes((self.tuning.total << 4).max(1).next_multiple_of(PAGE));
            let arena = Span::new(device.reserve(length).ok()?, length);
            let vacant = BTreeMap::from([(arena.address.0, length.0)]);
            self.fresh_pages = Some(FreshPages { arena, cursor: arena.address.0, vacant });
        }
        let pages = self.fresh_pages.as_mut()?;
        let address = pages.choose(size)?;
        // The segment only ever goes back whole, so the driver is spared a call for each page.
        device.map(Span::new(Address(address), Bytes(size)), Bytes(size)).ok()?;
        pages.occupy(address, size);
        self.count_driver_call(bin.kind(), size, 1, false);
        Some(self.add_segment(bin, address, size, PAGE, State::Free))
    }

    /// Gives back the segment of a whole free block, if there is an arena and its pool lets it go.
    pub(super) fn unmap_fresh_pages(
        &mut self,
        device: &mut dyn Device,
        bin: BinId,
        block: BlockId,
    ) {
        let Some(pages) = &mut self.fresh_pages else { return };
        let (home, span) = (self.bins[bin.index()].home, self.blocks[block].span());
        let pinned = self.pools.private.get(&home.owner).is_some_and(|pool| pool.uses > 0);
        let ordinary = !self.blocks[block].is_expandable();
        if pinned
            || ordinary
            || device.wait_stream(home.stream).is_err()
            || device.unmap(span).is_err()
        {
            return;
        }
        pages.vacate(span.address.0, span.size.0);
        self.count_driver_call(bin.kind(), span.size.0, -1, false);
        self.bins[bin.index()].remove(&self.blocks, block);
        self.remove_segment(bin, block);
    }

    pub(super) fn drop_unused_arena(&mut self, device: &mut dyn Device) {
        if let Some(FreshPages { arena, vacant, .. }) = &self.fresh_pages
            && vacant.get(&arena.address.0) == Some(&arena.size.0)
            && device.unreserve(*arena).is_ok()
        {
            self.fresh_pages = None;
        }
    }
}
