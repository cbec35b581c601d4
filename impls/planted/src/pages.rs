//! Expandable segments: mapping pages into a reservation, and unmapping them.

use allocheck_model::BlockState::{Free, Unmapped};
use allocheck_model::{Bytes, Device, DriverError, Kind, MIB, Span};

use crate::blocks::span;
use crate::placement::Need;
use crate::{Bug, Planted};

impl Planted {
    /// A free block's size, with the unmapped addresses that follow it.
    pub(crate) fn reach(&self, address: u64) -> u64 {
        let gap = self.blocks.above(address).filter(|(_, next)| next.state == Unmapped);
        self.blocks.at(address).size + gap.map_or(0, |(_, gap)| gap.size)
    }

    /// Maps pages until the free block at the start of a run holds the request.
    pub(crate) fn expand(&mut self, device: &mut dyn Device, need: Need) -> Option<u64> {
        let page = match need.home.kind {
            Kind::Small => 2 * MIB,
            Kind::Large => self.settings.large_segment.0,
        };
        let start = self.lowest_run(need).or_else(|| {
            let size = (self.total + self.total / 8).next_multiple_of(page).max(page);
            let base = device.reserve(Bytes(size)).ok()?.0;
            self.blocks.add_segment(base, size, need.home, Some(page));
            Some(base)
        })?;
        loop {
            let first = self.blocks.at(start);
            let (have, (gap_start, gap)) = match first.state {
                Free if first.size >= need.padded() => return Some(start),
                Free => (first.size, self.blocks.above(start)?),
                _ => (0, (start, first)),
            };
            let size = gap.size.min((need.padded() - have).next_multiple_of(page));
            let mapped = self.map(device, span(gap_start, size), page);
            if mapped.is_ok() || self.has(Bug::FailedMapNotRolledBack) {
                self.blocks.split(gap_start, size);
                self.blocks.vacate(gap_start, Free);
            }
            mapped.ok()?;
            self.totals.reserved += size as i64;
        }
    }

    fn map(&self, device: &mut dyn Device, pages: Span, page: u64) -> Result<(), DriverError> {
        if !self.has(Bug::OnePageMappedTwice) {
            return device.map(pages, Bytes(page));
        }
        let driver = device.page_handles().ok_or(DriverError::NotSupported)?;
        let handle = driver.create(Bytes(page))?;
        for address in (pages.address.0..pages.end().0).step_by(page as usize) {
            driver.map_handle(span(address, page), handle)?;
        }
        driver.release(handle)?;
        driver.set_access(pages)
    }

    /// The start of the lowest run of free and unmapped blocks that is long enough.
    fn lowest_run(&self, need: Need) -> Option<u64> {
        self.blocks.gaps(need.home).find_map(|gap| {
            let below = self.blocks.below(gap).filter(|(_, block)| block.state == Free);
            let first = below.unwrap_or((gap, self.blocks.at(gap)));
            let run =
                std::iter::successors(Some(first), |(address, _)| self.blocks.above(*address));
            let run = run.take_while(|(_, block)| matches!(block.state, Free | Unmapped));
            (run.map(|(_, block)| block.size).sum::<u64>() >= need.padded()).then_some(first.0)
        })
    }

    /// Unmaps the pages that lie wholly inside a free block.
    pub(crate) fn trim(&mut self, device: &mut dyn Device, address: u64) -> Option<()> {
        let block = self.blocks.get(address).filter(|block| block.state == Free)?;
        let (page, offset) = (block.page?, address - block.segment);
        let end = match self.has(Bug::TrimRoundsOutward) {
            true => (offset + block.size).next_multiple_of(page),
            false => (offset + block.size) / page * page,
        };
        let start = offset.next_multiple_of(page);
        let (first, size) = (block.segment + start, end.checked_sub(start).filter(|n| *n > 0)?);
        if !self.has(Bug::UnmapsWithoutWaiting) {
            device.wait_stream(block.home.stream).ok()?;
        }
        device.unmap(span(first, size)).ok()?;
        self.totals.reserved -= size as i64;
        self.blocks.split(address, first - address);
        self.blocks.split(first, size);
        let joined = self.blocks.vacate(first, Unmapped);
        let whole = self.blocks.segments.get(&joined)?.size;
        if self.blocks.at(joined).size == whole {
            device.unreserve(span(joined, whole)).ok()?;
            self.blocks.take(joined);
            self.blocks.segments.remove(&joined);
        }
        Some(())
    }
}
