//! A violation with the trace that shows it, as it is printed.

use std::fmt;

use allocheck_model::Trace;
use strum::EnumMessage;

use crate::{Stage, Violation};

/// How many ops before the violation are printed.
const MOST_OPS_SHOWN: usize = 40;

/// A violation, and a trace that repeats it.
#[derive(Clone, Debug)]
pub struct Failure {
    /// What broke.
    pub violation: Violation,
    /// How to break it.
    pub trace: Trace,
    /// Whether shrinking ended because no line could be dropped, rather than for lack of time.
    pub minimal: bool,
    /// Whether the trace failed again when it was replayed as it is saved. `None` if that was not tried.
    pub repeats: Option<bool>,
}

impl Failure {
    /// A failure as it was first seen.
    pub fn new(violation: Violation, trace: Trace) -> Failure {
        Failure { violation, trace, minimal: false, repeats: None }
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Failure { violation, trace, .. } = self;
        let Violation { check, step, stage, .. } = *violation;
        writeln!(f, "{check} ({}): {}\n", check.class(), check.rule())?;

        let header = trace.header();
        header.iter().take(MOST_OPS_SHOWN).try_for_each(|line| writeln!(f, "    {line}"))?;
        let end = if stage == Stage::Start { 0 } else { trace.ops.len().min(step + 1) };
        let first = end.saturating_sub(MOST_OPS_SHOWN);
        if first > 0 {
            writeln!(f, "    # {first} earlier ops")?;
        }
        for (index, op) in trace.ops.iter().enumerate().take(end).skip(first) {
            writeln!(f, "  {} {}", if index == step { '>' } else { ' ' }, trace.line(op))?;
        }
        if stage != Stage::Op {
            writeln!(f, "  > # {}", stage.get_documentation().unwrap_or_default())?;
        }

        writeln!(f, "\n  {}", violation.evidence)?;
        if let Some([subject, model]) = &violation.answers {
            writeln!(f, "    subject: {subject}\n    model:   {model}")?;
        }
        if let Some(picture) = &violation.picture {
            writeln!(f)?;
            picture
                .lines()
                .filter(|line| !line.is_empty())
                .try_for_each(|line| writeln!(f, "  {line}"))?;
        }
        Ok(())
    }
}
