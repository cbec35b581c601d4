//! The ops of a trace that no policy can apply, which are most often misspelt names.

use allocheck_model::trace::StartSegment;
use allocheck_model::{Op, Trace};
use rustc_hash::FxHashSet;

/// Says how many ops name a block that is not live even if every request succeeds.
pub(super) fn note(trace: &Trace) -> Option<String> {
    let mut live = FxHashSet::default();
    let mut applies = |op: &Op| match op {
        Op::Alloc { id, .. } => live.insert(*id),
        Op::Free(id) => live.remove(id),
        Op::Use(id, _) => live.contains(id),
        _ => true,
    };
    trace.setup.start.iter().flat_map(StartSegment::requests).for_each(|op| _ = applies(&op));
    let mut ignored = trace.ops.iter().enumerate().filter(|(_, op)| !applies(op));
    let (first, op) = ignored.next()?;
    let place = trace.lines.get(first).map_or(String::new(), |line| format!(" on line {line}"));
    let count = 1 + ignored.count();
    Some(format!("ops that do not apply are ignored: {count}, first `{}`{place}", trace.line(op)))
}
