//! Which pool ops are valid now, and what each means to an allocator.

use std::collections::{BTreeMap, BTreeSet};

use allocheck_model::{Op, Policy, PoolId, PoolOp, PoolOptions, StreamId};

use super::Session;

#[derive(Debug)]
pub(crate) struct Pools {
    /// Whether the policy lets one pool be swept, and the cache be emptied during a routing.
    flexible: bool,
    pools: BTreeMap<PoolId, Pool>,
    routings: Vec<(PoolId, Option<StreamId>)>,
    /// The released pools that no flush can have reached. A `MemPool`'s own sweep comes before any.
    unswept: BTreeSet<PoolId>,
    released: usize,
}

#[derive(Debug)]
struct Pool {
    /// The graphs and `MemPool` objects on it. At 0 it is released, and its id is never valid again.
    holders: u32,
    lends: bool,
}

impl Pools {
    pub fn new(policy: Option<&Policy>) -> Pools {
        let flexible = policy.is_none_or(|policy| policy.family().rules().pool_options);
        let (pools, routings, unswept, released) = Default::default();
        Pools { flexible, pools, routings, unswept, released }
    }

    fn is_open(&self, pool: PoolId) -> bool {
        self.routings.iter().any(|(open, _)| *open == pool)
    }

    pub fn is_routing(&self) -> bool {
        !self.routings.is_empty()
    }

    pub fn capturing(&self) -> bool {
        self.routings.iter().any(|(_, capture)| capture.is_some())
    }

    /// Whether a flush must leave the pool alone.
    pub fn is_held(&self, pool: PoolId) -> bool {
        self.pools.get(&pool).is_some_and(|pool| pool.holders > 0)
    }

    fn is_released(&self, pool: PoolId) -> bool {
        self.pools.get(&pool).is_some_and(|pool| pool.holders == 0)
    }

    pub fn released_count(&self) -> usize {
        self.released
    }

    pub fn lends(&self, pool: PoolId) -> bool {
        self.pools.get(&pool).is_some_and(|pool| pool.lends)
    }

    pub fn may_flush(&self, only: Option<PoolId>) -> bool {
        match only {
            None => self.flexible || !self.is_routing(),
            Some(pool) => self.flexible && !self.is_routing() && self.unswept.contains(&pool),
        }
    }

    /// Notes that there may have been a flush of all released pools, or of one.
    pub fn note_flush(&mut self, only: Option<PoolId>) {
        match only {
            Some(pool) => _ = self.unswept.remove(&pool),
            None => self.unswept.clear(),
        }
    }

    /// The owner of a request on `stream`, unless several routings accept it.
    #[inline]
    pub fn owner(&self, stream: StreamId) -> Option<PoolId> {
        let mut accepting = self.routings.iter().filter(|(_, s)| s.is_none_or(|s| s == stream));
        let first = accepting.next().map_or(PoolId::DEFAULT, |(pool, _)| *pool);
        accepting.next().is_none().then_some(first)
    }

    /// A pool that is named before it is made is a plain `MemPool`.
    pub fn create_if_new(&mut self, pool: PoolId) -> Option<PoolOp> {
        self.create(pool, PoolOptions::default())
    }

    fn create(&mut self, pool: PoolId, options: PoolOptions) -> Option<PoolOp> {
        (pool != PoolId::DEFAULT && !self.pools.contains_key(&pool)).then(|| {
            self.pools.insert(pool, Pool { holders: 1, lends: options.use_on_oom });
            PoolOp::Retain(options)
        })
    }

    /// The calls that an op stands for, if it is one for pools and valid now.
    pub fn translate(&mut self, op: &Op) -> Option<(PoolId, [Option<PoolOp>; 2])> {
        Some(match *op {
            Op::Pool(pool, options) => (pool, [Some(self.create(pool, options)?), None]),
            Op::Enter(pool) if !self.is_open(pool) && !self.is_released(pool) => {
                self.routings.push((pool, None));
                (pool, [self.create_if_new(pool), Some(PoolOp::Open { capture: None })])
            }
            Op::Capture(pool, stream) if !self.is_open(pool) && !self.is_released(pool) => {
                if self.routings.iter().any(|(_, capture)| *capture == Some(stream)) {
                    return None;
                }
                self.routings.push((pool, Some(stream)));
                self.pools.entry(pool).or_insert(Pool { holders: 0, lends: false }).holders += 1;
                (pool, [Some(PoolOp::Open { capture: Some(stream) }), None])
            }
            Op::Leave(pool) => {
                let index = self.routings.iter().position(|(open, _)| *open == pool)?;
                let (_, capture) = self.routings.remove(index);
                (pool, [Some(PoolOp::Close), capture.is_none().then_some(PoolOp::Release)])
            }
            Op::Release(pool) if self.is_held(pool) && !self.is_open(pool) => {
                self.pools.get_mut(&pool)?.holders -= 1;
                if self.is_released(pool) {
                    self.unswept.insert(pool);
                    self.released += 1;
                }
                (pool, [Some(PoolOp::Release), None])
            }
            _ => return None,
        })
    }

    /// The ops that close every routing and release every pool.
    pub fn closing_ops(&self) -> Vec<Op> {
        let leaves = self.routings.iter().rev().map(|(pool, _)| Op::Leave(*pool));
        let releases = (self.pools.iter())
            .flat_map(|(id, pool)| std::iter::repeat_n(Op::Release(*id), pool.holders as usize));
        leaves.chain(releases).collect()
    }
}

impl Session {
    /// The pool of the newest open routing.
    pub(crate) fn open_pool(&self) -> Option<PoolId> {
        self.pools.routings.last().map(|(pool, _)| *pool)
    }

    /// Whether a graph or a `MemPool` object still holds a pool.
    pub(crate) fn pool_is_held(&self, pool: PoolId) -> bool {
        self.pools.is_held(pool)
    }
}
