//! Turns a tape of words into a case.
//!
//! The first few words choose the setup and the mix of ops, and each later word is one op. So any
//! source of words makes valid cases, proptest and a fuzzer alike, and dropping a word drops an op.
//! Ops are chosen as the case runs, which lets sizes aim at the holes and the room that exist now.

mod dice;
mod ops;
mod setup;
mod sizes;
mod tape;

use allocheck_model::policy::{Family, Key};
use allocheck_model::{Bytes, Contract, Policy, Setup, Trace};
use proptest::prelude::{Strategy, any};
use serde::{Deserialize, Serialize};

use crate::{CannotRun, Factory, Run, Session, Watcher};
use dice::Dice;
use ops::Mix;
pub use tape::Tape;

/// How many words come before those of the ops.
pub const HEADER_WORDS: usize = 6;

/// A case of at least this many ops keeps most of its blocks, to see the allocator crowded.
const CROWD: usize = 20_000;

/// How many ops a case goes on for after a violation that does not stop it.
const AFTERMATH: usize = 64;

/// What cases are drawn from.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Plan {
    /// The policies that the subject claims, one for each case. With none, there is no model.
    pub policies: Vec<Policy>,
    /// Whether some cases claim no policy all the same, and so run with no model.
    pub unclaimed_too: bool,
    /// The settings that are drawn where the policy has them and does not name them.
    pub drawn: Vec<Key>,
    /// Whether the subject can be given a limit.
    pub limits: bool,
    /// Whether settings also change in mid-case.
    pub reconfigure: bool,
    /// Whether any driver call may be refused, and not only those for memory. Then only safety counts.
    pub all_faults: bool,
    /// What the subject is spared, beyond what its own features say.
    pub contract: Contract,
    /// The largest device, and about the largest request that succeeds.
    pub largest_device: Bytes,
    /// About the most that a case's requests add up to, for a device on which each byte costs time.
    pub bytes_per_case: Bytes,
    /// Whether sizes are uniform over a case's range, and aim at nothing: a baseline to measure by.
    pub uniform_sizes: bool,
}

impl Default for Plan {
    fn default() -> Plan {
        Plan {
            policies: Vec::new(),
            unclaimed_too: false,
            drawn: setup::CHOICES.iter().map(|(key, _)| *key).collect(),
            limits: true,
            reconfigure: false,
            all_faults: false,
            contract: Contract::default(),
            largest_device: Bytes(1 << 38),
            bytes_per_case: Bytes(u64::MAX),
            uniform_sizes: false,
        }
    }
}

impl Plan {
    /// Cases under these policies.
    pub fn claiming(policies: impl IntoIterator<Item = Policy>) -> Plan {
        Plan { policies: policies.into_iter().collect(), ..Plan::default() }
    }

    /// Cases under every policy that the fast allocator has.
    pub fn every_policy() -> Plan {
        Plan { reconfigure: true, ..Plan::claiming(Family::ALL.map(Policy::plain)) }
    }

    /// The same for a subject that can be given no setting and no limit.
    #[must_use]
    pub fn without_settings(self) -> Plan {
        Plan { drawn: Vec::new(), limits: false, ..self }
    }

    /// The settings that a case under `policy` may have.
    fn keys_under(&self, policy: &Policy) -> impl Iterator<Item = Key> {
        let has = |key: &Key| policy.family().rules().keys.contains(key);
        self.drawn.iter().copied().filter(has)
    }

    /// Whether a subject with this plan answers for a trace with this setup.
    pub fn covers(&self, setup: &Setup) -> bool {
        let Some(policy) = &setup.policy else {
            return self.policies.is_empty() || self.unclaimed_too;
        };
        self.policies.iter().any(|claimed| {
            let is_known = |key| self.drawn.contains(&key) || claimed.named().any(|own| own == key);
            claimed.family() == policy.family() && policy.named().all(is_known)
        })
    }

    /// How many pairs of different settings some case could have.
    pub fn possible_pairs(&self) -> usize {
        let pairs = self.policies.iter().flat_map(|policy| {
            setup::pairs(self.keys_under(policy).chain(policy.named()).collect())
        });
        pairs.filter(|(a, b)| a != b).collect::<std::collections::BTreeSet<_>>().len()
    }
}

/// Tapes with a number of ops in `ops`, for use in a `proptest!` test.
pub fn tapes(ops: std::ops::Range<usize>) -> impl Strategy<Value = Vec<u64>> {
    proptest::collection::vec(any::<u64>(), HEADER_WORDS + ops.start..HEADER_WORDS + ops.end)
}

/// The setup that a tape spells.
pub fn setup_of(plan: &Plan, tape: &[u64]) -> Setup {
    header(plan, tape).0
}

fn header(plan: &Plan, tape: &[u64]) -> (Setup, sizes::Scale, [Dice; 2]) {
    let [mut choice, settings, device, scale, mix, weights] =
        std::array::from_fn(|index| Dice::new(tape.get(index).copied().unwrap_or(0)));
    let crowded = tape.len() >= CROWD;
    let policy = setup::policy(plan, crowded, &mut choice, settings);
    let affordable = Bytes(plan.bytes_per_case.0 / tape.len().max(1) as u64);
    let scale =
        sizes::Scale::draw(scale, policy.as_ref(), crowded, plan.largest_device.min(affordable));
    (setup::draw(plan, policy, &scale, crowded, [choice, device]), scale, [mix, weights])
}

/// Runs the case that a tape spells.
pub fn explore(
    new: &Factory,
    plan: &Plan,
    tape: &[u64],
    watcher: &mut dyn Watcher,
) -> Result<Run, CannotRun> {
    let (setup, scale, dice) = header(plan, tape);
    let words = tape.get(HEADER_WORDS..).unwrap_or_default();
    let mut session = Session::start(new, &setup, words.len())?;
    let mut mix = Mix::draw(plan, &setup, session.features(), scale, words.len(), dice);
    let mut ops = Vec::with_capacity(words.len());
    for &word in words {
        if session.has_stopped()
            || mix.is_stuck()
            || session.violation().is_some_and(|v| ops.len() > v.step + AFTERMATH)
        {
            break;
        }
        let op = mix.next(&session, &mut Dice::new(word));
        if session.goes_on(watcher, Some(&op)) {
            session.apply(&op);
            ops.push(op);
        }
    }
    let mut run = session.finish_watched(watcher);
    let named = setup.policy.iter().flat_map(Policy::named).collect();
    run.coverage.setting_pairs.extend(setup::pairs(named));
    if run.violation.is_some() || !run.findings.is_empty() {
        run.trace = Some(Trace::new(setup, ops));
    }
    Ok(run)
}
