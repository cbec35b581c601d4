//! The GPU's bytes, added up from whatever sources there are.

use allocheck_model::sim::DeviceSpec;
use allocheck_model::{BlockState, Bytes, GIB, PoolId, ProcessUse};
use serde::Serialize;

use super::moment::Moment;
use super::read::{Card, Counters, Figures, Smi};
use crate::waste::Waste;

/// What a context and the usual libraries may take without being to blame.
pub const ORDINARY_CONTEXT: Bytes = Bytes(2 * GIB);

/// No context is smaller.
const LEAST_CONTEXT: Bytes = Bytes::mib(100);

/// Who holds the GPU. A part that no source shows is `None`, and the rest do not overlap.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Account {
    /// Blocks in use; without their rounding, where that is known.
    pub tensors: Option<Bytes>,
    /// What those blocks have beyond their requests.
    pub rounding: Option<Bytes>,
    /// Free blocks that cannot go back to the driver.
    pub holes: Option<Bytes>,
    /// Free blocks that can.
    pub idle: Option<Bytes>,
    /// Free blocks that private pools keep.
    pub private_pools: Option<Bytes>,
    /// What this process holds outside PyTorch.
    pub outside_pytorch: Option<Bytes>,
    /// What other processes hold, listed or not.
    pub other_processes: Option<Bytes>,
    /// What is in use, and may belong to any part that is `None`.
    pub unattributed: Option<Bytes>,
    /// What the driver keeps, on top of the capacity.
    pub driver_reserve: Option<Bytes>,
    /// What nobody holds.
    pub free: Option<Bytes>,
    /// The other processes that are listed, the largest first.
    #[serde(skip)]
    pub others: Vec<ProcessUse>,
    /// The listed process that is taken to be the failing one.
    #[serde(skip)]
    pub own_pid: Option<u32>,
}

/// Whether two readings are of one size. A message rounds two figures to 0.01 GiB each.
pub fn agree(a: Bytes, b: Bytes) -> bool {
    a.0.abs_diff(b.0) <= a.max(b).0 / 100 + Bytes::mib(1).0
}

fn sum(processes: &[ProcessUse]) -> Bytes {
    processes.iter().fold(Bytes::ZERO, |sum, p| (sum + p.used).min(DeviceSpec::LARGEST))
}

impl Account {
    /// Adds up the figures. `moment` and `counters` refine them, and must be of the same state.
    pub(super) fn of(
        figures: &Figures,
        moment: Option<&Moment>,
        counters: Option<Counters>,
    ) -> Account {
        let mut account = Account { free: figures.free, ..Account::default() };
        if let Some(moment) = moment {
            let (ordinary, private): (Vec<_>, Vec<_>) =
                moment.layout.iter().cloned().partition(|s| s.home.owner == PoolId::DEFAULT);
            let free: Bytes = moment.layout.iter().map(|s| s.bytes(BlockState::Free)).sum();
            let reserved = moment.reserved() - private.iter().map(|s| s.span.size).sum();
            let waste = Waste::of(&ordinary, Bytes::ZERO, reserved, Some(&moment.policy));
            account.set_blocks(moment.reserved() - free, Some(moment.requested));
            (account.holes, account.idle) = (Some(waste.holes), Some(waste.idle));
            account.private_pools = Some(moment.private_free());
        } else if let Some(allocated) = figures.allocated {
            // A failure's flush has completed every pending block (R20).
            let counters =
                counters.filter(|c| c.pending == Bytes::ZERO || figures.requested.is_none());
            let allocated = allocated + counters.map_or(Bytes::ZERO, |c| c.pending);
            let in_use = allocated.saturating_sub(figures.private_pools.unwrap_or_default());
            let rounding =
                counters.and_then(|c| Some((c.allocated + c.pending).saturating_sub(c.requested?)));
            account.set_blocks(in_use, rounding.map(|rounding| in_use.saturating_sub(rounding)));
            account.private_pools = figures.private_pools;
            account.holes = figures.held().map(|held| held.saturating_sub(allocated));
            // A failure comes after a flush, which leaves only holes. Expandable ones go uncounted (R34).
            let split = counters.and_then(|c| c.inactive_split).filter(|size| size.0 > 0);
            if let (Some(cached), Some(split), None) = (account.holes, split, figures.requested) {
                account.holes = Some(split.min(cached));
                account.idle = Some(cached.saturating_sub(split));
            }
        }
        account
    }

    fn set_blocks(&mut self, in_use: Bytes, requested: Option<Bytes>) {
        self.tensors = Some(requested.map_or(in_use, |requested| requested.min(in_use)));
        self.rounding = requested.map(|requested| in_use.saturating_sub(requested));
    }

    /// The blocks in use.
    pub fn in_use(&self) -> Bytes {
        self.tensors.unwrap_or_default() + self.rounding.unwrap_or_default()
    }

    /// All that is known to be the allocator's.
    pub fn reserved(&self) -> Bytes {
        self.in_use() + [self.holes, self.idle, self.private_pools].into_iter().flatten().sum()
    }

    /// Shares out what the allocator does not hold among the `listed` processes.
    pub(super) fn share_out(&mut self, figures: &Figures, listed: &[ProcessUse]) {
        let used = figures.capacity.zip(figures.free).map(|(all, free)| all.saturating_sub(free));
        let mut others = listed.to_vec();
        others.sort_by_key(|process| std::cmp::Reverse(process.used));
        let own = figures.this_process.or_else(|| {
            let own = others.remove(self.find_own(&others, used)?);
            self.own_pid = own.pid;
            Some(own.used)
        });
        let reserved = self.reserved();
        let rest = |known: Bytes| used.map(|used| used.saturating_sub(known));
        match own {
            Some(own) => {
                let part = match self.holes {
                    Some(_) => &mut self.outside_pytorch,
                    None => &mut self.unattributed,
                };
                *part = Some(own.saturating_sub(reserved));
                self.other_processes = rest(own).max(Some(sum(&others)));
            }
            // Without the allocator's figures, any of them may be the failing one.
            None if self.tensors.is_none() || others.is_empty() => {
                self.unattributed = rest(reserved).or((!others.is_empty()).then(|| sum(&others)));
                others.clear();
            }
            None => {
                self.other_processes = Some(sum(&others));
                self.unattributed = rest(reserved + sum(&others));
            }
        }
        self.others = others;
    }

    /// In a container the failing process is listed under its host's id (R40). It is the smallest
    /// that can hold what PyTorch does, unless the list leaves room for it to be missing.
    fn find_own(&self, largest_first: &[ProcessUse], used: Option<Bytes>) -> Option<usize> {
        let reserved = self.tensors.map(|_| self.reserved())?;
        let index =
            largest_first.iter().rposition(|p| p.used > reserved || agree(p.used, reserved))?;
        let unlisted = used.unwrap_or_default().saturating_sub(sum(largest_first));
        let is_likely = largest_first[index].used <= reserved + ORDINARY_CONTEXT;
        (is_likely || unlisted < reserved + LEAST_CONTEXT).then_some(index)
    }

    /// The parts that are known, each with its name.
    pub fn parts(&self) -> Vec<(&'static str, Bytes)> {
        let parts = [
            (
                if self.rounding.is_some() { "tensors" } else { "tensors, with rounding" },
                self.tensors,
            ),
            ("rounding", self.rounding),
            (if self.idle.is_some() { "holes" } else { "holes and idle cache" }, self.holes),
            ("idle cache", self.idle),
            ("free in private pools", self.private_pools),
            ("this process outside PyTorch", self.outside_pytorch),
            (
                if self.others.is_empty() {
                    "other processes, unlisted"
                } else {
                    "other processes"
                },
                self.other_processes,
            ),
            ("in use, holder not shown", self.unattributed),
            ("the driver's reserve", self.driver_reserve),
            ("free", self.free),
        ];
        parts.into_iter().filter_map(|(name, size)| Some((name, size?))).collect()
    }

    /// The sum of the parts.
    pub fn total(&self) -> Bytes {
        self.parts().into_iter().map(|(_, size)| size).sum()
    }
}

impl Smi {
    /// The GPU that `figures` are of. A process numbers its GPUs in its own way, so it is the one
    /// whose free memory is nearest, if that is known, and only then the one with the index `gpu`.
    pub(super) fn gpu_of(&self, figures: &Figures, gpu: u32) -> Option<&Card> {
        let fits = |total: Bytes| figures.capacity.is_none_or(|c| total.0.abs_diff(c.0) < c.0 / 8);
        self.cards.iter().filter(|card| fits(card.total)).min_by_key(|card| {
            let distance = card.free_of(figures).zip(figures.free).map(|(a, b)| a.0.abs_diff(b.0));
            (distance, card.index != gpu)
        })
    }

    /// The processes on the GPU `gpu`, unless they hold more than it had in use, as those of several
    /// GPUs do.
    pub(super) fn processes_within(&self, figures: &Figures, gpu: u32) -> Option<Vec<ProcessUse>> {
        let on_gpu = self.processes.as_ref()?.iter().filter(|p| p.gpu.is_none_or(|own| own == gpu));
        let listed: Vec<_> = on_gpu.map(|process| process.holds).collect();
        let used = figures.capacity.map(|all| all.saturating_sub(figures.free.unwrap_or_default()));
        used.is_none_or(|used| sum(&listed) <= used + Bytes::mib(16) || agree(sum(&listed), used))
            .then_some(listed)
    }
}

impl Card {
    /// The boxed table leaves the driver's reserve out of what is used, and a message out of the capacity.
    fn free_of(&self, figures: &Figures) -> Option<Bytes> {
        self.free
            .or_else(|| Some(figures.capacity.unwrap_or(self.total).saturating_sub(self.used?)))
    }

    /// Fills in what `figures` lack, and gives the driver's reserve.
    pub(super) fn complete(&self, figures: &mut Figures) -> Option<Bytes> {
        let reserve = self.reserve.or(figures.capacity.map(|all| self.total.saturating_sub(all)));
        figures.capacity.get_or_insert(self.total.saturating_sub(reserve.unwrap_or_default()));
        figures.free = figures.free.or(self.free_of(figures));
        reserve
    }
}
