//! Draws a case's policy, settings and device.

use allocheck_model::policy::Key;
use allocheck_model::sim::{AddressOrder, DeviceSpec};
use allocheck_model::{Bytes, KIB, MIB, Policy, Setup};
use strum::VariantArray;

use super::Plan;
use super::dice::Dice;
use super::sizes::Scale;

/// The values that are drawn for each setting. `L` comes before those that it bounds.
pub(super) const CHOICES: &[(Key, &[&str])] = &[
    (Key::ExpandableSegments, &["True"]),
    (Key::LargeSegmentSizeMb, &["12", "11", "16", "22", "32", "64"]),
    (Key::MaxSplitSizeMb, &["32", "20", "21", "22", "24", "40", "64", "128"]),
    (Key::MaxNonSplitRoundingMb, &["32", "20", "21", "64", "256"]),
    (Key::GarbageCollectionThreshold, &["0.5", "0.1", "0.25", "0.8", "0.95"]),
    (
        Key::RoundupPower2Divisions,
        &[
            "4",
            "1",
            "2",
            "8",
            "64",
            "1024",
            "[2:1,16:2,64:4,>:8]",
            "[1:4,4:0,8:16,>:2]",
            "[>:2]",
            "[8:2]",
        ],
    ),
    (Key::PerProcessMemoryFraction, &["0.5", "0.75", "0.95"]),
    (Key::ExpandableSegmentsReserve, &["0.5", "0.1", "2"]),
];

/// Every pair of the keys, each also with itself.
pub(super) fn pairs(mut keys: Vec<Key>) -> impl Iterator<Item = (Key, Key)> {
    keys.sort_unstable();
    (0..keys.len().pow(2)).filter_map(move |n| {
        let (first, second) = (n / keys.len(), n % keys.len());
        (first <= second).then(|| (keys[first], keys[second]))
    })
}

/// `base` with some of the settings that it leaves open.
pub(super) fn with_settings(plan: &Plan, base: &Policy, dice: &mut Dice) -> Policy {
    let mut policy = base.clone();
    if dice.below(4) == 0 {
        return policy;
    }
    for (key, values) in CHOICES {
        let is_open = plan.keys_under(base).any(|k| k == *key) && base.named().all(|k| k != *key);
        // `N` means nothing without `M`, so it is drawn more often with it.
        let has_use =
            *key == Key::MaxNonSplitRoundingMb && policy.named().any(|k| k == Key::MaxSplitSizeMb);
        // A value that the other settings rule out is dropped.
        if is_open
            && dice.one_in(if has_use { 2 } else { 3 })
            && let Ok(extended) = policy.with(*key, dice.pick(values))
        {
            policy = extended;
        }
    }
    policy
}

/// The policy that a case claims, with its settings.
pub(super) fn policy(
    plan: &Plan,
    crowded: bool,
    choice: &mut Dice,
    mut settings: Dice,
) -> Option<Policy> {
    let base = plan.policies.get(choice.index(plan.policies.len()));
    let base = base.filter(|_| !(plan.unclaimed_too && choice.one_in(4)))?;
    let policy = with_settings(plan, base, &mut settings);
    match crowded && base.settings().memory_fraction.is_none() {
        true => policy.without(Key::PerProcessMemoryFraction).ok(),
        false => Some(policy),
    }
}

pub(super) fn draw(
    plan: &Plan,
    policy: Option<Policy>,
    scale: &Scale,
    crowded: bool,
    [mut choice, mut dice]: [Dice; 2],
) -> Setup {
    let roomy = DeviceSpec::default().capacity.max(scale.largest * 16).min(plan.largest_device);
    // A tight device holds a few of the case's largest requests, often to the byte.
    let tight = |dice: &mut Dice| {
        let unit =
            scale.largest.up(Bytes::mib(2)).min(Bytes::mib(dice.pick(&[20, 20, 2, 1 << 20])));
        let size = (unit * (1 + dice.below(6))).max(scale.largest * dice.pick(&[1, 0, 2, 4, 12]));
        (size.up(Bytes::mib(2)) + Bytes(dice.pick(&[0, 0, 0, 2 * MIB, 4 * MIB, MIB]))).min(roomy)
    };
    let mut device = DeviceSpec {
        capacity: if crowded || dice.below(5) < 2 { roomy } else { tight(&mut dice) },
        addresses: choice.pick(AddressOrder::VARIANTS),
        idle_streams: choice.one_in(16),
        ..DeviceSpec::default()
    };
    if choice.one_in(8) {
        device.page = Bytes(choice.pick(&[2 * MIB, 64 * KIB]));
        device.context = Bytes::mib(choice.pick(&[0, 2, 518]));
        device.reserve = Bytes::mib(choice.pick(&[0, 616]));
        device.mps = choice.one_in(4);
    }

    // Collection needs a limit, so a case that has the one mostly gets the other.
    let limit = policy.as_ref().map(Policy::settings).filter(|settings| {
        let odds = if settings.gc_threshold.is_some() { 7 } else { 2 };
        plan.limits && !crowded && settings.memory_fraction.is_none() && dice.below(8) >= 8 - odds
    });
    let limit = limit.map(|_| tight(&mut dice) + Bytes(dice.pick(&[1, 1, 0, 4096])) - Bytes(1));
    Setup {
        policy,
        limit: limit.filter(|limit| *limit < device.total()),
        contract: plan.contract,
        device,
        start: Vec::new(),
    }
}
