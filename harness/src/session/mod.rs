//! One allocator on one device, with every op checked.
//!
//! This file holds the state and what becomes of a violation. `ops` turns an op into calls of the subject
//! and hands what comes back to the checks, which are beside it, one class to a file.

mod accounting;
mod closing;
mod conformance;
mod echo;
mod efficiency;
mod live;
mod ops;
mod picture;
pub(crate) mod pools;
mod safety;
mod service;
mod start;
mod threads;

use allocheck_model::sim::SimDevice;
use allocheck_model::{
    AllocError, Allocation, Allocator, Counters, Features, Op, Policy, Request, Segment,
};

pub use live::Live;

use crate::check::Checked;
use crate::guard::guarded;
use crate::{Class, Reach, Run, Stage, Violation, Watcher};
use conformance::Lockstep;
use efficiency::Efficiency;
use live::LiveBlocks;
use pools::Pools;
use safety::WorkStreams;
use service::Service;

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
    service: Service,
    counters: Counters,
    /// One more than the highest stream that any op has named.
    streams: u32,
    work_streams: WorkStreams,
    last_answer: Option<(Request, Result<Allocation, AllocError>)>,
    recount_every_op: bool,
    next_recount: u64,
    step: usize,
    stage: Stage,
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

    /// Asks the watcher whether the next op may run, and stops the case if not.
    #[inline]
    pub(crate) fn goes_on(&mut self, watcher: &mut dyn Watcher, generated: Option<&Op>) -> bool {
        if let Some(cut) = watcher.before_op(self, generated) {
            (self.run.cut, self.stopped) = (Some(cut), true);
        }
        !self.stopped
    }

    fn conclude(&mut self, verdict: Checked) {
        if let Err(violation) = verdict {
            self.run.worsen(self.documented(*violation));
            self.stopped = true;
        }
    }

    /// Makes a check that need not stop the case. If it fails, its class is given up and the case goes
    /// on, in case something worse comes of it. So how often everything is recounted does not decide
    /// which class a fault is reported in.
    #[inline]
    fn note(&mut self, check: impl FnOnce(&mut Session) -> Checked) -> Checked {
        let Err(violation) = check(self) else { return Ok(()) };
        match violation.check.class() {
            Class::Safety => return Err(violation),
            Class::Accounting => (self.safety_only, self.model) = (true, None),
            Class::Conformance | Class::Efficiency => self.model = None,
        }
        self.run.worsen(self.documented(*violation));
        Ok(())
    }

    /// A violation with its step and its picture.
    #[cold]
    fn documented(&self, violation: Violation) -> Violation {
        let picture = violation.focus.and_then(|focus| self.picture(focus));
        Violation { step: self.step, stage: self.stage, picture, ..violation }
    }

    /// Checks the whole state.
    fn recount(&mut self) -> Checked {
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

    /// Whether a safety check has failed or a watcher has ended the case. No op runs after that.
    #[inline]
    pub fn has_stopped(&self) -> bool {
        self.stopped
    }

    /// The worst violation so far.
    #[inline]
    pub fn violation(&self) -> Option<&Violation> {
        self.run.violation.as_ref()
    }

    /// How the case has gone so far.
    pub fn run(&self) -> &Run {
        &self.run
    }

    /// The index of the op that is next, and what the case is doing.
    pub fn position(&self) -> (usize, Stage) {
        (self.step, self.stage)
    }

    /// Says which op of its trace is next, for a caller that runs them out of order.
    pub(crate) fn move_to(&mut self, step: usize) {
        self.step = step;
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
