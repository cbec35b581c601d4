//! How far a replay's peaks are from those that its trace has recorded.

use allocheck_model::trace::Expect;
use allocheck_model::{BlockState, Bytes, Counter, Setup};
use serde::{Deserialize, Serialize};

use super::Usage;

/// The highest of one size at the moments when it was recorded.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
struct Peak {
    recorded: Bytes,
    replayed: Bytes,
}

impl Peak {
    fn raise(peak: &mut Option<Peak>, recorded: Bytes, replayed: Bytes) {
        let peak = peak.get_or_insert_default();
        (peak.recorded, peak.replayed) = (peak.recorded.max(recorded), peak.replayed.max(replayed));
    }

    /// As a share of the recorded peak.
    fn error(self) -> f64 {
        self.recorded.0.abs_diff(self.replayed.0) as f64 / self.recorded.0.max(1) as f64
    }
}

/// The recorded and the replayed peaks of reserved and allocated memory.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct RecordedPeaks {
    reserved: Option<Peak>,
    allocated: Option<Peak>,
    /// What the starting layout and the recorded driver calls so far add up to.
    granted: Bytes,
    /// The most that the subject has held so far.
    most_held: Bytes,
}

impl From<&Setup> for RecordedPeaks {
    fn from(setup: &Setup) -> RecordedPeaks {
        let segments = setup.start.iter().map(|start| &start.segment);
        let mapped = segments.map(|s| s.span.size.saturating_sub(s.bytes(BlockState::Unmapped)).0);
        RecordedPeaks { granted: Bytes(mapped.fold(0, u64::saturating_add)), ..Default::default() }
    }
}

impl RecordedPeaks {
    /// Takes one expectation, with what was observed of it and the sizes at that moment.
    #[inline]
    pub(super) fn note(&mut self, expected: &Expect, got: Option<&Expect>, now: Usage) {
        self.most_held = self.most_held.max(now.reserved);
        match (expected, got) {
            (Expect::Driver(calls), _) => {
                for call in calls {
                    let size = call.span.size;
                    self.granted = if call.action.grows() {
                        Bytes(self.granted.0.saturating_add(size.0))
                    } else {
                        self.granted.saturating_sub(size)
                    };
                }
                Peak::raise(&mut self.reserved, self.granted, self.most_held);
            }
            (Expect::Counters(counters), _) => {
                if let Some(reserved) = counters.get(Counter::Reserved) {
                    Peak::raise(&mut self.reserved, Bytes(reserved), now.reserved);
                }
                if let Some(allocated) = counters.get(Counter::Allocated) {
                    Peak::raise(&mut self.allocated, Bytes(allocated), now.allocated);
                }
            }
            (Expect::Stat(key, recorded), Some(Expect::Stat(_, replayed))) => {
                let peak = match &**key {
                    "reserved_bytes.all.peak" => &mut self.reserved,
                    "allocated_bytes.all.peak" => &mut self.allocated,
                    _ => return,
                };
                Peak::raise(peak, Bytes(*recorded as u64), Bytes(*replayed as u64));
            }
            _ => {}
        }
    }

    /// The size whose peak is furthest from the recorded one: its name, both peaks, and the difference as
    /// a share of the recorded. Nothing if the trace records no size.
    pub fn furthest(&self) -> Option<(&'static str, [Bytes; 2], f64)> {
        let peaks = [("allocated", self.allocated), ("reserved", self.reserved)];
        let peaks = peaks.into_iter().filter_map(|(name, peak)| Some((name, peak?)));
        let (name, peak) = peaks.max_by(|a, b| a.1.error().total_cmp(&b.1.error()))?;
        Some((name, [peak.recorded, peak.replayed], peak.error()))
    }
}
