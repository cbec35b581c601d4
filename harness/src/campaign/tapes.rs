//! The tape of each case, which depends only on the seed and the case's number.

use proptest::strategy::{Strategy, ValueTree};
use proptest::test_runner::{Config, RngAlgorithm, TestRng, TestRunner};

use super::Campaign;
use crate::generate;

impl Campaign<'_> {
    /// The tape of one case.
    pub fn tape(&self, case: u64) -> Vec<u64> {
        self.tape_tree(case).current()
    }

    /// Most cases are short, since most faults are; most ops are in the longer ones.
    pub(super) fn tape_tree(&self, case: u64) -> impl ValueTree<Value = Vec<u64>> + use<> {
        let ops = match case {
            _ if case % 10_007 == 1_500 => 250_000..300_000,
            _ if case % 23 == 22 => 400..4_000,
            _ if case % 3 == 2 => 33..400,
            _ => 4..33,
        };
        let mut seed = [0; 16];
        let halves = [mix(self.seed ^ mix(case)), mix(!case ^ mix(self.seed))];
        seed.copy_from_slice(halves.map(u64::to_le_bytes).as_flattened());
        let rng = TestRng::from_seed(RngAlgorithm::XorShift, &seed);
        let config = Config { failure_persistence: None, ..Config::default() };
        let tree = generate::tapes(ops).new_tree(&mut TestRunner::new_with_rng(config, rng));
        tree.expect("a tape is never rejected")
    }
}

/// Spreads the bits of a number, so that neighbouring seeds and cases share nothing.
fn mix(number: u64) -> u64 {
    let product = u128::from(number ^ 0x243f_6a88_85a3_08d3) * 0x9e37_79b9_7f4a_7c15;
    let folded = (product >> 64) as u64 ^ product as u64;
    (folded ^ folded >> 32).wrapping_mul(0xd6e8_feb8_6659_fd93)
}
