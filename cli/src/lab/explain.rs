//! `allocheck explain`.

use std::path::PathBuf;

use allocheck_lab::explain::{ACCEPTED, Account, Cause, Evidence, Explanation};
use allocheck_lab::{html, input};
use allocheck_model::Bytes;
use anyhow::Context;
use serde_json::json;

use crate::files;
use crate::options;
use crate::output::{Outcome, bad, field, notable, say, spinner};

fn help() -> String {
    format!(
        "It reads any mix of:\n{ACCEPTED}\n\nExamples:
  python train.py 2>&1 | allocheck explain -
  allocheck explain examples/oom/fragmentation/* --html report.html"
    )
}

/// Say why a job ran out of memory, and what would have fitted
#[derive(clap::Args)]
#[command(after_help = help())]
pub struct Args {
    /// Whatever there is about the failure, in any order; - is standard input
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
    /// What the process could reserve, which a snapshot does not record [default: the message's]
    #[arg(long, value_name = "SIZE", value_parser = options::capacity)]
    limit: Option<Bytes>,
    /// The device, where a snapshot has several [default: the busiest]
    #[arg(long, value_name = "N")]
    gpu: Option<u32>,
    /// Also write one page with the segment map and charts, which works offline
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
}

impl Args {
    pub fn run(self) -> anyhow::Result<Outcome> {
        files::check_reports(&self.html, &self.files)?;
        let _spinner = spinner("explaining");
        let (mut evidence, mut unused, mut notes) = (Evidence::default(), Vec::new(), Vec::new());
        for path in &self.files {
            let name =
                || if *path == *"-" { "standard input".into() } else { path.display().to_string() };
            let input = input::open(path).with_context(name)?;
            let reading = evidence.read(input, self.gpu).with_context(name)?;
            notes.extend(reading.notes.iter().map(|note| format!("{}: {note}", name())));
            unused.extend((!reading.is_of_use).then(name));
        }
        anyhow::ensure!(
            unused.len() < self.files.len(),
            "found no out-of-memory error in {}.\n{}What is accepted:\n{ACCEPTED}",
            unused.join(", "),
            notes.iter().map(|note| format!("{note}\n")).collect::<String>()
        );
        let mut explanation = Explanation::of(evidence, self.limit)?;
        explanation.notes.extend(unused.iter().map(|name| format!("nothing of use is in {name}")));
        explanation.notes.extend(notes);
        if let Some(path) = &self.html {
            explanation.compare();
            files::write(path, html::explanation(&explanation).as_bytes())?;
        }
        let Explanation { verdict, message, account, .. } = &explanation;
        let processes = message.iter().flat_map(|message| &message.processes).map(|process| {
            let is_self = process.pid == account.own_pid;
            json!({ "pid": process.pid, "bytes": process.used, "is_self": is_self })
        });
        let json = json!({
            "cause": verdict.cause,
            "also_plausible": verdict.also_plausible,
            "figures": explanation.figures,
            "fixes": explanation.fixes,
            "failed": explanation.failed,
            "reason": verdict.reason,
            "next_command": explanation.next_command,
            "device": message.as_ref().and_then(|message| message.gpu),
            "processes": processes.collect::<Vec<_>>(),
            "account": account,
            "derivation": explanation.derivation,
            "trials": explanation.trials,
            "notes": explanation.notes,
        });
        Ok(Outcome::done(describe(&explanation), json))
    }
}

fn describe(explanation: &Explanation) -> String {
    let verdict = &explanation.verdict;
    let mut text = String::new();
    if explanation.failed {
        let style = if verdict.cause == Cause::Undetermined { notable } else { bad };
        say!(
            text,
            "cause     {}\n{}",
            style(&verdict.cause.to_string()),
            field("", &verdict.reason)
        );
    } else {
        say!(text, "{}", field("cause", &format!("none: {}", verdict.reason)));
    }
    if !verdict.also_plausible.is_empty() {
        let others: Vec<_> = verdict.also_plausible.iter().map(Cause::to_string).collect();
        say!(text, "{}", field("plausible", &others.join(", ")));
    }
    if let Some(command) = explanation.next_command {
        say!(text, "to tell   {command}");
    }
    let steps = explanation.derivation.iter().map(|step| field(step.rule, &step.finding));
    let fixes =
        (1..).zip(&explanation.fixes).map(|(n, fix)| field(&format!("fix {n}"), &fix.to_string()));
    let tried = explanation.other_trials().map(|trials| field("tried", &trials));
    let notes = explanation.notes.iter().map(|note| field("note", note));
    let advice = fixes.chain(tried).chain(notes).collect();
    for lines in [account(&explanation.account), steps.collect(), advice] {
        if !lines.is_empty() {
            say!(text, "\n{}", lines.join("\n"));
        }
    }
    text
}

fn account(account: &Account) -> Vec<String> {
    let (parts, total) = (account.parts(), account.total());
    let sum = (!parts.is_empty()).then_some(("in all", total));
    let line = |(index, (name, size)): (usize, (&str, Bytes))| {
        let share = 100.0 * size.0 as f64 / total.0.max(1) as f64;
        let label = if index == 0 { "memory" } else { "" };
        format!("{label:<10}{:>11} {share:>5.1}%  {name}", size.approximate())
    };
    parts.into_iter().chain(sum).enumerate().map(line).collect()
}
