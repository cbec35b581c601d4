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
