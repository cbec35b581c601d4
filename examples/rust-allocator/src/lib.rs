//! A sub-allocator over one range, checked from its own `cargo test`.

use std::collections::BTreeMap;

use allocheck_harness::model::{
    Address, AllocError, Allocation, Allocator, Bytes, Device, Request,
};

const STEP: u64 = 256;

/// First fit, with free neighbours merged.
pub struct FirstFit {
    /// The length of each free range, by its start.
    free: BTreeMap<u64, u64>,
    /// The fault: a freed range merges with the next free one, whatever lies between.
    merges_blindly: bool,
}

impl FirstFit {
    /// An allocator over a range that it takes from the device now.
    pub fn new(device: &mut dyn Device, merges_blindly: bool) -> FirstFit {
        let size = device.memory_info().free.down(Bytes::mib(2));
        let range = (size.0 > 0).then(|| device.malloc(size).ok()).flatten();
        FirstFit {
            free: range.map(|start| (start.0, size.0)).into_iter().collect(),
            merges_blindly,
        }
    }
}

impl Allocator for FirstFit {
    fn alloc(&mut self, _: &mut dyn Device, request: Request) -> Result<Allocation, AllocError> {
        let size =
            request.size.0.max(1).checked_next_multiple_of(STEP).ok_or(AllocError::TooLarge)?;
        let fit = self.free.iter().find(|(_, length)| **length >= size);
        let (&start, &length) = fit.ok_or(AllocError::OUT_OF_MEMORY)?;
        self.free.remove(&start);
        self.free.extend((length > size).then(|| (start + size, length - size)));
        Ok(Allocation::new(Address(start), Bytes(size), size))
    }

    fn free(&mut self, _: &mut dyn Device, block: Allocation, _: Request) {
        let (start, mut length) = (block.address.0, block.handle);
        let next = self.free.range(start..).next().map(|(next, _)| *next);
        if let Some(next) = next.filter(|next| *next == start + length || self.merges_blindly) {
            length += self.free.remove(&next).unwrap_or(0);
        }
        match self.free.range_mut(..start).next_back() {
            Some((below, its_length)) if below + *its_length == start => *its_length += length,
            _ => _ = self.free.insert(start, length),
        }
    }
}

#[cfg(test)]
mod tests {
    use allocheck_harness::{Campaign, InProcess};

    use super::FirstFit;

    #[test]
    fn first_fit_is_correct() {
        allocheck_harness::assert_correct(|_, device| FirstFit::new(device, false));
    }

    #[test]
    #[ignore = "runs 150,000 cases"]
    fn first_fit_is_correct_under_other_seeds() {
        let subject = InProcess::new(|_, device| FirstFit::new(device, false));
        for seed in 1..=5 {
            Campaign { seed, ..Campaign::default() }.run(&subject).unwrap().assert_passed();
        }
    }

    #[test]
    #[should_panic = "No byte belongs to two live blocks"]
    fn merging_blindly_is_caught() {
        allocheck_harness::assert_correct(|_, device| FirstFit::new(device, true));
    }
}
