//! The policies that are compared when none is named, and the best settings among them.

use allocheck_model::policy::Family;
use allocheck_model::{Bytes, Policy, Setup, peers};

use super::{Comparison, Row};

/// Only keys that every modelled version takes, so that the best line can be pasted anywhere.
const SETTINGS: [&str; 13] = [
    "",
    "expandable_segments:True",
    "max_split_size_mb:32",
    "max_split_size_mb:64",
    "max_split_size_mb:128",
    "max_split_size_mb:256",
    "max_split_size_mb:512",
    "roundup_power2_divisions:2",
    "roundup_power2_divisions:4",
    "roundup_power2_divisions:8",
    "roundup_power2_divisions:16",
    "max_split_size_mb:128,roundup_power2_divisions:8",
    "expandable_segments:True,roundup_power2_divisions:16",
];

/// These do nothing without a limit (R17).
const UNDER_A_LIMIT: [&str; 2] =
    ["garbage_collection_threshold:0.6", "garbage_collection_threshold:0.8"];

/// Sizes within this share of each other count as equal, so that luck on one GPU does not decide.
const TIE: f64 = 0.01;

/// The trace's own policy, a sweep of PyTorch's settings, `documented` and the peers, with their names.
pub fn useful_policies(setup: &Setup) -> Vec<(String, Policy)> {
    let own = setup.policy.as_ref();
    let family = own.map(Policy::family).filter(|family| family.is_pytorch());
    let family = family.unwrap_or(Policy::default().family());
    let limited = UNDER_A_LIMIT.iter().filter(|_| setup.limit.is_some());
    let swept =
        SETTINGS.iter().chain(limited).map(|conf| Policy::new(family, conf).expect("it is valid"));
    let others = [Family::Documented].into_iter().chain(peers::all().into_iter().map(Family::Peer));
    let rest = swept.chain(others.map(Policy::plain));
    let rest = rest.filter(|policy| own.is_none_or(|own| !own.is_equivalent(policy)));
    let default = Policy::default().to_string();
    let named = |policy: Policy| (policy.to_string().replacen(&default, "pytorch", 1), policy);
    own.cloned().into_iter().chain(rest).map(named).collect()
}

/// The settings to paste.
pub struct Advice<'a> {
    /// Their row.
    pub row: &'a Row,
    /// Their `PYTORCH_CUDA_ALLOC_CONF`.
    pub conf: String,
}

impl Comparison {
    /// The best of PyTorch's settings. Only a sweep has grounds to advise, and a subject is no setting.
    pub fn advice(&self) -> Option<Advice<'_>> {
        let swept =
            self.rows.iter().map(|(_, row)| row).filter(|row| self.is_sweep && !row.is_subject);
        let row = best_settings(swept)?;
        Some(Advice { row, conf: row.policy.as_ref()?.conf() })
    }
}

/// The PyTorch policy with the fewest failures, then the least minimum capacity, then the lowest peak at
/// unlimited capacity, then the fewest settings.
fn best_settings<'a>(rows: impl IntoIterator<Item = &'a Row>) -> Option<&'a Row> {
    let is_pytorch = |row: &&Row| row.policy.as_ref().is_some_and(|p| p.family().is_pytorch());
    let mut rows: Vec<&Row> = rows.into_iter().filter(is_pytorch).collect();
    let measures: [fn(&Row) -> u64; 3] = [
        |row| row.replay.shortages(),
        |row| row.min_capacity.capacity.unwrap_or(Bytes(u64::MAX)).0,
        // A recorded run may start with a cache that no what-if has.
        |row| match row.is_recorded && row.roomy_peak_reserved == row.peak.reserved {
            true => row.reserved_range[0].0,
            false => row.roomy_peak_reserved.0,
        },
    ];
    for measure in measures {
        let least = rows.iter().map(|row| measure(row)).min()?;
        rows.retain(|row| measure(row) as f64 <= least as f64 * (1.0 + TIE));
    }
    rows.into_iter().min_by_key(|row| row.policy.iter().flat_map(Policy::named).count())
}
