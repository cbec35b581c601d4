//! What happened along the way of a replay.

use std::collections::BTreeMap;

use allocheck_model::{Action, Bytes, DriverCall};
use serde::{Deserialize, Serialize};

use super::Usage;

/// The most points that a timeline has.
const POINTS: usize = 400;

/// The course of a replay. Moments are counted in ops done.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Course {
    /// The moment with most requested, among those with most reserved.
    pub fullest: usize,
    /// The sizes at that moment.
    pub fullest_usage: Usage,
    /// The moment just after the first request that failed.
    pub first_oom: Option<usize>,
    /// The moment just after the last one.
    pub last_oom: Option<usize>,
    /// The highest sizes in each stretch of ops, from the start on.
    pub timeline: Vec<Usage>,
    /// How often the driver obtained or released memory of each size.
    pub calls: BTreeMap<(Action, Bytes), u64>,
    /// How often it refused.
    pub refusals: u64,
    /// How often the subject flushed its cache to try again, if it tells.
    pub retries: Option<u64>,
    /// A stretch has 2 to this power ops.
    stretch: u32,
}

impl Course {
    pub(super) fn of_length(ops: usize) -> Course {
        Course { stretch: (ops / POINTS + 1).next_power_of_two().ilog2(), ..Course::default() }
    }

    /// How many ops each point of the timeline stands for.
    pub fn ops_per_point(&self) -> usize {
        1 << self.stretch
    }

    #[inline]
    pub(super) fn note_usage(&mut self, moment: usize, now: Usage) {
        let fullness = |usage: Usage| (usage.reserved, usage.requested);
        if fullness(now) > fullness(self.fullest_usage) {
            (self.fullest, self.fullest_usage) = (moment, now);
        }
        match self.timeline.get_mut(moment >> self.stretch) {
            Some(point) => point.raise_to(now),
            None => self.timeline.resize((moment >> self.stretch) + 1, now),
        }
    }

    #[inline]
    pub(super) fn note_calls(&mut self, calls: &[DriverCall]) {
        for call in calls {
            if call.action.is_recorded() {
                *self.calls.entry((call.action, call.span.size)).or_default() += 1;
            }
            self.refusals += u64::from(call.action == Action::Refused);
        }
    }

    pub(super) fn note_oom(&mut self, moment: usize) {
        self.first_oom.get_or_insert(moment);
        self.last_oom = Some(moment);
    }
}
