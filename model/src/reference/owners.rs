//! Private pools: their use counts, and the routings that send requests to them (R25-R28).

use std::collections::BTreeMap;

use crate::policy::Rules;
use crate::{PoolId, PoolOp, PoolOptions, StreamId};

#[derive(Clone, Debug)]
pub(super) struct Owners {
    rules: &'static Rules,
    pools: BTreeMap<PoolId, PrivatePool>,
    /// Oldest first.
    routings: Vec<Routing>,
}

#[derive(Clone, Copy, Debug, Default)]
struct PrivatePool {
    uses: u32,
    options: PoolOptions,
}

#[derive(Clone, Copy, Debug)]
struct Routing {
    pool: PoolId,
    capture: Option<StreamId>,
}

impl Owners {
    pub fn new(rules: &'static Rules) -> Owners {
        Owners { rules, pools: BTreeMap::new(), routings: Vec::new() }
    }

    pub fn apply(&mut self, id: PoolId, op: PoolOp) {
        let pool = self.pools.entry(id).or_default();
        match op {
            PoolOp::Retain(options) => {
                pool.uses += 1;
                pool.options.no_split |= options.no_split && self.rules.pool_options;
                pool.options.use_on_oom |= options.use_on_oom && self.rules.pool_options;
            }
            PoolOp::Open { capture } => {
                pool.uses += 1;
                self.routings.push(Routing { pool: id, capture });
            }
            PoolOp::Close => self.routings.retain(|routing| routing.pool != id),
            PoolOp::Release => pool.uses -= 1,
        }
    }

    /// R25, V8: the owner of a request on `stream`.
    pub fn route(&self, stream: StreamId) -> PoolId {
        let mut accepting = self.routings.iter().filter(|r| r.capture.is_none_or(|s| s == stream));
        let winner =
            if self.rules.oldest_routing_wins { accepting.next() } else { accepting.next_back() };
        winner.map_or(PoolId::DEFAULT, |routing| routing.pool)
    }

    /// Whether a graph is being captured.
    pub fn capturing(&self) -> bool {
        self.routings.iter().any(|routing| routing.capture.is_some())
    }

    /// R26, V8: whether events and flushes must wait for a routing to close.
    pub fn suspends(&self) -> bool {
        if self.rules.only_captures_suspend { self.capturing() } else { !self.routings.is_empty() }
    }

    pub fn options(&self, id: PoolId) -> PoolOptions {
        self.pools.get(&id).map_or_else(PoolOptions::default, |pool| pool.options)
    }

    /// R27: whether a flush must leave an owner's segments alone.
    pub fn is_in_use(&self, id: PoolId) -> bool {
        self.pools.get(&id).is_some_and(|pool| pool.uses > 0)
    }

    pub fn private(&self) -> impl Iterator<Item = PoolId> {
        self.pools.keys().copied()
    }

    /// R27: the pools that nothing uses any more.
    pub fn released(&self) -> Vec<PoolId> {
        self.pools.iter().filter(|(_, pool)| pool.uses == 0).map(|(id, _)| *id).collect()
    }

    /// R27: a released pool disappears with its last segment.
    pub fn forget(&mut self, id: PoolId) {
        self.pools.remove(&id);
    }

    /// R28: the pools that the default owner may borrow from.
    pub fn lenders(&self) -> Vec<PoolId> {
        let lends = |pool: &PrivatePool| pool.options.use_on_oom && pool.uses > 0;
        self.pools.iter().filter(|(_, pool)| lends(pool)).map(|(id, _)| *id).collect()
    }
}
