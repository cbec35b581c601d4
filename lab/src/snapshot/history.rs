//! From a snapshot's history to a trace (R54, R57-R59).

use std::collections::hash_map::Entry as Slot;

use allocheck_model::policy::Settings;
use allocheck_model::reference::sizes::pytorch;
use allocheck_model::sim::{DeviceSpec, StreamOp};
use allocheck_model::trace::Expect;
use allocheck_model::{
    Action, Address, AllocId, Bytes, Counter, Counters, DriverCall, Home, Op, PoolId, Request,
    StreamId, Trace,
};
use rustc_hash::{FxHashMap, FxHashSet};

use super::ranges::{Ranges, kind_of_release};
use super::start::{self, Fate, OldBlock, OldBlocks, Reservations};
use super::{Entry, Event, Snapshot};
use crate::error::ReadError;
use crate::gpus::{DRIVER_MARGIN, gpu_note};
use crate::job::{Job, StackId};

const NO_HISTORY: &str = "the snapshot has no history of allocations to replay. To record one, call \
    torch.cuda.memory._record_memory_history() as the job starts, and _dump_snapshot(PATH) later. \
    `allocheck explain` reads a snapshot without one";

impl Snapshot {
    /// The trace that repeats the history. The line of an op is the number of its entry, from 1.
    pub fn to_job(&self) -> Result<Job, ReadError> {
        if self.entries.is_empty() {
            return Err(ReadError::Content(NO_HISTORY.into()));
        }
        let past = Past::of(self)?;
        let streams = self.entries.iter().map(|entry| entry.stream);
        let streams = streams.chain(self.segments.iter().map(|segment| segment.home.stream));
        let mut teller = Teller {
            snapshot: self,
            job: Job { stacks: self.stacks.clone(), ..Job::default() },
            reserved: past.first_reserved,
            past: &past,
            live: FxHashMap::default(),
            old: OldBlocks::new(),
            spare: SpareStreams::above(streams.max().unwrap_or_default()),
            finished: Vec::new(),
            calls: Vec::new(),
            released_pools: FxHashSet::default(),
            allocs_told: 0,
            was_refused: false,
            card: None,
        };
        teller.tell();
        Ok(teller.finish())
    }
}

/// What a walk from the end to the start finds.
struct Past {
    /// The memory held at the start.
    ranges: Ranges,
    first_reserved: Bytes,
    peak_reserved: Bytes,
    /// The owner of each `alloc`, or nothing if there are no private pools (R58).
    owners: Vec<PoolId>,
    /// The home of each `segment_map`.
    map_homes: Vec<Home>,
    /// For each `free_requested` that does not complete at once, the request before which it does.
    completions: FxHashMap<usize, Option<usize>>,
}

impl Past {
    fn of(snapshot: &Snapshot) -> Result<Past, ReadError> {
        let (entries, settings) = (&snapshot.entries, snapshot.policy.settings());
        let mut ranges = Ranges::new(&snapshot.segments, settings.large_segment);
        let has_pools = snapshot.segments.iter().any(|s| s.home.owner != PoolId::DEFAULT)
            || entries.iter().any(|entry| entry.pool != PoolId::DEFAULT);
        let mut reserved =
            snapshot.segments.iter().fold(0, |sum, s| s.span.size.0.saturating_add(sum));
        let mut peak = reserved;
        let (mut owners, mut map_homes) = (Vec::new(), Vec::new());
        let (mut completions, mut completed) = (FxHashMap::default(), FxHashMap::default());
        let (mut next_request, mut next_owner) = (None, PoolId::DEFAULT);
        // A free that is last before a flush may have been completed by it, in a job that has such frees.
        let waits = |index: usize| {
            entries[index].event == Event::FreeRequested && !completes_at_once(entries, index)
        };
        let (has_pending, mut flush_follows) = ((0..entries.len()).any(waits), false);
        for (index, entry) in entries.iter().enumerate().rev() {
            let address = entry.span.address;
            let flush_is_next = flush_follows;
            flush_follows = match entry.event {
                Event::FreeCompleted => flush_follows,
                event => has_pending && (event == Event::Oom || is_release(entry)),
            };
            let at_once = |free| !flush_is_next && completes_at_once(entries, free);
            match entry.event {
                Event::Alloc if has_pools => {
                    let labelled = ranges.at(address).map_or(entry.pool, |range| range.home.owner);
                    (next_request, next_owner) = (Some(index), labelled.max(entry.pool));
                    owners.push(next_owner);
                }
                Event::Alloc | Event::Oom => (next_request, next_owner) = (Some(index), entry.pool),
                Event::FreeCompleted if index == 0 || !at_once(index - 1) => {
                    completed.insert(address, next_request.unwrap_or(entries.len()));
                }
                Event::FreeRequested if !at_once(index) => {
                    completions.insert(index, completed.remove(&address));
                }
                Event::FreeCompleted | Event::FreeRequested => {}
                Event::SegmentFree | Event::SegmentUnmap => {
                    reserved = reserved.saturating_add(entry.span.size.0);
                    peak = peak.max(reserved);
                    ranges.undo(entry);
                }
                Event::SegmentAlloc | Event::SegmentMap => {
                    if entry.event == Event::SegmentMap {
                        let request = next_request.map_or(entry, |index| &entries[index]);
                        map_homes.push(start::home_of(request, next_owner, settings));
                    }
                    reserved = reserved.saturating_sub(entry.span.size.0);
                    ranges.undo(entry);
                }
            }
        }
        if peak > DeviceSpec::LARGEST.0 / 4 {
            return Err(ReadError::Content("its segments are larger than any device".into()));
        }
        owners.reverse();
        map_homes.reverse();
        let (first_reserved, peak_reserved) = (Bytes(reserved), Bytes(peak));
        Ok(Past { ranges, first_reserved, peak_reserved, owners, map_homes, completions })
    }
}

#[inline]
fn completes_at_once(entries: &[Entry], index: usize) -> bool {
    matches!(&entries[index..], [free, next, ..] if free.event == Event::FreeRequested
        && next.event == Event::FreeCompleted
        && next.span.address == free.span.address)
}

/// A snapshot does not say which streams a freed block waits for, only how long. So the blocks that
/// become free together are used on one stream that the job does not have, which finishes then.
struct SpareStreams {
    unused: std::ops::Range<u32>,
    idle: Vec<StreamId>,
    by_completion: FxHashMap<Option<usize>, StreamId>,
}

impl SpareStreams {
    fn above(highest: StreamId) -> SpareStreams {
        let (idle, by_completion) = Default::default();
        SpareStreams { unused: highest.0 + 1..StreamId::LIMIT, idle, by_completion }
    }

    /// The stream for a completion, and whether it was never used before.
    fn until(&mut self, completion: Option<usize>) -> Option<(StreamId, bool)> {
        match self.by_completion.entry(completion) {
            Slot::Occupied(stream) => Some((*stream.get(), false)),
            Slot::Vacant(slot) => {
                let is_new = self.idle.is_empty();
                let stream = self.idle.pop().or_else(|| self.unused.next().map(StreamId))?;
                Some((*slot.insert(stream), is_new))
            }
        }
    }
}

#[derive(Clone, Copy)]
struct Held {
    id: AllocId,
    /// Whether its `free` is in the trace already, and until which request it then waits.
    freed: Option<Option<usize>>,
}

/// Goes through the history and writes the ops.
struct Teller<'a> {
    snapshot: &'a Snapshot,
    past: &'a Past,
    job: Job,
    live: FxHashMap<Address, Held>,
    old: OldBlocks,
    spare: SpareStreams,
    /// The spare streams that have finished since the last op.
    finished: Vec<StreamId>,
    /// The driver's entries since the last op.
    calls: Vec<Entry>,
    released_pools: FxHashSet<PoolId>,
    /// The reserved bytes before `calls`.
    reserved: Bytes,
    allocs_told: usize,
    was_refused: bool,
    /// What the card had for the allocator, as a failure shows it.
    card: Option<Bytes>,
}

impl Teller<'_> {
    fn settings(&self) -> &Settings {
        self.snapshot.policy.settings()
    }

    fn tell(&mut self) {
        let entries = &self.snapshot.entries;
        let survived: FxHashSet<_> =
            self.snapshot.ooms().filter(|oom| oom.survived).map(|oom| oom.index).collect();
        let mut owner = PoolId::DEFAULT;
        let mut last_stream = StreamId(0);
        for (index, entry) in entries.iter().enumerate() {
            let line = index as u32 + 1;
            match entry.event {
                Event::Alloc => {
                    owner = self.past.owners.get(self.allocs_told).copied().unwrap_or_default();
                    (self.allocs_told, last_stream) = (self.allocs_told + 1, entry.stream);
                    let id = self.request(entry, owner, Expect::Address(entry.span.address), line);
                    self.live.insert(entry.span.address, Held { id, freed: None });
                }
                Event::Oom => {
                    // A capture that is under way is the likely owner.
                    let is_captured = entry.stream == last_stream && entry.stream != StreamId(0);
                    let owner = if is_captured { owner.max(entry.pool) } else { entry.pool };
                    let id = self.request(entry, owner, Expect::Oom(None), line);
                    self.card = self.card.max(Some(self.reserved + Bytes(entry.span.address.0)));
                    self.was_refused = true;
                    // If it fits in a what-if, it must not stay for good.
                    if survived.contains(&index) {
                        self.job.trace.push(Op::Free(id), line);
                    }
                }
                Event::FreeRequested if !self.past.completions.contains_key(&index) => {}
                Event::FreeRequested => self.free_requested(index, entry),
                Event::FreeCompleted => self.free_completed(index, entry),
                _ => self.calls.push(*entry),
            }
        }
        // The blocks that a last flush completed are free at the end.
        self.catch_up(entries.len() as u32);
    }

    fn new_id(&mut self, stack: StackId) -> AllocId {
        self.job.origins.push(stack);
        AllocId(self.job.origins.len() as u32 - 1)
    }

    fn add_old(&mut self, entry: &Entry, fate: Fate) -> AllocId {
        let (id, Entry { span, stream, .. }) = (self.new_id(entry.stack), *entry);
        self.old.entry(span.address).or_insert(OldBlock { id, requested: span.size, stream, fate });
        id
    }

    fn free_requested(&mut self, index: usize, entry: &Entry) {
        let (line, completion) = (index as u32 + 1, self.past.completions[&index]);
        self.catch_up(line);
        let id = match self.live.get(&entry.span.address) {
            Some(held) => held.id,
            None => self.add_old(entry, self.fate_of(entry, index)),
        };
        // With no stream to spare, the free itself waits.
        let stream = self.spare.until(completion);
        self.live.insert(entry.span.address, Held { id, freed: stream.map(|_| completion) });
        if let Some((stream, is_new)) = stream {
            let hold = is_new.then_some(Op::Stream(StreamOp::Hold, stream));
            for op in hold.into_iter().chain([Op::Use(id, stream), Op::Free(id)]) {
                self.job.trace.push(op, line);
            }
        }
    }

    /// A block that is pending at the end still shows its size.
    fn fate_of(&self, entry: &Entry, index: usize) -> Fate {
        let at_end = self.snapshot.tensor_at(entry.span.address);
        let at_end = at_end.filter(|_| self.past.completions[&index].is_none());
        at_end.map_or(Fate::FreedAt(index), |tensor| Fate::Survives(tensor.span.size))
    }

    #[inline]
    fn free_completed(&mut self, index: usize, entry: &Entry) {
        let line = index as u32 + 1;
        let id = match self.live.remove(&entry.span.address) {
            Some(Held { freed: Some(completion), .. }) => {
                return self.finished.extend(self.spare.by_completion.remove(&completion));
            }
            Some(held) => held.id,
            None => self.add_old(entry, Fate::FreedAt(index)),
        };
        self.catch_up(line);
        self.job.trace.push(Op::Free(id), line);
    }

    /// Writes what has happened since the last op, none of it for a request.
    #[inline]
    fn catch_up(&mut self, line: u32) {
        self.finish_streams(line);
        if !self.calls.is_empty() {
            self.empty_cache(self.calls.len(), line);
        }
    }

    #[inline]
    fn finish_streams(&mut self, line: u32) {
        for stream in self.finished.drain(..) {
            self.job.trace.push(Op::Stream(StreamOp::Done, stream), line);
            self.spare.idle.push(stream);
        }
    }

    /// Puts the first `count` calls down to `empty_cache()`.
    fn empty_cache(&mut self, count: usize, line: u32) {
        for pool in self.calls[..count].iter().map(|call| call.pool) {
            if pool != PoolId::DEFAULT && self.released_pools.insert(pool) {
                self.job.trace.push(Op::Release(pool), line);
            }
        }
        self.job.trace.push(Op::EmptyCache(None), line);
        self.expect_calls(count, line);
    }

    fn expect_calls(&mut self, count: usize, line: u32) {
        let mut calls = Vec::new();
        for Entry { event, span, .. } in self.calls.drain(..count) {
            let action = event.action().expect("only the driver's entries are kept");
            DriverCall::log(&mut calls, action, span);
            self.reserved = match action.grows() {
                true => Bytes(self.reserved.0.saturating_add(span.size.0)).min(DeviceSpec::LARGEST),
                false => self.reserved.saturating_sub(span.size),
            };
        }
        self.job.trace.expect(Expect::Driver(calls.into()), line);
    }

    #[inline]
    fn request(&mut self, entry: &Entry, pool: PoolId, answer: Expect, line: u32) -> AllocId {
        let mut flushes = entry.event == Event::Oom;
        if !self.calls.is_empty() {
            let explicit = self.explicit_releases(entry, pool);
            if explicit > 0 {
                self.finish_streams(line);
                self.empty_cache(explicit, line);
            }
            flushes |= self.calls.iter().any(is_release) && self.settings().gc_threshold.is_none();
            self.was_refused |= flushes;
        }
        // A flush completes pending blocks too, and then the request must not find them before it.
        if !flushes {
            self.finish_streams(line);
        }
        let (id, request) = (self.new_id(entry.stack), Request::new(entry.span.size, entry.stream));
        self.job.trace.push(Op::Alloc { id, request, pool }, line);
        self.job.trace.expect(answer, line);
        if !self.calls.is_empty() {
            self.expect_calls(self.calls.len(), line);
        }
        self.finish_streams(line);
        id
    }

    /// R57: how many of the calls before a request came from `empty_cache()` and not from its miss.
    fn explicit_releases(&self, request: &Entry, pool: PoolId) -> usize {
        let releases = &self.calls[..self.calls.iter().take_while(|call| is_release(call)).count()];
        let settings = self.settings();
        // A miss releases under the request's own stack.
        let is_foreign = |call: &Entry| call.stack != request.stack;
        let own = releases.iter().rev().take_while(|call| !is_foreign(call)).count();
        let (foreign, own) = releases.split_at(releases.len() - own);
        let size = request.span.size.0.clamp(1, Request::TOO_LARGE.0);
        let size = pytorch::round(size, &settings.divisions);
        let home = start::home_of(request, pool, settings);
        let would_have_served = |call: &Entry| {
            let (block, limits) =
                (call.span.size.0, (settings.max_split, settings.max_non_split_rounding));
            (call.stream, call.pool) == (request.stream, request.pool)
                && kind_of_release(call, settings.large_segment) == home.kind
                && block >= size
                && !pytorch::refuses(block, size, limits.0.0, limits.1.0)
        };
        let grants = &self.calls[releases.len()..];
        // Pages that are mapped again at once were in the hole that the request then takes.
        let was_mapped = |grant: &Entry| {
            grant.event == Event::SegmentMap
                && settings.max_split == Settings::NO_MAX_SPLIT
                && own
                    .iter()
                    .any(|call| call.stream == grant.stream && call.span.contains(grant.span))
        };
        // A map may exceed R8's size by a page, and be granted all the same (R16).
        let slack = if settings.expandable { settings.large_segment } else { Bytes::ZERO };
        let need = Bytes(pytorch::segment(size, settings.large_segment.0)) + slack;
        let gone = foreign.iter().fold(0, |sum, call| call.span.size.0.saturating_add(sum));
        let had_room = self.reserved.saturating_sub(Bytes(gone)) + need <= self.past.peak_reserved;
        let is_miss = match request.event {
            // R26: there is no retry during a routing.
            _ if pool != PoolId::DEFAULT && settings.max_split == Settings::NO_MAX_SPLIT => false,
            Event::Oom => true,
            _ if grants.iter().all(was_mapped) => false,
            _ if settings.gc_threshold.is_some() => true,
            _ => !had_room && !own.iter().any(would_have_served),
        };
        if is_miss { foreign.len() } else { releases.len() }
    }

    fn finish(mut self) -> Job {
        let Snapshot { gpu, gpus, policy, policy_note, segments, entries, .. } = self.snapshot;
        for tensor in &self.snapshot.tensors {
            let address = tensor.span.address;
            if !self.live.contains_key(&address) && !self.old.contains_key(&address) {
                let stream = self.past.ranges.at(address).map_or(StreamId(0), |r| r.home.stream);
                let (id, fate) = (self.new_id(tensor.stack), Fate::Survives(tensor.span.size));
                self.old
                    .insert(address, OldBlock { id, requested: tensor.requested, stream, fate });
            }
        }
        let Teller { mut job, past, old, .. } = self;
        let settings = policy.settings();
        let reservations = Reservations::of(&past.ranges, entries, &past.map_homes);
        let roomy = DeviceSpec::default().capacity.max(past.peak_reserved * 2);
        let card =
            self.card.map(|card| card.saturating_sub(DRIVER_MARGIN).min(DeviceSpec::LARGEST));
        let largest =
            reservations.largest_card(settings.large_segment).unwrap_or(DeviceSpec::LARGEST);
        let capacity = card.unwrap_or(roomy).min(largest).max(past.peak_reserved);

        let trace = &mut job.trace;
        trace.setup.policy = Some(policy.clone());
        trace.setup.device = DeviceSpec {
            capacity,
            gpu: *gpu,
            idle_streams: true,
            recorded_grants_only: self.was_refused,
            ..DeviceSpec::default()
        };
        trace.room_is_assumed = true;
        let reserved = Counters::default().with(Counter::Reserved, self.reserved.0);
        trace.expect(Expect::Counters(Box::new(reserved)), entries.len() as u32);
        trace.inferred.extend(policy_note.clone());
        match start::layout(&past.ranges, &old, entries, settings, &reservations, capacity) {
            Some(start) if start.is_empty() => {}
            Some(start) => {
                trace.setup.start = start;
                trace.inferred.push(format!(
                    "the history begins with {} reserved, whose blocks were worked out from the end",
                    past.first_reserved.approximate()
                ));
            }
            None => start_from_requests(trace, &old),
        }
        let ordinary_maps =
            settings.expandable && past.ranges.iter().any(|range| !range.expandable);
        let on_side_stream = |e: &Entry| is_release(e) && e.stream != StreamId(0);
        let is_labelled = policy.family().rules().only_captures_suspend;
        if segments.iter().any(|segment| segment.home.owner != PoolId::DEFAULT)
            || !is_labelled && entries.iter().any(on_side_stream)
            || !past.owners.is_empty()
        {
            trace.inferred.push(
                "a snapshot does not show when graphs are captured, and a private pool that was \
                 destroyed before it leaves no label, so its blocks are replayed as ordinary ones"
                    .into(),
            );
        }
        if ordinary_maps {
            trace.inferred.push("the settings changed while the job ran".into());
        }
        if settings.gc_threshold.is_some() && entries.iter().any(is_release) {
            trace
                .inferred
                .push("garbage collection depends on the job's limit: give --limit".into());
        }
        job.notes.extend(gpu_note(*gpu, gpus));
        job
    }
}

fn is_release(entry: &Entry) -> bool {
    entry.event.action().is_some_and(Action::releases)
}

/// For a snapshot that no allocator could have written: its old blocks become the first requests.
fn start_from_requests(trace: &mut Trace, old: &OldBlocks) {
    trace.prepend(old.values().map(|old| Op::alloc(old.id, old.requested, old.stream)).collect());
    trace.setup.device.recorded_grants_only = false;
    trace.inferred.push(
        "its segments and its history do not fit together, so the replay starts from no segments"
            .into(),
    );
}
