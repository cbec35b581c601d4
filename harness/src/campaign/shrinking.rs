//! Cuts down what a campaign found, and then makes sure that what is left still fails.

use std::cell::OnceCell;

use allocheck_model::Trace;
use proptest::strategy::ValueTree;

use super::tally::Examples;
use super::{Campaign, Meaning, Progress};
use crate::generate::HEADER_WORDS;
use crate::shrink::shrink;
use crate::{Bounds, Check, Class, Failure, Limits, Plan, Run, Subject, Violation};

/// How many steps proptest gets to shrink a tape, before the passes that know traces take over.
const TAPE_SHRINK_STEPS: usize = 400;

/// A violation this early in its case leaves proptest nothing to gain.
const ALREADY_SHORT: usize = 12;

/// A hang is first shrunk with this part of the timeout. If the result is no hang at the real timeout,
/// an op was only slow, and the next part is tried.
const TIMEOUT_DIVISORS: [u32; 3] = [20, 4, 1];

/// How often a failure is replayed before it is said not to repeat.
const TRIES: usize = 3;

/// The search for a shorter trace with the same violation.
struct Search<'a> {
    campaign: &'a Campaign<'a>,
    subject: &'a dyn Subject,
    plan: &'a Plan,
    meaning: Meaning,
    check: Check,
    /// The first failure that turned up while something milder was shrunk.
    stray: OnceCell<Failure>,
}

impl Campaign<'_> {
    /// Shrinks every example. The failure comes first and alone, since it is what the user waits for.
    pub(super) fn shrink_all(
        &self,
        subject: &dyn Subject,
        plan: &Plan,
        mut examples: Examples,
    ) -> Vec<(Meaning, Failure)> {
        let fail =
            |case, failure| self.shrink_one(subject, plan, Meaning::Failure, case, failure).0;
        let mut failure =
            examples.remove(&Meaning::Failure).map(|(case, failure)| fail(Some(case), failure));
        let (mut examples, mut shrunk) = (Vec::from_iter(examples), Vec::new());
        while !examples.is_empty() {
            let batch = examples.drain(..self.jobs.clamp(1, examples.len()));
            let results: Vec<_> = std::thread::scope(|scope| {
                let start = |(meaning, (case, found))| {
                    let work = move || self.shrink_one(subject, plan, meaning, Some(case), found);
                    (meaning, scope.spawn(work))
                };
                let threads: Vec<_> = batch.map(start).collect();
                threads.into_iter().map(|(meaning, thread)| (meaning, thread.join())).collect()
            });
            for (meaning, result) in results {
                let (found, stray) = result.expect("shrinking does not panic");
                failure = failure.or_else(|| Some(fail(None, stray?)));
                shrunk.push((meaning, found));
            }
        }
        shrunk.extend(failure.map(|failure| (Meaning::Failure, failure)));
        shrunk
    }

    /// Returns the example shrunk, and any failure that turned up on the way.
    pub(super) fn shrink_one(
        &self,
        subject: &dyn Subject,
        plan: &Plan,
        meaning: Meaning,
        case: Option<u64>,
        found: Failure,
    ) -> (Failure, Option<Failure>) {
        let check = found.violation.check;
        (self.progress)(Progress::Shrinking(check));
        let search =
            Search { campaign: self, subject, plan, meaning, check, stray: OnceCell::new() };
        if meaning == Meaning::Failure {
            return (search.shrink_and_repeat(case, found), None);
        }
        // A run that passes should not outlast its time by much.
        let time = self.budget.time().map_or(self.shrink_time, |time| self.shrink_time.min(time));
        let shrunk = search.shrink(case, found, self.bounds().ending_after(time / 4));
        (shrunk, search.stray.into_inner())
    }
}

impl Search<'_> {
    fn shrink_and_repeat(&self, case: Option<u64>, original: Failure) -> Failure {
        let bounds = self.campaign.bounds().ending_after(self.campaign.shrink_time);
        let is_timeout = self.check == Check::Hang && original.violation.may_be_load;
        for &divisor in if is_timeout { &TIMEOUT_DIVISORS[..] } else { &[1] } {
            let limits = Limits { timeout: bounds.limits.timeout / divisor, ..bounds.limits };
            let shrunk = self.shrink(case, original.clone(), Bounds { limits, ..bounds });
            let is_unchanged = shrunk.trace.ops.len() == original.trace.ops.len();
            let shrunk = self.repeated(shrunk);
            if shrunk.repeats != Some(false) || is_unchanged && !is_timeout {
                return shrunk;
            }
            if bounds.have_expired() {
                break;
            }
        }
        self.repeated(original)
    }

    /// The failure, with whether it happens again when its trace is saved and replayed.
    fn repeated(&self, mut failure: Failure) -> Failure {
        let bounds = self.campaign.bounds();
        // Writing a trace and reading it is part of what the printed command does.
        let saved: Trace = failure.trace.to_string().parse().expect("a trace reads back");
        let tries = if failure.violation.may_be_load { 1 } else { TRIES };
        for _ in 0..tries {
            let Ok(replay) = self.subject.replay_within(&saved, bounds) else { continue };
            if let Some(violation) = self.campaign.failure_in(&replay.run, &saved) {
                return Failure { violation, repeats: Some(true), ..failure };
            }
            if replay.run.cut.is_some() {
                break;
            }
            failure.repeats = Some(false);
        }
        failure
    }

    /// The run's violation that is like the one being shrunk.
    fn violation_in(&self, run: &Run, trace: &Trace) -> Option<Violation> {
        // A shorter trace is recounted more often, so another check of the class may get in first.
        let is_like = |other: Check| {
            other == self.check
                || other.class() == self.check.class()
                    && matches!(other.class(), Class::Accounting | Class::Conformance)
        };
        for (meaning, violation) in self.campaign.examples_in(run, trace) {
            if meaning == self.meaning && is_like(violation.check) {
                return Some(violation);
            }
            if meaning == Meaning::Failure && self.meaning != Meaning::Failure {
                self.stray.get_or_init(|| Failure::new(violation, trace.clone()));
            }
        }
        None
    }

    fn shrink(&self, case: Option<u64>, mut failure: Failure, bounds: Bounds) -> Failure {
        // Dropping a word lets later sizes aim afresh, which no change to a trace can do. It costs a
        // run for each word, so it is for short tapes, and not for runs that end in a long wait.
        if let Some(case) = case
            && self.check != Check::Hang
            && failure.violation.step >= ALREADY_SHORT
        {
            failure = self.shrink_tape(case, failure, bounds);
        }
        let kept: Vec<_> = self.plan.policies.iter().flat_map(|policy| policy.named()).collect();
        let mut judge = |trace: &Trace| {
            self.violation_in(&self.subject.replay_within(trace, bounds).ok()?.run, trace)
        };
        shrink(failure, &kept, &mut judge, &|| bounds.have_expired())
    }

    fn shrink_tape(&self, case: u64, mut failure: Failure, bounds: Bounds) -> Failure {
        let mut tree = self.campaign.tape_tree(case);
        let mut has_next =
            tree.current().len() < HEADER_WORDS + TAPE_SHRINK_STEPS && tree.simplify();
        for _ in 0..TAPE_SHRINK_STEPS {
            if !has_next || bounds.have_expired() {
                break;
            }
            let run = self.subject.explore_within(self.plan, &tree.current(), bounds).ok();
            let found = run.and_then(|mut run| {
                let trace = run.trace.take()?;
                Some(Failure::new(self.violation_in(&run, &trace)?, trace))
            });
            has_next = if found.is_some() { tree.simplify() } else { tree.complicate() };
            if let Some(found) =
                found.filter(|found| found.violation.step <= failure.violation.step)
            {
                failure = found;
            }
        }
        failure
    }
}
