//! `allocheck worst`.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::PathBuf;

use allocheck_lab::what_if::unchecked;
use allocheck_lab::worst::{CLIMB, Found, Goal, Search};
use allocheck_model::{Bytes, Policy, Setup};
use anyhow::Context;
use serde_json::json;

use crate::files;
use crate::options::{self, Typed};
use crate::output::{Outcome, command, count, counted, field, interruption, progress_bar, say};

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
        let found = Search { setup, goal, most_ops, climbs, seed: self.seed }
            .run(interruption(), || bar.inc(1));
        let tried = bar.position() * CLIMB;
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
        let Some(Found { trace, score }) = found else {
            let text =
                field("none", &format!("of {} traces, none is such a case", count(tried))) + "\n";
            return Ok(Outcome { held: true, text, json });
        };
        let share = score.0 as f64 / self.capacity.0 as f64;
        let headline =
            format!("{} ({:.1}% of the card) {meaning}", score.approximate(), share * 100.0);
        let path = match self.out.extension().is_some_and(|extension| extension == "trace") {
            true => self.out.clone(),
            false => {
                let mut hasher = DefaultHasher::new();
                trace.to_string().hash(&mut hasher);
                self.out.join(format!("{name}-{:08x}.trace", hasher.finish() as u32))
            }
        };
        let shown = path.to_str().context("the path is not UTF-8")?;
        files::write(
            &path,
            format!("# {}\n{trace}", headline.replace(char::is_control, " ")).as_bytes(),
        )?;

        let replay = unchecked(&trace.setup).replay(&trace.ops);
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
        say!(text, "\n{}", field("repeat", &command(["allocheck", "replay", shown])));
        for (key, value) in [
            ("trace", json!(shown)),
            ("ops", json!(trace.ops.len())),
            ("score", json!(score)),
            ("share", json!(share)),
            ("ooms", json!(replay.ooms)),
            ("peak", json!(replay.peak)),
            ("final", json!(replay.last)),
        ] {
            json[key] = value;
        }
        Ok(Outcome { held: true, text, json })
    }
}
