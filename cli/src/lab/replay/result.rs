//! How a replay went, as text and as JSON.

use std::path::Path;

use allocheck_harness::{Failure, Judgement, Replay, Stage, Usage, Verdict, Violation};
use allocheck_model::{Bytes, Trace};
use serde_json::{Value, json};

use crate::output::{bad, count, counted, field, notable, say, verdict_lines};

pub(super) struct Replayed<'a> {
    pub path: &'a Path,
    pub trace: &'a Trace,
    pub replay: &'a Replay,
    pub judgement: &'a Judgement,
    pub violation: Option<&'a Violation>,
    pub subject: &'a str,
    pub policy: Option<String>,
    pub what_if: bool,
    /// Whether the user named the allocator, and so asks for a verdict on it rather than on the trace.
    pub judges_subject: bool,
    pub notes: Vec<String>,
}

impl Replayed<'_> {
    pub fn json(&self) -> Value {
        let Replayed { trace, replay, .. } = *self;
        let line_of = |op: usize| trace.lines.get(op).copied();
        let mismatches = replay.mismatches.iter().map(|mismatch| {
            let line = trace.expectations[mismatch.expectation].line;
            json!({"line": line, "expected": mismatch.expected, "got": mismatch.got})
        });
        let described = |v: &Violation| json!({"check": v.check, "class": v.check.class(), "line": line_of(v.step), "evidence": v.evidence, "repeats": replay.repeats});
        json!({
            "subject": self.subject,
            "policy": self.policy,
            "what_if": self.what_if,
            "ops": trace.ops.len(),
            "ooms": replay.has_figures.then_some(replay.ooms),
            "last_oom": replay.last_oom,
            "recorded": {"allocations": replay.recorded, "matched": replay.matched},
            "peak": replay.has_figures.then_some(replay.peak),
            "final": replay.has_figures.then_some(replay.last),
            "memory_stats": replay.memory_stats.as_ref().map(|stats| stats.by_key()),
            "departures": mismatches.collect::<Vec<_>>(),
            "failures": self.violation.into_iter().map(described).collect::<Vec<_>>(),
            "findings": replay.run.findings.iter().map(described).collect::<Vec<_>>(),
            "inferred": trace.inferred,
            "notes": self.notes,
            "expectations": {"all": trace.expectations.len(), "held": replay.held_count},
            "unchecked_expectations": replay.skipped_expectations,
            "skipped_ops": replay.ignored_count,
            "skipped": replay.run.coverage.skipped(),
            "cards": replay.cards.iter().map(|(gpu, card)| json!({"gpu": gpu, "memory": card})).collect::<Vec<_>>(),
        })
    }

    pub fn text(&self) -> String {
        let Replayed { trace, replay, judgement, .. } = *self;
        let mut text = String::new();
        self.describe_mismatches(&mut text);
        if let Some(violation) = self.violation.cloned() {
            let place = trace
                .lines
                .get(violation.step)
                .filter(|_| violation.stage == Stage::Op)
                .map_or(String::new(), |line| format!("line {line}: "));
            let fails = judgement.verdict() == Verdict::Fail;
            let label = if fails { bad("FAIL") } else { notable("UNCONFIRMED") };
            say!(text, "{label} {place}{}", Failure::new(violation, trace.clone()));
        }
        let under = self.policy.as_ref().map_or(String::new(), |policy| format!(" under {policy}"));
        let ops = counted(trace.ops.len() as u64, "op");
        text += &verdict_lines(judgement, &format!("{ops} on {}{under}", self.subject));
        if self.what_if {
            say!(
                text,
                "{}",
                field(
                    "what if",
                    "the setup differs from the trace's, so its answers are not compared"
                )
            );
        }
        self.notes.iter().for_each(|note| say!(text, "{}", field("note", note)));
        if replay.has_figures {
            describe_figures(&mut text, trace, replay);
            self.describe_skipped_checks(&mut text);
        }
        text
    }

    fn describe_skipped_checks(&self, text: &mut String) {
        let skipped = self.replay.run.coverage.skipped();
        if self.judges_subject && self.violation.is_none() && !skipped.is_empty() {
            let names: Vec<_> = skipped.iter().map(ToString::to_string).collect();
            say!(text, "{}", field("skipped", &names.join(", ")));
        }
    }

    fn describe_mismatches(&self, text: &mut String) {
        let Replayed { trace, replay, .. } = *self;
        for mismatch in replay.mismatches.iter().take(5) {
            let expectation = &trace.expectations[mismatch.expectation];
            let op = expectation.after.checked_sub(1).map(|index| trace.line(&trace.ops[index]));
            let after = op.map_or("at the start".to_owned(), |op| format!("after `{op}`"));
            say!(text, "{}: line {}: {after}", self.path.display(), expectation.line);
            say!(text, "  expected {}\n  got      {}", mismatch.expected, mismatch.got);
        }
    }
}

/// What `nvidia-smi` would show at the end.
pub(super) fn describe_gpus(text: &mut String, replay: &Replay) {
    for (gpu, card) in &replay.cards {
        let sizes = [
            ("total", card.total),
            ("reserved", card.reserved),
            ("used", card.used),
            ("free", card.free),
        ];
        let sizes = sizes.map(|(name, size)| format!("{name} {size}"));
        say!(text, "{}", field(&format!("gpu {gpu}"), &sizes.join(", ")));
        for process in &card.processes {
            let name =
                process.pid.map_or("this process".to_owned(), |pid| format!("process {pid}"));
            say!(text, "{}", field("", &format!("{name} uses {}", process.used)));
        }
    }
}

fn describe_figures(text: &mut String, trace: &Trace, replay: &Replay) {
    let mut line = |label: &str, content: String| say!(text, "{}", field(label, &content));
    if replay.recorded > 0 {
        line(
            "recorded",
            format!("{} of {} addresses reproduced", count(replay.matched), count(replay.recorded)),
        );
    }
    let expected = trace.expectations.len() as u64;
    if expected > 0 && replay.run.violation.is_none() {
        let held = count(replay.held_count);
        let unchecked = match replay.skipped_expectations {
            0 => String::new(),
            skipped => {
                format!("; {} skipped, which the subject gives no means to check", count(skipped))
            }
        };
        line("expected", format!("{held} of {} held{unchecked}", counted(expected, "answer")));
    }
    for (label, Usage { requested, allocated, reserved }) in
        [("peak", replay.peak), ("final", replay.last)]
    {
        let [requested, allocated, reserved] =
            [requested, allocated, reserved].map(Bytes::approximate);
        line(label, format!("requested {requested}, allocated {allocated}, reserved {reserved}"));
    }
    trace.inferred.iter().for_each(|what| line("inferred", what.clone()));
    if let Some(&first) = replay.ignored.first() {
        let (ops, op) = (counted(replay.ignored_count, "op"), trace.line(&trace.ops[first]));
        let place = trace.lines.get(first).map_or(String::new(), |line| format!(" on line {line}"));
        line("ignored", format!("{ops} that did not apply, first `{op}`{place}"));
    }
    for finding in &replay.run.findings {
        let place = trace
            .lines
            .get(finding.step)
            .map_or("the end".to_owned(), |line| format!("line {line}"));
        line("finding", format!("{} at {place}: {}", finding.check, finding.evidence));
    }
    // Not wrapped, so that it can be searched for and piped on.
    if let Some(message) = &replay.last_oom {
        say!(text, "ooms      {}; the last:\n{message}", count(replay.ooms));
    }
}
