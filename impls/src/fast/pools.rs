//! Private pools, and which pair of bins a request goes to.

use std::collections::BTreeMap;

use allocheck_model::{Home, Kind, PoolId, PoolOp, PoolOptions, StreamId};

use super::{Bin, BinId, Fast, Stats};

#[derive(Debug, Default)]
pub(super) struct Pools {
    pub private: BTreeMap<PoolId, Pool>,
    /// In order of precedence, each with the stream that it captures, if any.
    routings: Vec<(PoolId, Option<StreamId>)>,
    /// The pairs of pools that have gone.
    spare_pairs: Vec<BinId>,
    /// Whether events and flushes have to wait.
    pub suspended: bool,
    pub capturing: bool,
}

#[derive(Debug, Default)]
pub(super) struct Pool {
    pub uses: u32,
    pub options: PoolOptions,
    pub pairs: BTreeMap<StreamId, BinId>,
    pub segments: usize,
}

impl Pools {
    #[inline]
    pub fn is_routing(&self) -> bool {
        !self.routings.is_empty()
    }

    /// Drops a released pool that has no segment left.
    pub fn drop_if_empty(&mut self, id: PoolId) {
        if self.private[&id].segments == 0 {
            self.spare_pairs
                .extend(self.private.remove(&id).into_iter().flat_map(|p| p.pairs.into_values()));
        }
    }
}

impl<S: Stats> Fast<S> {
    pub(super) fn change_pool(&mut self, id: PoolId, op: PoolOp) {
        let (rules, pools) = (self.tuning.rules, &mut self.pools);
        let pool = pools.private.entry(id).or_default();
        match op {
            PoolOp::Retain(PoolOptions { no_split, use_on_oom }) => {
                pool.uses += 1;
                if rules.pool_options && (no_split || use_on_oom) {
                    pool.options.no_split |= no_split;
                    pool.options.use_on_oom |= use_on_oom;
                    self.retune_bins();
                }
                return;
            }
            PoolOp::Release => return pool.uses -= 1,
            PoolOp::Open { capture } => {
                pool.uses += 1;
                let place = if rules.oldest_routing_wins { pools.routings.len() } else { 0 };
                pools.routings.insert(place, (id, capture));
            }
            PoolOp::Close => pools.routings.retain(|(pool, _)| *pool != id),
        }
        pools.capturing = pools.routings.iter().any(|(_, capture)| capture.is_some());
        pools.suspended = pools.capturing || pools.is_routing() && !rules.only_captures_suspend;
        self.reconsider_plain();
    }

    /// The pair of bins that a request on `stream` goes to.
    #[inline]
    pub(super) fn route(&mut self, stream: StreamId) -> BinId {
        match self.default_bins.get(stream.0 as usize) {
            Some(&pair) if pair != BinId::NONE && !self.pools.is_routing() => pair,
            _ => {
                let takes = |capture: &Option<StreamId>| capture.unwrap_or(stream) == stream;
                let routing = self.pools.routings.iter().find(|(_, capture)| takes(capture));
                self.pair(routing.map_or(PoolId::DEFAULT, |(pool, _)| *pool), stream)
            }
        }
    }

    /// The pair of bins of an owner and a stream, made on first use.
    #[inline(never)]
    pub(super) fn pair(&mut self, owner: PoolId, stream: StreamId) -> BinId {
        let slot = if owner == PoolId::DEFAULT {
            let index = stream.0 as usize;
            self.default_bins.resize(self.default_bins.len().max(index + 1), BinId::NONE);
            &mut self.default_bins[index]
        } else {
            self.pools.private.entry(owner).or_default().pairs.entry(stream).or_insert(BinId::NONE)
        };
        if *slot != BinId::NONE {
            return *slot;
        }
        let pair = self.pools.spare_pairs.pop().unwrap_or(BinId(self.bins.len() as u32));
        *slot = pair;
        for kind in [Kind::Small, Kind::Large] {
            let home = Home { owner, kind, stream };
            let bin = Bin::new(home, self.least_spare(home));
            match self.bins.get_mut(pair.for_kind(kind).index()) {
                Some(spare) => *spare = bin,
                None => self.bins.push(bin),
            }
        }
        pair
    }

    /// The bins of one pool, by stream.
    pub(super) fn bins_of(&self, owner: PoolId, kind: Kind) -> impl Iterator<Item = BinId> {
        let default =
            (owner == PoolId::DEFAULT).then_some(&self.default_bins).into_iter().flatten();
        let private = self.pools.private.get(&owner).into_iter().flat_map(|p| p.pairs.values());
        default.chain(private).filter(|pair| **pair != BinId::NONE).map(move |p| p.for_kind(kind))
    }

    fn least_spare(&self, home: Home) -> u64 {
        match self.pools.private.get(&home.owner) {
            Some(pool) if pool.options.no_split => u64::MAX,
            _ => self.tuning.least_spare(home.kind),
        }
    }

    /// To be called when a setting or a pool's options change.
    pub(super) fn retune_bins(&mut self) {
        for index in 0..self.bins.len() {
            self.bins[index].least_spare = self.least_spare(self.bins[index].home);
        }
    }
}
