//! A snapshot does not say which streams a freed block waits for, only how long. So the blocks that
//! become free together are used on one stream that the job does not have, which finishes then (R54).

use std::collections::hash_map::Entry as Slot;

use allocheck_model::StreamId;
use rustc_hash::FxHashMap;

pub(super) struct SpareStreams {
    unused: std::ops::Range<u32>,
    pub idle: Vec<StreamId>,
    pub by_completion: FxHashMap<Option<usize>, StreamId>,
}

impl SpareStreams {
    pub fn above(highest: StreamId) -> SpareStreams {
        let (idle, by_completion) = Default::default();
        SpareStreams { unused: highest.0 + 1..StreamId::LIMIT, idle, by_completion }
    }

    /// The stream for a completion, and whether it was never used before.
    pub fn until(&mut self, completion: Option<usize>) -> Option<(StreamId, bool)> {
        match self.by_completion.entry(completion) {
            Slot::Occupied(stream) => Some((*stream.get(), false)),
            Slot::Vacant(slot) => {
                let is_new = self.idle.is_empty();
                let stream = self.idle.pop().or_else(|| self.unused.next().map(StreamId))?;
                Some((*slot.insert(stream), is_new))
            }
        }
    }
}
