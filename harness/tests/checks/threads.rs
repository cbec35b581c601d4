//! A trace that is run from several threads.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use allocheck_harness::model::{Address, Allocation, Allocator, Device, Request};
use allocheck_harness::{Check, Reached, Run, Session};

use crate::liar::{Answer, trace};

/// Sends every request to the driver, and answers with the address under a mask.
#[derive(Clone)]
struct Direct {
    mask: u64,
    is_first: bool,
    freed_by_others: Arc<AtomicUsize>,
}

impl Allocator for Direct {
    fn alloc(&mut self, device: &mut dyn Device, request: Request) -> Answer {
        Ok(Allocation::at(Address(device.malloc(request.size)?.0 & self.mask)))
    }

    fn free(&mut self, device: &mut dyn Device, allocation: Allocation, _: Request) {
        self.freed_by_others.fetch_add(usize::from(!self.is_first), Relaxed);
        device.free(allocation.address).unwrap();
    }

    fn for_another_thread(&self) -> Option<Box<dyn Allocator + Send>> {
        Some(Box::new(Direct { is_first: false, ..self.clone() }))
    }
}

fn run(mask: u64, lines: &str) -> (Run, usize) {
    let direct = Direct { mask, is_first: true, freed_by_others: Arc::default() };
    let run =
        Session::run_threaded(&|_, _| Box::new(direct.clone()), &trace(lines), 2, &mut ()).unwrap();
    (run, direct.freed_by_others.load(Relaxed))
}

#[test]
fn every_op_is_run_and_a_free_waits_for_its_block() {
    let (run, freed) = run(!0, "library 79G; a = alloc 512; alloc 512; alloc 2G; free a");
    let reached = [Reached::Allocations, Reached::Ooms].map(|what| run.coverage.count(what));
    // One more op frees the block that is left.
    assert_eq!((run.violation, run.ops, reached, freed), (None, 5 + 1, [2, 1], 1));
}

#[test]
fn blocks_of_two_threads_may_not_overlap() {
    assert_eq!(run(!512, "alloc 512; alloc 512").0.violation.unwrap().check, Check::Overlap);
}
