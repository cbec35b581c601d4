//! Replays a job, and writes what happens as the snapshot that PyTorch would have.

use allocheck_harness::{CannotRun, Observer, Session, replay};
use allocheck_model::{
    Action, Address, AllocId, Block, BlockState, Bytes, Home, Op, PoolId, Request, Segment, Span,
    StreamId,
};
use rustc_hash::FxHashMap;
use strum::VariantArray;

use super::{Entry, Event, Source, StateName};
use crate::job::{Job, StackId};
use crate::pickle::Writer;
use crate::what_if::allocator_for;

/// The pickle of a job's replay under its own policy.
pub fn write(job: &Job) -> Result<Vec<u8>, CannotRun> {
    let trace = &job.trace;
    let mut log = Log::new(job);
    let replay = replay(&|setup, _| allocator_for(setup), trace, &mut log)?;
    let layout = replay.layout.ok_or(CannotRun("the policy does not show its segments".into()))?;
    let policy = trace.setup.policy.clone().unwrap_or_default();
    let gpu = trace.setup.device.gpu;
    if gpu >= 1 << 16 {
        return Err(CannotRun(format!("no snapshot has a gpu {gpu}")));
    }
    Ok(Writer::pickle(|out| {
        out.dict(|out| {
            out.text("segments").list(|out| layout.iter().for_each(|s| log.write_segment(out, s)));
            out.text("device_traces").list(|out| {
                (0..gpu).for_each(|_| _ = out.list(|_| {}));
                out.list(|out| {
                    (0..).zip(&log.entries).for_each(|(n, e)| log.write_entry(out, n, e))
                });
            });
            out.text("allocator_settings").dict(|out| {
                let conf = if policy.family().is_peer() { String::new() } else { policy.conf() };
                out.text("PYTORCH_CUDA_ALLOC_CONF").text(&conf);
                out.text("expandable_segments").flag(policy.settings().expandable);
            });
            out.text("external_annotations").list(|_| {});
            Source::write(out, trace, &log.ops_of_entries);
        });
    }))
}

struct Log<'a> {
    job: &'a Job,
    entries: Vec<Entry>,
    ops_of_entries: Vec<usize>,
    /// The `alloc` of each block that is live, by its id, and of each in use, by its address.
    live: FxHashMap<AllocId, Entry>,
    in_use: FxHashMap<Address, Entry>,
    /// The frees that wait for other streams, by their op.
    pending: std::collections::BTreeMap<usize, Entry>,
    /// The ops that are still to complete, last first, where the allocator delays frees itself.
    order: Option<Vec<usize>>,
    /// The stream of each of the driver's ranges.
    streams: FxHashMap<Address, StreamId>,
    retries: Option<u64>,
}

impl Observer for Log<'_> {
    fn started(&mut self, session: &Session) {
        let order = session.features().record_stream.then(|| self.job.trace.completion_order());
        self.order = order.flatten().map(|order| order.into_iter().rev().collect());
        self.retries = session.counters().get(allocheck_model::Counter::Retries);
        for start in &self.job.trace.setup.start {
            self.streams.insert(start.segment.span.address, start.segment.home.stream);
        }
        for block in (0..session.live_count()).map(|index| session.live_block(index)) {
            self.admit(block.id, block.request, block.span.address);
        }
    }

    /// Logs an op that has just run (R53).
    fn after_op(&mut self, index: usize, applied: bool, session: &Session) {
        let op = &self.job.trace.ops[index];
        let mut is_late = false;
        if let Some(order) = &mut self.order {
            is_late = matches!(op, Op::Free(_)) && order.last() != Some(&index);
            let due: Vec<_> =
                std::iter::from_fn(|| order.pop_if(|op| !is_late && *op <= index)).collect();
            let retries = session.counters().get(allocheck_model::Counter::Retries);
            let flushed = std::mem::replace(&mut self.retries, retries) != retries;
            let due = if flushed { self.pending.keys().copied().collect() } else { due };
            for free in due {
                self.pending.remove(&free).inspect(|entry| self.complete(*entry));
            }
        }
        let (stream, stack) = match *op {
            Op::Alloc { id, request, .. } => (request.stream, self.job.origin(id)),
            _ => Default::default(),
        };
        if let Op::Free(id) = op
            && let Some(entry) = self.live.remove(id)
        {
            self.entries.push(Entry { event: Event::FreeRequested, ..entry });
            if is_late {
                self.pending.insert(index, entry);
            } else {
                self.complete(entry);
            }
        }
        self.note_calls(session, stream, stack);
        match (op, session.last_answer()) {
            _ if !applied => {}
            (Op::Alloc { id, .. }, Some((request, Ok(block)))) if request.size > Bytes::ZERO => {
                let entry = self.admit(*id, *request, block.address);
                self.entries.push(entry);
            }
            (Op::Alloc { .. }, Some((request, Err(_)))) => {
                let free = session.device().ledger().memory_info().free;
                let span =
                    Span::new(Address(free.0), request.size.min(Request::TOO_LARGE).up(Bytes(512)));
                self.entries.push(Entry {
                    event: Event::Oom,
                    span,
                    stream,
                    pool: PoolId(0),
                    stack,
                });
            }
            _ => {}
        }
        self.ops_of_entries.resize(self.entries.len(), index);
    }
}

impl<'a> Log<'a> {
    fn new(job: &'a Job) -> Log<'a> {
        let (entries, ops_of_entries, live, in_use, pending, streams) = Default::default();
        Log {
            job,
            entries,
            ops_of_entries,
            live,
            in_use,
            pending,
            order: None,
            streams,
            retries: None,
        }
    }

    fn admit(&mut self, id: AllocId, request: Request, address: Address) -> Entry {
        let (span, stack) = (Span::new(address, request.size), self.job.origin(id));
        let entry =
            Entry { event: Event::Alloc, span, stream: request.stream, pool: PoolId(0), stack };
        self.live.insert(id, entry);
        *self.in_use.entry(address).insert_entry(entry).get()
    }

    fn complete(&mut self, entry: Entry) {
        self.in_use.remove(&entry.span.address);
        self.entries.push(Entry { event: Event::FreeCompleted, ..entry });
    }

    fn note_calls(&mut self, session: &Session, stream: StreamId, stack: StackId) {
        for call in &session.device().seen().calls {
            let (span, region) = (call.span, session.device().region_at(call.span.address));
            if matches!(call.action, Action::SegmentAlloc | Action::Reserve) {
                self.streams.insert(span.address, stream);
            }
            let base = region.filter(|r| r.reservation).map_or(span.address, |r| r.span.address);
            let stream = self.streams.get(&base).copied().unwrap_or(stream);
            let event = Event::VARIANTS.iter().find(|event| event.action() == Some(call.action));
            self.entries.extend(event.map(|&event| Entry {
                event,
                span,
                stream,
                pool: PoolId(0),
                stack,
            }));
        }
    }

    fn write_frames(&self, out: &mut Writer, stack: StackId) {
        out.text("frames").shared(stack.0.into(), |out| {
            out.list(|out| {
                for frame in self.job.stacks.frames(stack) {
                    out.dict(|out| {
                        out.text("name").text(&frame.name).text("filename").text(&frame.filename);
                        out.text("line").number(frame.line);
                    });
                }
            });
        });
    }

    /// A trace has no clock, so each entry takes a microsecond.
    fn write_entry(&self, out: &mut Writer, number: u64, entry: &Entry) {
        out.dict(|out| {
            out.text("action").text(entry.event.into());
            out.text(if entry.event == Event::Oom { "device_free" } else { "addr" });
            out.number(entry.span.address.0).text("size").number(entry.span.size.0);
            out.text("stream").number(entry.stream.0).text("time_us").number(number);
            self.write_frames(out, entry.stack);
        });
    }

    fn write_segment(&self, out: &mut Writer, segment: &Segment) {
        let Home { owner, kind, stream } = segment.home;
        let request = |block: &Block| self.in_use.get(&block.span.address);
        let requested = |block: &Block| request(block).map_or(0, |entry| entry.span.size.0);
        let live = segment.bytes(BlockState::Live);
        out.dict(|out| {
            out.text("device").number(self.job.trace.setup.device.gpu);
            out.text("address").number(segment.span.address.0);
            out.text("total_size")
                .number(segment.span.size.0)
                .text("allocated_size")
                .number(live.0);
            out.text("active_size").number((live + segment.bytes(BlockState::Pending)).0);
            out.text("requested_size").number(segment.blocks.iter().map(requested).sum::<u64>());
            out.text("stream").number(stream.0).text("segment_type").text(&kind.to_string());
            out.text("segment_pool_id").tuple(|out| _ = out.number(0).number(owner.0));
            out.text("is_expandable").flag(segment.expandable);
            self.write_frames(out, StackId::default());
            out.text("blocks").list(|out| {
                for block in &segment.blocks {
                    out.dict(|out| {
                        out.text("address").number(block.span.address.0);
                        out.text("size").number(block.span.size.0);
                        out.text("requested_size").number(requested(block));
                        out.text("state").text(StateName::from(block.state).into());
                        self.write_frames(out, request(block).map_or(StackId(0), |e| e.stack));
                    });
                }
            });
        });
    }
}
