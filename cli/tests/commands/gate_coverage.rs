//! The gate sees several streams, many live blocks, and the whole of a trace.
//!
//! The slowdowns are by two orders of magnitude and are held to one, so no noise can decide them.

use serde_json::{Value, json};

use crate::shell::Shell;

/// Gates a change that brings in a fault, with a trace whose last lines alone have one odd size.
fn gate(status: i32, fault: &str, more: &[&str]) -> Value {
    let shell = Shell::with_caching(fault);
    shell.build("caching", "none", "old.so");
    let (usual, odd) = ("a = alloc 512\nfree a\n", "a = alloc 123457\nfree a\n");
    shell.write("late", usual.repeat(150_000) + &odd.repeat(5_000));
    let arguments = ["gate", "lib:old.so", "lib:lib.so", "late", "--seed", "1", "--cases", "100"];
    shell.json(status, &[&arguments, more].concat())
}

#[track_caller]
fn assert_fails(fault: &str, more: &[&str], reason: &str) {
    let reasons = gate(1, fault, more)["reasons"].to_string();
    assert!(reasons.contains(reason), "{reasons}");
}

const ANY_SPEED: [&str; 2] = ["--max-slowdown", "inf"];
const TEN_TIMES: [&str; 2] = ["--max-slowdown", "900%"];

#[test]
fn failures_and_memory_on_other_streams() {
    assert_fails("null-on-side-streams", &ANY_SPEED, "out-of-memory errors on streams rose");
    assert_fails("fat-on-side-streams", &ANY_SPEED, "peak reserved memory on streams grew");
}

#[test]
fn memory_among_many_blocks() {
    assert_fails("fat-among-many", &ANY_SPEED, "peak reserved memory on many-blocks grew");
}

#[test]
fn speed_on_other_streams() {
    assert_fails("slow-on-side-streams", &TEN_TIMES, "an op on streams is");
}

#[test]
fn speed_among_many_blocks() {
    assert_fails("slow-among-many", &TEN_TIMES, "an op on live-100k is");
}

#[test]
fn speed_at_the_end_of_a_trace() {
    assert_fails("slow-at-odd-size", &TEN_TIMES, "an op on late is");
}

#[test]
fn placement_at_the_end_of_a_trace() {
    let report = gate(1, "moves-odd-size", &["--same-placement", "--max-slowdown", "inf"]);
    assert_eq!(report["reasons"], json!(["placement differs"]));
}

#[test]
fn a_crash_on_a_trace_fails_and_what_came_before_it_is_compared() {
    let report = gate(1, "crashes-at-odd-size", &[]);
    assert_eq!(report["reasons"], json!(["the safety check `crash` fails on late"]));
    let row = &report["memory"][0];
    assert_eq!(
        (&row["compared_ops"], &row["peak_reserved"]),
        (&json!(300_000), &json!([512, 512]))
    );
    assert!(
        report["skipped"][0].as_str().unwrap().starts_with("late after 300000 of its 310000 ops")
    );
}

#[test]
fn an_old_side_that_crashes_on_a_trace_hides_no_growth_before_that() {
    let shell = Shell::with_caching("fat-on-side-streams");
    shell.build("caching", "crashes-at-odd-size", "old.so");
    shell.write("t", "alloc 1 @s1\nenter p1\nalloc 123457");
    let arguments =
        ["gate", "lib:old.so", "lib:lib.so", "t", "--cases", "20", "--max-slowdown", "inf"];
    let report = shell.json(1, &arguments);
    assert!(report["reasons"][0].as_str().unwrap().starts_with("peak reserved memory on t grew"));
    assert_eq!(report["memory"][0]["ignored_ops"], json!([1, 1]));
}

#[test]
fn a_cache_that_is_no_longer_flushed_to_make_room() {
    assert_fails("never-flushes", &ANY_SPEED, "out-of-memory errors on phases rose");
}

#[test]
fn speed_of_large_requests() {
    assert_fails("slow-when-large", &TEN_TIMES, "an op on large is");
}
