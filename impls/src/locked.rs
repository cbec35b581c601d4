//! The fast allocator under PyTorch's contract: freed by address, with all statistics, thread-safe.

use std::hash::BuildHasher;
use std::sync::Arc;

use allocheck_model::policy::Settings;
use allocheck_model::{
    Address, AllocError, Allocation, Allocator, Bytes, Counters, Device, Features, MemoryStats,
    PoolId, PoolOp, Request, Segment, Setup, StreamId,
};
use hashbrown::HashTable;
use rustc_hash::FxBuildHasher;

use crate::{Fast, Full, Guard, Handle, Lock};

/// An address that is not the start of a live block.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("invalid device pointer: {0}")]
pub struct InvalidPointer(pub Address);

/// The fast allocator with a table from addresses to handles.
#[derive(Debug)]
pub struct ByAddress {
    fast: Fast<Full>,
    handles: HashTable<(Address, Handle)>,
}

#[inline]
fn hash(address: Address) -> u64 {
    FxBuildHasher.hash_one(address)
}

impl ByAddress {
    /// An empty allocator, as [`Fast::new`] makes it.
    pub fn new(setup: &Setup) -> ByAddress {
        ByAddress { fast: Fast::new(setup), handles: HashTable::new() }
    }

    /// Hands out a block.
    #[inline(always)]
    pub fn allocate(
        &mut self,
        device: &mut dyn Device,
        size: Bytes,
        stream: StreamId,
    ) -> Result<Allocation, AllocError> {
        let allocation = self.fast.allocate(device, size, stream)?;
        Ok(self.remember(allocation))
    }

    #[inline(always)]
    fn remember(&mut self, allocation: Allocation) -> Allocation {
        if allocation.address != Address::NULL {
            // No two live blocks have one address, so there is nothing to look for first.
            let entry = (allocation.address, allocation.into());
            self.handles.insert_unique(hash(allocation.address), entry, |entry| hash(entry.0));
        }
        Allocation { handle: 0, ..allocation }
    }

    /// Takes back the block at `address`.
    #[inline(always)]
    pub fn release(
        &mut self,
        device: &mut dyn Device,
        address: Address,
    ) -> Result<(), InvalidPointer> {
        let handle = self.handles.find_entry(hash(address), |entry| entry.0 == address);
        let handle = handle.ok().map(|entry| entry.remove().0.1);
        self.fast.release(device, or_null(handle, address)?);
        Ok(())
    }

    /// Whether a live block starts at `address`.
    pub fn holds(&self, address: Address) -> bool {
        self.handle(address).is_some()
    }

    fn handle(&self, address: Address) -> Option<Handle> {
        self.handles.find(hash(address), |entry| entry.0 == address).map(|entry| entry.1)
    }

    /// Notes that the block at `address` is in use on `stream` too.
    pub fn share(&mut self, address: Address, stream: StreamId) -> Result<(), InvalidPointer> {
        self.fast.share(or_null(self.handle(address), address)?, stream);
        Ok(())
    }

    /// The allocator underneath, for all that needs no address.
    pub fn fast(&mut self) -> &mut Fast<Full> {
        &mut self.fast
    }
}

#[inline]
fn or_null(handle: Option<Handle>, address: Address) -> Result<Handle, InvalidPointer> {
    handle.or((address == Address::NULL).then_some(Handle::NULL)).ok_or(InvalidPointer(address))
}

/// [`ByAddress`] behind a lock, which every op takes.
/// A clone is the same allocator.
#[derive(Clone, Debug)]
pub struct Locked(Arc<Lock<ByAddress>>);

impl Locked {
    /// An empty allocator, as [`Fast::new`] makes it.
    pub fn new(setup: &Setup) -> Locked {
        Locked(Arc::new(Lock::new(ByAddress::new(setup))))
    }

    /// Waits for the lock.
    #[inline]
    pub fn lock(&self) -> Guard<'_, ByAddress> {
        self.0.lock().expect("no earlier op panicked with the lock held")
    }
}

impl Allocator for Locked {
    #[inline]
    fn alloc(
        &mut self,
        device: &mut dyn Device,
        request: Request,
    ) -> Result<Allocation, AllocError> {
        self.lock().allocate(device, request.size, request.stream)
    }

    #[inline]
    fn free(&mut self, device: &mut dyn Device, allocation: Allocation, _: Request) {
        self.lock().release(device, allocation.address).expect("only live blocks are freed");
    }

    fn features(&self) -> Features {
        self.lock().fast.features()
    }

    fn record_stream(&mut self, _: &mut dyn Device, allocation: Allocation, stream: StreamId) {
        self.lock().share(allocation.address, stream).expect("only live blocks are recorded");
    }

    fn empty_cache(&mut self, device: &mut dyn Device, only: Option<PoolId>) {
        self.lock().fast.flush(device, only);
    }

    fn pool(&mut self, device: &mut dyn Device, pool: PoolId, op: PoolOp) {
        self.lock().fast.pool(device, pool, op);
    }

    fn configure(&mut self, device: &mut dyn Device, conf: &str, settings: &Settings) {
        self.lock().fast.configure(device, conf, settings);
    }

    fn adopt(&mut self, segment: &Segment, requests: &[Bytes]) -> Vec<Allocation> {
        let mut inner = self.lock();
        let live = inner.fast.adopt(segment, requests);
        live.into_iter().map(|allocation| inner.remember(allocation)).collect()
    }

    fn counters(&self) -> Counters {
        self.lock().fast.counters()
    }

    fn layout(&self) -> Option<Vec<Segment>> {
        self.lock().fast.layout()
    }

    fn memory_stats(&self) -> Option<MemoryStats> {
        self.lock().fast.memory_stats()
    }

    fn for_another_thread(&self) -> Option<Box<dyn Allocator + Send>> {
        Some(Box::new(self.clone()))
    }
}
