//! A case's own time: what it spends computing or asleep, and not what it waits for a processor.
//!
//! Timeouts are counted in it, so that a busy machine does not make a slow op of a quick one.

use std::time::{Duration, Instant};

use nix::unistd::Pid;
use procfs::process::Process;

/// Reading `/proc` takes longer than most cases, so it is done this seldom.
const INTERVAL: Duration = Duration::from_millis(50);

/// A look that comes later than this was itself held up, and so tells nothing of the time between.
const LONGEST_INTERVAL: Duration = Duration::from_millis(250);

/// The state of a process with its threads and its descendants.
#[derive(Clone, Copy, Default)]
struct Activity {
    /// Whether any of them is on a processor, or waiting for one.
    is_runnable: bool,
    cpu_time: Duration,
}

impl Activity {
    /// What cannot be read counts as asleep, which makes own time the same as wall time.
    fn add(&mut self, pid: i32) {
        let Ok(process) = Process::new(pid) else { return };
        let ticks = process.stat().map_or(0, |stat| stat.utime + stat.stime);
        self.cpu_time += Duration::from_secs_f64(ticks as f64 / procfs::ticks_per_second() as f64);
        for thread in process.tasks().into_iter().flatten().flatten() {
            self.is_runnable |= thread.stat().is_ok_and(|stat| stat.state == 'R');
            thread.children().into_iter().flatten().for_each(|child| self.add(child as i32));
        }
    }

    /// How much of the `interval` since `before` was their own.
    fn own_share(self, before: Activity, interval: Duration) -> Duration {
        let interval = interval.min(LONGEST_INTERVAL);
        match self.is_runnable {
            true => self.cpu_time.saturating_sub(before.cpu_time).min(interval),
            false => interval,
        }
    }
}

pub(super) struct OwnTime {
    case: Pid,
    last_look: Instant,
    activity: Activity,
    total: Duration,
}

impl OwnTime {
    pub fn of(case: Pid) -> OwnTime {
        let (activity, total) = Default::default();
        OwnTime { case, last_look: Instant::now(), activity, total }
    }

    /// The own time since the case began.
    pub fn read(&mut self) -> Duration {
        let interval = self.last_look.elapsed();
        if interval >= INTERVAL {
            let mut now = Activity::default();
            now.add(self.case.as_raw());
            self.total += now.own_share(self.activity, interval);
            (self.activity, self.last_look) = (now, self.last_look + interval);
        }
        self.total
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_computing_and_sleeping_count() {
        for (is_runnable, cpu_ms, interval_ms, own_ms) in [
            (true, 100, 100, 100),
            (true, 10, 100, 10),
            (true, 0, 100, 0),
            (true, 400, 100, 100),
            (false, 0, 100, 100),
            // The whole machine stood still.
            (false, 0, 60_000, 250),
        ] {
            let now = Activity { is_runnable, cpu_time: Duration::from_millis(cpu_ms) };
            let own = now.own_share(Activity::default(), Duration::from_millis(interval_ms));
            assert_eq!(own.as_millis(), own_ms);
        }
    }
}
