//! `allocheck replay`.

use std::path::PathBuf;

use allocheck_harness::{Failure, Replay, Subject, Usage};
use allocheck_lab::compare::{ENDS_IN_OOM, ends_in_oom};
use allocheck_lab::job::Job;
use allocheck_lab::what_if::replay_alone;
use allocheck_model::{Bytes, Policy, Trace};
use allocheck_runner::{Options, Purpose, SubjectName};
use serde_json::json;

use super::card_options::CardOptions;
use crate::files;
use crate::options::{Deny, Place, Typed};
use crate::output::{Outcome, bad, count, counted, field, good, notable, say, spinner};

/// Who names no subject asks about the trace, and on a long one the model would double the wait.
const MOST_OPS_IN_LOCKSTEP: usize = 200_000;

/// Run a trace or a recording with every check, and compare it with what it expects
#[derive(clap::Args)]
#[command(after_help = "Examples:
  allocheck replay examples/chapter/fragmentation.trace
  allocheck replay examples/recordings/default.holes.jsonl.gz --subject model
  allocheck replay examples/recordings/default.holes.jsonl.gz --policy documented")]
pub struct Args {
    /// The trace, in any supported format, compressed or not; - for standard input
    trace: PathBuf,
    /// What to run it on [default: fast, or model under a peer's policy]
    #[arg(long)]
    subject: Option<Typed<SubjectName>>,
    /// What if it had run under this policy?
    #[arg(long)]
    policy: Option<Typed<Policy>>,
    #[command(flatten)]
    card_options: CardOptions,
    /// Fail on these findings too
    #[arg(long, value_name = "CLASS")]
    deny: Option<Deny>,
    /// Also print PyTorch's memory_summary() table
    #[arg(long)]
    summary: bool,
    /// Also print what nvidia-smi would show at the end
    #[arg(long)]
    smi: bool,
    /// Save the run as a recording (.jsonl, .jsonl.gz)
    #[arg(long, value_name = "FILE")]
    record: Option<PathBuf>,
    /// Run a foreign subject in this process, where a debugger or a sanitizer sees it
    #[arg(long, conflicts_with_all = ["threads", "record"])]
    in_process: bool,
    #[command(flatten)]
    place: Place,
}

impl Args {
    pub fn run(self) -> anyhow::Result<Outcome> {
        self.record
            .iter()
            .try_for_each(|path| files::check_output(path, std::slice::from_ref(&self.trace)))?;
        let _spinner = spinner("replaying");
        let Job { mut trace, mut notes, .. } = files::read_job(&self.trace, self.card_options.gpu)?;
        let policy = self.policy.as_ref().map(|policy| policy.value.clone());
        let died = ends_in_oom(&trace);
        let what_if =
            trace.change_setup(policy, self.card_options.capacity, self.card_options.limit);
        if died && what_if {
            notes.push(ENDS_IN_OOM.to_owned());
        }
        let subject = self.subject_for(&trace)?;
        let loaded = subject
            .value
            .load(Options { in_process: self.in_process, ..self.place.options(Purpose::Replay) })?;
        trace.setup.policy = trace.setup.policy.take().or(loaded.usual_policy());
        trace.setup.policy.iter().try_for_each(|policy| subject.value.can_follow(policy))?;
        if let Some(card) = &loaded.card {
            card.confine(&mut trace);
            notes.push(format!(
                "on {}, with up to {} of it; recorded addresses are not compared",
                card.name, card.share
            ));
        }
        if let Some(path) = &self.record {
            crate::record::save(path, &subject.text, &loaded, trace.clone())?;
        }
        let is_plain = self.subject.is_none() && loaded.card.is_none() && self.place.threads() == 1;
        let replay = if is_plain && trace.ops.len() > MOST_OPS_IN_LOCKSTEP {
            notes.push(
                "a trace this long is held against the model only if --subject is given".into(),
            );
            replay_alone(&trace)?
        } else {
            loaded.subject.replay(&trace)?
        };

        let denied = replay.run.findings.first().filter(|_| self.deny.is_some());
        let violation = replay.run.violation.as_ref().or(denied);
        let inferred = !trace.inferred.is_empty() || replay.start_was_rebuilt;
        let verdict = match (violation, replay.departure_count) {
            (None, 0) => "pass",
            (None, _) if inferred => "approximate",
            _ => "fail",
        };
        let policy = self.policy.as_ref().map(|policy| policy.text.clone());
        let policy = policy.or(trace.setup.policy.as_ref().map(Policy::to_string));
        let line_of = |op: usize| trace.lines.get(op).copied();
        let departures = replay.departures.iter().map(|departure| {
            let line = trace.expectations[departure.expectation].line;
            json!({"line": line, "expected": departure.expected, "got": departure.got})
        });
        let described = |v: &allocheck_harness::Violation| json!({"check": v.check, "class": v.check.class(), "line": line_of(v.step), "evidence": v.evidence});
        let json = json!({
            "verdict": verdict,
            "subject": subject.text,
            "policy": policy,
            "what_if": what_if,
            "ops": trace.ops.len(),
            "ooms": replay.ooms,
            "last_oom": replay.last_oom,
            "recorded": {"allocations": replay.recorded, "matched": replay.matched},
            "peak": replay.peak,
            "final": replay.last,
            "memory_stats": replay.memory_stats.as_ref().map(|stats| stats.by_key()),
            "departures": departures.collect::<Vec<_>>(),
            "failures": violation.iter().copied().map(described).collect::<Vec<_>>(),
            "findings": replay.run.findings.iter().map(described).collect::<Vec<_>>(),
            "inferred": trace.inferred,
            "notes": notes,
            "unchecked_expectations": replay.unchecked_count,
            "skipped_ops": replay.skipped_count,
            "skipped": replay.run.reach.skipped(),
            "cards": replay.cards.iter().map(|(gpu, card)| json!({"gpu": gpu, "memory": card})).collect::<Vec<_>>(),
        });

        let mut text = String::new();
        self.describe_departures(&mut text, &trace, &replay);
        if let Some(violation) = violation.cloned() {
            let place =
                line_of(violation.step).map_or(String::new(), |line| format!("line {line}: "));
            say!(
                text,
                "{} {place}{}",
                bad("FAIL"),
                Failure { violation, trace: trace.clone(), minimal: false }
            );
        }
        let style =
            [good, notable, bad][usize::from(verdict != "pass") + usize::from(verdict == "fail")];
        let under = policy.map_or(String::new(), |policy| format!(" under {policy}"));
        let ops = counted(trace.ops.len() as u64, "op");
        say!(text, "{} {ops} on {}{under}", style(&format!("{verdict:<9}")), subject.text);
        if what_if {
            say!(
                text,
                "{}",
                field(
                    "what if",
                    "the setup differs from the trace's, so its answers are not compared"
                )
            );
        }
        notes.iter().for_each(|note| say!(text, "{}", field("note", note)));
        describe_figures(&mut text, &trace, &replay);
        self.describe_end(&mut text, &trace, &replay);
        Ok(Outcome { held: verdict != "fail", text, json })
    }

    fn subject_for(&self, trace: &Trace) -> anyhow::Result<Typed<SubjectName>> {
        let peer = trace.setup.policy.as_ref().filter(|policy| policy.family().is_peer());
        let usual = if peer.is_some() { "model" } else { "fast" };
        Ok(self.subject.clone().map_or_else(|| usual.parse(), Ok)?)
    }

    fn describe_departures(&self, text: &mut String, trace: &Trace, replay: &Replay) {
        for departure in replay.departures.iter().take(5) {
            let expectation = &trace.expectations[departure.expectation];
            let op = expectation.after.checked_sub(1).map(|index| trace.line(&trace.ops[index]));
            let after = op.map_or("at the start".to_owned(), |op| format!("after `{op}`"));
            say!(text, "{}: line {}: {after}", self.trace.display(), expectation.line);
            say!(text, "  expected {}\n  got      {}", departure.expected, departure.got);
        }
    }

    fn describe_end(&self, text: &mut String, trace: &Trace, replay: &Replay) {
        if let Some(stats) = replay.memory_stats.as_ref().filter(|_| self.summary) {
            *text += &stats.summary(trace.setup.device.gpu, false);
        }
        for (gpu, card) in replay.cards.iter().filter(|_| self.smi) {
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
        let held = count(expected - replay.departure_count - replay.unchecked_count);
        let unchecked = match replay.unchecked_count {
            0 => String::new(),
            skipped => format!("; {} skipped, since the subject does not tell", count(skipped)),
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
    if let Some(&first) = replay.skipped.first() {
        let (ops, op) = (counted(replay.skipped_count, "op"), trace.line(&trace.ops[first]));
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
