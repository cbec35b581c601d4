//! The snapshot reader on real histories that are cut anywhere, and on files that are damaged anywhere.

use std::io::Cursor;
use std::path::Path;

use allocheck_harness::{Replay, replay};
use allocheck_lab::formats::{Format, read_input};
use allocheck_lab::input::{self, Input};
use allocheck_lab::snapshot::Snapshot;
use allocheck_lab::what_if::allocator_for;
use allocheck_model::{Bytes, Trace};

fn snapshot(name: &str) -> Snapshot {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("../examples/recordings").join(name);
    Snapshot::read(input::open(&path).unwrap(), None).unwrap()
}

fn run(trace: &Trace) -> Replay {
    replay(&|setup, _| allocator_for(setup), trace, &mut ()).unwrap()
}

#[test]
fn a_history_replays_from_wherever_a_ring_buffer_begins() {
    for name in [
        "gpt2-oom.default",
        "gpt2-oom.expandable",
        "vit-prefetch-stream.default",
        "resnet50-cudnn-benchmark.default",
    ] {
        let whole = snapshot(&format!("{name}.pickle.xz"));
        for eighth in 1..8 {
            let entries = whole.entries[whole.entries.len() * eighth / 8..].to_vec();
            let trace = Snapshot { entries, ..whole.clone() }.to_job().unwrap().trace;
            let replay = run(&trace);
            assert!(!trace.setup.start.is_empty() && trace.ops.len() > 500);
            assert_eq!(replay.mismatches, [], "{name} from {eighth}/8");
        }
    }
}

#[test]
fn a_failure_keeps_its_figures_and_its_frames() {
    let snapshot = snapshot("gpt2-oom.default.pickle.xz");
    let [oom] = snapshot.ooms().collect::<Vec<_>>()[..] else { panic!("the job failed once") };
    assert_eq!(oom.size.up(Bytes::mib(2)), Bytes::mib(786));
    assert_eq!((oom.device_free.approximate().as_str(), oom.survived), ("134.75 GiB", false));
    let sources =
        snapshot.tensors.iter().filter_map(|tensor| snapshot.stacks.source_line(tensor.stack));
    assert!(sources.filter(|frame| frame.is_users() && frame.line > 0).count() > 100);
}

/// Small snapshots that have a warm start, pending blocks, maps, a pool and a failure.
fn seeds() -> Vec<Vec<u8>> {
    let ops = "a = alloc 30MiB\nb = alloc 100 @s1\nuse b @s2\nfree b\nfree a\nempty_cache\n\
        c = alloc 3MiB in p1\nd = alloc 1GiB\ne = alloc 5MiB";
    let warm =
        "segment 0x200000 20MiB large\nw = block 0x200000 4MiB\nv = block 0x600000 2MiB\nfree w";
    let heads = [warm, "policy pytorch,expandable_segments:True"];
    let trace = |head| format!("capacity 200MiB\n{head}\n{ops}").parse::<Trace>().unwrap();
    heads.map(|head| Format::Pickle.write(&trace(head).into()).unwrap()).into()
}

/// The same as PyTorch would have written them, with no key of ours.
fn without_source(mut pickle: Vec<u8>) -> Vec<u8> {
    let key = pickle.windows(9).position(|word| word == b"allocheck").unwrap();
    pickle[key] = b'_';
    pickle
}

#[test]
fn a_block_that_a_failing_request_would_have_fitted_was_still_pending() {
    let ops = "capacity 20MiB\na = alloc 6MiB\nb = alloc 14MiB\nuse a @s1\nfree a\nc = alloc 6MiB";
    let pickle = Format::Pickle.write(&ops.parse::<Trace>().unwrap().into()).unwrap();
    let job = read_input(Input::new(Cursor::new(without_source(pickle))), None).unwrap();
    let replay = run(&job.trace);
    assert_eq!((replay.mismatches, replay.ooms), (vec![], 1));
}

/// Whatever is read must also replay soundly or be refused, as recorded and as a what-if.
fn damage(seed: u64) {
    let mut dice = fastrand::Rng::with_seed(seed);
    let seeds = [seeds(), seeds().into_iter().map(without_source).collect()].concat();
    for sound in seeds.iter().cycle().take(200) {
        let mut bytes = sound.clone();
        for _ in 0..dice.u8(1..4) {
            let [at, from] = [(); 2].map(|()| dice.usize(2..bytes.len() - 8));
            match dice.u8(..4) {
                0 => bytes[at] = dice.u8(..),
                1 => bytes[at] ^= 1 << dice.u8(..8),
                2 => bytes.copy_within(from..from + dice.usize(1..8), at),
                _ => _ = bytes.remove(at),
            }
        }
        let Ok(mut job) = read_input(Input::new(Cursor::new(bytes)), None) else { continue };
        for _ in 0..2 {
            let replay = replay(&|setup, _| allocator_for(setup), &job.trace, &mut ());
            if let Some(violation) = replay.ok().and_then(|replay| replay.run.violation) {
                panic!("seed {seed}: {}\n{}", violation.evidence, job.trace);
            }
            job.trace.forget_answers();
        }
    }
}

#[test]
fn a_damaged_snapshot_is_read_or_refused() {
    // The first has a reservation with nothing mapped.
    [11_735_740_551_915_224_858].into_iter().chain(0..200).for_each(damage);
}

#[test]
#[ignore = "damages 100,000 files"]
fn all_sorts_of_damage_are_survived() {
    (200..700).for_each(damage);
}
