//! The driver's own stream-ordered pool, `cuMemAllocAsync`, as an allocator.

use std::ptr::null_mut;

use allocheck_model::{
    Address, AllocError, Allocation, Allocator, Bytes, Device, Features, Request, Setup,
};
use cudarc::driver::sys;
use rustc_hash::FxHashMap;

use crate::context::{check, driver};
use crate::{CudaDevice, NoGpu};

/// The GPU's default pool, which keeps what it has cached until it is dropped.
#[derive(Debug)]
pub struct DriverPool {
    card: CudaDevice,
    /// What its blocks may still add up to, since it takes no memory from the device that it is lent.
    room: Bytes,
    live: FxHashMap<Address, Request>,
}

impl DriverPool {
    /// The pool of this GPU, held to the setup's capacity.
    pub fn open(gpu: u32, setup: &Setup) -> Result<DriverPool, NoGpu> {
        let pool = DriverPool {
            card: CudaDevice::open(gpu)?,
            room: setup.device.capacity,
            live: FxHashMap::default(),
        };
        pool.keep_cached(u64::MAX);
        Ok(pool)
    }

    fn keep_cached(&self, mut bytes: u64) {
        let (context, mut pool) = (self.card.context, null_mut());
        let threshold = sys::CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD;
        // A GPU with no pool refuses every request later.
        if check(driver!(context, cuDeviceGetDefaultMemPool(&mut pool, context.device))).is_ok() {
            let _ =
                driver!(context, cuMemPoolSetAttribute(pool, threshold, (&raw mut bytes).cast()));
        }
    }

    fn give_back(&mut self, address: Address) {
        let Some(request) = self.live.remove(&address) else { return };
        let freed = self.card.stream(request.stream).and_then(|stream| {
            check(driver!(self.card.context, cuMemFreeAsync(address.0, stream)))
        });
        self.room += if freed.is_ok() { request.size } else { Bytes::ZERO };
    }
}

impl Allocator for DriverPool {
    fn alloc(&mut self, _: &mut dyn Device, request: Request) -> Result<Allocation, AllocError> {
        if request.size == Bytes::ZERO {
            return Ok(Allocation::NULL);
        }
        if request.size > self.room {
            return Err(AllocError::OUT_OF_MEMORY);
        }
        let (mut address, stream) = (Address::NULL, self.card.stream(request.stream)?);
        check(driver!(
            self.card.context,
            cuMemAllocAsync(&mut address.0, request.size.0 as usize, stream)
        ))?;
        self.room -= request.size;
        self.live.insert(address, request);
        Ok(Allocation::at(address))
    }

    fn free(&mut self, _: &mut dyn Device, block: Allocation, _: Request) {
        self.give_back(block.address);
    }

    fn features(&self) -> Features {
        Features { streams: true, own_memory: true, ..Features::default() }
    }
}

impl Drop for DriverPool {
    fn drop(&mut self) {
        self.live.clone().into_keys().for_each(|address| self.give_back(address));
        // The GPU's own drop waits for the streams, at which the pool returns all above this.
        self.keep_cached(0);
    }
}
