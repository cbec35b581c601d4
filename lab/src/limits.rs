//! How much a file may yield. Memory goes by items (lines, rows, events or entries) more than by
//! bytes, so both are bounded, and for a compressed file by its own size.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// The longest line of a text file, in bytes.
pub const LONGEST_LINE: u64 = 64 << 20;

/// The most items in any file. A snapshot of 500 MB has a fifth as many.
const MOST_ITEMS: u64 = 1 << 25;

/// What each byte of a compressed file may hold. Real ones hold under 1 item and 100 bytes.
const ITEMS_PER_BYTE: u64 = 8;
const BYTES_PER_BYTE: u64 = 500;

/// What any compressed file may hold on top of that.
const FREE_ITEMS: u64 = 1 << 21;
const FREE_BYTES: u64 = 64 << 20;

const UNPACK_IT: &str = "if it is sound, unpack it first";

/// The limits of one file. Those of a compressed one rise as it is read, since a pipe has no size.
#[derive(Clone, Debug, Default)]
pub struct Allowance {
    packed_bytes: Option<Arc<AtomicU64>>,
}

impl Allowance {
    pub fn of_compressed_file() -> Allowance {
        Allowance { packed_bytes: Some(Arc::default()) }
    }

    /// Counts compressed bytes that have been read.
    pub fn earn(&self, count: usize) {
        self.packed_bytes.iter().for_each(|bytes| _ = bytes.fetch_add(count as u64, Relaxed));
    }

    fn is_beyond(&self, total: u64, free: u64, per_byte: u64) -> bool {
        self.packed_bytes
            .as_ref()
            .is_some_and(|bytes| total > free + bytes.load(Relaxed) * per_byte)
    }

    /// Refuses a file that has unpacked to `total` bytes, if those are too many.
    pub fn admit_bytes(&self, total: u64) -> io::Result<()> {
        match self.is_beyond(total, FREE_BYTES, BYTES_PER_BYTE) {
            true => Err(io::Error::other(format!(
                "it unpacks to over {BYTES_PER_BYTE} times its size; {UNPACK_IT}"
            ))),
            false => Ok(()),
        }
    }

    /// The same for `total` items.
    #[inline]
    pub fn admit(&self, total: u64, items: &str) -> io::Result<()> {
        self.admit_parts(total, 1, items)
    }

    /// The same for smaller things, of which `per_item` count as one.
    #[inline]
    pub fn admit_parts(&self, total: u64, per_item: u64, parts: &str) -> io::Result<()> {
        let (most, per_byte) = (MOST_ITEMS * per_item, ITEMS_PER_BYTE * per_item);
        let cause = if total > most {
            format!("it has over {most} {parts}, which is the most that are read")
        } else if self.is_beyond(total, FREE_ITEMS * per_item, per_byte) {
            format!("it unpacks to over {per_byte} {parts} for each of its bytes; {UNPACK_IT}")
        } else {
            return Ok(());
        };
        Err(io::Error::other(cause))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_limit_admits_what_it_states_and_no_more() {
        for (packed, most) in
            [(None, 1 << 25), (Some(1000), (1 << 21) + 8000), (Some(1 << 30), 1 << 25)]
        {
            let allowance =
                packed.map_or_else(Allowance::default, |_| Allowance::of_compressed_file());
            allowance.earn(packed.unwrap_or(0));
            let admitted = [most, most + 1].map(|total| allowance.admit(total, "lines").is_ok());
            assert_eq!(admitted, [true, false], "{packed:?}");
        }
    }
}
