//! A saved failure is replayed as it was saved, or the run says why not.

use serde_json::json;

use crate::shell::Shell;

const QUICK: [&str; 2] = ["--cases", "20"];

impl Shell {
    fn save(&self, text: impl AsRef<[u8]>) {
        std::fs::create_dir_all(self.path("allocheck-failures")).unwrap();
        self.write("allocheck-failures/saved.trace", text);
    }

    fn check_quickly(&self, status: i32, subject: &str) -> serde_json::Value {
        self.json(status, &[&["check", subject], &QUICK[..]].concat())
    }
}

#[test]
fn a_failure_keeps_its_policy() {
    let shell = Shell::with_caching("none");
    shell.check(1, "lib:lib.so", &["--policy", "pytorch"]);
    for subject in ["lib:lib.so", "lib:./lib.so"] {
        let again = shell.check_quickly(1, subject);
        assert_eq!(
            (&again["cases"], &again["failures"][0]["class"]),
            (&json!(0), &json!("conformance"))
        );
    }
    // Another library never claimed that policy.
    std::fs::copy(shell.path("lib.so"), shell.path("other.so")).unwrap();
    let other = shell.check(0, "lib:other.so", &[]);
    assert!(other["notes"][0].as_str().unwrap().contains("without that policy"));
}

#[test]
fn another_subjects_failure_is_still_held_to_safety() {
    let shell = Shell::with_caching("crashes-at-odd-size");
    shell.save("# allocheck replay x --subject fast\npolicy pytorch\nalloc 123457");
    assert_eq!(shell.check_quickly(1, "lib:lib.so")["failures"][0]["check"], "crash");
}

#[test]
fn a_race_keeps_its_threads() {
    let shell = Shell::with_direct("race");
    let requests: String = (0..500).map(|n| format!("b{n} = alloc 1\n")).collect();
    let frees: String = (0..500).map(|n| format!("free b{n}\n")).collect();
    let ops = [requests, frees].concat().repeat(20);
    shell.save(&ops);
    shell.check(0, "lib:direct.so", &[]);
    // As it is saved on Windows.
    let text = format!("\u{feff}# allocheck replay x --subject lib:direct.so --threads=4\n{ops}");
    shell.save(
        text.replace('\n', "\r\n").encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>(),
    );
    let failure = shell.check_quickly(1, "lib:direct.so")["failures"][0].take();
    assert!(failure["command"].as_str().unwrap().ends_with("--threads=4"), "{failure}");
}

#[test]
fn a_denied_finding_stays_denied() {
    let shell = Shell::new();
    shell.json(1, &["check", "--policy", "pytorch", "--seed", "1", "--deny", "efficiency"]);
    assert_eq!(shell.check_quickly(1, "fast")["failures"][0]["class"], "efficiency");
}

#[test]
fn its_expectations_are_held_to() {
    let shell = Shell::new();
    shell.save("alloc 1\nexpect size 512");
    shell.check(0, "fast", &[]);
    shell.save("alloc 1\nexpect size 1024");
    let failure = shell.check_quickly(1, "fast")["failures"][0].take();
    assert_eq!(failure["evidence"], "line 2 expects `size 1KiB`, and got `size 512`");
}

#[test]
fn one_that_cannot_be_replayed_as_it_was_saved_is_no_pass() {
    let shell = Shell::new();
    for (text, why) in [
        ("# allocheck replay x --subject fast --device=cuda:4000\nalloc 1", "CUDA driver"),
        ("# allocheck replay x --subject fast --threads=2\nalloc 1", "several threads"),
        ("policy bfc\nalloc 1", "does not follow the policy"),
    ] {
        shell.save(text);
        shell.doubts(&["check", "fast", "--cases", "200"], why);
    }
    shell.save("# allocheck replay x --subject fast-locked --threads=2\nalloc 1");
    assert!(shell.check(0, "fast", &[])["notes"][0].as_str().unwrap().contains("was skipped"));
}

#[test]
fn a_folder_that_cannot_be_written_changes_no_verdict() {
    let shell = Shell::new();
    shell.write("file", "");
    let pass = shell.json(
        0,
        &["check", "--policy", "pytorch", "--seed", "1", "--cases", "1000", "--out", "file/below"],
    );
    assert!(pass["notes"][0].as_str().unwrap().starts_with("nothing was saved"), "{pass}");
    let failure =
        shell.check(1, "planted:no-merge-below", &["--out", "file"])["failures"][0].take();
    assert_eq!(failure["trace"], json!(null));
    shell.write("t", failure["unsaved_trace"].as_str().unwrap());
    shell.json(1, &["replay", "t", "--subject", "planted:no-merge-below"]);
}
