//! The statistics that move on the hot path. Which of them are kept is a type parameter.

use std::fmt::Debug;

use allocheck_model::stats::{Gauge, PoolGauge};
use allocheck_model::word::Word;
use allocheck_model::{Counter, Counters, Kind, MemoryStats};

/// A way of counting hits and frees.
pub trait Stats: Debug + Default {
    /// Whether it keeps all of `memory_stats()`.
    const FULL: bool;

    /// A block was handed out.
    fn allocated(&mut self, kind: Kind, size: u64, requested: u64);
    /// It was freed.
    fn freed(&mut self, kind: Kind, size: u64);
    /// No stream uses it any more.
    fn completed(&mut self, kind: Kind, size: u64, requested: u64);
    /// The net change of one op in the free blocks that are part of an ordinary segment.
    fn inactive_splits_changed(&mut self, _kind: Kind, _count: i64, _bytes: i64) {}

    /// The present values.
    fn counters(&self) -> Counters;
    /// The whole of `memory_stats()`, given the part that no hit moves.
    fn complete(&self, _rare: &MemoryStats) -> Option<MemoryStats> {
        None
    }
}

/// The running totals, over any [`Word`] so that proofs can run their updates.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Totals<W = u64> {
    /// The number of live blocks.
    pub allocations: W,
    /// Bytes in live blocks.
    pub allocated: W,
    /// Bytes in live and pending blocks.
    pub active: W,
    /// Bytes that those were asked for.
    pub requested: W,
}

impl<W: Word> Totals<W> {
    /// A block is handed out.
    #[inline]
    pub fn allocate(&mut self, size: W, requested: W) {
        self.allocations = self.allocations + W::from(1);
        self.allocated = self.allocated + size;
        self.active = self.active + size;
        self.requested = self.requested + requested;
    }

    /// It is freed.
    #[inline]
    pub fn free(&mut self, size: W) {
        self.allocations = self.allocations - W::from(1);
        self.allocated = self.allocated - size;
    }

    /// No stream uses it any more.
    #[inline]
    pub fn complete(&mut self, size: W, requested: W) {
        self.active = self.active - size;
        self.requested = self.requested - requested;
    }
}

impl Totals {
    #[inline]
    fn raise_to(&mut self, now: &Totals) {
        raise(&mut self.allocations, now.allocations);
        raise(&mut self.allocated, now.allocated);
        raise(&mut self.active, now.active);
        raise(&mut self.requested, now.requested);
    }
}

/// A new peak is rare, so a branch is cheaper than a maximum.
#[inline(always)]
fn raise<T: Ord>(peak: &mut T, now: T) {
    if now > *peak {
        std::hint::cold_path();
        *peak = now;
    }
}

/// Counts, bytes and their peaks.
#[derive(Clone, Copy, Debug, Default)]
pub struct Basic {
    /// The values now.
    pub current: Totals,
    /// The highest of each so far.
    pub peak: Totals,
}

impl Stats for Basic {
    const FULL: bool = false;

    #[inline]
    fn allocated(&mut self, _: Kind, size: u64, requested: u64) {
        self.current.allocate(size, requested);
        self.peak.raise_to(&self.current);
    }

    #[inline]
    fn freed(&mut self, _: Kind, size: u64) {
        self.current.free(size);
    }

    #[inline]
    fn completed(&mut self, _: Kind, size: u64, requested: u64) {
        self.current.complete(size, requested);
    }

    #[inline]
    fn counters(&self) -> Counters {
        Counters::default()
            .with(Counter::Allocations, self.current.allocations)
            .with(Counter::Allocated, self.current.allocated)
            .with(Counter::Active, self.current.active)
            .with(Counter::Requested, self.current.requested)
    }
}

/// One gauge, in as few words as give all twelve of its figures.
#[derive(Clone, Copy, Debug, Default)]
struct Level {
    current: [i64; 2],
    risen: [i64; 2],
    peak: [i64; 2],
    joint_peak: i64,
}

impl Level {
    #[inline(always)]
    fn rise(&mut self, kind: Kind, amount: u64) {
        self.shift(kind, amount as i64, amount as i64);
    }

    #[inline(always)]
    fn fall(&mut self, kind: Kind, amount: u64) {
        self.current[kind as usize] -= amount as i64;
    }

    #[inline(always)]
    fn shift(&mut self, kind: Kind, change: i64, rise: i64) {
        let (own, other) = (kind as usize, 1 - kind as usize);
        let now = self.current[own] + change;
        self.current[own] = now;
        self.risen[own] = self.risen[own].wrapping_add(rise);
        raise(&mut self.peak[own], now);
        raise(&mut self.joint_peak, now + self.current[other]);
    }

    fn total(&self) -> i64 {
        self.current[0] + self.current[1]
    }

    fn gauges(&self) -> PoolGauge {
        let gauge = |current: i64, peak, allocated: i64| Gauge {
            current,
            peak,
            allocated,
            freed: allocated.wrapping_sub(current),
        };
        let [small, large] = [0, 1].map(|k| gauge(self.current[k], self.peak[k], self.risen[k]));
        let all = gauge(self.total(), self.joint_peak, self.risen[0].wrapping_add(self.risen[1]));
        PoolGauge { all, small, large }
    }
}

/// Everything that PyTorch counts.
#[derive(Clone, Copy, Debug, Default)]
pub struct Full {
    allocation: Level,
    allocated_bytes: Level,
    active: Level,
    active_bytes: Level,
    requested_bytes: Level,
    inactive_split: Level,
    inactive_split_bytes: Level,
}

impl Stats for Full {
    const FULL: bool = true;

    #[inline(always)]
    fn allocated(&mut self, kind: Kind, size: u64, requested: u64) {
        self.allocation.rise(kind, 1);
        self.allocated_bytes.rise(kind, size);
        self.active.rise(kind, 1);
        self.active_bytes.rise(kind, size);
        self.requested_bytes.rise(kind, requested);
    }

    #[inline(always)]
    fn freed(&mut self, kind: Kind, size: u64) {
        self.allocation.fall(kind, 1);
        self.allocated_bytes.fall(kind, size);
    }

    #[inline(always)]
    fn completed(&mut self, kind: Kind, size: u64, requested: u64) {
        self.active.fall(kind, 1);
        self.active_bytes.fall(kind, size);
        self.requested_bytes.fall(kind, requested);
    }

    #[inline(always)]
    fn inactive_splits_changed(&mut self, kind: Kind, count: i64, bytes: i64) {
        self.inactive_split.shift(kind, count, count.max(0));
        self.inactive_split_bytes.shift(kind, bytes, bytes.max(0));
    }

    #[inline]
    fn counters(&self) -> Counters {
        Counters::default()
            .with(Counter::Allocations, self.allocation.total() as u64)
            .with(Counter::Allocated, self.allocated_bytes.total() as u64)
            .with(Counter::Active, self.active_bytes.total() as u64)
            .with(Counter::Requested, self.requested_bytes.total() as u64)
            .with(Counter::InactiveSplit, self.inactive_split_bytes.total() as u64)
    }

    fn complete(&self, rare: &MemoryStats) -> Option<MemoryStats> {
        Some(MemoryStats {
            allocation: self.allocation.gauges(),
            allocated_bytes: self.allocated_bytes.gauges(),
            active: self.active.gauges(),
            active_bytes: self.active_bytes.gauges(),
            requested_bytes: self.requested_bytes.gauges(),
            inactive_split: self.inactive_split.gauges(),
            inactive_split_bytes: self.inactive_split_bytes.gauges(),
            ..rare.clone()
        })
    }
}
