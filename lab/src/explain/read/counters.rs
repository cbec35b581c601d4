//! The allocator's counters, from `memory_summary()` (R42) or `memory_stats()` (R35).

use std::sync::LazyLock;

use allocheck_model::Bytes;
use regex_lite::Regex;

use super::message::size;
use super::squeeze::pattern;

/// The counters that say where reserved bytes are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Counters {
    pub allocated: Bytes,
    pub reserved: Bytes,
    /// Blocks that are freed, but wait for another stream.
    pub pending: Bytes,
    /// PyTorch 1 does not count it.
    pub requested: Option<Bytes>,
    /// Free blocks that share an ordinary segment with one in use.
    pub inactive_split: Option<Bytes>,
    pub ooms: u64,
}

/// Each counter as a row of the summary, as a flat key, and as a nested one.
static GAUGES: LazyLock<[Regex; 5]> = LazyLock::new(|| {
    [
        ("allocatedmemory", "allocatedbytes"),
        ("activememory", "activebytes"),
        ("reservedmemory", "reservedbytes"),
        ("requestedmemory", "requestedbytes"),
        ("nonreleasablememory", "inactivesplitbytes"),
    ]
    .map(|(row, key)| {
        let summary = format!(r"{row}(?:all)?\|(\d+(?:\.\d+)?)([kmgtp]?i?b)\|");
        let other_fields = r"(?:(?:allocated|freed|peak)\d+)*";
        pattern(&format!(r"{summary}|{key}(?:\.all\.|all{other_fields})current(\d+)"))
    })
});

static OOMS: LazyLock<Regex> = LazyLock::new(|| pattern(r"(?:cudaooms|numooms|oomevents\|)(\d+)"));

impl Counters {
    /// The last counters in a squeezed text.
    pub fn last_in(squeezed: &str) -> Option<Counters> {
        let [allocated, active, reserved, requested, inactive_split] =
            GAUGES.each_ref().map(|gauge| {
                let found = gauge.captures_iter(squeezed).last()?;
                let unit = found.get(2).map_or("b", |unit| unit.as_str());
                size(found.get(1).or(found.get(3))?.as_str(), unit)
            });
        let ooms = OOMS.captures_iter(squeezed).last().and_then(|found| found[1].parse().ok());
        let (allocated, reserved, ooms) = (allocated?, reserved?, ooms.unwrap_or(0));
        let pending = active.unwrap_or_default().saturating_sub(allocated);
        Some(Counters { allocated, reserved, pending, requested, inactive_split, ooms })
    }
}
