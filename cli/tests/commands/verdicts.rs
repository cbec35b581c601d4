//! No false pass and no false alarm, on foreign subjects. A short `--timeout` scales every limit on time.

use serde_json::{Value, json};

use crate::foreign::repository;
use crate::shell::Shell;

const CHECK: [&str; 6] = ["check", "lib:lib.so", "--seed", "1", "--cases", "200"];

fn check_with<'a>(more: &[&'a str]) -> Vec<&'a str> {
    [&CHECK, more].concat()
}

fn first_failure(fault: &str, more: &[&str]) -> Value {
    Shell::with_caching(fault).json(1, &check_with(more))["failures"][0].take()
}

#[test]
fn a_library_that_fails_requests_with_room_for_them_passes_in_no_mode() {
    for fault in ["null", "null-above-1m", "null-on-side-streams"] {
        let shell = Shell::with_caching(fault);
        for mode in [&[][..], &["--threads", "2"], &["--faults", "all"], &["--shard", "1/2"]] {
            shell.doubts(&check_with(mode), "was unused");
        }
        shell.write("t", "alloc 2MiB @s1");
        shell.doubts(&["replay", "t", "--subject", "lib:lib.so"], "was unused");
        shell.doubts(
            &["compare", "t", "--policy", "pytorch", "--subject", "lib:lib.so"],
            "was unused",
        );
    }
}

#[test]
fn a_contract_excuses_a_limit_and_not_a_library_that_stops_serving() {
    Shell::with_caching("null-above-1m").check(0, "lib:lib.so", &["--contract", "max-size:1MiB"]);
    Shell::with_caching("null-on-side-streams").check(
        0,
        "lib:lib.so",
        &["--contract", "one-stream"],
    );
    let narrowest = ["--contract", "max-total:1, max-size:1, one-stream"];
    Shell::with_caching("null").doubts(&check_with(&narrowest), "0 requests were served");
    assert_eq!(first_failure("null-after-3", &narrowest)["check"], "reuse");
    let overlap =
        first_failure("overlaps-at-1k", &["--contract", "size-multiple:1KiB,max-total:1GiB"]);
    assert_eq!(overlap["check"], "overlap");
    Shell::new().refuses(&["check", "--contract", "max-totl:1"], "did you mean `max-total`?");
}

#[test]
#[ignore = "needs a C++ compiler"]
fn tools_an_exception_for_a_full_pool_is_an_answer() {
    for define in ["-DCLASS", "-DWORDS"] {
        let shell = Shell::new();
        shell.compile("lib.so", &[&repository("cli/tests/subjects/capped.cpp"), define]);
        shell.doubts(&CHECK, "--contract");
        shell.check(0, "lib:lib.so", &["--contract", "max-total:256MiB"]);
        shell.write("full", "capacity 1GiB\na = alloc 200MiB\nb = alloc 200MiB\nalloc 1\nalloc 1");
        shell.json(
            0,
            &["bench", "lib:lib.so", "--trace", "full", "--rounds", "1", "--slice", "1ms"],
        );
    }
}

#[test]
fn a_library_that_is_too_slow_to_check_is_no_pass() {
    let shell = Shell::with_caching("slow");
    let report =
        shell.doubts(&["check", "lib:lib.so", "--seed", "1", "--timeout", "400ms"], "too slow");
    assert!(report["cases_cut_short"].as_u64() > Some(0));
    shell.doubts(&["check", "lib:lib.so", "--seed", "1", "--time", "500ms"], "give more --time");
    let gate = shell
        .doubts(&["gate", "fast", "lib:lib.so", "--seed", "1", "--timeout", "400ms"], "too slow");
    assert_eq!(gate["memory"], json!([]));
    let slow_old =
        ["gate", "lib:lib.so", "fast", "--seed", "1", "--cases", "9", "--timeout", "400ms"];
    shell.doubts(&slow_old, "the old side: the subject was too slow");
}

#[test]
fn a_violation_outlives_its_case_however_that_ends() {
    for (fault, more) in [
        ("miscounts-and-is-slow", &["--timeout", "200ms"][..]),
        ("miscounts-and-calls-unknown", &[]),
        ("miscounts-and-hangs-once", &["--timeout", "300ms", "--jobs", "1"]),
    ] {
        let failure = first_failure(fault, more);
        assert_eq!(
            (&failure["check"], &failure["repeats"]),
            (&json!("recount"), &json!(true)),
            "{fault}"
        );
    }
}

#[test]
fn an_op_that_makes_progress_is_no_hang() {
    let shell = Shell::with_caching("slow-flush");
    shell.write("t", "alloc 1\n".repeat(100));
    shell.json(0, &["replay", "t", "--subject", "lib:lib.so", "--timeout", "1s"]);
}

#[test]
fn an_op_that_only_looks_busy_is_a_hang() {
    for fault in ["polls-for-ever", "churns-for-ever", "closes-all-and-hangs"] {
        let failure = first_failure(fault, &["--timeout", "300ms"]);
        assert_eq!((&failure["check"], &failure["ops"]), (&json!("hang"), &json!(1)), "{fault}");
    }
}

#[test]
fn what_the_machine_may_have_done_once_is_no_failure() {
    for fault in ["hangs-once", "is-killed-once"] {
        let shell = Shell::with_caching(fault);
        let report = shell.doubts(&check_with(&["--timeout", "300ms"]), "not seen again");
        assert_eq!(report["failures"][0]["repeats"], false);

        std::fs::remove_file(shell.path("happened")).unwrap();
        shell.write("t", "alloc 1");
        shell.doubts(
            &["replay", "t", "--subject", "lib:lib.so", "--timeout", "300ms"],
            "not seen again",
        );
    }
}

#[test]
fn the_end_of_the_time_does_not_hide_a_hang() {
    let more = ["--seed", "1", "--time", "1s", "--timeout", "2s", "--shrink-time", "1ms"];
    let output = Shell::with_caching("hangs").run(&[&CHECK[..2], &more].concat());
    assert_ne!(output.status, 0, "{}", output.stdout);
}

#[test]
fn what_the_shim_cannot_judge_is_listed_as_skipped() {
    let is_skipped = |fault| {
        let report = Shell::with_caching(fault).check(0, "lib:lib.so", &[]);
        assert_eq!(report["not_covered"].as_array().unwrap().len(), 2);
        assert_eq!(
            (&report["reached"]["splits"], &report["reached"]["merges"]),
            (&json!(0), &json!(0))
        );
        report["skipped"].as_array().unwrap().contains(&json!("stream-order"))
    };
    assert_eq!(["none", "frees-async"].map(is_skipped), [false, true]);
    assert_eq!(first_failure("zero-properties", &[])["check"], "driver-contract");
}

#[test]
fn a_check_that_cannot_fail_is_listed_as_skipped() {
    for (subject, check) in [("offset-allocator", "stream-order"), ("model", "placement")] {
        let report = Shell::new().check(0, subject, &[]);
        assert!(report["skipped"].as_array().unwrap().contains(&json!(check)), "{subject}");
    }
}

#[test]
fn a_subject_that_crashes_or_serves_nothing_has_its_row_marked_and_the_rest_go_on() {
    let shell = Shell::with_caching("crashes-at-odd-size");
    shell.build("caching", "null", "null.so");
    shell.write("t", "alloc 123457");
    let rows = shell.json(
        1,
        &["compare", "t", "--policy", "pytorch", "--subject", "lib:lib.so", "--subject", "model"],
    )["rows"]
        .take();
    assert!(rows[0]["peak_reserved"].is_u64() && rows[1]["peak_reserved"].is_u64(), "{rows}");
    assert_eq!(
        (&rows[2]["policy"], &rows[2]["peak_reserved"]),
        (&json!("lib:lib.so"), &json!(null))
    );
    assert!(rows[2]["error"].as_str().unwrap().contains("SIGABRT"));

    for (subject, status, error) in [("lib:lib.so", 1, "SIGABRT"), ("lib:null.so", 2, "it failed")]
    {
        let bench =
            ["bench", "fast", subject, "model", "--trace", "t", "--rounds", "1", "--slice", "1ms"];
        let report = shell.json(status, &bench);
        let timed = [0, 1, 2].map(|row| report["rows"][row]["ratio"].is_f64());
        assert_eq!(timed, [true, false, true]);
        assert!(report["rows"][1]["error"].as_str().unwrap().contains(error));
        assert!(report["reasons"][0].as_str().unwrap().starts_with(subject));
    }
}

#[test]
fn a_replay_that_crashes_has_no_figures() {
    let shell = Shell::with_caching("crashes-at-odd-size");
    shell.write("t", "alloc 1\nalloc 123457");
    let report = shell.json(1, &["replay", "t", "--subject", "lib:lib.so", "--record", "r.jsonl"]);
    assert_eq!((&report["peak"], &report["failures"][0]["line"]), (&json!(null), &json!(2)));
    assert!(report["notes"].to_string().contains("not written") && !shell.path("r.jsonl").exists());
}

#[test]
fn a_release_that_cannot_be_bridged_is_refused_before_any_download() {
    for subject in ["torch@2.4", "torch@1.13.1", "rmm@26.10"] {
        let shell = Shell::new();
        let mut check = shell.command(&["check", subject]);
        let output = check.env("PYTHON", "false").env("ALLOCHECK_CACHE", "cache").output().unwrap();
        assert!(
            String::from_utf8(output.stderr).unwrap().contains("cannot be bridged"),
            "{subject}"
        );
    }
}

#[test]
fn threads_hide_no_bug_that_depends_on_the_order_of_ops() {
    let shell = Shell::with_caching("ignores-streams");
    shell.write("t", "a = alloc 1\nfree a\nalloc 1 @s1");
    let report = shell.json(1, &["replay", "t", "--subject", "lib:lib.so", "--threads", "2"]);
    assert_eq!(report["failures"][0]["check"], "stream-order");
    let report = shell.check(1, "lib:lib.so", &["--threads", "2"]);
    assert_eq!(report["failures"][0]["ops"], 3);
}

#[test]
fn a_contract_that_allows_no_request_is_refused() {
    let arguments = ["check", "fast", "--contract", "max-size:100,size-multiple:256"];
    Shell::new().refuses(&arguments, "no request of at most 100");
}
