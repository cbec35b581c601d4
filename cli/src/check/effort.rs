//! The arguments of a campaign, which `check` and `gate` share, and the run that they ask for.

use std::num::NonZero;
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use allocheck_harness::{Budget, Campaign, CannotRun, Failure, Plan, Progress, Report, Shard};
use allocheck_model::Policy;
use allocheck_runner::{Loaded, Purpose, SubjectName, saved};
use anyhow::{Context, ensure};

use super::result::{Checked, Saved};
use crate::files;
use crate::options::{Deny, Place, Typed};
use crate::output::{self, counted};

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
    pub fn check<'a>(
        &'a self,
        subject: &'a str,
        loaded: &'a Loaded,
        policy: Option<&'a Typed<Policy>>,
    ) -> anyhow::Result<Checked<'a>> {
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

        let (policy, card) = (policy.map(|policy| policy.text.as_str()), loaded.subject.card());
        let folder = &self.out;
        let checked = Checked {
            plan,
            seed,
            report,
            subject,
            policy,
            card,
            folder,
            seconds,
            failures,
            findings,
            known,
        };
        if checked.failures.is_empty() {
            ensure!(!interrupted, "interrupted, with no failure after {}", checked.extent());
            ensure!(
                checked.report.cases > 0,
                "no case was run: give more --time, or more --cases than shards"
            );
        }
        Ok(checked)
    }

    /// The saved failures, which a run reads.
    pub fn saved_files(&self) -> anyhow::Result<Vec<PathBuf>> {
        saved::list(&self.out).with_context(|| self.out.display().to_string())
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
            jobs: match loaded.subject.card() {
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
        Ok(campaign.run(&loaded.subject)?)
    }

    /// The saved failures that still fail.
    fn replay_saved(
        &self,
        subject: &str,
        loaded: &Loaded,
        plan: &Plan,
    ) -> anyhow::Result<Vec<Saved>> {
        let mut failures = Vec::new();
        for path in self.saved_files()? {
            let trace = files::read_trace(&path)?;
            if let Some(failure) = saved::replay(trace, loaded, plan, self.deny.is_some())? {
                let command = self.replay_command(subject, &path);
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
