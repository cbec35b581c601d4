//! What sets each known bug off. Each function takes that out of a trace, changing as little else as it
//! can, and says whether it was there.

use std::collections::BTreeSet;

use allocheck_model::policy::Settings;
use allocheck_model::sim::Call;
use allocheck_model::trace::Resolver;
use allocheck_model::{Bytes, Op, PoolId, Setup, StreamId, Trace};

/// Drops the ops that `is_trigger` picks, and says whether there were any. It is shown the state before each.
fn drop_ops(trace: &mut Trace, mut is_trigger: impl FnMut(&mut Op, &Resolver) -> bool) -> bool {
    let policy = trace.setup.policy.clone().unwrap_or_default();
    let mut state = Resolver::for_reading(&Setup::under(policy));
    let before = trace.ops.len();
    trace.ops.retain_mut(|op| {
        let stays = !is_trigger(op, &state);
        if stays {
            state.resolve(op);
        }
        stays
    });
    trace.ops.len() < before
}

fn is_expandable(state: &Resolver) -> bool {
    state.policy().is_some_and(|policy| policy.settings().expandable)
}

/// Shows each op to `edit`, and says whether that ever said yes.
fn edit_ops(trace: &mut Trace, mut edit: impl FnMut(&mut Op, &Resolver) -> bool) -> bool {
    let mut any = false;
    drop_ops(trace, |op, state| {
        any |= edit(op, state);
        false
    });
    any
}

pub(super) fn has_expandable_segments(trace: &mut Trace) -> bool {
    edit_ops(trace, |_, state| is_expandable(state))
}

pub(super) fn has_uses(trace: &Trace) -> bool {
    trace.ops.iter().any(|op| matches!(op, Op::Use(..)))
}

/// `record_stream` inside `use_mem_pool` or a capture, or only inside a capture.
pub(super) fn uses_while_routing(trace: &mut Trace, only_captures: bool) -> bool {
    drop_ops(trace, |op, state| {
        matches!(op, Op::Use(..))
            && if only_captures { state.pools().is_capturing() } else { state.pools().is_routing() }
    })
}

/// A split limit that comes into force while the allocator runs, and a request that then flushes.
pub(super) fn late_split_limit(trace: &mut Trace) -> bool {
    // While expandable segments are on, even an oversize block is split.
    let splitting = |settings: &Settings| (settings.max_split, settings.expandable);
    let came_late = drop_ops(trace, |op, state| {
        let (Op::Configure(conf), Some(policy)) = (op, state.policy()) else { return false };
        policy.reconfigured(conf).is_ok_and(|next| {
            next.settings().max_split != Settings::NO_MAX_SPLIT
                && splitting(next.settings()) != splitting(policy.settings())
        })
    });
    came_late && ends_in_a_request(trace)
}

fn ends_in_a_request(trace: &Trace) -> bool {
    matches!(trace.ops.last(), Some(Op::Alloc { .. }))
}

/// A request that is made while a pool that lends is open: the last op, or any.
pub(super) fn request_beside_open_lender(trace: &mut Trace, only_last: bool) -> bool {
    let (mut lenders, mut last_is_one) = (BTreeSet::new(), false);
    let any_is_one = edit_ops(trace, |op, state| {
        last_is_one = matches!(op, Op::Alloc { .. })
            && state.pools().open().any(|pool| lenders.contains(&pool));
        if let Op::Pool(pool, options) = op
            && std::mem::take(&mut options.use_on_oom)
        {
            lenders.insert(*pool);
        }
        last_is_one
    });
    if only_last { last_is_one } else { any_is_one }
}

/// Requests that go to a private pool while expandable segments are on.
pub(super) fn expandable_pools(trace: &mut Trace) -> bool {
    drop_ops(trace, |op, state| {
        let is_private = |pool| pool != PoolId::DEFAULT || state.pools().is_routing();
        matches!(*op, Op::Alloc { pool, .. } if is_expandable(state) && is_private(pool))
    })
}

/// The release of a pool that has had such requests.
pub(super) fn release_of_expandable_pool(trace: &mut Trace) -> bool {
    let mut expandable = BTreeSet::new();
    drop_ops(trace, |op, state| match op {
        Op::Alloc { pool, .. } if is_expandable(state) => {
            expandable.extend(state.pools().open().chain([*pool]));
            false
        }
        Op::Release(pool) => expandable.contains(pool),
        _ => false,
    })
}

/// Failures of these driver calls. The ops stay and never come due, so the same checks are made.
pub(super) fn injected_failures(trace: &mut Trace, calls: &[Call]) -> bool {
    edit_ops(trace, |op, _| match op {
        Op::Refuse(refusal) if refusal.call == Call::Any || calls.contains(&refusal.call) => {
            std::mem::replace(&mut refusal.after, u32::MAX) != u32::MAX
        }
        _ => false,
    })
}

/// A last request that is rounded to 0.
pub(super) fn size_that_wraps(trace: &mut Trace) -> bool {
    let largest_sound = Bytes(u64::MAX - 255);
    let Some(Op::Alloc { request, .. }) = trace.ops.last_mut() else { return false };
    std::mem::replace(&mut request.size, largest_sound) > largest_sound
}

/// A third stream. All but that of the last request become one, so bytes still go from one to the other.
pub(super) fn third_stream(trace: &mut Trace) -> bool {
    let Some(&Op::Alloc { request: last, .. }) = trace.ops.last() else { return false };
    let (other, mut others) = (StreamId(u32::from(last.stream.0 == 0)), BTreeSet::new());
    for op in &mut trace.ops {
        let is_request = matches!(op, Op::Alloc { .. });
        if let Some(stream) = op.stream_mut().filter(|stream| **stream != last.stream) {
            others.extend(is_request.then_some(*stream));
            *stream = other;
        }
    }
    others.len() >= 2
}
