//! `allocheck worst`.

use std::path::PathBuf;

use allocheck_lab::worst::{Found, Goal, Search, Searched};
use allocheck_model::{Bytes, Policy, Setup};
use allocheck_runner::invocation::{argument, command};
use allocheck_runner::saved::path_for;
use anyhow::{Context, ensure};
use serde_json::json;

use crate::files;
use crate::options::{self, Typed};
use crate::output::{Outcome, count, counted, field, interruption, progress_bar, say};

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum GoalName {
    /// A request fails with the most bytes free, all in segments that live blocks pin
    Oom,
    /// Peak reserved is furthest above peak requested
    Waste,
}

/// Search for a short trace on which a policy does worst, and save it
#[derive(clap::Args)]
#[command(after_help = "Examples:
  allocheck worst --policy pytorch
  allocheck worst --policy bfc --goal waste
  allocheck worst --policy pytorch,expandable_segments:True --against pytorch")]
pub struct Args {
    /// The policy
    #[arg(long, default_value = "pytorch")]
    policy: Typed<Policy>,
    /// What to look for
    #[arg(long, default_value = "oom", conflicts_with = "against")]
    goal: GoalName,
    /// Look for the trace on which it reserves most above this policy
    #[arg(long, value_name = "POLICY")]
    against: Option<Typed<Policy>>,
    /// What the allocator can obtain
    #[arg(long, value_name = "SIZE", default_value = "1GiB", value_parser = options::capacity)]
    capacity: Bytes,
    /// The longest trace
    #[arg(long, value_name = "N", default_value_t = 24, value_parser = clap::value_parser!(u16).range(1..=1000))]
    ops: u16,
    /// How many times to start afresh
    #[arg(long, value_name = "N", default_value_t = 48, value_parser = clap::value_parser!(u32).range(1..))]
    climbs: u32,
    /// The same seed finds the same trace
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
    /// The folder to save it in, or a file whose name ends in .trace
    #[arg(long, value_name = "PATH", default_value = "allocheck-worst")]
    out: PathBuf,
}

impl Args {
    pub fn run(self) -> anyhow::Result<Outcome> {
        let out = self.out.to_str().context("--out is not UTF-8")?;
        let is_file = self.out.extension().is_some_and(|extension| extension == "trace");
        match is_file {
            true => files::check_output(&self.out, &[])?,
            false => ensure!(
                self.out.is_dir() || !self.out.exists(),
                "{out} is no folder, and its name does not end in .trace"
            ),
        }
        let (goal, name, meaning) = match (&self.against, self.goal) {
            (Some(other), _) => (
                Goal::Against(other.value.clone().into()),
                "against",
                format!("more than {} reserves", other.text),
            ),
            (None, GoalName::Oom) => {
                (Goal::Oom, "oom", "is free in pinned segments when a smaller request fails".into())
            }
            (None, GoalName::Waste) => {
                (Goal::Waste, "waste", "is reserved above the peak of the requests".into())
            }
        };
        let mut setup = Setup::under(self.policy.value.clone());
        setup.device.capacity = self.capacity;
        let (most_ops, climbs) = (self.ops.into(), self.climbs.into());
        let bar = progress_bar(climbs);
        let Searched { found, tried, is_complete } =
            Search { setup, goal, most_ops, climbs, seed: self.seed }
                .run(interruption(), || bar.inc(1));
        drop(bar);

        let mut json = json!({
            "policy": self.policy.text,
            "against": self.against.as_ref().map(|other| &other.text),
            "goal": name,
            "seed": self.seed,
            "capacity": self.capacity,
            "tried": tried,
            "trace": null,
        });
        let Some(Found { trace, score, replay }) = found else {
            ensure!(is_complete, "interrupted after {} tries, with nothing found", count(tried));
            let text =
                field("none", &format!("of {} traces, none is such a case", count(tried))) + "\n";
            return Ok(Outcome::done(text, json));
        };
        let share = score.0 as f64 / self.capacity.0 as f64;
        let headline =
            format!("{} ({:.1}% of the GPU) {meaning}", score.approximate(), share * 100.0);
        let path = if is_file { self.out.clone() } else { path_for(&self.out, name, &trace) };
        files::write(
            &path,
            format!("# {}\n{trace}", headline.replace(char::is_control, " ")).as_bytes(),
        )?;

        let mut text = String::new();
        say!(text, "{}", field("worst", &headline));
        say!(
            text,
            "{}\n",
            field(
                "found",
                &format!("{}, in {} tries", counted(trace.ops.len() as u64, "op"), count(tried))
            )
        );
        trace.to_string().lines().skip(1).for_each(|line| say!(text, "    {line}"));
        replay.last_oom.iter().for_each(|message| say!(text, "\n{message}"));
        // Not wrapped, so that it can be pasted.
        say!(text, "\nrepeat    {}", command(["allocheck", "replay", &argument(&path)]));
        for (key, value) in [
            ("trace", json!(path)),
            ("ops", json!(trace.ops.len())),
            ("score", json!(score)),
            ("share", json!(share)),
            ("ooms", json!(replay.ooms)),
            ("peak", json!(replay.peak)),
            ("final", json!(replay.last)),
        ] {
            json[key] = value;
        }
        Ok(Outcome::done(text, json))
    }
}
