//! The ops that are timed.

use allocheck_model::{Bytes, MIB, Op, Trace};
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

/// About how many steps a pass has.
const PASS: usize = 1_000_000;

/// What a step does to its slot.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Verb {
    Alloc,
    Free,
    Use,
    EmptyCache,
}

/// One op, with all that any allocator's call needs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Step {
    pub(crate) size: u64,
    pub(crate) slot: u32,
    pub(crate) stream: u16,
    pub(crate) verb: Verb,
}

/// Steps that can be run again and again, once `fill` has been.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Workload {
    /// What it is called.
    pub name: String,
    /// How many blocks may be live.
    pub slots: usize,
    /// What is live before a pass, and after it.
    pub fill: Vec<Step>,
    /// One pass.
    pub steps: Vec<Step>,
}

impl Workload {
    /// The workloads that are timed unless others are named.
    pub const STANDARD: [&str; 3] = ["same-size", "live-1k", "live-100k"];

    /// Every workload that has a name.
    pub const ALL: [&str; 5] = ["same-size", "live-1k", "live-100k", "live-1m", "streams"];

    /// A workload by its name.
    pub fn named(name: &str) -> Option<Workload> {
        let (slots, sizes, streams) = match name {
            "same-size" => (1, [4096, 4096], 1),
            "live-1k" => (1_000, [1, 64 * MIB], 1),
            "live-100k" => (100_000, [1, 4 * MIB], 1),
            "live-1m" => (1_000_000, [1, MIB], 1),
            "streams" => (1_000, [1, 64 * MIB], 4),
            _ => return None,
        };
        Some(Workload::churn(name, slots, sizes, streams))
    }

    /// The most that its live blocks ask for at once.
    pub(crate) fn peak_requested(&self) -> Bytes {
        let (mut live, mut peak) = (0u128, 0);
        for step in self.fill.iter().chain(&self.steps) {
            match step.verb {
                Verb::Alloc => live += u128::from(step.size),
                Verb::Free => live -= u128::from(step.size),
                Verb::Use | Verb::EmptyCache => {}
            }
            peak = peak.max(live);
        }
        Bytes(peak.try_into().unwrap_or(u64::MAX))
    }

    /// Fills the slots, then frees a random one and fills it again, with log-uniform sizes. With several
    /// streams, each slot has its own, and one block in eight is used on the next before it is freed.
    fn churn(name: &str, slots: u32, [smallest, largest]: [u64; 2], streams: u32) -> Workload {
        let mut random = fastrand::Rng::with_seed(1);
        let request = |slot: u32, random: &mut fastrand::Rng| {
            let size = smallest as f64 * (largest as f64 / smallest as f64).powf(random.f64());
            Step { size: size as u64, slot, stream: (slot % streams) as u16, verb: Verb::Alloc }
        };
        let mut live: Vec<Step> = (0..slots).map(|slot| request(slot, &mut random)).collect();
        let mut steps = Vec::with_capacity(PASS + 2);
        while steps.len() < PASS {
            let slot = random.u32(..slots);
            let (new, old) = (request(slot, &mut random), live[slot as usize]);
            if streams > 1 && random.u8(..8) == 0 {
                steps.push(Step {
                    verb: Verb::Use,
                    stream: (old.stream + 1) % streams as u16,
                    ..old
                });
            }
            steps.extend([Step { verb: Verb::Free, ..old }, new]);
            live[slot as usize] = new;
        }
        // A pass starts from the blocks that it ends with, so each free names its block's true size.
        let mut held = live.clone();
        for step in &mut steps {
            match step.verb {
                Verb::Alloc => held[step.slot as usize] = *step,
                _ => step.size = held[step.slot as usize].size,
            }
        }
        Workload { name: name.to_owned(), slots: slots as usize, fill: live, steps }
    }

    /// A trace's requests, frees, uses and flushes, and then the free of all that it leaves. A short one
    /// is repeated. There is none if it has no request.
    pub fn from_trace(name: &str, mut trace: Trace) -> Option<Workload> {
        trace.forget_answers();
        let (mut steps, mut live, mut spare, mut slots) =
            (Vec::new(), FxHashMap::default(), Vec::new(), 0);
        for op in trace.ops {
            steps.extend(match op {
                Op::Alloc { id, request, .. } if request.size.0 > 0 => {
                    let slot = spare.pop().unwrap_or(slots);
                    slots = slots.max(slot + 1);
                    let step = Step {
                        size: request.size.0,
                        slot,
                        stream: request.stream.0 as u16,
                        verb: Verb::Alloc,
                    };
                    Some(*live.entry(id).insert_entry(step).get())
                }
                Op::Free(id) => live.remove(&id).inspect(|step| spare.push(step.slot)).map(freeing),
                Op::Use(id, stream) => live.get(&id).map(|step| Step {
                    verb: Verb::Use,
                    stream: stream.0 as u16,
                    ..*step
                }),
                Op::EmptyCache(None) => {
                    Some(Step { size: 0, slot: 0, stream: 0, verb: Verb::EmptyCache })
                }
                _ => None,
            });
        }
        let mut left: Vec<_> = live.into_values().map(freeing).collect();
        left.sort_by_key(|step| step.slot);
        steps.append(&mut left);
        let steps = steps.repeat((PASS / 4).div_ceil(steps.len().max(1)));
        (slots > 0).then(|| Workload {
            name: name.to_owned(),
            slots: slots as usize,
            fill: Vec::new(),
            steps,
        })
    }
}

fn freeing(request: Step) -> Step {
    Step { verb: Verb::Free, ..request }
}
