//! When the bytes of a block that was used on other streams can be used again (R22-R24).

use rustc_hash::{FxHashMap, FxHashSet};

use super::{DeviceChange, Op, Resolver, Setup, Slot, StartSegment, Step, Trace};
use crate::StreamId;
use crate::sim::StreamOp;

impl Trace {
    /// The indices of the ops as an allocator without `record_stream` must get them: the free of a
    /// block that other streams use waits for the first request after they finish, or for an
    /// `empty_cache`. One that never completes is left out. With no `use`, there is no such list.
    pub fn completion_order(&self) -> Option<Vec<usize>> {
        self.ops.iter().find(|op| matches!(op, Op::Use(..)))?;
        let mut order = Vec::with_capacity(self.ops.len());
        let mut late = Late { start_idle: self.setup.device.idle_streams, ..Late::default() };
        // The order is the same whatever the policy.
        let mut resolver = Resolver::for_reading(&Setup::default());
        for op in self.setup.start.iter().flat_map(StartSegment::requests) {
            if let Some(new) = resolver.resolve(&op).as_ref().and_then(Step::new_block) {
                new.slot.fill(&mut late.own_streams, new.request.stream);
            }
        }
        let mut held_back = FxHashSet::default();
        for (index, op) in self.ops.iter().enumerate() {
            match resolver.resolve(op) {
                Some(Step::Alloc(new) | Step::AllocInPool(new, _)) => {
                    new.slot.fill(&mut late.own_streams, new.request.stream);
                    order.append(&mut late.ready);
                }
                Some(Step::EmptyCache(None)) => {
                    late.ready.extend(late.unfinished.drain().map(|(free, _)| free));
                    late.ready.sort_unstable();
                    late.waiting.clear();
                    order.append(&mut late.ready);
                }
                Some(Step::Use(slot, stream)) if late.own_streams[slot.index()] != stream => {
                    late.uses.entry(slot).or_default().insert(stream);
                }
                Some(Step::Free(slot)) if late.hold(slot, index) => {
                    held_back.extend(op.id());
                    continue;
                }
                // To the allocator the block is still live, so a second free would apply.
                None if op.id().is_some_and(|id| held_back.contains(&id)) => continue,
                Some(Step::Device(DeviceChange::Stream(op, stream))) => {
                    late.change_stream(op, stream)
                }
                Some(
                    Step::Free(_)
                    | Step::Use(..)
                    | Step::EmptyCache(_)
                    | Step::Pool(_)
                    | Step::Configure(..)
                    | Step::Device(_),
                )
                | None => {}
            }
            order.push(index);
        }
        Some(order)
    }
}

/// Frees are known by the index of their op.
#[derive(Default)]
struct Late {
    start_idle: bool,
    idle: FxHashMap<StreamId, bool>,
    own_streams: Vec<StreamId>,
    uses: FxHashMap<Slot, FxHashSet<StreamId>>,
    waiting: FxHashMap<StreamId, Vec<usize>>,
    /// For each free that waits, for how many streams.
    unfinished: FxHashMap<usize, usize>,
    ready: Vec<usize>,
}

impl Late {
    /// Says whether the free completes later.
    fn hold(&mut self, slot: Slot, free: usize) -> bool {
        let Some(mut streams) = self.uses.remove(&slot) else { return false };
        streams.retain(|stream| !self.idle.get(stream).unwrap_or(&self.start_idle));
        match streams.len() {
            0 => self.ready.push(free),
            count => drop(self.unfinished.insert(free, count)),
        }
        streams.into_iter().for_each(|stream| self.waiting.entry(stream).or_default().push(free));
        true
    }

    fn change_stream(&mut self, op: StreamOp, stream: StreamId) {
        if op != StreamOp::Done {
            self.idle.insert(stream, op == StreamOp::Drain);
        }
        let finished = (op != StreamOp::Hold).then(|| self.waiting.remove(&stream)).flatten();
        for free in finished.into_iter().flatten() {
            let count = self.unfinished.entry(free).and_modify(|count| *count -= 1).or_default();
            if *count == 0 {
                self.unfinished.remove(&free);
                self.ready.push(free);
            }
        }
    }
}
