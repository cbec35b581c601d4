//! What each policy or subject makes of a trace, side by side.

mod cost;
mod ignored;
mod min_capacity;
mod sweep;
mod table;

use std::time::Duration;

use allocheck_harness::{Judgement, Replay, Usage};
use allocheck_model::sim::{AddressOrder, DeviceSpec};
use allocheck_model::trace::Expect;
use allocheck_model::{Bytes, Op, Policy, Setup, Trace};
use rayon::iter::Either;
use rayon::prelude::*;
use strum::VariantArray;

pub use min_capacity::MinCapacity;
pub use sweep::{Advice, useful_policies};
pub use table::{COLUMNS, csv};

use crate::job::Job;
use crate::waste::Waste;
use crate::what_if::{Contender, Unmeasured, WhatIf};

/// What is to be said of a what-if on a trace that [`ends_in_oom`] (R59).
pub const ENDS_IN_OOM: &str = "the trace ends in an out-of-memory error, so getting through it does \
    not show that the job would have finished";

/// One contender on one trace.
#[derive(Clone, Debug)]
pub struct Row {
    /// The policy that it follows.
    pub policy: Option<Policy>,
    /// Whether it is of a subject, not of our own allocator for a policy.
    pub is_subject: bool,
    /// Whether the driver's answers were the recorded ones.
    pub is_recorded: bool,
    /// The highest sizes on the trace's own GPU and limit.
    pub peak: Usage,
    /// The least and the greatest peak reserved over the orders of the driver's addresses (R60).
    pub reserved_range: [Bytes; 2],
    /// Peak reserved where nothing is refused.
    pub roomy_peak_reserved: Bytes,
    /// The waste at the fullest moment, if the contender's memory can be told.
    pub waste: Option<Waste>,
    /// The minimum capacity that was found to fit.
    pub min_capacity: MinCapacity,
    /// How many calls obtained or released memory.
    pub driver_calls: u64,
    /// What they would take on a real driver.
    pub driver_time: Duration,
    /// The run itself.
    pub replay: Replay,
    /// The run as far as its last failure, or else its fullest moment.
    pub moment: Replay,
}

impl Row {
    /// Runs the contender as often as it takes.
    pub fn of(what_if: &WhatIf, contender: &Contender) -> Result<Row, Unmeasured> {
        let (setup, policy) = (what_if.setup_for(contender), contender.policy());
        let replay = what_if.replay(contender, None)?;
        let fullest = what_if.replay(contender, Some(replay.course.fullest))?;
        let Usage { requested, reserved, .. } = fullest.last;
        let is_recorded = what_if.recorded_trace(contender).is_some();

        let peak_on =
            |setup| what_if.replay_on(contender, setup, None).map(|run| run.peak.reserved);
        let mut range = [replay.peak.reserved; 2];
        for &addresses in AddressOrder::VARIANTS {
            if depends_on_addresses(policy) && (is_recorded || addresses != setup.device.addresses)
            {
                let device = DeviceSpec { addresses, ..setup.device.clone() };
                let peak = peak_on(Setup { device, ..setup.clone() })?;
                range = [range[0].min(peak), range[1].max(peak)];
            }
        }
        let roomy_peak_reserved =
            match setup.limit.is_some() || replay.shortages() + replay.course.refusals > 0 {
                true => peak_on(on_gpu(&setup, roomy(what_if).max(setup.device.capacity)))?,
                false => replay.peak.reserved,
            };
        Ok(Row {
            policy: policy.cloned(),
            is_subject: matches!(contender, Contender::Subject(..)),
            is_recorded,
            peak: replay.peak,
            reserved_range: range,
            roomy_peak_reserved,
            waste: fullest
                .layout
                .as_ref()
                .map(|layout| Waste::of(layout, requested, reserved, policy)),
            min_capacity: MinCapacity::of(what_if, contender, roomy_peak_reserved)?,
            driver_calls: replay.course.calls.values().sum(),
            driver_time: cost::of(&replay.course.calls, policy),
            moment: match replay.course.last_oom {
                Some(failure) => what_if.replay(contender, Some(failure))?,
                None => fullest,
            },
            replay,
        })
    }

    /// How far the minimum capacity is above the lower bound, as a share of the bound.
    pub fn gap(&self, lower_bound: Bytes) -> Option<f64> {
        let card = self.min_capacity.capacity.filter(|_| lower_bound > Bytes::ZERO)?;
        Some(card.0 as f64 / lower_bound.0 as f64 - 1.0)
    }
}

/// Where ties go by the age of a segment, they do not (V1).
fn depends_on_addresses(policy: Option<&Policy>) -> bool {
    policy.is_none_or(|p| p.family().is_peer() || !p.family().rules().oldest_segment_first)
}

/// A GPU on which no sensible policy is refused.
fn roomy(what_if: &WhatIf) -> Bytes {
    let ample = Bytes(what_if.lower_bound().0.saturating_mul(16)).min(DeviceSpec::LARGEST);
    ample.up(Bytes::mib(2)).max(DeviceSpec::default().capacity)
}

fn on_gpu(setup: &Setup, capacity: Bytes) -> Setup {
    Setup { limit: None, device: DeviceSpec { capacity, ..setup.device.clone() }, ..setup.clone() }
}

/// Every contender on one trace.
pub struct Comparison {
    /// What the trace is called.
    pub name: String,
    /// Its call stacks. Its trace has been taken out.
    pub job: Job,
    /// The trace.
    pub what_if: WhatIf,
    /// Whether its last request is recorded to have failed (R59).
    pub ends_in_oom: bool,
    /// Whether its policies are the [`useful_policies`], and not a choice of the user's.
    pub is_sweep: bool,
    /// Each contender's name and figures.
    pub rows: Vec<(String, Row)>,
    /// The contenders that have no figures, each with the reason.
    pub unmeasured: Vec<(String, Unmeasured)>,
}

impl Comparison {
    /// A comparison with no rows yet, on the trace's own GPU or with this capacity and limit.
    pub fn new(
        name: String,
        mut job: Job,
        capacity: Option<Bytes>,
        limit: Option<Bytes>,
    ) -> Comparison {
        let ends_in_oom = ends_in_oom(&job.trace);
        job.notes.extend(ignored::note(&job.trace));
        let what_if = WhatIf::new(std::mem::take(&mut job.trace), capacity, limit);
        Comparison {
            name,
            job,
            what_if,
            ends_in_oom,
            is_sweep: false,
            rows: Vec::new(),
            unmeasured: Vec::new(),
        }
    }

    /// What the comparison comes to: it passes if every contender got through soundly.
    pub fn judgement(&self) -> Judgement {
        let mut judgement = Judgement::default();
        let measured = self
            .rows
            .iter()
            .map(|(name, row)| (name, Judgement::of_run(&row.replay.run, None, false)));
        let unmeasured = self.unmeasured.iter().map(|(name, why)| (name, why.judgement.clone()));
        for (name, part) in measured.chain(unmeasured) {
            judgement.absorb(Some(&format!("{name} on {}", self.name)), part);
        }
        judgement
    }

    /// What a reader must know to trust the figures.
    pub fn notes(&self) -> Vec<String> {
        let mut notes = [&self.job.notes, self.what_if.inferred()].concat();
        notes.extend(
            self.unmeasured.iter().map(|(name, why)| format!("{name} has no figures: {why}")),
        );
        if self.ends_in_oom {
            notes.push(ENDS_IN_OOM.to_owned());
        }
        if let Some((_, own)) =
            self.rows.iter().find(|(_, row)| row.is_recorded && row.replay.recorded > 0)
        {
            let Replay { matched, recorded, .. } = own.replay;
            notes.push(format!("the recorded policy reproduces {matched} of {recorded} addresses"));
        }
        let card = self.what_if.setup().device.capacity;
        let takes_all =
            |row: &Row| row.driver_calls == 1 && row.roomy_peak_reserved + Bytes::mib(2) > card;
        for (name, _) in self.rows.iter().filter(|(_, row)| takes_all(row)) {
            notes
                .push(format!("{name} takes the whole GPU at once, so go by its minimum capacity"));
        }
        let searches = || self.rows.iter().map(|(_, row)| row.min_capacity);
        let least_thorough =
            searches().filter(|s| s.capacity.is_some()).min_by_key(|s| s.exhaustive);
        notes.extend(least_thorough.map(|search| search.method(self.what_if.lower_bound())));
        if searches().any(|search| search.capacity.is_none()) {
            let largest = DeviceSpec::LARGEST.approximate();
            notes.push(format!("where no minimum capacity is given, even {largest} fails"));
        }
        notes
    }
}

/// Gives each comparison a row for each of its contenders, all in parallel. `done` is called after each.
pub fn run_all(
    comparisons: &mut [Comparison],
    contenders: &[Vec<(String, Contender)>],
    done: impl Fn() + Sync,
) {
    comparisons.par_iter_mut().zip(contenders).for_each(|(one, contenders)| {
        let rows = contenders.par_iter().with_max_len(1).map(|(name, contender)| {
            let row = Row::of(&one.what_if, contender);
            done();
            match row {
                Ok(row) => Either::Left((name.clone(), row)),
                Err(why) => Either::Right((name.clone(), why)),
            }
        });
        (one.rows, one.unmeasured) = rows.collect();
    });
}

/// Whether the last request of a trace is recorded to have failed.
pub fn ends_in_oom(trace: &Trace) -> bool {
    let last =
        trace.ops.iter().rposition(|op| matches!(op, Op::Alloc { .. })).map(|index| index + 1);
    let mut answers = trace.expectations.iter().rev().take_while(|e| Some(e.after) >= last);
    answers.any(|expectation| matches!(expectation.what, Expect::Oom(_)))
}
