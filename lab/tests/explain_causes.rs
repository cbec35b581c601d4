//! Each cause is set up on the simulated device at random sizes, and the model's message is explained.

use std::fmt::Write;

use allocheck_harness::replay_without_model;
use allocheck_lab::explain::Cause::{self, *};
use allocheck_lab::explain::{Evidence, Explanation, Verdict};
use allocheck_lab::input::Input;
use allocheck_model::Trace;
use allocheck_model::reference::model_of;
use fastrand::Rng;

const CAUSES: [Cause; 9] = [
    Fragmentation,
    OtherProcess,
    NonTorchMemory,
    PrivatePools,
    Workspace,
    DriverReserve,
    Limit,
    TooLargeRequest,
    CardFull,
];
const CASES_OF_EACH: u64 = 100;

/// A job, in MiB, whose last request fails and would have fitted but for the cause. Every job also
/// has a context, a reserve and some holes, and may have a small neighbour and a small library.
fn scenario(cause: Cause, rng: &mut Rng) -> String {
    let card = 1024 * rng.choice([8, 12, 16, 24, 32, 40, 48, 80, 140]).unwrap();
    let (context, reserve) = (2 * rng.u64(150..400), 2 * rng.u64(100..400));
    let version = rng.choice(["2.5", "2.11", "2.16"]).unwrap();
    let mut text = format!("policy pytorch@{version}\ncapacity {card}M\n");
    let mut line = |line: String| writeln!(text, "{line}").unwrap();
    line(format!("context {context}M\nreserve {reserve}M"));
    let share = |rng: &mut Rng, from: u64, to: u64| 2 * rng.u64(card * from / 200..card * to / 200);
    let (mut held, mut request) = (share(rng, 5, 60), 40 + share(rng, 0, 4));
    let limit = (card - held).min(card - 1400);
    if cause == Limit {
        line(format!("limit {limit}M"));
    }
    let mut room = card;
    if cause != DriverReserve {
        let library = 2 * rng.u64(0..250);
        line(format!("library {library}M\nalloc {}\nalloc 3M", rng.u64(1..1 << 20)));
        room -= library + 22;
        if cause == NonTorchMemory {
            // Up to 2 GiB outside PyTorch is ordinary, and is no cause.
            held += 1536;
            line(format!("library {}M", library + held));
        }
        if rng.u8(..4) == 0 {
            line("process 11 2M".into());
            room -= context + 2;
        }
    }
    held = held.max(request);
    match cause {
        Fragmentation => {
            let (hole, pin) = (2 * rng.u64(9..request / 2), 2 * rng.u64(9..20));
            let hole = hole.max((held / 400).next_multiple_of(2)).min(request - 2);
            let count = held.div_ceil(hole + pin).max(request.div_ceil(hole)).min(400);
            held = count * (hole + pin);
            line(format!("whole = alloc {held}M\nfree whole"));
            (0..count).for_each(|n| line(format!("h{n} = alloc {hole}M\nalloc {pin}M")));
            (0..count).for_each(|n| line(format!("free h{n}")));
        }
        OtherProcess => {
            line(format!("process 4242 {held}M"));
            held += context;
        }
        PrivatePools => line(format!("capture p1 @s1\ng = alloc {held}M @s1\nfree g\nleave p1")),
        DriverReserve => (held, request) = (room, card + 2 * rng.u64(1..context / 2)),
        TooLargeRequest => request = card + context + reserve + share(rng, 1, 900),
        Workspace | CardFull => held = 0,
        Limit => held = room + 22 - limit,
        NonTorchMemory | Undetermined => {}
    }
    let tensors = room.saturating_sub(held + 2 * rng.u64(0..request.min(card / 20) / 2));
    if tensors > 0 {
        line(format!("alloc {tensors}M"));
    }
    line(format!("last = alloc {request}M"));
    if cause == Workspace {
        line("free last".into());
    }
    text
}

fn message_of(trace: &str) -> String {
    let trace: Trace = trace.parse().unwrap();
    let replay = replay_without_model(&|setup, _| model_of(setup), &trace).unwrap();
    let failure = replay.course.last_oom.unwrap_or_else(|| panic!("nothing fails in\n{trace}"));
    assert!(replay.ooms == 1 && failure + 1 >= trace.ops.len(), "the wrong request fails\n{trace}");
    replay.last_oom.unwrap()
}

fn verdict(texts: &[&str]) -> Verdict {
    let mut evidence = Evidence::default();
    for text in texts {
        let input = Input::new(std::io::Cursor::new(text.to_string()));
        assert!(evidence.read(input, None).unwrap().is_of_use);
    }
    Explanation::of(evidence, None).unwrap().verdict
}

#[test]
fn the_cause_that_was_set_up_is_named() {
    let mut rng = Rng::with_seed(8);
    let (mut wrong_by_message, mut wrong_by_trace) = (0, 0);
    for cause in CAUSES {
        let mut wrong = [0, 0];
        for _ in 0..CASES_OF_EACH {
            let trace = scenario(cause, &mut rng);
            let mut message = message_of(&trace);
            if rng.bool() {
                // As from inside a container.
                message =
                    message.replace("Including non-PyTorch memory, this process", "Process 7");
            }
            for (wrong, texts) in wrong.iter_mut().zip([&[&*message][..], &[&message, &trace]]) {
                let verdict = verdict(texts);
                let named: Vec<_> = verdict.causes().filter(|c| *c != Undetermined).collect();
                assert!(
                    named.len() <= 3 && named.contains(&cause),
                    "{cause}: {verdict:?}\n{texts:?}"
                );
                *wrong += u64::from(verdict.cause != cause);
            }
        }
        println!(
            "{cause}: not first in {wrong:?} of {CASES_OF_EACH}, by message and with the trace"
        );
        // No figure of a message tells a workspace from any other request on a full GPU.
        wrong_by_message += if cause == Workspace { 0 } else { wrong[0] };
        wrong_by_trace += wrong[1];
    }
    let cases = CASES_OF_EACH * CAUSES.len() as u64;
    assert!(wrong_by_message * 20 < cases - CASES_OF_EACH, "{wrong_by_message}");
    assert!(wrong_by_trace * 20 < cases, "{wrong_by_trace}");
}

#[test]
fn the_pool_of_the_failed_request_is_the_one_that_the_policy_chose() {
    for (version, owner) in [("2.5", 1), ("2.11", 2)] {
        let text = format!("policy pytorch@{version}\nenter p1\nenter p2\nalloc 100GiB");
        let mut evidence = Evidence::default();
        evidence.read(Input::new(std::io::Cursor::new(text)), None).unwrap();
        let moment = Explanation::of(evidence, None).unwrap().moment.unwrap();
        assert_eq!(moment.failure.unwrap().owner.0, owner);
    }
}
