//! A trace as steps that can be timed, with its own setup and every one of its ops.

use std::collections::BTreeSet;

use allocheck_model::sim::StreamOp;
use allocheck_model::trace::{NewBlock, Resolver, Step as Resolved};
use allocheck_model::{Op, Setup, Trace};

use super::workload::{FromTrace, PASS, Verb};
use super::{Step, Workload};

/// A trace is repeated until it has about this many steps.
const LONG_ENOUGH: usize = PASS / 4;

struct Lowering {
    resolver: Resolver,
    steps: Vec<Step>,
    others: Vec<Op>,
    /// The request of each slot's block.
    requests: Vec<Step>,
}

impl Lowering {
    fn add(&mut self, op: Op) {
        match op {
            Op::Alloc { request, .. } if request.size.0 == 0 => return,
            // Whether it applies depends on the policy that each subject is timed under.
            Op::Configure(_) => return self.add_other(op),
            _ => {}
        }
        let Some(resolved) = self.resolver.resolve(&op) else { return };
        match resolved {
            Resolved::Alloc(new) => self.request(new),
            Resolved::AllocInPool(new, around) => {
                self.add_other(Op::Enter(around[0].pool));
                self.request(new);
                self.add_other(Op::Leave(around[1].pool));
            }
            Resolved::Free(slot) => {
                self.steps.push(Step { verb: Verb::Free, ..self.requests[slot.index()] });
            }
            Resolved::Use(slot, stream) => {
                let (verb, stream) = (Verb::Use, stream.0 as u16);
                self.steps.push(Step { verb, stream, ..self.requests[slot.index()] });
            }
            Resolved::EmptyCache(_)
            | Resolved::Pool(_)
            | Resolved::Configure(..)
            | Resolved::Device(_) => {
                self.add_other(op.clone());
            }
        }
    }

    fn add_other(&mut self, op: Op) {
        let size = self.others.len() as u64;
        self.steps.push(Step { size, slot: 0, stream: 0, verb: Verb::Other });
        self.others.push(op);
    }

    fn request(&mut self, NewBlock { slot, request, .. }: NewBlock) {
        let (size, stream) = (request.size.0, request.stream.0 as u16);
        let step = Step { size, slot: slot.0, stream, verb: Verb::Alloc };
        slot.fill(&mut self.requests, step);
        self.steps.push(step);
    }

    /// Frees what is left, and puts the streams back as they were at the start.
    fn rewind(&mut self, streams_are_idle: bool) {
        let left: Vec<_> = self.resolver.live().collect();
        left.into_iter().for_each(|(id, _)| self.add(Op::Free(id)));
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
        let resolver = Resolver::for_reading(&Setup::default());
        let (steps, others, requests) = Default::default();
        let mut lowering = Lowering { resolver, steps, others, requests };
        trace.ops.into_iter().for_each(|op| lowering.add(op));
        let can_be_undone = |op: &Op| matches!(op, Op::Stream(..) | Op::EmptyCache(None));
        let is_repeated =
            lowering.steps.len() < LONG_ENOUGH && lowering.others.iter().all(can_be_undone);
        if is_repeated {
            lowering.rewind(trace.setup.device.idle_streams);
        }
        let Lowering { mut steps, others, resolver, .. } = lowering;
        let slots = resolver.slot_count();
        let length = steps.len();
        if is_repeated {
            steps = steps.repeat(LONG_ENOUGH.div_ceil(length.max(1)));
        }
        let trace = Some(FromTrace { setup: trace.setup, length, is_repeated });
        let (name, fill) = (name.to_owned(), Vec::new());
        (slots > 0).then_some(Workload { name, slots, fill, steps, others, trace })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_setting_that_only_one_release_has_is_kept() {
        let text = "policy pytorch@2.16\nsettings expandable_segments_reserve:2\nalloc 1";
        let workload = Workload::from_trace("t", text.parse().unwrap()).unwrap();
        assert!(matches!(workload.others[..], [Op::Configure(_)]));
    }
}
