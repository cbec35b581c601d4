//! The settings of `PYTORCH_CUDA_ALLOC_CONF`, and the values that each takes (R45-R48).

use serde::{Deserialize, Serialize};
use strum::{Display, EnumString, VariantNames};

use super::{Family, PolicyError};
use crate::{Bytes, GIB, MIB};

/// The name of a setting.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Display,
    EnumString,
    VariantNames,
    Serialize,
    Deserialize,
)]
#[strum(serialize_all = "snake_case")]
#[serde(rename_all = "snake_case")]
#[allow(missing_docs, reason = "the names are PyTorch's")]
pub enum Key {
    ExpandableSegments,
    LargeSegmentSizeMb,
    MaxSplitSizeMb,
    MaxNonSplitRoundingMb,
    GarbageCollectionThreshold,
    #[strum(serialize = "roundup_power2_divisions")]
    RoundupPower2Divisions,
    PerProcessMemoryFraction,
    ExpandableSegmentsReserve,
    ThrowOnCudamallocOom,
    // The keys from here on are accepted under every policy.
    Backend,
    ExpandableSegmentsReserveByClass,
    GraphCaptureRecordStreamReuse,
    PinnedFreeCatchAll,
    PinnedMaxCachedSizeMb,
    PinnedMaxRoundThresholdMb,
    PinnedNumRegisterThreads,
    PinnedReserveSegmentSizeMb,
    PinnedUseBackgroundThreads,
    PinnedUseCudaHostRegister,
    PinnedUseHipHostRegister,
    ReleaseLockOnCudamalloc,
    ReleaseLockOnHipmalloc,
}

/// How much address space an expandable segment reserves, where that is set.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Reservation {
    /// A fraction of the device's total.
    Fraction(f64),
    /// A size.
    Size(Bytes),
}

impl Reservation {
    /// The size on a device of `total` bytes.
    pub fn on(self, total: Bytes) -> Bytes {
        match self {
            Reservation::Fraction(fraction) => Bytes((fraction * total.0 as f64) as u64),
            Reservation::Size(size) => size,
        }
    }
}

/// The values of the settings that affect placement.
#[derive(Clone, Debug, PartialEq)]
pub struct Settings {
    /// `expandable_segments`.
    pub expandable: bool,
    /// `L`: the segment of a mid-sized request, and the page of a large expandable one.
    pub large_segment: Bytes,
    /// `M`: blocks of this size or more are not split. [`Settings::NO_MAX_SPLIT`] if unset.
    pub max_split: Bytes,
    /// `N`: how much a block may exceed a request of `M` or more.
    pub max_non_split_rounding: Bytes,
    /// `G`: the share of the limit above which idle segments are collected.
    pub gc_threshold: Option<f64>,
    /// `D`: the divisions for requests from 2^i MiB up, each 0 or a power of two.
    pub divisions: [u64; 16],
    /// The share of the device that the process may reserve, if below 1.
    pub memory_fraction: Option<f64>,
    /// `expandable_segments_reserve`.
    pub reservation: Option<Reservation>,
}

impl Default for Settings {
    fn default() -> Settings {
        Settings {
            expandable: false,
            large_segment: Bytes::mib(20),
            max_split: Settings::NO_MAX_SPLIT,
            max_non_split_rounding: Bytes::mib(20),
            gc_threshold: None,
            divisions: [0; 16],
            memory_fraction: None,
            reservation: None,
        }
    }
}

impl Settings {
    /// The value of `max_split` that no block reaches.
    pub const NO_MAX_SPLIT: Bytes = Bytes(u64::MAX);

    /// The largest `L` that is taken, so that sums of segment sizes stay far from overflow.
    const LARGEST_SEGMENT_MB: u64 = 1 << 30;

    /// These settings once `named` is applied (R48).
    pub(super) fn reconfigured(
        &self,
        family: Family,
        named: &[(Key, String)],
    ) -> Result<Settings, PolicyError> {
        let mut next = Settings {
            max_split: Settings::NO_MAX_SPLIT,
            max_non_split_rounding: self.large_segment,
            gc_threshold: None,
            divisions: [0; 16],
            ..self.clone()
        };
        // `L` is read first wherever it stands, because it bounds the others.
        for first in [true, false] {
            for (key, value) in named {
                if (*key == Key::LargeSegmentSizeMb) != first {
                    continue;
                }
                if *key < Key::Backend && !family.rules().keys.contains(key) {
                    return Err(PolicyError::ForeignKey { family, key: *key });
                }
                next.set(family, *key, value).map_err(|expected| PolicyError::BadValue {
                    key: *key,
                    expected,
                    value: value.clone(),
                })?;
            }
        }
        // PyTorch takes the pair, and then every large request fails in the driver.
        if next.expandable && !next.large_segment.0.is_multiple_of(2 * MIB) {
            return Err(PolicyError::BadValue {
                key: Key::LargeSegmentSizeMb,
                expected: "even with expandable segments, whose pages it sizes".into(),
                value: (next.large_segment.0 / MIB).to_string(),
            });
        }
        Ok(next)
    }

    /// Sets one value, or says what the key takes.
    fn set(&mut self, family: Family, key: Key, value: &str) -> Result<(), String> {
        let old_parser = family.rules().old_parser;
        let large_mb = self.large_segment.0 / MIB;
        match key {
            Key::ExpandableSegments => self.expandable = boolean(value)?,
            Key::LargeSegmentSizeMb => {
                self.large_segment = mebibytes(value, 11)?;
                if self.large_segment > Bytes::mib(Settings::LARGEST_SEGMENT_MB) {
                    return Err(format!("at most {}", Settings::LARGEST_SEGMENT_MB));
                }
                self.max_non_split_rounding = self.large_segment;
            }
            Key::MaxSplitSizeMb => {
                self.max_split = mebibytes(value, large_mb + u64::from(old_parser))?;
            }
            Key::MaxNonSplitRoundingMb => self.max_non_split_rounding = mebibytes(value, large_mb)?,
            Key::GarbageCollectionThreshold => {
                let threshold = decimal(value).filter(|x| 0.0 < *x && *x < 1.0);
                self.gc_threshold = Some(threshold.ok_or("above 0 and below 1")?);
            }
            Key::RoundupPower2Divisions => {
                divisions(&mut self.divisions, value, old_parser)
                    .ok_or("a power of two, or a list of them such as [256:1,512:2,>:4]")?;
            }
            Key::PerProcessMemoryFraction => {
                let fraction = decimal(value).filter(|x| (0.0..=1.0).contains(x));
                self.memory_fraction = Some(fraction.ok_or("from 0 to 1")?).filter(|x| *x < 1.0);
            }
            Key::ExpandableSegmentsReserve => {
                let amount = decimal(value).filter(|x| *x > 0.0);
                let amount = amount.ok_or("a fraction of the GPU, or GiB as in 16G")?;
                self.reservation = Some(match value.ends_with('G') {
                    true => Reservation::Size(Bytes((amount * GIB as f64) as u64)),
                    false => Reservation::Fraction(amount),
                });
            }
            Key::ThrowOnCudamallocOom if boolean(value)? => {
                return Err("False (early rejection is not modelled)".into());
            }
            Key::Backend if value != "native" => {
                return Err("native (cudaMallocAsync replaces the whole policy)".into());
            }
            _ => {}
        }
        Ok(())
    }
}

fn boolean(text: &str) -> Result<bool, &'static str> {
    match text {
        "True" => Ok(true),
        "False" => Ok(false),
        _ => Err("True or False"),
    }
}

/// The longest numeric prefix; a negative number wraps (R47).
fn integer(text: &str) -> Option<u64> {
    let unsigned = text.strip_prefix(['-', '+']).unwrap_or(text);
    let magnitude: u64 = unsigned.split(|c: char| !c.is_ascii_digit()).next()?.parse().ok()?;
    Some(if text.starts_with('-') { magnitude.wrapping_neg() } else { magnitude })
}

/// The longest numeric prefix. No number has more than a few dozen characters worth reading.
fn decimal(text: &str) -> Option<f64> {
    (1..=text.len().min(64)).rev().find_map(|end| text.get(..end)?.parse().ok())
}

fn mebibytes(text: &str, least: u64) -> Result<Bytes, String> {
    let count = integer(text).filter(|count| *count >= least);
    let count = count.ok_or_else(|| format!("a number of MiB, at least {least}"))?;
    Ok(Bytes::mib(count.min(u64::MAX / MIB)))
}

/// R46, and V4 for the old parser.
fn divisions(table: &mut [u64; 16], text: &str, old_parser: bool) -> Option<()> {
    let Some(list) = text.strip_prefix('[') else {
        table.fill(integer(text).filter(|count| count.is_power_of_two())?);
        return Some(());
    };
    let mut last_set = None;
    for item in list.strip_suffix(']')?.split_terminator(',') {
        let (bound, count) = item.split_once(':')?;
        let count = integer(count).filter(|count| *count == 0 || count.is_power_of_two())?;
        if bound == ">" {
            table[last_set.unwrap_or(0) + usize::from(!old_parser)..].fill(count);
        } else {
            let slot = integer(bound).filter(|b| b.is_power_of_two())?.ilog2().min(15) as usize;
            table[if last_set.is_none() { 0 } else { slot }..=slot].fill(count);
            last_set = Some(slot);
        }
    }
    Some(())
}
