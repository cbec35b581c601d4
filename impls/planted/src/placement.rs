//! A hit: rounding a request, finding its block, and splitting that.

use allocheck_model::{
    Address, Allocation, BlockState, Bytes, GIB, Home, Kind, MIB, PoolId, Request,
};

use crate::blocks::Block;
use crate::{Bug, Planted};

/// A request once it is rounded and routed.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Need {
    pub size: u64,
    pub alignment: u64,
    pub home: Home,
}

impl Need {
    /// The size of a block that holds it wherever that block starts.
    pub fn padded(self) -> u64 {
        self.size + self.alignment.saturating_sub(512)
    }

    fn skipped_at(self, address: u64) -> u64 {
        address.next_multiple_of(self.alignment) - address
    }
}

impl Planted {
    /// `None` if the request is too large to try.
    pub(crate) fn need(&self, request: Request) -> Option<Need> {
        let asked = match self.bug {
            Bug::RequestTruncated => u64::from(request.size.0 as u32).max(1),
            Bug::RoundingWraps if request.size.0.checked_add(511).is_none() => 1,
            _ => request.size.0,
        };
        let size = (asked < Request::TOO_LARGE.0).then(|| self.round(asked))?;
        let is_small = if self.has(Bug::SmallEndsEarly) { size < MIB } else { size <= MIB };
        let kind = if is_small { Kind::Small } else { Kind::Large };
        let alignment = if self.has(Bug::IgnoresAlignment) { 1 } else { request.alignment.max(1) };
        let home = Home { owner: self.route(request.stream), kind, stream: request.stream };
        Some(Need { size, alignment: alignment.into(), home })
    }

    fn round(&self, size: u64) -> u64 {
        let power = size.ilog2();
        let step = match self.settings.divisions[power.clamp(20, 35) as usize - 20] {
            1 if size > 512 && self.has(Bug::OneDivisionSkipsRounding) => 1,
            2 if self.has(Bug::TwoDivisionsIgnored) => 512,
            divisions @ 2.. if size > divisions.saturating_mul(512) => (1 << power) / divisions,
            _ => 512,
        };
        size.next_multiple_of(step)
    }

    /// The cached block that serves a request.
    pub(crate) fn lookup(&mut self, need: Need) -> Option<u64> {
        let is_collected = (need.home.owner, need.home.kind) == (PoolId::DEFAULT, Kind::Large);
        self.blocks.clock += u64::from(is_collected);
        let best = self.best_fit(need).or_else(|| {
            let large = Need { home: Home { kind: Kind::Large, ..need.home }, ..need };
            self.has(Bug::SmallFallsBackToLarge).then(|| self.best_fit(large))?
        })?;
        (!self.is_too_big(self.blocks.at(best).size, need.size)).then_some(best)
    }

    fn best_fit(&self, need: Need) -> Option<u64> {
        let size_at = |address| self.blocks.at(address).size;
        let mut fitting = self.blocks.fitting(need.home, need.size).filter(|&address| {
            let skipped = need.skipped_at(address);
            skipped == 0 || skipped + need.size <= size_at(address)
        });
        let mut best = fitting.next()?;
        if self.has(Bug::TiesGoToHighest) {
            return fitting
                .take_while(|&next| size_at(next) == size_at(best))
                .last()
                .or(Some(best));
        }
        while self.settings.expandable
            && let Some(next) = fitting.next().filter(|&next| self.reach(next) < self.reach(best))
        {
            best = next;
        }
        Some(best)
    }

    fn is_too_big(&self, block: u64, size: u64) -> bool {
        let max_split = self.settings.max_split.0;
        match self.bug {
            Bug::OversizeAtThreshold if size < max_split => block > max_split,
            _ if size < max_split => block >= max_split,
            Bug::NonSplitRoundingIgnored => block >= size + 20 * MIB,
            _ => block.saturating_sub(size) >= self.settings.max_non_split_rounding.0,
        }
    }

    fn splits(&self, block: &Block, size: u64) -> bool {
        let spare = block.size.saturating_sub(size);
        let no_split = self.pools.options(block.home.owner).no_split;
        match self.bug {
            _ if no_split && !self.has(Bug::NoSplitIgnored) => false,
            Bug::HugeBlockNotSplit if block.size >= GIB => false,
            _ if block.home.kind == Kind::Small || self.settings.expandable => spare >= 512,
            _ if size >= self.settings.max_split.0 => false,
            Bug::SplitsAtThreshold => spare >= MIB,
            _ => spare > MIB,
        }
    }

    /// Makes a request's part of a free block live, and counts it.
    pub(crate) fn hand_out(&mut self, start: u64, need: Need, requested: u64) -> Allocation {
        let address = start + need.skipped_at(start);
        self.blocks.split(start, address - start);
        if self.splits(&self.blocks.at(address), need.size) {
            self.blocks.split(address, need.size);
        }
        let block = self.blocks.take(address);
        let size = block.size.max(need.size);
        self.blocks.put(address, Block { size, state: BlockState::Live, requested, ..block });

        self.totals.requested += requested as i64;
        self.totals.allocated += size as i64;
        self.totals.active +=
            if self.has(Bug::ActiveMissesUnsplitEnd) { need.size } else { size } as i64;
        match self.has(Bug::StaleLength) && block.requested > 0 {
            true => Allocation::new(Address(address), Bytes(block.requested), 0),
            false => Allocation::new(Address(address), Bytes(size), 0),
        }
    }
}
