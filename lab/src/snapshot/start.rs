//! The state in which a history begins (R55, R56).

use std::collections::BTreeMap;

use allocheck_model::policy::Settings;
use allocheck_model::reference::sizes::{self, pytorch};
use allocheck_model::trace::StartSegment;
use allocheck_model::{
    Address, AllocId, BlockState, Bytes, Home, Kind, MIB, Policy, PoolId, Segment, Span, StreamId,
};
use rustc_hash::FxHashMap;

use super::ranges::{Range, Ranges};
use super::reservations::Reservations;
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
                let coverage = boundaries.get(&address).map_or(room, |&at| room.min(at - address));
                let unsplit = coverage <= size + Bytes(MIB) || size >= settings.max_split;
                let may_exceed = !range.expandable && !sizes::is_small(size.0);
                if may_exceed && unsplit { coverage.max(size) } else { size }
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
    policy: &Policy,
    reservations: &Reservations,
    total: Bytes,
) -> Option<Vec<StartSegment>> {
    let settings = policy.settings();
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
            let page = policy.mapping_page(home.kind);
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

/// The home of the block that an entry is about.
pub(super) fn home_of(request: &Entry, owner: PoolId, settings: &Settings) -> Home {
    let size = pytorch::round(request.span.size.0.clamp(1, 2 * MIB), &settings.divisions);
    let kind = if sizes::is_small(size) { Kind::Small } else { Kind::Large };
    Home { owner, kind, stream: request.stream }
}
