//! Cuts down what a campaign found: first its tape, by proptest, and then its trace.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use allocheck_model::Trace;
use proptest::strategy::ValueTree;

use super::{Campaign, Meaning};
use crate::generate::HEADER_WORDS;
use crate::shrink::shrink;
use crate::{Check, Class, Failure, Plan, Run, Subject, Violation};

/// How many steps proptest gets to shrink a tape, before the passes that know traces take over.
const TAPE_SHRINK_STEPS: usize = 400;

/// A violation this early in its case leaves proptest nothing to gain.
const ALREADY_SHORT: usize = 12;

impl Campaign<'_> {
    /// The run's violation that has this meaning, and is like one of `check` if that is given.
    fn violation_of(
        &self,
        run: Run,
        trace: &Trace,
        meaning: Meaning,
        check: Option<Check>,
    ) -> Option<Violation> {
        // A shorter trace is recounted more often, so another check of the class may get in first.
        let is_like = |a: Check, b: Check| {
            a == b
                || a.class() == b.class()
                    && matches!(a.class(), Class::Accounting | Class::Conformance)
        };
        run.violation.into_iter().chain(run.findings).find(|violation| {
            check.is_none_or(|check| is_like(check, violation.check))
                && self.meaning(violation, trace) == meaning
        })
    }

    pub(super) fn failure_of(
        &self,
        mut run: Run,
        meaning: Meaning,
        check: Option<Check>,
    ) -> Option<Failure> {
        let trace = run.trace.take()?;
        let violation = self.violation_of(run, &trace, meaning, check)?;
        Some(Failure { violation, trace, minimal: false })
    }

    pub(super) fn shrink(
        &self,
        subject: &dyn Subject,
        plan: &Plan,
        meaning: Meaning,
        case: Option<u64>,
        mut failure: Failure,
    ) -> Failure {
        let (started, check) = (Instant::now(), failure.violation.check);
        let allowed = self.shrink_time / if meaning == Meaning::Failure { 1 } else { 4 };
        let out_of_time = || started.elapsed() > allowed || self.interrupted.load(Relaxed);
        // Dropping a word lets later sizes aim afresh, which no change to a trace can do. It costs a
        // run for each word, so it is for short tapes, and not for runs that end in a long wait.
        let tree = case
            .map(|case| self.tape_tree(case))
            .filter(|_| check != Check::Hang && failure.violation.step >= ALREADY_SHORT);
        if let Some(mut tree) =
            tree.filter(|tree| tree.current().len() < HEADER_WORDS + TAPE_SHRINK_STEPS)
        {
            let mut has_next = tree.simplify();
            for _ in (0..TAPE_SHRINK_STEPS).take_while(|_| !out_of_time()) {
                if !has_next {
                    break;
                }
                let run = subject.explore(plan, &tree.current()).ok();
                let found = run.and_then(|run| self.failure_of(run, meaning, Some(check)));
                has_next = if found.is_some() { tree.simplify() } else { tree.complicate() };
                if let Some(found) =
                    found.filter(|found| found.violation.step <= failure.violation.step)
                {
                    failure = found;
                }
            }
        }
        let kept: Vec<_> = plan.policies.iter().flat_map(|policy| policy.named()).collect();
        let mut judge = |trace: &Trace| {
            self.violation_of(subject.replay(trace).ok()?.run, trace, meaning, Some(check))
        };
        shrink(failure, &kept, &mut judge, &out_of_time)
    }
}
