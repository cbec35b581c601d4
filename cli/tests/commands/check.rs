//! `allocheck check`.

use crate::shell::Shell;
use serde_json::Value;

fn without_time(mut report: Value) -> Value {
    report["seconds"].take();
    report
}

#[test]
fn the_same_seed_gives_the_same_run_whatever_the_jobs() {
    for (subject, status) in [("fast", 0), ("planted:splits-at-threshold", 1)] {
        let shell = Shell::new();
        let run = |jobs, seed| {
            without_time(shell.json(
                status,
                &["check", subject, "--seed", seed, "--cases", "300", "--jobs", jobs],
            ))
        };
        let (one, five) = (run("1", "7"), run("5", "7"));
        assert_eq!(one, five);
        assert_ne!(one["ops"], run("1", "8")["ops"]);
    }
}

#[test]
fn shards_add_up_to_the_whole() {
    let ops = |shard| {
        Shell::new().json(0, &["check", "--seed", "1", "--cases", "100", "--shard", shard])["ops"]
            .as_u64()
            .unwrap()
    };
    assert_eq!(ops("1/3") + ops("2/3") + ops("3/3"), ops("0/1"));
    assert_eq!(ops("0/3"), ops("3/3"));
}

#[test]
fn a_failure_prints_all_that_is_needed_to_repeat_it() {
    let shell = Shell::new();
    let output =
        shell.run(&["check", "planted:splits-at-threshold", "--seed", "3", "--out", "my failures"]);
    assert_eq!(output.status, 1);
    for part in [
        "placement (conformance)",
        "> a = alloc 11MiB",
        "subject: 11MiB",
        "model:   12MiB",
        "[ 11MiB live | 1MiB free ]",
    ] {
        assert!(output.stdout.contains(part), "{part}\n{}", output.stdout);
    }
    let command =
        output.stdout.lines().find_map(|line| line.trim().strip_prefix("allocheck ")).unwrap();
    let words = shlex::split(command).unwrap();
    let repeated = shell.json(1, &words.iter().map(String::as_str).collect::<Vec<_>>());
    assert_eq!(repeated["failures"][0]["check"], "placement");
}

#[test]
fn saved_failures_are_replayed_first() {
    let shell = Shell::new();
    let found = shell.json(1, &["check", "planted:no-merge-below", "--seed", "1"]);
    let again = shell.json(1, &["check", "planted:no-merge-below"]);
    assert_eq!((&again["cases"], &again["failures"]), (&0.into(), &found["failures"]));
    shell.json(0, &["check", "planted:none", "--cases", "10"]);
}

#[test]
fn findings_fail_a_run_only_when_denied() {
    let args = ["check", "--policy", "pytorch", "--seed", "1", "--cases", "1000"];
    let report = Shell::new().json(0, &args);
    assert_eq!(
        (&report["policy"], &report["findings"][0]["class"]),
        (&"pytorch".into(), &"efficiency".into())
    );
    let denied = Shell::new().json(1, &[&args[..], &["--deny", "efficiency"]].concat());
    assert_eq!(denied["failures"][0]["class"], "efficiency");
}

#[test]
fn bad_arguments_are_refused() {
    let shell = Shell::new();
    shell.refuses(&["check", "fsat"], "did you mean `fast`?");
    shell.refuses(
        &["check", "--policy", "pytorch,max_split:64"],
        "did you mean `max_split_size_mb`?",
    );
    shell.refuses(&["check", "--shard", "3/2"], "I at most N");
    shell.refuses(&["check", "--cases", "0"], "--cases");
}

#[test]
fn a_run_of_no_cases_is_no_pass() {
    Shell::new().doubts(&["check", "--time", "0s"], "no case was run");
    Shell::new().doubts(&["check", "--shard", "3/4", "--cases", "2"], "no case was run");
}

#[test]
fn the_printed_command_repeats_the_failure() {
    let shell = Shell::new();
    let check = ["check", "planted:no-merge-below", "--seed", "1", "--out=-d", "--timeout", "2s"];
    let report = shell.json(1, &check);
    let words: Vec<_> = report["failures"][0]["command"].as_str().unwrap().split(' ').collect();
    assert_eq!(words.last(), Some(&"--timeout=2s"));
    assert_eq!(shell.json(1, &words[1..])["verdict"], "fail");
}
