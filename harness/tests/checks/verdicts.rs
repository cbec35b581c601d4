//! A pass has to be earned. Time is an injected clock, which only the subject's ops move.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use allocheck_harness::Verdict::{Approximate, Fail, Inconclusive, Pass};
use allocheck_harness::generate::Tape;
use allocheck_harness::model::{
    Address, AllocError, Allocation, Allocator, Bytes, Counter, Counters, Device, Features, GIB,
    Op, Request, Trace,
};
use allocheck_harness::shrink::shrink;
use allocheck_harness::{
    Bounds, Budget, Campaign, CannotRun, Check, Cut, Failure, InProcess, Judgement, Plan, Replay,
    Report, Run, Stage, Subject, Verdict, Violation, assert_correct,
};

use crate::liar::{Answer, HONEST, Lies, UNCOUNTED, trace};

/// Is given the number of requests so far.
type Instead = fn(u64, Request, &mut dyn Device) -> Option<Answer>;

/// Sends every request to the driver, unless `instead` has an answer for it.
#[derive(Clone)]
struct Direct {
    instead: Instead,
    features: Features,
    counters: Counters,
    frees: bool,
    /// The clock in milliseconds, and how far a request moves it.
    clock: (Arc<AtomicU64>, u64),
    requests: u64,
}

const OOM: Option<Answer> = Some(Err(AllocError::OUT_OF_MEMORY));

fn direct() -> Direct {
    let features = Features { streams: true, ..Features::default() };
    let (counters, clock, requests) = Default::default();
    Direct { instead: |_, _, _| None, features, counters, frees: true, clock, requests }
}

impl Allocator for Direct {
    fn alloc(&mut self, device: &mut dyn Device, request: Request) -> Answer {
        self.clock.0.fetch_add(self.clock.1, Relaxed);
        self.requests += 1;
        match (self.instead)(self.requests, request, device) {
            Some(answer) => answer,
            None if request.size == Bytes::ZERO => Ok(Allocation::NULL),
            None => Ok(Allocation::at(device.malloc(request.size)?)),
        }
    }

    fn free(&mut self, device: &mut dyn Device, block: Allocation, _: Request) {
        if self.frees {
            device.free(block.address).unwrap();
        }
    }

    fn features(&self) -> Features {
        self.features
    }

    fn counters(&self) -> Counters {
        self.counters
    }
}

impl Direct {
    fn subject(&self) -> InProcess {
        let direct = self.clone();
        InProcess::new(move |_, _| direct.clone())
    }

    fn slow(self, milliseconds: u64) -> Direct {
        Direct { clock: (Arc::default(), milliseconds), ..self }
    }

    fn run(&self, budget: Budget) -> Report {
        let clock = || Duration::from_millis(self.clock.0.load(Relaxed));
        Campaign { budget, clock: &clock, jobs: 1, ..Campaign::default() }
            .run(&self.subject())
            .unwrap()
    }

    fn verdict(&self) -> Verdict {
        self.run(CASES).judgement().verdict()
    }
}

const CASES: Budget = Budget::Cases(300);

#[track_caller]
fn assert_doubts(report: &Report, reason: &str) {
    let judgement = report.judgement();
    assert!(
        judgement.verdict() == Inconclusive && judgement.to_string().contains(reason),
        "{judgement}"
    );
}

#[test]
fn failing_requests_that_had_room_is_no_pass() {
    assert_eq!(direct().verdict(), Pass);
    let failers: [Instead; 7] = [
        |_, _, _| OOM,
        |count, _, _| OOM.filter(|_| count > 3),
        |count, _, _| OOM.filter(|_| count == 100),
        |_, request, _| OOM.filter(|_| request.size.0 > 4 * GIB),
        |_, request, _| OOM.filter(|_| request.stream.0 == 2),
        // It has the driver refuse it something absurd first.
        |_, request, device| {
            device.malloc(Bytes(1 << 50)).err().and(OOM).filter(|_| request.size.0 == 512)
        },
        // It takes the whole GPU, and hands none of it out.
        |_, _, device| {
            let free = device.memory_info().free.down(Bytes::mib(2));
            _ = (free > Bytes::ZERO).then(|| device.malloc(free));
            OOM
        },
    ];
    for instead in failers {
        assert_doubts(&Direct { instead, ..direct() }.run(CASES), "was unused");
    }
}

#[test]
fn a_limit_that_is_declared_excuses_only_itself() {
    let capped =
        Direct { instead: |_, request, _| OOM.filter(|_| request.size.0 > GIB), ..direct() };
    let declaring = |direct: &Direct, features| Direct { features, ..direct.clone() }.verdict();
    let most = Some(Bytes(GIB));
    assert_eq!(declaring(&capped, Features { max_size: most, ..capped.features }), Pass);
    assert_eq!(declaring(&capped, Features { max_total: most, ..capped.features }), Pass);
    let too_much = Some(Bytes(64 * GIB));
    assert_eq!(
        declaring(&capped, Features { max_size: too_much, ..capped.features }),
        Inconclusive
    );

    let least =
        Features { max_total: Some(Bytes(1)), max_size: Some(Bytes(1)), ..Features::default() };
    let after_three = Direct { instead: |count, _, _| OOM.filter(|_| count > 3), ..direct() };
    assert_eq!(declaring(&Direct { instead: |_, _, _| OOM, ..direct() }, least), Inconclusive);
    assert_eq!(declaring(&after_three, least), Inconclusive);
}

#[test]
fn an_allocator_that_wants_a_slab_or_some_headroom_passes() {
    let wants_headroom = Direct {
        instead: |_, request, device| {
            OOM.filter(|_| device.memory_info().free.0 < request.size.0.saturating_add(GIB))
        },
        ..direct()
    };
    assert_eq!(wants_headroom.verdict(), Pass);
    let leaves_a_twentieth = Direct {
        instead: |_, request, device| {
            let memory = device.memory_info();
            OOM.filter(|_| memory.free.0 < request.size.0.saturating_add(memory.total.0 / 20))
        },
        ..direct()
    };
    assert_eq!(leaves_a_twentieth.verdict(), Pass);
    let tries_a_slab = Direct {
        instead: |_, _, device| {
            device.malloc(Bytes(2 * GIB)).and_then(|slab| device.free(slab)).err().and(OOM)
        },
        ..direct()
    };
    assert_eq!(tries_a_slab.verdict(), Pass);
}

/// Takes 90% of what is free at its first request, and starts again from the bottom when nothing is live.
#[derive(Default)]
struct Arena {
    memory: Option<(Address, u64)>,
    used: u64,
    live: u64,
}

impl Allocator for Arena {
    fn alloc(&mut self, device: &mut dyn Device, request: Request) -> Answer {
        if self.memory.is_none() {
            let size = (device.memory_info().free.0 / 10 * 9).max(1);
            self.memory = Some((device.malloc(Bytes(size))?, size));
        }
        let (base, size) = self.memory.unwrap();
        if request.size.0 > size.saturating_sub(self.used) {
            return Err(AllocError::OUT_OF_MEMORY);
        }
        let address = base + Bytes(self.used);
        (self.used, self.live) = (self.used + request.size.0.next_multiple_of(512), self.live + 1);
        Ok(Allocation::at(address))
    }

    fn free(&mut self, _: &mut dyn Device, _: Allocation, _: Request) {
        self.live -= 1;
        if self.live == 0 {
            self.used = 0;
        }
    }
}

#[test]
fn an_arena_may_be_sized_while_another_process_fills_the_gpu() {
    let subject = InProcess::new(|_, _| Arena::default());
    let trace = trace("library 81900MiB; alloc 1MiB; library 0; alloc 100MiB");
    let replay = subject.replay(&trace).unwrap();
    assert_eq!((replay.ooms, Judgement::of_replay(&replay, &trace, false).verdict()), (1, Pass));
}

#[test]
fn a_free_that_does_nothing_fails_with_no_empty_cache_to_show_it() {
    let failure = Direct { frees: false, ..direct() }.run(CASES).failure.unwrap();
    assert_eq!((failure.violation.check, failure.trace.ops.len()), (Check::Reuse, 1));
    assert_eq!(failure.repeats, Some(true));
}

#[test]
#[should_panic = "inconclusive"]
fn assert_correct_needs_a_pass() {
    assert_correct(|_, _| Direct { instead: |_, _, _| OOM, ..direct() });
}

#[test]
#[should_panic = "unserved-request"]
fn a_fuzz_target_does_not_pass_an_allocator_that_serves_nothing() {
    let subject = Direct { instead: |_, _, _| OOM, ..direct() }.subject();
    Tape(vec![0; 10]).assert_passes(&subject, &Plan::default());
}

#[test]
fn a_case_that_is_too_slow_is_no_pass_and_ends_the_run() {
    let slow = direct().slow(4_000);
    let report = slow.run(Budget::Cases(6_000));
    assert_doubts(&report, "too slow");
    assert!(report.cases < 5 && slow.clock.0.load(Relaxed) < 200_000);
    // Within its allowance for each op, a subject gets through the longest case.
    assert_eq!(direct().slow(1).run(Budget::Cases(1_501)).judgement().verdict(), Pass);
}

#[test]
fn a_subject_that_is_too_slow_only_among_many_blocks_gets_the_other_cases() {
    let report = direct().slow(10).run(Budget::Cases(1_600));
    assert_eq!((report.cases, &report.unfinished[..]), (1_599, &[(1_500, Cut::TooSlow)][..]));
    assert_doubts(&report, "case 1500");
}

#[test]
fn a_violation_outlives_a_case_that_is_cut_short() {
    let wrong = Direct { counters: Counters::default().with(Counter::Allocations, 0), ..direct() };
    for budget in [CASES, Budget::Time(Duration::from_secs(1))] {
        let report = wrong.clone().slow(40_000).run(budget);
        assert_eq!((report.cases, report.judgement().verdict()), (0, Fail));
    }
}

#[test]
fn a_time_holds_and_passes_only_with_enough_cases() {
    let [second, minute] = [1, 60].map(Duration::from_secs);
    let slow = direct().slow(10);
    assert_doubts(&slow.run(Budget::Time(second)), "of the 100 cases");
    assert!(slow.clock.0.load(Relaxed) < 1_200);
    assert_eq!(direct().slow(1).run(Budget::Time(minute)).judgement().verdict(), Pass);
    assert_eq!(direct().slow(10).run(Budget::CasesWithin(2, minute)).judgement().verdict(), Pass);
    assert_doubts(&direct().slow(10).run(Budget::CasesWithin(5_000, minute)), "of the 5000 cases");
}

#[test]
fn an_interrupted_run_is_no_pass() {
    let interrupted = AtomicBool::new(false);
    let progress = |progress| {
        if matches!(progress, allocheck_harness::Progress::Checking { cases: 200.., .. }) {
            interrupted.store(true, Relaxed);
        }
    };
    let budget = Budget::Time(Duration::from_secs(3_600));
    let campaign =
        Campaign { budget, progress: &progress, interrupted: &interrupted, ..Campaign::default() };
    assert_doubts(&campaign.run(&direct().subject()).unwrap(), "interrupted");
}

/// A sound subject whose generated cases, or whose replays, end as the test says.
struct Tampered {
    case: fn(&mut Run) -> Result<(), CannotRun>,
    replay: fn(&Trace, Bounds) -> Option<Violation>,
}

impl Subject for Tampered {
    fn explore_within(&self, plan: &Plan, tape: &[u64], bounds: Bounds) -> Result<Run, CannotRun> {
        let mut run = direct().subject().explore_within(plan, tape, bounds)?;
        run.trace = Some(trace("a = alloc 1; b = alloc 2; c = alloc 3"));
        (self.case)(&mut run).map(|()| run)
    }

    fn replay_within(&self, trace: &Trace, bounds: Bounds) -> Result<Replay, CannotRun> {
        let run = Run { violation: (self.replay)(trace, bounds), ..Run::default() };
        Ok(Replay { run, ..Replay::default() })
    }
}

fn at_the_third_op(check: Check) -> Violation {
    Violation { step: 2, may_be_load: check == Check::Hang, ..*check.broken("seen") }
}

fn ending_in(run: &mut Run, checks: &[Check]) -> Result<(), CannotRun> {
    checks.iter().for_each(|check| run.worsen(at_the_third_op(*check)));
    Ok(())
}

fn report_on(subject: Tampered) -> Report {
    let known =
        |violation: &Violation, _: &Trace| (violation.check == Check::Crash).then_some("listed");
    Campaign { budget: Budget::Cases(20), known: &known, ..Campaign::default() }
        .run(&subject)
        .unwrap()
}

#[test]
fn what_does_not_repeat_still_fails_unless_the_machine_can_be_its_cause() {
    let race =
        report_on(Tampered { case: |run| ending_in(run, &[Check::Overlap]), replay: |_, _| None });
    assert_eq!((race.judgement().verdict(), race.failure.unwrap().repeats), (Fail, Some(false)));
    let hang =
        report_on(Tampered { case: |run| ending_in(run, &[Check::Hang]), replay: |_, _| None });
    assert_doubts(&hang, "not seen again");
    let both = Tampered {
        case: |run| ending_in(run, &[Check::Recount, Check::Hang]),
        replay: |_, _| None,
    };
    assert_eq!(report_on(both).judgement().verdict(), Fail);
}

#[test]
fn a_hang_is_not_shrunk_to_an_op_that_is_only_slow() {
    // Any first op takes 300 ms, and the third never ends.
    let replay = |trace: &Trace, bounds: Bounds| match trace.ops.len() {
        1.. if bounds.limits.timeout < Duration::from_millis(300) => {
            Some(Violation { step: 0, ..at_the_third_op(Check::Hang) })
        }
        3.. => Some(at_the_third_op(Check::Hang)),
        _ => None,
    };
    let failure =
        report_on(Tampered { case: |run| ending_in(run, &[Check::Hang]), replay }).failure.unwrap();
    assert_eq!((failure.trace.ops.len(), failure.minimal, failure.repeats), (3, true, Some(true)));
}

#[test]
fn a_known_bug_hides_nothing_that_came_before_it() {
    let case = |run: &mut Run| ending_in(run, &[Check::Recount, Check::Crash]);
    let failure = report_on(Tampered { case, replay: |_, _| None }).failure.unwrap();
    assert_eq!(failure.violation.check, Check::Recount);
}

#[test]
fn a_run_whose_cases_all_end_at_a_known_bug_is_no_pass() {
    let case = |run: &mut Run| ending_in(run, &[Check::Crash]);
    assert_doubts(&report_on(Tampered { case, replay: |_, _| None }), "known bugs ended 20 of 20");
}

#[test]
fn a_failure_that_turns_up_while_a_finding_is_shrunk_counts() {
    let case = |run: &mut Run| {
        run.findings.push(at_the_third_op(Check::NeedlessGrowth));
        Ok(())
    };
    let replay =
        |trace: &Trace, _: Bounds| (trace.ops.len() == 2).then(|| at_the_third_op(Check::Overlap));
    assert_eq!(report_on(Tampered { case, replay }).judgement().verdict(), Fail);
}

#[test]
fn a_check_counts_as_made_only_if_it_could_have_failed() {
    let skipped = |direct: Direct, lines| {
        direct.subject().replay(&trace(lines)).unwrap().run.coverage.skipped()
    };
    let counting = |counter| Direct { counters: Counters::default().with(counter, 0), ..direct() };
    let one_stream = Direct { features: Features::default(), ..direct() };
    let unaligned =
        Direct { features: Features { alignment: Bytes(1), ..Features::default() }, ..direct() };
    let (two_streams, two_blocks) = ("a = alloc 1; free a; alloc 1 @s1", "alloc 1; alloc 1");
    for (check, subject, lines, is_skipped) in [
        (Check::StreamOrder, direct(), two_streams, false),
        (Check::StreamOrder, direct(), "a = alloc 1; free a; alloc 1", true),
        (Check::StreamOrder, one_stream, two_streams, true),
        (Check::Overlap, direct(), two_blocks, false),
        (Check::Overlap, direct(), two_streams, true),
        (Check::Size, direct(), two_blocks, true),
        (Check::Alignment, direct(), two_blocks, false),
        (Check::Alignment, unaligned, two_blocks, true),
        (Check::Containment, direct(), "alloc 0", true),
        (Check::CounterOrder, counting(Counter::Ooms), two_blocks, true),
        (Check::Recount, counting(Counter::Ooms), two_blocks, true),
        (Check::CounterOrder, counting(Counter::Reserved), "alloc 0", false),
        (Check::UnservedRequest, direct(), two_blocks, false),
        (Check::UnservedRequest, direct(), "capacity 1G; alloc 1", true),
        (Check::Reuse, direct(), two_blocks, true),
    ] {
        assert_eq!(skipped(subject, lines).contains(&check), is_skipped, "{check}: {lines}");
    }
}

#[test]
fn a_violation_in_the_closing_ops_says_which() {
    let misaligns_a_retry = Direct {
        instead: |count, _, device| match count {
            1 => OOM,
            _ => Some(Ok(Allocation::at(Address(device.malloc(Bytes(512)).ok()?.0 + 8)))),
        },
        ..direct()
    };
    let violation =
        misaligns_a_retry.subject().replay(&trace("alloc 1")).unwrap().run.violation.unwrap();
    assert_eq!((violation.check, violation.stage), (Check::Alignment, Stage::Retry));
}

#[test]
fn a_guess_excuses_a_mismatch_only_while_the_peak_is_near() {
    let verdict = |lies: Lies, lines: &str| {
        Judgement::of_replay(&lies.replay(lines), &trace(lines), false).verdict()
    };
    for (expectations, wanted) in [
        ("expect reserved 100M", Pass),
        ("expect reserved 104M", Approximate),
        ("expect reserved 106M", Inconclusive),
        ("expect reserved 100M, allocated 90M", Inconclusive),
        ("expect driver segment_alloc 200M at 0x200000", Inconclusive),
        ("expect stat reserved_bytes.all.peak 1", Inconclusive),
        ("expect ok; expect size 1", Approximate),
        ("expect size 1; expect offset 1", Inconclusive),
    ] {
        let lines = format!("alloc 100M; {expectations}");
        assert_eq!(verdict(HONEST, &format!("inferred x; {lines}")), wanted, "{lines}");
        assert_eq!(verdict(HONEST, &lines), if wanted == Pass { Pass } else { Fail }, "{lines}");
    }
    assert_eq!(verdict(UNCOUNTED, "alloc 1; expect reserved 2M"), Inconclusive);
    assert_eq!(verdict(UNCOUNTED, "alloc 1; expect reserved 2M; expect ok"), Pass);
    assert_eq!(verdict(HONEST, "free a; free b"), Inconclusive);
    let overlapping = Lies {
        answer: |answer| answer.map(|block| Allocation { address: Address(512), ..block }),
        ..HONEST
    };
    assert_eq!(verdict(overlapping, "inferred x; alloc 1; expect ok"), Fail);
}

#[test]
fn shrinking_makes_no_gpu_without_memory() {
    let size =
        |op: &Op| if let Op::Alloc { request, .. } = op { request.size } else { Bytes::ZERO };
    let violation = Violation { step: 1, ..*Check::Crash.broken("full") };
    let mut overfills = |trace: &Trace| {
        assert_ne!(trace.setup.device.capacity, Bytes::ZERO);
        let is_full = trace.ops.iter().map(size).sum::<Bytes>() > trace.setup.device.capacity;
        is_full.then(|| Violation { step: trace.ops.len() - 1, ..violation.clone() })
    };
    let failure = Failure::new(violation.clone(), trace("capacity 2MiB; alloc 2MiB; alloc 1"));
    assert_eq!(shrink(failure, &[], &mut overfills, &|| false).trace.ops.len(), 1);
}
