//! A handle is checked whole, since the arena follows its links unchecked.

use allocheck_impls::{Basic, Fast, Handle};
use allocheck_model::sim::SimDevice;
use allocheck_model::{Allocation, Allocator, Bytes, Counter, GIB, MIB, Setup, StreamId};

fn two_blocks_of_different_bins() -> (Fast, SimDevice, [Allocation; 2]) {
    let setup = Setup::default();
    let (mut fast, mut device) = (Fast::<Basic>::new(&setup), SimDevice::new(&setup.device));
    let blocks =
        [512, 2 * MIB].map(|size| fast.allocate(&mut device, Bytes(size), StreamId(0)).unwrap());
    (fast, device, blocks)
}

/// One block's id with the other's bin, as a handle has whose block was freed and handed out again.
fn crossed([small, large]: [Allocation; 2]) -> Handle {
    let handle = small.handle & 0xffff_ffff | large.handle & !0xffff_ffff;
    Allocation::new(small.address, Bytes(512), handle).into()
}

#[test]
#[should_panic = "the handle names no live block"]
fn a_block_is_not_freed_into_another_bin() {
    let (mut fast, mut device, blocks) = two_blocks_of_different_bins();
    fast.release(&mut device, crossed(blocks));
}

#[test]
#[should_panic = "the handle names no live block"]
fn a_block_is_not_recorded_as_of_another_bin() {
    let (mut fast, _, blocks) = two_blocks_of_different_bins();
    fast.share(crossed(blocks), StreamId(1));
}

#[test]
fn a_request_is_remembered_however_much_larger_its_block_is() {
    let trace = "policy pytorch,roundup_power2_divisions:2\n";
    let setup = trace.parse::<allocheck_model::Trace>().unwrap().setup;
    let (mut fast, mut device) = (Fast::<Basic>::new(&setup), SimDevice::new(&setup.device));
    let block = fast.allocate(&mut device, Bytes(32 * GIB + 1), StreamId(0)).unwrap();
    assert_eq!(fast.counters().get(Counter::Allocated), Some(48 * GIB));
    fast.release(&mut device, block.into());
    assert_eq!(fast.counters().get(Counter::Requested), Some(0));
}
