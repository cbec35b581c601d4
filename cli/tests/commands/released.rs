//! What a released version wrote opens whole. Each folder of `tests/released` has that commit's files, as it wrote them.

use serde_json::json;

use crate::shell::Shell;

fn released(name: &str) -> String {
    format!("{}/tests/released/c455968/{name}", env!("CARGO_MANIFEST_DIR"))
}

#[test]
fn a_recording_and_a_converted_trace_keep_every_answer() {
    for name in ["streams.jsonl", "converted.trace"] {
        let report = Shell::new().json(0, &["replay", &released(name)]);
        assert_eq!((&report["ops"], &report["ooms"]), (&json!(14), &json!(1)), "{name}");
        assert_eq!(report["expectations"], json!({"all": 143, "held": 143}), "{name}");
    }
}

#[test]
fn a_saved_failure_is_replayed_before_any_case() {
    for (name, bug, check) in [
        ("leak-f5202f21.trace", "planted:coalesce-across-segments", "leak"),
        ("oom-message-1bdc8cf2.trace", "planted:recovery-skips-pools", "oom-message"),
    ] {
        let shell = Shell::new();
        shell.write(name, std::fs::read(released(name)).unwrap());
        let report = shell.json(1, &["check", bug, "--out", "."]);
        assert_eq!((&report["cases"], &report["failures"][0]["check"]), (&json!(0), &json!(check)));
        shell.json(0, &["check", "planted:none", "--out", ".", "--cases", "20", "--seed", "1"]);
    }
}
