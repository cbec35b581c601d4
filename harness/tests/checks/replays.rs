//! The ways of running a trace agree on what its ops mean.

use allocheck_harness::model::reference::model_of;
use allocheck_harness::model::{Setup, Trace};
use allocheck_harness::{Campaign, Factory, Plan, Unchecked, replay, trace_of, transcribe};

const MODEL: &Factory = &|setup, _| model_of(setup);

fn trace(lines: &str) -> Trace {
    lines.replace("; ", "\n").parse().unwrap()
}

#[test]
fn an_unchecked_run_ends_as_a_checked_one() {
    let swept_twice = trace(
        "policy pytorch; a = alloc 1 in p1; release p1; empty_cache p1; free a; empty_cache p1",
    );
    let (campaign, plan) = (Campaign::default(), Plan::every_policy());
    let generated = (0..300).map(|case| trace_of(&plan, &campaign.tape(case)).unwrap());
    for trace in generated.chain([swept_twice]) {
        let checked = replay(MODEL, &trace, &mut |_, _| {}).unwrap();
        let unchecked = Unchecked::start(model_of(&trace.setup), &trace.setup).replay(&trace.ops);
        assert_eq!(unchecked.layout, checked.layout, "{trace}");
        assert_eq!(unchecked.memory_stats, checked.memory_stats, "{trace}");
    }
}

#[test]
fn a_transcript_has_each_answer_at_its_op_when_frees_are_held_back() {
    let no_record_stream: &Factory = &|_, _| model_of(&Setup::under("cupy".parse().unwrap()));
    for (lines, requests) in [
        ("a = alloc 1; use a @s1; free a; b = alloc 1", &[true, false, false, true][..]),
        ("a = alloc 1; use a @s1; free a; done s1; alloc 1", &[true, false, false, false, true]),
        ("a = alloc 1; use a @s1; free a", &[true, false, false]),
    ] {
        let answers = transcribe(no_record_stream, &trace(lines)).unwrap().answers;
        assert_eq!(answers.iter().map(|a| a.block.is_some()).collect::<Vec<_>>(), requests);
    }
}

#[test]
fn the_documented_policy_takes_no_expandable_start() {
    let start = |policy| trace(&format!("policy {policy}; segment 0x200000 2MiB small expandable"));
    assert!(replay(MODEL, &start("pytorch"), &mut |_, _| {}).is_ok());
    let refused = replay(MODEL, &start("documented"), &mut |_, _| {}).unwrap_err();
    assert!(refused.0.contains("its own arena"));
}
