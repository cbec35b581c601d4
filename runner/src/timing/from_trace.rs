//! A trace as steps that can be timed, with its own setup and every one of its ops.

use std::collections::BTreeSet;

use allocheck_model::sim::StreamOp;
use allocheck_model::{AllocId, Op, PoolId, Request, Trace};
use rustc_hash::FxHashMap;

use super::workload::{FromTrace, PASS, Verb};
use super::{Step, Workload};

/// A trace is repeated until it has about this many steps.
const LONG_ENOUGH: usize = PASS / 4;

#[derive(Default)]
struct Lowering {
    steps: Vec<Step>,
    others: Vec<Op>,
    live: FxHashMap<AllocId, Step>,
    spare_slots: Vec<u32>,
    slots: u32,
}

impl Lowering {
    fn add(&mut self, op: Op) {
        match op {
            Op::Alloc { id, request, .. } if request.size.0 == 0 || self.live.contains_key(&id) => {
            }
            Op::Alloc { id, request, pool: PoolId::DEFAULT } => self.request(id, request),
            Op::Alloc { id, request, pool } => {
                self.add(Op::Enter(pool));
                self.request(id, request);
                self.add(Op::Leave(pool));
            }
            Op::Free(id) => {
                if let Some(step) = self.live.remove(&id) {
                    self.spare_slots.push(step.slot);
                    self.steps.push(Step { verb: Verb::Free, ..step });
                }
            }
            Op::Use(id, stream) => {
                let using =
                    |step: &Step| Step { verb: Verb::Use, stream: stream.0 as u16, ..*step };
                self.steps.extend(self.live.get(&id).map(using));
            }
            _ => {
                let size = self.others.len() as u64;
                self.steps.push(Step { size, slot: 0, stream: 0, verb: Verb::Other });
                self.others.push(op);
            }
        }
    }

    fn request(&mut self, id: AllocId, request: Request) {
        let slot = self.spare_slots.pop().unwrap_or(self.slots);
        self.slots = self.slots.max(slot + 1);
        let (size, stream) = (request.size.0, request.stream.0 as u16);
        let step = Step { size, slot, stream, verb: Verb::Alloc };
        self.live.insert(id, step);
        self.steps.push(step);
    }

    /// Frees what is left, and puts the streams back as they were at the start.
    fn rewind(&mut self, streams_are_idle: bool) {
        let mut left: Vec<_> = self.live.iter().map(|(id, step)| (step.slot, *id)).collect();
        left.sort_unstable();
        left.into_iter().for_each(|(_, id)| self.add(Op::Free(id)));
        let used = self.steps.iter().filter(|step| step.verb == Verb::Use);
        let used = used.map(|step| step.request().stream);
        let changed = self.others.iter_mut().filter_map(|op| op.stream_mut().copied());
        for stream in used.chain(changed).collect::<BTreeSet<_>>() {
            self.add(Op::Stream(StreamOp::Drain, stream));
            if !streams_are_idle {
                self.add(Op::Stream(StreamOp::Hold, stream));
            }
        }
    }
}

impl Workload {
    /// The steps of a trace; none if it has no request.
    ///
    /// A short trace is repeated, unless it has ops that cannot be undone: those on pools, on settings
    /// and on other holders of memory, and injected failures.
    pub fn from_trace(name: &str, mut trace: Trace) -> Option<Workload> {
        trace.forget_answers();
        let mut lowering = Lowering::default();
        trace.ops.into_iter().for_each(|op| lowering.add(op));
        let can_be_undone = |op: &Op| matches!(op, Op::Stream(..) | Op::EmptyCache(None));
        let is_repeated =
            lowering.steps.len() < LONG_ENOUGH && lowering.others.iter().all(can_be_undone);
        if is_repeated {
            lowering.rewind(trace.setup.device.idle_streams);
        }
        let Lowering { mut steps, others, slots, .. } = lowering;
        let length = steps.len();
        if is_repeated {
            steps = steps.repeat(LONG_ENOUGH.div_ceil(length.max(1)));
        }
        let trace = Some(FromTrace { setup: trace.setup, length, is_repeated });
        let (name, fill) = (name.to_owned(), Vec::new());
        (slots > 0).then_some(Workload { name, slots: slots as usize, fill, steps, others, trace })
    }
}
