//! `allocheck bench`: the shape of its answer, never a time.

use crate::shell::Shell;

#[test]
fn every_subject_gets_a_row_with_its_ops_by_kind() {
    let shell = Shell::new();
    shell.write("t", "a = alloc 1\nb = alloc 1\nc = alloc 1\nfree b\nb = alloc 1");
    let quick = ["--rounds", "2", "--slice", "5ms", "--threads", "2"];
    let report =
        shell.json(0, &[&["bench", "fast", "fast-locked", "--trace", "t"], &quick[..]].concat());
    assert!(report["machine"]["cores"].as_u64() >= Some(1));
    for (row, subject, thread_counts) in
        [(&report["rows"][0], "fast", 1), (&report["rows"][1], "fast-locked", 2)]
    {
        assert_eq!((&row["workload"], &row["subject"]), (&"t".into(), &subject.into()));
        assert!(
            row["ns_per_op"].is_f64() && row["noise"].is_f64() && row["each_op"]["p999"].is_f64()
        );
        assert_eq!(row["threads"].as_array().unwrap().len(), thread_counts);
        let kinds: Vec<_> = row["each_op"]["kinds"].as_object().unwrap().keys().collect();
        assert_eq!(kinds, ["hit", "split", "free", "merge"]);
    }
    shell.write("empty", "empty_cache");
    shell.refuses(&["bench", "--trace", "empty"], "has no request");
}

#[test]
#[cfg(target_os = "linux")]
#[ignore = "needs a C++ compiler"]
fn tools_a_library_pays_for_its_locks_as_it_would_beside_cuda() {
    let shell = Shell::new();
    shell.compile(
        "lib.so",
        &[&crate::foreign::repository("cli/tests/subjects/notices_threads.cpp")],
    );
    shell.write("t", "alloc 1");
    shell.json(0, &["bench", "lib:lib.so:take,give", "--trace", "t", "--slice", "1ms"]);
    assert!(shell.path("threaded").exists());
}

#[test]
fn a_trace_is_timed_with_its_own_setup_and_all_its_ops() {
    let shell = Shell::new();
    let (one, two) =
        ("a = alloc 30MiB\nfree a\n", "a = alloc 30MiB\nb = alloc 40MiB\nfree a\nfree b\n");
    let misses = |text: &str| {
        shell.write("t", text);
        let report =
            shell.json(0, &["bench", "fast", "--trace", "t", "--rounds", "1", "--slice", "1ms"]);
        report["rows"][0]["each_op"]["kinds"]["miss"]["ops"].as_u64().unwrap_or(0)
    };
    assert_eq!(misses(&format!("{one}{two}")), 0);
    // Under its limit, each request has to flush the other's segment.
    assert!(misses("limit 50MiB\na = alloc 30MiB\nfree a\nb = alloc 40MiB @s1\nfree b") > 0);
    // Each pool needs a segment of its own, and so does a block that waits for a stream.
    assert_eq!(misses("a = alloc 1 in p1\nfree a\nb = alloc 1 in p2\nfree b\nalloc 1"), 3);
    let waits = "enter p1\na = alloc 30MiB\nleave p1\nb = alloc 30MiB\nuse b @s1\nfree b\n";
    assert_eq!(misses(&format!("{waits}alloc 30MiB")), 3);
    assert_eq!(misses(&format!("{waits}done s1\nalloc 30MiB")), 2);
    // Its settings decide whether a large block may be split.
    assert_eq!(misses("settings max_split_size_mb:21\na = alloc 30MiB\nfree a\nalloc 2MiB"), 2);
}

#[test]
fn garbage_collection_is_timed_while_it_collects() {
    let misses = |policy| {
        let bench = [
            "bench",
            "fast",
            "--workload",
            "live-1k",
            "--rounds",
            "1",
            "--slice",
            "1h",
            "--policy",
            policy,
        ];
        Shell::new().json(0, &bench)["rows"][0]["each_op"]["kinds"]["miss"]["ops"]
            .as_u64()
            .unwrap_or(0)
    };
    assert!(misses("pytorch,garbage_collection_threshold:0.6") > 10 * misses("pytorch").max(1));
}
