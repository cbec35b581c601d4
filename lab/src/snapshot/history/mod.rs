//! From a snapshot's history to a trace (R54, R57-R59).

mod past;
mod releases;
mod setup;
mod spare_streams;

use allocheck_model::policy::Settings;
use allocheck_model::sim::{DeviceSpec, StreamOp};
use allocheck_model::trace::Expect;
use allocheck_model::{Action, Address, AllocId, Bytes, DriverCall, Op, PoolId, Request, StreamId};
use rustc_hash::{FxHashMap, FxHashSet};

use super::start::{Fate, OldBlock, OldBlocks};
use super::{Entry, Event, Snapshot};
use crate::error::ReadError;
use crate::job::{Job, StackId};
use past::Past;
use spare_streams::SpareStreams;

const NO_HISTORY: &str = "the snapshot has no history of allocations to replay. To record one, call \
    torch.cuda.memory._record_memory_history() as the job starts, and _dump_snapshot(PATH) later. \
    `allocheck explain` reads a snapshot without one";

impl Snapshot {
    /// The trace that repeats the history. The line of an op is the number of its entry, from 1.
    pub fn to_job(&self) -> Result<Job, ReadError> {
        if let Some(job) = self.source.as_ref().and_then(|source| source.job(self)) {
            return Ok(job);
        }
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
    /// What the GPU had for the allocator, as a failure shows it.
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
}

fn is_release(entry: &Entry) -> bool {
    entry.event.action().is_some_and(Action::releases)
}
