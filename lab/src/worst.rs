//! Searches for a short trace on which a policy does worst.
//!
//! Several climbers each start from random ops, and keep a random change unless it scores lower. They
//! know nothing of any policy: sizes are drawn from all scales and from the bytes that are left.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use allocheck_harness::{Executor, Replay};
use allocheck_model::trace::Expect;
use allocheck_model::{
    AllocId, BlockState, Bytes, Counter, MIB, Op, Policy, Setup, StreamId, Trace,
};
use fastrand::Rng;
use rayon::prelude::*;

use crate::what_if::unchecked;

/// The changes that one climber tries.
const CLIMB: u64 = 4_000;

/// An op must earn this share of the GPU to be kept.
const OP_PRICE: f64 = 0.001;

/// What is to be made as large as it can be.
#[derive(Clone, Debug)]
pub enum Goal {
    /// The free bytes of segments that hold a live block, when a smaller request fails.
    Oom,
    /// Peak reserved less peak requested, with no failure.
    Waste,
    /// Peak reserved less that of another policy, which has no failure. A failure counts as
    /// reserving the whole GPU.
    Against(Box<Policy>),
}

/// A search.
#[derive(Clone, Debug)]
pub struct Search {
    /// The policy and the GPU.
    pub setup: Setup,
    /// What to look for.
    pub goal: Goal,
    /// The longest trace.
    pub most_ops: usize,
    /// How many climbers there are.
    pub climbs: u64,
    /// The same seed gives the same trace.
    pub seed: u64,
}

/// The worst trace that was found.
#[derive(Clone, Debug)]
pub struct Found {
    /// The trace, which expects what makes it bad.
    pub trace: Trace,
    /// The goal's bytes.
    pub score: Bytes,
    /// What the policy does with it.
    pub replay: Replay,
}

/// How a search went.
#[derive(Clone, Debug)]
pub struct Searched {
    /// Nothing, if no trace scored.
    pub found: Option<Found>,
    /// How many traces were tried.
    pub tried: u64,
    /// Whether every climber ran.
    pub is_complete: bool,
}

#[derive(Clone, Default)]
struct Candidate {
    ops: Vec<Op>,
    score: Bytes,
    worth: f64,
}

impl Search {
    /// Runs the climbers in parallel, until `stop` is set. `done` is called after each.
    pub fn run(&self, stop: &AtomicBool, done: impl Fn() + Sync) -> Searched {
        let climbed = AtomicU64::new(0);
        let climb = |number: u64| {
            let best = self.climb(Rng::with_seed(self.seed.rotate_left(32) ^ number));
            climbed.fetch_add(1, Ordering::Relaxed);
            done();
            (best, std::cmp::Reverse(number))
        };
        let climbs = (0..self.climbs).into_par_iter().filter(|_| !stop.load(Ordering::Relaxed));
        let best =
            climbs.map(climb).max_by(|a, b| a.0.worth.total_cmp(&b.0.worth).then(a.1.cmp(&b.1)));
        let best = best.map(|(best, _)| best).filter(|best| best.score > Bytes::ZERO);
        let climbed = climbed.into_inner();
        Searched {
            found: best.map(|best| self.finished(self.tidied(best))),
            tried: climbed * CLIMB,
            is_complete: climbed == self.climbs,
        }
    }

    fn climb(&self, mut dice: Rng) -> Candidate {
        let mut best = Candidate::default();
        for _ in 0..CLIMB {
            let mut ops = best.ops.clone();
            let changes = if best.score == Bytes::ZERO { 6 } else { dice.usize(1..=3) };
            (0..changes).for_each(|_| self.change(&mut ops, &mut dice));
            ops.truncate(self.most_ops);
            let candidate = self.judged(ops);
            if candidate.worth >= best.worth {
                best = candidate;
            }
        }
        best
    }

    fn change(&self, ops: &mut Vec<Op>, dice: &mut Rng) {
        let (place, picked) = (dice.usize(..=ops.len()), dice.usize(..ops.len().max(1)));
        let unused = ops.iter_mut().filter_map(Op::id_mut).map(|id| id.0 + 1).max().unwrap_or(0);
        let size = self.size(ops, dice);
        match (dice.u8(..8), ops.get_mut(picked)) {
            (0 | 1, Some(Op::Alloc { request, .. })) => request.size = size,
            (2, Some(&mut Op::Alloc { id, .. })) => {
                ops.insert(dice.usize(picked + 1..=ops.len()), Op::Free(id))
            }
            (3, Some(_)) => _ = ops.remove(picked),
            (4, Some(_)) => {
                let op = ops.remove(picked);
                ops.insert(place.min(ops.len()), op);
            }
            (kind, _) => {
                ops.insert(place, Op::alloc(AllocId(unused), size, StreamId(0)));
                if kind < 7 {
                    ops.insert(dice.usize(place + 1..=ops.len()), Op::Free(AllocId(unused)));
                }
            }
        }
    }

    fn size(&self, ops: &[Op], dice: &mut Rng) -> Bytes {
        let card = self.setup.device.capacity.0.max(1);
        let other = match ops.get(dice.usize(..ops.len().max(1))) {
            Some(Op::Alloc { request, .. }) => request.size.0,
            _ => card,
        };
        let any_scale = (card as f64).powf(dice.f64()) as u64;
        let size = match dice.u8(..6) {
            0 => any_scale,
            1 => any_scale.next_power_of_two() + dice.u64(..2),
            2 => card / dice.u64(1..=8),
            3 => card.saturating_sub(other),
            4 => other + any_scale,
            _ => other.saturating_sub(any_scale),
        };
        Bytes(size.clamp(1, card))
    }

    /// Scores the ops, and cuts off what follows the moment that scores.
    fn judged(&self, mut ops: Vec<Op>) -> Candidate {
        let card = self.setup.device.capacity;
        let score = match &self.goal {
            Goal::Oom => pinned_at_failure(unchecked(&self.setup), &mut ops),
            Goal::Waste => {
                peaks(&self.setup, &ops).map(|[requested, reserved]| reserved - requested)
            }
            Goal::Against(other) => {
                let rival = peaks(
                    &Setup { policy: Some(Policy::clone(other)), ..self.setup.clone() },
                    &ops,
                );
                let own = peaks(&self.setup, &ops).map_or(card, |[_, reserved]| reserved);
                rival.map(|[_, reserved]| own.saturating_sub(reserved))
            }
        };
        let score = score.unwrap_or_default();
        let share = score.0 as f64 / card.0.max(1) as f64;
        let worth =
            if share > 0.0 { 1.0 + share - OP_PRICE * (ops.len() as f64).min(999.0) } else { 0.0 };
        Candidate { ops, score, worth }
    }

    /// Makes each size as round as it can be at next to no cost.
    fn tidied(&self, mut best: Candidate) -> Candidate {
        let enough = best.worth - OP_PRICE;
        for index in 0..best.ops.len() {
            let Some(&Op::Alloc { id, request, .. }) = best.ops.get(index) else { continue };
            let steps = [128 * MIB, 16 * MIB, 2 * MIB, MIB, 1024].map(Bytes);
            let near = |step| {
                [request.size.down(step), request.size.up(step), request.size.down(step) + Bytes(1)]
            };
            let sizes = steps.into_iter().flat_map(near).filter(|size| *size > Bytes::ZERO);
            let mut tries = sizes.map(|size| {
                let mut ops = best.ops.clone();
                ops[index] = Op::alloc(id, size, request.stream);
                self.judged(ops)
            });
            best = tries.find(|tidier| tidier.worth >= enough).unwrap_or_else(|| best.clone());
        }
        best
    }

    fn finished(&self, Candidate { mut ops, score, .. }: Candidate) -> Found {
        let mut ids = indexmap::IndexSet::new();
        ops.iter_mut()
            .filter_map(Op::id_mut)
            .for_each(|id| *id = AllocId(ids.insert_full(*id).0 as u32));
        let replay = unchecked(&self.setup).replay(&ops);
        let mut trace = Trace::new(self.setup.clone(), ops);
        if replay.course.last_oom == Some(trace.ops.len()) {
            trace.expect(Expect::Oom(None), 0);
        }
        let sizes = [
            (Counter::Allocated, replay.last.allocated.0),
            (Counter::Reserved, replay.last.reserved.0),
        ];
        trace.expect(Expect::Counters(Box::new(sizes.into_iter().collect())), 0);
        Found { trace, score, replay }
    }
}

/// Peak requested and peak reserved, if no request fails.
fn peaks(setup: &Setup, ops: &[Op]) -> Option<[Bytes; 2]> {
    let mut run = unchecked(setup);
    ops.iter().try_fold([Bytes::ZERO; 2], |[requested, reserved], op| {
        let now = run.apply(op).ok().map(|()| run.usage())?;
        Some([requested.max(now.requested), reserved.max(now.reserved)])
    })
}

/// Cuts the ops off after the first failure, and gives [`Goal::Oom`]'s bytes.
fn pinned_at_failure(mut run: Executor, ops: &mut Vec<Op>) -> Option<Bytes> {
    let failure = ops.iter().position(|op| run.apply(op).is_err())?;
    ops.truncate(failure + 1);
    let layout = run.layout()?;
    let pinned = layout.iter().filter(|segment| segment.bytes(BlockState::Live) > Bytes::ZERO);
    let free: Bytes = pinned.map(|segment| segment.bytes(BlockState::Free)).sum();
    matches!(ops[failure], Op::Alloc { request, .. } if request.size < free).then_some(free)
}
