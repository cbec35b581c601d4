//! Many cases, on many threads, with a result that depends only on the seed.
//!
//! Cases are numbered, and each is drawn from the seed and its number. Their results are taken in
//! that order whichever thread ends first, so the failure that is reported is the lowest-numbered one.

mod shrinking;
mod tapes;

use std::collections::BTreeMap;
use std::num::NonZero;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use allocheck_model::Trace;

use crate::{CannotRun, Check, Class, Failure, Plan, Reach, Run, Subject, Violation};

/// When a campaign ends, if nothing fails.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Budget {
    /// After this many cases, over all shards.
    Cases(u64),
    /// After about this long.
    Time(Duration),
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
    /// How long a failure may be shrunk. A finding or a known fault gets a quarter of it.
    pub shrink_time: Duration,
    /// Names the listed fault of a real allocator that a violation is. Those do not fail the run.
    pub known: &'a (dyn Fn(&Violation, &Trace) -> Option<&'static str> + Sync),
    /// Is told how far the campaign has got.
    pub progress: &'a (dyn Fn(Progress) + Sync),
    /// Once set, the campaign ends with what it has.
    pub interrupted: &'a AtomicBool,
}

impl Default for Campaign<'_> {
    fn default() -> Self {
        static NEVER: AtomicBool = AtomicBool::new(false);
        Campaign {
            plan: None,
            seed: 0,
            budget: Budget::Cases(30_000),
            shard: Shard { index: 0, count: 1 },
            jobs: std::thread::available_parallelism().map_or(1, NonZero::get),
            deny_efficiency: false,
            shrink_time: Duration::from_secs(20),
            known: &|_, _| None,
            progress: &|_| {},
            interrupted: &NEVER,
        }
    }
}

/// What a campaign found.
#[derive(Clone, Debug, Default)]
pub struct Report {
    /// The cases that were run, up to and with one that failed.
    pub cases: u64,
    /// Their ops.
    pub ops: u64,
    /// What they reached.
    pub reach: Reach,
    /// What ended the campaign, shrunk.
    pub failure: Option<Failure>,
    /// One shrunk example for each efficiency check that was broken.
    pub findings: Vec<Failure>,
    /// One shrunk example of each listed fault that was met, by its name.
    pub known: Vec<(&'static str, Failure)>,
}

/// What a violation means to the campaign. Of each, the one that came earliest in its case is kept.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Meaning {
    Failure,
    Finding(Check),
    Known(&'static str),
}

/// The results so far, in the order of the cases.
#[derive(Default)]
struct Tally {
    report: Report,
    /// Results that came in before an earlier case's.
    early: BTreeMap<u64, Result<Run, CannotRun>>,
    /// Each with the number of its case.
    examples: BTreeMap<Meaning, (u64, Failure)>,
    error: Option<CannotRun>,
}

impl Campaign<'_> {
    /// Runs the cases, and shrinks what they find.
    pub fn run(&self, subject: &dyn Subject) -> Result<Report, CannotRun> {
        let no_policy = Plan::default();
        let plan = self.plan.unwrap_or(&no_policy);
        let Tally { mut report, examples, error, .. } = self.explore(subject, plan);
        error.map_or(Ok(()), Err)?;
        let shrink = |(meaning, (case, failure)): (Meaning, (u64, Failure))| {
            (self.progress)(Progress::Shrinking(failure.violation.check));
            (meaning, self.shrink(subject, plan, meaning, Some(case), failure))
        };
        // The failure comes first and alone, since it is what the user waits for.
        let mut examples: Vec<_> = examples.into_iter().collect();
        let mut shrunk: Vec<_> = examples
            .extract_if(.., |(meaning, _)| *meaning == Meaning::Failure)
            .map(shrink)
            .collect();
        while !examples.is_empty() {
            let batch = examples.drain(..self.jobs.clamp(1, examples.len()));
            std::thread::scope(|scope| {
                let threads: Vec<_> =
                    batch.map(|example| scope.spawn(|| shrink(example))).collect();
                shrunk.extend(
                    threads
                        .into_iter()
                        .map(|thread| thread.join().expect("shrinking does not panic")),
                );
            });
        }
        for (meaning, failure) in shrunk {
            match meaning {
                Meaning::Failure => report.failure = Some(failure),
                Meaning::Finding(_) => report.findings.push(failure),
                Meaning::Known(name) => report.known.push((name, failure)),
            }
        }
        Ok(report)
    }

    /// Runs one tape, such as a fuzzer's, and returns its failure, shrunk.
    pub fn run_tape(
        &self,
        subject: &dyn Subject,
        tape: &[u64],
    ) -> Result<Option<Failure>, CannotRun> {
        let no_policy = Plan::default();
        let plan = self.plan.unwrap_or(&no_policy);
        let failure = self.failure_of(subject.explore(plan, tape)?, Meaning::Failure, None);
        Ok(failure.map(|failure| self.shrink(subject, plan, Meaning::Failure, None, failure)))
    }

    fn case_number(&self, turn: u64) -> u64 {
        turn.saturating_mul(self.shard.count).saturating_add(self.shard.index)
    }

    fn explore(&self, subject: &dyn Subject, plan: &Plan) -> Tally {
        let (started, tally) = (Instant::now(), Mutex::new(Tally::default()));
        let (next_turn, ended) = (AtomicU64::new(0), AtomicBool::new(false));
        let has_budget = |turn| match self.budget {
            Budget::Cases(count) => self.case_number(turn) < count,
            Budget::Time(time) => started.elapsed() < time,
        };
        let work = || {
            while !ended.load(Relaxed) && !self.interrupted.load(Relaxed) {
                let turn = next_turn.fetch_add(1, Relaxed);
                if !has_budget(turn) {
                    return;
                }
                let run = subject.explore(plan, &self.tape(self.case_number(turn)));
                let mut tally = tally.lock().expect("tallying does not panic");
                tally.early.insert(turn, run);
                ended.fetch_or(self.take_in_order(&mut tally), Relaxed);
            }
        };
        std::thread::scope(|scope| {
            (1..self.jobs).for_each(|_| drop(scope.spawn(work)));
            work();
        });
        tally.into_inner().expect("tallying does not panic")
    }

    /// Adds the results whose turn has come, and says whether the campaign is over.
    fn take_in_order(&self, tally: &mut Tally) -> bool {
        while tally.error.is_none() && !tally.examples.contains_key(&Meaning::Failure) {
            let turn = tally.report.cases;
            let run = match tally.early.remove(&turn) {
                None => return false,
                Some(Ok(run)) => run,
                Some(Err(error)) => return tally.error.replace(error).is_none(),
            };
            tally.report.cases += 1;
            tally.report.ops += run.ops;
            tally.report.reach.absorb(&run.reach);
            (self.progress)(Progress::Checking {
                cases: tally.report.cases,
                ops: tally.report.ops,
            });
            let Some(trace) = &run.trace else { continue };
            for violation in run.violation.iter().chain(&run.findings) {
                let meaning = self.meaning(violation, trace);
                if tally
                    .examples
                    .get(&meaning)
                    .is_none_or(|(_, kept)| violation.step < kept.violation.step)
                {
                    let failure = Failure {
                        violation: violation.clone(),
                        trace: trace.clone(),
                        minimal: false,
                    };
                    tally.examples.insert(meaning, (self.case_number(turn), failure));
                }
            }
        }
        true
    }

    fn meaning(&self, violation: &Violation, trace: &Trace) -> Meaning {
        match violation.check {
            check if check.class() == Class::Efficiency && !self.deny_efficiency => {
                Meaning::Finding(check)
            }
            _ => (self.known)(violation, trace).map_or(Meaning::Failure, Meaning::Known),
        }
    }
}
