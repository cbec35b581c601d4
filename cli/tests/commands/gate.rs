//! `allocheck gate`. Speed is let through here, since no test asserts a time.

use serde_json::Value;

use crate::shell::Shell;

fn gate(shell: &Shell, status: i32, arguments: &[&str]) -> Value {
    shell.json(
        status,
        &[&["gate"], arguments, &["--seed", "1", "--cases", "300", "--max-slowdown", "inf"]]
            .concat(),
    )
}

#[test]
fn a_subject_passes_against_its_equal() {
    let shell = Shell::new();
    let report = gate(&shell, 0, &["model", "fast", "--same-placement", "--summary", "gate.md"]);
    assert!(report["difference"].is_null() && report["reasons"].as_array().unwrap().is_empty());
    assert!(std::fs::read_to_string(shell.path("gate.md")).unwrap().starts_with("## Gate: pass"));
}

#[test]
fn a_new_side_that_breaks_a_check_fails() {
    let report = gate(&Shell::new(), 1, &["planted:none", "planted:no-merge-below"]);
    assert_eq!(report["reasons"][0], "the accounting check `leak` fails in 3 ops");
}

#[test]
fn a_difference_is_information_unless_placement_must_be_the_same() {
    let arguments = ["planted:splits-at-threshold", "planted:none", "--max-growth", "inf"];
    assert!(
        gate(&Shell::new(), 0, &arguments)["difference"]["ops"]
            .as_u64()
            .is_some_and(|ops| ops <= 4)
    );
    let strict = gate(&Shell::new(), 1, &[&arguments[..], &["--same-placement"]].concat());
    assert!(strict["reasons"][0].as_str().unwrap().starts_with("placement differs"));
}

#[test]
fn more_memory_on_a_trace_fails_and_its_name_stays_text() {
    let shell = Shell::new();
    shell.write("<b>|x", "alloc 1");
    let report = gate(&shell, 1, &["fast", "offset-allocator", "<b>|x", "--summary", "gate.md"]);
    assert_eq!(
        report["reasons"][0],
        "peak reserved memory on <b>|x grew from 2.00 MiB to 80.00 GiB"
    );
    assert!(
        std::fs::read_to_string(shell.path("gate.md"))
            .unwrap()
            .contains(r"| \<b\>\|x | 2.00 MiB |")
    );
    shell.refuses(&["gate", "fast", "fast", "<b>|x", "--summary", "./<b>|x"], "input");
}

#[test]
fn memory_is_compared_even_when_the_checks_run_on_threads() {
    let report = gate(&Shell::new(), 0, &["fast-locked", "fast-locked", "--threads", "2"]);
    assert!(report["memory"][0]["peak_reserved"][1].as_u64() > Some(0));
}

#[test]
fn a_change_that_mends_the_old_side_passes() {
    let report = gate(&Shell::new(), 0, &["planted:no-merge-below", "planted:none"]);
    assert_eq!(report["memory"][0]["compared_ops"], report["memory"][0]["ops"]);
}

#[test]
fn a_summary_that_cannot_be_written_hides_no_failure() {
    let shell = Shell::new();
    shell.write("file", "");
    gate(&shell, 1, &["planted:none", "planted:no-merge-below", "--summary", "file/gate.md"]);
}
