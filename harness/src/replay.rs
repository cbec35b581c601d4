//! Runs a trace with every check, and compares what happens with what it expects.

mod course;
mod observe;
mod recorded_peak;
mod unchecked;

use std::collections::BTreeMap;
use std::hash::{Hash, Hasher};

use allocheck_model::sim::GpuUse;
use allocheck_model::trace::{Expect, Expectation};
use allocheck_model::{
    Address, AllocError, AllocId, BlockState, Bytes, Counter, Home, MemoryStats, Op, Segment, Span,
    Trace,
};
use rustc_hash::FxHasher;
use serde::{Deserialize, Serialize};

pub use course::Course;
use observe::{differing_parts, observe};
pub use recorded_peak::RecordedPeaks;

use crate::guard::guarded;
use crate::{CannotRun, Factory, Run, Session, Usage, Violation, Watcher};

/// How many departures and ignored ops are listed. The rest are only counted.
const MOST_LISTED: usize = 20;

/// An expectation that did not hold.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Mismatch {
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
    /// Whether a second run had the violation too, where the machine's load could be its cause.
    pub repeats: Option<bool>,
    /// Whether the figures below were taken. A crash leaves none.
    pub has_figures: bool,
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
    /// What `nvidia-smi` would then show of each GPU.
    pub cards: Vec<(u32, GpuUse)>,
    /// The first expectations that did not hold.
    pub mismatches: Vec<Mismatch>,
    /// How many held.
    pub held_count: u64,
    /// How many did not hold.
    pub mismatch_count: u64,
    /// How many the subject gave no means to check.
    pub skipped_expectations: u64,
    /// The highest sizes that the trace has recorded, beside the subject's.
    pub recorded_peaks: RecordedPeaks,
    /// A hash of every answer and driver call. Two replays of a trace that agree have the same.
    pub digest: u64,
    /// The indices of the first ops that did not apply.
    pub ignored: Vec<usize>,
    /// How many did not apply.
    pub ignored_count: u64,
    /// How often a library or another process found no room on the GPU.
    pub refused_claims: u64,
    /// Whether the subject could not take the starting layout, and was asked for its blocks instead.
    pub start_was_rebuilt: bool,
    /// What happened along the way.
    pub course: Course,
    /// The segments after the last op. Of a subject that shows none, those that hold its live blocks.
    pub layout: Option<Vec<Segment>>,
    /// The blocks that are then live, in no order.
    pub live: Vec<(Address, AllocId)>,
}

/// Looks on while a trace is replayed. `()` does nothing.
#[allow(unused_variables, reason = "the names document the methods")]
pub trait Observer {
    /// Sees the session before the first op.
    fn started(&mut self, session: &Session) {}

    /// Sees the session after the op of that index, unless the op has stopped it.
    fn after_op(&mut self, index: usize, applied: bool, session: &Session) {}
}

impl Observer for () {}

/// Runs a trace on a fresh allocator. A subject without `record_stream` gets the ops in
/// [`Trace::completion_order`].
pub fn replay(
    new: &Factory,
    trace: &Trace,
    observer: &mut dyn Observer,
) -> Result<Replay, CannotRun> {
    replay_watched(new, trace, &mut (), observer)
}

/// The same under a watcher, which may end it early.
pub fn replay_watched(
    new: &Factory,
    trace: &Trace,
    watcher: &mut dyn Watcher,
    observer: &mut dyn Observer,
) -> Result<Replay, CannotRun> {
    Ok(run(Session::start(new, &trace.setup, trace.ops.len())?, trace, watcher, observer))
}

/// The same with no model beside the subject, which halves the time and skips the conformance checks.
pub fn replay_without_model(new: &Factory, trace: &Trace) -> Result<Replay, CannotRun> {
    let mut session = Session::start(new, &trace.setup, trace.ops.len())?;
    session.drop_model();
    Ok(run(session, trace, &mut (), &mut ()))
}

fn run(
    mut session: Session,
    trace: &Trace,
    watcher: &mut dyn Watcher,
    observer: &mut dyn Observer,
) -> Replay {
    let start_was_rebuilt = !trace.setup.start.is_empty() && !session.features().adopt;
    let course = Course::of_length(trace.ops.len());
    let recorded_peaks = RecordedPeaks::from(&trace.setup);
    let mut replay = Replay {
        has_figures: true,
        start_was_rebuilt,
        course,
        recorded_peaks,
        ..Replay::default()
    };
    let order = (!session.features().record_stream).then(|| trace.completion_order()).flatten();
    let index_at = |step: usize| order.as_ref().map_or(Some(step), |all| all.get(step).copied());
    let (mut checked, mut moment) = (0, 0);
    let mut several_streams = false;
    let mut used_stream = None;
    if !session.has_stopped() {
        observer.started(&session);
    }
    // Step 0 only looks at the start, and each later one runs an op first.
    for step in 0..=order.as_ref().map_or(trace.ops.len(), Vec::len) {
        let index = step.checked_sub(1).and_then(index_at);
        moment = index.map_or(0, |index| moment.max(index + 1));
        let due = trace.expectations[checked..].iter().take_while(|e| e.after <= moment).count();
        let due = &trace.expectations[checked..checked + due];
        if let Some(index) = index {
            let op = &trace.ops[index];
            session.move_to(index);
            if !session.goes_on(watcher, None) {
                break;
            }
            script(&mut session, due);
            if let Op::Use(_, stream) = op {
                several_streams |= used_stream.get_or_insert(stream) != &stream;
            }
            let applied = session.apply_scripted(op);
            if !session.has_stopped() {
                observer.after_op(index, applied, &session);
            }
            replay.note(
                &session,
                index,
                op,
                applied || order.is_some() && matches!(op, Op::Use(..)),
            );
        }
        if session.has_stopped() {
            break;
        }
        let usage = session.executor().usage_by(session.counters());
        replay.note_usage(moment, usage);
        for (index, Expectation { what, .. }) in (checked..).zip(due) {
            let is_open = matches!(what, Expect::Stat(key, _) if several_streams && MemoryStats::depends_on_stream_order(key));
            let got = if is_open { None } else { observe(&session, what) };
            replay.recorded_peaks.note(what, got.as_ref(), usage);
            replay.compare(index, what, got);
        }
        checked += due.len();
    }
    if !session.has_stopped() {
        session.move_to(trace.ops.len());
        replay.note_stats(guarded(|| session.subject().memory_stats()).ok().flatten());
        replay.course.retries = session.counters().get(Counter::Retries);
        replay.layout = session.layout().ok().flatten().or_else(|| layout_from_outside(&session));
        replay.live = session.executor().live();
    }
    replay.refused_claims = session.executor().refused_claims();
    let ledger = session.device().ledger();
    replay.cards = ledger.cards().into_iter().map(|gpu| (gpu, ledger.card(gpu))).collect();
    replay.run = session.finish_watched(watcher);
    replay
}

/// The driver's ranges that hold live blocks, unless they are more than memory, as reservations are.
fn layout_from_outside(session: &Session) -> Option<Vec<Segment>> {
    let mut regions: BTreeMap<Span, Vec<Span>> = BTreeMap::new();
    let live = (0..session.live_count()).map(|index| session.live_block(index));
    for block in live.filter(|block| block.span.size > Bytes::ZERO) {
        regions.entry(block.region).or_default().push(block.span);
    }
    let total: Bytes = regions.keys().map(|region| region.size).sum();
    let segment = |(span, live): (Span, Vec<Span>)| {
        let bare = Segment { span, home: Home::default(), expandable: false, blocks: Vec::new() };
        bare.around(live.into_iter().map(|span| (span, BlockState::Live)))
    };
    (total <= session.device().held()).then(|| regions.into_iter().map(segment).collect())
}

/// Begins an op on the device, which is to give the answers that were recorded for it.
#[inline]
fn script(session: &mut Session, due: &[Expectation]) {
    let (mut calls, mut block, mut fails) = (&[][..], None, false);
    for expectation in due {
        match &expectation.what {
            Expect::Driver(recorded) => calls = recorded,
            Expect::Address(address) => block = Some(*address),
            Expect::Oom(_) => fails = true,
            _ => {}
        }
    }
    session.expect_failure(fails);
    session.device_mut().begin_op();
    session.device_mut().follow(calls, block);
}

impl Replay {
    /// The violation that fails the replay.
    pub fn violation(&self, deny_efficiency: bool) -> Option<&Violation> {
        self.run.violation.as_ref().or(self.run.findings.first().filter(|_| deny_efficiency))
    }

    /// How often anything went without memory: a request, a library or another process.
    pub fn shortages(&self) -> u64 {
        self.ooms + self.refused_claims
    }

    #[inline]
    fn note(&mut self, session: &Session, index: usize, op: &Op, applied: bool) {
        if !applied {
            self.ignored_count += 1;
            self.ignored.extend((self.ignored.len() < MOST_LISTED).then_some(index));
        } else if let (Op::Alloc { .. }, Some((_, Err(error)))) = (op, session.last_answer()) {
            self.note_oom(index + 1, error);
        }
        let calls = &session.device().seen().calls;
        self.course.note_calls(calls);

        let mut hasher = FxHasher::with_seed(self.digest as usize);
        if let (Op::Alloc { .. }, Some((_, answer))) = (op, session.last_answer()) {
            answer.as_ref().ok().map(|block| (block.address, block.size)).hash(&mut hasher);
        }
        for call in calls.iter().filter(|call| call.action.is_recorded()) {
            (index, call.action as u8, call.span.address, call.span.size).hash(&mut hasher);
        }
        self.digest = hasher.finish();
    }

    fn note_oom(&mut self, moment: usize, error: &AllocError) {
        self.ooms += 1;
        self.last_oom = Some(error.to_string());
        self.course.note_oom(moment);
    }

    #[inline]
    fn note_usage(&mut self, moment: usize, now: Usage) {
        self.last = now;
        self.peak.raise_to(now);
        self.course.note_usage(moment, now);
    }

    /// One op may map pages and then flush them, which only the statistics show.
    fn note_stats(&mut self, stats: Option<MemoryStats>) {
        let peak = stats.as_ref().map_or(0, |stats| stats.reserved_bytes.all.peak as u64);
        self.peak.reserved = self.peak.reserved.max(Bytes(peak));
        self.memory_stats = stats;
    }

    fn compare(&mut self, index: usize, expected: &Expect, got: Option<Expect>) {
        let Some(got) = got else {
            self.skipped_expectations += 1;
            return;
        };
        let is_address = matches!(expected, Expect::Address(_));
        self.recorded += u64::from(is_address);
        if got == *expected {
            self.held_count += 1;
            self.matched += u64::from(is_address);
            return;
        }
        self.mismatch_count += 1;
        if self.mismatches.len() < MOST_LISTED {
            let [expected, got] = differing_parts(expected, &got).map(|part| part.to_string());
            self.mismatches.push(Mismatch { expectation: index, expected, got });
        }
    }
}
