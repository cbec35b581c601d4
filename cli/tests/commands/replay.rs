//! `allocheck replay`.

use std::io::Read;

use crate::shell::{Shell, example, files, full_data};
use allocheck_model::MemoryStats;
use serde_json::{Value, json};

fn assert_exact(paths: Vec<String>) {
    for path in paths {
        for subject in ["model", "fast"] {
            let replay = Shell::new().json(0, &["replay", &path, "--subject", subject]);
            assert_eq!(replay["verdict"], "pass", "{path}");
            assert_eq!(replay["recorded"]["matched"], replay["recorded"]["allocations"], "{path}");
            assert_eq!(replay["skipped_ops"], 0, "{path}");
            // Only the history of two gauges is left open, and only on several streams.
            let open = if path.contains("streams") || path.contains("busy") { 18 } else { 0 };
            assert_eq!(replay["unchecked_expectations"], open, "{path}");
        }
    }
}

#[test]
fn the_worked_examples_hold() {
    assert_exact(
        [files(example("chapter"), ".trace"), files(example("causes"), ".trace")].concat(),
    );
}

#[test]
fn the_recordings_replay_exactly() {
    assert_exact(files(example("recordings"), ".jsonl.gz"));
}

#[test]
#[ignore = "needs the full set of recordings"]
fn all_recordings_replay_exactly() {
    assert_exact(files(full_data("sequences"), ".jsonl.gz"));
}

/// A recording's rows, changed by `edit`, as `edited.jsonl`.
fn edited(name: &str, edit: impl Fn(&mut [Value])) -> Shell {
    let mut text = String::new();
    let path = example(&format!("recordings/{name}.jsonl.gz"));
    allocheck_lab::input::open(path.as_ref()).unwrap().read_to_string(&mut text).unwrap();
    let mut rows: Vec<Value> = text.lines().map(|line| line.parse().unwrap()).collect();
    edit(&mut rows);
    let shell = Shell::new();
    shell.write("edited.jsonl", rows.iter().map(|row| format!("{row}\n")).collect::<String>());
    shell
}

#[test]
fn one_changed_answer_fails_and_names_its_line() {
    for (line, pointer) in [
        (2, "/addr"),
        (4, "/addr"),
        (2, "/driver/0/2"),
        (5, "/after/inactive_split"),
        (10, "/segments/0/blocks/3/0"),
        (28, "/memory_stats/active.all.peak"),
    ] {
        let shell = edited("default.holes", |rows| {
            let value = rows[line - 1].pointer_mut(pointer).unwrap();
            *value = json!(value.as_u64().unwrap() + 512);
        });
        let output = shell.run(&["replay", "edited.jsonl"]);
        assert!(
            output.status == 1 && output.stdout.contains(&format!("line {line}:")),
            "{}",
            output.stdout
        );
    }
    let shell = edited("default.holes", |rows| {
        rows[15]["oom"] =
            json!(rows[15]["oom"].as_str().unwrap().replace("allocate 20.00", "allocate 8.00"));
    });
    assert_eq!(shell.json(1, &["replay", "edited.jsonl"])["departures"][0]["line"], 16);
}

#[test]
fn each_recorded_answer_is_optional() {
    for name in ["default.card-full", "expandable.streams-700"] {
        for dropped in [&["driver"][..], &["addr"], &["after", "oom"]] {
            let shell = edited(name, |rows| {
                rows.iter_mut().for_each(|row| {
                    row.as_object_mut().unwrap().retain(|key, _| !dropped.contains(&&**key))
                });
            });
            assert_eq!(shell.json(0, &["replay", "edited.jsonl"])["verdict"], "pass");
        }
    }
}

#[test]
fn a_what_if_keeps_the_ops_and_drops_the_answers() {
    let holes = example("recordings/default.holes.jsonl.gz");
    let run = |options: &[&str]| Shell::new().json(0, &[&["replay", &holes], options].concat());
    let (recorded, roomier) = (run(&["--policy", "pytorch"]), run(&["--limit", "1GiB"]));
    assert_eq!(
        (&recorded["ooms"], &recorded["what_if"], &recorded["policy"]),
        (&json!(1), &json!(false), &json!("pytorch"))
    );
    assert_eq!((&roomier["ooms"], &roomier["peak"]["reserved"]), (&json!(0), &json!(60 << 20)));
    assert_eq!(run(&["--policy", "documented"])["peak"]["allocated"], 40 << 20);
    assert_eq!(run(&["--capacity", "1MiB"])["peak"]["reserved"], 0);
}

#[test]
fn extreme_sizes_are_ordinary_outcomes() {
    let shell = Shell::new();
    shell.write(
        "t",
        "a = alloc 0\nb = alloc 18446744073709551615\nc = alloc 2^60-1\nfree a\nfree b\nfree c",
    );
    for policy in [
        "documented",
        "documented,expandable_segments:True",
        "pytorch",
        "pytorch,expandable_segments:True,roundup_power2_divisions:2",
    ] {
        for subject in ["fast", "fast-locked", "model"] {
            assert_eq!(
                shell.json(0, &["replay", "t", "--policy", policy, "--subject", subject])["ooms"],
                2
            );
        }
    }
}

#[test]
fn bad_input_is_refused_with_its_line_and_cause() {
    let shell = Shell::new();
    let gzip = std::fs::read(example("recordings/default.ladder.jsonl.gz")).unwrap();
    for (contents, cause) in [
        (&b"a = alloc 1\nfree"[..], "line 2: the name of a block is missing"),
        (b"\npolicy pytroch", "line 2: unknown policy `pytroch`"),
        (b"a = alloc 18446744073709551616", "line 1: the size `18446744073709551616` overflows"),
        (b"{\"torch\":\"2.11\"}\n{\"op\":\"alloc\",\"id\":1}", "line 2: missing field `size`"),
        (b"{\"torch\":\"2.11\"}\n{\"op\":\"alloc\",", "line 2: EOF"),
        (b"segment 0x200000 2MiB small\nsegment 0x200000 2MiB small", "no place for the segment"),
        (b"segment 0x200000 2MiB small\na = block 0x200000 100", "not a multiple of 512"),
        (b"# nothing", "holds no trace"),
        (b"\x7fELF\0\0", "not text"),
        (&gzip[..gzip.len() / 2], "t: "),
    ] {
        shell.write("t", contents);
        shell.refuses(&["replay", "t"], cause);
    }
    shell.refuses(&["replay", "missing"], "missing: No such file");
}

#[test]
fn a_file_as_windows_saves_it_reads_the_same() {
    let shell = Shell::new();
    let text = "\u{feff}policy documented\r\n\r\na = alloc 3 MB + 1\r\nexpect size 4MiB\r\n";
    shell.write("utf8", text);
    shell.write("utf16", text.encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>());
    for name in ["utf8", "utf16"] {
        assert_eq!(shell.json(0, &["replay", name])["final"]["allocated"], 4 << 20);
    }
}

/// `memory_stats()` from the keys that a job saved.
fn stats_of(job: &str) -> MemoryStats {
    let job: Value = std::fs::read_to_string(job).unwrap().parse().unwrap();
    let mut nested = json!({});
    for (key, value) in job["memory_stats"].as_object().unwrap() {
        *key.split('.').fold(&mut nested, |at, part| &mut at[part.trim_end_matches("_pool")]) =
            value.clone();
    }
    serde_json::from_value(nested).unwrap()
}

fn assert_summaries(folder: impl AsRef<std::path::Path>) {
    for path in files(folder, ".summary.txt") {
        let summary = stats_of(&path.replace(".summary.txt", ".json")).summary(0, false);
        assert_eq!(summary, std::fs::read_to_string(&path).unwrap(), "{path}");
    }
}

#[test]
fn the_summary_table_is_pytorchs() {
    assert_summaries(example("recordings"));
    assert_eq!(MemoryStats::keys().len(), 122);
}

#[test]
#[ignore = "needs the full set of recordings"]
fn all_summary_tables_are_pytorchs() {
    assert_summaries(full_data("jobs"));
}

#[test]
fn a_recording_is_of_the_run_that_was_reported() {
    let shell = Shell::new();
    // The recorded addresses put the first segment lower, so it wins the tie and the last request fits.
    let steered = "limit 40MiB\na = alloc 8MiB\nexpect address 0x7f0000000000\nb = alloc 12MiB\n\
        c = alloc 8MiB\nexpect address 0x7f0010000000\nd = alloc 12MiB\nfree a\nfree c\n\
        e = alloc 8MiB\nfree d\nf = alloc 20MiB\nexpect ok";
    let warm = "page 64KiB\nsegment 0x200000 20MiB large\nw = block 0x200000 4MiB\n\
        v = block 0x600000 2MiB\nfree w\na = alloc 3MiB\nfree v\nalloc 30MiB";
    for text in [steered, warm] {
        shell.write("t", text);
        let reported = shell.json(0, &["replay", "t", "--record", "r.jsonl"]);
        let recorded = shell.json(0, &["replay", "r.jsonl"]);
        for key in ["ooms", "peak", "final", "memory_stats", "skipped_ops"] {
            assert_eq!(reported[key], recorded[key], "{key}: {text}");
        }
        assert_eq!(reported["ooms"], 0);
    }
}

#[test]
fn a_snapshot_that_we_write_replays_as_its_trace_did() {
    let shell = Shell::new();
    let needless_oom =
        "capacity 20MiB\na = alloc 6MiB\nb = alloc 14MiB\nuse a @s1\nfree a\nc = alloc 6MiB";
    let unseen_ops = "capacity 64MiB\nlibrary 20MiB\na = alloc 30MiB in p1\nuse a @s1\nfree a\nrefuse\n\
        b = alloc 3MiB\ndone s1\nrelease p1\nempty_cache\nalloc 1 @s2\nalloc 1GiB\nalloc 0";
    for text in [needless_oom, unseen_ops] {
        shell.write("t", text);
        for policy in [
            "pytorch",
            "pytorch@2.16,expandable_segments:True",
            "documented",
            "bfc",
            "cupy",
            "rmm",
            "tlsf",
        ] {
            let original = shell.json(0, &["replay", "t", "--policy", policy]);
            shell.json(0, &["convert", "t", "t.pickle", "--policy", policy]);
            let read_back = shell.json(0, &["replay", "t.pickle"]);
            for key in ["verdict", "ooms", "peak", "final"] {
                assert_eq!(original[key], read_back[key], "{key} under {policy}: {text}");
            }
            assert_eq!(read_back["recorded"]["matched"], read_back["recorded"]["allocations"]);
        }
    }
}
