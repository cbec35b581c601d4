//! All of a `check`: the saved failures again, then a campaign, and then saving what that found.

use std::path::{Path, PathBuf};

use allocheck_harness::{
    Campaign, CannotRun, Check, Failure, Judgement, Limits, Plan, Replay, Report, Subject, Verdict,
    Violation,
};
use allocheck_model::Trace;

use crate::invocation::Invocation;
use crate::{Loaded, SubjectName, saved};

/// Reads a file's trace, and the comments at its top.
pub type Reader<'a> = dyn Fn(&Path) -> Result<(Trace, Vec<String>), CannotRun> + 'a;

/// What to check, and how.
pub struct Checker<'a> {
    /// The subject.
    pub name: &'a SubjectName,
    /// The same, ready to run as the invocation says.
    pub loaded: &'a Loaded,
    /// How what is found is to be replayed.
    pub invocation: Invocation,
    /// What cases are drawn from.
    pub plan: &'a Plan,
    /// The cases.
    pub campaign: Campaign<'a>,
    /// Whether they are run even if a saved failure still fails.
    pub always_runs_cases: bool,
    /// Where failures are saved.
    pub folder: &'a Path,
    /// How they are read.
    pub read: &'a Reader<'a>,
}

/// Something that was found, and where it is kept.
#[derive(Clone, Debug)]
pub struct Found {
    /// What it is.
    pub failure: Failure,
    /// Its file, and the command that repeats it. It has none if it could not be saved.
    pub saved: Option<(PathBuf, String)>,
    /// The name of the known bug that it is.
    pub known_as: Option<&'static str>,
}

/// A check that has ended.
#[derive(Clone, Debug, Default)]
pub struct Checked {
    /// What it all comes to.
    pub judgement: Judgement,
    /// What decided the cases.
    pub seed: u64,
    /// What the campaign ran. It is empty if a saved failure made it needless.
    pub report: Report,
    /// The new failure, and the saved ones that still fail.
    pub failures: Vec<Found>,
    /// The efficiency findings.
    pub findings: Vec<Found>,
    /// The known bugs that were met.
    pub known: Vec<Found>,
    /// What could not be saved, or replayed as it was saved.
    pub notes: Vec<String>,
}

impl Checked {
    /// Its judgement so far, with the failures that an earlier run saved.
    fn with_saved_failures(&self) -> Judgement {
        let mut all = self.judgement.clone();
        for Found { failure, saved, .. } in &self.failures[self.report.failure.iter().len()..] {
            let mut one = Judgement::default();
            one.add_failure(failure);
            all.absorb(saved.as_ref().map(|(path, _)| path.to_string_lossy()).as_deref(), one);
        }
        all
    }
}

impl Checker<'_> {
    /// Runs it.
    pub fn run(&self) -> Result<Checked, CannotRun> {
        let mut checked = Checked { seed: self.campaign.seed, ..Checked::default() };
        let about_folder = |error| CannotRun(format!("{}: {error}", self.folder.display()));
        for path in saved::list(self.folder).map_err(about_folder)? {
            self.replay_saved(&path, &mut checked)?;
        }
        let fails_already = checked.with_saved_failures().verdict() == Verdict::Fail;
        if self.always_runs_cases || !fails_already {
            let known = &self.loaded.known;
            match (Campaign { plan: Some(self.plan), known, ..self.campaign })
                .run(&self.loaded.subject)
            {
                Ok(report) => self.take(report, &mut checked),
                Err(error) if fails_already => {
                    checked.notes.push(format!("the cases could not be run: {error}"))
                }
                Err(error) => return Err(error),
            }
        }
        Ok(Checked { judgement: checked.with_saved_failures(), ..checked })
    }

    /// Saves what a campaign found.
    fn take(&self, report: Report, checked: &mut Checked) {
        let Checked { judgement, failures, findings, known, notes, .. } = checked;
        judgement.absorb(None, report.judgement());
        if let Some(failure) = &report.failure {
            let new = self.save("", failure, None, notes);
            failures.retain(|old| old.saved != new.saved);
            failures.insert(0, new);
        }
        findings.extend(report.findings.iter().map(|one| self.save("findings", one, None, notes)));
        let save_known = |(name, bug): &(_, Failure)| self.save("known", bug, Some(*name), notes);
        known.extend(report.known.iter().map(save_known));
        notes.dedup();
        checked.report = report;
    }

    /// A folder that cannot be written changes no verdict.
    fn save(
        &self,
        subfolder: &str,
        failure: &Failure,
        known_as: Option<&'static str>,
        notes: &mut Vec<String>,
    ) -> Found {
        let command = |path: &Path| self.invocation.command(path);
        let saved = match saved::save(&self.folder.join(subfolder), failure, command) {
            Ok(path) => Some((path.clone(), command(&path))),
            Err(error) => {
                notes.push(format!("nothing was saved in {}: {error}", self.folder.display()));
                None
            }
        };
        Found { failure: failure.clone(), saved, known_as }
    }

    /// Whether a failure was saved for this subject. A library is the same in any folder.
    fn is_its_own(&self, saved: &Invocation) -> bool {
        let Ok(other) = saved.subject.parse::<SubjectName>() else { return true };
        match (self.name.file(), other.file()) {
            (Some(own), Some(other)) => own.file_name() == other.file_name(),
            _ => *self.name == other,
        }
    }

    /// Replays one saved failure under the policy, threads and flags that it was saved with.
    fn replay_saved(&self, path: &Path, checked: &mut Checked) -> Result<(), CannotRun> {
        let ((mut trace, comments), file) = ((self.read)(path)?, path.display().to_string());
        let saved = Invocation::find_in(&comments).transpose();
        let saved = saved.map_err(|why| CannotRun(format!("{file}: in its command, {why}")))?;
        let is_its_own = saved.as_ref().is_none_or(|saved| self.is_its_own(saved));
        let (now, saved) = (&self.invocation, saved.unwrap_or(self.invocation.clone()));
        let invocation = Invocation {
            subject: now.subject.clone(),
            options: saved.options,
            timeout: now.timeout.or(saved.timeout),
            deny_efficiency: now.deny_efficiency || saved.deny_efficiency && is_its_own,
        };
        trace.setup.contract = self.plan.contract.or(trace.setup.contract);
        if let Some(policy) = &trace.setup.policy
            && !is_its_own
            && !self.plan.covers(&trace.setup)
        {
            checked.notes.push(format!(
                "{file} was saved for {} under {policy}, which this subject does not claim, so it \
                 is replayed without that policy",
                saved.subject
            ));
            trace.forget_answers();
            trace.setup.policy = None;
        }
        trace.setup.policy = trace.setup.policy.or(self.loaded.usual_policy());

        let mut judgement = Judgement::default();
        match self.replay_as(&invocation, &mut trace) {
            Ok((replay, violation)) => {
                let failure = violation.or_else(|| mismatch(&replay, &trace));
                if let Some(violation) = failure {
                    let repeats = replay.repeats.filter(|_| violation.may_be_load).or(Some(true));
                    let failure = Failure { violation, trace, minimal: true, repeats };
                    let saved = Some((path.to_owned(), invocation.command(path)));
                    checked.failures.push(Found { failure, saved, known_as: None });
                } else if replay.run.violation.is_some() {
                    checked.notes.push(format!("{file} ends at a known bug"));
                } else {
                    // A check has no `approximate`, and the guesses are the trace's own.
                    judgement = Some(Judgement::of_replay(&replay, &trace, false))
                        .filter(|judgement| judgement.verdict() != Verdict::Approximate)
                        .unwrap_or_default();
                }
            }
            Err(why) if is_its_own => {
                judgement.doubt(format!("it cannot be replayed as it was saved: {why}"))
            }
            Err(why) => checked
                .notes
                .push(format!("{file}, saved for {}, was skipped: {why}", saved.subject)),
        }
        checked.judgement.absorb(Some(&file), judgement);
        Ok(())
    }

    /// The replay, and its violation unless that is a known bug.
    fn replay_as(
        &self,
        invocation: &Invocation,
        trace: &mut Trace,
    ) -> Result<(Replay, Option<Violation>), CannotRun> {
        trace.setup.policy.iter().try_for_each(|policy| self.name.can_follow(policy))?;
        let is_otherwise = invocation.options != self.invocation.options;
        let reloaded = is_otherwise.then(|| self.name.load(invocation.options)).transpose()?;
        let loaded = reloaded.as_ref().unwrap_or(self.loaded);
        loaded.subject.card().inspect(|card| card.confine(trace));
        let campaign = Campaign {
            timeout: invocation.timeout.unwrap_or(Limits::USUAL_TIMEOUT),
            deny_efficiency: invocation.deny_efficiency,
            known: &loaded.known,
            ..self.campaign
        };
        let replay = loaded.subject.replay_confirmed(trace, campaign.bounds())?;
        let violation = campaign.failure_in(&replay.run, trace);
        Ok((replay, violation))
    }
}

/// The first of a trace's expectations that did not hold, unless a guess or a violation may be the cause.
fn mismatch(replay: &Replay, trace: &Trace) -> Option<Violation> {
    let mismatch = replay.mismatches.first().filter(|_| replay.run.violation.is_none())?;
    let expectation = &trace.expectations[mismatch.expectation];
    let differs = Check::Expectation.broken(format!(
        "line {} expects `{}`, and got `{}`",
        expectation.line, mismatch.expected, mismatch.got
    ));
    let fails = Judgement::of_replay(replay, trace, false).verdict() == Verdict::Fail;
    fails.then_some(Violation { step: expectation.after.saturating_sub(1), ..*differs })
}
