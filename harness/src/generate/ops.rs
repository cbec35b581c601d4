//! Draws a case's mix of ops, and then each op.
//!
//! Every kind of op is left out of many cases altogether. A fault that needs a long run without a
//! flush, or only frees of the newest block, would never show in an even mix.

use allocheck_model::policy::Key;
use allocheck_model::sim::{Call, Holder, Refusal, StreamOp};
use allocheck_model::{
    AllocId, Bytes, Features, Op, Policy, PoolId, PoolOptions, Request, Setup, StreamId,
};
use strum::VariantArray;

use super::dice::{Dice, Weighted};
use super::sizes::{Scale, Sizes};
use super::{CROWD, Plan, setup};
use crate::Session;

/// How many requests must succeed to make up for one that fails.
const FAILURE_COST: u32 = 10;

/// The frustration above which a case asks for less, and that above which it ends.
const PATIENCE: u32 = 3 * FAILURE_COST;
const STUCK: u32 = 12 * FAILURE_COST;

#[derive(Clone, Copy, Debug)]
enum Kind {
    AllocOrFree,
    Use,
    Stream,
    EmptyCache,
    Pool,
    Refuse,
    Claim,
    Configure,
}

#[derive(Clone, Copy, Debug)]
enum Victim {
    Any,
    Newest,
    Oldest,
}

#[derive(Debug)]
pub(super) struct Mix<'a> {
    plan: &'a Plan,
    policy: Option<Policy>,
    kinds: Weighted<Kind>,
    /// In a long case only one draw in this many is more than a plain request or free.
    thinning: u64,
    sizes: Sizes,
    streams: u64,
    victim: Victim,
    /// The number of live blocks that the case heads for, and the one that it turns to next.
    targets: [usize; 2],
    /// About how many blocks filled the device. A case that kept pushing would be nothing but failures.
    full_at: usize,
    /// Rises with each request that fails, and falls with each that does not.
    frustration: u32,
    crowded: bool,
    aligns: bool,
    uses_pools: bool,
    pools_made: u32,
    has_lender: bool,
    next_id: u32,
    last_alloc: Option<Op>,
    last_used: Option<AllocId>,
}

impl<'a> Mix<'a> {
    pub fn draw(
        plan: &'a Plan,
        setup: &Setup,
        features: &Features,
        scale: Scale,
        length: usize,
        [mut dice, mut weights]: [Dice; 2],
    ) -> Mix<'a> {
        let crowded = length >= CROWD;
        let streams = if features.streams { dice.pick(&[1, 2, 2, 3, 1, 5]) } else { 1 };
        let mut weight =
            |possible: bool, choices: &[u64]| weights.pick(choices) * u64::from(possible);
        let pools = weight(features.pools && !crowded, &[0, 0, 0, 3, 8]);
        let kinds = Weighted::new([
            (Kind::AllocOrFree, 32),
            (Kind::Use, weight(features.record_stream && streams > 1, &[0, 3, 6, 12])),
            (Kind::Stream, weight(streams > 1, &[0, 1, 3, 6])),
            (Kind::EmptyCache, weight(features.empty_cache && !crowded, &[0, 0, 1, 4])),
            (Kind::Pool, pools),
            (
                Kind::Refuse,
                weight(!crowded, if plan.all_faults { &[2, 6] } else { &[0, 0, 0, 1, 3] }),
            ),
            (Kind::Claim, weight(!crowded, &[0, 0, 0, 0, 0, 0, 0, 1])),
            (
                Kind::Configure,
                weight(plan.reconfigure && features.configure, &[0, 0, 0, 0, 0, 0, 0, 1]),
            ),
        ]);
        let most =
            if crowded { length / 2 } else { dice.log_uniform(2, length as u64 / 2) as usize };
        Mix {
            plan,
            policy: setup.policy.as_ref().map(|policy| Policy::plain(policy.family())),
            kinds,
            thinning: 1 + length as u64 / 256,
            sizes: Sizes::draw(plan, setup, scale.within(features), crowded, &mut weights),
            streams,
            victim: dice.pick(&[Victim::Any, Victim::Any, Victim::Newest, Victim::Oldest]),
            targets: [most, dice.pick(&[most, 0, most / 2])],
            full_at: usize::MAX,
            frustration: 0,
            crowded,
            aligns: features.aligned_requests && !crowded && dice.one_in(2),
            uses_pools: pools > 0,
            pools_made: 0,
            has_lender: false,
            next_id: 0,
            last_alloc: None,
            last_used: None,
        }
    }

    #[inline]
    pub fn next(&mut self, session: &Session, dice: &mut Dice) -> Op {
        if let Some(op) = self.react_to_answer(session, dice) {
            return op;
        }
        let op = match self.kinds.draw(dice) {
            Kind::AllocOrFree => None,
            Kind::Use => self.use_block(session, dice),
            Kind::Stream => {
                let op = if dice.one_in(8) {
                    dice.pick(&[StreamOp::Drain, StreamOp::Hold])
                } else {
                    StreamOp::Done
                };
                Some(Op::Stream(op, self.stream(dice)))
            }
            _ if !dice.one_in(self.thinning) => None,
            Kind::EmptyCache => Some(Op::EmptyCache(None)),
            Kind::Pool => Some(self.pool_op(session, dice)),
            Kind::Refuse => Some(Op::Refuse(self.refusal(dice))),
            Kind::Claim => Some(claim(session, dice)),
            Kind::Configure => self.configure(dice),
        };
        op.unwrap_or_else(|| self.alloc_or_free(session, dice))
    }

    /// Whether so many requests have failed that the rest of the case would only repeat that.
    #[inline]
    pub fn is_stuck(&self) -> bool {
        self.frustration > STUCK
    }

    /// A full device is the place to try again, or else to make room.
    #[inline]
    fn react_to_answer(&mut self, session: &Session, dice: &mut Dice) -> Option<Op> {
        let Op::Alloc { request, pool, .. } = self.last_alloc.take()? else { return None };
        if session.last_answer().is_some_and(|(_, answer)| answer.is_ok()) {
            self.frustration = self.frustration.saturating_sub(1);
            self.sizes.note_success();
            return None;
        }
        self.full_at = session.live_count();
        self.frustration += FAILURE_COST;
        if self.frustration > PATIENCE {
            self.sizes.stay_below(request.size);
        }
        match dice.below(4) {
            0 if self.frustration <= PATIENCE => Some(self.alloc_op(request, pool)),
            0..=2 if session.live_count() > 0 => Some(self.free(session, dice)),
            _ => None,
        }
    }

    #[inline]
    fn alloc_or_free(&mut self, session: &Session, dice: &mut Dice) -> Op {
        let live = session.live_count();
        if live == self.targets[0] {
            self.targets.reverse();
        }
        self.full_at = self.full_at.saturating_add(usize::from(dice.one_in(16)));
        let frees_in_16 = match live < self.targets[0].min(self.full_at) {
            true if self.crowded => 1,
            true => 5,
            false => 12,
        };
        if live > 0 && dice.below(16) >= 16 - frees_in_16 {
            return self.free(session, dice);
        }
        let mut request = Request::new(Bytes::ZERO, self.stream(dice));
        if self.aligns && dice.one_in(3) {
            request.alignment = 1 << (8 + dice.below(14));
        }
        let pool = if self.uses_pools && dice.one_in(3) {
            self.recent_pool(session, dice)
        } else {
            PoolId::DEFAULT
        };
        self.sizes.aim(&mut request, session, dice);
        request.size = session.features().admissible(request.size);
        self.alloc_op(request, pool)
    }

    #[inline]
    fn alloc_op(&mut self, request: Request, pool: PoolId) -> Op {
        let op = Op::Alloc { id: AllocId(self.next_id), request, pool };
        self.next_id += 1;
        self.last_alloc.insert(op).clone()
    }

    #[inline]
    fn free(&mut self, session: &Session, dice: &mut Dice) -> Op {
        if let Some(id) = self.last_used.take().filter(|_| !dice.one_in(3)) {
            return Op::Free(id);
        }
        let live = session.live_count();
        let index = match self.victim {
            Victim::Newest if !dice.one_in(4) => live - 1,
            Victim::Oldest if !dice.one_in(4) => dice.index(live.min(4)),
            _ => dice.index(live),
        };
        let block = session.live_block(index);
        self.sizes.note_free(block);
        Op::Free(block.id)
    }

    fn use_block(&mut self, session: &Session, dice: &mut Dice) -> Option<Op> {
        let live = Some(session.live_count()).filter(|live| *live > 0)?;
        let block = session.live_block(dice.index(live));
        // A second use of the same block gives it events on several streams.
        let id = self.last_used.filter(|_| dice.one_in(3)).unwrap_or_else(|| {
            self.sizes.note_free(block);
            block.id
        });
        self.last_used = Some(id);
        let other =
            (u64::from(block.request.stream.0) + 1 + dice.below(self.streams)) % self.streams;
        Some(Op::Use(id, StreamId(other as u32)))
    }

    /// Most work is on the first stream, as in real programs.
    #[inline]
    fn stream(&self, dice: &mut Dice) -> StreamId {
        StreamId(dice.below(self.streams + 1).saturating_sub(1) as u32)
    }

    /// One of the last pools to be made, or a new one.
    fn recent_pool(&mut self, session: &Session, dice: &mut Dice) -> PoolId {
        let pool = PoolId(self.pools_made.saturating_sub(dice.below(2) as u32));
        if session.pools().is_held(pool) { pool } else { self.new_pool() }
    }

    fn new_pool(&mut self) -> PoolId {
        self.pools_made += 1;
        PoolId(self.pools_made)
    }

    fn pool_op(&mut self, session: &Session, dice: &mut Dice) -> Op {
        if let Some(open) = session.pools().open().next_back().filter(|_| !dice.one_in(3)) {
            return Op::Leave(open);
        }
        let some_pool = PoolId(self.pools_made.saturating_sub(dice.below(3) as u32).max(1));
        match dice.below(8) {
            0 => {
                // PyTorch tries several lenders in hash order, so a case has one at most.
                let use_on_oom = !self.has_lender && dice.one_in(2);
                self.has_lender |= use_on_oom;
                Op::Pool(self.new_pool(), PoolOptions { no_split: dice.one_in(3), use_on_oom })
            }
            1 => Op::Enter(self.recent_pool(session, dice)),
            2 | 3 => Op::Capture(self.recent_pool(session, dice), self.stream(dice)),
            _ if session.pools().is_held(some_pool) => Op::Release(some_pool),
            _ => Op::EmptyCache(dice.one_in(2).then_some(some_pool)),
        }
    }

    fn refusal(&self, dice: &mut Dice) -> Refusal {
        Refusal {
            call: if self.plan.all_faults { dice.pick(Call::VARIANTS) } else { Call::Memory },
            after: dice.pick(&[0, 0, 0, 1, 2]),
            times: dice.pick(&[1, 1, 2, 2, 3, 100]),
        }
    }

    /// New values for the settings that PyTorch lets change while it runs (R48).
    fn configure(&self, dice: &mut Dice) -> Option<Op> {
        let mut policy = setup::with_settings(self.plan, self.policy.as_ref()?, dice);
        for fixed in
            [Key::LargeSegmentSizeMb, Key::PerProcessMemoryFraction, Key::ExpandableSegmentsReserve]
        {
            policy = policy.without(fixed).ok()?;
        }
        if self.plan.drawn.contains(&Key::ExpandableSegments)
            && !policy.settings().expandable
            && dice.one_in(2)
        {
            policy = policy.with(Key::ExpandableSegments, "False").ok()?;
        }
        Some(Op::Configure(policy.conf().into()))
    }
}

/// Someone else takes part of what is free, or gives back what they had.
fn claim(session: &Session, dice: &mut Dice) -> Op {
    let holder =
        dice.pick(&[Holder::Library, Holder::Process(4242), Holder::Peer { owner: 0, mapper: 1 }]);
    let free = session.device().ledger().free();
    let left = dice.pick(&[free, Bytes(free.0 / 2), Bytes::mib(22), Bytes::mib(2), Bytes::ZERO]);
    Op::Claim(holder, free.saturating_sub(left).down(Bytes::mib(2)))
}
