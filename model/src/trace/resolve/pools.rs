//! Which pool ops are valid now, and what each means to an allocator.

use std::collections::{BTreeMap, BTreeSet};

use crate::{Op, Policy, PoolId, PoolOp, PoolOptions, StreamId};

/// The private pools that a trace has made so far.
#[derive(Debug)]
pub struct Pools {
    /// Whether the policy lets one pool be flushed, and the cache be emptied while a pool is open.
    flexible: bool,
    oldest_routing_wins: bool,
    pools: BTreeMap<PoolId, Pool>,
    /// The open pools, oldest first, each with its stream if that is being captured.
    open: Vec<(PoolId, Option<StreamId>)>,
    /// The released pools that no flush can have reached. A `MemPool`'s own flush comes before any.
    unflushed: BTreeSet<PoolId>,
    released: usize,
}

#[derive(Debug)]
struct Pool {
    /// The graphs and `MemPool` objects on it. At 0 it is released, and its id is never valid again.
    holders: u32,
    lends: bool,
}

/// The calls of [`Allocator::pool`](crate::Allocator::pool) that one op stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PoolCalls {
    /// The pool that they are about.
    pub pool: PoolId,
    calls: [Option<PoolOp>; 2],
}

impl PoolCalls {
    /// The calls, in order.
    pub fn iter(&self) -> impl Iterator<Item = PoolOp> {
        self.calls.into_iter().flatten()
    }
}

/// Where a request goes (R25).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Routing {
    /// Its pool.
    pub owner: PoolId,
    /// Whether several open pools accept it, so that the choice is the policy's.
    pub is_contested: bool,
    /// Whether any pool is open, for this request or for others.
    pub any_is_open: bool,
}

impl Pools {
    pub(super) fn new(policy: Option<&Policy>) -> Pools {
        let rules = policy.map(|policy| policy.family().rules());
        let flexible = rules.is_none_or(|rules| rules.pool_options);
        let oldest_routing_wins = rules.is_some_and(|rules| rules.oldest_routing_wins);
        let (pools, open, unflushed, released) = Default::default();
        Pools { flexible, oldest_routing_wins, pools, open, unflushed, released }
    }

    /// The pools that requests are routed to, oldest first.
    pub fn open(&self) -> impl DoubleEndedIterator<Item = PoolId> {
        self.open.iter().map(|(pool, _)| *pool)
    }

    fn is_open(&self, pool: PoolId) -> bool {
        self.open().any(|open| open == pool)
    }

    /// Whether any pool is open.
    #[inline]
    pub fn is_routing(&self) -> bool {
        !self.open.is_empty()
    }

    /// Whether a graph is being captured.
    pub fn is_capturing(&self) -> bool {
        self.open.iter().any(|(_, capture)| capture.is_some())
    }

    /// Whether a graph or a `MemPool` object holds a pool, so that a flush must leave it alone.
    pub fn is_held(&self, pool: PoolId) -> bool {
        self.pools.get(&pool).is_some_and(|pool| pool.holders > 0)
    }

    fn is_released(&self, pool: PoolId) -> bool {
        self.pools.get(&pool).is_some_and(|pool| pool.holders == 0)
    }

    /// How many pools have been released.
    pub fn released_count(&self) -> usize {
        self.released
    }

    /// Whether a pool was made with `use_on_oom`.
    pub fn lends(&self, pool: PoolId) -> bool {
        self.pools.get(&pool).is_some_and(|pool| pool.lends)
    }

    /// The ops that close every pool and release it.
    pub fn closing_ops(&self) -> Vec<Op> {
        let releases = (self.pools.iter())
            .flat_map(|(id, pool)| std::iter::repeat_n(Op::Release(*id), pool.holders as usize));
        self.open().rev().map(Op::Leave).chain(releases).collect()
    }

    #[inline]
    pub(super) fn routing(&self, stream: StreamId) -> Routing {
        if !self.is_routing() {
            return Routing::default();
        }
        let mut accepting = self.open.iter().filter(|(_, s)| s.is_none_or(|s| s == stream));
        let winner =
            if self.oldest_routing_wins { accepting.next() } else { accepting.next_back() };
        let owner = winner.map_or(PoolId::DEFAULT, |(pool, _)| *pool);
        Routing { owner, is_contested: accepting.next().is_some(), any_is_open: true }
    }

    /// Notes a flush of everything or of one pool, if that is valid now.
    pub(super) fn flush(&mut self, only: Option<PoolId>) -> bool {
        if let Some(pool) = only {
            return self.flexible && !self.is_routing() && self.unflushed.remove(&pool);
        }
        let is_valid = self.flexible || !self.is_routing();
        if is_valid {
            self.note_flush_of_all();
        }
        is_valid
    }

    pub(super) fn note_flush_of_all(&mut self) {
        self.unflushed.clear();
    }

    pub(super) fn create(&mut self, pool: PoolId, options: PoolOptions) -> Option<PoolCalls> {
        Some(PoolCalls { pool, calls: [Some(self.retain(pool, options)?), None] })
    }

    fn retain(&mut self, pool: PoolId, options: PoolOptions) -> Option<PoolOp> {
        (pool != PoolId::DEFAULT && !self.pools.contains_key(&pool)).then(|| {
            self.pools.insert(pool, Pool { holders: 1, lends: options.use_on_oom });
            PoolOp::Retain(options)
        })
    }

    /// A pool that is entered before it is made is a plain `MemPool`.
    pub(super) fn enter(&mut self, pool: PoolId) -> Option<PoolCalls> {
        if self.is_open(pool) || self.is_released(pool) {
            return None;
        }
        self.open.push((pool, None));
        let retain = self.retain(pool, PoolOptions::default());
        Some(PoolCalls { pool, calls: [retain, Some(PoolOp::Open { capture: None })] })
    }

    pub(super) fn capture(&mut self, pool: PoolId, stream: StreamId) -> Option<PoolCalls> {
        let stream_is_taken = self.open.iter().any(|(_, capture)| *capture == Some(stream));
        if self.is_open(pool) || self.is_released(pool) || stream_is_taken {
            return None;
        }
        self.open.push((pool, Some(stream)));
        self.pools.entry(pool).or_insert(Pool { holders: 0, lends: false }).holders += 1;
        Some(PoolCalls { pool, calls: [Some(PoolOp::Open { capture: Some(stream) }), None] })
    }

    pub(super) fn leave(&mut self, pool: PoolId) -> Option<PoolCalls> {
        let index = self.open().position(|open| open == pool)?;
        let (_, capture) = self.open.remove(index);
        let release = capture.is_none().then_some(PoolOp::Release);
        Some(PoolCalls { pool, calls: [Some(PoolOp::Close), release] })
    }

    pub(super) fn release(&mut self, pool: PoolId) -> Option<PoolCalls> {
        if !self.is_held(pool) || self.is_open(pool) {
            return None;
        }
        self.pools.get_mut(&pool)?.holders -= 1;
        if self.is_released(pool) {
            self.unflushed.insert(pool);
            self.released += 1;
        }
        Some(PoolCalls { pool, calls: [Some(PoolOp::Release), None] })
    }
}
