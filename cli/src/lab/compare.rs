//! `allocheck compare`.

use std::path::PathBuf;

use allocheck_harness::{Judgement, Verdict};
use allocheck_lab::compare::{self, COLUMNS, Comparison, useful_policies};
use allocheck_lab::what_if::Contender;
use allocheck_lab::{html, workloads};
use allocheck_model::Policy;
use allocheck_runner::invocation::command;
use allocheck_runner::{Loaded, Options, SubjectName};
use serde_json::{Map, Value, json};

use super::gpu_options::GpuOptions;
use crate::files;
use crate::options::Typed;
use crate::output::{self, Outcome, counted, field, good, progress_bar, say};

fn help() -> String {
    let workloads =
        workloads::catalogue().map(|(name, what)| format!("  workload:{name:<16}{what}\n"));
    format!(
        "Built-in workloads:\n{}\nExamples:
  allocheck compare examples/recordings/gpt2-fixed.default.pickle.xz --html report.html
  allocheck compare workload:kv-cache workload:experts --policy pytorch --policy bfc --csv",
        workloads.collect::<String>()
    )
}

/// Run traces under many policies or subjects, and say which wastes least
#[derive(clap::Args)]
#[command(after_help = help())]
pub struct Args {
    /// The traces, in any supported format, or built-in workloads
    #[arg(required = true, value_name = "TRACE")]
    traces: Vec<PathBuf>,
    /// A policy to run; may be repeated [default: a sweep of PyTorch's settings, and every peer]
    #[arg(long = "policy", value_name = "POLICY")]
    policies: Vec<Typed<Policy>>,
    /// A subject to run; may be repeated
    #[arg(long = "subject", value_name = "SUBJECT")]
    subjects: Vec<Typed<SubjectName>>,
    #[command(flatten)]
    gpu_options: GpuOptions,
    /// Also write one page with charts and segment maps, which works offline
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// Give the rows as CSV, with sizes in bytes: in this file, or in place of the table
    #[arg(long, value_name = "FILE", num_args = 0..=1, default_missing_value = "-")]
    csv: Option<PathBuf>,
}

impl Args {
    pub fn run(self) -> anyhow::Result<Outcome> {
        let csv_file = self.csv.as_ref().filter(|path| **path != *"-");
        files::check_reports(self.html.iter().chain(csv_file), &self.traces)?;
        let subjects = self.subjects.iter().map(|name| name.value.load(Options::default()));
        let subjects = subjects.collect::<Result<Vec<_>, _>>()?;
        let mut all = Vec::new();
        for path in &self.traces {
            let job = files::read_job(path, self.gpu_options.gpu)?;
            let GpuOptions { capacity, limit, .. } = self.gpu_options;
            let one = Comparison::new(path.display().to_string(), job, capacity, limit);
            all.push(Comparison { is_sweep: self.policies.is_empty(), ..one });
        }
        let contenders: Vec<_> = all.iter().map(|one| self.contenders(one, &subjects)).collect();
        let bar = progress_bar(contenders.iter().map(Vec::len).sum::<usize>() as u64);
        compare::run_all(&mut all, &contenders, || bar.inc(1));
        drop(bar);

        if let Some(path) = &self.html {
            files::write(path, html::comparisons(&all).as_bytes())?;
        }
        if let Some(path) = csv_file {
            files::write(path, compare::csv(&all).as_bytes())?;
        }
        let text = match self.csv.is_some() && csv_file.is_none() {
            true => compare::csv(&all),
            false => all.iter().map(describe).collect::<Vec<_>>().join("\n"),
        };
        let object = |record: Vec<(&str, Value)>| {
            record.into_iter().map(|(key, value)| (key.to_owned(), value)).collect::<Map<_, _>>()
        };
        let about = |one: &Comparison| {
            json!({
                "trace": one.name,
                "ops": one.what_if.length(),
                "capacity": one.what_if.setup().device.capacity,
                "limit": one.what_if.setup().limit,
                "best_conf": one.advice().map(|advice| advice.conf),
                "notes": one.notes(),
            })
        };
        let json = json!({
            "rows": all.iter().flat_map(Comparison::records).map(object).collect::<Vec<_>>(),
            "traces": all.iter().map(about).collect::<Vec<_>>(),
        });
        let mut judgement = Judgement::default();
        all.iter().for_each(|one| judgement.absorb(None, one.judgement()));
        Ok(Outcome::judged(&judgement, text, json))
    }

    fn contenders<'a>(
        &self,
        one: &Comparison,
        subjects: &'a [Loaded],
    ) -> Vec<(String, Contender<'a>)> {
        let setup = one.what_if.setup();
        let policies = match self.policies.as_slice() {
            [] => useful_policies(setup),
            named => {
                named.iter().map(|policy| (policy.text.clone(), policy.value.clone())).collect()
            }
        };
        let subjects = self.subjects.iter().zip(subjects).map(|(name, loaded)| {
            let own = setup.policy.clone().filter(|_| loaded.plan.covers(setup));
            (
                name.text.clone(),
                Contender::Subject(&loaded.subject, own.or(loaded.policy_in(setup, None))),
            )
        });
        let policies = policies.into_iter().map(|(name, policy)| (name, Contender::Policy(policy)));
        policies.chain(subjects).collect()
    }
}

fn describe(one: &Comparison) -> String {
    let setup = one.what_if.setup();
    let limit = setup.limit.map(|limit| format!(" with a limit of {}", limit.approximate()));
    let mut text = String::new();
    say!(
        text,
        "{}: {} on a GPU of {}{}; sizes in MiB\n\n{}",
        one.name,
        counted(one.what_if.length() as u64, "op"),
        setup.device.capacity.approximate(),
        limit.unwrap_or_default(),
        table(one.cells())
    );
    one.notes().iter().for_each(|note| say!(text, "{}", field("note", note)));
    let judgement = one.judgement();
    if judgement.verdict() != Verdict::Pass {
        text += &output::verdict_lines(&judgement, "not every subject got through soundly");
    }
    if let Some(conf) = one.advice().map(|advice| advice.conf) {
        let verdict = if conf.is_empty() {
            "no setting beats PyTorch's defaults here"
        } else {
            "of PyTorch's settings"
        };
        let value = if conf.is_empty() { conf } else { command([conf.as_str()]) };
        say!(text, "{} {verdict}:\nPYTORCH_CUDA_ALLOC_CONF={value}", good("best     "));
    }
    text
}

/// Headings take two lines, and the policy comes last since its length varies most.
fn table(rows: Vec<[String; COLUMNS.len()]>) -> String {
    let heading = |name: &str| {
        let (top, low) = name.rsplit_once(' ').unwrap_or(("", name));
        format!(" {top}\n {low}")
    };
    // Padded to one width, the names stand flush left in a column that is aligned to the right.
    let width =
        rows.iter().map(|[name, ..]| name.chars().count()).fold(COLUMNS[0].len(), usize::max);
    let padded = |name: &str| format!(" {name:<width$}");
    let headings = COLUMNS[1..].iter().map(|name| heading(name));
    let cells = |[name, figures @ ..]: [String; COLUMNS.len()]| {
        figures.into_iter().chain([padded(&name)]).collect()
    };
    let headings = headings.chain([format!("\n{}", padded(COLUMNS[0]))]);
    output::table(headings, rows.into_iter().map(cells).collect(), 0)
}
