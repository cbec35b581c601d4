//! Private pools: their use counts, the routings to them, and lending.

use std::collections::{BTreeMap, BTreeSet};

use allocheck_model::{Home, PoolId, PoolOp, PoolOptions, StreamId};

use crate::placement::Need;
use crate::{Bug, Planted};

#[derive(Debug, Default)]
pub(crate) struct Pools {
    /// Each pool's use count and options.
    pools: BTreeMap<PoolId, (u32, PoolOptions)>,
    /// Oldest first, each with the stream that it captures.
    routings: Vec<(PoolId, Option<StreamId>)>,
    lenders: BTreeSet<PoolId>,
}

impl Pools {
    pub fn is_routing(&self) -> bool {
        !self.routings.is_empty()
    }

    pub fn is_capturing(&self) -> bool {
        self.routings.iter().any(|(_, capture)| capture.is_some())
    }

    pub fn exists(&self, pool: PoolId) -> bool {
        self.pools.contains_key(&pool)
    }

    pub fn options(&self, pool: PoolId) -> PoolOptions {
        self.pools.get(&pool).map(|(_, options)| *options).unwrap_or_default()
    }

    pub fn use_counts(&self) -> Vec<(PoolId, u32)> {
        self.pools.iter().map(|(pool, (uses, _))| (*pool, *uses)).collect()
    }

    pub fn forget(&mut self, pool: PoolId) {
        self.pools.remove(&pool);
    }
}

impl Planted {
    pub(crate) fn change_pool(&mut self, pool: PoolId, op: PoolOp) {
        let Pools { pools, routings, lenders } = &mut self.pools;
        let (uses, options) = pools.entry(pool).or_default();
        match op {
            PoolOp::Retain(chosen) => {
                (*uses, *options) = (*uses + 1, chosen);
                lenders.extend(chosen.use_on_oom.then_some(pool));
            }
            PoolOp::Open { capture } => {
                *uses += 1;
                routings.push((pool, capture));
            }
            PoolOp::Close => routings.retain(|(open, _)| *open != pool),
            PoolOp::Release => *uses -= 1,
        }
        if *uses == 0 && self.bug != Bug::DeletedPoolStillLends {
            lenders.remove(&pool);
        }
    }

    /// The owner of a request on `stream`.
    pub(crate) fn route(&self, stream: StreamId) -> PoolId {
        let accepts = |(_, capture): &&(PoolId, Option<StreamId>)| {
            capture.is_none_or(|own| own == stream) || self.has(Bug::CaptureTakesEveryStream)
        };
        self.pools.routings.iter().rfind(accepts).map_or(PoolId::DEFAULT, |(pool, _)| *pool)
    }

    /// The default owner looks in each pool that lends.
    pub(crate) fn borrow_from_pool(&mut self, need: Need) -> Option<u64> {
        if need.home.owner != PoolId::DEFAULT {
            return None;
        }
        self.pools.lenders.clone().into_iter().find_map(|owner| {
            assert!(self.pools.exists(owner), "a pool that lends exists");
            // Only ordinary blocks are lent, and its settings never change.
            self.lookup(Need { home: Home { owner, ..need.home }, ..need })
                .filter(|_| !self.settings.expandable)
        })
    }
}
