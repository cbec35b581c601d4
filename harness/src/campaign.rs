//! Many cases, on many threads, with a result that depends only on the seed.
//!
//! Cases are numbered, and each is drawn from the seed and its number. Their results are taken in
//! that order whichever thread ends first, so the failure that is reported is the lowest-numbered one.

mod meaning;
mod shrinking;
mod tally;
mod tapes;

use std::num::NonZero;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use allocheck_model::Trace;

use crate::{
    Bounds, CannotRun, Check, Clock, Coverage, Cut, Failure, Judgement, Limits, Plan, Subject,
    Verdict, Violation,
};
use meaning::Meaning;
use tally::{Ended, Tally};

/// A campaign goes on while it has run this many cases for each that was too slow.
const CASES_FOR_ONE_TOO_SLOW: u64 = 1_000;

/// When a campaign ends, if nothing fails.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Budget {
    /// After this many cases, over all shards.
    Cases(u64),
    /// After this long. It can pass if [`Budget::LEAST_CASES`] have been run by then.
    Time(Duration),
    /// After this many cases. It cannot pass if they take longer than this.
    CasesWithin(u64, Duration),
}

impl Budget {
    /// The fewest cases with which a campaign of a given time can pass.
    pub const LEAST_CASES: u64 = 100;

    /// The number of cases, if it has one.
    pub fn cases(self) -> Option<u64> {
        match self {
            Budget::Cases(cases) | Budget::CasesWithin(cases, _) => Some(cases),
            Budget::Time(_) => None,
        }
    }

    /// The time, if it has one.
    pub fn time(self) -> Option<Duration> {
        match self {
            Budget::Time(time) | Budget::CasesWithin(_, time) => Some(time),
            Budget::Cases(_) => None,
        }
    }
}

/// One of several machines' shares of a campaign: every `count`th case, from `index`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shard {
    /// From 0.
    pub index: u64,
    /// At least 1.
    pub count: u64,
}

/// How far a campaign has got.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Progress {
    /// So many cases and ops are done.
    Checking {
        /// Cases.
        cases: u64,
        /// Ops.
        ops: u64,
    },
    /// A violation of this check is being shrunk.
    Shrinking(Check),
}

/// What to run.
#[derive(Clone, Copy)]
pub struct Campaign<'a> {
    /// What cases are drawn from; `None` for a subject that claims no policy.
    pub plan: Option<&'a Plan>,
    /// Decides every case.
    pub seed: u64,
    /// When to stop.
    pub budget: Budget,
    /// Which of the cases to run.
    pub shard: Shard,
    /// How many threads run cases.
    pub jobs: usize,
    /// Whether an efficiency finding is a failure.
    pub deny_efficiency: bool,
    /// How long a failure may be shrunk. A finding or a known bug gets a quarter of it.
    pub shrink_time: Duration,
    /// How long an op may go without progress. It also sets how slow a case may be: see [`Limits`].
    pub timeout: Duration,
    /// What all times are read from.
    pub clock: &'a Clock<'a>,
    /// Names the known bug of a real allocator that a violation is. Those do not fail the run.
    pub known: &'a (dyn Fn(&Violation, &Trace) -> Option<&'static str> + Sync),
    /// Is told how far the campaign has got.
    pub progress: &'a (dyn Fn(Progress) + Sync),
    /// Once set, the campaign ends with what it has.
    pub interrupted: &'a AtomicBool,
}

impl Default for Campaign<'_> {
    fn default() -> Self {
        let Bounds { limits, clock, interrupted, .. } = Bounds::default();
        Campaign {
            plan: None,
            seed: 0,
            budget: Budget::Cases(30_000),
            shard: Shard { index: 0, count: 1 },
            jobs: std::thread::available_parallelism().map_or(1, NonZero::get),
            deny_efficiency: false,
            shrink_time: Duration::from_secs(20),
            timeout: limits.timeout,
            clock,
            known: &|_, _| None,
            progress: &|_| {},
            interrupted,
        }
    }
}

/// What a campaign found.
#[derive(Clone, Debug, Default)]
pub struct Report {
    /// The cases that ran to their end or to a violation.
    pub cases: u64,
    /// How many a pass needs.
    pub cases_needed: u64,
    /// How many ended early at a known bug.
    pub cases_ended_by_known_bugs: u64,
    /// How many were under way when the time was up or the run was interrupted.
    pub cases_stopped: u64,
    /// The cases that the subject was too slow for or stuck in, by their numbers.
    pub unfinished: Vec<(u64, Cut)>,
    /// Whether it was interrupted before it had run its cases.
    pub was_interrupted: bool,
    /// Their ops.
    pub ops: u64,
    /// What they reached.
    pub coverage: Coverage,
    /// What ended the campaign, shrunk.
    pub failure: Option<Failure>,
    /// One shrunk example for each efficiency check that was broken.
    pub findings: Vec<Failure>,
    /// One shrunk example of each known bug that was met, by its name.
    pub known: Vec<(&'static str, Failure)>,
}

impl Report {
    /// What the campaign comes to. Having no [`failure`](Self::failure) is not enough for a pass.
    pub fn judgement(&self) -> Judgement {
        Judgement::of_campaign(self)
    }

    /// Whether the subject was too slow for so many cases that the rest were not tried. One that is
    /// slow only among many live blocks still gets the others.
    pub fn stopped_for_slowness(&self) -> bool {
        let too_slow = self.unfinished.iter().filter(|(_, cut)| *cut == Cut::TooSlow);
        too_slow.count() as u64 * CASES_FOR_ONE_TOO_SLOW > self.cases
    }

    /// For the end of a test.
    ///
    /// # Panics
    /// With the reasons and any shrunk trace, unless the verdict is a pass.
    #[track_caller]
    pub fn assert_passed(&self) {
        let judgement = self.judgement();
        let is_unserved = |found: &&Failure| found.violation.check == Check::UnservedRequest;
        let shown = self.failure.as_ref().or(self.findings.iter().find(is_unserved));
        let shown = shown.map(Failure::to_string).unwrap_or_default();
        assert!(judgement.verdict() == Verdict::Pass, "\n{shown}\n{judgement}");
    }
}

impl<'a> Campaign<'a> {
    /// Runs the cases, and shrinks what they find.
    pub fn run(&self, subject: &dyn Subject) -> Result<Report, CannotRun> {
        let no_policy = Plan::default();
        let plan = self.plan.unwrap_or(&no_policy);
        let (mut report, examples) = self.explore(subject, plan).into_results()?;
        let in_shard =
            |cases: u64| cases.saturating_sub(self.shard.index).div_ceil(self.shard.count);
        report.cases_needed = self.budget.cases().map_or(Budget::LEAST_CASES, in_shard);
        report.was_interrupted = self.interrupted.load(Relaxed)
            && (self.budget.cases().is_none() || report.cases < report.cases_needed);
        for (meaning, failure) in self.shrink_all(subject, plan, examples) {
            match meaning {
                Meaning::Failure => report.failure = Some(failure),
                Meaning::Finding(_) => report.findings.push(failure),
                Meaning::Known(name) => report.known.push((name, failure)),
            }
        }
        Ok(report)
    }

    /// Runs one tape, such as a fuzzer's, and returns what keeps it from passing, shrunk.
    pub fn run_tape(
        &self,
        subject: &dyn Subject,
        tape: &[u64],
    ) -> Result<Option<Failure>, CannotRun> {
        let no_policy = Plan::default();
        let plan = self.plan.unwrap_or(&no_policy);
        let run = subject.explore(plan, tape)?;
        let Some(trace) = &run.trace else { return Ok(None) };
        let mut examples = self.examples_in(&run, trace).into_iter();
        let counts = [Meaning::Failure, Meaning::Finding(Check::UnservedRequest)];
        Ok(examples.find(|(meaning, _)| counts.contains(meaning)).map(|(meaning, violation)| {
            self.shrink_one(subject, plan, meaning, None, Failure::new(violation, trace.clone())).0
        }))
    }

    /// What can end one of its runs early, apart from a deadline.
    pub fn bounds(&self) -> Bounds<'a> {
        Bounds {
            limits: Limits { timeout: self.timeout, gives_up: true },
            clock: self.clock,
            interrupted: self.interrupted,
            ..Bounds::default()
        }
    }

    fn explore(&self, subject: &dyn Subject, plan: &Plan) -> Tally {
        // Long enough for a hang to show at the usual timeout, and no longer however that is set.
        let grace = self.timeout.min(Limits::USUAL_TIMEOUT) + Duration::from_secs(1);
        let bounds = Bounds { grace, ..self.bounds() };
        let bounds = self.budget.time().map_or(bounds, |time| bounds.ending_after(time));
        let (tally, next_turn) = (Mutex::new(Tally::default()), AtomicU64::new(0));
        let is_over = AtomicBool::new(false);
        let work = || {
            while !is_over.load(Relaxed) && !bounds.have_expired() {
                let turn = next_turn.fetch_add(1, Relaxed);
                let case = turn.saturating_mul(self.shard.count).saturating_add(self.shard.index);
                if self.budget.cases().is_some_and(|count| case >= count) {
                    return;
                }
                let bounds = Bounds { needless: Some(&is_over), ..bounds };
                let ended = subject.explore_within(plan, &self.tape(case), bounds).map(|run| {
                    let examples = run.trace.iter().flat_map(|trace| self.examples_in(&run, trace));
                    Ended { case, examples: examples.collect(), run }
                });
                let mut tally = tally.lock().expect("tallying does not panic");
                tally.add(turn, ended);
                (self.progress)(tally.progress());
                is_over.store(tally.is_over(), Relaxed);
            }
        };
        std::thread::scope(|scope| {
            (1..self.jobs).for_each(|_| drop(scope.spawn(work)));
            work();
        });
        tally.into_inner().expect("tallying does not panic")
    }
}
