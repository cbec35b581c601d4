//! The state in which a history begins (R55, R56), and the card that its reservations imply (R29).

use std::collections::BTreeMap;

use allocheck_model::policy::Settings;
use allocheck_model::reference::sizes::{self, pytorch};
use allocheck_model::trace::StartSegment;
use allocheck_model::{
    Address, AllocId, BlockState, Bytes, Home, Kind, MIB, PoolId, Segment, Span, StreamId,
};
use rustc_hash::FxHashMap;

use super::ranges::{Range, Ranges};
use super::{Entry, Event};

/// A block that is older than the history.
#[derive(Clone, Copy, Debug)]
pub(super) struct OldBlock {
    pub id: AllocId,
    pub requested: Bytes,
    pub stream: StreamId,
    /// Its size if it lives to the end, or else the entry at which it becomes free.
    pub fate: Fate,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Fate {
    Survives(Bytes),
    FreedAt(usize),
}

pub(super) type OldBlocks = BTreeMap<Address, OldBlock>;

/// The size of each old block, which lies in one of `ranges`. Nothing, if they do not fit together.
fn sized(
    old: &OldBlocks,
    ranges: &[Range],
    entries: &[Entry],
    settings: &Settings,
) -> Option<Vec<(Span, OldBlock)>> {
    // For each block, the lowest address above it that was handed out while it lived.
    let mut boundaries = FxHashMap::default();
    let freed_at = |b: &OldBlock| if let Fate::FreedAt(index) = b.fate { index } else { 0 };
    let last_free = old.values().map(freed_at).max().unwrap_or(0);
    for (index, entry) in entries[..last_free].iter().enumerate() {
        let address = entry.span.address;
        if entry.event == Event::Alloc
            && let Some((&below, block)) = old.range(..address).next_back()
            && index < freed_at(block)
        {
            boundaries.entry(below).and_modify(|b| *b = address.min(*b)).or_insert(address);
        }
    }
    let nexts = old.keys().skip(1).copied().chain([Address(u64::MAX)]);
    let size = |((&address, block), next): ((&Address, &OldBlock), Address)| {
        let range = ranges[..ranges.partition_point(|r| r.span.address <= address)].last()?;
        let room = Bytes(next.min(range.span.end()).0.checked_sub(address.0)?);
        let size = match block.fate {
            Fate::Survives(size) => size,
            Fate::FreedAt(_) => {
                let size = Bytes(pytorch::round(block.requested.0.max(1), &settings.divisions));
                let reach = boundaries.get(&address).map_or(room, |&at| room.min(at - address));
                let unsplit = reach <= size + Bytes(MIB) || size >= settings.max_split;
                let may_exceed = !range.expandable && !sizes::is_small(size.0);
                if may_exceed && unsplit { reach.max(size) } else { size }
            }
        };
        let is_at_home = sizes::is_small(block.requested.0) == (range.home.kind == Kind::Small);
        (is_at_home && Bytes::ZERO < size && size <= room)
            .then_some((Span::new(address, size), *block))
    };
    old.iter().zip(nexts).map(size).collect()
}

/// The mapped pages of each home are one reservation, which is given the size that `total` implies.
pub(super) fn layout(
    ranges: &Ranges,
    old: &OldBlocks,
    entries: &[Entry],
    settings: &Settings,
    reservations: &Reservations,
    total: Bytes,
) -> Option<Vec<StartSegment>> {
    let mut runs: Vec<Range> = Vec::new();
    for range in ranges.iter() {
        match runs.last_mut().filter(|last| last.span.end() >= range.span.address) {
            Some(last) if last.span.end() > range.span.address => return None,
            Some(last) if last.expandable && range.expandable && last.home == range.home => {
                last.span.size += range.span.size;
            }
            _ => runs.push(*range),
        }
    }
    let mut blocks = sized(old, &runs, entries, settings)?.into_iter().peekable();
    let (mut start, mut floor) = (Vec::new(), Address(1));
    for runs in runs.chunk_by(|a, b| a.expandable && b.expandable && a.home == b.home) {
        let Range { mut span, home, expandable } = runs[0];
        let mut taken = Vec::new();
        if expandable {
            // The setting was turned off at some point, and the history does not say when.
            settings.expandable.then_some(())?;
            let page =
                if home.kind == Kind::Small { Bytes::mib(2) } else { settings.large_segment };
            span = Span::new(
                *reservations.first_bases.get(&home)?,
                (total + Bytes(total.0 / 8)).up(page),
            );
            let is_edge = |at: Address| at.0.abs_diff(span.address.0).is_multiple_of(page.0);
            runs.iter()
                .all(|run| is_edge(run.span.address) && is_edge(run.span.end()))
                .then_some(())?;
            let ends = [span.address].into_iter().chain(runs.iter().map(|run| run.span.end()));
            let starts = runs.iter().map(|run| run.span.address).chain([span.end()]);
            for (end, next) in ends.zip(starts).filter(|(end, next)| end != next) {
                taken.push((
                    Span::new(end, Bytes(next.0.checked_sub(end.0)?)),
                    BlockState::Unmapped,
                ));
            }
        }
        let (mut live, top) = (Vec::new(), runs.last()?.span.end());
        while let Some((block, old)) = blocks.next_if(|(block, _)| block.end() <= top) {
            taken.push((block, BlockState::Live));
            live.push((old.id, old.requested));
        }
        let segment = Segment { span, home, expandable, blocks: Vec::new() }.around(taken);
        let one = StartSegment { segment, live };
        let is_placed = span.address >= floor && span.address.is_aligned(Bytes::mib(2));
        start.push(one.validate().ok().filter(|()| is_placed).map(|()| one)?);
        floor = span.end();
    }
    Some(start)
}

/// Where the expandable segments lie. A snapshot shows only their mapped pages.
#[derive(Default)]
pub(super) struct Reservations {
    /// The base of each that the history begins with.
    first_bases: FxHashMap<Home, Address>,
    /// The least distance between two that existed at once, or from one to an ordinary segment.
    least_distance: Option<Bytes>,
}

impl Reservations {
    /// `homes` has the home of each `segment_map`, in order.
    pub fn of(start: &Ranges, entries: &[Entry], homes: &[Home]) -> Reservations {
        let mut found = Reservations::default();
        let maps = entries.iter().filter(|entry| entry.event == Event::SegmentMap).zip(homes);
        for range in start.iter().filter(|range| range.expandable) {
            found.first_bases.entry(range.home).or_insert(range.span.address);
        }
        // The lowest pages may be unmapped at the start, and show only later.
        for (entry, home) in maps {
            if let Some(base) = found.first_bases.get_mut(home)
                && entry.span.address < *base
                && start.iter().all(|r| !(entry.span.address..*base).contains(&r.span.address))
                && *base - entry.span.address < Bytes::mib(4096)
            {
                *base = entry.span.address;
            }
        }
        let mut bases = found.first_bases.clone();
        let mut mapped: BTreeMap<Address, Bytes> = BTreeMap::new();
        for range in start.iter().filter(|range| range.expandable) {
            *mapped.entry(bases[&range.home]).or_default() += range.span.size;
        }
        found.note_distances(&mapped, Address(0)..=Address(u64::MAX));
        let mut homes = homes.iter();
        for Entry { event, span, .. } in entries {
            if *event == Event::SegmentUnmap
                && let Some((&base, left)) = mapped.range_mut(..=span.address).next_back()
            {
                *left = left.saturating_sub(span.size);
                (*left == Bytes::ZERO).then(|| mapped.remove(&base));
            } else if *event == Event::SegmentMap
                && let Some(home) = homes.next()
            {
                let below = mapped.range(..=span.address).next_back().map(|(base, _)| *base);
                let base =
                    below.filter(|base| bases.get(home) == Some(base)).unwrap_or(span.address);
                bases.insert(*home, base);
                let size = mapped.entry(base).or_default();
                *size = Bytes(size.0.saturating_add(span.size.0));
                let above = mapped.range(base..).nth(1).map_or(base, |(above, _)| *above);
                found.note_distances(&mapped, below.unwrap_or(base)..=above);
            }
        }
        found
    }

    fn note_distances(
        &mut self,
        mapped: &BTreeMap<Address, Bytes>,
        within: std::ops::RangeInclusive<Address>,
    ) {
        let bases = mapped.range(within).map(|(base, _)| *base);
        let distances = bases.clone().zip(bases.skip(1)).map(|(low, high)| high - low);
        self.least_distance = distances.chain(self.least_distance).min();
    }

    /// The largest card whose reservations would not have overlapped.
    pub fn largest_card(&self, large_page: Bytes) -> Option<Bytes> {
        let size = self.least_distance?.saturating_sub(large_page);
        Some(Bytes(size.0 / 9 * 8).down(Bytes::mib(2)))
    }
}

/// The home of the block that an entry is about.
pub(super) fn home_of(request: &Entry, owner: PoolId, settings: &Settings) -> Home {
    let size = pytorch::round(request.span.size.0.clamp(1, 2 * MIB), &settings.divisions);
    let kind = if sizes::is_small(size) { Kind::Small } else { Kind::Large };
    Home { owner, kind, stream: request.stream }
}
