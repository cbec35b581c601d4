//! Ops timed one by one: by what they did, and by percentile.

use std::collections::BTreeMap;

use allocheck_harness::{CannotRun, Factory, Reached, Session};
use allocheck_impls::{Basic, Fast};
use allocheck_model::{AllocId, Op, PoolId, Setup};
use serde::Serialize;

use crate::timing::{Sample, Step, Verb, Workload};

/// What an op did.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum OpKind {
    /// A request that took a whole cached block.
    Hit,
    /// One that took part of one.
    Split,
    /// A free between live neighbours.
    Free,
    /// A free next to vacant bytes.
    Merge,
    /// Any op in which the subject asked the driver for memory, or gave it some.
    Miss,
    /// A use on another stream, or an op that names no block and releases nothing.
    Other,
}

/// The ops of one kind.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct KindTime {
    /// How many there were.
    pub ops: u64,
    /// Their mean.
    pub ns_per_op: f64,
}

/// One subject's ops on one workload. Alone, an op cannot overlap with the next, so these times are
/// longer than those of a whole pass.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Detail {
    /// The ops by what they did.
    pub kinds: BTreeMap<OpKind, KindTime>,
    /// The median of the ops that call no driver.
    pub p50: f64,
    /// Their 99th percentile.
    pub p99: f64,
    /// Their 99.9th.
    pub p999: f64,
    /// The mean time of an op in the subject's own code.
    pub policy_ns_per_op: f64,
    /// The mean time of an op in the simulated driver.
    pub driver_ns_per_op: f64,
    /// How many ops the driver refused memory in.
    pub refused: u64,
}

/// What each of the first `count` steps does under the policy. Every subject gets these labels, so that the same
/// ops are compared; only a miss is a subject's own.
pub(super) fn kinds(
    setup: &Setup,
    workload: &Workload,
    count: usize,
) -> Result<Vec<OpKind>, CannotRun> {
    let unclaimed = Setup { policy: None, ..setup.clone() };
    let new: &Factory = &|_, _| Box::new(Fast::<Basic>::new(setup));
    let mut session = Session::start(new, &unclaimed, usize::MAX)?;
    let mut run = |step: &Step| {
        let cuts = |session: &Session| {
            let coverage = &session.run().coverage;
            coverage.count(Reached::Splits) + coverage.count(Reached::Merges)
        };
        let (id, request, before) = (AllocId(step.slot), step.request(), cuts(&session));
        let (op, kinds) = match step.verb {
            Verb::Alloc => {
                (Op::Alloc { id, request, pool: PoolId::DEFAULT }, [OpKind::Hit, OpKind::Split])
            }
            Verb::Free => (Op::Free(id), [OpKind::Free, OpKind::Merge]),
            Verb::Use => (Op::Use(id, request.stream), [OpKind::Other; 2]),
            Verb::Other => (workload.others[step.size as usize].clone(), [OpKind::Other; 2]),
        };
        session.apply(&op);
        kinds[usize::from(cuts(&session) > before)]
    };
    workload.fill.iter().for_each(|step| _ = run(step));
    Ok(workload.steps.iter().cycle().take(count).map(run).collect())
}

impl Detail {
    pub(super) fn of(sample: &Sample, kinds: &[OpKind]) -> Detail {
        let (mut detail, count) = (Detail::default(), sample.ops.len().max(1) as f64);
        for (op, &kind) in sample.ops.iter().zip(&kinds[sample.warm_up..]) {
            let (total, driver) = (f64::from(op.total), f64::from(op.driver.unwrap_or(0.0)));
            let time =
                detail.kinds.entry(if op.moved_memory { OpKind::Miss } else { kind }).or_default();
            time.ops += 1;
            time.ns_per_op += (total - time.ns_per_op) / time.ops as f64;
            detail.policy_ns_per_op += (total - driver) / count;
            detail.driver_ns_per_op += driver / count;
            detail.refused += u64::from(op.refused);
        }
        let mut alone: Vec<f32> =
            sample.ops.iter().filter(|op| op.driver.is_none()).map(|op| op.total).collect();
        alone.sort_unstable_by(f32::total_cmp);
        let at = |share: f64| {
            alone
                .get((alone.len() as f64 * share) as usize)
                .map_or(0.0, |ns| f64::from(ns.max(0.0)))
        };
        Detail { p50: at(0.5), p99: at(0.99), p999: at(0.999), ..detail }
    }
}
