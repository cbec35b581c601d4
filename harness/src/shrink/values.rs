//! The passes that make a trace plainer without making it shorter.

use std::collections::BTreeSet;

use allocheck_model::policy::Key;
use allocheck_model::sim::{DeviceSpec, Refusal};
use allocheck_model::{Bytes, GIB, MIB, Op, PoolId, StreamId, Trace};

use super::Shrinker;

/// Values are left alone until a trace is this short, since each try runs all of it.
const WORTH_POLISHING: usize = 200;

/// The sizes that a reader likes best, in order.
const PLAIN_SIZES: [u64; 18] = [
    1,
    512,
    1024,
    4096,
    MIB / 2,
    MIB,
    2 * MIB,
    4 * MIB,
    8 * MIB,
    10 * MIB,
    12 * MIB,
    20 * MIB,
    32 * MIB,
    40 * MIB,
    64 * MIB,
    128 * MIB,
    GIB,
    4 * GIB,
];

/// Lower is plainer: a listed size, a power of two, whole MiB, whole blocks, anything; then smaller.
fn awkwardness(size: u64) -> (usize, u64) {
    let plain = [
        PLAIN_SIZES.contains(&size),
        size >= MIB && size.is_power_of_two(),
        size.is_multiple_of(MIB),
        size % MIB == 1,
        size.is_multiple_of(512),
    ];
    (plain.iter().position(|is| *is).unwrap_or(plain.len()), size)
}

/// The values to try in place of a size. Steps halve, so a threshold is found as by bisection.
fn plainer(size: u64) -> impl Iterator<Item = u64> {
    let down = move |unit: u64| {
        let steps = std::iter::successors(Some(size / unit / 2), |step| Some(step / 2));
        let steps = steps.take_while(|step| *step > 0).chain([2, 0]);
        steps.map(move |step| (size / unit).saturating_sub(step) * unit)
    };
    let up = move |unit: u64| size.checked_next_multiple_of(unit);
    // The last few bytes of a size above 1 MiB are rarely worth a search.
    let finer = down(512).chain(down(1)).filter(move |_| size < MIB);
    (PLAIN_SIZES.into_iter().chain([1 << size.max(1).ilog2()]))
        .chain(size.checked_next_power_of_two())
        .chain(down(MIB).chain(up(MIB)).chain([size / MIB * MIB + 1]))
        .chain(finer.chain([size / 512 * 512]).chain(up(512)))
        .filter(move |other| *other > 0 && awkwardness(*other) < awkwardness(size))
}

/// Makes a size as plain as the failure allows. `replace` is given the old value and the new one.
fn simplify(
    shrinker: &mut Shrinker,
    mut size: Bytes,
    least: u64,
    replace: impl Fn(&mut Trace, Bytes, Bytes),
) {
    while let Some(kept) = plainer(size.0)
        .filter(|other| *other >= least)
        .map(Bytes)
        .find(|&other| shrinker.attempt(|trace| replace(trace, size, other)))
    {
        size = kept;
    }
}

pub(super) fn simplify_setup(shrinker: &mut Shrinker, kept: &[Key]) {
    let named = shrinker.best.trace.setup.policy.iter().flat_map(|policy| policy.named());
    for key in named.filter(|key| !kept.contains(key)).collect::<Vec<_>>() {
        shrinker.attempt(|trace| {
            if let Some(Ok(policy)) = trace.setup.policy.as_ref().map(|policy| policy.without(key))
            {
                trace.setup.policy = Some(policy);
            }
        });
    }
    let resets: [fn(&mut DeviceSpec, DeviceSpec); 7] = [
        |device, usual| device.capacity = usual.capacity,
        |device, usual| device.reserve = usual.reserve,
        |device, usual| device.context = usual.context,
        |device, usual| device.page = usual.page,
        |device, usual| device.addresses = usual.addresses,
        |device, usual| device.mps = usual.mps,
        |device, usual| device.idle_streams = usual.idle_streams,
    ];
    shrinker.attempt(|trace| trace.setup.limit = None);
    for reset in resets {
        shrinker.attempt(|trace| reset(&mut trace.setup.device, DeviceSpec::default()));
    }
}

/// The pool that an op names.
fn pool_of(op: &mut Op) -> Option<&mut PoolId> {
    match op {
        Op::Alloc { pool, .. } | Op::Pool(pool, _) | Op::Capture(pool, _) => Some(pool),
        Op::Enter(pool) | Op::Leave(pool) | Op::Release(pool) => Some(pool),
        Op::EmptyCache(pool) => pool.as_mut(),
        _ => None,
    }
}

/// Numbers the pools from 1, in the order that they have.
fn renumber_pools(trace: &mut Trace) {
    let named = trace.ops.iter_mut().filter_map(pool_of).map(|pool| *pool);
    let named: BTreeSet<_> = named.chain([PoolId::DEFAULT]).collect();
    for pool in trace.ops.iter_mut().filter_map(pool_of) {
        *pool = PoolId(named.range(..*pool).count() as u32);
    }
}

/// Lowers streams and pools, and takes pools, alignments and counts off ops.
pub(super) fn simplify_ops(shrinker: &mut Shrinker) {
    shrinker.attempt(renumber_pools);
    for stream in 1..8 {
        for lower in 0..stream {
            shrinker.attempt(|trace| {
                let named = trace.ops.iter_mut().filter_map(Op::stream_mut);
                named.filter(|named| named.0 == stream).for_each(|named| *named = StreamId(lower));
            });
        }
    }
    let edits: [fn(&mut Op); 4] = [
        |op| op.stream_mut().into_iter().for_each(|stream| *stream = StreamId(0)),
        |op| match op {
            Op::Alloc { pool, .. } => *pool = PoolId::DEFAULT,
            Op::Refuse(refusal) => refusal.after = 0,
            Op::Pool(_, options) => options.no_split = false,
            _ => {}
        },
        |op| match op {
            Op::Alloc { request, .. } => request.alignment = 0,
            Op::Refuse(refusal) => refusal.times = Refusal::ONCE.times,
            Op::Pool(_, options) => options.use_on_oom = false,
            _ => {}
        },
        |op| match op {
            Op::Refuse(refusal) => refusal.times = refusal.times.min(2),
            Op::Configure(conf) => {
                *conf = conf.rsplit_once(',').map_or("", |(head, _)| head).into()
            }
            _ => {}
        },
    ];
    for index in 0..shrinker.ops().len().min(WORTH_POLISHING) {
        for edit in edits {
            shrinker.attempt(|trace| edit(&mut trace.ops[index]));
        }
    }
}

/// Pulls sizes to thresholds: equal ones together, then each alone, then the device's.
pub(super) fn simplify_sizes(shrinker: &mut Shrinker) {
    let length = Some(shrinker.ops().len()).filter(|length| *length <= WORTH_POLISHING);
    for index in 0..length.unwrap_or(0) {
        for together in [true, false] {
            let Op::Alloc { request: own, .. } = shrinker.ops()[index] else { continue };
            simplify(shrinker, own.size, 1, |trace, old, size| {
                for (other, op) in trace.ops.iter_mut().enumerate() {
                    if let Op::Alloc { request, .. } = op
                        && (other == index || together && request.size == old)
                    {
                        request.size = size;
                    }
                }
            });
        }
    }
    // A device of a few bytes would read as a slip, and one of 1 MiB holds as little.
    let setup = shrinker.best.trace.setup.clone();
    if setup.device.capacity != DeviceSpec::default().capacity {
        simplify(shrinker, setup.device.capacity, MIB, |trace, _, size| {
            trace.setup.device.capacity = size
        });
    }
    if let Some(limit) = setup.limit {
        simplify(shrinker, limit, MIB, |trace, _, size| trace.setup.limit = Some(size));
    }
}
