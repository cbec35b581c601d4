//! The page table: what is mapped into reservations, and from which physical pages.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;

use crate::{Address, Bytes, PageHandle, Span};

#[derive(Clone, Copy, Debug)]
struct Mapping {
    span: Span,
    /// `None` for pages mapped in one step. Nothing else refers to those, so a run of them is one
    /// entry, and may be unmapped in parts.
    handle: Option<PageHandle>,
    usable: bool,
}

#[derive(Debug)]
struct Physical {
    size: Bytes,
    released: bool,
    mapped_at: Vec<Address>,
}

#[derive(Debug, Default)]
pub(super) struct PageTable {
    mappings: BTreeMap<Address, Mapping>,
    handles: FxHashMap<PageHandle, Physical>,
    created: u64,
    held: Bytes,
    pub ever_aliased: bool,
}

impl PageTable {
    /// The physical bytes, mapped or not.
    pub fn held(&self) -> Bytes {
        self.held
    }

    /// The mappings that overlap `span`, highest first.
    fn over(&self, span: Span) -> impl Iterator<Item = &Mapping> {
        let below_end = self.mappings.range(..span.end()).rev().map(|(_, mapping)| mapping);
        below_end.take_while(move |mapping| mapping.span.end() > span.address)
    }

    pub fn any_mapped(&self, span: Span) -> bool {
        self.over(span).next().is_some()
    }

    pub fn any_usable(&self, span: Span) -> bool {
        self.over(span).any(|mapping| mapping.usable)
    }

    pub fn all_mapped(&self, span: Span) -> bool {
        self.covered(span, |_| true)
    }

    pub fn usable(&self, span: Span) -> bool {
        self.covered(span, |mapping| mapping.usable)
    }

    fn covered(&self, span: Span, counts: impl Fn(&Mapping) -> bool) -> bool {
        let reached = self.over(span).try_fold(span.end(), |reached, mapping| {
            (mapping.span.end() >= reached && counts(mapping)).then_some(mapping.span.address)
        });
        reached.is_some_and(|start| start <= span.address)
    }

    pub fn cuts_a_handle(&self, span: Span) -> bool {
        self.over(span).any(|mapping| mapping.handle.is_some() && !span.contains(mapping.span))
    }

    pub fn aliases(&self, span: Span) -> Vec<Span> {
        let mut aliases = Vec::new();
        for mapping in self.over(span) {
            let Some(handle) = mapping.handle else { continue };
            let start = span.address.max(mapping.span.address);
            let (offset, size) =
                (start - mapping.span.address, span.end().min(mapping.span.end()) - start);
            let elsewhere = self.handles[&handle].mapped_at.iter();
            let elsewhere = elsewhere.filter(|base| **base != mapping.span.address);
            aliases.extend(elsewhere.map(|base| Span::new(*base + offset, size)));
        }
        aliases
    }

    pub fn map_pooled(&mut self, span: Span) {
        self.held += span.size;
        self.put(Mapping { span, handle: None, usable: true });
    }

    fn put(&mut self, mapping: Mapping) {
        self.mappings.insert(mapping.span.address, mapping);
    }

    pub fn create(&mut self, size: Bytes) -> PageHandle {
        self.created += 1;
        self.held += size;
        let handle = PageHandle(self.created);
        self.handles.insert(handle, Physical { size, released: false, mapped_at: Vec::new() });
        handle
    }

    /// The size of a handle that has not been released.
    pub fn size_of(&self, handle: PageHandle) -> Option<Bytes> {
        self.handles
            .get(&handle)
            .filter(|physical| !physical.released)
            .map(|physical| physical.size)
    }

    fn physical(&mut self, handle: PageHandle) -> &mut Physical {
        self.handles.get_mut(&handle).expect("a handle stays while it is held or mapped")
    }

    pub fn map_handle(&mut self, span: Span, handle: PageHandle) {
        let mapped_at = &mut self.physical(handle).mapped_at;
        mapped_at.push(span.address);
        self.ever_aliased |= mapped_at.len() > 1;
        self.put(Mapping { span, handle: Some(handle), usable: false });
    }

    /// Says whether any of the pages was not usable before.
    pub fn allow_access(&mut self, span: Span) -> bool {
        let barred: Vec<_> = self.over(span).filter(|mapping| !mapping.usable).copied().collect();
        barred.iter().for_each(|mapping| self.put(Mapping { usable: true, ..*mapping }));
        !barred.is_empty()
    }

    /// Returns the physical bytes that this frees.
    pub fn release(&mut self, handle: PageHandle) -> Bytes {
        self.physical(handle).released = true;
        self.drop_if_unused(handle)
    }

    /// Returns the physical bytes that this frees.
    pub fn unmap(&mut self, span: Span) -> Bytes {
        let mut freed = Bytes::ZERO;
        for mapping in self.over(span).copied().collect::<Vec<_>>() {
            self.mappings.remove(&mapping.span.address);
            if let Some(handle) = mapping.handle {
                self.physical(handle).mapped_at.retain(|base| *base != mapping.span.address);
                freed += self.drop_if_unused(handle);
                continue;
            }
            let (start, end) = (mapping.span.address, mapping.span.end());
            let gone = Span::between(start.max(span.address), end.min(span.end()));
            let rests = [Span::between(start, gone.address), Span::between(gone.end(), end)];
            for rest in rests.into_iter().filter(|rest| rest.size > Bytes::ZERO) {
                self.put(Mapping { span: rest, ..mapping });
            }
            self.held -= gone.size;
            freed += gone.size;
        }
        freed
    }

    fn drop_if_unused(&mut self, handle: PageHandle) -> Bytes {
        let Physical { size, released: true, ref mapped_at } = self.handles[&handle] else {
            return Bytes::ZERO;
        };
        if !mapped_at.is_empty() {
            return Bytes::ZERO;
        }
        self.handles.remove(&handle);
        self.held -= size;
        size
    }
}
