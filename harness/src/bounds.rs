//! How long a case may take, and what can end it early.

use std::sync::LazyLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use allocheck_model::Op;
use serde::{Deserialize, Serialize};

use crate::Session;

/// The time since some fixed moment.
pub type Clock<'a> = dyn Fn() -> Duration + Sync + 'a;

/// Why a case did not run to its end, though no check stopped it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Cut {
    /// The run's time was up, or it was interrupted.
    Stopped,
    /// The same, in an op that had made no progress for a while and so may be a hang.
    Stalled,
    /// It used up its [allowance](Limits::allowance).
    TooSlow,
}

/// How slow a subject may be.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Limits {
    /// How long an op of a foreign subject may go without progress before it is a hang.
    pub timeout: Duration,
    /// Whether a case that is too slow is given up.
    pub gives_up: bool,
}

impl Limits {
    /// The timeout unless the user gives another.
    pub const USUAL_TIMEOUT: Duration = Duration::from_secs(5);

    /// How long a case may have taken after so many ops: at the usual timeout, 30 s and 1 ms an op.
    pub fn allowance(self, ops: u64) -> Duration {
        let seconds = self.timeout.as_secs_f64() * (6.0 + ops as f64 / 5_000.0);
        let allowance = Duration::try_from_secs_f64(seconds).ok().filter(|_| self.gives_up);
        allowance.unwrap_or(Duration::MAX)
    }
}

/// All that can end a case early. By default, only a hang does.
#[derive(Clone, Copy)]
pub struct Bounds<'a> {
    /// How slow the subject may be.
    pub limits: Limits,
    /// What the deadline is read from.
    pub clock: &'a Clock<'a>,
    /// When to stop.
    pub deadline: Option<Duration>,
    /// How long an op that is under way at the deadline is waited for, in case it is a hang.
    pub grace: Duration,
    /// Once set, the case stops.
    pub interrupted: &'a AtomicBool,
    /// Once set, nobody wants the case's result any more.
    pub needless: Option<&'a AtomicBool>,
}

impl Default for Bounds<'_> {
    fn default() -> Self {
        static NEVER: AtomicBool = AtomicBool::new(false);
        static EPOCH: LazyLock<Instant> = LazyLock::new(Instant::now);
        Bounds {
            limits: Limits { timeout: Limits::USUAL_TIMEOUT, gives_up: false },
            clock: &|| EPOCH.elapsed(),
            deadline: None,
            grace: Duration::ZERO,
            interrupted: &NEVER,
            needless: None,
        }
    }
}

impl<'a> Bounds<'a> {
    /// The same with a deadline, so long from now.
    #[must_use]
    pub fn ending_after(self, time: Duration) -> Self {
        Bounds { deadline: (self.clock)().checked_add(time), ..self }
    }

    /// Whether the case should stop at once, with no grace.
    pub fn is_called_off(&self) -> bool {
        self.interrupted.load(Relaxed) || self.needless.is_some_and(|flag| flag.load(Relaxed))
    }

    /// Whether the case should stop.
    pub fn have_expired(&self) -> bool {
        self.is_called_off() || self.deadline.is_some_and(|deadline| (self.clock)() >= deadline)
    }

    /// What holds a case in this process to these bounds, from now on.
    pub fn watcher(self) -> impl Watcher + 'a {
        let now = (self.clock)();
        Pace { bounds: self, started: now, last_look: now, stride: 1, ops: 0 }
    }
}

/// Sees a case before each op, those that close it included, and may end it there.
pub trait Watcher {
    /// `generated` is the op, if no trace has it yet.
    fn before_op(&mut self, session: &Session, generated: Option<&Op>) -> Option<Cut>;
}

/// Nobody watches.
impl Watcher for () {
    fn before_op(&mut self, _: &Session, _: Option<&Op>) -> Option<Cut> {
        None
    }
}

/// Collects the generated ops.
impl Watcher for Vec<Op> {
    fn before_op(&mut self, _: &Session, generated: Option<&Op>) -> Option<Cut> {
        self.extend(generated.cloned());
        None
    }
}

/// While ops are quick, the clock is read only once for this many.
const LONGEST_STRIDE: u64 = 16;

struct Pace<'a> {
    bounds: Bounds<'a>,
    started: Duration,
    last_look: Duration,
    stride: u64,
    ops: u64,
}

impl Watcher for Pace<'_> {
    #[inline]
    fn before_op(&mut self, _: &Session, _: Option<&Op>) -> Option<Cut> {
        self.ops += 1;
        if self.ops & (self.stride - 1) != 0 {
            return None;
        }
        let now = (self.bounds.clock)();
        let is_quick = now - std::mem::replace(&mut self.last_look, now) < Duration::from_millis(1);
        self.stride = if is_quick { (self.stride * 2).min(LONGEST_STRIDE) } else { 1 };
        if self.bounds.have_expired() {
            return Some(Cut::Stopped);
        }
        (now - self.started > self.bounds.limits.allowance(self.ops)).then_some(Cut::TooSlow)
    }
}
