//! The documented policy's expandable segments (D6-D8).
//!
//! There is one reservation, the arena. A segment is a run of pages mapped in it: as long as a
//! large request, or one page that small requests share.

use std::collections::BTreeMap;

use super::Reference;
use super::heap::BlockId;
use crate::{Address, BlockState, Bytes, Device, Home, Span};

#[derive(Clone, Debug)]
pub(super) struct Arena {
    span: Span,
    /// No address from here up has been used yet.
    fresh: Address,
    /// The end of each segment, by its start.
    mapped: BTreeMap<Address, Address>,
}

impl Arena {
    /// D7: fresh addresses while they last, and then the lowest free run.
    fn find(&self, size: Bytes) -> Option<Span> {
        let fresh = Span::between(self.fresh, self.span.end());
        let starts = [self.span.address].into_iter().chain(self.mapped.values().copied());
        let ends = self.mapped.keys().copied().chain([self.span.end()]);
        let runs = starts.zip(ends).map(|(start, end)| Span::between(start, end));
        let run = [fresh].into_iter().chain(runs).find(|run| run.size >= size)?;
        Some(Span::new(run.address, size))
    }
}

impl Reference {
    /// D6, D7.
    pub(super) fn map_in_arena(
        &mut self,
        device: &mut dyn Device,
        want: Bytes,
        home: Home,
    ) -> Option<BlockId> {
        let page = self.page(home.kind);
        let arena = match &mut self.arena {
            Some(arena) => arena,
            none => {
                let size = (self.total * 16).up(page).max(page);
                let span = Span::new(device.reserve(size).ok()?, size);
                none.insert(Arena { span, fresh: span.address, mapped: BTreeMap::new() })
            }
        };
        let span = arena.find(want)?;
        device.map(span, span.size).ok()?;
        arena.fresh = arena.fresh.max(span.end());
        arena.mapped.insert(span.address, span.end());
        self.count_reserved(home.kind, want.0 as i64, true);
        Some(self.heap.add(span, home, Some(page), BlockState::Free))
    }

    /// D8: a segment's pages go back as soon as it is all free, unless a graph may still use them.
    pub(super) fn return_pages_at_once(&mut self, device: &mut dyn Device, id: BlockId) {
        let segment = self.heap.segment(id);
        let (span, home) = (segment.span, segment.home);
        let Some(arena) = self.arena.as_mut().filter(|arena| arena.span.contains(span)) else {
            return;
        };
        if self.heap.is_whole(id)
            && !self.owners.is_in_use(home.owner)
            && device.wait_stream(home.stream).and_then(|()| device.unmap(span)).is_ok()
        {
            arena.mapped.remove(&span.address);
            self.heap.remove(id);
            self.count_reserved(home.kind, -(span.size.0 as i64), true);
        }
    }

    /// D8: a flush gives back an arena with nothing in it.
    pub(super) fn return_empty_arena(&mut self, device: &mut dyn Device) {
        self.arena.take_if(|arena| arena.mapped.is_empty() && device.unreserve(arena.span).is_ok());
    }
}
