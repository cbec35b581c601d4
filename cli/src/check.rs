//! `allocheck check`.

use std::num::NonZero;
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use allocheck_harness::{
    Budget, Campaign, CannotRun, Failure, Plan, Progress, Report, Shard, Subject,
};
use allocheck_model::Policy;
use allocheck_runner::{Loaded, Purpose, SubjectName, catalogue, saved};
use anyhow::{Context, ensure};
use serde_json::{Value, json};

use crate::files;
use crate::options::{Deny, Place, Typed};
use crate::output::{self, Outcome, bad, count, counted, field, good, notable, say};
use crate::record;

/// Check an allocator on generated sequences, and shrink what fails
#[derive(clap::Args)]
#[command(after_help = "Examples:
  allocheck check
  allocheck check planted:coalesce-across-segments
  allocheck check --policy pytorch@2.5,max_split_size_mb:128 --time 60s")]
pub struct Args {
    /// What to check; --list names them all
    #[arg(default_value = "fast")]
    subject: Typed<SubjectName>,
    /// The policy that the subject claims: NAME[@VERSION][,key:value...]. Settings that are not
    /// named are drawn
    #[arg(long)]
    policy: Option<Typed<Policy>>,
    /// Also save one long case as a recording (.jsonl, .jsonl.gz)
    #[arg(long, value_name = "FILE")]
    record: Option<PathBuf>,
    /// List the subjects
    #[arg(long)]
    list: bool,
    #[command(flatten)]
    effort: Effort,
}

/// How a campaign is run.
#[derive(clap::Args)]
pub struct Effort {
    /// Decides every case [default: a random one, which is printed]
    #[arg(long)]
    seed: Option<u64>,
    /// How many cases to run, over all shards
    #[arg(long, value_name = "N", conflicts_with = "time")]
    cases: Option<NonZero<u64>>,
    /// How long to run, such as 60s or 2h
    #[arg(long, value_parser = humantime::parse_duration)]
    time: Option<Duration>,
    /// Run only the Ith of every N cases; I counts from 0, and N/N is 0/N
    #[arg(long, value_name = "I/N", value_parser = shard, default_value = "0/1")]
    shard: Shard,
    /// How many cases run at once [default: the number of cores]
    #[arg(long, value_name = "N")]
    jobs: Option<NonZero<u16>>,
    /// Where failures are saved. Those already there are replayed first
    #[arg(long, value_name = "DIR", default_value = "allocheck-failures")]
    out: PathBuf,
    /// Which driver calls may be refused
    #[arg(long, default_value = "memory")]
    faults: Faults,
    /// Fail on these findings too
    #[arg(long, value_name = "CLASS")]
    deny: Option<Deny>,
    #[command(flatten)]
    place: Place,
    /// How long one failure may be shrunk
    #[arg(long, value_name = "TIME", value_parser = humantime::parse_duration, default_value = "20s")]
    shrink_time: Duration,
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum Faults {
    /// Those that obtain memory
    Memory,
    /// Any call; only safety is then judged
    All,
}

/// Both 0 to N - 1 and 1 to N cover every case once.
fn shard(text: &str) -> anyhow::Result<Shard> {
    let (index, count) = text.split_once('/').context("write it as I/N, such as 0/4")?;
    let (index, count): (u64, u64) = (index.parse()?, count.parse()?);
    ensure!(count > 0 && index <= count, "N must be at least 1, and I at most N");
    Ok(Shard { index: index % count, count })
}

impl Args {
    pub fn run(self) -> anyhow::Result<Outcome> {
        if self.list {
            return Ok(list());
        }
        self.record.iter().try_for_each(|path| files::check_output(path, &[]))?;
        let loaded = self.effort.load(&self.subject.value, self.policy.as_ref())?;
        let checked = self.effort.check(&self.subject.text, &loaded, self.policy.as_ref())?;
        if let Some(path) = &self.record {
            record::save(
                path,
                &self.subject.text,
                &loaded,
                record::long_case(&checked.plan, checked.seed)?,
            )?;
        }
        Ok(checked.outcome)
    }
}

fn list() -> Outcome {
    let subjects = catalogue();
    let width = subjects.iter().map(|(name, _)| name.len()).max().unwrap_or(0);
    let text =
        subjects.iter().map(|(name, meaning)| format!("{name:width$}  {meaning}\n")).collect();
    let rows: Vec<_> =
        subjects.iter().map(|(name, what)| json!({"name": name, "description": what})).collect();
    Outcome { held: true, text, json: json!({ "subjects": rows }) }
}

/// A campaign's result.
pub struct Checked {
    pub outcome: Outcome,
    pub failures: Vec<Failure>,
    pub plan: Plan,
    pub seed: u64,
    pub cases: u64,
}

/// A failure, and the file that holds it.
struct Saved {
    failure: Failure,
    path: PathBuf,
    command: String,
    known_as: Option<&'static str>,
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

impl Effort {
    pub fn load(
        &self,
        subject: &SubjectName,
        policy: Option<&Typed<Policy>>,
    ) -> Result<Loaded, CannotRun> {
        policy.iter().try_for_each(|policy| subject.can_follow(&policy.value))?;
        subject.load(self.place.options(Purpose::Check))
    }

    /// Runs a campaign on a subject, and saves what it finds.
    pub fn check(
        &self,
        subject: &str,
        loaded: &Loaded,
        policy: Option<&Typed<Policy>>,
    ) -> anyhow::Result<Checked> {
        let named: Vec<_> = policy.iter().map(|policy| policy.value.clone()).collect();
        let plan = Plan { all_faults: self.faults == Faults::All, ..loaded.plan_under(&named) };
        // Small enough to retype, and for any reader of JSON.
        let seed = self.seed.unwrap_or_else(|| fastrand::u64(..1 << 32));
        let started = Instant::now();
        let mut failures = self.replay_saved(subject, loaded, &plan)?;
        // A seed asks for that very run, whatever else has failed.
        let report = match failures.is_empty() || self.seed.is_some() {
            true => self.campaign(loaded, &plan, seed)?,
            false => Report::default(),
        };
        let seconds = started.elapsed().as_secs_f64();
        let interrupted = output::interruption().load(Ordering::Relaxed);

        let save = |folder: &str, failure: &Failure, known_as| {
            let command = |path: &Path| self.replay_command(subject, path);
            let path = saved::save(&self.out.join(folder), failure, command);
            let path = path.with_context(|| {
                format!("cannot save in {} the trace\n{failure}", self.out.display())
            })?;
            anyhow::Ok(Saved { failure: failure.clone(), command: command(&path), path, known_as })
        };
        if let Some(new) =
            report.failure.as_ref().map(|failure| save("", failure, None)).transpose()?
        {
            failures.retain(|old| old.path != new.path);
            failures.insert(0, new);
        }
        let findings = report.findings.iter().map(|finding| save("findings", finding, None));
        let findings = findings.collect::<Result<Vec<_>, _>>()?;
        let known = report.known.iter().map(|(name, fault)| save("known", fault, Some(*name)));
        let known = known.collect::<Result<Vec<_>, _>>()?;

        let held = failures.is_empty();
        let ran = format!(
            "{}, {} in {seconds:.1} s (seed {seed})",
            counted(report.cases, "case"),
            counted(report.ops, "op")
        );
        ensure!(!(held && interrupted), "interrupted, with no failure after {ran}");
        let mut text = String::new();
        for Saved { failure, command, .. } in &failures {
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
                self.out.display()
            ),
            _ => say!(text, "{verdict}{subject}: {ran}"),
        }
        if let Some(card) = &loaded.card {
            say!(text, "{}", field("card", &format!("{}, up to {} of it", card.name, card.share)));
        }
        if held {
            describe_reach(&mut text, &plan, &report);
        }
        findings.iter().for_each(|finding| say!(text, "{}", finding.in_one_line("finding")));
        known.iter().for_each(|fault| say!(text, "{}", fault.in_one_line("known")));

        let list = |saved: &[Saved]| saved.iter().map(Saved::json).collect::<Vec<_>>();
        let reached = report.reach.counts().map(|(what, count)| (what.to_string(), count));
        let json = json!({
            "verdict": if held { "pass" } else { "fail" },
            "subject": subject,
            "policy": policy.map(|policy| &policy.text),
            "card": loaded.card,
            "policies": plan.policies,
            "seed": seed,
            "cases": report.cases,
            "ops": report.ops,
            "seconds": seconds,
            "failures": list(&failures),
            "findings": list(&findings),
            "known": list(&known),
            "reached": Value::from_iter(reached.chain([("most_live".into(), report.reach.most_live as u64)])),
            "setting_pairs": report.reach.setting_pairs.iter().filter(|(a, b)| a != b).collect::<Vec<_>>(),
            "cases_cut_short": report.reach.cut_short,
            "skipped": report.reach.skipped(),
        });
        let failures = failures.into_iter().map(|saved| saved.failure).collect();
        Ok(Checked {
            outcome: Outcome { held, text, json },
            failures,
            plan,
            seed,
            cases: report.cases,
        })
    }

    fn campaign(&self, loaded: &Loaded, plan: &Plan, seed: u64) -> anyhow::Result<Report> {
        let usual = Campaign::default();
        let cases = self.cases.map_or(loaded.budget, |cases| Budget::Cases(cases.get()));
        let budget = self.time.map_or(cases, Budget::Time);
        let started = Instant::now();
        let bar = output::progress_bar(match budget {
            Budget::Cases(cases) => cases.div_ceil(self.shard.count),
            Budget::Time(time) => time.as_millis() as u64,
        });
        let progress = |progress| match progress {
            Progress::Checking { cases, ops } if cases % 64 == 0 => {
                bar.set_position(self.time.map_or(cases, |_| started.elapsed().as_millis() as u64));
                bar.set_message(counted(ops, "op"));
            }
            Progress::Checking { .. } => {}
            Progress::Shrinking(check) => bar.set_message(format!("shrinking {check}")),
        };
        let campaign = Campaign {
            plan: Some(plan),
            seed,
            budget,
            shard: self.shard,
            jobs: match loaded.card {
                // The share of a card is for one case at a time.
                Some(_) => 1,
                None => self
                    .jobs
                    .map_or(usual.jobs.div_ceil(self.place.threads()), |jobs| jobs.get().into()),
            },
            deny_efficiency: self.deny.is_some(),
            shrink_time: self.shrink_time,
            progress: &progress,
            interrupted: output::interruption(),
            known: &loaded.known,
        };
        Ok(campaign.run(&*loaded.subject)?)
    }

    /// The saved failures that still fail. One under a policy that is not claimed now is passed over.
    fn replay_saved(
        &self,
        subject: &str,
        loaded: &Loaded,
        plan: &Plan,
    ) -> anyhow::Result<Vec<Saved>> {
        let mut failures = Vec::new();
        for path in saved::list(&self.out).with_context(|| self.out.display().to_string())? {
            let mut trace = files::read_trace(&path)?;
            loaded.card.iter().for_each(|card| card.confine(&mut trace));
            if !plan.covers(&trace.setup) {
                continue;
            }
            let run = loaded.subject.replay(&trace)?.run;
            let denied = run.findings.into_iter().filter(|_| self.deny.is_some());
            if let Some(violation) = run
                .violation
                .into_iter()
                .chain(denied)
                .find(|v| (loaded.known)(v, &trace).is_none())
            {
                let (failure, command) = (
                    Failure { violation, trace, minimal: true },
                    self.replay_command(subject, &path),
                );
                failures.push(Saved { failure, path, command, known_as: None });
            }
        }
        Ok(failures)
    }

    fn replay_command(&self, subject: &str, path: &Path) -> String {
        let path = output::argument(path);
        let place = self.place.arguments();
        let deny = self
            .deny
            .iter()
            .flat_map(|_| ["--deny", "efficiency"])
            .chain(place.iter().map(String::as_str));
        output::command(
            ["allocheck", "replay", &path, "--subject", subject].into_iter().chain(deny),
        )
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
