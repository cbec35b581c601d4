//! The trace that one of our own snapshots was made from.
//!
//! A snapshot cannot show a policy other than PyTorch's, a capacity, or most ops on streams and pools.
//! So ours keep the trace under a key that PyTorch's tools ignore. The answers are still the entries'.

use allocheck_model::trace::Expect;
use allocheck_model::{BlockState, Counter, Counters, DriverCall, Op, Trace};

use super::{Event, Snapshot};
use crate::job::{Job, StackId};
use crate::pickle::{Heap, Value, Writer};

pub(super) const KEY: &str = "allocheck";

/// The text is written in pieces of so many lines, since a reader limits the length of one.
const LINES_IN_A_PIECE: usize = 10_000;

/// What a snapshot was made from.
#[derive(Clone, Debug)]
pub struct Source {
    /// It has no expectations.
    trace: Trace,
    /// The index of each entry's op.
    ops_of_entries: Vec<usize>,
}

impl Source {
    pub(super) fn write(out: &mut Writer, trace: &Trace, ops_of_entries: &[usize]) {
        let mut bare = Trace { expectations: Vec::new(), ..trace.clone() };
        bare.setup.policy.get_or_insert_default();
        let text = bare.to_string();
        let lines: Vec<_> = text.split_inclusive('\n').collect();
        out.text(KEY).dict(|out| {
            out.text("trace").list(|out| {
                lines.chunks(LINES_IN_A_PIECE).for_each(|piece| _ = out.text(&piece.concat()));
            });
            out.text("ops_of_entries").list(|out| {
                ops_of_entries.iter().for_each(|op| _ = out.number(*op as u64));
            });
        });
    }

    /// `most_bytes` is the length of the file, which the text cannot exceed unless it repeats pieces.
    pub(super) fn read(heap: &Heap, dict: Value, most_bytes: u64) -> Result<Source, String> {
        let list = |key| heap.list(heap.get(dict, key)).unwrap_or_default();
        let pieces = || list("trace").iter().filter_map(|piece| heap.text(*piece));
        if pieces().map(|piece| piece.len() as u64).sum::<u64>() > most_bytes {
            return Err(format!("the trace under its key `{KEY}` repeats itself"));
        }
        let trace = pieces().collect::<String>().parse();
        let trace = trace.map_err(|error| format!("the trace under its key `{KEY}`: {error}"))?;
        let ops = list("ops_of_entries").iter().filter_map(|op| Some(op.natural()? as usize));
        Ok(Source { trace, ops_of_entries: ops.collect() })
    }

    pub(super) fn trace(&self) -> &Trace {
        &self.trace
    }

    /// The trace with the snapshot's answers; none if the entries are no longer those that were written.
    pub(super) fn job(&self, snapshot: &Snapshot) -> Option<Job> {
        let Trace { ops, names, .. } = &self.trace;
        if self.ops_of_entries.len() != snapshot.entries.len() {
            return None;
        }
        let mut entries: Vec<_> =
            self.ops_of_entries.iter().zip(1..).zip(&snapshot.entries).collect();
        entries.sort_by_key(|((op, _), _)| **op);
        let mut entries = entries.into_iter().peekable();

        let mut origins = vec![StackId::default(); names.len()];
        for start in &self.trace.setup.start {
            let blocks = start.segment.blocks.iter().filter(|b| b.state == BlockState::Live);
            for ((id, _), block) in start.live.iter().zip(blocks) {
                let tensor = snapshot.tensor_at(block.span.address);
                origins[id.0 as usize] = tensor.map(|tensor| tensor.stack).unwrap_or_default();
            }
        }
        let (no_ops, no_lines, no_expectations) = Default::default();
        let mut trace = Trace {
            ops: no_ops,
            lines: no_lines,
            expectations: no_expectations,
            ..self.trace.clone()
        };
        let mut line = 0;
        for (index, op) in ops.iter().enumerate() {
            let (mut answer, mut calls) = (None, Vec::new());
            while let Some(((_, number), entry)) = entries.next_if(|((op, _), _)| **op == index) {
                line = number;
                match (entry.event, op) {
                    (Event::Alloc | Event::Oom, Op::Alloc { id, .. }) => {
                        origins[id.0 as usize] = entry.stack;
                        let failed = entry.event == Event::Oom;
                        answer = Some(if failed {
                            Expect::Oom(None)
                        } else {
                            Expect::Address(entry.span.address)
                        });
                    }
                    (Event::FreeRequested, Op::Free(id)) => origins[id.0 as usize] = entry.stack,
                    (Event::FreeCompleted, _) => {}
                    (event, _) => {
                        calls.push(DriverCall { action: event.action()?, span: entry.span })
                    }
                }
            }
            trace.push(op.clone(), line);
            let calls = (!calls.is_empty()).then(|| Expect::Driver(calls.into()));
            answer.into_iter().chain(calls).for_each(|what| trace.expect(what, line));
        }
        let sizes = snapshot.segments.iter().map(|segment| segment.span.size.0);
        let reserved =
            Counters::default().with(Counter::Reserved, sizes.fold(0, u64::saturating_add));
        trace.expect(Expect::Counters(Box::new(reserved)), line);
        let job = Job { trace, stacks: snapshot.stacks.clone(), origins, notes: Vec::new() };
        entries.next().is_none().then_some(job)
    }
}
