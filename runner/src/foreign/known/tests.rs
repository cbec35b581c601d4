//! Each known bug is recognized, and no other bug in the same area is taken for it.

use std::path::Path;

use super::*;

/// Each bug's trace in `examples/findings`, a release that has it, its name, and how it shows.
const EXAMPLES: [(&str, &str, &str, Check, &str); 11] = [
    ("use-forgotten-in-pool", "torch@2.11", "use-forgotten-in-pool", StreamOrder, ""),
    ("use-forgotten-after-capture", "torch@2.16", "use-forgotten-in-pool", StreamOrder, ""),
    ("split-segment-released", "torch@2.5", "split-segment-released", LiveRelease, "segment_free"),
    ("borrow-from-open-pool", "torch@2.11", "borrow-from-open-pool", Crash, "already recording"),
    ("borrow-from-open-pool", "torch@2.16", "borrow-from-open-pool", EmptyCache, "the free 2MiB"),
    ("pool-miscounts-pages", "torch@2.11", "pool-miscounts-pages", Crash, "cudaMalloc_count > 0"),
    ("refused-map-not-undone", "torch@2.11", "refused-map-not-undone", Crash, "!handles_.at(i)"),
    ("refused-unmap-not-undone", "torch@2.11", "refused-unmap-not-undone", Crash, "SIGABRT"),
    ("refused-event-lost", "torch@2.11", "refused-event-lost", Crash, "SIGSEGV"),
    ("size-wraps", "rmm@25.12", "size-wraps", Containment, ""),
    ("absorbed-list-race", "rmm@25.12", "absorbed-list-race", StreamOrder, "went to s1"),
];

fn repository_file(path: &str) -> String {
    std::fs::read_to_string(Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(path)).unwrap()
}

fn example(file: &str) -> Trace {
    repository_file(&format!("examples/findings/{file}.trace")).parse().unwrap()
}

/// What a violation at the last op is taken for. `persists` is whether it is there without the trigger too.
fn named(
    release: &str,
    trace: &Trace,
    violation: &Violation,
    persists: bool,
) -> Option<&'static str> {
    let at_the_end =
        |trace: &Trace| Violation { step: trace.ops.len().saturating_sub(1), ..violation.clone() };
    let replay = |trace: &Trace| Ok(persists.then(|| at_the_end(trace)));
    identify(&bugs_of(release), &at_the_end(trace), trace, &replay)
}

#[test]
fn a_bug_needs_its_release_its_symptom_and_its_trigger() {
    let innocent: Trace = "a = alloc 1\nuse a @s1\nfree a\nb = alloc 1 @s1".parse().unwrap();
    for (file, release, name, check, evidence) in EXAMPLES {
        let (trace, symptom) = (example(file), *check.broken(evidence));
        assert_eq!(named(release, &trace, &symptom, false), Some(name), "{file}");
        assert_eq!(named("torch@2.99", &trace, &symptom, false), None, "{file}");
        assert_eq!(named(release, &innocent, &symptom, false), None, "{file}");
        // Another bug with the same symptom, which does not need the trigger.
        assert_eq!(named(release, &trace, &symptom, true), None, "{file}");
        // Another bug with the same trigger.
        for other in [Overlap, Size, Alignment, Hang, CounterOrder, Recount, Merging, Leak, Reuse] {
            assert_eq!(named(release, &trace, &other.broken(evidence), false), None, "{file}");
        }
    }
}

#[test]
fn a_release_that_has_mended_a_bug_is_not_excused_for_it() {
    let trace = example("use-forgotten-in-pool");
    assert_eq!(named("torch@2.16", &trace, &StreamOrder.broken(""), false), None);
}

#[test]
fn a_replay_that_tells_nothing_excuses_nothing() {
    let (trace, symptom) =
        (example("size-wraps"), Violation { step: 1, ..*Containment.broken("") });
    assert_eq!(identify(&bugs_of("rmm@25.12"), &symptom, &trace, &|_| Err(())), None);
}

#[test]
fn the_manual_lists_every_check_of_every_bug() {
    let page = repository_file("docs/findings.md");
    for KnownBug { name, symptoms, .. } in BUGS {
        let row = page.lines().find(|line| line.starts_with(&format!("| `{name}`"))).unwrap();
        let checks = row.split('|').nth(3).unwrap();
        for (check, _) in *symptoms {
            assert!(checks.contains(&format!("`{check}`")), "{name}: {check}");
        }
    }
}
