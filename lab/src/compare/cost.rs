//! What driver calls take: the medians of 40 calls each on an idle NVIDIA H200 with driver 580.

use std::collections::BTreeMap;
use std::time::Duration;

use allocheck_model::{Action, Bytes, Kind, MIB, Policy};

const MIBS: [f64; 4] = [2.0, 20.0, 128.0, 1024.0];

// Microseconds at each of those sizes.
const MEM_ALLOC: [f64; 4] = [65.3, 65.2, 64.0, 162.7];
const MEM_FREE: [f64; 4] = [50.6, 62.9, 126.8, 698.7];
const CREATE: [f64; 4] = [13.6, 16.9, 15.7, 36.5];
const MAP: [f64; 4] = [1.4, 1.6, 1.6, 1.7];
const SET_ACCESS: [f64; 4] = [34.5, 37.4, 36.5, 78.7];
const UNMAP: [f64; 4] = [28.1, 24.0, 25.7, 41.0];
const RELEASE: [f64; 4] = [17.6, 30.8, 93.2, 532.2];

/// On a straight line between the measured sizes, and along the last one beyond them.
fn micros(call: [f64; 4], size: Bytes) -> f64 {
    let mibs = (size.0 as f64 / MIB as f64).max(MIBS[0]);
    let low = MIBS[1..3].partition_point(|measured| *measured < mibs);
    call[low] + (call[low + 1] - call[low]) * (mibs - MIBS[low]) / (MIBS[low + 1] - MIBS[low])
}

/// The time of a run's calls. Each page of a mapping has a handle of its own.
pub(super) fn of(calls: &BTreeMap<(Action, Bytes), u64>, policy: Option<&Policy>) -> Duration {
    let large_page = policy.map(|policy| policy.mapping_page(Kind::Large));
    let one = |action, size: Bytes| {
        let page = large_page.filter(|page| size.down(*page) == size).unwrap_or(Policy::SMALL_PAGE);
        let pages = size.0.div_ceil(page.0) as f64;
        match action {
            Action::SegmentAlloc => micros(MEM_ALLOC, size),
            Action::SegmentFree => micros(MEM_FREE, size),
            Action::SegmentMap => {
                pages * (micros(CREATE, page) + micros(MAP, page)) + micros(SET_ACCESS, size)
            }
            _ => pages * (micros(UNMAP, page) + micros(RELEASE, page)),
        }
    };
    let total = calls.iter().map(|(&(action, size), &count)| one(action, size) * count as f64);
    Duration::try_from_secs_f64(total.fold(0.0, |sum, time| sum + time) / 1e6)
        .unwrap_or(Duration::MAX)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn calls_cost_what_was_measured() {
        for (action, mibs, expected) in [
            (Action::SegmentAlloc, 1, 65.3),
            (Action::SegmentFree, 128, 126.8),
            (Action::SegmentFree, 74, (62.9 + 126.8) / 2.0),
            (Action::SegmentFree, 1920, 698.7 + 571.9),
            (Action::SegmentMap, 20, 16.9 + 1.6 + 37.4),
            (Action::SegmentUnmap, 6, 3.0 * (28.1 + 17.6)),
        ] {
            let calls = BTreeMap::from([((action, Bytes::mib(mibs)), 1000)]);
            let millis = of(&calls, Some(&Policy::default())).as_secs_f64() * 1e3;
            assert!((millis - expected).abs() < 1e-3, "{action} {mibs}: {millis}");
        }
    }
}
