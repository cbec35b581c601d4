//! What a violation means to a campaign.

use allocheck_model::Trace;

use super::Campaign;
use crate::{Check, Run, Violation};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Meaning {
    Failure,
    Finding(Check),
    Known(&'static str),
}

impl Campaign<'_> {
    /// The violations of a run that are worth reporting, the gravest first.
    pub(super) fn examples_in(&self, run: &Run, trace: &Trace) -> Vec<(Meaning, Violation)> {
        let main = self.main_violation(run, trace);
        // Once a known bug has struck, the allocator's state says nothing about its policy.
        let sound_until = match main {
            Some((Meaning::Known(_), violation)) => violation.step,
            _ => usize::MAX,
        };
        let findings = run.findings.iter().filter(|finding| finding.step < sound_until);
        let findings = findings.map(|finding| match self.deny_efficiency {
            true => (Meaning::Failure, finding),
            false => (Meaning::Finding(finding.check), finding),
        });
        main.into_iter().chain(findings).map(|(meaning, found)| (meaning, found.clone())).collect()
    }

    /// The first violation decides whether the run met a known bug, so one that comes later excuses nothing.
    fn main_violation<'r>(&self, run: &'r Run, trace: &Trace) -> Option<(Meaning, &'r Violation)> {
        let worst = run.violation.as_ref()?;
        let first = run.earlier.as_ref().unwrap_or(worst);
        if let Some(name) = (self.known)(first, trace) {
            return Some((Meaning::Known(name), first));
        }
        let worst_is_unsure =
            run.earlier.is_some() && (worst.may_be_load || (self.known)(worst, trace).is_some());
        Some((Meaning::Failure, if worst_is_unsure { first } else { worst }))
    }

    /// The violation by which a run of `trace` fails, if it has one that is no known bug.
    pub fn failure_in(&self, run: &Run, trace: &Trace) -> Option<Violation> {
        let mut examples = self.examples_in(run, trace).into_iter();
        examples.find(|(meaning, _)| *meaning == Meaning::Failure).map(|(_, violation)| violation)
    }
}
