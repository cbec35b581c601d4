//! What a campaign found, as text and as JSON.

use std::path::{Path, PathBuf};

use allocheck_harness::{Failure, Plan, Report};
use allocheck_model::Policy;
use allocheck_runner::CardShare;
use serde_json::{Value, json};

use crate::output::{Outcome, bad, count, counted, field, good, notable, say};

/// A failure, and the file that holds it.
pub(super) struct Saved {
    pub failure: Failure,
    pub path: PathBuf,
    pub command: String,
    pub known_as: Option<&'static str>,
}

impl Saved {
    fn json(&self) -> Value {
        let violation = &self.failure.violation;
        json!({
            "check": violation.check,
            "class": violation.check.class(),
            "ops": self.failure.trace.ops.len(),
            "trace": self.path.to_string_lossy(),
            "evidence": violation.evidence,
            "answers": violation.answers.as_ref().map(|[s, m]| json!({"subject": s, "model": m})),
            "minimal": self.failure.minimal,
            "known_as": self.known_as,
            "command": self.command,
        })
    }

    fn in_one_line(&self, label: &str) -> String {
        let (check, ops) = (self.failure.violation.check, self.failure.trace.ops.len() as u64);
        let name = self.known_as.map_or(check.to_string(), |name| format!("{name} ({check})"));
        format!(
            "{}{name} in {}: {}",
            notable(&format!("{label:<10}")),
            counted(ops, "op"),
            self.path.display()
        )
    }
}

/// A campaign that has ended, with all that it found saved.
pub struct Checked<'a> {
    pub plan: Plan,
    pub seed: u64,
    pub report: Report,
    pub(super) subject: &'a str,
    pub(super) policy: Option<&'a str>,
    pub(super) card: Option<&'a CardShare>,
    pub(super) folder: &'a Path,
    pub(super) seconds: f64,
    pub(super) failures: Vec<Saved>,
    pub(super) findings: Vec<Saved>,
    pub(super) known: Vec<Saved>,
}

impl Checked<'_> {
    pub fn failures(&self) -> Vec<Failure> {
        self.failures.iter().map(|saved| saved.failure.clone()).collect()
    }

    pub fn outcome(&self) -> Outcome {
        Outcome { held: self.failures.is_empty(), text: self.text(), json: self.json() }
    }

    /// How much was run.
    pub(super) fn extent(&self) -> String {
        let (cases, ops) = (counted(self.report.cases, "case"), counted(self.report.ops, "op"));
        format!("{cases}, {ops} in {:.1} s (seed {})", self.seconds, self.seed)
    }

    fn text(&self) -> String {
        let Checked { plan, report, subject, failures, findings, known, .. } = self;
        let held = failures.is_empty();
        let mut text = String::new();
        for Saved { failure, command, .. } in failures {
            say!(text, "{} {failure}", bad("FAIL"));
            if !failure.minimal {
                say!(text, "  Shrinking was cut short; --shrink-time allows it more.");
            }
            say!(text, "  {command}\n");
        }
        let verdict = if held { good("pass      ") } else { bad("fail      ") };
        match report.cases {
            0 if !held => say!(
                text,
                "{verdict}{subject}: what was saved in {} still fails",
                self.folder.display()
            ),
            _ => say!(text, "{verdict}{subject}: {}", self.extent()),
        }
        if let Some(card) = self.card {
            say!(text, "{}", field("card", &format!("{}, up to {} of it", card.name, card.share)));
        }
        if held {
            describe_reach(&mut text, plan, report);
        }
        findings.iter().for_each(|finding| say!(text, "{}", finding.in_one_line("finding")));
        known.iter().for_each(|fault| say!(text, "{}", fault.in_one_line("known")));
        text
    }

    fn json(&self) -> Value {
        let Checked { plan, seed, report, subject, seconds, failures, findings, known, .. } = self;
        let list = |saved: &[Saved]| saved.iter().map(Saved::json).collect::<Vec<_>>();
        let reached = report.reach.counts().map(|(what, count)| (what.to_string(), count));
        json!({
            "verdict": if failures.is_empty() { "pass" } else { "fail" },
            "subject": subject,
            "policy": self.policy,
            "card": self.card,
            "policies": plan.policies,
            "seed": seed,
            "cases": report.cases,
            "ops": report.ops,
            "seconds": seconds,
            "failures": list(failures),
            "findings": list(findings),
            "known": list(known),
            "reached": Value::from_iter(reached.chain([("most_live".into(), report.reach.most_live as u64)])),
            "setting_pairs": report.reach.setting_pairs.iter().filter(|(a, b)| a != b).collect::<Vec<_>>(),
            "cases_cut_short": report.reach.cut_short,
            "skipped": report.reach.skipped(),
        })
    }
}

fn describe_reach(text: &mut String, plan: &Plan, Report { reach, .. }: &Report) {
    let mut line = |label: &str, items: Vec<String>| {
        if !items.is_empty() {
            say!(text, "{}", field(label, &items.join(", ")).replace('\u{a0}', " "));
        }
    };
    // An item stays on one line.
    let words = |what: String| what.replace(['_', ' '], "\u{a0}");
    line("policies", plan.policies.iter().map(Policy::to_string).collect());
    let (reached, missed): (Vec<_>, Vec<_>) = reach.counts().partition(|(_, count)| *count > 0);
    let mut reached: Vec<_> =
        reached.iter().map(|(what, n)| format!("{} {what}", count(*n))).collect();
    reached.push(format!("{} blocks live at once", count(reach.most_live as u64)));
    let pairs = reach.setting_pairs.iter().filter(|(a, b)| a != b).count();
    if pairs > 0 {
        reached.push(format!("{pairs} of {} pairs of settings", plan.possible_pairs()));
    }
    line("reached", reached.into_iter().map(words).collect());
    line("never", missed.iter().map(|(what, _)| words(what.to_string())).collect());
    let too_slow =
        format!("the rest of {} that it was too slow for", counted(reach.cut_short, "case"));
    let too_slow = (reach.cut_short > 0).then_some(too_slow);
    line("skipped", reach.skipped().iter().map(ToString::to_string).chain(too_slow).collect());
}
