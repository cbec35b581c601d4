//! PyTorch's `memory_stats()` (R35-R38).

use std::collections::{BTreeMap, BTreeSet};
use std::sync::LazyLock;

use serde::{Deserialize, Serialize};

use crate::{Bytes, Counter, Counters, Kind};

/// A quantity with its history (R35).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[repr(C)]
pub struct Gauge {
    /// The value now.
    pub current: i64,
    /// The highest value so far.
    pub peak: i64,
    /// The sum of all rises.
    pub allocated: i64,
    /// The sum of all falls.
    pub freed: i64,
}

impl Gauge {
    /// One rise, or one fall if `change` is negative.
    #[inline]
    pub fn shift(&mut self, change: i64) {
        self.current += change;
        self.peak = self.peak.max(self.current);
        self.allocated = self.allocated.wrapping_add(change.max(0));
        self.freed = self.freed.wrapping_sub(change.min(0));
    }

    fn fields(&self) -> [(&'static str, i64); 4] {
        let Gauge { current, peak, allocated, freed } = *self;
        [("current", current), ("peak", peak), ("allocated", allocated), ("freed", freed)]
    }
}

/// A gauge for each kind of pool, and one for both.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[repr(C)]
pub struct PoolGauge {
    /// Both kinds.
    pub all: Gauge,
    /// Small pools.
    pub small: Gauge,
    /// Large pools.
    pub large: Gauge,
}

impl PoolGauge {
    /// One rise or fall in a pool of this kind.
    #[inline]
    pub fn shift(&mut self, kind: Kind, change: i64) {
        self.all.shift(change);
        match kind {
            Kind::Small => self.small.shift(change),
            Kind::Large => self.large.shift(change),
        }
    }

    /// The present total, for a gauge of bytes.
    pub fn bytes(&self) -> Bytes {
        Bytes(self.all.current as u64)
    }
}

/// Every statistic, under PyTorch's names.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[repr(C)]
#[allow(missing_docs, reason = "R36 and R38 define each name")]
pub struct MemoryStats {
    pub allocation: PoolGauge,
    pub allocated_bytes: PoolGauge,
    pub active: PoolGauge,
    pub active_bytes: PoolGauge,
    pub requested_bytes: PoolGauge,
    pub segment: PoolGauge,
    pub reserved_bytes: PoolGauge,
    pub inactive_split: PoolGauge,
    pub inactive_split_bytes: PoolGauge,
    pub oversize_allocations: Gauge,
    pub oversize_segments: Gauge,
    pub num_device_alloc: i64,
    pub num_device_free: i64,
    pub num_alloc_retries: i64,
    pub num_ooms: i64,
    pub num_sync_all_streams: i64,
    pub max_split_size: i64,
}

impl MemoryStats {
    /// The 122 keys of `memory_stats()`, with their values.
    pub fn by_key(&self) -> BTreeMap<String, i64> {
        let by_pool = [
            ("allocation", &self.allocation),
            ("allocated_bytes", &self.allocated_bytes),
            ("active", &self.active),
            ("active_bytes", &self.active_bytes),
            ("requested_bytes", &self.requested_bytes),
            ("segment", &self.segment),
            ("reserved_bytes", &self.reserved_bytes),
            ("inactive_split", &self.inactive_split),
            ("inactive_split_bytes", &self.inactive_split_bytes),
        ];
        let gauges = by_pool
            .into_iter()
            .flat_map(|(name, gauge)| {
                [("all", gauge.all), ("small_pool", gauge.small), ("large_pool", gauge.large)]
                    .map(|(pool, gauge)| (format!("{name}.{pool}"), gauge))
            })
            .chain([
                ("oversize_allocations".to_owned(), self.oversize_allocations),
                ("oversize_segments".to_owned(), self.oversize_segments),
            ]);
        let plain = [
            ("num_device_alloc", self.num_device_alloc),
            ("num_device_free", self.num_device_free),
            ("num_alloc_retries", self.num_alloc_retries),
            ("num_ooms", self.num_ooms),
            ("num_sync_all_streams", self.num_sync_all_streams),
            ("max_split_size", self.max_split_size),
        ];
        gauges
            .flat_map(|(name, gauge)| {
                gauge.fields().map(|(field, value)| (format!("{name}.{field}"), value))
            })
            .chain(plain.map(|(name, value)| (name.to_owned(), value)))
            .collect()
    }

    /// The keys alone.
    pub fn keys() -> &'static BTreeSet<String> {
        static KEYS: LazyLock<BTreeSet<String>> =
            LazyLock::new(|| MemoryStats::default().by_key().into_keys().collect());
        &KEYS
    }

    /// Whether a key depends on the order in which PyTorch visits streams, a hash order (R24).
    pub fn depends_on_stream_order(key: &str) -> bool {
        key.starts_with("inactive_split") && !key.ends_with(".current")
    }

    /// The present values.
    #[inline]
    pub fn counters(&self) -> Counters {
        Counters::default()
            .with(Counter::Requested, self.requested_bytes.bytes().0)
            .with(Counter::Allocated, self.allocated_bytes.bytes().0)
            .with(Counter::Active, self.active_bytes.bytes().0)
            .with(Counter::Reserved, self.reserved_bytes.bytes().0)
            .with(Counter::InactiveSplit, self.inactive_split_bytes.bytes().0)
            .with(Counter::Allocations, self.allocation.all.current as u64)
            .with(Counter::Retries, self.num_alloc_retries as u64)
            .with(Counter::Ooms, self.num_ooms as u64)
    }
}
