//! The text format of traces.

use allocheck_model::{Op, Trace};

/// Every kind of line of format 1, as it is printed. It must keep parsing in every release.
const EVERYTHING: &str = r#"format 1
policy pytorch@2.11,max_split_size_mb:64
capacity 1GiB
limit 512MiB+1
reserve 616MiB
context 518MiB
page 64KiB
addresses reused
gpu 2
mps
streams idle
grants recorded
inferred "a pool # was guessed"
segment 0x200000 20MiB large @s1 in p1 expandable
old = block 0x400000 4MiB for 3MiB+1
unmapped 0xc00000 10MiB
expect reserved 10MiB
a = alloc 3MiB+1 @s1 in p2 align 4096
expect ok
expect address 0x200000
expect offset 0
expect size 4MiB
expect pool large
expect oom
expect oom "no room: 3 | 4, #1"
expect driver segment_free 2MiB at 0x200000, segment_alloc 20MiB at 0x400000
expect driver none
expect requested 1, inactive_split 2KiB, ooms 2048
expect free 1MiB
expect largest_free 512
expect process self 1GiB
expect process 7 0
expect blocks 1MiB live, 1MiB free | 2MiB pending
expect layout 0x200000 2MiB small @s0: 512 live, 2MiB-512 free
expect stat max_split_size -1
use a @s2
free a
done s1
drain s2
hold s2
empty_cache
empty_cache p1
pool p3 no_split use_on_oom
enter p3
capture p4 @s1
leave p3
release p3
refuse
refuse set-access times 2 after 1
library 1GiB
process 42 2GiB
peer gpu0 maps gpu1 2MiB
settings expandable_segments:True
settings
"#;

#[test]
fn every_line_prints_as_it_was_read() {
    assert_eq!(EVERYTHING.parse::<Trace>().unwrap().to_string(), EVERYTHING);
}

#[test]
fn spacing_case_and_comments_do_not_matter() {
    let clean: Trace = "policy pytorch\na = alloc 3MiB+1 @s1\nuse a @s2\nfree a".parse().unwrap();
    let typed: Trace = "Policy  pytorch # mine\r\n\ta=ALLOC 3 mib + 1 @ S1\r\nuse a s2\r\nFree a  "
        .parse()
        .unwrap();
    assert_eq!(typed, clean);
}

#[test]
fn a_name_means_its_latest_allocation() {
    let trace: Trace = "a = alloc 1\na = alloc 2\nfree a".parse().unwrap();
    assert!(matches!(trace.ops[..], [_, Op::Alloc { id, .. }, Op::Free(freed)] if id == freed));
}

#[test]
fn a_bad_line_is_named_with_its_cause() {
    for (line, cause) in [
        ("a = alloc", "a size is missing"),
        ("a = alloc 16EiB", "overflows 64 bits"),
        ("a = alloc 3 apples", "`3 apples` is not a size"),
        ("a = aloc 1", "expected `alloc`"),
        ("fre a", "did you mean `free`?"),
        ("free a b", "unexpected `b`"),
        ("use a @s9999", "numbered below 4096"),
        ("enter p0", "numbered from p1"),
        ("policy nonsense", "unknown policy `nonsense`"),
        ("capacity 2^63", "more than the largest device"),
        ("limit 2MiB", "given twice"),
        ("format 2", "needs a newer allocheck"),
        ("expect reservd 1", "did you mean `reserved`?"),
        ("expect stat num_oom 1", "did you mean `num_ooms`?"),
        ("refuse sett-access", "did you mean `set-access`?"),
        ("settings max_split:1", "did you mean `max_split_size_mb`?"),
        ("a = block 0x200000 512", "must follow its `segment`"),
    ] {
        let error = format!("limit 1MiB\n\n{line}").parse::<Trace>().unwrap_err();
        assert!(error.line == 3 && error.cause.contains(cause), "{line}: {error}");
    }
    assert!(
        "alloc 1\ncapacity 1MiB"
            .parse::<Trace>()
            .unwrap_err()
            .cause
            .contains("before the first op")
    );
}
