//! The passes that make a trace plainer without making it shorter.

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

/// Lower is plainer: a listed size, then whole MiB, then whole blocks, then anything; then smaller.
fn awkwardness(size: u64) -> (usize, u64) {
    let plain = [
        PLAIN_SIZES.contains(&size),
        size.is_multiple_of(MIB),
        size % MIB == 1,
        size.is_multiple_of(512),
    ];
    (plain.iter().position(|is| *is).unwrap_or(plain.len()), size)
}

/// Tries plainer values for a size, until `set` with one of them keeps the failure.
fn simplify(shrinker: &mut Shrinker, Bytes(size): Bytes, set: impl Fn(&mut Trace, Bytes)) {
    let (whole, blocks) = (size / MIB * MIB, size / 512 * 512);
    let near =
        [whole / 2 / MIB * MIB, whole.saturating_sub(2 * MIB), whole, whole.saturating_add(MIB)];
    let finer = [whole + 1, size / 1024 * 512, blocks, blocks.saturating_add(512), size / 2];
    let candidates = PLAIN_SIZES.into_iter().chain(near).chain(finer);
    let mut plainer =
        candidates.filter(|other| *other > 0 && awkwardness(*other) < awkwardness(size));
    plainer.any(|other| shrinker.attempt(|trace| set(trace, Bytes(other))));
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

/// Lowers streams, and takes pools, alignments and counts off ops.
pub(super) fn simplify_ops(shrinker: &mut Shrinker) {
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
            simplify(shrinker, own.size, |trace, size| {
                for (other, op) in trace.ops.iter_mut().enumerate() {
                    if let Op::Alloc { request, .. } = op
                        && (other == index || together && request.size == own.size)
                    {
                        request.size = size;
                    }
                }
            });
        }
    }
    let setup = shrinker.best.trace.setup.clone();
    if setup.device.capacity != DeviceSpec::default().capacity {
        simplify(shrinker, setup.device.capacity, |trace, size| trace.setup.device.capacity = size);
    }
    if let Some(limit) = setup.limit {
        simplify(shrinker, limit, |trace, size| trace.setup.limit = Some(size));
    }
}
