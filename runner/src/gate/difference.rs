//! Searches for the shortest trace on which two subjects behave differently.

use std::time::Duration;

use allocheck_harness::shrink::shrink;
use allocheck_harness::{
    Answer, Bounds, Campaign, CannotRun, Check, Failure, Plan, Transcript, Verdict, Violation,
    trace_of,
};
use allocheck_model::policy::Key;
use allocheck_model::{DriverCall, Op, Trace};

use super::{Gate, Measured, Side};

/// Longer cases add little to a search for something short.
const LONGEST_TAPE: usize = 5_000;

/// The first few differences are all shrunk, since they may have different causes.
const CANDIDATES: usize = 3;

const SHRINK_TIME: Duration = Duration::from_secs(10);

/// Each hang costs a whole timeout, so the search ends after this many of the old side's.
const MOST_HANGS: usize = 3;

/// A long trace is transcribed this far first, and then eight times as far each time.
const FIRST_STRETCH: usize = 4_096;

fn describe(answer: &Answer) -> String {
    let block = match &answer.block {
        Some(Ok((address, Some(size)))) => format!("{size} at {address}; "),
        Some(Ok((address, None))) => format!("{address}; "),
        Some(Err(_)) => "out of memory; ".to_owned(),
        None => String::new(),
    };
    format!("{block}driver calls: {}", DriverCall::list(&answer.calls))
}

/// Sizes count only if both sides tell them.
fn agree(old: &Answer, new: &Answer) -> bool {
    let same_block = match (&old.block, &new.block) {
        (Some(Ok(old)), Some(Ok(new))) => {
            old.0 == new.0 && old.1.zip(new.1).is_none_or(|(old, new)| old == new)
        }
        (Some(Err(_)), Some(Err(_))) | (None, None) => true,
        _ => false,
    };
    same_block && old.calls == new.calls
}

/// The ops that both sides answered while they were sound, each with both answers.
fn answers_of([old, new]: &[Transcript; 2]) -> impl Iterator<Item = (&Answer, &Answer)> {
    // What a side does once it has broken a check is a bug, not a policy.
    let broken_at = [old, new].map(|side| side.replay.run.violation.as_ref().map(|v| v.step + 1));
    let sound = broken_at.into_iter().flatten().min().unwrap_or(usize::MAX);
    old.answers.iter().zip(&new.answers).take(sound)
}

/// The first op that the sides answer with another block, another outcome or other driver calls.
fn difference(transcripts: &[Transcript; 2]) -> Option<Violation> {
    let (step, (old, new)) =
        answers_of(transcripts).enumerate().find(|(_, (a, b))| !agree(a, b))?;
    Some(Violation {
        step,
        answers: Some([describe(old), describe(new)]),
        ..*Check::Placement.broken("the two answer differently")
    })
}

impl Gate<'_> {
    fn transcribe(&self, trace: &Trace, bounds: Bounds) -> Result<[Transcript; 2], CannotRun> {
        let [old, new] = [0, 1].map(|side| {
            self.sides[side].loaded.subject.transcribe(&self.version_for(side, trace), bounds)
        });
        Ok([old?, new?])
    }

    fn shrunk(&self, violation: Violation, trace: Trace) -> Failure {
        let bounds = self.bounds.ending_after(SHRINK_TIME);
        let mut judge = |trace: &Trace| difference(&self.transcribe(trace, bounds).ok()?);
        shrink(Failure::new(violation, trace), &[], &mut judge, &|| bounds.have_expired())
    }

    /// The first difference on a trace of any length, shrunk.
    pub(super) fn first_difference_in(&self, trace: &Trace) -> Result<Option<Failure>, CannotRun> {
        let mut whole = trace.clone();
        whole.forget_answers();
        let mut length = FIRST_STRETCH;
        loop {
            let ops = whole.ops[..length.min(whole.ops.len())].to_vec();
            let mut start = Trace::new(whole.setup.clone(), ops);
            if let Some(violation) = difference(&self.transcribe(&start, self.bounds)?) {
                start.ops.truncate(violation.step + 1);
                return Ok(Some(self.shrunk(violation, start)));
            }
            if length >= whole.ops.len() {
                return Ok(None);
            }
            length *= 8;
        }
    }

    /// The cases to try: first with no settings and no pools, since those are the differences that
    /// matter to everyone, and then with all that both sides have.
    fn plans(&self) -> [(Plan, bool); 2] {
        let sides = &self.sides;
        let has = |side: &Side, key: &Key| {
            side.loaded.plan.drawn.contains(key)
                && side.policy.as_ref().is_some_and(|p| p.family().rules().keys.contains(key))
        };
        let mut common = sides[1].loaded.plan.drawn.clone();
        common.retain(|key| sides.iter().all(|side| has(side, key)));
        let limits = sides.iter().all(|side| side.loaded.plan.limits && side.policy.is_some());
        let Plan { largest_device, bytes_per_case, .. } = sides[1].loaded.plan;
        let base = Plan {
            limits,
            largest_device,
            bytes_per_case,
            contract: self.contract,
            ..Plan::claiming([sides[1].policy.clone().unwrap_or_default()])
        };
        [(Vec::new(), false), (common, true)]
            .map(|(drawn, with_pools)| (Plan { drawn, ..base.clone() }, with_pools))
    }

    /// Tries `cases` generated cases, and keeps the shortest of the first few differences.
    pub(super) fn search_for_difference(
        &self,
        measured: &mut Measured,
        seed: u64,
        cases: u64,
    ) -> Result<(), CannotRun> {
        (self.before_step)("looking for a difference");
        let campaign = Campaign { seed, ..Campaign::default() };
        let (mut found, mut compared, mut hangs) = (Vec::new(), 0, 0);
        'search: for (plan, with_pools) in self.plans() {
            let tapes = (0..cases.div_ceil(2)).map(|case| campaign.tape(case));
            for tape in tapes.filter(|tape| tape.len() <= LONGEST_TAPE) {
                let mut trace = trace_of(&plan, &tape)?;
                if !with_pools {
                    trace.ops.retain_mut(without_pools);
                }
                let transcripts = self.transcribe(&trace, self.bounds)?;
                let runs = transcripts.each_ref().map(|side| &side.replay.run);
                if let Some((side, cut)) = (0..2).find_map(|side| Some((side, runs[side].cut?))) {
                    measured.stop(cut, side, "the search for a difference");
                    break 'search;
                }
                if runs[1].violation.is_some() {
                    self.judge_stray_violation(measured, &trace)?;
                }
                compared += answers_of(&transcripts).count();
                hangs +=
                    runs.iter().flat_map(|run| &run.violation).filter(|v| v.may_be_load).count();
                if let Some(violation) = difference(&transcripts) {
                    found.push(self.shrunk(violation, trace));
                }
                if found.len() == CANDIDATES || hangs >= MOST_HANGS {
                    break 'search;
                }
            }
            if !found.is_empty() {
                break;
            }
        }
        if found.is_empty() && (compared == 0 || hangs >= MOST_HANGS) {
            let what = "placement on generated cases, since a side crashes or hangs on them";
            measured.skipped.push(what.into());
            if self.thresholds.same_placement {
                measured.judgement.doubt(format!("it was not possible to compare {what}"));
            }
        }
        measured.difference = found.into_iter().min_by_key(|failure| failure.trace.ops.len());
        Ok(())
    }

    /// A case of this search may break a check that the new side's own cases did not.
    fn judge_stray_violation(
        &self,
        measured: &mut Measured,
        trace: &Trace,
    ) -> Result<(), CannotRun> {
        if measured.judgement.verdict() == Verdict::Fail {
            return Ok(());
        }
        let own = self.version_for(1, trace);
        let replay = self.replay(1, &own)?;
        if self.judge_new_side(measured, (&replay, &own), "a generated case").is_some() {
            measured.stray = replay.run.violation.map(|violation| Failure::new(violation, own));
        }
        Ok(())
    }
}

fn without_pools(op: &mut Op) -> bool {
    if let Op::Alloc { pool, .. } = op {
        *pool = Default::default();
    }
    !matches!(
        op,
        Op::Pool(..)
            | Op::Enter(_)
            | Op::Capture(..)
            | Op::Leave(_)
            | Op::Release(_)
            | Op::EmptyCache(Some(_))
    )
}
