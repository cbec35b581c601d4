//! The real peers. Those named `fetch_` download PyTorch or RMM, and need pip and a C++ compiler.

use crate::shell::{Shell, example};

#[test]
fn offset_allocator_follows_the_tlsf_policy() {
    let report =
        Shell::new().json(0, &["check", "offset-allocator", "--seed", "1", "--cases", "1000"]);
    assert!(!report["skipped"].as_array().unwrap().contains(&"placement".into()));
}

#[test]
#[ignore = "downloads PyTorch"]
fn fetch_torch_follows_the_model_and_has_a_needless_oom() {
    let report = Shell::new().json(
        0,
        &["check", "torch@2.11", "--policy", "pytorch@2.11", "--seed", "1", "--cases", "3000"],
    );
    let finding = report["findings"]
        .as_array()
        .unwrap()
        .iter()
        .find(|found| found["check"] == "needless-oom");
    assert!(finding.unwrap()["ops"].as_u64() <= Some(8), "{report}");
    assert_eq!(report["skipped"], serde_json::json!([]));
}

#[test]
#[ignore = "downloads PyTorch"]
fn fetch_torch_does_not_follow_the_documented_policy() {
    let report =
        Shell::new().json(1, &["check", "torch@2.11", "--policy", "documented", "--seed", "1"]);
    assert!(report["failures"][0]["ops"].as_u64() <= Some(2), "{report}");
}

#[test]
#[ignore = "downloads PyTorch"]
fn fetch_torch_reproduces_what_it_did_on_a_real_card() {
    for recording in crate::shell::files(example("recordings"), ".jsonl.gz") {
        if ["default.", "expandable."].iter().any(|name| recording.contains(name)) {
            Shell::new().json(0, &["replay", &recording, "--subject", "torch@2.11"]);
        }
    }
}

#[test]
#[ignore = "downloads RMM"]
fn fetch_rmm_follows_the_model() {
    Shell::new()
        .json(0, &["check", "rmm@25.12", "--policy", "rmm", "--seed", "1", "--cases", "1000"]);
}

/// Each finding's trace, its peer, and the check that it breaks.
const FINDINGS: [(&str, &str, &str); 10] = [
    ("use-forgotten-in-pool", "torch@2.11", "stream-order"),
    ("use-forgotten-after-capture", "torch@2.11", "stream-order"),
    ("split-segment-released", "torch@2.11", "live-release"),
    ("pool-miscounts-pages", "torch@2.11", "crash"),
    ("borrow-from-open-pool", "torch@2.11", "crash"),
    ("refused-map-not-undone", "torch@2.11", "crash"),
    ("refused-unmap-not-undone", "torch@2.11", "crash"),
    ("refused-event-lost", "torch@2.11", "crash"),
    ("size-wraps", "rmm@25.12", "containment"),
    ("absorbed-list-race", "rmm@25.12", "stream-order"),
];

#[test]
fn the_fast_allocator_has_none_of_the_peers_faults() {
    for (name, ..) in FINDINGS {
        Shell::new().json(0, &["replay", &example(&format!("findings/{name}.trace"))]);
    }
}

#[test]
#[ignore = "downloads PyTorch and RMM"]
fn fetch_each_finding_shows_on_its_peer() {
    for (name, peer, check) in FINDINGS {
        let replay = Shell::new()
            .json(1, &["replay", &example(&format!("findings/{name}.trace")), "--subject", peer]);
        assert_eq!(replay["failures"][0]["check"], check, "{name}");
    }
}

#[test]
#[ignore = "downloads PyTorch"]
fn fetch_a_damaged_bridge_is_built_again() {
    let shell = Shell::new();
    let release = allocheck_foreign::peers::Source::Release("2.11".into());
    let library = allocheck_foreign::peers::torch(&release).unwrap().peer;
    let subject = format!("torch:{}", library.parent().unwrap().parent().unwrap().display());
    shell.write("t", "alloc 1");
    let replays = || {
        let mut replay = shell.command(&["replay", "t", "--subject", &subject]);
        replay.env("ALLOCHECK_CACHE", "cache").status().unwrap().success()
    };
    assert!(replays());
    let [bridge] = &crate::shell::files(shell.path("cache"), ".so")[..] else {
        panic!("one bridge")
    };
    std::fs::File::options().write(true).open(bridge).unwrap().set_len(5_000).unwrap();
    assert!(replays());
}

#[test]
#[ignore = "downloads PyTorch"]
fn fetch_under_any_failure_of_the_driver_torch_has_only_its_known_bugs() {
    let check = [
        "check",
        "torch@2.11",
        "--faults",
        "all",
        "--seed",
        "1",
        "--cases",
        "1400",
        "--shrink-time",
        "1ms",
    ];
    let known = Shell::new().json(0, &check)["known"].to_string();
    for name in ["refused-map-not-undone", "refused-unmap-not-undone", "refused-event-lost"] {
        assert!(known.contains(name), "{known}");
    }
}

#[test]
#[ignore = "downloads PyTorch"]
fn fetch_a_known_bug_on_a_trace_leaves_the_rest_of_it_compared() {
    let trace = example("findings/use-forgotten-in-pool.trace");
    let gate = [
        "gate",
        "torch@2.11",
        "torch@2.11",
        &trace,
        "--cases",
        "50",
        "--seed",
        "1",
        "--max-slowdown",
        "inf",
    ];
    let row = Shell::new().json(0, &gate)["memory"][0].take();
    assert!(row["compared_ops"] == 5 && row["peak_reserved"][1] == 2 << 20, "{row}");
}
