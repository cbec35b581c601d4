//! A small, plain allocator with bugs that can be switched on.
//!
//! With [`Bug::None`] it follows `pytorch@2.11` under any settings that stay as they are. In a case
//! that claims no policy it also does what other allocators do and PyTorch does not: it honours
//! alignments, takes idle segments from other streams, and looks in its cache again after a flush.
//!
//! It is an allocator of its own so that neither the model nor the fast one carries a deliberate fault.

mod blocks;
mod bugs;
mod growth;
mod pages;
mod placement;
mod pools;
mod release;
mod streams;

use allocheck_harness::{InProcess, Plan};
use allocheck_model::policy::Settings;
use allocheck_model::{
    Address, AllocError, Allocation, Allocator, BlockState, Bytes, Counter, Counters, Device,
    Features, Policy, PoolId, PoolOp, Request, Segment, Setup, StreamId,
};

pub use bugs::Bug;

use blocks::Blocks;
use pools::Pools;
use streams::Streams;

/// The cases that it gets, whichever bug is on.
pub fn plan() -> Plan {
    Plan { unclaimed_too: true, ..Plan::claiming([Policy::default()]) }
}

impl Bug {
    /// The allocator with this bug, ready to be checked.
    pub fn subject(self) -> InProcess {
        InProcess::new(move |setup, _| Planted::new(self, setup))
    }
}

/// The allocator.
#[derive(Debug)]
pub struct Planted {
    bug: Bug,
    settings: Settings,
    /// Whether it keeps to PyTorch's rules.
    exact: bool,
    total: u64,
    limit: Option<u64>,
    blocks: Blocks,
    pools: Pools,
    streams: Streams,
    totals: Totals,
}

/// Signed, so that a bug that miscounts shows as a wrong counter in any build, and not as a panic.
#[derive(Debug, Default)]
struct Totals {
    requested: i64,
    allocated: i64,
    active: i64,
    reserved: i64,
    retries: i64,
    ooms: i64,
}

impl Planted {
    /// An empty allocator with one bug, under the setup's settings.
    pub fn new(bug: Bug, setup: &Setup) -> Planted {
        let settings = setup.policy.as_ref().map(|policy| policy.settings().clone());
        Planted::with_settings(bug, setup, settings.unwrap_or_default())
    }

    /// The same under settings that the setup does not tell, as a stranger's allocator has.
    pub fn with_settings(bug: Bug, setup: &Setup, settings: Settings) -> Planted {
        Planted {
            bug,
            settings,
            exact: setup.policy.is_some(),
            total: setup.device.total().0,
            limit: setup.effective_limit().map(|limit| limit.0),
            blocks: Blocks::new(bug),
            pools: Pools::default(),
            streams: Streams::default(),
            totals: Totals::default(),
        }
    }

    fn has(&self, bug: Bug) -> bool {
        self.bug == bug
    }

    /// Makes a freed block free.
    fn complete(&mut self, address: u64) {
        let Some(block) = self.blocks.get(address) else { return };
        self.totals.active -= block.size as i64;
        if !(block.state == BlockState::Pending && self.has(Bug::PendingStaysRequested)) {
            self.totals.requested -= block.requested as i64;
        }
        self.blocks.vacate(address, BlockState::Free);
    }
}

impl Allocator for Planted {
    fn alloc(
        &mut self,
        device: &mut dyn Device,
        request: Request,
    ) -> Result<Allocation, AllocError> {
        if request.size == Bytes::ZERO {
            return match self.has(Bug::EmptyRequestReachesDriver) {
                true => Ok(Allocation::at(device.malloc(request.size)?)),
                false => Ok(Allocation::NULL),
            };
        }
        let need = self.need(request).ok_or(AllocError::TooLarge)?;
        if !self.pools.is_routing() {
            self.poll_events(device);
        }
        if self.has(Bug::BlockTableFills) && self.blocks.len() >= 254 {
            return Err(self.fail(device, need));
        }
        match self.lookup(need).or_else(|| self.miss(device, need)) {
            Some(address) => Ok(self.hand_out(address, need, request.size.0)),
            None => Err(self.fail(device, need)),
        }
    }

    fn free(&mut self, device: &mut dyn Device, allocation: Allocation, _: Request) {
        let Address(address) = allocation.address;
        let Some(block) = self.blocks.get(address) else { return };
        self.totals.allocated -= block.size as i64;
        if !self.make_pending(device, address) {
            self.complete(address);
        }
    }

    fn features(&self) -> Features {
        let aligned_requests = !self.exact;
        Features { configure: false, adopt: false, aligned_requests, ..Features::CACHING }
    }

    fn record_stream(&mut self, _: &mut dyn Device, allocation: Allocation, stream: StreamId) {
        self.note_use(allocation.address.0, stream);
    }

    fn empty_cache(&mut self, device: &mut dyn Device, only: Option<PoolId>) {
        match only {
            None if !self.pools.is_routing() => {
                self.await_events(device, None);
                self.sweep_default_pools(device);
            }
            Some(pool) if self.pools.exists(pool) => self.await_events(device, only),
            _ => {}
        }
        self.sweep_released_pools(device, only);
    }

    fn pool(&mut self, _: &mut dyn Device, pool: PoolId, op: PoolOp) {
        self.change_pool(pool, op);
    }

    fn counters(&self) -> Counters {
        let Totals { requested, allocated, active, reserved, retries, ooms } = self.totals;
        Counters::default()
            .with(Counter::Requested, requested as u64)
            .with(Counter::Allocated, allocated as u64)
            .with(Counter::Active, active as u64)
            .with(Counter::Reserved, reserved as u64)
            .with(Counter::Retries, retries as u64)
            .with(Counter::Ooms, ooms as u64)
    }

    fn layout(&self) -> Option<Vec<Segment>> {
        Some(self.blocks.layout())
    }
}
