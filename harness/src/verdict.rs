//! The one place that decides what a run comes to, for the library and for every command.
//!
//! A pass has to be earned. So there is no way to set a verdict: a [`Judgement`] starts as a pass, and
//! each reason against it can only make it worse.

use std::fmt;

use allocheck_model::{Bytes, Trace};
use serde::Serialize;

use crate::{Check, Cut, Failure, Replay, Report, Run, Violation};

/// How far a guessed replay's peak may be from the recorded one.
const PEAK_TOLERANCE: f64 = 0.05;

/// With fewer requests than this, it says little that most of them failed.
const ENOUGH_REQUESTS: u64 = 200;

/// What a run comes to, from best to worst.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, strum::Display, Serialize,
)]
#[strum(serialize_all = "lowercase")]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    /// The work that was asked for was done, the subject served what it could, and nothing was violated.
    #[default]
    Pass,
    /// The checks held, and a mismatch with the recording may be owed to something that was guessed.
    Approximate,
    /// Nothing was violated, but the run did not earn a pass.
    Inconclusive,
    /// Something was violated.
    Fail,
}

impl Verdict {
    /// The exit status of a command with this verdict.
    pub fn exit_status(self) -> u8 {
        match self {
            Verdict::Pass | Verdict::Approximate => 0,
            Verdict::Fail => 1,
            Verdict::Inconclusive => 2,
        }
    }
}

/// A verdict, and the reasons for it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Judgement {
    verdict: Verdict,
    reasons: Vec<String>,
}

impl Judgement {
    /// The verdict.
    pub fn verdict(&self) -> Verdict {
        self.verdict
    }

    /// Why it is that and no better, with what to change. A pass has none.
    pub fn reasons(&self) -> &[String] {
        &self.reasons
    }

    fn add(&mut self, verdict: Verdict, reason: String) {
        if verdict > self.verdict {
            *self = Judgement { verdict, reasons: Vec::new() };
        }
        if verdict == self.verdict && !self.reasons.contains(&reason) {
            self.reasons.push(reason);
        }
    }

    /// Adds something that was violated.
    pub fn fail(&mut self, reason: impl Into<String>) {
        self.add(Verdict::Fail, reason.into());
    }

    /// Adds something that keeps the run from earning a pass.
    pub fn doubt(&mut self, reason: impl Into<String>) {
        self.add(Verdict::Inconclusive, reason.into());
    }

    /// Adds the judgement of one part of the run, whose reasons are said to be about `part` if it has a name.
    pub fn absorb(&mut self, part: Option<&str>, other: Judgement) {
        for reason in other.reasons {
            self.add(other.verdict, part.map(|part| format!("{part}: {reason}")).unwrap_or(reason));
        }
    }

    /// Adds a violation. One that the machine's load can cause counts only if it repeats.
    pub fn add_violation(&mut self, violation: &Violation, repeats: Option<bool>, place: &str) {
        let check = violation.check;
        if violation.may_be_load && repeats != Some(true) {
            let seen = violation.evidence.lines().next().unwrap_or_default();
            return self.doubt(format!(
                "a {check} ({seen}) was not seen again, so the machine's load may be its cause; \
                 run it again on a quieter machine, or with a longer --timeout"
            ));
        }
        let flaky = if repeats == Some(false) { ", though not every time" } else { "" };
        self.fail(format!("the {} check `{check}` fails{place}{flaky}", check.class()));
    }

    /// Adds a failure.
    pub fn add_failure(&mut self, failure: &Failure) {
        let place = match failure.trace.ops.len() {
            1 => " in 1 op".to_owned(),
            ops => format!(" in {ops} ops"),
        };
        self.add_violation(&failure.violation, failure.repeats, &place);
    }

    /// Adds that something did not run to its end.
    pub fn add_cut(&mut self, cut: Cut, what: &str) {
        self.doubt(match cut {
            Cut::Stopped => format!("the run was stopped before {what} had ended"),
            Cut::Stalled => format!(
                "when the time was up, an op in {what} had stopped making progress; to see whether \
                 that is a hang, give more --time or a shorter --timeout"
            ),
            Cut::TooSlow => {
                format!(
                    "the subject was too slow for {what}; a longer --timeout gives it more time"
                )
            }
        });
    }

    fn add_unserved(&mut self, finding: &Violation) {
        self.doubt(format!(
            "{}; if the allocator has a limit of its own, state it with --contract (max-total:SIZE, \
             max-size:SIZE, size-multiple:SIZE, one-stream) or in its features",
            finding.evidence
        ));
    }

    /// What a campaign comes to.
    pub fn of_campaign(report: &Report) -> Judgement {
        let mut judgement = Judgement::default();
        match &report.failure {
            Some(Failure { violation, repeats, .. })
                if report.was_interrupted && violation.may_be_load && *repeats != Some(true) =>
            {
                let check = violation.check;
                judgement.doubt(format!("a {check} was seen, and has yet to be tried again"));
            }
            Some(failure) => judgement.add_failure(failure),
            None => {}
        }
        for finding in report.findings.iter().map(|finding| &finding.violation) {
            if finding.check == Check::UnservedRequest {
                judgement.add_unserved(finding);
            }
        }
        for &(case, cut) in &report.unfinished {
            judgement.add_cut(cut, &format!("case {case}"));
        }
        let Report { cases, cases_needed, cases_ended_by_known_bugs: known, .. } = *report;
        if report.was_interrupted {
            judgement.doubt(format!("it was interrupted after {cases} cases"));
        }
        if judgement.verdict != Verdict::Pass {
            return judgement;
        }
        let (served, failed) = (report.coverage.served, report.coverage.failed_alone);
        if cases == 0 {
            judgement.doubt("no case was run; give more --time, or more --cases than shards");
        } else if cases < cases_needed {
            judgement.doubt(format!(
                "only {cases} of the {cases_needed} cases that a pass needs were run; give more \
                 --time, or ask for fewer with --cases"
            ));
        } else if known * 2 > cases {
            judgement.doubt(format!(
                "known bugs ended {known} of {cases} cases early; give more --cases, or name \
                 settings in --policy that avoid them"
            ));
        } else if served == 0 || served < failed && served + failed >= ENOUGH_REQUESTS {
            judgement.doubt(format!(
                "only {served} requests were served and {failed} failed, which leaves too little \
                 to check; give more --cases, or state the allocator's limits with --contract"
            ));
        }
        judgement
    }

    /// What the checks of one run come to. `repeats` is whether its violation was seen a second time.
    pub fn of_run(run: &Run, repeats: Option<bool>, deny_efficiency: bool) -> Judgement {
        let mut judgement = Judgement::default();
        let denied = run.findings.iter().filter(|_| deny_efficiency);
        for violation in run.violation.iter().chain(&run.earlier).chain(denied) {
            judgement.add_violation(violation, repeats.filter(|_| violation.may_be_load), "");
        }
        if let Some(finding) = run.violation_of(Check::UnservedRequest) {
            judgement.add_unserved(finding);
        }
        if let Some(cut) = run.cut {
            judgement.add_cut(cut, "the trace");
        }
        judgement
    }

    /// What a replay of `trace` comes to: its checks, and what the trace expects.
    pub fn of_replay(replay: &Replay, trace: &Trace, deny_efficiency: bool) -> Judgement {
        let mut judgement = Judgement::of_run(&replay.run, replay.repeats, deny_efficiency);
        let Replay { held_count: held, mismatch_count: differing, .. } = *replay;
        let expected = trace.expectations.len();
        let how_far = format!("{held} of the trace's {expected} expectations held");
        let is_guessed = !trace.inferred.is_empty() || replay.start_was_rebuilt;
        if differing > 0 && !is_guessed {
            judgement.fail(how_far);
        } else if differing > 0 {
            match replay.recorded_peaks.furthest() {
                Some((size, peaks, error)) if error > PEAK_TOLERANCE => {
                    let [recorded, replayed] = peaks.map(Bytes::approximate);
                    judgement.doubt(format!(
                        "peak {size} memory is {replayed} where {recorded} was recorded, and \
                         {how_far}; give the job's own --policy and --limit, or record it from its start"
                    ));
                }
                None if held == 0 => judgement.doubt(format!(
                    "{how_far}, and it records no peak to go by; give the job's own --policy and --limit"
                )),
                _ => judgement.add(Verdict::Approximate, format!("{how_far}, on a guess")),
            }
        } else if expected > 0 && held == 0 && replay.run.violation.is_none() {
            judgement.doubt(format!(
                "none of the trace's {expected} expectations could be checked; that needs ops \
                 that the subject takes, and a subject that tells what they are about"
            ));
        }
        if !trace.ops.is_empty() && replay.ignored_count == trace.ops.len() as u64 {
            judgement.doubt("none of the trace's ops applies to this subject");
        }
        judgement
    }
}

impl fmt::Display for Judgement {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}", self.verdict)?;
        self.reasons.iter().try_for_each(|reason| write!(f, "\n  {reason}"))
    }
}
