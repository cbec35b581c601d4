//! Measures how soon each planted bug is found, and prints a Markdown table.
//!
//! `cargo run --release -p allocheck-planted --example detection -- --help`

mod searches;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::process::ExitCode;

use allocheck_planted::Bug;
use clap::Parser;

use searches::Outcome;

/// Measure how many ops it takes to find each planted bug. Exits 1 if a default check misses one
#[derive(Parser)]
struct Args {
    /// The bugs [default: all]
    bugs: Vec<Bug>,
    /// How many seeds each search gets
    #[arg(long, default_value_t = 20, value_parser = clap::value_parser!(u64).range(1..))]
    seeds: u64,
    /// The ops after which libFuzzer and the uniform baseline give up; a default check has about this many
    #[arg(long, default_value_t = 5_000_000)]
    budget: u64,
    /// The `planted` target, as `cargo fuzz build` made it [default: libFuzzer is left out]
    #[arg(long, value_name = "PROGRAM")]
    libfuzzer: Option<PathBuf>,
}

type Search<'a> = &'a dyn Fn(Bug, u64) -> Outcome;

fn median(values: impl Iterator<Item = u64>) -> Option<u64> {
    let mut values: Vec<_> = values.collect();
    values.sort_unstable();
    values.get(values.len() / 2).copied()
}

/// One search's seeds on one bug: median ops, median shrunk length, the usual check, and misses.
fn cell(outcomes: &[Outcome]) -> String {
    let misses = outcomes.iter().filter(|outcome| outcome.check.is_none()).count();
    let mut checks = BTreeMap::new();
    for check in outcomes.iter().filter_map(|outcome| outcome.check) {
        *checks.entry(check).or_insert(0) += 1;
    }
    let Some((usual, _)) = checks.into_iter().max_by_key(|(_, count)| *count) else {
        return "missed".into();
    };
    let ops = median(outcomes.iter().map(|outcome| outcome.ops)).unwrap_or(0);
    let shrunk = median(outcomes.iter().filter_map(|outcome| outcome.shrunk));
    let shrunk = shrunk.map(|length| format!(" → {length}, {usual}")).unwrap_or_default();
    let misses = if misses > 0 { format!(" ({misses} missed)") } else { String::new() };
    format!("{ops}{shrunk}{misses}")
}

fn summary(name: &str, by_bug: &[Vec<Outcome>]) -> String {
    let is_caught = |outcome: &Outcome| outcome.check.is_some();
    let always = by_bug.iter().filter(|seeds| seeds.iter().all(is_caught)).count();
    let medians = by_bug.iter().filter_map(|seeds| median(seeds.iter().map(|one| one.ops)));
    let means = by_bug
        .iter()
        .map(|seeds| seeds.iter().map(|one| one.ops).sum::<u64>() / seeds.len() as u64);
    let lengths: Vec<_> = by_bug.iter().flatten().filter_map(|outcome| outcome.shrunk).collect();
    let short = match lengths.len() {
        0 => String::new(),
        all => format!("{} of {all}", lengths.iter().filter(|length| **length <= 8).count()),
    };
    let (bugs, medians, means) = (by_bug.len(), medians.sum::<u64>(), means.sum::<u64>());
    format!("| {name} | {always} of {bugs} | {medians} | {means} | {short} |")
}

fn main() -> ExitCode {
    let Args { bugs, seeds, budget, libfuzzer } = Args::parse();
    let bugs = if bugs.is_empty() { &Bug::ALL[1..] } else { &bugs };
    let uniform = |bug, seed| searches::uniform_sizes(bug, seed, budget);
    let fuzzer =
        libfuzzer.map(|path| move |bug, seed| searches::libfuzzer(&path, bug, seed, budget));
    let mut columns: Vec<(&str, Search)> = vec![("proptest", &searches::default_check)];
    columns.extend(fuzzer.iter().map(|fuzzer| ("libFuzzer", fuzzer as Search)));
    columns.extend([
        ("Uniform sizes", &uniform as Search),
        ("PyTorch's test", &searches::pytorch_test),
    ]);

    let names: Vec<_> = columns.iter().map(|(name, _)| *name).collect();
    println!("| Bug | {} |\n|---|{}", names.join(" | "), "---|".repeat(names.len()));
    let mut results = vec![Vec::new(); columns.len()];
    for &bug in bugs {
        print!("| `{bug}` |");
        for ((_, search), by_bug) in columns.iter().zip(&mut results) {
            let outcomes: Vec<_> = (0..seeds).map(|seed| search(bug, seed)).collect();
            print!(" {} |", cell(&outcomes));
            by_bug.push(outcomes);
        }
        println!();
    }
    println!(
        "\n| Search | Caught under every seed | Sum of medians | Sum of means | Shrunk to 8 ops or fewer |"
    );
    println!("|---|---|---|---|---|");
    names.iter().zip(&results).for_each(|(name, by_bug)| println!("{}", summary(name, by_bug)));
    ExitCode::from(u8::from(results[0].iter().flatten().any(|outcome| outcome.check.is_none())))
}
