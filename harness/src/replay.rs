//! Runs a trace with every check, and compares what happens with what it expects.

use allocheck_model::sim::CardUse;
use allocheck_model::trace::{Expect, Expectation};
use allocheck_model::{
    AllocError, BlockState, Bytes, Counter, MemoryStats, Oom, Op, Segment, Trace,
};
use serde::{Deserialize, Serialize};

use crate::guard::guarded;
use crate::{CannotRun, Factory, Run, Session};

/// How many departures and skipped ops are listed. The rest are only counted.
const MOST_LISTED: usize = 20;

/// The three sizes of an allocator's memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Usage {
    /// What callers asked for.
    pub requested: Bytes,
    /// What their blocks take.
    pub allocated: Bytes,
    /// What the driver has given.
    pub reserved: Bytes,
}

/// An expectation that did not hold.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Departure {
    /// Its index among the trace's expectations.
    pub expectation: usize,
    /// What it says.
    pub expected: String,
    /// What happened.
    pub got: String,
}

/// How a trace went.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Replay {
    /// What the checks found.
    pub run: Run,
    /// How many requests failed.
    pub ooms: u64,
    /// The message of the last one.
    pub last_oom: Option<String>,
    /// How many addresses the trace has recorded.
    pub recorded: u64,
    /// How many of those came out the same.
    pub matched: u64,
    /// The highest of each size.
    pub peak: Usage,
    /// The sizes after the last op.
    pub last: Usage,
    /// The subject's statistics after the last op.
    pub memory_stats: Option<MemoryStats>,
    /// What `nvidia-smi` would then show of each card.
    pub cards: Vec<(u32, CardUse)>,
    /// The first expectations that did not hold.
    pub departures: Vec<Departure>,
    /// How many did not hold.
    pub departure_count: u64,
    /// How many the subject gave no means to check.
    pub unchecked_count: u64,
    /// The indices of the first ops that did not apply.
    pub skipped: Vec<usize>,
    /// How many did not apply.
    pub skipped_count: u64,
    /// Whether the subject could not take the starting layout, and was asked for its blocks instead.
    pub start_was_rebuilt: bool,
}

/// Runs a trace on a fresh allocator. `before_op` sees the session and the index of each op before it
/// runs, and then the session after the last op, with the number of ops.
pub fn replay(
    new: &Factory,
    trace: &Trace,
    before_op: &mut dyn FnMut(usize, &Session),
) -> Result<Replay, CannotRun> {
    let mut session = Session::start(new, &trace.setup, trace.ops.len())?;
    let start_was_rebuilt = !trace.setup.start.is_empty() && !session.features().adopt;
    let mut replay = Replay { start_was_rebuilt, ..Replay::default() };
    let mut checked = 0;
    let mut several_streams = false;
    let mut used_stream = None;
    // Step 0 only looks at the start, and step n runs op n - 1 first.
    for step in 0..=trace.ops.len() {
        let due = trace.expectations[checked..].iter().take_while(|e| e.after <= step).count();
        let due = &trace.expectations[checked..checked + due];
        if let Some(index) = step.checked_sub(1) {
            let op = &trace.ops[index];
            before_op(index, &session);
            script(&mut session, due);
            if let Op::Use(_, stream) = op {
                several_streams |= used_stream.get_or_insert(stream) != &stream;
            }
            let applied = session.apply_scripted(op);
            replay.note(&session, index, op, applied);
        }
        if session.has_stopped() {
            break;
        }
        replay.last = usage(&session);
        replay.raise_peak(replay.last);
        for (index, Expectation { what, .. }) in (checked..).zip(due) {
            let is_open = matches!(what, Expect::Stat(key, _) if several_streams && MemoryStats::depends_on_stream_order(key));
            replay.compare(index, what, if is_open { None } else { observe(&session, what) });
        }
        checked += due.len();
    }
    if !session.has_stopped() {
        before_op(trace.ops.len(), &session);
        replay.memory_stats = guarded(|| session.subject().memory_stats()).ok().flatten();
    }
    if let Some(MemoryStats { reserved_bytes, .. }) = replay.memory_stats {
        // One op may map pages and then flush them.
        replay.raise_peak(Usage {
            reserved: Bytes(reserved_bytes.all.peak as u64),
            ..Usage::default()
        });
    }
    let ledger = session.device().ledger();
    replay.cards = ledger.cards().into_iter().map(|gpu| (gpu, ledger.card(gpu))).collect();
    replay.run = session.finish();
    Ok(replay)
}

/// Begins an op on the device, which is to give the answers that were recorded for it.
#[inline]
fn script(session: &mut Session, due: &[Expectation]) {
    let (mut calls, mut block) = (&[][..], None);
    for expectation in due {
        match &expectation.what {
            Expect::Driver(recorded) => calls = recorded,
            Expect::Address(address) => block = Some(*address),
            _ => {}
        }
    }
    session.device_mut().begin_op();
    session.device_mut().follow(calls, block);
}

#[inline]
fn usage(session: &Session) -> Usage {
    let (requested, allocated) = session.live_bytes();
    let told = |counter, seen| session.counters().get(counter).map_or(seen, Bytes);
    Usage {
        requested: told(Counter::Requested, requested),
        allocated: told(Counter::Allocated, allocated),
        reserved: session.device().held(),
    }
}

impl Replay {
    #[inline]
    fn note(&mut self, session: &Session, index: usize, op: &Op, applied: bool) {
        if !applied {
            self.skipped_count += 1;
            self.skipped.extend((self.skipped.len() < MOST_LISTED).then_some(index));
        } else if let (Op::Alloc { .. }, Some((_, Err(error)))) = (op, session.last_answer()) {
            self.ooms += 1;
            self.last_oom = Some(error.to_string());
        }
    }

    #[inline]
    fn raise_peak(&mut self, now: Usage) {
        self.peak.requested = self.peak.requested.max(now.requested);
        self.peak.allocated = self.peak.allocated.max(now.allocated);
        self.peak.reserved = self.peak.reserved.max(now.reserved);
    }

    fn compare(&mut self, index: usize, expected: &Expect, got: Option<Expect>) {
        let Some(got) = got else { return self.unchecked_count += 1 };
        let is_address = matches!(expected, Expect::Address(_));
        self.recorded += u64::from(is_address);
        if got == *expected {
            return self.matched += u64::from(is_address);
        }
        self.departure_count += 1;
        if self.departures.len() < MOST_LISTED {
            let [expected, got] = differing_parts(expected, &got).map(|part| part.to_string());
            self.departures.push(Departure { expectation: index, expected, got });
        }
    }
}

/// Of a long claim, only the first part that differs is worth reading.
fn differing_parts(expected: &Expect, got: &Expect) -> [Expect; 2] {
    match (expected, got) {
        (Expect::Counters(expected), Expect::Counters(got)) => {
            let (counter, a, b) = expected.difference(got).expect("the two differ");
            [a, b].map(|value| Expect::Counters(Box::new([(counter, value)].into_iter().collect())))
        }
        (Expect::Layout(expected), Expect::Layout(got)) => {
            let same = expected.iter().zip(got).take_while(|(a, b)| a == b).count();
            [expected, got]
                .map(|layout| Expect::Layout(layout.iter().skip(same).take(1).cloned().collect()))
        }
        _ => [expected.clone(), got.clone()],
    }
}

/// What is true now, in the form of `claim`; nothing if the subject gives no means to tell.
fn observe(session: &Session, claim: &Expect) -> Option<Expect> {
    let layout = || session.layout().ok().flatten();
    let free_blocks = || {
        let blocks = layout()?.into_iter().flat_map(|segment| segment.blocks);
        Some(blocks.filter(|block| block.state == BlockState::Free).map(|block| block.span.size))
    };
    Some(match claim {
        Expect::Driver(_) => {
            let calls =
                session.device().seen().calls.iter().filter(|call| call.action.is_recorded());
            Expect::Driver(calls.copied().collect())
        }
        Expect::Counters(claimed) => {
            let told =
                |(counter, value)| (counter, session.counters().get(counter).unwrap_or(value));
            claimed.iter().find(|(counter, _)| session.counters().get(*counter).is_some())?;
            Expect::Counters(Box::new(claimed.iter().map(told).collect()))
        }
        Expect::Free(_) => Expect::Free(free_blocks()?.sum()),
        Expect::LargestFree(_) => Expect::LargestFree(free_blocks()?.max().unwrap_or_default()),
        Expect::ProcessMemory(pid, _) => {
            let processes = session.device().ledger().memory_info().processes;
            let used = processes.iter().find(|process| process.pid == *pid).map(|p| p.used);
            Expect::ProcessMemory(*pid, used.unwrap_or_default())
        }
        Expect::Blocks(_) => {
            let blocks = |s: Segment| s.blocks.iter().map(|b| (b.span.size, b.state)).collect();
            Expect::Blocks(layout()?.into_iter().map(blocks).collect())
        }
        Expect::Layout(claimed) => {
            // A recording does not say which segments are expandable.
            let told_apart = claimed.iter().any(|segment| segment.expandable);
            let plain = |s: Segment| Segment { expandable: s.expandable && told_apart, ..s };
            Expect::Layout(layout()?.into_iter().map(plain).collect())
        }
        Expect::Stat(key, _) => {
            let stats = guarded(|| session.subject().memory_stats()).ok()??;
            Expect::Stat(key.clone(), *stats.by_key().get(&**key)?)
        }
        _ => return observe_answer(session, claim),
    })
}

fn observe_answer(session: &Session, claim: &Expect) -> Option<Expect> {
    let Some((_, answer)) = session.last_answer() else {
        return Some(Expect::Oom(Some("(nothing was requested yet)".into())));
    };
    Some(match (claim, answer) {
        (Expect::Oom(Some(claimed)), Err(error)) => {
            let agrees = match error {
                AllocError::OutOfMemory(oom) => oom.agrees_with(&Oom::Message(claimed.to_string())),
                AllocError::TooLarge => error.to_string() == **claimed,
            };
            Expect::Oom(Some(if agrees { claimed.clone() } else { error.to_string().into() }))
        }
        (_, Err(_)) => Expect::Oom(None),
        (Expect::Address(_), Ok(block)) => Expect::Address(block.address),
        (Expect::Size(_), Ok(block)) => Expect::Size(block.size?),
        (Expect::Offset(_), Ok(block)) => {
            Expect::Offset(block.address - session.device().region_at(block.address)?.span.address)
        }
        (Expect::Kind(_), Ok(block)) => {
            let layout = session.layout().ok()??;
            Expect::Kind(layout.iter().rfind(|s| s.span.address <= block.address)?.home.kind)
        }
        (_, Ok(_)) => Expect::Ok,
    })
}
