//! One timed run of one allocator, in whatever process that lives.

mod device;
mod from_trace;
mod hot_paths;
mod workload;

use std::sync::Barrier;
use std::time::{Duration, Instant};

use allocheck_model::Setup;
use allocheck_model::sim::Heartbeat;
use serde::{Deserialize, Serialize};

pub use device::SharedDevice;
pub use hot_paths::{HotPath, fast, fast_locked, offset_allocator};
pub(crate) use hot_paths::{hot_path, through_the_trait};
pub(crate) use workload::Verb;
pub use workload::{Step, Workload};

/// The clock is read once for this many steps.
const CHUNK: usize = 2048;

/// What to time: a fresh allocator is filled, warmed up by one pass, and timed on the next.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Timing {
    pub setup: Setup,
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
    /// How many requests were made, and how many of them failed.
    pub requests: u64,
    pub failed: u64,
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

/// How long this thread has waited for a processor so far, where the system tells.
fn time_kept_waiting() -> Duration {
    let statistics = std::fs::read_to_string("/proc/thread-self/schedstat").unwrap_or_default();
    Duration::from_nanos(statistics.split(' ').nth(1).and_then(|ns| ns.parse().ok()).unwrap_or(0))
}

/// One thread's run.
struct Lap {
    /// The steps that were timed, and when.
    steps: usize,
    started: Instant,
    ended: Instant,
    /// How much of that time the machine gave to other work.
    kept_waiting: Duration,
    requests: u64,
    failed: u64,
}

impl Timing {
    pub(crate) fn run(
        &self,
        make: impl FnOnce(&Setup, SharedDevice) -> Box<dyn HotPath>,
    ) -> Sample {
        // Until a process has started a thread, glibc's locks skip their atomic instructions. A real driver
        // starts several.
        std::thread::spawn(|| ()).join().expect("it does nothing");
        let device = SharedDevice::new(&self.setup);
        let mut first = make(&self.setup, device.clone());
        let workload = &*self.workload.adapted_to(&first.features());
        if self.each_op {
            return self.time_each_op(&mut *first, workload, &device);
        }
        // Threads would each open and close the same pools.
        let twin = |_| first.twin().filter(|_| workload.is_repeated());
        let Some(twins) = (1..self.threads).map(twin).collect::<Option<Vec<_>>>() else {
            return Sample::default();
        };
        let barrier = Barrier::new(self.threads);
        let measure = |mut hot_path: Box<dyn HotPath>| {
            let warm_up = self.warm_up(&mut *hot_path, workload);
            barrier.wait();
            let (waited, started) = (time_kept_waiting(), Instant::now());
            let steps = self.pass(&mut *hot_path, workload, warm_up);
            let ended = Instant::now();
            let kept_waiting = time_kept_waiting().saturating_sub(waited);
            let run =
                workload.fill.iter().chain(workload.steps.iter().cycle().take(warm_up + steps));
            let requests = run.filter(|step| step.verb == Verb::Alloc).count() as u64;
            Lap { steps, started, ended, kept_waiting, requests, failed: hot_path.failed() }
        };
        let laps: Vec<Lap> = std::thread::scope(|scope| {
            let others: Vec<_> =
                twins.into_iter().map(|twin| scope.spawn(|| measure(twin(&self.setup)))).collect();
            let own = measure(first);
            others
                .into_iter()
                .map(|thread| {
                    thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
                })
                .chain([own])
                .collect()
        });
        let time = match &laps[..] {
            // A wait just outside the timed span can be counted in, and then the sum makes no sense.
            [lap] => (lap.ended - lap.started).checked_sub(lap.kept_waiting),
            _ => None,
        };
        let span =
            laps.iter().map(|lap| lap.ended).max().zip(laps.iter().map(|lap| lap.started).min());
        let time = time.or(span.map(|(end, start)| end - start));
        let steps: usize = laps.iter().map(|lap| lap.steps).sum();
        Sample {
            ns_per_op: time.map(|time| time.as_nanos() as f64 / steps as f64),
            requests: laps.iter().map(|lap| lap.requests).sum(),
            failed: laps.iter().map(|lap| lap.failed).sum(),
            ..Sample::default()
        }
    }

    /// Does all that comes before the timed pass. Returns the step at which that begins.
    fn warm_up(&self, hot_path: &mut dyn HotPath, workload: &Workload) -> usize {
        hot_path.prepare(workload);
        workload.fill.chunks(CHUNK).for_each(|chunk| run_chunk(hot_path, chunk));
        if workload.is_repeated() { self.pass(hot_path, workload, 0) } else { 0 }
    }

    /// Runs one pass from step `from` round to it again, or a slice of one. Returns the number of steps.
    fn pass(&self, hot_path: &mut dyn HotPath, workload: &Workload, from: usize) -> usize {
        let (started, mut done) = (Instant::now(), 0);
        let (before, after) = workload.steps.split_at(from);
        for chunk in after.chunks(CHUNK).chain(before.chunks(CHUNK)) {
            run_chunk(hot_path, chunk);
            done += chunk.len();
            if done >= workload.fewest_steps() && started.elapsed() > self.slice {
                break;
            }
        }
        done
    }

    fn time_each_op(
        &self,
        hot_path: &mut dyn HotPath,
        workload: &Workload,
        device: &SharedDevice,
    ) -> Sample {
        let warm_up = self.warm_up(hot_path, workload);
        let mut time = |steps: &[Step]| {
            let started = Instant::now();
            hot_path.run(steps);
            let time = started.elapsed().as_nanos() as f32;
            Heartbeat::count_ops(steps.len() as u64);
            time
        };
        // The clock may tick more coarsely than it costs, so its cost is a mean, without the interrupts.
        let mut idle: Vec<f32> = (0..10_000).map(|_| time(&[])).collect();
        idle.sort_by(f32::total_cmp);
        let clock = idle[..9_900].iter().sum::<f32>() / 9_900.0;

        device.read_meter();
        let (started, steps) = (Instant::now(), &workload.steps);
        let in_turn = steps.chunks(1).cycle().skip(warm_up).take(steps.len()).enumerate();
        let in_time = in_turn.take_while(|(index, _)| {
            *index < workload.fewest_steps() || index % CHUNK != 0 || started.elapsed() < self.slice
        });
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
        Sample { warm_up, ops: ops.collect(), ..Sample::default() }
    }
}

fn run_chunk(hot_path: &mut dyn HotPath, chunk: &[Step]) {
    hot_path.run(chunk);
    Heartbeat::count_ops(chunk.len() as u64);
}
