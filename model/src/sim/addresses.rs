//! The process's address space: where the driver puts new ranges.

use std::collections::BTreeMap;

use super::AddressOrder;
use crate::{Address, Bytes, DriverError, Span};

const LOWEST: Address = Address(1 << 32);
const FIRST: Address = Address(0x7f00_0000_0000);
const HIGHEST: Address = Address(1 << 63);

#[derive(Debug)]
pub(super) struct AddressSpace {
    order: AddressOrder,
    page: Bytes,
    taken: BTreeMap<Address, Span>,
    /// Ranges go upwards from `top` and downwards from `bottom`.
    top: Address,
    bottom: Address,
    given_back: Vec<Address>,
    count: u64,
}

impl AddressSpace {
    pub fn new(order: AddressOrder, page: Bytes) -> AddressSpace {
        let (taken, given_back) = Default::default();
        AddressSpace { order, page, taken, top: FIRST, bottom: FIRST, given_back, count: 0 }
    }

    /// Takes `size` bytes, a multiple of the page size: at `wanted` if they are vacant there.
    pub fn take(&mut self, size: Bytes, wanted: Option<Address>) -> Result<Address, DriverError> {
        if let Some(address) = wanted.filter(|&address| self.take_at(address, size)) {
            return Ok(address);
        }
        let next = self.next(size).filter(|&address| self.take_at(address, size));
        next.or_else(|| self.take_any_gap(size)).ok_or(DriverError::OutOfMemory)
    }

    /// Takes the pages at `address` if they are vacant, and says whether they were.
    pub fn take_at(&mut self, address: Address, size: Bytes) -> bool {
        let span = Span::new(address, size);
        let vacant = address != Address::NULL
            && address.is_aligned(self.page)
            && span.end() <= HIGHEST
            && self.taken.range(..span.end()).next_back().is_none_or(|(_, s)| s.end() <= address);
        if vacant {
            self.taken.insert(address, Span::new(address, size.up(self.page)));
        }
        vacant
    }

    pub fn give_back(&mut self, address: Address) {
        self.taken.remove(&address);
        if self.order == AddressOrder::Reused {
            self.given_back.push(address);
        }
    }

    fn next(&mut self, size: Bytes) -> Option<Address> {
        self.count += 1;
        let irregular = self.count.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 61;
        let (upwards, gap) = match self.order {
            AddressOrder::Descending => (false, Bytes::ZERO),
            AddressOrder::Reused if !self.given_back.is_empty() => return self.given_back.pop(),
            AddressOrder::Ascending | AddressOrder::Reused => (true, Bytes::ZERO),
            AddressOrder::Scattered => (irregular & 1 == 1, self.page * (irregular / 2)),
        };
        if upwards {
            let span = Span::new(self.top + gap, size);
            self.top = Some(span.end()).filter(|end| *end <= HIGHEST)?;
            Some(span.address)
        } else {
            let address = (self.bottom - gap).0.checked_sub(size.0).map(Address);
            self.bottom = address.filter(|address| *address >= LOWEST)?;
            Some(self.bottom)
        }
    }

    /// When the next place is taken or the space has run out: starts afresh above all that is
    /// taken, or failing that in the lowest gap.
    fn take_any_gap(&mut self, size: Bytes) -> Option<Address> {
        let highest = self.taken.values().next_back().map_or(FIRST, |span| span.end());
        let headroom = Bytes(1 << 50);
        if self.order == AddressOrder::Descending && self.take_at(highest + headroom, size) {
            self.bottom = highest + headroom;
            return Some(self.bottom);
        }
        if self.take_at(highest, size) {
            self.top = highest + size;
            return Some(highest);
        }
        let ends: Vec<_> = self.taken.values().map(|span| span.end()).collect();
        [LOWEST].into_iter().chain(ends).find(|&address| self.take_at(address, size))
    }
}
