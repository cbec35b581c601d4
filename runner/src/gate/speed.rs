//! Whether the new side is slower, by more than the noise can explain.

use std::time::Duration;

use allocheck_harness::Judgement;
use serde::Serialize;

use super::{Gate, Measured, SIDES};
use crate::bench::{Attempt, Race, Times, Untimed};
use crate::timing::Workload;

/// A trace that cannot be repeated is over before a clock can tell, unless it has this many steps.
const FEWEST_STEPS_ONCE: usize = 2_000;

/// How many rounds a measurement has. A slow subject gets fewer, once the time has passed.
#[derive(Clone, Copy)]
struct Rounds {
    fewest: usize,
    most: usize,
    time: Duration,
}

const FIRST_LOOK: Rounds = Rounds { fewest: 3, most: 7, time: Duration::from_secs(3) };
const SECOND_LOOK: Rounds = Rounds { fewest: 9, most: 21, time: Duration::from_secs(15) };

/// The two sides on one workload.
#[derive(Clone, Debug, Serialize)]
pub struct SpeedRow {
    /// The workload's name.
    pub workload: String,
    /// The median time of an op, old and new.
    pub ns_per_op: [f64; 2],
    /// New over old: the median of the rounds.
    pub ratio: f64,
    /// The least that the ratio can be, given the noise.
    pub ratio_at_least: f64,
    /// New over old in the best round of each. Noise only ever adds time.
    pub ratio_of_best: f64,
}

impl SpeedRow {
    fn of(workload: &str, [old, new]: &[Times; 2]) -> SpeedRow {
        let (ratios, ratio_of_best) = (new.over(old), new.quantile(0.0) / old.quantile(0.0));
        SpeedRow {
            workload: workload.to_owned(),
            ns_per_op: [old.typical(), new.typical()],
            ratio: ratios.typical(),
            ratio_at_least: ratios.quantile(0.25).min(ratio_of_best),
            ratio_of_best,
        }
    }

    /// Times the sides with `measure`. What looks slower is timed again at greater length.
    fn measure<E>(
        workload: &str,
        limit: f64,
        mut measure: impl FnMut(Rounds) -> Result<[Times; 2], E>,
    ) -> Result<SpeedRow, E> {
        let first = SpeedRow::of(workload, &measure(FIRST_LOOK)?);
        if first.ratio.max(first.ratio_of_best) <= limit {
            return Ok(first);
        }
        Ok(SpeedRow::of(workload, &measure(SECOND_LOOK)?))
    }

    fn judgement(&self, limit: f64) -> Judgement {
        let (SpeedRow { workload, ratio, .. }, mut judgement) = (self, Judgement::default());
        if self.ratio_at_least > limit {
            judgement.fail(format!("an op on {workload} is {ratio:.2} times slower"));
        } else if ratio.min(self.ratio_of_best) > limit {
            judgement.doubt(format!(
                "an op on {workload} looks {ratio:.2} times slower, but the rounds disagree; run it \
                 again on a quieter machine, or raise --max-slowdown"
            ));
        }
        judgement
    }
}

impl Gate<'_> {
    pub(super) fn compare_speed(&self, measured: &mut Measured, workload: &Workload) {
        let (name, limit) = (&workload.name, 1.0 + self.thresholds.slowdown);
        if !workload.is_repeated() && workload.fewest_steps() < FEWEST_STEPS_ONCE {
            measured.untimed.push(name.clone());
            measured
                .skipped
                .push(format!("speed on {name}, which is short and cannot be repeated"));
            return;
        }
        let untimed = match SpeedRow::measure(name, limit, |rounds| self.time(workload, rounds)) {
            Ok(row) => {
                measured.judgement.absorb(None, row.judgement(limit));
                return measured.speed.push(row);
            }
            Err(untimed) => untimed,
        };
        measured.untimed.push(name.clone());
        for (side, why) in untimed.iter().enumerate() {
            let Some(why) = why else { continue };
            measured.skipped.push(format!("speed on {name}: {}: {why}", SIDES[side]));
            match why {
                Untimed::Ended(run) if run.cut.is_some() => {
                    run.cut.into_iter().for_each(|cut| measured.stop(cut, side, name));
                }
                // The change may be the very one that mends the old side.
                _ if side == 0 => {}
                Untimed::Unserved(..) if untimed[0].is_some() => {}
                Untimed::Unserved(..) => {
                    measured.judgement.fail(format!("on {name}, {why} and the old side none"));
                }
                _ => measured.judgement.absorb(Some(&format!("timing {name}")), why.judgement()),
            }
        }
    }

    /// Both sides' times, or why each has none.
    fn time(
        &self,
        workload: &Workload,
        rounds: Rounds,
    ) -> Result<[Times; 2], [Option<Untimed>; 2]> {
        let (slice, contract, bounds) = (Duration::from_millis(40), self.contract, self.bounds);
        let race = Race { rounds: rounds.most, slice, threads: 1, contract, bounds };
        let entrants = self.sides.each_ref().map(|side| (side.loaded, side.policy.clone()));
        let time_left = bounds.ending_after(rounds.time);
        let goes_on = |times: &[Attempt]| match times {
            [Ok(old), Ok(_)] => old.0.len() < rounds.fewest || !time_left.have_expired(),
            _ => false,
        };
        let results = <[_; 2]>::try_from(race.run(&entrants, workload, &goes_on));
        match results.expect("there are two sides") {
            [Ok(old), Ok(new)] => Ok([old, new]),
            results => Err(results.map(Result::err)),
        }
    }
}

#[cfg(test)]
mod tests {
    use allocheck_harness::Verdict::{self, Fail, Inconclusive, Pass};

    use super::*;

    /// The verdict when the old side always takes 100 ns, and the new one these times in turn.
    fn verdict(first_look: &[f64], second_look: &[f64]) -> Verdict {
        let mut looks = [first_look, second_look].into_iter();
        let measure = |rounds: Rounds| {
            let new = looks.next().unwrap().iter().cycle().take(rounds.most).copied().collect();
            Ok::<_, ()>([Times(vec![100.0; rounds.most]), Times(new)])
        };
        SpeedRow::measure("w", 1.25, measure).unwrap().judgement(1.25).verdict()
    }

    #[test]
    fn a_slowdown_fails_and_noise_does_not() {
        for (first_look, second_look, wanted) in [
            (&[124.0][..], &[900.0][..], Pass),
            (&[126.0], &[126.0], Fail),
            (&[200.0, 900.0], &[900.0, 200.0], Fail),
            // A busy moment that has passed.
            (&[300.0], &[100.0], Pass),
            // A busy machine, on which one round got through.
            (&[300.0], &[300.0, 300.0, 300.0, 300.0, 300.0, 300.0, 101.0], Pass),
            // One round that was timed too short does not end the search.
            (&[200.0, 200.0, 90.0], &[200.0], Fail),
        ] {
            assert_eq!(verdict(first_look, second_look), wanted, "{first_look:?} {second_look:?}");
        }
    }

    #[test]
    fn a_slowdown_that_noise_hides_is_no_pass() {
        let old = Times([100.0, 100.0, 400.0].repeat(7));
        let row = SpeedRow::of("w", &[old, Times(vec![200.0; 21])]);
        assert_eq!(row.judgement(1.25).verdict(), Inconclusive);
    }
}
