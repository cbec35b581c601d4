//! One allocator on one device, with every op checked.
//!
//! This file holds the state and what becomes of a verdict. `ops` turns an op into calls of the subject
//! and hands what comes back to the checks, which are beside it, one class to a file.

mod accounting;
mod conformance;
mod echo;
mod efficiency;
mod live;
mod ops;
mod picture;
pub(crate) mod pools;
mod safety;
mod start;
mod threads;

use allocheck_model::sim::{SimDevice, StreamOp};
use allocheck_model::{
    AllocError, Allocation, Allocator, Counter, Counters, Features, Op, Policy, Request, Segment,
    StreamId,
};

pub use live::Live;

use crate::check::Verdict;
use crate::guard::guarded;
use crate::{Class, Reach, Reached, Run, Violation};
use conformance::Lockstep;
use efficiency::Efficiency;
use live::LiveBlocks;
use pools::Pools;

/// In a case of at most this many ops, everything is recounted after each.
pub const SHORT_CASE: usize = 32;

/// In a longer one, recounts are as many ops apart as there are blocks, and at least this many.
const LEAST_RECOUNT_INTERVAL: usize = 32;

/// A subject under observation.
pub struct Session {
    subject: Box<dyn Allocator>,
    features: Features,
    policy: Option<Policy>,
    device: SimDevice,
    model: Option<Lockstep>,
    /// Set once the books are wrong, or a call may be refused that no policy has rules for.
    safety_only: bool,
    stopped: bool,
    live: LiveBlocks,
    pools: Pools,
    efficiency: Efficiency,
    counters: Counters,
    /// One more than the highest stream that any op has named.
    streams: u32,
    last_answer: Option<(Request, Result<Allocation, AllocError>)>,
    recount_every_op: bool,
    next_recount: u64,
    step: usize,
    run: Run,
}

impl Session {
    /// Runs and checks one op. Says whether it applied; once a safety check has failed, none does.
    #[inline]
    pub fn apply(&mut self, op: &Op) -> bool {
        self.device.begin_op();
        self.apply_scripted(op)
    }

    /// [`apply`](Self::apply), for a caller that has begun the op on the device itself.
    pub(crate) fn apply_scripted(&mut self, op: &Op) -> bool {
        if self.stopped {
            return false;
        }
        let mut applied = true;
        let verdict = self.perform(op).and_then(|done| {
            applied = done;
            let due = self.recount_every_op || self.run.ops >= self.next_recount;
            if due { self.recount() } else { Ok(()) }
        });
        self.conclude(verdict);
        self.step += 1;
        applied
    }

    fn conclude(&mut self, verdict: Verdict) {
        if let Err(violation) = verdict {
            (self.run.violation, self.stopped) = (Some(self.documented(*violation)), true);
        }
    }

    /// Makes a check that need not stop the case. If it fails, its class is given up and the case goes
    /// on, in case something worse comes of it. So how often everything is recounted does not decide
    /// which class a fault is reported in.
    #[inline]
    fn note(&mut self, check: impl FnOnce(&mut Session) -> Verdict) -> Verdict {
        let Err(violation) = check(self) else { return Ok(()) };
        match violation.check.class() {
            Class::Safety => return Err(violation),
            Class::Accounting => (self.safety_only, self.model) = (true, None),
            Class::Conformance | Class::Efficiency => self.model = None,
        }
        self.run.violation = Some(self.documented(*violation));
        Ok(())
    }

    /// A violation with its step and its picture.
    #[cold]
    fn documented(&self, violation: Violation) -> Violation {
        let picture = violation.focus.and_then(|focus| self.picture(focus));
        Violation { step: self.step, picture, ..violation }
    }

    /// Checks the whole state.
    fn recount(&mut self) -> Verdict {
        let layout = if self.safety_only { None } else { self.layout()? };
        let blocks = layout.iter().flatten().map(|segment| segment.blocks.len()).sum::<usize>();
        let interval = blocks.max(self.live.len()).max(LEAST_RECOUNT_INTERVAL);
        self.next_recount = self.run.ops + interval as u64;
        self.check_physical_overlaps()?;
        if let Some(layout) = &layout {
            self.note(|session| session.check_layout(layout))?;
        }
        self.note(|session| session.check_state_against_model(layout))
    }

    /// Frees everything, checks that nothing is left, and says how the case went.
    pub fn finish(mut self) -> Run {
        if !self.stopped {
            let verdict = self.wind_down();
            self.conclude(verdict);
        }
        let Session { subject, mut run, counters, live, .. } = self;
        if let (Err(crash), None) = (guarded(|| drop(subject)), &run.violation) {
            run.violation = Some(Violation { step: self.step, ..*crash });
        }
        run.reach.add(Reached::Retries, counters.get(Counter::Retries).unwrap_or(0));
        run.reach.most_live = live.most();
        run
    }

    fn wind_down(&mut self) -> Verdict {
        self.recount()?;
        self.device.stop_refusing();
        let retry = self.efficiency.retry(self.live.unused_id());
        for op in retry.into_iter().chain(self.pools.closing_ops()) {
            self.device.begin_op();
            self.perform(&op)?;
        }
        while let Some(slot) = self.live.newest() {
            self.device.begin_op();
            self.free(slot)?;
            self.run.ops += 1;
        }
        (0..self.streams).for_each(|stream| self.change_stream(StreamOp::Done, StreamId(stream)));
        self.device.begin_op();
        if self.perform(&Op::EmptyCache(None))? {
            self.note(Session::check_nothing_is_held)?;
        }
        self.recount()
    }

    /// Whether a safety check has failed, after which the subject is not called again.
    #[inline]
    pub fn has_stopped(&self) -> bool {
        self.stopped
    }

    /// The worst violation so far.
    #[inline]
    pub fn violation(&self) -> Option<&Violation> {
        self.run.violation.as_ref()
    }

    /// What the subject takes and promises.
    pub fn features(&self) -> &Features {
        &self.features
    }

    /// The allocator.
    pub fn subject(&self) -> &dyn Allocator {
        &*self.subject
    }

    /// The device.
    pub fn device(&self) -> &SimDevice {
        &self.device
    }

    /// Gives up the conformance checks, which are then reported as skipped.
    pub(crate) fn drop_model(&mut self) {
        self.model = None;
    }

    pub(crate) fn device_mut(&mut self) -> &mut SimDevice {
        &mut self.device
    }

    /// The subject's counters after the last op.
    pub fn counters(&self) -> &Counters {
        &self.counters
    }

    /// The last request and its answer.
    pub fn last_answer(&self) -> Option<&(Request, Result<Allocation, AllocError>)> {
        self.last_answer.as_ref()
    }

    /// The subject's segments in address order, a reservation as its mapped runs.
    pub fn layout(&self) -> Result<Option<Vec<Segment>>, Box<Violation>> {
        Ok(guarded(|| self.subject.layout())?.map(normalized))
    }

    /// What the case has reached so far.
    pub fn reached(&self) -> &Reach {
        &self.run.reach
    }

    fn reach(&mut self) -> &mut Reach {
        &mut self.run.reach
    }
}

pub(crate) fn normalized(mut layout: Vec<Segment>) -> Vec<Segment> {
    let reservations: Vec<_> = layout.extract_if(.., |segment| segment.expandable).collect();
    layout.extend(reservations.iter().flat_map(Segment::mapped_runs));
    layout.sort_unstable_by_key(|segment| segment.span.address);
    layout
}
