//! The ops of a trace that no policy can apply, which are most often misspelt names.

use allocheck_model::trace::Resolver;
use allocheck_model::{Op, Trace};

/// Says how many ops name a block that is not live even if every request succeeds.
pub(super) fn note(trace: &Trace) -> Option<String> {
    let mut resolver = Resolver::after_start(&trace.setup);
    let mut is_ignored = |op: &Op| resolver.resolve(op).is_none() && op.id().is_some();
    let mut ignored = trace.ops.iter().enumerate().filter(|(_, op)| is_ignored(op));
    let (first, op) = ignored.next()?;
    let place = trace.lines.get(first).map_or(String::new(), |line| format!(" on line {line}"));
    let count = 1 + ignored.count();
    Some(format!("ops that do not apply are ignored: {count}, first `{}`{place}", trace.line(op)))
}
