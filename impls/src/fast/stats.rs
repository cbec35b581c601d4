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
    fn memory_stats(&self, _rare: &MemoryStats) -> Option<MemoryStats> {
        None
    }
}

/// A figure that goes up and down by amounts of type `W`.
pub trait Figure<W> {
    /// It goes up.
    fn rise(&mut self, amount: W);
    /// It goes down.
    fn fall(&mut self, amount: W);
}

impl<W: Word> Figure<W> for W {
    fn rise(&mut self, amount: W) {
        *self = *self + amount;
    }

    fn fall(&mut self, amount: W) {
        *self = *self - amount;
    }
}

/// The running totals, over any [`Word`] so that proofs can run their updates.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Totals<F = u64> {
    /// The number of live blocks.
    pub allocations: F,
    /// Bytes in live blocks.
    pub allocated: F,
    /// Bytes in live and pending blocks.
    pub active: F,
    /// Bytes that those were asked for.
    pub requested: F,
}

impl<F> Totals<F> {
    /// A block is handed out.
    #[inline(always)]
    pub fn allocate<W: Word>(&mut self, size: W, requested: W)
    where
        F: Figure<W>,
    {
        self.allocations.rise(W::from(1));
        self.allocated.rise(size);
        self.active.rise(size);
        self.requested.rise(requested);
    }

    /// It is freed.
    #[inline(always)]
    pub fn free<W: Word>(&mut self, size: W)
    where
        F: Figure<W>,
    {
        self.allocations.fall(W::from(1));
        self.allocated.fall(size);
    }

    /// No stream uses it any more.
    #[inline(always)]
    pub fn complete<W: Word>(&mut self, size: W, requested: W)
    where
        F: Figure<W>,
    {
        self.active.fall(size);
        self.requested.fall(requested);
    }

    #[inline]
    fn map<T>(&self, each: impl Fn(&F) -> T) -> Totals<T> {
        Totals {
            allocations: each(&self.allocations),
            allocated: each(&self.allocated),
            active: each(&self.active),
            requested: each(&self.requested),
        }
    }
}

/// A figure as its distance below its peak, so that a rise is one subtraction and a rarely taken branch.
#[derive(Clone, Copy, Debug, Default)]
struct Peaked {
    headroom: i64,
    peak: i64,
}

impl Peaked {
    #[inline(always)]
    fn shift(&mut self, change: i64) {
        self.headroom -= change;
        if self.headroom < 0 {
            std::hint::cold_path();
            self.peak -= std::mem::take(&mut self.headroom);
        }
    }

    #[inline]
    fn current(&self) -> u64 {
        (self.peak - self.headroom) as u64
    }

    fn gauge(&self, risen: u64) -> Gauge {
        let (current, allocated) = (self.current() as i64, risen as i64);
        Gauge { current, peak: self.peak, allocated, freed: allocated.wrapping_sub(current) }
    }
}

impl Figure<u64> for Peaked {
    #[inline(always)]
    fn rise(&mut self, amount: u64) {
        self.shift(amount as i64);
    }

    #[inline(always)]
    fn fall(&mut self, amount: u64) {
        self.headroom += amount as i64;
    }
}

/// Counts, bytes and their peaks.
#[derive(Clone, Copy, Debug, Default)]
pub struct Basic(Totals<Peaked>);

impl Basic {
    /// The values now.
    #[inline]
    pub fn current(&self) -> Totals {
        self.0.map(Peaked::current)
    }

    /// The highest of each so far.
    pub fn peak(&self) -> Totals {
        self.0.map(|figure| figure.peak as u64)
    }
}

impl Stats for Basic {
    const FULL: bool = false;

    #[inline(always)]
    fn allocated(&mut self, _: Kind, size: u64, requested: u64) {
        self.0.allocate(size, requested);
    }

    #[inline(always)]
    fn freed(&mut self, _: Kind, size: u64) {
        self.0.free(size);
    }

    #[inline(always)]
    fn completed(&mut self, _: Kind, size: u64, requested: u64) {
        self.0.complete(size, requested);
    }

    #[inline]
    fn counters(&self) -> Counters {
        let Totals { allocations, allocated, active, requested } = self.current();
        Counters::default()
            .with(Counter::Allocations, allocations)
            .with(Counter::Allocated, allocated)
            .with(Counter::Active, active)
            .with(Counter::Requested, requested)
    }
}

/// The figures of the small pools, of the large ones, or of both.
#[derive(Clone, Copy, Debug, Default)]
struct Figures {
    totals: Basic,
    active_blocks: Peaked,
    inactive_splits: Peaked,
    inactive_split_bytes: Peaked,
}

/// The sums of the rises, which wrap. A block becomes allocated and active at once, so those share theirs.
#[derive(Clone, Copy, Debug, Default)]
struct Risen {
    blocks: u64,
    bytes: u64,
    requested: u64,
    inactive_splits: u64,
    inactive_split_bytes: u64,
}

/// Everything that PyTorch counts.
#[derive(Clone, Copy, Debug, Default)]
pub struct Full {
    by_kind: [(Figures, Risen); 2],
    joint: Figures,
}

impl Full {
    #[inline(always)]
    fn change(&mut self, kind: Kind, change: impl Fn(&mut Figures)) {
        change(&mut self.by_kind[kind as usize].0);
        change(&mut self.joint);
    }
}

impl Stats for Full {
    const FULL: bool = true;

    #[inline(always)]
    fn allocated(&mut self, kind: Kind, size: u64, requested: u64) {
        let risen = &mut self.by_kind[kind as usize].1;
        risen.blocks += 1;
        risen.bytes = risen.bytes.wrapping_add(size);
        risen.requested = risen.requested.wrapping_add(requested);
        self.change(kind, |figures| {
            figures.totals.allocated(kind, size, requested);
            figures.active_blocks.rise(1);
        });
    }

    #[inline(always)]
    fn freed(&mut self, kind: Kind, size: u64) {
        self.change(kind, |figures| figures.totals.freed(kind, size));
    }

    #[inline(always)]
    fn completed(&mut self, kind: Kind, size: u64, requested: u64) {
        self.change(kind, |figures| {
            figures.totals.completed(kind, size, requested);
            figures.active_blocks.fall(1);
        });
    }

    #[inline(always)]
    fn inactive_splits_changed(&mut self, kind: Kind, count: i64, bytes: i64) {
        let risen = &mut self.by_kind[kind as usize].1;
        risen.inactive_splits += count.max(0) as u64;
        risen.inactive_split_bytes = risen.inactive_split_bytes.wrapping_add(bytes.max(0) as u64);
        self.change(kind, |figures| {
            figures.inactive_splits.shift(count);
            figures.inactive_split_bytes.shift(bytes);
        });
    }

    #[inline]
    fn counters(&self) -> Counters {
        let inactive = self.joint.inactive_split_bytes.current();
        self.joint.totals.counters().with(Counter::InactiveSplit, inactive)
    }

    fn memory_stats(&self, rare: &MemoryStats) -> Option<MemoryStats> {
        let gauges = |figure: fn(&Figures) -> Peaked, sum: fn(&Risen) -> u64| {
            let [small, large] = self.by_kind.map(|(own, risen)| figure(&own).gauge(sum(&risen)));
            let risen = small.allocated.wrapping_add(large.allocated) as u64;
            PoolGauge { all: figure(&self.joint).gauge(risen), small, large }
        };
        Some(MemoryStats {
            allocation: gauges(|f| f.totals.0.allocations, |r| r.blocks),
            allocated_bytes: gauges(|f| f.totals.0.allocated, |r| r.bytes),
            active: gauges(|f| f.active_blocks, |r| r.blocks),
            active_bytes: gauges(|f| f.totals.0.active, |r| r.bytes),
            requested_bytes: gauges(|f| f.totals.0.requested, |r| r.requested),
            inactive_split: gauges(|f| f.inactive_splits, |r| r.inactive_splits),
            inactive_split_bytes: gauges(|f| f.inactive_split_bytes, |r| r.inactive_split_bytes),
            ..rare.clone()
        })
    }
}
