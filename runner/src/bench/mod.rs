//! Times allocators on the same ops, in alternating runs.

mod detail;
mod machine;

use std::fmt;
use std::time::Duration;

use allocheck_harness::{Bounds, CannotRun, Judgement, Run};
use allocheck_model::sim::DeviceSpec;
use allocheck_model::{Bytes, Contract, Policy, Setup};
use serde::Serialize;

pub use detail::{Detail, KindTime, OpKind};
pub use machine::Machine;

use crate::Loaded;
use crate::timing::{Sample, Timing, Workload};

/// A subject, and the policy that it is told if it can be.
pub type Entrant<'a> = (&'a Loaded, Option<Policy>);

/// How a comparison is run.
#[derive(Clone)]
pub struct Race<'a> {
    /// How many times each subject is timed.
    pub rounds: usize,
    /// The longest that a subject warms up, and is then timed, in one round. Otherwise each is one pass.
    pub slice: Duration,
    /// How many threads call a subject, each running the whole workload.
    pub threads: usize,
    /// What the subjects are spared.
    pub contract: Contract,
    /// What can end a round early.
    pub bounds: Bounds<'a>,
}

/// All that was measured of one subject on one workload.
#[derive(Clone, Debug)]
pub struct Measurement {
    /// Its times on one thread.
    pub alone: Times,
    /// Those on 2 threads, on 3, and so on; none if it cannot be shared.
    pub shared: Vec<Option<Times>>,
    /// Its ops timed one by one.
    pub detail: Detail,
}

/// One subject's times on a workload, or why it has none.
pub type Attempt = Result<Times, Untimed>;

/// Why a subject has no times on a workload.
#[derive(Clone, Debug)]
pub enum Untimed {
    /// It cannot be called from that many threads.
    NotShared,
    /// It crashed or hung, or was too slow.
    Ended(Box<Run>),
    /// It failed this many of that many requests, which is less work than serving them.
    Unserved(u64, u64),
    /// It cannot be run at all.
    CannotRun(CannotRun),
}

impl Untimed {
    /// What that comes to.
    pub fn judgement(&self) -> Judgement {
        let mut judgement = Judgement::default();
        match self {
            Untimed::NotShared => {}
            Untimed::Ended(run) => judgement = Judgement::of_run(run, None, false),
            Untimed::Unserved(..) | Untimed::CannotRun(_) => judgement.doubt(self.to_string()),
        }
        judgement
    }
}

impl fmt::Display for Untimed {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Untimed::NotShared => write!(f, "it cannot be called from several threads"),
            Untimed::Ended(run) => match &run.violation {
                Some(violation) => write!(f, "{violation}"),
                None => write!(f, "it did not get through the workload in time"),
            },
            Untimed::Unserved(failed, all) => write!(f, "it failed {failed} of {all} requests"),
            Untimed::CannotRun(error) => write!(f, "{error}"),
        }
    }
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

impl Race<'_> {
    /// A trace keeps its own settings, unless the entrant's policy names some.
    fn setup(&self, (loaded, claimed): &Entrant, workload: &Workload) -> Setup {
        let has_settings = claimed.as_ref().is_some_and(|policy| policy.named().next().is_some());
        let policy = match &workload.trace {
            Some(trace) if !has_settings => {
                loaded.policy_in(&trace.setup, claimed.as_ref()).or(trace.setup.policy.clone())
            }
            _ => claimed.clone(),
        };
        let mut setup = workload.setup(policy);
        setup.contract = self.contract.or(setup.contract);
        // Each thread runs the whole workload.
        let for_all = |size: Bytes| Bytes(size.0.saturating_mul(self.threads as u64));
        setup.limit = setup.limit.map(for_all);
        setup.device.capacity = for_all(setup.device.capacity).min(DeviceSpec::LARGEST);
        setup
    }

    fn timing(&self, workload: &Workload) -> Timing {
        let (slice, threads) = (self.slice, self.threads);
        Timing {
            setup: Setup::default(),
            workload: workload.clone(),
            slice,
            threads,
            each_op: false,
        }
    }

    fn sample(&self, entrant: &Entrant, timing: &mut Timing) -> Result<Sample, Untimed> {
        timing.setup = self.setup(entrant, &timing.workload);
        let sample = entrant.0.subject.time(timing, self.bounds).map_err(Untimed::CannotRun)?;
        let sample @ Sample { requests, failed, .. } = sample.map_err(Untimed::Ended)?;
        if failed > 0 && (failed * 2 > requests || !timing.workload.is_short_of_memory()) {
            return Err(Untimed::Unserved(failed, requests));
        }
        Ok(sample)
    }

    /// Each subject's times. One that cannot be timed drops out, and the others go on for as long as
    /// `goes_on`, which is asked after each round, says so.
    pub fn run(
        &self,
        entrants: &[Entrant],
        workload: &Workload,
        goes_on: &dyn Fn(&[Attempt]) -> bool,
    ) -> Vec<Attempt> {
        let (mut timing, count) = (self.timing(workload), entrants.len());
        let mut times = vec![Ok(Times(Vec::new())); count];
        for round in 0..self.rounds {
            // Each round starts with the next subject, so that none always runs on a cold or a hot core.
            for index in (0..count).map(|turn| (round + turn) % count) {
                let Ok(Times(rounds)) = &mut times[index] else { continue };
                let sample = self.sample(&entrants[index], &mut timing);
                match sample.and_then(|sample| sample.ns_per_op.ok_or(Untimed::NotShared)) {
                    Ok(time) => rounds.push(time),
                    Err(why) => times[index] = Err(why),
                }
            }
            if !goes_on(&times) {
                break;
            }
        }
        times
    }

    /// Times each subject on one thread, on 2 to `most_threads`, and op by op. `tick` follows each round.
    pub fn measure(
        &self,
        entrants: &[Entrant],
        workload: &Workload,
        most_threads: usize,
        tick: &dyn Fn(),
    ) -> Result<Vec<Result<Measurement, Untimed>>, CannotRun> {
        let on = |threads, entrants: &[Entrant]| {
            Race { threads, ..self.clone() }.run(entrants, workload, &|_| {
                tick();
                true
            })
        };
        let mut each_op = Timing { each_op: true, ..self.timing(workload) };
        let mut kinds = Vec::new();
        let mut all = Vec::new();
        for (entrant, alone) in entrants.iter().zip(on(1, entrants)) {
            let sampled = alone.and_then(|alone| Ok((alone, self.sample(entrant, &mut each_op)?)));
            if let Ok((_, Sample { warm_up, ops, .. })) = &sampled
                && kinds.len() < warm_up + ops.len()
            {
                kinds = detail::kinds(
                    &self.setup(&entrants[0], workload),
                    workload,
                    warm_up + ops.len(),
                )?;
            }
            all.push(sampled.map(|(alone, sample)| Measurement {
                alone,
                shared: Vec::new(),
                detail: Detail::of(&sample, &kinds),
            }));
        }
        for threads in 2..=most_threads {
            let sound: Vec<_> = (0..all.len()).filter(|index| all[*index].is_ok()).collect();
            let sound_entrants: Vec<_> =
                sound.iter().map(|index| entrants[*index].clone()).collect();
            for (index, times) in sound.into_iter().zip(on(threads, &sound_entrants)) {
                match (times, &mut all[index]) {
                    (Ok(times), Ok(measurement)) => measurement.shared.push(Some(times)),
                    (Err(Untimed::NotShared), Ok(measurement)) => measurement.shared.push(None),
                    (Err(why), result) => *result = Err(why),
                    (Ok(_), Err(_)) => unreachable!("only the sound ones were run"),
                }
            }
        }
        Ok(all)
    }
}
