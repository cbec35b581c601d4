//! The memory that an allocator holds, followed backwards through a history (R55, R58).

use std::collections::BTreeMap;

use allocheck_model::{Address, Bytes, Home, Kind, Segment, Span};

use super::{Entry, Event};

/// Pages this near to a mapped run are taken to be of its reservation. Two reservations are further
/// apart, since each has an eighth of the GPU to spare.
const NEAR: Bytes = Bytes::mib(256);

/// An ordinary segment, or mapped pages.
#[derive(Clone, Copy, Debug)]
pub(super) struct Range {
    pub span: Span,
    pub home: Home,
    pub expandable: bool,
}

/// The kind of the memory that an entry gives back, as far as its size tells.
pub(super) fn kind_of_release(Entry { event, span, .. }: &Entry, large_page: Bytes) -> Kind {
    let is_small = match event {
        Event::SegmentUnmap => span.size.down(large_page) != span.size,
        _ => span.size == Bytes::mib(2),
    };
    if is_small { Kind::Small } else { Kind::Large }
}

pub(super) struct Ranges {
    ranges: BTreeMap<Address, Range>,
    large_page: Bytes,
}

impl Ranges {
    pub fn new(segments: &[Segment], large_page: Bytes) -> Ranges {
        let range = |&Segment { span, home, expandable, .. }| {
            (span.address, Range { span, home, expandable })
        };
        Ranges { ranges: segments.iter().map(range).collect(), large_page }
    }

    pub fn iter(&self) -> impl Iterator<Item = &Range> {
        self.ranges.values()
    }

    /// The range that holds `address`.
    pub fn at(&self, address: Address) -> Option<&Range> {
        let (_, range) = self.ranges.range(..=address).next_back()?;
        (address < range.span.end()).then_some(range)
    }

    /// Goes back to before an entry.
    pub fn undo(&mut self, entry: &Entry) {
        let span = entry.span;
        match entry.event {
            Event::SegmentAlloc | Event::SegmentMap => self.remove(span),
            Event::SegmentFree | Event::SegmentUnmap => {
                let expandable = entry.event == Event::SegmentUnmap;
                let kind = kind_of_release(entry, self.large_page);
                let guess = Home { owner: entry.pool, kind, stream: entry.stream };
                let home = expandable.then(|| self.home_nearby(entry)).flatten().unwrap_or(guess);
                self.remove(span);
                self.ranges.insert(span.address, Range { span, home, expandable });
            }
            _ => {}
        }
    }

    fn home_nearby(&self, Entry { span, stream, .. }: &Entry) -> Option<Home> {
        let below = self.ranges.range(..span.address).next_back();
        let below = below.filter(|(_, range)| range.span.end() + NEAR >= span.address);
        let above = self.ranges.range(span.end()..=span.end() + NEAR).next();
        let mut nearby = below.into_iter().chain(above).map(|(_, range)| range);
        nearby
            .find(|range| range.expandable && range.home.stream == *stream)
            .map(|range| range.home)
    }

    fn remove(&mut self, span: Span) {
        while let Some((_, &range)) = self.ranges.range(..span.end()).next_back()
            && range.span.overlaps(span)
        {
            self.ranges.remove(&range.span.address);
            for (start, end) in [(range.span.address, span.address), (span.end(), range.span.end())]
            {
                if start < end {
                    self.ranges.insert(start, Range { span: Span::between(start, end), ..range });
                }
            }
        }
    }
}
