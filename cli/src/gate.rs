//! `allocheck gate`.

use std::path::PathBuf;

use allocheck_lab::workloads;
use allocheck_model::Policy;
use allocheck_runner::SubjectName;
use allocheck_runner::gate::{self, Gate, Side, Thresholds};
use anyhow::ensure;
use serde_json::json;

use crate::check::Effort;
use crate::files;
use crate::options::Typed;
use crate::output::{Outcome, spinner};

/// Fail if a change made an allocator wrong, fatter or slower
#[derive(clap::Args)]
#[command(after_help = "Examples:
  allocheck gate lib:old/liballoc.so lib:new/liballoc.so traces/*.pickle --summary gate.md
  allocheck gate torch@2.11 torch@2.16")]
pub struct Args {
    /// The subject before the change
    old: Typed<SubjectName>,
    /// The subject after it, which must pass the checks
    new: Typed<SubjectName>,
    /// Traces to compare memory and speed on, besides the built-in workloads
    traces: Vec<PathBuf>,
    /// The policy that both claim
    #[arg(long)]
    policy: Option<Typed<Policy>>,
    /// Fail if the two behave differently at all
    #[arg(long)]
    same_placement: bool,
    /// By how much peak reserved may grow
    #[arg(long, value_name = "PERCENT", value_parser = percent, default_value = "2%")]
    max_growth: f64,
    /// By how much an op may be slower, beyond the noise
    #[arg(long, value_name = "PERCENT", value_parser = percent, default_value = "25%")]
    max_slowdown: f64,
    /// Also write the Markdown summary to this file
    #[arg(long, value_name = "FILE")]
    summary: Option<PathBuf>,
    #[command(flatten)]
    effort: Effort,
}

fn percent(text: &str) -> anyhow::Result<f64> {
    let percent: f64 = text.trim_end_matches('%').trim().parse()?;
    ensure!(percent >= 0.0, "it cannot be negative");
    Ok(percent / 100.0)
}

impl Args {
    pub fn run(self) -> anyhow::Result<Outcome> {
        let libraries = [&self.old, &self.new].into_iter().filter_map(|side| side.value.file());
        let inputs: Vec<_> =
            self.traces.iter().cloned().chain(libraries.map(PathBuf::from)).collect();
        files::check_reports(&self.summary, &inputs)?;
        let traces = self
            .traces
            .iter()
            .map(|path| Ok((path.display().to_string(), files::read_trace(path)?)));
        let traces = traces.collect::<anyhow::Result<Vec<_>>>()?;
        let loaded = [
            self.effort.load(&self.old.value, self.policy.as_ref())?,
            self.effort.load(&self.new.value, self.policy.as_ref())?,
        ];
        let claimed = self.policy.as_ref().map(|policy| policy.value.clone());
        let sides = [(&self.old, &loaded[0]), (&self.new, &loaded[1])].map(|(name, loaded)| Side {
            name: &name.text,
            loaded,
            policy: claimed.clone().or(loaded.usual_policy()),
        });
        let thresholds = Thresholds {
            memory: self.max_growth,
            slowdown: self.max_slowdown,
            same_placement: self.same_placement,
        };

        let result = self.effort.check(&self.new, &loaded[1], self.policy.as_ref())?;
        let spinner = spinner("comparing");
        let built_in = workloads::catalogue()
            .filter_map(|(name, _)| Some((name.to_owned(), workloads::named(name).ok()?)))
            .collect();
        let gate = Gate {
            sides,
            thresholds,
            contract: self.effort.place.contract(),
            traces,
            built_in,
            bounds: self.effort.campaign(&loaded[1]).bounds(),
            before_step: &|step| spinner.set_message(step.to_owned()),
        };
        let mut measured = gate.measure(&result.checked);
        let checked = result.outcome();

        let checks = anstream::adapter::strip_str(&checked.text).to_string();
        if let Some(path) = &self.summary {
            let written =
                files::write(path, gate::markdown(&gate.sides, &measured, &checks).as_bytes());
            measured.skipped.extend(files::unwritten(written, &mut measured.judgement));
        }
        let difference = measured.difference.as_ref().map(|difference| {
            let answers = difference.violation.answers.as_ref().map(|[old, new]| json!({"old": old, "new": new}));
            json!({"ops": difference.trace.ops.len(), "trace": difference.trace, "answers": answers})
        });
        let json = json!({
            "old": self.old.text,
            "new": self.new.text,
            "policy": self.policy.as_ref().map(|policy| &policy.text),
            "check": checked.json,
            "difference": difference,
            "stray_failure": measured.stray.as_ref().map(|failure| &failure.trace),
            "memory": measured.memory,
            "speed": measured.speed,
            "untimed": measured.untimed,
            "skipped": measured.skipped,
        });
        let page = gate::markdown(&gate.sides, &measured, &checks);
        Ok(Outcome::judged(&measured.judgement, page, json))
    }
}
