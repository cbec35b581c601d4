//! A campaign's results so far, taken in the order of the cases.

use std::collections::BTreeMap;

use super::{Meaning, Progress, Report};
use crate::{CannotRun, Cut, Failure, Run, Violation};

/// For each meaning, the violation that came earliest in its case, with the number of that case.
pub(super) type Examples = BTreeMap<Meaning, (u64, Failure)>;

/// A case that has ended.
pub(super) struct Ended {
    pub case: u64,
    pub run: Run,
    pub examples: Vec<(Meaning, Violation)>,
}

#[derive(Default)]
pub(super) struct Tally {
    report: Report,
    next_turn: u64,
    /// Results that came in before an earlier case's, by their turn.
    early: BTreeMap<u64, Result<Ended, CannotRun>>,
    examples: Examples,
    error: Option<CannotRun>,
}

impl Tally {
    /// Takes a result, and counts all whose turn has come.
    pub fn add(&mut self, turn: u64, ended: Result<Ended, CannotRun>) {
        self.early.insert(turn, ended);
        while !self.is_over()
            && let Some(ended) = self.early.remove(&self.next_turn)
        {
            self.next_turn += 1;
            match ended {
                Ok(ended) => self.count(ended),
                Err(error) => self.error = Some(error),
            }
        }
    }

    fn count(&mut self, Ended { case, run, examples }: Ended) {
        let report = &mut self.report;
        match run.cut {
            None => report.cases += 1,
            Some(Cut::Stopped) => report.cases_stopped += 1,
            Some(cut) => report.unfinished.push((case, cut)),
        }
        report.ops += run.ops;
        report.coverage.absorb(&run.coverage);
        let Some(trace) = &run.trace else { return };
        for (meaning, violation) in examples {
            report.cases_ended_by_known_bugs += u64::from(matches!(meaning, Meaning::Known(_)));
            let kept = self.examples.get(&meaning);
            if kept.is_none_or(|(_, kept)| violation.step < kept.violation.step) {
                self.examples.insert(meaning, (case, Failure::new(violation, trace.clone())));
            }
        }
    }

    pub fn progress(&self) -> Progress {
        Progress::Checking { cases: self.report.cases, ops: self.report.ops }
    }

    pub fn is_over(&self) -> bool {
        self.error.is_some()
            || self.examples.contains_key(&Meaning::Failure)
            || self.report.stopped_for_slowness()
    }

    /// A failure in a later case still counts if an earlier one ended the campaign without any.
    pub fn into_results(mut self) -> Result<(Report, Examples), CannotRun> {
        let fails = |ended: &Ended| ended.examples.iter().any(|found| found.0 == Meaning::Failure);
        if !self.examples.contains_key(&Meaning::Failure) {
            match std::mem::take(&mut self.early).into_values().flatten().find(fails) {
                Some(ended) => self.count(ended),
                None => self.error.map_or(Ok(()), Err)?,
            }
        }
        Ok((self.report, self.examples))
    }
}
