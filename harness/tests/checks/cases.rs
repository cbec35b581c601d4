//! The generators look at the session as a case runs.

use allocheck_harness::generate::explore;
use allocheck_harness::model::{Bytes, Op};
use allocheck_harness::{Campaign, Plan};

use crate::liar::HONEST;

/// How often two ops in a row are as `wanted`, in some hundreds of short cases with no settings.
fn pairs_of_ops(wanted: impl Fn(&Op, &Op) -> bool) -> usize {
    let campaign = Campaign::default();
    let count = |tape: Vec<u64>| {
        let mut ops: Vec<Op> = Vec::new();
        let new = |setup: &_, _: &mut dyn allocheck_harness::model::Device| HONEST.allocator(setup);
        explore(&new, &Plan::default(), &tape, &mut ops).unwrap();
        ops.windows(2).filter(|pair| wanted(&pair[0], &pair[1])).count()
    };
    (0..600).map(|case| campaign.tape(case)).filter(|tape| tape.len() < 40).map(count).sum()
}

#[test]
fn a_request_may_fill_the_hole_beside_a_live_block_to_the_byte() {
    let fills = |first: &Op, second: &Op| match (first, second) {
        (Op::Alloc { request: first, .. }, Op::Alloc { request: second, .. }) => {
            let (first, second) = (first.size, second.size);
            // No round number or threshold comes to such a size.
            (2048..1 << 19).contains(&first.0)
                && second == Bytes::mib(2) - first.up(Bytes(512))
                && second.0 % 8192 != 0
        }
        _ => false,
    };
    assert!(pairs_of_ops(fills) > 0);
}

#[test]
fn an_open_pool_is_left() {
    let leaves = |first: &Op, second: &Op| matches!((first, second), (Op::Capture(opened, _), Op::Leave(left)) if opened == left);
    assert!(pairs_of_ops(leaves) > 0);
}
