//! When each block's bytes are taken, whatever the allocator. A block that is freed while other
//! streams use it lives until they finish.

use std::ops::Range;

use allocheck_model::trace::{Resolver, StartSegment, Step};
use allocheck_model::{Bytes, Op, Trace};

/// Shows `visit` the blocks of the starting layout as requests, and then the ops in the order of their
/// completion, each with its number. Returns how many there are.
fn walk(trace: &Trace, mut visit: impl FnMut(usize, Step)) -> usize {
    let (mut resolver, mut count) = (Resolver::for_reading(&trace.setup), 0);
    let mut take = |op: &Op| {
        resolver.resolve(op).into_iter().for_each(|step| visit(count, step));
        count += 1;
    };
    trace.setup.start.iter().flat_map(StartSegment::requests).for_each(|op| take(&op));
    match trace.completion_order() {
        Some(order) => order.into_iter().for_each(|index| take(&trace.ops[index])),
        None => trace.ops.iter().for_each(take),
    }
    count
}

/// Each block's size, and the steps for which it lives. Requests for no bytes are left out.
pub fn lifetimes(trace: &Trace) -> Vec<(Range<usize>, Bytes)> {
    let (mut lives, mut index_by_slot) = (Vec::new(), Vec::new());
    let end = walk(trace, |number, step| {
        if let Some(new) = step.new_block() {
            new.slot.fill(&mut index_by_slot, lives.len());
            lives.push((number..usize::MAX, new.request.size));
        } else if let Step::Free(slot) = step {
            lives[index_by_slot[slot.index()]].0.end = number;
        }
    });
    lives.retain(|(_, size)| *size > Bytes::ZERO);
    lives.iter_mut().for_each(|(steps, _)| steps.end = steps.end.min(end));
    lives
}

/// The most bytes that live at once.
pub fn peak_load(trace: &Trace) -> Bytes {
    let (mut sizes, mut load, mut peak) = (Vec::new(), 0, 0);
    walk(trace, |_, step| {
        if let Some(new) = step.new_block() {
            new.slot.fill(&mut sizes, new.request.size.0);
            load += u128::from(new.request.size.0);
            peak = load.max(peak);
        } else if let Step::Free(slot) = step {
            load -= u128::from(sizes[slot.index()]);
        }
    });
    Bytes(peak.try_into().unwrap_or(u64::MAX))
}
