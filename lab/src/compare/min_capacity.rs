//! The minimum capacity on which no request fails.
//!
//! Fitting is not monotone: on a smaller GPU the cache is flushed at other moments, which can leave
//! a better layout. So a bisection finds one edge, and then GPUs below it are tried, all of them if
//! the trace is short enough.

use allocheck_model::Bytes;
use allocheck_model::sim::DeviceSpec;

use super::on_gpu;
use crate::what_if::{Contender, Unmeasured, WhatIf};

const STEP: Bytes = Bytes::mib(2);

/// What is spent on the GPUs below the first edge, in ops.
struct Budget {
    in_all: u64,
    /// What starting a run counts as.
    per_run: u64,
}

const POLICY_BUDGET: Budget = Budget { in_all: 2_000_000, per_run: 200 };

/// A subject is checked as it runs.
const SUBJECT_BUDGET: Budget = Budget { in_all: 100_000, per_run: 2_000 };

/// The fewest such GPUs.
const FEWEST_PROBES: u64 = 3;

/// The result of a search.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct MinCapacity {
    /// A GPU that fits, where one of 2 MiB less does not. Nothing, if none was found.
    pub capacity: Option<Bytes>,
    /// How many GPUs were tried.
    pub tried: u64,
    /// Whether every smaller one was.
    pub exhaustive: bool,
}

impl MinCapacity {
    /// What was searched.
    pub(super) fn method(self, lower_bound: Bytes) -> String {
        let bound = lower_bound.approximate();
        match self.exhaustive {
            true => format!(
                "for the minimum capacity, every 2 MiB from the lower bound, {bound}, was tried"
            ),
            false => format!(
                "the minimum capacity fits and 2 MiB less does not. It was found by bisection from the \
                 lower bound, {bound}, and by evenly spaced tries below that; fitting is not \
                 monotone, so a GPU in between may fit too"
            ),
        }
    }

    /// Searches with no limit set. `guess` is a capacity that probably fits.
    pub(super) fn of(
        what_if: &WhatIf,
        contender: &Contender,
        guess: Bytes,
    ) -> Result<MinCapacity, Unmeasured> {
        let setup = what_if.setup_for(contender);
        let mut tried = 0;
        let mut fits = |steps: u64| {
            tried += 1;
            what_if.fits(contender, on_gpu(&setup, STEP * steps))
        };
        let least = what_if.lower_bound().0.div_ceil(STEP.0);
        let mut high = guess.0.div_ceil(STEP.0).min(least.saturating_mul(2) + 32).max(least);
        // Others on the GPU may hold any amount, so there is no smaller point at which to give up.
        let most = DeviceSpec::LARGEST.0 / STEP.0;
        let mut growth = 2;
        while high > most || !fits(high)? {
            if high >= most {
                return Ok(MinCapacity { capacity: None, tried, exhaustive: false });
            }
            (high, growth) = ((high.max(1) * growth).min(most), growth * 2);
        }
        let edge = bisect(least, high, &mut fits)?;
        let budget = match contender {
            Contender::Policy(_) => POLICY_BUDGET,
            Contender::Subject(..) => SUBJECT_BUDGET,
        };
        let probes =
            (budget.in_all / (what_if.length() as u64 + budget.per_run)).max(FEWEST_PROBES);
        let stride = (edge - least).div_ceil(probes).max(1);
        let mut found = edge;
        for steps in (least..edge).step_by(stride as usize) {
            if fits(steps)? {
                found = bisect((steps + 1).saturating_sub(stride).max(least), steps, &mut fits)?;
                break;
            }
        }
        Ok(MinCapacity { capacity: Some(STEP * found), tried, exhaustive: stride == 1 })
    }
}

/// An edge between `high`, which fits, and `low`, below which the next does not.
fn bisect(
    mut low: u64,
    mut high: u64,
    fits: &mut impl FnMut(u64) -> Result<bool, Unmeasured>,
) -> Result<u64, Unmeasured> {
    while low < high {
        let middle = low.midpoint(high);
        if fits(middle)? { high = middle } else { low = middle + 1 }
    }
    Ok(high)
}
