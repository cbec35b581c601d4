//! Cuts a failing trace down until no line of it can be dropped.
//!
//! Each pass proposes simpler traces, and one is kept if it breaks the same check. Every proposal is
//! smaller in length, in setup or in sizes, so the passes come to an end.

mod lines;
mod values;

use std::collections::HashMap;

use allocheck_model::policy::Key;
use allocheck_model::{AllocId, Op, Trace};

use crate::{Failure, Violation};

/// Shrinks a failure.
///
/// `judge` runs a trace and returns the violation if it is still the one that is wanted. `kept` are
/// the settings that must stay. Once `out_of_time` says so, the best so far is returned.
pub fn shrink(
    failure: Failure,
    kept: &[Key],
    judge: &mut dyn FnMut(&Trace) -> Option<Violation>,
    out_of_time: &dyn Fn() -> bool,
) -> Failure {
    let mut shrinker = Shrinker { best: failure, judge, out_of_time, improvements: 0 };
    shrinker.drop_tail();
    let passes: [&dyn Fn(&mut Shrinker); 6] = [
        &lines::drop_runs,
        &|shrinker| values::simplify_setup(shrinker, kept),
        &values::simplify_ops,
        &lines::drop_pairs,
        &lines::fold_into_others,
        &values::simplify_sizes,
    ];
    loop {
        let before = shrinker.improvements;
        passes.iter().for_each(|pass| pass(&mut shrinker));
        if shrinker.improvements == before {
            break;
        }
    }
    let minimal = !out_of_time();
    shrinker.rename();
    Failure { minimal, ..shrinker.best }
}

struct Shrinker<'a> {
    best: Failure,
    judge: &'a mut dyn FnMut(&Trace) -> Option<Violation>,
    out_of_time: &'a dyn Fn() -> bool,
    improvements: u64,
}

impl Shrinker<'_> {
    fn ops(&self) -> &[Op] {
        &self.best.trace.ops
    }

    /// Keeps the best trace as `edit` changes it, if that still fails. Says whether it did.
    fn attempt(&mut self, edit: impl FnOnce(&mut Trace)) -> bool {
        if (self.out_of_time)() {
            return false;
        }
        let mut trace = Trace::new(self.best.trace.setup.clone(), self.best.trace.ops.clone());
        edit(&mut trace);
        if (&trace.setup, &trace.ops) == (&self.best.trace.setup, &self.best.trace.ops) {
            return false;
        }
        let Some(violation) = (self.judge)(&trace) else { return false };
        self.best = Failure::new(violation, trace);
        self.improvements += 1;
        true
    }

    fn drop_tail(&mut self) {
        let end = self.best.violation.step + 1;
        self.attempt(|trace| trace.ops.truncate(end));
    }

    /// Numbers the allocations from the first again. No allocator sees their ids.
    fn rename(&mut self) {
        if !self.best.trace.setup.start.is_empty() {
            return;
        }
        let mut ids = HashMap::new();
        self.best.trace.names.clear();
        for id in self.best.trace.ops.iter_mut().filter_map(Op::id_mut) {
            let next = AllocId(ids.len() as u32);
            *id = *ids.entry(*id).or_insert(next);
        }
    }
}
