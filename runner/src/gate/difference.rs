//! Searches for the shortest trace on which two subjects behave differently.

use std::time::{Duration, Instant};

use allocheck_harness::shrink::shrink;
use allocheck_harness::{Answer, Campaign, CannotRun, Check, Failure, Plan, Violation, trace_of};
use allocheck_model::policy::Key;
use allocheck_model::{DriverCall, Op, Trace};

use super::{Gate, Side};

/// Longer cases add little to a search for something short.
const LONGEST_TAPE: usize = 5_000;

/// The first few differences are all shrunk, since they may have different causes.
const CANDIDATES: usize = 3;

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

/// The first op that the sides answer with another block, another outcome or other driver calls.
fn difference(sides: &[Side; 2], trace: &Trace) -> Result<Option<Violation>, CannotRun> {
    let [old, new] =
        sides.each_ref().map(|side| side.loaded.subject.transcribe(&side.own_version_of(trace)));
    let (old, new) = (old?, new?);
    // What a side does once it has broken a check is a fault, not a policy.
    let sound = [&old, &new]
        .map(|side| side.violation.as_ref().map_or(usize::MAX, |violation| violation.step));
    let mut pairs = old
        .answers
        .iter()
        .zip(&new.answers)
        .enumerate()
        .take(sound[0].min(sound[1]).saturating_add(1));
    Ok(pairs.find(|(_, (a, b))| !agree(a, b)).map(|(step, (old, new))| Violation {
        step,
        answers: Some([describe(old), describe(new)]),
        ..*Check::Placement.broken("the two answer differently")
    }))
}

/// Tries `cases` cases of requests, frees, uses and flushes, on the settings that both sides have. They
/// come first with none: those are the differences that matter to everyone.
pub(super) fn shortest(gate: &Gate, seed: u64, cases: u64) -> Result<Option<Failure>, CannotRun> {
    let sides = &gate.sides;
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
        ..Plan::claiming([sides[1].policy.clone().unwrap_or_default()])
    };
    let campaign = Campaign { seed, ..Campaign::default() };

    for (drawn, with_pools) in [(Vec::new(), false), (common, true)] {
        let (plan, mut found) = (Plan { drawn, ..base.clone() }, Vec::new());
        for tape in (0..cases.div_ceil(2))
            .map(|case| campaign.tape(case))
            .filter(|tape| tape.len() <= LONGEST_TAPE)
        {
            (gate.before_step)("looking for a difference")?;
            let mut trace = trace_of(&plan, &tape)?;
            if !with_pools {
                trace.ops.retain_mut(without_pools);
            }
            if let Some(violation) = difference(sides, &trace)? {
                let started = Instant::now();
                let mut judge = |trace: &Trace| difference(sides, trace).ok().flatten();
                let failure = Failure { violation, trace, minimal: false };
                found.push(shrink(failure, &[], &mut judge, &|| {
                    started.elapsed() > Duration::from_secs(10)
                }));
            }
            if found.len() == CANDIDATES {
                break;
            }
        }
        if let Some(shortest) = found.into_iter().min_by_key(|failure| failure.trace.ops.len()) {
            return Ok(Some(shortest));
        }
    }
    Ok(None)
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
