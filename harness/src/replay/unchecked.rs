//! A replay with no checks and no model, for the many what-ifs of a trusted allocator.

use allocheck_model::{Counter, Op};

use super::{Course, Replay};
use crate::{Executor, Usage};

impl Executor {
    /// Runs all the ops, and reports as a replay does, with nothing checked or compared.
    pub fn replay(mut self, ops: &[Op]) -> Replay {
        let course = Course::of_length(ops.len());
        let mut replay = Replay { has_figures: true, course, ..Replay::default() };
        replay.note_usage(0, Usage::default());
        for (moment, op) in (1..).zip(ops) {
            if let Err(error) = self.apply(op) {
                replay.note_oom(moment, &error);
            }
            replay.course.note_calls(&self.device.seen().calls);
            replay.note_usage(moment, self.usage());
        }
        replay.refused_claims = self.refused_claims();
        replay.course.retries = self.allocator.counters().get(Counter::Retries);
        replay.note_stats(self.allocator.memory_stats());
        replay.layout = self.layout();
        replay.live = self.live();
        replay
    }
}
