//! Times allocators on the same ops, in alternating runs.

mod detail;
mod machine;

use std::time::Duration;

use allocheck_harness::CannotRun;
use allocheck_model::Policy;
use serde::Serialize;

pub use detail::{Detail, KindTime, OpKind};
pub use machine::Machine;

use crate::Loaded;
use crate::timing::{Timing, Workload, setup};

/// A subject, and the policy that it is told if it can be.
pub type Entrant<'a> = (&'a Loaded, Option<Policy>);

/// How a comparison is run.
#[derive(Clone, Debug)]
pub struct Race {
    /// How many times each subject is timed.
    pub rounds: usize,
    /// The longest that a subject warms up, and is then timed, in one round. Otherwise each is one pass.
    pub slice: Duration,
    /// How many threads call a subject, each running the whole workload.
    pub threads: usize,
}

/// One subject's times on one workload, in nanoseconds for an op, by round.
#[derive(Clone, Debug, Serialize)]
pub struct Times(pub Vec<f64>);

impl Times {
    /// The time that this share of the rounds stayed under.
    pub(crate) fn quantile(&self, share: f64) -> f64 {
        let mut sorted = self.0.clone();
        sorted.sort_by(f64::total_cmp);
        sorted[((sorted.len() - 1) as f64 * share).round() as usize]
    }

    /// The median.
    pub fn typical(&self) -> f64 {
        self.quantile(0.5)
    }

    /// The spread of the middle half of the rounds, as a share of the median.
    pub fn noise(&self) -> f64 {
        (self.quantile(0.75) - self.quantile(0.25)) / self.typical()
    }

    /// These times over another subject's, round by round.
    pub fn over(&self, other: &Times) -> Times {
        Times(self.0.iter().zip(&other.0).map(|(own, other)| own / other).collect())
    }
}

impl Race {
    fn timing(&self, workload: &Workload) -> Timing {
        let (slice, threads) = (self.slice, self.threads);
        Timing {
            policy: None,
            capacity: None,
            workload: workload.clone(),
            slice,
            threads,
            each_op: false,
        }
    }

    /// Each subject's times; none for one that cannot be called from that many threads.
    pub fn run(
        &self,
        entrants: &[Entrant],
        workload: &Workload,
        tick: &dyn Fn(),
    ) -> Result<Vec<Option<Times>>, CannotRun> {
        let (mut timing, count) = (self.timing(workload), entrants.len());
        let mut times = vec![Some(Times(Vec::new())); count];
        // Each round starts with the next subject, so that none always runs on a cold or a hot core.
        for index in
            (0..self.rounds).flat_map(|round| (0..count).map(move |turn| (round + turn) % count))
        {
            if let Some(Times(rounds)) = &mut times[index] {
                timing.policy.clone_from(&entrants[index].1);
                match entrants[index].0.subject.time(&timing)?.ns_per_op {
                    Some(time) => rounds.push(time),
                    None => times[index] = None,
                }
            }
            tick();
        }
        Ok(times)
    }

    /// Each subject's ops timed one by one.
    pub fn details(
        &self,
        entrants: &[Entrant],
        workload: &Workload,
    ) -> Result<Vec<Detail>, CannotRun> {
        let mut timing = Timing { each_op: true, threads: 1, ..self.timing(workload) };
        let kinds =
            detail::kinds(&setup(entrants.first().and_then(|first| first.1.clone())), workload)?;
        let detail = |(loaded, policy): &Entrant| {
            timing.policy.clone_from(policy);
            Ok(Detail::of(&loaded.subject.time(&timing)?, &kinds))
        };
        entrants.iter().map(detail).collect()
    }
}
