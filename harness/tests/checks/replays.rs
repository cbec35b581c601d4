//! The ways of running a trace agree on what its ops mean.

use allocheck_harness::model::Setup;
use allocheck_harness::model::reference::model_of;
use allocheck_harness::{
    Campaign, Check, Executor, Factory, Plan, replay, replay_without_model, trace_of, transcribe,
};

use crate::liar::{HONEST, Lies, trace};

const MODEL: &Factory = &|setup, _| model_of(setup);

#[test]
fn an_unchecked_run_ends_as_a_checked_one() {
    let swept_twice = trace(
        "policy pytorch; a = alloc 1 in p1; release p1; empty_cache p1; free a; empty_cache p1",
    );
    let (campaign, plan) = (Campaign::default(), Plan::every_policy());
    let generated = (0..300).map(|case| trace_of(&plan, &campaign.tape(case)).unwrap());
    for trace in generated.chain([swept_twice]) {
        let checked = replay(MODEL, &trace, &mut ()).unwrap();
        let unchecked = Executor::start(model_of(&trace.setup), &trace.setup).replay(&trace.ops);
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
        let answers = transcribe(no_record_stream, &trace(lines), &mut ()).unwrap().answers;
        assert_eq!(answers.iter().map(|a| a.block.is_some()).collect::<Vec<_>>(), requests);
    }
}

#[test]
fn the_documented_policy_takes_no_expandable_start() {
    let start = |policy| trace(&format!("policy {policy}; segment 0x200000 2MiB small expandable"));
    assert!(replay(MODEL, &start("pytorch"), &mut ()).is_ok());
    let refused = replay(MODEL, &start("documented"), &mut ()).unwrap_err();
    assert!(refused.0.contains("its own arena"));
}

#[test]
fn a_replay_without_the_model_reports_its_checks_as_skipped() {
    let trace = trace("policy pytorch; alloc 1");
    let skips_placement = |replay: allocheck_harness::Replay| {
        replay.run.coverage.skipped().contains(&Check::Placement)
    };
    assert!(skips_placement(replay_without_model(MODEL, &trace).unwrap()));
    assert!(!skips_placement(replay(MODEL, &trace, &mut ()).unwrap()));
}

#[test]
fn the_streams_of_a_subject_with_memory_of_its_own_are_not_judged() {
    let lines = "a = alloc 1; free a; alloc 1 @s1";
    let careless = Lies { request: |request| request.stream.0 = 0, ..HONEST };
    assert_eq!(careless.breaks(lines), Some(Check::StreamOrder));
    assert_eq!(
        Lies { features: |features| features.own_memory = true, ..careless }.breaks(lines),
        None
    );
}
