//! Draws the size of a request. Faults live at thresholds, at holes and on full devices.

use allocheck_model::{Bytes, Features, GIB, KIB, MIB, Policy, Request, Setup};

use super::Plan;
use super::dice::{Dice, Weighted};
use crate::Session;

/// The range of a case's ordinary requests.
#[derive(Clone, Copy, Debug)]
pub(super) struct Scale {
    smallest: Bytes,
    pub largest: Bytes,
}

impl Scale {
    pub fn draw(mut dice: Dice, policy: Option<&Policy>, crowded: bool, ceiling: Bytes) -> Scale {
        const RANGES: [(u64, u64); 10] = [
            (1, 24 * MIB),
            (MIB, 24 * MIB),
            (1, MIB),
            (1, 8 * KIB),
            (128 * KIB, 4 * MIB),
            (MIB, 128 * MIB),
            (16 * MIB, 128 * MIB),
            (1, 128 * MIB),
            (KIB, 2 * GIB),
            (64 * MIB, 16 * GIB),
        ];
        let max_split =
            policy.map(|policy| policy.settings().max_split.0).filter(|size| *size < 1 << 50);
        let (smallest, largest) = match max_split {
            _ if crowded => (1, dice.pick(&[4 * KIB, 64 * KIB, 2 * MIB])),
            // A split limit does nothing until requests come near it.
            Some(size) if dice.one_in(2) => (size / 2, size * dice.pick(&[3, 2, 6])),
            _ => dice.pick(&RANGES),
        };
        let largest = largest.min(ceiling.0);
        Scale { smallest: Bytes(smallest.min(largest)), largest: Bytes(largest) }
    }

    /// The part of the range that a subject with limits of its own can serve.
    pub fn within(self, features: &Features) -> Scale {
        let limits = [features.max_size, features.max_total.map(|total| Bytes(total.0 / 4))];
        let largest = limits.into_iter().flatten().fold(self.largest, Bytes::min).max(Bytes(1));
        Scale { smallest: self.smallest.min(largest), largest }
    }
}

#[derive(Clone, Copy, Debug)]
enum Aim {
    Anywhere,
    Uniform,
    WholeMebibytes,
    RoundNumber,
    Threshold,
    Repeat,
    Hole,
    Room,
    Tiny,
    Extreme,
}

/// Either side of a size, by a byte or by a step of rounding.
const NUDGES: [i64; 10] = [0, 0, 0, 0, 1, -1, 512, -512, -511, 256];

/// What a request may leave of a hole: each side of every rule for splitting.
const SPARES: [u64; 10] = [0, 0, 0, 256, 512, 1024, MIB, MIB + 512, 2 * MIB - 512, 2 * MIB];

const EXTREMES: [u64; 12] = [
    0,
    0,
    u64::MAX,
    u64::MAX - 255,
    u64::MAX - 511,
    u64::MAX - 2 * MIB + 2,
    1 << 63,
    1 << 60,
    (1 << 60) - 1,
    4 * GIB,
    4 * GIB + 1,
    8 * GIB + 512,
];

#[derive(Debug)]
pub(super) struct Sizes {
    scale: Scale,
    aims: Weighted<Aim>,
    thresholds: Vec<u64>,
    /// The spare bytes at which an oversize block is refused.
    refused_spare: u64,
    limit: Option<Bytes>,
    /// What requests stay under for a while, after too many have failed.
    ceiling: u64,
    /// The last few blocks to be freed: each one's request, size and segment size.
    freed: Vec<(Request, [Bytes; 2])>,
}

impl Sizes {
    pub fn draw(plan: &Plan, setup: &Setup, scale: Scale, crowded: bool, dice: &mut Dice) -> Sizes {
        let mut thresholds =
            vec![256, 512, MIB / 2, MIB, 2 * MIB, 10 * MIB, 19 * MIB, 20 * MIB, 4 * GIB];
        let mut refused_spare = 20 * MIB;
        if let Some(settings) = setup.policy.as_ref().map(|policy| policy.settings()) {
            let (large, split) = (settings.large_segment.0, settings.max_split.0);
            refused_spare = settings.max_non_split_rounding.0;
            let refused = split.saturating_add(refused_spare);
            thresholds.extend([large, split, split - 2 * MIB, refused]);
        }
        thresholds.retain(|size| *size <= 2 * scale.largest.0.max(256));
        // Each aim is left out of some cases, so that the others get their turn.
        let mut sometimes = |weight: u64| if dice.one_in(3) { 0 } else { weight };
        let aims = Weighted::new([
            (Aim::Anywhere, if crowded { 64 } else { 1 + sometimes(5) }),
            (Aim::WholeMebibytes, sometimes(6) * u64::from(scale.largest.0 > 2 * MIB)),
            (Aim::RoundNumber, sometimes(4)),
            (Aim::Threshold, sometimes(5)),
            (Aim::Repeat, sometimes(6)),
            (Aim::Hole, sometimes(7) * u64::from(!crowded)),
            (Aim::Room, sometimes(2) * u64::from(!crowded)),
            (Aim::Tiny, sometimes(2)),
            (Aim::Extreme, sometimes(1) * u64::from(!crowded)),
        ]);
        let aims = if plan.uniform_sizes { Weighted::new([(Aim::Uniform, 1)]) } else { aims };
        let limit = setup.effective_limit();
        Sizes {
            scale,
            aims,
            thresholds,
            refused_spare,
            limit,
            ceiling: u64::MAX,
            freed: Vec::new(),
        }
    }

    pub fn stay_below(&mut self, failed: Bytes) {
        self.ceiling = (failed.0 / 2).min(self.scale.largest.0).max(MIB);
    }

    #[inline]
    pub fn note_success(&mut self) {
        self.ceiling = self.ceiling.saturating_add(self.ceiling / 8);
    }

    #[inline]
    pub fn note_free(&mut self, block: &crate::Live) {
        if self.freed.len() == 4 {
            self.freed.remove(0);
        }
        self.freed.push((block.request, [block.span.size, block.region.size]));
    }

    /// Sets the size of `request`. One that aims at a block also takes that block's stream.
    #[inline]
    pub fn aim(&self, request: &mut Request, session: &Session, dice: &mut Dice) {
        let Scale { smallest, largest } = self.scale;
        let nudged =
            |size: u64, dice: &mut Dice| size.saturating_add_signed(dice.pick(&NUDGES)).max(1);
        let aimed = match self.aims.draw(dice) {
            Aim::Anywhere => None,
            Aim::Uniform => Some(smallest.0 + dice.below(largest.0 - smallest.0 + 1)),
            Aim::WholeMebibytes => Some(dice.log_uniform(1, largest.0 / MIB) * MIB),
            Aim::RoundNumber => {
                let power = 1 << dice.log_uniform(smallest.0, largest.0).ilog2();
                Some(nudged(power + power / 8 * dice.pick(&[0, 0, 4, 2, 1, 7]), dice))
            }
            Aim::Threshold => Some(nudged(dice.pick(&self.thresholds), dice)),
            Aim::Repeat => self.earlier(session, dice).map(|earlier| {
                request.stream = if dice.one_in(4) { request.stream } else { earlier.stream };
                earlier.size.0
            }),
            Aim::Hole => self.hole(session, dice).map(|(hole, near)| {
                request.stream = if dice.one_in(8) { request.stream } else { near.stream };
                let spare = match hole.0 > self.refused_spare && dice.one_in(4) {
                    true => self.refused_spare - dice.pick(&[0, 512]),
                    false => dice.pick(&SPARES),
                };
                let size = hole.0.checked_sub(spare).filter(|size| *size > 0);
                nudged(size.unwrap_or(hole.0), dice)
            }),
            Aim::Room => self.room(session, dice).map(|room| nudged(room.0, dice)),
            Aim::Tiny => Some(dice.log_uniform(1, 4 * KIB)),
            Aim::Extreme => Some(dice.pick(&EXTREMES)),
        };
        let size = aimed.unwrap_or_else(|| dice.log_uniform(smallest.0, largest.0));
        request.size = Bytes(match size <= self.ceiling {
            true => size,
            false => dice.log_uniform(self.ceiling / 8, self.ceiling),
        });
    }

    /// A request that was made before.
    fn earlier(&self, session: &Session, dice: &mut Dice) -> Option<Request> {
        match session.live_count() {
            live if live > 0 && (self.freed.is_empty() || dice.one_in(3)) => {
                Some(session.live_block(dice.index(live)).request)
            }
            _ => self.freed.iter().rev().nth(dice.index(self.freed.len())).map(|freed| freed.0),
        }
    }

    /// The size of a stretch of vacant bytes, and a request that was served next to it or in it.
    fn hole(&self, session: &Session, dice: &mut Dice) -> Option<(Bytes, Request)> {
        let (sizes, near) = match session.live_count() {
            live if live > 0 && (self.freed.is_empty() || dice.one_in(2)) => {
                let block = session.live_block(dice.index(live));
                (session.holes_beside(block).map(|hole| hole.size), block.request)
            }
            _ => self.freed.get(dice.index(self.freed.len())).map(|freed| (freed.1, freed.0))?,
        };
        let first = dice.index(2);
        // A reservation's unmapped end is no hole.
        let is_hole = |size: &Bytes| (1..=4 * self.scale.largest.0.max(8 * MIB)).contains(&size.0);
        Some(([sizes[first], sizes[1 - first]].into_iter().find(is_hole)?, near))
    }

    /// About what the device or the limit has left, with or without what is cached.
    fn room(&self, session: &Session, dice: &mut Dice) -> Option<Bytes> {
        let (device, held) = (session.device(), session.device().held());
        let under_limit = self.limit.map_or(Bytes(u64::MAX), |limit| limit.saturating_sub(held));
        let cached = held.saturating_sub(session.live_bytes().1) * dice.below(2);
        let room = device.ledger().free().min(under_limit) + cached;
        Some(Bytes(room.0 / dice.pick(&[1, 1, 2, 3])))
            .filter(|room| *room <= self.scale.largest * 16)
    }
}
