//! The one place where a step becomes calls of an [`Allocator`].

use allocheck_model::trace::{PoolCalls, Slot, Step};
use allocheck_model::{AllocError, Allocation, Allocator, Device, Request};

/// What an allocator says to a request.
pub type Response = Result<Allocation, AllocError>;

/// The program's side of an allocator: it keeps the blocks that it was given, to hand them back.
#[derive(Debug, Default)]
pub struct Caller {
    blocks: Vec<(Allocation, Request)>,
}

impl Caller {
    /// Makes a step's calls. A request has a response.
    #[inline(always)]
    pub fn call(
        &mut self,
        allocator: &mut dyn Allocator,
        device: &mut dyn Device,
        step: &Step,
    ) -> Option<Response> {
        match step {
            Step::Alloc(new) => {
                let response = allocator.alloc(device, new.request);
                if let Ok(block) = response {
                    self.keep(new.slot, block, new.request);
                }
                return Some(response);
            }
            Step::AllocInPool(new, around) => {
                return self.call_in_pool(allocator, device, &Step::Alloc(*new), around);
            }
            Step::Free(slot) => {
                let (block, request) = self.block(*slot);
                allocator.free(device, block, request);
            }
            Step::Use(slot, stream) => {
                allocator.record_stream(device, self.block(*slot).0, *stream)
            }
            Step::EmptyCache(only) => allocator.empty_cache(device, *only),
            Step::Pool(calls) => change_pool(allocator, device, calls),
            Step::Configure(conf, policy) => allocator.configure(device, conf, policy.settings()),
            Step::Device(_) => {}
        }
        None
    }

    #[inline(never)]
    fn call_in_pool(
        &mut self,
        allocator: &mut dyn Allocator,
        device: &mut dyn Device,
        step: &Step,
        [enter, leave]: &[PoolCalls; 2],
    ) -> Option<Response> {
        change_pool(allocator, device, enter);
        let response = self.call(allocator, device, step);
        change_pool(allocator, device, leave);
        response
    }

    /// Keeps a block, such as one of a starting layout.
    #[inline(always)]
    pub(crate) fn keep(&mut self, slot: Slot, block: Allocation, request: Request) {
        slot.fill(&mut self.blocks, (block, request));
    }

    #[inline(always)]
    pub(crate) fn block(&self, slot: Slot) -> (Allocation, Request) {
        self.blocks[slot.index()]
    }
}

fn change_pool(allocator: &mut dyn Allocator, device: &mut dyn Device, calls: &PoolCalls) {
    calls.iter().for_each(|call| allocator.pool(device, calls.pool, call));
}
