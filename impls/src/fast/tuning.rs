//! A policy's settings, in the form that the hot path reads them.

use allocheck_model::policy::{Family, Reservation, Rules, Settings};
use allocheck_model::{Bytes, Kind, MIB, Setup};

use super::arithmetic::{self, QUANTUM};

#[derive(Debug)]
pub(super) struct Tuning {
    pub family: Family,
    pub rules: &'static Rules,
    pub total: u64,
    pub limit: Option<u64>,
    pub expandable: bool,
    /// Whether any may exist, whatever the setting is now.
    pub has_expandable_segments: bool,
    pub large_segment: u64,
    pub max_split: u64,
    pub non_split_rounding: u64,
    /// The reserved bytes above which idle segments are collected.
    pub collect_above: Option<u64>,
    reservation: Option<Reservation>,
    /// Whether anything is to be done when a segment becomes all free.
    pub watches_idle_segments: bool,
    /// For each slot of the divisions, their logarithm; `None` if all are 0.
    kept_bits: Option<[u8; 16]>,
}

impl Tuning {
    pub fn new(setup: &Setup) -> Tuning {
        let policy = setup.policy.clone().unwrap_or_default();
        let limit = setup.effective_limit().map(|limit| limit.0);
        Tuning::from_settings(policy.family(), policy.settings(), setup.device.total().0, limit)
    }

    fn from_settings(
        family: Family,
        settings: &Settings,
        total: u64,
        limit: Option<u64>,
    ) -> Tuning {
        let collect_above = settings.gc_threshold.zip(limit).map(|(g, l)| (g * l as f64) as u64);
        let kept_bits = settings.divisions.map(|count| count.max(1).trailing_zeros() as u8);
        Tuning {
            family,
            rules: family.rules(),
            total,
            limit,
            expandable: settings.expandable,
            has_expandable_segments: settings.expandable,
            large_segment: settings.large_segment.0,
            max_split: settings.max_split.0,
            non_split_rounding: settings.max_non_split_rounding.0,
            collect_above,
            reservation: settings.reservation,
            watches_idle_segments: collect_above.is_some()
                || family == Family::Documented && settings.expandable,
            kept_bits: Some(kept_bits).filter(|bits| *bits != [0; 16]),
        }
    }

    pub fn reconfigure(&mut self, settings: &Settings) {
        // Ages and expandable segments outlast their settings.
        let (watched, mixed) = (self.watches_idle_segments, self.has_expandable_segments);
        *self = Tuning::from_settings(self.family, settings, self.total, self.limit);
        self.watches_idle_segments |= watched;
        self.has_expandable_segments |= mixed;
    }

    pub fn is_documented(&self) -> bool {
        self.family == Family::Documented
    }

    pub fn is_plain(&self) -> bool {
        let fussy =
            self.has_expandable_segments || self.max_split != u64::MAX || self.kept_bits.is_some();
        !(fussy || self.watches_idle_segments || self.is_documented())
    }

    #[inline]
    pub fn round(&self, request: u64) -> u64 {
        match &self.kept_bits {
            Some(bits) => {
                let kept = bits[arithmetic::division_slot(request) as usize];
                arithmetic::to_division(request, kept.into())
            }
            None if self.is_documented() => arithmetic::to_documented(request),
            None => arithmetic::to_quantum(request),
        }
    }

    pub fn segment_size(&self, size: u64) -> u64 {
        let alone_from = match (self.is_documented(), self.expandable) {
            (true, true) => 0,
            (true, false) => self.large_segment,
            (false, _) => 10 * MIB,
        };
        arithmetic::segment_size(size, self.large_segment, alone_from)
    }

    pub fn page(&self, kind: Kind) -> u64 {
        if kind == Kind::Small || self.is_documented() { 2 * MIB } else { self.large_segment }
    }

    fn usual_reserve(&self) -> u64 {
        self.total + (self.total >> 3)
    }

    /// The setting's own size, before it is rounded to pages, if it is less than the usual one.
    pub fn chosen_reserve(&self) -> Option<Bytes> {
        Some(self.reservation?.on(Bytes(self.total))).filter(|size| size.0 < self.usual_reserve())
    }

    pub fn reservation_size(&self, kind: Kind) -> u64 {
        let wanted = self.chosen_reserve().map_or(self.usual_reserve(), |size| size.0);
        wanted.max(1).next_multiple_of(self.page(kind))
    }

    /// The smallest end that is split off a block.
    pub fn least_spare(&self, kind: Kind) -> u64 {
        match kind {
            Kind::Large if self.is_documented() => 2 * MIB,
            Kind::Large if !self.expandable => MIB + QUANTUM,
            _ => QUANTUM,
        }
    }
}
