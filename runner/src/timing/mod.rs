//! One timed run of one allocator, in whatever process that lives.

mod device;
mod hot_paths;
mod workload;

use std::sync::Barrier;
use std::time::{Duration, Instant};

use allocheck_model::{Bytes, GIB, Policy, Setup};
use serde::{Deserialize, Serialize};

pub use device::SharedDevice;
pub use hot_paths::{HotPath, fast, fast_locked, offset_allocator};
pub(crate) use hot_paths::{hot_path, through_the_trait};
pub(crate) use workload::Verb;
pub use workload::{Step, Workload};

/// The clock is read once for this many steps.
const CHUNK: usize = 2048;

/// The device that everything is timed on: roomy, and with streams that never keep anything waiting.
pub fn setup(policy: Option<Policy>) -> Setup {
    let mut setup = Setup { policy, ..Setup::default() };
    (setup.device.capacity, setup.device.idle_streams) = (Bytes(1024 * GIB), true);
    setup
}

/// What to time: a fresh allocator is filled, warmed up by one pass, and timed on the next.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Timing {
    pub policy: Option<Policy>,
    /// What the allocator may obtain, if not the usual.
    pub capacity: Option<Bytes>,
    pub workload: Workload,
    /// A pass that takes longer than this is cut off, and the next goes on from there.
    pub slice: Duration,
    pub threads: usize,
    pub each_op: bool,
}

/// What a run measured.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Sample {
    /// The time that passed, over the ops of all threads. None if the allocator cannot be shared.
    pub ns_per_op: Option<f64>,
    /// How many steps came between the fill and the first of `ops`.
    pub warm_up: usize,
    pub ops: Vec<OpTime>,
}

/// One op, in nanoseconds, less what reading the clock costs.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct OpTime {
    pub total: f32,
    /// The part that was spent in the simulated driver, if it was called.
    pub driver: Option<f32>,
    pub moved_memory: bool,
    pub refused: bool,
}

impl Timing {
    pub(crate) fn run(
        &self,
        make: impl FnOnce(&Setup, SharedDevice) -> Box<dyn HotPath>,
    ) -> Sample {
        // Until a process has started a thread, glibc's locks skip their atomic instructions. A real driver
        // starts several.
        std::thread::spawn(|| ()).join().expect("it does nothing");
        let mut setup = setup(self.policy.clone());
        setup.device.capacity = self.capacity.unwrap_or(setup.device.capacity);
        let device = SharedDevice::new(&setup);
        let mut first = make(&setup, device.clone());
        if self.each_op {
            return self.time_each_op(&mut *first, &device);
        }
        let Some(twins) = (1..self.threads).map(|_| first.twin()).collect::<Option<Vec<_>>>()
        else {
            return Sample::default();
        };
        let barrier = Barrier::new(self.threads);
        let measure = |mut hot_path: Box<dyn HotPath>| {
            hot_path.fill(&self.workload);
            let warm_up = self.pass(&mut *hot_path, 0);
            barrier.wait();
            let started = Instant::now();
            (self.pass(&mut *hot_path, warm_up), started, Instant::now())
        };
        let runs: Vec<_> = std::thread::scope(|scope| {
            let others: Vec<_> =
                twins.into_iter().map(|twin| scope.spawn(|| measure(twin()))).collect();
            let own = measure(first);
            others
                .into_iter()
                .map(|thread| thread.join().expect("no subject panics here"))
                .chain([own])
                .collect()
        });
        let ops: usize = runs.iter().map(|(ops, ..)| ops).sum();
        let span = runs.iter().map(|run| run.2).max().zip(runs.iter().map(|run| run.1).min());
        Sample {
            ns_per_op: span.map(|(end, start)| (end - start).as_nanos() as f64 / ops as f64),
            ..Sample::default()
        }
    }

    /// Runs one pass from step `from` round to it again, or a slice of one. Returns the number of steps.
    fn pass(&self, hot_path: &mut dyn HotPath, from: usize) -> usize {
        let (started, mut done) = (Instant::now(), 0);
        let (before, after) = self.workload.steps.split_at(from);
        for chunk in after.chunks(CHUNK).chain(before.chunks(CHUNK)) {
            hot_path.run(chunk);
            done += chunk.len();
            if started.elapsed() > self.slice {
                break;
            }
        }
        done
    }

    fn time_each_op(&self, hot_path: &mut dyn HotPath, device: &SharedDevice) -> Sample {
        hot_path.fill(&self.workload);
        let warm_up = self.pass(hot_path, 0);
        let mut time = |steps| {
            let started = Instant::now();
            hot_path.run(steps);
            started.elapsed().as_nanos() as f32
        };
        // The clock may tick more coarsely than it costs, so its cost is a mean, without the interrupts.
        let mut idle: Vec<f32> = (0..10_000).map(|_| time(&[])).collect();
        idle.sort_by(f32::total_cmp);
        let clock = idle[..9_900].iter().sum::<f32>() / 9_900.0;

        device.read_meter();
        let (started, steps) = (Instant::now(), &self.workload.steps);
        let in_turn = steps.chunks(1).cycle().skip(warm_up).take(steps.len()).enumerate();
        let in_time =
            in_turn.take_while(|(index, _)| index % CHUNK != 0 || started.elapsed() < self.slice);
        let ops = in_time.map(|(_, step)| {
            let (total, meter) = (time(step), device.read_meter());
            let clocks = clock * meter.calls as f32;
            OpTime {
                total: total - clock - 2.0 * clocks,
                driver: (meter.calls > 0).then_some(meter.time.as_nanos() as f32 - clocks),
                moved_memory: meter.moved_memory,
                refused: meter.refused,
            }
        });
        Sample { ns_per_op: None, warm_up, ops: ops.collect() }
    }
}
