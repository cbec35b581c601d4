//! The arguments of a campaign, which `check` and `gate` share, and the run that they ask for.

use std::num::NonZero;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use allocheck_harness::{Budget, Campaign, CannotRun, Plan, Progress, Shard};
use allocheck_model::Policy;
use allocheck_runner::check::Checker;
use allocheck_runner::{Loaded, SubjectName, saved};
use anyhow::{Context, ensure};

use super::result::CheckResult;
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
    #[arg(long, value_name = "N")]
    cases: Option<NonZero<u64>>,
    /// How long to run cases, such as 60s or 2h. A pass needs 100 of them, or all of --cases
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
    pub place: Place,
    /// How long one failure may be shrunk
    #[arg(long, value_name = "TIME", value_parser = humantime::parse_duration, default_value = "20s")]
    shrink_time: Duration,
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum Faults {
    /// Those that obtain memory
    Memory,
    /// Any call; after one that is not for memory, only safety is judged in that case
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
        subject.load(self.place.options())
    }

    /// Checks a subject, and saves what is found.
    pub fn check<'a>(
        &'a self,
        subject: &'a Typed<SubjectName>,
        loaded: &'a Loaded,
        policy: Option<&'a Typed<Policy>>,
    ) -> anyhow::Result<CheckResult<'a>> {
        let named: Vec<_> = policy.iter().map(|policy| policy.value.clone()).collect();
        let (all_faults, contract) = (self.faults == Faults::All, self.place.contract());
        let plan = Plan { all_faults, contract, ..loaded.plan_under(&named) };
        let (budget, started) = (self.budget(loaded), Instant::now());
        let bar = output::progress_bar(match budget {
            Budget::Time(time) => time.as_millis() as u64,
            Budget::Cases(cases) | Budget::CasesWithin(cases, _) => {
                cases.div_ceil(self.shard.count)
            }
        });
        bar.set_message("starting");
        let progress = |progress| match progress {
            Progress::Checking { cases, ops } if cases < 64 || cases % 16 == 0 => {
                bar.set_position(
                    budget.cases().map_or(started.elapsed().as_millis() as u64, |_| cases),
                );
                bar.set_message(format!("{}, {}", counted(cases, "case"), counted(ops, "op")));
            }
            Progress::Checking { .. } => {}
            Progress::Shrinking(check) => bar.set_message(format!("shrinking {check}")),
        };
        let checker = Checker {
            name: &subject.value,
            loaded,
            invocation: self.place.invocation(&subject.text, self.deny),
            plan: &plan,
            campaign: Campaign { budget, progress: &progress, ..self.campaign(loaded) },
            // A seed asks for that very run, whatever else has failed.
            always_runs_cases: self.seed.is_some(),
            folder: &self.out,
            read: &|path: &Path| {
                files::read_saved(path).map_err(|error| CannotRun(format!("{error:#}")))
            },
        };
        let (checked, seconds) = (checker.run()?, started.elapsed().as_secs_f64());
        let (subject, policy) = (&subject.text, policy.map(|policy| policy.text.as_str()));
        Ok(CheckResult { checked, plan, subject, policy, loaded, seconds })
    }

    /// The saved failures, which a run reads.
    pub fn saved_files(&self) -> anyhow::Result<Vec<PathBuf>> {
        saved::list(&self.out).with_context(|| self.out.display().to_string())
    }

    fn budget(&self, loaded: &Loaded) -> Budget {
        match (self.cases.map(NonZero::get), self.time) {
            (None, None) => loaded.budget,
            (Some(cases), None) => Budget::Cases(cases),
            (None, Some(time)) => Budget::Time(time),
            (Some(cases), Some(time)) => Budget::CasesWithin(cases, time),
        }
    }

    pub fn campaign(&self, loaded: &Loaded) -> Campaign<'static> {
        let usual = Campaign::default();
        let usual_jobs = usual.jobs.div_ceil(self.place.options().threads);
        Campaign {
            // Small enough to retype, and for any reader of JSON.
            seed: self.seed.unwrap_or_else(|| fastrand::u64(..1 << 32)),
            shard: self.shard,
            jobs: match loaded.subject.card() {
                // The share of a GPU is for one case at a time.
                Some(_) => 1,
                None => self.jobs.map_or(usual_jobs, |jobs| jobs.get().into()),
            },
            deny_efficiency: self.deny.is_some(),
            shrink_time: self.shrink_time,
            timeout: self.place.timeout(),
            interrupted: output::interruption(),
            ..usual
        }
    }
}
