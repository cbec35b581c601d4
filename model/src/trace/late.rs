//! When the bytes of a block that was used on other streams can be used again (R22-R24).

use rustc_hash::{FxHashMap, FxHashSet};

use super::{Op, Trace};
use crate::sim::StreamOp;
use crate::{AllocId, StreamId};

impl Trace {
    /// The indices of the ops as an allocator without `record_stream` must get them: the free of a
    /// block that other streams use waits for the first request after they finish, or for an
    /// `empty_cache`. One that never completes is left out. With no `use`, there is no such list.
    pub fn completion_order(&self) -> Option<Vec<usize>> {
        self.ops.iter().find(|op| matches!(op, Op::Use(..)))?;
        let mut order = Vec::with_capacity(self.ops.len());
        let mut late = Late { start_idle: self.setup.device.idle_streams, ..Late::default() };
        for (index, op) in self.ops.iter().enumerate() {
            match *op {
                Op::Alloc { id, request, .. } => {
                    late.own_streams.insert(id, request.stream);
                    order.append(&mut late.ready);
                }
                Op::EmptyCache(None) => {
                    late.ready.extend(late.unfinished.drain().map(|(free, _)| free));
                    late.ready.sort_unstable();
                    late.waiting.clear();
                    order.append(&mut late.ready);
                }
                Op::Use(id, stream) if late.own_streams.get(&id) != Some(&stream) => {
                    late.uses.entry(id).or_default().insert(stream);
                }
                Op::Free(id) if late.hold(id, index) => continue,
                Op::Stream(op, stream) => late.change_stream(op, stream),
                _ => {}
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
    own_streams: FxHashMap<AllocId, StreamId>,
    uses: FxHashMap<AllocId, FxHashSet<StreamId>>,
    waiting: FxHashMap<StreamId, Vec<usize>>,
    /// For each free that waits, for how many streams.
    unfinished: FxHashMap<usize, usize>,
    ready: Vec<usize>,
}

impl Late {
    /// Says whether the free completes later.
    fn hold(&mut self, id: AllocId, free: usize) -> bool {
        self.own_streams.remove(&id);
        let Some(mut streams) = self.uses.remove(&id) else { return false };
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
