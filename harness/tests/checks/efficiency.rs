//! What is a finding, and what is not.

use allocheck_harness::Check;

use crate::liar::{HONEST, Lies};

fn findings(lies: Lies, lines: &str) -> Vec<Check> {
    let run = lies.replay(lines).run;
    assert_eq!(run.violation, None, "{lines}");
    run.findings.iter().map(|finding| finding.check).collect()
}

#[test]
fn only_an_immediate_retry_of_an_honest_failure_counts() {
    let fails = "capacity 20M; a = alloc 8M; alloc 12M; use a @s1; free a; alloc 8M";
    for (lines, found) in [
        (fails.to_owned(), true),
        (fails.replace("a = alloc 8M; alloc 12M", "alloc 2M; a = alloc 8M; alloc 10M"), true),
        (format!("{fails}; alloc 8M"), true),
        (format!("{fails}; done s1; alloc 8M"), false),
        (format!("{fails}; alloc 7M"), false),
        (fails.replace("free a", "free a; refuse free"), false),
        ("refuse times 2; alloc 1; alloc 1".to_owned(), false),
        ("alloc 1; alloc 1".to_owned(), false),
    ] {
        let wanted = Vec::from_iter(found.then_some(Check::NeedlessOom));
        assert_eq!(findings(HONEST, &lines), wanted, "{lines}");
    }
}

#[test]
fn growth_is_needless_while_a_like_block_is_idle() {
    // Under this limit a block of 40 MiB is refused to any smaller request.
    let lies = Lies { policy: Some("pytorch,max_split_size_mb:40"), ..HONEST };
    let others = |count| "x = alloc 1; free x; ".repeat(count);
    for (between, request, found) in [
        (String::new(), "39M", true),
        (others(7), "39M", true),
        ("x = alloc 0; free x;".repeat(8), "39M", true),
        (others(8), "39M", false),
        (String::new(), "39M-1", false),
        (String::new(), "42M", false),
        (String::new(), "39M @s1", false),
        (String::new(), "39M in p1", false),
        ("capture p1 @s1;".to_owned(), "39M", false),
        ("empty_cache;".to_owned(), "39M", false),
        ("alloc 40M;".to_owned(), "39M", false),
        ("x = alloc 1 in p1; free x; release p1; empty_cache p1;".to_owned(), "39M", true),
    ] {
        let lines = format!("a = alloc 40M; free a; {between} alloc {request}");
        let wanted = Vec::from_iter(found.then_some(Check::NeedlessGrowth));
        assert_eq!(findings(lies, &lines), wanted, "{lines}");
    }
    assert_eq!(findings(lies, "a = alloc 40M; use a @s1; free a; alloc 39M"), []);
    assert_eq!(findings(lies, "a = alloc 1M+1; free a; alloc 1M"), []);
}
