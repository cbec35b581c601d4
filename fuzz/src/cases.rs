//! The claims about generated cases.

use std::env;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use allocheck_harness::generate::Tape;
use allocheck_harness::{InProcess, Plan, Subject};
use allocheck_impls::{Basic, Fast, Locked};
use allocheck_model::reference::model_of;
use allocheck_planted::Bug;

use crate::{Verdict, annotated};

fn passes(tape: &Tape, name: &str, subject: &InProcess, plan: &Plan) -> Verdict {
    match tape.failure(subject, plan).map_err(|error| error.to_string())? {
        None => Ok(()),
        Some(found) => {
            Err(annotated(format!("--subject {name}\n{}", found.violation), &found.trace))
        }
    }
}

/// Chooses between two subjects by a bit that the generators hardly read.
fn is_odd(tape: &Tape) -> bool {
    tape.0.first().is_some_and(|word| word & 1 == 1)
}

fn fast() -> InProcess {
    InProcess::new(|setup, _| Fast::<Basic>::new(setup))
}

/// The fast allocator, by handle or by address, passes every check against the model.
pub fn lockstep(tape: Tape) -> Verdict {
    static PLAN: LazyLock<Plan> = LazyLock::new(Plan::every_policy);
    match is_odd(&tape) {
        false => passes(&tape, "fast", &fast(), &PLAN),
        true => passes(&tape, "fast-locked", &InProcess::new(|setup, _| Locked::new(setup)), &PLAN),
    }
}

/// The fast allocator and the model stay safe when any driver call may be refused.
pub fn refusals(tape: Tape) -> Verdict {
    static PLAN: LazyLock<Plan> =
        LazyLock::new(|| Plan { all_faults: true, ..Plan::every_policy() });
    match is_odd(&tape) {
        false => passes(&tape, "fast", &fast(), &PLAN),
        true => passes(&tape, "model", &InProcess::boxed(|setup, _| model_of(setup)), &PLAN),
    }
}

/// The planted allocator passes, with the bug that `PLANTED_BUG` names or with none.
///
/// For the detection benchmark, `PLANTED_OPS` is a budget: the process then ends at the first failure
/// or when the budget is spent, and prints the ops so far and the failing tape's words.
pub fn planted(tape: Tape) -> Verdict {
    static PLAN: LazyLock<Plan> = LazyLock::new(allocheck_planted::plan);
    static BUG: LazyLock<Bug> = LazyLock::new(|| {
        env::var("PLANTED_BUG")
            .map_or(Bug::None, |name| name.parse().expect("PLANTED_BUG is a bug"))
    });
    static BUDGET: LazyLock<Option<u64>> = LazyLock::new(|| {
        env::var("PLANTED_OPS").ok().map(|ops| ops.parse().expect("PLANTED_OPS is a number"))
    });
    static SPENT: AtomicU64 = AtomicU64::new(0);

    let subject = BUG.subject();
    let Some(budget) = *BUDGET else {
        return passes(&tape, &format!("planted:{}", *BUG), &subject, &PLAN);
    };
    let run = subject.explore(&PLAN, &tape.0).map_err(|error| error.to_string())?;
    let spent = SPENT.fetch_add(run.ops, Relaxed) + run.ops;
    if run.violation.is_some() {
        let words: Vec<_> = tape.0.iter().map(u64::to_string).collect();
        println!("{spent} {}", words.join(" "));
    }
    if run.violation.is_some() || spent >= budget {
        std::process::exit(0);
    }
    Ok(())
}
