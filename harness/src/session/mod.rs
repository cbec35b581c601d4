//! One allocator on one device, with every op checked.
//!
//! This file holds the state and what becomes of a violation. `step` shows each step to the checks.

mod closing;
mod start;
mod step;
mod threads;

use allocheck_model::sim::SimDevice;
use allocheck_model::trace::Pools;
use allocheck_model::{Allocator, Bytes, Counters, Features, Op, Request, Segment, Span};

use crate::check::Checked;
use crate::checks::{Conformance, Efficiency, Live, Safety, Scene, Service, accounting};
use crate::exec::Response;
use crate::{Class, Executor, Run, Stage, Violation, Watcher};

/// In a case of at most this many ops, everything is recounted after each.
pub const SHORT_CASE: usize = 32;

/// In a longer one, recounts are as many ops apart as there are blocks, and at least this many.
const LEAST_RECOUNT_INTERVAL: usize = 32;

/// A subject under observation.
pub struct Session {
    scene: Scene,
    safety: Safety,
    /// There while a policy is claimed, and the subject has followed it.
    conformance: Option<Conformance>,
    efficiency: Efficiency,
    service: Service,
    /// Set once the statistics are wrong, or a call may fail that no policy has rules for.
    safety_only: bool,
    stopped: bool,
    last_answer: Option<(Request, Response)>,
    recount_every_op: bool,
    next_recount: u64,
}

impl Session {
    /// Runs and checks one op. Says whether it applied; once a safety check has failed, none does.
    #[inline]
    pub fn apply(&mut self, op: &Op) -> bool {
        self.device_mut().begin_op();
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
            let due = self.recount_every_op || self.scene.run.ops >= self.next_recount;
            if due { self.recount() } else { Ok(()) }
        });
        self.conclude(verdict);
        self.scene.step += 1;
        applied
    }

    /// Asks the watcher whether the next op may run, and stops the case if not.
    #[inline]
    pub(crate) fn goes_on(&mut self, watcher: &mut dyn Watcher, generated: Option<&Op>) -> bool {
        if let Some(cut) = watcher.before_op(self, generated) {
            (self.scene.run.cut, self.stopped) = (Some(cut), true);
        }
        !self.stopped
    }

    fn conclude(&mut self, verdict: Checked) {
        if let Err(violation) = verdict {
            self.scene.run.worsen(self.scene.documented(*violation));
            self.stopped = true;
        }
    }

    /// Takes the result of a check that need not stop the case. If it failed, its class is given up and
    /// the case goes on, in case something worse comes of it. So how often everything is recounted does
    /// not decide which class a bug is reported in.
    #[inline]
    fn note(&mut self, checked: Checked) -> Checked {
        let Err(violation) = checked else { return Ok(()) };
        match violation.check.class() {
            Class::Safety => return Err(violation),
            Class::Accounting => self.keep_only_safety(),
            Class::Conformance | Class::Efficiency => self.drop_model(),
        }
        self.scene.run.worsen(self.scene.documented(*violation));
        Ok(())
    }

    /// Makes an accounting check, unless that class has been given up.
    #[inline]
    fn account(&mut self, check: impl FnOnce(&mut Scene) -> Checked) -> Checked {
        let checked = if self.safety_only { Ok(()) } else { check(&mut self.scene) };
        self.note(checked)
    }

    /// Makes a conformance check, unless that class has been given up.
    #[inline]
    fn compare(&mut self, check: impl FnOnce(&Conformance, &mut Scene) -> Checked) -> Checked {
        let checked = self.conformance.as_ref().map_or(Ok(()), |c| check(c, &mut self.scene));
        self.note(checked)
    }

    fn keep_only_safety(&mut self) {
        (self.safety_only, self.conformance) = (true, None);
    }

    /// Gives up the conformance checks, which are then reported as skipped.
    pub(crate) fn drop_model(&mut self) {
        self.conformance = None;
    }

    /// Checks the whole state.
    fn recount(&mut self) -> Checked {
        let layout = if self.safety_only { None } else { self.layout()? };
        let blocks = layout.iter().flatten().map(|segment| segment.blocks.len()).sum::<usize>();
        let interval = blocks.max(self.live_count()).max(LEAST_RECOUNT_INTERVAL);
        self.next_recount = self.scene.run.ops + interval as u64;
        Safety::check_physical_overlaps(&self.scene)?;
        if let Some(layout) = &layout {
            self.account(|scene| accounting::check_layout(scene, layout))?;
        }
        self.compare(|conformance, scene| conformance.check_state(scene, layout))
    }

    /// Whether a safety check has failed or a watcher has ended the case. No op runs after that.
    #[inline]
    pub fn has_stopped(&self) -> bool {
        self.stopped
    }

    /// The worst violation so far.
    #[inline]
    pub fn violation(&self) -> Option<&Violation> {
        self.scene.run.violation.as_ref()
    }

    /// How the case has gone so far.
    pub fn run(&self) -> &Run {
        &self.scene.run
    }

    /// The index of the op that is next, and what the case is doing.
    pub fn position(&self) -> (usize, Stage) {
        (self.scene.step, self.scene.stage)
    }

    /// Says which op of its trace is next, for a caller that runs them out of order.
    pub(crate) fn move_to(&mut self, step: usize) {
        self.scene.step = step;
    }

    /// Tells the checks whether the trace says that the next request fails.
    #[inline]
    pub(crate) fn expect_failure(&mut self, is_expected: bool) {
        self.service.failure_is_expected = is_expected;
    }

    #[inline]
    pub(crate) fn executor(&self) -> &Executor {
        &self.scene.executor
    }

    /// What the subject takes and promises.
    pub fn features(&self) -> &Features {
        self.scene.features()
    }

    /// The allocator.
    pub fn subject(&self) -> &dyn Allocator {
        &*self.executor().allocator
    }

    /// The device.
    pub fn device(&self) -> &SimDevice {
        self.scene.device()
    }

    pub(crate) fn device_mut(&mut self) -> &mut SimDevice {
        &mut self.scene.executor.device
    }

    pub(crate) fn pools(&self) -> &Pools {
        self.scene.pools()
    }

    /// The subject's counters after the last op.
    pub fn counters(&self) -> &Counters {
        &self.scene.counters
    }

    /// The last request and its answer.
    pub fn last_answer(&self) -> Option<&(Request, Response)> {
        self.last_answer.as_ref()
    }

    /// The subject's segments in address order, a reservation as its mapped runs.
    pub fn layout(&self) -> Result<Option<Vec<Segment>>, Box<Violation>> {
        self.scene.layout()
    }

    /// How many blocks are live.
    #[inline]
    pub fn live_count(&self) -> usize {
        self.scene.live.len()
    }

    /// One of the live blocks. Low indices tend to be old.
    #[inline]
    pub fn live_block(&self, index: usize) -> &Live {
        self.scene.live.nth(index)
    }

    /// The bytes that the live blocks were asked for, and the bytes that they take.
    pub fn live_bytes(&self) -> (Bytes, Bytes) {
        self.executor().live_bytes()
    }

    /// The vacant bytes directly below and above a live block.
    pub(crate) fn holes_beside(&self, block: &Live) -> [Span; 2] {
        if block.span.size == Bytes::ZERO {
            Default::default()
        } else {
            self.scene.live.gaps(block)
        }
    }
}
