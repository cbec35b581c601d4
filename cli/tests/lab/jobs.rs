//! Real jobs and real peers: replays to the address, and what-ifs against real runs.

use std::path::Path;

use serde_json::{Value, json};

use crate::shell::{Shell, files, full_data};
use crate::{bytes, recording};

fn facts(path: &str) -> Value {
    std::fs::read_to_string(path).unwrap().parse().unwrap()
}

fn real_peak(facts: &Value) -> &Value {
    &facts["memory_stats"]["reserved_bytes.all.peak"]
}

#[track_caller]
fn exact(path: &str, options: &[&str]) -> Value {
    let replay = Shell::new().json(0, &[&["replay", path], options].concat());
    assert_eq!((&replay["verdict"], &replay["what_if"]), (&json!("pass"), &json!(false)), "{path}");
    assert_eq!(replay["recorded"]["matched"], replay["recorded"]["allocations"], "{path}");
    replay
}

fn assert_jobs_exact(folder: impl AsRef<Path>) {
    for path in files(folder, ".pickle.xz") {
        let facts = facts(&path.replace(".pickle.xz", ".json"));
        if path.contains("graph") {
            let replay = Shell::new().json(0, &["replay", &path]);
            assert_eq!((&replay["verdict"], &replay["ooms"]), (&json!("approximate"), &json!(0)));
            assert!(replay["inferred"][0].as_str().unwrap().contains("private pool"));
            continue;
        }
        let replay = exact(&path, &[]);
        assert!(bytes(&replay["recorded"]["matched"]) > 1000);
        assert_eq!(&replay["peak"]["reserved"], real_peak(&facts), "{path}");
        // A history that starts late has not seen all that the statistics count.
        let is_whole = replay["inferred"] == json!([]);
        for (key, real) in facts["memory_stats"].as_object().unwrap() {
            // R57: a flush that releases nothing leaves no entry.
            if key.ends_with(".current") || is_whole && key != "num_sync_all_streams" {
                assert_eq!(&replay["memory_stats"][key], real, "{path}: {key}");
            }
        }
        if let Some(limit) = facts["limit_bytes"].as_u64() {
            exact(&path, &["--limit", &limit.to_string(), "--subject", "model"]);
        }
    }
}

#[test]
fn the_jobs_replay_exactly() {
    assert_jobs_exact(recording(""));
}

#[test]
#[ignore = "needs the full set of recordings"]
fn all_jobs_replay_exactly() {
    assert_jobs_exact(full_data("jobs"));
    for case in full_data("oom").read_dir().unwrap() {
        let path = case.unwrap().path().join("snapshot.pickle");
        assert!(bytes(&exact(path.to_str().unwrap(), &[])["ooms"]) > 0);
    }
}

#[test]
#[ignore = "needs the full set of recordings"]
fn all_public_files_are_read() {
    let shell = Shell::new();
    for path in files(full_data("public/snapshots"), ".xz") {
        if path.contains("no-history") {
            shell.refuses(&["replay", &path], "_record_memory_history");
        } else if path.contains("synthetic") {
            shell.doubts(&["replay", &path], "0 of the trace's 521 expectations held");
        } else {
            assert!(bytes(&exact(&path, &[])["recorded"]["matched"]) > 3000);
        }
    }
    for path in files(full_data("public/minimalloc"), ".csv") {
        let capacity: u64 = path.rsplit('.').nth(1).unwrap().parse().unwrap();
        let load = bytes(&exact(&path, &[])["peak"]["requested"]);
        assert!(capacity / 2 < load && load <= capacity, "{path}");
    }
}

#[test]
fn a_profile_replays_exactly() {
    let replay = exact(&recording("encoder-profile.trace.json.gz"), &[]);
    assert_eq!(replay["recorded"]["matched"], 415);
    assert_eq!(replay["peak"]["reserved"], 2064u64 << 20);
    assert_eq!(&replay["peak"]["reserved"], real_peak(&facts(&recording("encoder-profile.json"))));
}

#[test]
fn the_peers_recordings_replay_exactly() {
    for path in files(recording("peers"), ".jsonl.gz") {
        let replay = exact(&path, &[]);
        assert!(bytes(&replay["recorded"]["matched"]) > 1000);
        assert_eq!(replay["unchecked_expectations"], 0);
        Shell::new().refuses(&["replay", &path, "--subject", "fast"], "does not follow");
        let what_if = Shell::new().json(0, &["replay", &path, "--policy", "pytorch"]);
        assert_eq!((&what_if["subject"], &what_if["what_if"]), (&json!("fast"), &json!(true)));
    }
}

fn assert_predictions(folder: impl AsRef<Path>, expected_count: usize) {
    let mut count = 0;
    for path in files(folder, ".default.pickle.xz").iter().filter(|path| !path.contains("oom")) {
        for run in ["expandable.json", "max-split.json", "pow2.json"] {
            let real = path.replace("default.pickle.xz", run);
            if Path::new(&real).exists() {
                let real = facts(&real);
                let policy = format!("pytorch,{}", real["conf"].as_str().unwrap());
                let what_if = Shell::new().json(0, &["replay", path, "--policy", &policy]);
                let [real, predicted] = [real_peak(&real), &what_if["peak"]["reserved"]].map(bytes);
                assert!(predicted.abs_diff(real) * 1000 <= real * 3, "{path} {run}: {predicted}");
                count += 1;
            }
        }
    }
    assert!(count >= expected_count);
}

#[test]
fn other_settings_are_predicted() {
    assert_predictions(recording(""), 3);
}

#[test]
#[ignore = "needs the full set of recordings"]
fn all_other_settings_are_predicted() {
    assert_predictions(full_data("jobs"), 18);
}

#[test]
fn room_that_the_recording_contradicts_is_a_what_if() {
    let path = recording("gpt2-oom.default.pickle.xz");
    let run = |options: &[&str]| Shell::new().json(0, &[&["replay", &path], options].concat());
    for (options, what_if, fails) in [
        (["--limit", "5GiB"], false, true),
        (["--limit", "8GiB"], true, false),
        (["--capacity", "8GiB"], true, false),
        (["--limit", "4GiB"], true, true),
        // With no limit given, the one that the job was seen to have stays.
        (["--policy", "pytorch,max_split_size_mb:128"], true, true),
    ] {
        let replay = run(&options);
        assert_eq!(
            (&replay["what_if"], replay["ooms"] != 0),
            (&json!(what_if), fails),
            "{options:?}"
        );
        assert_eq!(replay["notes"].to_string().contains("would have finished"), what_if);
    }
}
