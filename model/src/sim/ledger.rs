//! Who holds each GPU's physical pages.
//!
//! Other processes, libraries and peers are entries here and nothing more.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::DeviceSpec;
use crate::{Bytes, DriverError, MemoryInfo, ProcessUse};

/// The pid under which an MPS server is listed.
const MPS_SERVER: u32 = 1;

/// Someone other than the allocator who holds memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Holder {
    /// A library in this process, such as NCCL.
    Library,
    /// Another process on this GPU. It pays for a context while it holds anything.
    Process(u32),
    /// Pages of one GPU that this process maps into another. The owner is charged.
    Peer {
        /// The GPU that the pages are on.
        owner: u32,
        /// The GPU that maps them.
        mapper: u32,
    },
}

/// The memory of every GPU, by holder.
#[derive(Debug)]
pub struct Ledger {
    spec: DeviceSpec,
    allocator: Bytes,
    holders: BTreeMap<Holder, Bytes>,
    /// What the holders take from the allocator's own GPU.
    taken_here: Bytes,
}

/// What `nvidia-smi` shows of one GPU.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct GpuUse {
    /// `memory.total`.
    pub total: Bytes,
    /// `memory.reserved`: the driver's own.
    pub reserved: Bytes,
    /// `memory.used`.
    pub used: Bytes,
    /// `memory.free`.
    pub free: Bytes,
    /// The compute processes.
    pub processes: Vec<ProcessUse>,
}

impl Ledger {
    pub(super) fn new(spec: &DeviceSpec) -> Ledger {
        let (allocator, holders, taken_here) = Default::default();
        Ledger { spec: spec.clone(), allocator, holders, taken_here }
    }

    /// The device as it was before the first op.
    pub fn spec(&self) -> &DeviceSpec {
        &self.spec
    }

    /// What nobody holds on the allocator's GPU.
    pub fn free(&self) -> Bytes {
        self.spec.capacity - self.taken_here - self.allocator
    }

    /// What the allocator holds, in whole pages.
    pub fn allocator(&self) -> Bytes {
        self.allocator
    }

    pub(super) fn charge(&mut self, size: Bytes) -> Result<(), DriverError> {
        if size > self.free() {
            return Err(DriverError::OutOfMemory);
        }
        self.allocator += size;
        Ok(())
    }

    pub(super) fn refund(&mut self, size: Bytes) {
        self.allocator -= size;
    }

    /// Makes `holder` hold `size` bytes in all, if its GPU has room. Zero gives everything back.
    pub fn set(&mut self, holder: Holder, size: Bytes) -> Result<(), DriverError> {
        let gpu = self.gpu_of(holder);
        let before = self.holders.get(&holder).copied().unwrap_or_default();
        let room = before + if gpu == self.spec.gpu { self.free() } else { self.card(gpu).free };
        let pays_for_context = matches!(holder, Holder::Process(_)) && !self.spec.mps;
        let after = match size.min(room + Bytes(1)).up(self.spec.page) {
            size if size > Bytes::ZERO && pays_for_context => size + self.spec.context,
            size => size,
        };
        if after > room {
            return Err(DriverError::OutOfMemory);
        }
        match after {
            Bytes::ZERO => self.holders.remove(&holder),
            _ => self.holders.insert(holder, after),
        };
        if gpu == self.spec.gpu {
            self.taken_here = self.taken_here - before + after;
        }
        Ok(())
    }

    fn gpu_of(&self, holder: Holder) -> u32 {
        match holder {
            Holder::Peer { owner, .. } => owner,
            Holder::Library | Holder::Process(_) => self.spec.gpu,
        }
    }

    /// The allocator's GPU and those that own peer mappings, in order.
    pub fn cards(&self) -> Vec<u32> {
        let owners = self.holders.keys().map(|&holder| self.gpu_of(holder));
        let cards: std::collections::BTreeSet<_> = owners.chain([self.spec.gpu]).collect();
        cards.into_iter().collect()
    }

    /// What `nvidia-smi` would show of a GPU.
    pub fn card(&self, gpu: u32) -> GpuUse {
        let allocator = if gpu == self.spec.gpu { self.allocator } else { Bytes::ZERO };
        let mut processes = vec![ProcessUse { pid: None, used: self.spec.context + allocator }];
        for (&holder, &used) in self.holders.iter().filter(|(h, _)| self.gpu_of(**h) == gpu) {
            match holder {
                Holder::Process(pid) => processes.push(ProcessUse { pid: Some(pid), used }),
                Holder::Library | Holder::Peer { .. } => processes[0].used += used,
            }
        }
        let used = processes.iter().map(|process| process.used).sum();
        if self.spec.mps {
            processes = vec![ProcessUse { pid: Some(MPS_SERVER), used }];
        }
        let (total, reserved) = (self.spec.total(), self.spec.reserve);
        GpuUse { total: total + reserved, reserved, used, free: total - used, processes }
    }

    /// What the driver and NVML report of the allocator's GPU.
    pub fn memory_info(&self) -> MemoryInfo {
        let GpuUse { free, processes, .. } = self.card(self.spec.gpu);
        MemoryInfo { gpu: self.spec.gpu, total: self.spec.total(), free, processes }
    }
}
