//! `allocheck bench`.

use std::num::NonZero;
use std::path::PathBuf;
use std::time::Duration;

use allocheck_harness::{Bounds, Judgement, Limits};
use allocheck_model::{Bytes, Contract, Policy};
use allocheck_runner::bench::{Machine, Measurement, OpKind, Race, Times, Untimed};
use allocheck_runner::timing::Workload;
use allocheck_runner::{Options, SubjectName};
use anyhow::Context;
use clap::builder::PossibleValuesParser;
use serde_json::{Value, json};

use crate::files;
use crate::options::{self, Typed};
use crate::output::{self, Outcome, field, say, table};

/// Time allocators on the same ops, in alternating runs
#[derive(clap::Args)]
#[command(after_help = "Examples:
  allocheck bench
  allocheck bench fast fast-locked torch@2.11 --workload live-1k --threads 2
  allocheck bench fast model --trace examples/recordings/default.edges-600.jsonl.gz")]
pub struct Args {
    /// What to time; ratios are to the first
    #[arg(default_values = ["fast", "fast-locked", "offset-allocator"])]
    subjects: Vec<Typed<SubjectName>>,
    /// A built-in workload [default: the first three, unless there is a trace]
    #[arg(long = "workload", value_name = "NAME", value_parser = PossibleValuesParser::new(Workload::ALL))]
    workloads: Vec<String>,
    /// A trace to time them on
    #[arg(long = "trace", value_name = "TRACE")]
    traces: Vec<PathBuf>,
    /// The policy and settings of the subjects that can be told them
    #[arg(long)]
    policy: Option<Typed<Policy>>,
    /// Also time those that can be shared on 2 to this many threads
    #[arg(long, value_name = "N", default_value = "1")]
    threads: NonZero<u8>,
    /// The most that cuda-async may hold of its GPU [default: a quarter of what is free, up to 8GiB]
    #[arg(long, value_name = "SIZE")]
    share: Option<Bytes>,
    /// How many times each is timed
    #[arg(long, value_name = "N", default_value = "7")]
    rounds: NonZero<u16>,
    /// The longest that one round warms a subject up, and then times it. A trace is always run whole
    #[arg(long, value_name = "TIME", value_parser = humantime::parse_duration, default_value = "1500ms")]
    slice: Duration,
    /// What the subjects are spared, as for `check`
    #[arg(long, value_name = "TERM,...")]
    contract: Option<Contract>,
    /// Scales how slow a foreign subject may be before it is given up, as for `check`
    #[arg(long, value_name = "TIME", value_parser = options::timeout, default_value = "5s")]
    timeout: Duration,
}

fn workload_of(path: &std::path::Path) -> anyhow::Result<Workload> {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    Workload::from_trace(&name, files::read_trace(path)?)
        .with_context(|| format!("{} has no request", path.display()))
}

impl Args {
    pub fn run(self) -> anyhow::Result<Outcome> {
        let standard =
            (self.workloads.is_empty() && self.traces.is_empty()).then_some(Workload::STANDARD);
        let named = standard.into_iter().flatten().chain(self.workloads.iter().map(String::as_str));
        let traces = self.traces.iter().map(|path| workload_of(path));
        let workloads = named
            .filter_map(Workload::named)
            .map(Ok)
            .chain(traces)
            .collect::<anyhow::Result<Vec<_>>>()?;
        for (subject, policy) in self.subjects.iter().zip(self.policy.iter().cycle()) {
            subject.value.can_follow(&policy.value)?;
        }
        let options = Options { share: self.share, ..Options::default() };
        let loaded = self.subjects.iter().map(|subject| subject.value.load(options));
        let loaded = loaded.collect::<Result<Vec<_>, _>>()?;

        let (rounds, most_threads) =
            (usize::from(self.rounds.get()), usize::from(self.threads.get()));
        let policy = self.policy.as_ref().map(|policy| policy.value.clone());
        let subjects: Vec<_> = loaded.iter().map(|loaded| (loaded, policy.clone())).collect();
        let limits = Limits { timeout: self.timeout, gives_up: true };
        let (contract, bounds) =
            (self.contract.unwrap_or_default(), Bounds { limits, ..Bounds::default() });
        let race = Race { rounds, slice: self.slice, threads: 1, contract, bounds };
        let bar = output::progress_bar((workloads.len() * most_threads * rounds) as u64);
        let (mut rows, mut cells, mut judgement) = (Vec::new(), Vec::new(), Judgement::default());
        let mut marks = Vec::new();
        for workload in &workloads {
            bar.set_message(workload.name.clone());
            let measured = race.measure(&subjects, workload, most_threads, &|| bar.inc(1))?;
            let first = measured[0].as_ref().ok().map(|first| &first.alone);
            for (subject, measured) in self.subjects.iter().zip(&measured) {
                let row = Row { workload: &workload.name, subject: &subject.text, first, measured };
                if let Err(why) = measured {
                    let name = format!("{} on {}", subject.text, workload.name);
                    judgement.absorb(Some(&name), why.judgement());
                    marks.push(format!("{name}: {why}"));
                }
                rows.push(row.json());
                cells.push(row.cells());
            }
        }

        let machine = Machine::this();
        let fixed = [
            "workload", "subject", "ns/op", "ratio", "noise", "hit", "split", "free", "merge",
            "miss", "driver", "p50", "p99", "p99.9",
        ];
        let threads = (2..=most_threads).map(|count| format!("{count} threads"));
        let mut text = table(fixed.map(String::from).into_iter().chain(threads), cells, 2);
        say!(
            text,
            "\nTimes are in ns. From `hit` to `p99.9` each op is timed alone; the percentiles are of ops that call"
        );
        say!(text, "no driver, and `driver` is the simulated driver's part of the mean op.");
        say!(text, "{}, {} cores, {} {}", machine.cpu, machine.cores, machine.os, machine.arch);
        if !machine.release {
            say!(text, "This is not a release build, so its times say little.");
        }
        marks.iter().for_each(|mark| say!(text, "{}", field("not timed", mark)));
        let json = json!({"policy": self.policy.map(|policy| policy.text), "rows": rows, "machine": machine});
        Ok(Outcome::judged(&judgement, text, json))
    }
}

struct Row<'a> {
    workload: &'a str,
    subject: &'a str,
    /// The first subject's times, which ratios are to.
    first: Option<&'a Times>,
    measured: &'a Result<Measurement, Untimed>,
}

impl Row<'_> {
    fn ratio(&self) -> Option<f64> {
        Some(self.measured.as_ref().ok()?.alone.over(self.first?).typical())
    }

    fn json(&self) -> Value {
        let measured = self.measured.as_ref().ok();
        let alone = measured.map(|measured| &measured.alone);
        let shared = measured.into_iter().flat_map(|measured| &measured.shared).map(Option::as_ref);
        let by_threads = (1..).zip([alone].into_iter().chain(shared)).filter_map(|(threads, times)| {
            times.map(|times| json!({"threads": threads, "ns_per_op": times.typical(), "noise": times.noise()}))
        });
        json!({
            "workload": self.workload,
            "subject": self.subject,
            "ns_per_op": alone.map(Times::typical),
            "noise": alone.map(Times::noise),
            "ratio": self.ratio(),
            "rounds": alone,
            "each_op": measured.map(|measured| &measured.detail),
            "threads": by_threads.collect::<Vec<_>>(),
            "error": self.measured.as_ref().err().map(ToString::to_string),
        })
    }

    fn cells(&self) -> Vec<String> {
        let Ok(Measurement { alone, shared, detail }) = self.measured else {
            return [self.workload, self.subject, "failed"].map(String::from).into();
        };
        let whole = |ns: Option<f64>| ns.map_or("-".to_owned(), |ns| format!("{:.0}", ns.max(0.0)));
        let kinds = [OpKind::Hit, OpKind::Split, OpKind::Free, OpKind::Merge, OpKind::Miss];
        let refusals = if detail.refused > 0 { " (refused memory)" } else { "" };
        let mut cells = vec![
            self.workload.to_owned(),
            format!("{}{refusals}", self.subject),
            format!("{:.1}", alone.typical()),
            self.ratio().map_or("-".to_owned(), |ratio| format!("{ratio:.2}x")),
            format!("{:.0}%", 100.0 * alone.noise()),
        ];
        cells.extend(kinds.map(|kind| whole(detail.kinds.get(&kind).map(|time| time.ns_per_op))));
        cells.extend(
            [detail.driver_ns_per_op, detail.p50, detail.p99, detail.p999]
                .map(|ns| whole(Some(ns))),
        );
        cells.extend(shared.iter().map(|times| whole(times.as_ref().map(Times::typical))));
        cells
    }
}
