//! The four ways of looking for a bug that are compared.

use std::path::Path;
use std::process::{Command, Stdio};

use allocheck_harness::generate::Tape;
use allocheck_harness::{Campaign, Check, Class, Failure, Plan, Subject};
use allocheck_model::{AllocId, Bytes, GIB, MIB, Op, Policy, Setup, StreamId, Trace};
use allocheck_planted::{Bug, plan};

/// How one search for one bug went.
#[derive(Clone, Copy)]
pub struct Outcome {
    /// The ops up to the end of the failing case, or all that were allowed.
    pub ops: u64,
    /// What caught the bug.
    pub check: Option<Check>,
    /// The length of the shrunk trace. The baselines are not shrunk.
    pub shrunk: Option<u64>,
}

impl Outcome {
    fn shrunk(ops: u64, failure: Option<Failure>) -> Outcome {
        let check = failure.as_ref().map(|failure| failure.violation.check);
        Outcome { ops, check, shrunk: failure.map(|failure| failure.trace.ops.len() as u64) }
    }
}

/// What `allocheck check planted:NAME --seed SEED` runs.
pub fn default_check(bug: Bug, seed: u64) -> Outcome {
    let plan = plan();
    let campaign = Campaign { plan: Some(&plan), seed, jobs: 1, ..Campaign::default() };
    let report = campaign.run(&bug.subject()).expect("the planted allocator always runs");
    Outcome::shrunk(report.ops, report.failure)
}

/// The same decoder and checks, on short tapes that libFuzzer grows from nothing.
pub fn libfuzzer(program: &Path, bug: Bug, seed: u64, budget: u64) -> Outcome {
    let output = Command::new(program)
        // libFuzzer takes a seed of 0 as none, and would save the input that it exits on.
        .args([
            &format!("-seed={}", seed + 1),
            "-len_control=0",
            "-max_len=512",
            "-exact_artifact_path=/dev/null",
        ])
        .envs([("PLANTED_BUG", bug.to_string()), ("PLANTED_OPS", budget.to_string())])
        .stderr(Stdio::null())
        .output()
        .expect("the fuzz target can be started");
    let report = String::from_utf8_lossy(&output.stdout);
    let mut numbers =
        report.split_whitespace().map(|word| word.parse().expect("it prints numbers"));
    let Some(ops) = numbers.next() else { return Outcome::shrunk(budget, None) };
    let failure = Tape(numbers.collect()).failure(&bug.subject(), &plan());
    Outcome::shrunk(ops, failure.expect("the planted allocator always runs"))
}

/// The same settings, devices, ops, checks and model, with sizes that aim at nothing.
pub fn uniform_sizes(bug: Bug, seed: u64, budget: u64) -> Outcome {
    let (plan, subject) = (Plan { uniform_sizes: true, ..plan() }, bug.subject());
    let campaign = Campaign { seed, ..Campaign::default() };
    let (mut ops, mut check, mut case) = (0, None, 0);
    while ops < budget && check.is_none() {
        let run = subject.explore(&plan, &campaign.tape(case)).expect("a generated case runs");
        (ops, check, case) = (ops + run.ops, run.violation.map(|v| v.check), case + 1);
    }
    Outcome { ops: ops.min(budget), check, shrunk: None }
}

/// The shape of PyTorch's own fuzz test: 10,000 steps of 2 to 20 MiB on one stream, which notice
/// only what spoils a tensor's contents or stops the process.
pub fn pytorch_test(bug: Bug, seed: u64) -> Outcome {
    const STEPS: u32 = 10_000;
    let mut rng = fastrand::Rng::with_seed(seed);
    let (mut live, mut held) = (Vec::new(), 0);
    let step = |step| match rng.u32(..21) {
        0 => Op::EmptyCache(None),
        draw if held >= GIB || draw <= 10 && !live.is_empty() => {
            let (id, size) = live.swap_remove(rng.usize(..live.len()));
            held -= size;
            Op::Free(id)
        }
        _ => {
            let size = rng.u64(2 * MIB..=20 * MIB);
            live.push((AllocId(step), size));
            held += size;
            Op::alloc(AllocId(step), Bytes(size), StreamId(0))
        }
    };
    let trace = Trace::new(Setup::under(Policy::default()), (0..STEPS).map(step).collect());
    let run = bug.subject().replay(&trace).expect("a trace with no layout runs").run;
    let noticed = run.violation.filter(|violation| violation.check.class() == Class::Safety);
    let ops = noticed.as_ref().map_or(STEPS.into(), |violation| violation.step as u64 + 1);
    Outcome { ops, check: noticed.map(|violation| violation.check), shrunk: None }
}
