//! What a campaign found, as text and as JSON.

use allocheck_harness::{Plan, Report, Verdict};
use allocheck_model::Policy;
use allocheck_runner::Loaded;
use allocheck_runner::check::{Checked, Found};
use serde_json::{Value, json};

use crate::output::{Outcome, bad, count, counted, field, notable, say, verdict_lines};

fn found_json(Found { failure, saved, known_as }: &Found) -> Value {
    let violation = &failure.violation;
    json!({
        "check": violation.check,
        "class": violation.check.class(),
        "ops": failure.trace.ops.len(),
        "trace": saved.as_ref().map(|(path, _)| path.to_string_lossy()),
        "unsaved_trace": saved.is_none().then_some(&failure.trace),
        "evidence": violation.evidence,
        "answers": violation.answers.as_ref().map(|[s, m]| json!({"subject": s, "model": m})),
        "minimal": failure.minimal,
        "repeats": failure.repeats,
        "known_as": known_as,
        "command": saved.as_ref().map(|(_, command)| command),
    })
}

fn in_one_line(label: &str, Found { failure, saved, known_as }: &Found) -> String {
    let (check, ops) = (failure.violation.check, failure.trace.ops.len() as u64);
    let name = known_as.map_or(check.to_string(), |name| format!("{name} ({check})"));
    let file = saved.as_ref().map(|(path, _)| format!(": {}", path.display())).unwrap_or_default();
    format!("{}{name} in {}{file}", notable(&format!("{label:<10}")), counted(ops, "op"))
}

fn describe_failure(text: &mut String, Found { failure, saved, .. }: &Found) {
    let is_unconfirmed = failure.violation.may_be_load && failure.repeats != Some(true);
    let label = if is_unconfirmed { notable("UNCONFIRMED") } else { bad("FAIL") };
    say!(text, "{label} {failure}");
    match failure.repeats {
        Some(true) => {}
        Some(false) => say!(text, "  It did not happen again when this trace was replayed."),
        None => say!(text, "  This trace could not be replayed to see whether it fails again."),
    }
    if !failure.minimal && failure.repeats != Some(false) {
        say!(text, "  Shrinking was cut short; --shrink-time allows it more.");
    }
    match saved {
        Some((_, command)) => say!(text, "  {command}\n"),
        None => say!(text, "  It could not be saved, so here is all of it:\n\n{}", failure.trace),
    }
}

/// A check that has ended, with what it was of.
pub struct CheckResult<'a> {
    pub checked: Checked,
    pub plan: Plan,
    pub(super) subject: &'a str,
    pub(super) policy: Option<&'a str>,
    pub(super) loaded: &'a Loaded,
    pub(super) seconds: f64,
}

impl CheckResult<'_> {
    pub fn outcome(&self) -> Outcome {
        Outcome::judged(&self.checked.judgement, self.text(), self.json())
    }

    fn text(&self) -> String {
        let Checked { judgement, seed, report, failures, findings, known, notes } = &self.checked;
        let mut text = String::new();
        failures.iter().for_each(|found| describe_failure(&mut text, found));
        let fails = judgement.verdict() == Verdict::Fail;
        let extent = if fails && report.failure.is_none() && report.cases == 0 {
            "what was saved still fails".to_owned()
        } else {
            let (cases, ops) = (counted(report.cases, "case"), counted(report.ops, "op"));
            format!("{cases}, {ops} in {:.1} s (seed {seed})", self.seconds)
        };
        text += &verdict_lines(judgement, &format!("{}: {extent}", self.subject));
        if let Some(card) = self.loaded.subject.card() {
            say!(text, "{}", field("card", &format!("{}, up to {} of it", card.name, card.share)));
        }
        if !fails && report.cases > 0 {
            describe_coverage(&mut text, &self.plan, report, self.loaded.not_covered);
        }
        findings.iter().for_each(|finding| say!(text, "{}", in_one_line("finding", finding)));
        known.iter().for_each(|bug| say!(text, "{}", in_one_line("known", bug)));
        notes.iter().for_each(|note| say!(text, "{}", field("note", note)));
        text
    }

    fn json(&self) -> Value {
        let Checked { seed, report, failures, findings, known, notes, .. } = &self.checked;
        let list = |found: &[Found]| found.iter().map(found_json).collect::<Vec<_>>();
        let reached = report.coverage.counts().map(|(what, count)| (what.to_string(), count));
        json!({
            "subject": self.subject,
            "policy": self.policy,
            "contract": self.plan.contract.to_string(),
            "card": self.loaded.subject.card(),
            "policies": self.plan.policies,
            "seed": seed,
            "cases": report.cases,
            "ops": report.ops,
            "seconds": self.seconds,
            "failures": list(failures),
            "findings": list(findings),
            "known": list(known),
            "reached": Value::from_iter(reached.chain([("most_live".into(), report.coverage.most_live as u64)])),
            "setting_pairs": report.coverage.setting_pairs.iter().filter(|(a, b)| a != b).collect::<Vec<_>>(),
            "cases_cut_short": report.unfinished.len() as u64 + report.cases_stopped,
            "cases_ended_by_known_bugs": report.cases_ended_by_known_bugs,
            "skipped": report.coverage.skipped(),
            "not_covered": self.loaded.not_covered,
            "notes": notes,
        })
    }
}

fn describe_coverage(text: &mut String, plan: &Plan, report: &Report, not_covered: &[&str]) {
    let coverage = &report.coverage;
    let mut line = |label: &str, items: Vec<String>| {
        if !items.is_empty() {
            say!(text, "{}", field(label, &items.join(", ")).replace('\u{a0}', " "));
        }
    };
    // An item stays on one line.
    let words = |what: String| what.replace(['_', ' '], "\u{a0}");
    line("contract", plan.contract.to_string().split_terminator(',').map(Into::into).collect());
    line("policies", plan.policies.iter().map(Policy::to_string).collect());
    let (reached, missed): (Vec<_>, Vec<_>) = coverage.counts().partition(|(_, count)| *count > 0);
    let mut reached: Vec<_> =
        reached.iter().map(|(what, n)| format!("{} {what}", count(*n))).collect();
    reached.push(format!("{} blocks live at once", count(coverage.most_live as u64)));
    let pairs = coverage.setting_pairs.iter().filter(|(a, b)| a != b).count();
    if pairs > 0 {
        reached.push(format!("{pairs} of {} pairs of settings", plan.possible_pairs()));
    }
    line("reached", reached.into_iter().map(words).collect());
    line("never", missed.iter().map(|(what, _)| words(what.to_string())).collect());
    let cut = |count: u64, why| {
        (count > 0).then(|| format!("the rest of {} {why}", counted(count, "case")))
    };
    let skipped = (coverage.skipped().into_iter().map(|check| check.to_string()))
        .chain(cut(report.cases_stopped, "that the run's end cut off"))
        .chain(cut(report.cases_ended_by_known_bugs, "that met a known bug"))
        .chain(not_covered.iter().map(|what| what.to_string()));
    line("skipped", skipped.collect());
}
