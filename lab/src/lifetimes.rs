//! When each block's bytes are taken, whatever the allocator. A block that is freed while other
//! streams use it lives until they finish.

use std::ops::Range;

use allocheck_model::trace::StartSegment;
use allocheck_model::{AllocId, Bytes, Op, Trace};
use rustc_hash::FxHashMap;

/// The blocks of the starting layout as requests, and then the ops in the order of their completion.
fn steps(trace: &Trace) -> impl Iterator<Item = Op> {
    let order = trace.completion_order();
    let count = order.as_ref().map_or(trace.ops.len(), Vec::len);
    let ops =
        (0..count).map(move |n| trace.ops[order.as_ref().map_or(n, |order| order[n])].clone());
    trace.setup.start.iter().flat_map(StartSegment::requests).chain(ops)
}

/// Each block's size, and the steps for which it lives. Requests for no bytes are left out.
pub fn lifetimes(trace: &Trace) -> Vec<(Range<usize>, Bytes)> {
    let (mut lives, mut live, mut end) = (Vec::new(), FxHashMap::default(), 0);
    for (step, op) in steps(trace).enumerate() {
        match op {
            Op::Alloc { id, request, .. } if request.size > Bytes::ZERO => {
                live.entry(id).or_insert_with(|| {
                    lives.push((step..step, request.size));
                    lives.len() - 1
                });
            }
            Op::Free(id) => {
                live.remove(&id).into_iter().for_each(|index| lives[index].0.end = step)
            }
            _ => {}
        }
        end = step + 1;
    }
    live.into_values().for_each(|index| lives[index].0.end = end);
    lives
}

/// The most bytes that live at once.
pub fn peak_load(trace: &Trace) -> Bytes {
    let mut live: FxHashMap<AllocId, u128> = FxHashMap::default();
    let (mut load, mut peak) = (0, 0);
    for op in steps(trace) {
        match op {
            Op::Alloc { id, request, .. }
                if request.size > Bytes::ZERO && !live.contains_key(&id) =>
            {
                live.insert(id, request.size.0.into());
                load += u128::from(request.size.0);
                peak = load.max(peak);
            }
            Op::Free(id) => load -= live.remove(&id).unwrap_or(0),
            _ => {}
        }
    }
    Bytes(peak.try_into().unwrap_or(u64::MAX))
}
