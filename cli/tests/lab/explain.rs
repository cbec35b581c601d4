//! `allocheck explain`.

use std::io::Write;
use std::process::Stdio;

use allocheck_lab::formats::compressed_as;
use serde_json::{Value, json};

use crate::shell::{Shell, example, files, full_data};
use crate::{bytes, recording};

fn explain(paths: &[String]) -> Value {
    let args: Vec<_> = ["explain"].into_iter().chain(paths.iter().map(String::as_str)).collect();
    Shell::new().json(0, &args)
}

fn oom(name: &str) -> String {
    example(&format!("oom/{name}"))
}

fn settings(answer: &Value) -> Vec<&str> {
    let fixes = answer["fixes"].as_array().unwrap().iter();
    fixes.filter_map(|fix| fix["predicted"]["conf"].as_str()).collect()
}

#[test]
fn each_real_failure_gets_its_cause_under_any_names_and_in_any_order() {
    for (folder, cause) in [
        ("card-full", "card-full"),
        ("cudnn-workspace", "card-full"),
        ("driver-reserve", "driver-reserve"),
        ("fragmentation", "fragmentation"),
        ("graph-pool", "private-pools"),
        ("nccl", "non-torch-memory"),
        ("other-process", "other-process"),
    ] {
        let (shell, paths) = (Shell::new(), files(oom(folder), ""));
        let names = ["a.pickle", "b.csv", "c", "d.json", "e.txt"];
        for (name, path) in names.iter().zip(&paths) {
            shell.write(name, std::fs::read(path).unwrap());
        }
        let answer = explain(&paths);
        let reversed: Vec<_> = ["explain"].into_iter().chain(names.into_iter().rev()).collect();
        assert_eq!(shell.json(0, &reversed), answer);
        assert_eq!(answer["cause"], cause);
        assert_eq!(explain(&[oom(&format!("{folder}/error.txt"))])["cause"], cause);
        assert_eq!(answer["also_plausible"][0] == "workspace", folder == "cudnn-workspace");
        assert_eq!(answer["reason"].as_str().unwrap().contains("NCCL"), folder == "nccl");
        assert_eq!(settings(&answer).is_empty(), folder != "fragmentation", "{folder}");
        // nvidia-smi gives the GPU 143,771 MiB.
        let parts = answer["account"].as_object().unwrap().values().filter_map(Value::as_u64);
        assert!((parts.sum::<u64>() >> 20).abs_diff(143_771) <= 12, "{folder}");
    }
}

#[test]
fn a_snapshot_alone_does_not_blame_what_it_cannot_see() {
    for folder in ["card-full", "nccl", "other-process"] {
        assert_eq!(
            explain(&[oom(&format!("{folder}/snapshot.pickle.xz"))])["cause"],
            "undetermined"
        );
    }
    let job = recording("gpt2-oom.default.pickle.xz");
    assert_eq!(explain(std::slice::from_ref(&job))["also_plausible"][0], "limit");
    let answer = explain(&[job, "--limit=5GiB".into()]);
    assert_eq!(
        (&answer["cause"], settings(&answer)[0]),
        (&json!("limit"), "expandable_segments:True")
    );
}

#[test]
fn another_failures_snapshot_is_left_out() {
    let answer = explain(&[oom("nccl/error.txt"), oom("fragmentation/snapshot.pickle.xz")]);
    assert_eq!((&answer["cause"], &answer["derivation"]), (&json!("non-torch-memory"), &json!([])));
    assert!(answer["notes"].to_string().contains("not of this failure"));
}

#[test]
fn another_failures_summary_is_left_out_with_a_note() {
    for (folder, is_noted) in [("other-process", true), ("nccl", false)] {
        let answer =
            explain(&[oom("nccl/error.txt"), oom(&format!("{folder}/memory_summary.txt"))]);
        assert_eq!(answer["notes"].to_string().contains("not of this failure"), is_noted);
        assert_eq!(answer["account"]["rounding"].is_null(), is_noted);
    }
}

#[test]
fn a_compressed_log_that_is_cut_is_read_as_far_as_it_goes() {
    let shell = Shell::new();
    let message = std::fs::read_to_string(oom("graph-pool/error.txt")).unwrap();
    for (name, steps) in [("log.gz", 200), ("log.gz", 100_000), ("log.xz", 400_000)] {
        let later: String = (0..steps).map(|n: u64| format!("step {}\n", n * n)).collect();
        let packed = compressed_as(name.as_ref(), (message.clone() + &later).into()).unwrap();
        shell.write(name, &packed[..packed.len() * 9 / 10]);
        let answer = shell.json(0, &["explain", name]);
        assert_eq!(answer["cause"], "private-pools");
        assert!(answer["notes"].to_string().contains("cut short"), "{name}");
        shell.write(name, &packed[..30]);
        shell.refuses(&["explain", name], "cut short");
    }
}

#[test]
fn the_derivation_follows_the_rules() {
    let output = Shell::new().run(&["explain", &example("chapter/fragmentation.trace")]).stdout;
    for line in [
        "cause     fragmentation",
        "rounded to 8.00 MiB, for the large pool on stream s0",
        "4 holes there hold 16.00 MiB, but the largest has 4.00 MiB",
        "a new segment needs 20.00 MiB, and the GPU has 0 bytes free",
        "empty_cache() would release 0 bytes",
        "8.00 MiB by 2 blocks, the smallest of 6.00 MiB",
        "fix 1     set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True",
    ] {
        assert!(output.contains(line), "{line}\n{output}");
    }
}

#[test]
fn a_setting_that_would_not_help_is_not_advised() {
    // No hole covers a whole page (R34); and rounding up would only leave the library without memory.
    for (trace, cause) in [
        ("chapter/fragmentation-pytorch.trace", "fragmentation"),
        ("causes/3-nccl.trace", "non-torch-memory"),
    ] {
        let answer = explain(&[example(trace)]);
        assert_eq!(answer["cause"], cause);
        assert!(!answer["fixes"].to_string().contains("ALLOC_CONF"), "{}", answer["fixes"]);
    }
}

#[test]
fn a_snapshot_with_no_failure_gets_an_account_of_its_waste() {
    let answer = explain(&[recording("gpt2-fixed.default.pickle.xz")]);
    let counted = explain(&[recording("gpt2-fixed.default.json")]);
    assert_eq!((&answer["failed"], &counted["failed"]), (&json!(false), &json!(false)));
    for part in ["tensors", "rounding", "holes", "idle"] {
        assert_eq!(bytes(&answer["account"][part]), bytes(&counted["account"][part]), "{part}");
    }
    assert_eq!(bytes(&answer["fixes"][0]["predicted"]["peak_reserved"]) >> 20, 5664);
}

#[test]
fn a_log_comes_on_standard_input() {
    let shell = Shell::new();
    let mut command = shell.command(&["explain", "-"]);
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let filler = "step 1, loss 0.5\n".repeat(200_000).into_bytes();
    let message = std::fs::read(oom("graph-pool/error.txt")).unwrap();
    child.stdin.take().unwrap().write_all(&[&filler[..], &message, &filler].concat()).unwrap();
    assert!(child.wait_with_output().unwrap().stdout.starts_with(b"cause     private-pools"));
}

#[test]
fn bad_input_is_refused_with_its_cause() {
    let shell = Shell::new();
    shell.write("log", "all went well\n");
    shell.write("cut", b"\x80\x04}(");
    shell.write("csv", "pid, used_memory\n7, plenty\n");
    shell.write("trace", "capacity 1GiB\na = alloc 1MiB\nfree a\nb = alloc lots\n");
    shell.refuses(&["explain", "log", "--html", "page.html"], "memory_summary()");
    for rows in ["3998, python3, 41478\n", "NVIDIA H200, 143771 MiB, 616 MiB\n"] {
        shell.write("bare", rows);
        shell.refuses(&["explain", "bare"], "without `noheader`");
    }
    shell.write("no total", "memory.used [MiB], memory.free [MiB]\n1 MiB, 2 MiB\n");
    shell.refuses(&["explain", "no total"], "needs the column memory.total");
    shell.refuses(&["explain", "cut"], "cut");
    shell.refuses(&["explain", "csv"], "not `plenty`");
    shell.refuses(&["explain", "trace"], "line 4");
    shell.refuses(&["explain", "log", "--html", "log"], "never overwritten");
    let snapshot = oom("nccl/snapshot.pickle.xz");
    shell.refuses(&["explain", &snapshot, &snapshot], "one snapshot or trace");
    assert!(!shell.path("page.html").exists());
}

#[test]
fn the_page_has_the_cause_the_segments_and_the_history() {
    let shell = Shell::new();
    let [log, snapshot] =
        ["error.txt", "snapshot.pickle.xz"].map(|f| oom(&format!("fragmentation/{f}")));
    shell.json(0, &["explain", &log, &snapshot, "--html", "page.html"]);
    let page = std::fs::read_to_string(shell.path("page.html")).unwrap();
    for part in ["Cause: fragmentation", "at its last failure", "timeline", "in &lt;module&gt;"] {
        assert!(page.contains(part), "{part}");
    }
}

#[test]
#[ignore = "needs ALLOCHECK_DATA"]
fn all_public_messages_are_read_to_the_byte() {
    let folder = full_data("oom-messages");
    let labels: Value =
        serde_json::from_slice(&std::fs::read(folder.join("expected.json")).unwrap()).unwrap();
    for path in files(&folder, ".txt") {
        let label = &labels["files"][path.rsplit(['/', '\\']).next().unwrap()];
        let answer = explain(std::slice::from_ref(&path));
        assert_eq!(answer["figures"], label["bytes"], "{path}");
        assert_eq!(answer["processes"], label["processes"], "{path}");
        assert_eq!(answer["device"], label["device"], "{path}");
        let allowed = label["also_plausible"].as_array().unwrap().iter().chain([&label["cause"]]);
        assert!(allowed.into_iter().any(|cause| *cause == answer["cause"]), "{path}");
    }
}

/// A job's snapshot, statistics and summary are three records of one state.
#[test]
#[ignore = "needs ALLOCHECK_DATA"]
fn all_jobs_get_one_account_from_each_of_their_files() {
    for summary in files(full_data("jobs"), ".summary.txt").iter().filter(|f| !f.contains("-oom."))
    {
        let in_use = |suffix| {
            let account = &explain(&[summary.replace("summary.txt", suffix)])["account"];
            bytes(&account["tensors"]) + bytes(&account["rounding"])
        };
        assert_eq!(in_use("pickle.xz"), in_use("json"), "{summary}");
        assert!(in_use("json") - in_use("summary.txt") < 1 << 20, "{summary}");
    }
}
