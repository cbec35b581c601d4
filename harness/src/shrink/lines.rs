//! The passes that make a trace shorter.

use std::collections::HashSet;
use std::ops::Range;

use allocheck_model::{Bytes, Op, Request, Trace};

use super::Shrinker;

/// Passes that try every pair of ops wait until a trace is this short.
const SHORT: usize = 40;

/// Removes some ops, and with an allocation all later ops that name it.
fn remove(trace: &mut Trace, doomed: impl Fn(usize) -> bool) {
    let (mut index, mut gone) = (0, HashSet::new());
    trace.ops.retain_mut(|op| {
        index += 1;
        let is_alloc = matches!(op, Op::Alloc { .. });
        match (doomed(index - 1), op.id_mut()) {
            (true, Some(id)) if is_alloc => !gone.insert(*id),
            (true, _) => false,
            (false, id) => id.is_none_or(|id| !gone.contains(id)),
        }
    });
}

/// Drops runs of ops, from half the trace down to single lines.
pub(super) fn drop_runs(shrinker: &mut Shrinker) {
    shrinker.attempt(|trace| trace.ops.retain(|op| matches!(op, Op::Alloc { .. })));
    shrinker.attempt(|trace| trace.ops.retain(|op| matches!(op, Op::Alloc { .. } | Op::Free(_))));
    let mut length = shrinker.ops().len();
    while length > 0 && !(shrinker.out_of_time)() {
        let mut start = 0;
        while start < shrinker.ops().len() {
            let run: Range<usize> = start..start + length;
            match shrinker.attempt(|trace| remove(trace, |index| run.contains(&index))) {
                true => shrinker.drop_tail(),
                false => start = run.end,
            }
        }
        length = (length / 2).min(shrinker.ops().len());
    }
}

/// Calls `attempt` for every ordered pair of ops of a short trace, while both exist.
fn for_pairs(shrinker: &mut Shrinker, attempt: impl Fn(&mut Shrinker, usize, usize)) {
    let length = Some(shrinker.ops().len()).filter(|length| *length <= SHORT).unwrap_or(0);
    for (first, second) in (0..length).flat_map(|i| (0..length).map(move |j| (i, j))) {
        if first != second && first.max(second) < shrinker.ops().len() {
            attempt(shrinker, first, second);
        }
    }
}

/// Two ops may only matter to each other.
pub(super) fn drop_pairs(shrinker: &mut Shrinker) {
    for_pairs(shrinker, |shrinker, first, second| {
        if first < second {
            shrinker.attempt(|trace| remove(trace, |index| index == first || index == second));
        }
    });
}

fn size_of(op: &Op) -> Option<Bytes> {
    match op {
        Op::Alloc { request, .. } if request.size < Request::TOO_LARGE => Some(request.size),
        Op::Claim(_, size) if *size < Request::TOO_LARGE => Some(*size),
        _ => None,
    }
}

/// An op that only takes up room can go if the device shrinks, or another request grows, by as much.
pub(super) fn fold_into_others(shrinker: &mut Shrinker) {
    for index in (0..shrinker.ops().len().min(SHORT)).rev() {
        let Some(size) = shrinker.ops().get(index).and_then(size_of) else { continue };
        let rooms = [size.up(Bytes::mib(2)), size.up(Bytes::mib(20)), size.down(Bytes::mib(2))];
        let _ = rooms.into_iter().any(|room| {
            shrinker.attempt(|trace| {
                remove(trace, |other| other == index);
                // No GPU has no memory at all, and a subject may rely on that.
                let capacity = &mut trace.setup.device.capacity;
                *capacity = capacity.saturating_sub(room).max(Bytes::mib(1).min(*capacity));
                trace.setup.limit = trace.setup.limit.map(|limit| limit.saturating_sub(room));
            })
        });
    }
    for_pairs(shrinker, |shrinker, gone, heir| {
        let sizes = size_of(&shrinker.ops()[gone]).zip(size_of(&shrinker.ops()[heir]));
        let Some((size, own)) = sizes else { return };
        let step = Bytes(512);
        let _ = [size.up(step) + own.up(step), size, own.saturating_sub(size)].into_iter().any(
            |size| {
                shrinker.attempt(|trace| {
                    if let Op::Alloc { request, .. } = &mut trace.ops[heir] {
                        request.size = size;
                    }
                    remove(trace, |index| index == gone);
                })
            },
        );
    });
}
