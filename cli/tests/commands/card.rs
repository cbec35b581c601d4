//! The code for real GPUs, on the CUDA shim.

use serde_json::Value;

use crate::foreign::repository;
use crate::shell::{Shell, example};

fn on_shim(shell: &Shell, status: i32, arguments: &[&str]) -> Value {
    let output = shell
        .command(arguments)
        .args(["--device", "cuda", "--json"])
        .env("ALLOCHECK_STAND_IN_CARD", "1")
        .output()
        .unwrap();
    assert_eq!(output.status.code(), Some(status), "{arguments:?}: {output:?}");
    serde_json::from_slice(&output.stdout).unwrap()
}

#[test]
fn both_policies_pass_fixed_and_expandable() {
    for name in ["documented", "pytorch"] {
        for expandable in ["False", "True"] {
            let policy = format!("{name},expandable_segments:{expandable}");
            let report = on_shim(
                &Shell::new(),
                0,
                &["check", "--policy", &policy, "--seed", "1", "--cases", "150"],
            );
            assert_eq!(report["card"]["name"], "stand-in");
            assert!(
                report["reached"]["cross_stream_frees"].as_u64() > Some(0)
                    && report["reached"]["refusals"].as_u64() > Some(0)
            );
        }
    }
}

#[test]
fn the_drivers_pool_is_checked_as_far_as_it_can_be() {
    let report =
        on_shim(&Shell::new(), 0, &["check", "cuda-async", "--seed", "1", "--cases", "100"]);
    assert!(report["skipped"].as_array().unwrap().contains(&"containment".into()));
}

#[test]
fn with_no_such_card_the_message_names_the_driver() {
    Shell::new().refuses(&["check", "--device", "cuda:4000"], "CUDA driver");
}

#[test]
fn a_run_keeps_to_its_share() {
    let shell = Shell::new();
    shell.write("t", "alloc 60MiB\nalloc 60MiB");
    let replay = on_shim(&shell, 0, &["replay", "t", "--share", "100MiB"]);
    assert_eq!((&replay["ooms"], &replay["peak"]["reserved"]), (&1.into(), &(60 << 20).into()));
}

#[test]
fn what_is_recorded_on_a_card_replays_exactly_without_one() {
    let (shell, source) = (Shell::new(), example("recordings/expandable.streams-700.jsonl.gz"));
    on_shim(&shell, 0, &["replay", &source, "--record", "replayed.jsonl"]);
    on_shim(
        &shell,
        0,
        &[
            "check",
            "--policy",
            "documented",
            "--seed",
            "1",
            "--cases",
            "1",
            "--record",
            "generated.jsonl",
        ],
    );
    for name in ["replayed.jsonl", "generated.jsonl"] {
        let replay = shell.json(0, &["replay", name, "--subject", "model"]);
        assert!(
            replay["recorded"]["allocations"].as_u64() > Some(100)
                && replay["recorded"]["allocations"] == replay["recorded"]["matched"]
        );
    }
}

fn pluggable_library() -> String {
    std::env::current_exe()
        .unwrap()
        .with_file_name("liballocheck_pluggable.so")
        .display()
        .to_string()
}

#[test]
fn our_pluggable_library_follows_every_policy_from_any_thread() {
    let subject = format!("lib:{}", pluggable_library());
    for more in [
        ["--policy", "pytorch"],
        ["--policy", "documented"],
        ["--policy", "pytorch@2.16"],
        ["--threads", "3"],
    ] {
        Shell::new()
            .json(0, &[&["check", &subject, "--seed", "1", "--cases", "500"], &more[..]].concat());
    }
}

#[test]
#[ignore = "needs a C++ compiler"]
fn tools_a_library_can_be_put_on_a_card() {
    let shell = Shell::new();
    shell.compile("right.so", &[&example("cpp-allocator/allocator.cpp")]);
    on_shim(&shell, 0, &["check", "lib:right.so", "--seed", "1"]);
}

#[test]
#[ignore = "downloads PyTorch"]
fn fetch_torch_can_be_put_on_a_card() {
    on_shim(&Shell::new(), 0, &["check", "torch@2.11", "--seed", "1", "--shrink-time", "1ms"]);
}

#[test]
#[ignore = "downloads PyTorch"]
fn fetch_under_pytorch_our_library_throws_pytorchs_errors() {
    let shell = Shell::new();
    let c10 =
        allocheck_foreign::peers::torch(&allocheck_foreign::peers::Source::Release("2.11".into()))
            .unwrap()
            .peer
            .with_file_name("libc10.so");
    shell.compile(
        "caller.so",
        &[
            &repository("cli/tests/subjects/catches.cpp"),
            "-Wl,--no-as-needed",
            &c10.display().to_string(),
            &pluggable_library(),
            &format!("-Wl,-rpath,{}", c10.parent().unwrap().display()),
        ],
    );
    shell.write("t", "policy pytorch\ncapacity 2MiB\nalloc 1\nexpect ok\nalloc 2MiB\nexpect oom\nalloc 1\nexpect ok");
    shell.json(0, &["replay", "t", "--subject", "lib:caller.so:take,give"]);

    shell.write("capture", "alloc 1 @s1\nalloc 7 @s1\nexpect oom\nalloc 1 @s1\nexpect ok");
    shell.json(0, &["replay", "capture", "--subject", "lib:caller.so:take,give"]);
}

#[test]
fn a_gate_keeps_to_the_share() {
    let shell = Shell::new();
    shell.write("large.trace", "alloc 1GiB\nalloc 5GiB");
    let gate = ["gate", "planted:no-merge-below", "planted:no-merge-below", "large.trace"];
    let report = on_shim(&shell, 1, &[&gate[..], &["--share", "4GiB", "--seed", "1"]].concat());
    assert_eq!(report["memory"][0]["ooms"][1], 1);
    let command = report["check"]["failures"][0]["command"].as_str().unwrap();
    assert!(command.ends_with("--device=cuda --share=4GiB"), "{command}");
}

#[test]
fn a_workload_beyond_the_share_is_not_timed() {
    let bench = ["bench", "cuda-async", "--workload", "live-1k", "--share", "1GiB"];
    let output = Shell::new().command(&bench).env("ALLOCHECK_STAND_IN_CARD", "1").output().unwrap();
    assert!(
        output.status.code() == Some(2)
            && String::from_utf8(output.stdout).unwrap().contains("1024.00 MiB")
    );
}

#[test]
fn another_process_has_room_in_the_share_and_a_share_has_a_page() {
    let shell = Shell::new();
    shell.write("t", "process 7 2MiB\nalloc 1");
    assert_eq!(on_shim(&shell, 0, &["replay", "t"])["skipped_ops"], 0);
    let mut check = shell.command(&["check", "--device", "cuda", "--share", "1MiB"]);
    let output = check.env("ALLOCHECK_STAND_IN_CARD", "1").output().unwrap();
    assert!(String::from_utf8(output.stderr).unwrap().contains("less than one page"));
}
