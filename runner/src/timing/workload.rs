//! The ops that are timed.

use std::borrow::Cow;

use allocheck_model::{Bytes, Features, GIB, MIB, Op, Policy, Setup};
use serde::{Deserialize, Serialize};

/// About how many steps a pass has.
pub(super) const PASS: usize = 1_000_000;

/// What a step does to its slot.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Verb {
    Alloc,
    Free,
    Use,
    /// An op that names no block. The size is its index in [`Workload::others`].
    Other,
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
    /// The ops that name no block.
    pub(crate) others: Vec<Op>,
    /// What only a trace has.
    pub(crate) trace: Option<FromTrace>,
}

/// How a trace is timed.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct FromTrace {
    pub setup: Setup,
    /// How many steps cover it once. No fewer are timed, however long they take.
    pub length: usize,
    /// Whether it is run again and again on a warm allocator. If not, it is timed once on a fresh one.
    pub is_repeated: bool,
}

impl Workload {
    /// The workloads that are timed unless others are named.
    pub const STANDARD: [&str; 3] = ["same-size", "live-1k", "live-100k"];

    /// Every workload that has a name.
    pub const ALL: [&str; 6] = ["same-size", "live-1k", "live-100k", "live-1m", "streams", "large"];

    /// A workload by its name.
    pub fn named(name: &str) -> Option<Workload> {
        let (slots, sizes, streams) = match name {
            "same-size" => (1, [4096, 4096], 1),
            "live-1k" => (1_000, [1, 64 * MIB], 1),
            "live-100k" => (100_000, [1, 4 * MIB], 1),
            "live-1m" => (1_000_000, [1, MIB], 1),
            "streams" => (1_000, [1, 64 * MIB], 4),
            "large" => (16, [64 * MIB, GIB], 1),
            _ => return None,
        };
        Some(Workload::churn(name, slots, sizes, streams))
    }

    /// What it runs on: its trace's device, or else a large one whose streams keep nothing waiting.
    pub fn setup(&self, policy: Option<Policy>) -> Setup {
        if let Some(trace) = &self.trace {
            return Setup { policy, ..trace.setup.clone() };
        }
        let mut setup = Setup { policy, ..Setup::default() };
        (setup.device.capacity, setup.device.idle_streams) = (Bytes(1024 * GIB), true);
        // Without a limit, garbage collection never runs.
        if setup.policy.as_ref().is_some_and(|policy| policy.settings().gc_threshold.is_some()) {
            let peak = self.peak_requested();
            setup.limit =
                setup.effective_limit().or(Some(peak + Bytes(peak.0 / 2) + Bytes::mib(64)));
        }
        setup
    }

    /// Whether its steps can be run again once they have ended.
    pub(crate) fn is_repeated(&self) -> bool {
        self.trace.as_ref().is_none_or(|trace| trace.is_repeated)
    }

    /// How many steps a pass must have, however long they take.
    pub(crate) fn fewest_steps(&self) -> usize {
        self.trace.as_ref().map_or(1, |trace| trace.length)
    }

    /// Whether a sound allocator may run out of memory on it.
    pub(crate) fn is_short_of_memory(&self) -> bool {
        let takes_memory = |op: &Op| matches!(op, Op::Refuse(_) | Op::Claim(..));
        self.trace.as_ref().is_some_and(|FromTrace { setup, .. }| {
            let room =
                setup.device.capacity.min(setup.effective_limit().unwrap_or(Bytes(u64::MAX)));
            self.peak_requested().0 > room.0 / 8 || self.others.iter().any(takes_memory)
        })
    }

    /// The same steps, with only the streams and the sizes that a subject takes.
    pub(crate) fn adapted_to(&self, features: &Features) -> Cow<'_, Workload> {
        let adapted = |step: &Step| match step.verb {
            Verb::Other => *step,
            _ => Step {
                size: features.admissible(Bytes(step.size)).0,
                stream: if features.streams { step.stream } else { 0 },
                ..*step
            },
        };
        let mut workload = Cow::Borrowed(self);
        if self.fill.iter().chain(&self.steps).any(|step| adapted(step) != *step) {
            let Workload { fill, steps, .. } = workload.to_mut();
            fill.iter_mut().chain(steps).for_each(|step| *step = adapted(step));
        }
        workload
    }

    /// The most that its live blocks ask for at once.
    pub(crate) fn peak_requested(&self) -> Bytes {
        let (mut live, mut peak) = (0u128, 0);
        for step in self.fill.iter().chain(&self.steps) {
            match step.verb {
                Verb::Alloc => live += u128::from(step.size),
                Verb::Free => live -= u128::from(step.size),
                Verb::Use | Verb::Other => {}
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
        Workload {
            name: name.to_owned(),
            slots: slots as usize,
            fill: live,
            steps,
            others: Vec::new(),
            trace: None,
        }
    }
}
