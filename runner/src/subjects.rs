//! The subjects, as they are spelt on the command line.

use std::str::FromStr;

use allocheck_harness::{CannotRun, InProcess, Plan, Subject};
use allocheck_impls::{Basic, Fast, Full, Locked};
use allocheck_model::reference::model_of;
use allocheck_model::{Policy, suggest};
use allocheck_planted::{Bug, Planted};

/// What can be checked.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum SubjectName {
    /// The fast allocator.
    Fast,
    /// The same behind a lock, freed by address.
    FastLocked,
    /// The reference model.
    Model,
    /// A deliberately broken allocator.
    Planted(Bug),
}

/// Every spelling, with what it means.
pub fn catalogue() -> Vec<(String, &'static str)> {
    let fixed = [
        ("fast", "The optimized allocator, freed by handle."),
        ("fast-locked", "The same behind a lock, freed by address, with all statistics."),
        ("model", "The reference model."),
    ];
    let planted = Bug::ALL.iter().map(|bug| (format!("planted:{bug}"), bug.description()));
    fixed.into_iter().map(|(name, meaning)| (name.to_owned(), meaning)).chain(planted).collect()
}

impl FromStr for SubjectName {
    type Err = CannotRun;

    fn from_str(text: &str) -> Result<SubjectName, CannotRun> {
        let unknown = || {
            let hint = suggest(text, catalogue().iter().map(|(name, _)| name));
            CannotRun(format!("unknown subject `{text}`; {hint}"))
        };
        Ok(match text.split_once(':').unwrap_or((text, "")) {
            ("fast", "") => SubjectName::Fast,
            ("fast-locked", "") => SubjectName::FastLocked,
            ("model", "") => SubjectName::Model,
            ("planted", bug) => SubjectName::Planted(bug.parse().map_err(|_| unknown())?),
            _ => return Err(unknown()),
        })
    }
}

/// What a subject is loaded for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    /// To be checked as it ships.
    Check,
    /// To report on a trace, with all the statistics that it can keep.
    Replay,
}

/// A subject that is ready to run.
pub struct Loaded {
    /// What runs the cases.
    pub subject: Box<dyn Subject>,
    /// The cases that it gets when no policy is named.
    pub plan: Plan,
}

impl Loaded {
    /// Its plan, with the policies that the user named in place of its own.
    pub fn plan_under(&self, policies: &[Policy]) -> Plan {
        let policies = if policies.is_empty() { &self.plan.policies } else { policies };
        // A setting that is named must not change in mid-case.
        let reconfigure =
            self.plan.reconfigure && policies.iter().all(|p| p.named().next().is_none());
        Plan { policies: policies.to_vec(), reconfigure, ..self.plan.clone() }
    }

    /// The policy that it follows in a trace that names none.
    pub fn usual_policy(&self) -> Option<Policy> {
        match self.plan.policies.as_slice() {
            [] => None,
            [only] => Some(only.clone()),
            _ => Some(Policy::default()),
        }
    }
}

impl SubjectName {
    /// Gets the subject ready.
    pub fn load(&self, purpose: Purpose) -> Result<Loaded, CannotRun> {
        let mut plan = Plan::every_policy();
        let subject = match *self {
            SubjectName::Fast if purpose == Purpose::Replay => {
                InProcess::new(|setup, _| Fast::<Full>::new(setup))
            }
            SubjectName::Fast => InProcess::new(|setup, _| Fast::<Basic>::new(setup)),
            SubjectName::FastLocked => InProcess::new(|setup, _| Locked::new(setup)),
            SubjectName::Model => InProcess::boxed(|setup, _| model_of(setup)),
            SubjectName::Planted(bug) => {
                plan = Plan {
                    drawn: Planted::SETTINGS.to_vec(),
                    ..Plan::claiming([Policy::default()])
                };
                InProcess::new(move |setup, _| Planted::new(bug, setup))
            }
        };
        Ok(Loaded { subject: Box::new(subject), plan })
    }
}
