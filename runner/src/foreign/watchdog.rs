//! Decides when a case has hung, is too slow, or can be stopped. It reads no clock itself.

use std::time::Duration;

use allocheck_harness::{Cut, Limits};

/// How long a subject may take to load and start, unless the timeout is longer still.
const TIMEOUT_AT_THE_START: Duration = Duration::from_secs(30);

/// What the supervisor sees of a case at one moment.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Sight {
    /// The case's own time so far.
    pub own_time: Duration,
    /// The time on the wall since it began.
    pub wall_time: Duration,
    pub beats: u64,
    pub ops: u64,
    pub is_in_subject: bool,
    pub is_starting: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Alarm {
    /// An op has made no progress for this long.
    Hang(Duration),
    Cut(Cut),
}

pub(super) struct Watchdog {
    limits: Limits,
    beats: u64,
    last_progress: Duration,
    /// The own time at which the subject had started.
    started: Duration,
    /// Once the case is to stop: until when, on the wall, an op that is under way is waited for.
    waits_until: Option<Duration>,
}

impl Watchdog {
    pub fn new(limits: Limits) -> Watchdog {
        let (beats, last_progress, started, waits_until) = Default::default();
        Watchdog { limits, beats, last_progress, started, waits_until }
    }

    /// Has the case stopped at its next sign of life, which may be as late as `wall_time`.
    pub fn stop_by(&mut self, wall_time: Duration) {
        self.waits_until = Some(wall_time);
    }

    pub fn look(&mut self, sight: Sight) -> Option<Alarm> {
        let has_beaten = std::mem::replace(&mut self.beats, sight.beats) != sight.beats;
        if has_beaten || !sight.is_in_subject {
            self.last_progress = sight.own_time;
            if self.waits_until.is_some() {
                return Some(Alarm::Cut(Cut::Stopped));
            }
        }
        let timeout = match sight.is_starting {
            true => self.limits.timeout.max(TIMEOUT_AT_THE_START),
            false => self.limits.timeout,
        };
        if sight.own_time - self.last_progress > timeout {
            return Some(Alarm::Hang(timeout));
        }
        if self.waits_until.is_some_and(|end| sight.wall_time >= end) {
            return Some(Alarm::Cut(Cut::Stalled));
        }
        if sight.is_starting && sight.own_time <= timeout {
            self.started = sight.own_time;
        }
        // An op that may turn out to be a hang is given the time to.
        let is_too_slow =
            self.last_progress.saturating_sub(self.started) > self.limits.allowance(sight.ops);
        is_too_slow.then_some(Alarm::Cut(Cut::TooSlow))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LIMITS: Limits = Limits { timeout: Limits::USUAL_TIMEOUT, gives_up: true };
    const HANG: Alarm = Alarm::Hang(Limits::USUAL_TIMEOUT);
    const TOO_SLOW: Alarm = Alarm::Cut(Cut::TooSlow);

    /// The first alarm within an hour, and its second. `at` changes the sight of a stuck op at each second.
    fn first_alarm(mut watchdog: Watchdog, at: impl Fn(u64, &mut Sight)) -> Option<(u64, Alarm)> {
        (0..3_600).find_map(|second| {
            let time = Duration::from_secs(second);
            let mut sight =
                Sight { own_time: time, wall_time: time, is_in_subject: true, ..Sight::default() };
            at(second, &mut sight);
            Some((second, watchdog.look(sight)?))
        })
    }

    #[test]
    fn only_an_op_without_progress_is_a_hang() {
        type Case = (&'static str, fn(u64, &mut Sight), Option<(u64, Alarm)>);
        let cases: [Case; 8] = [
            ("stuck", |_, _| {}, Some((6, HANG))),
            ("stuck on a busy machine", |_, sight| sight.own_time /= 100, Some((501, HANG))),
            (
                "stuck at the start",
                |_, sight| sight.is_starting = true,
                Some((31, Alarm::Hang(TIMEOUT_AT_THE_START))),
            ),
            (
                "one long op that calls the driver",
                |s, sight| (sight.beats, sight.ops) = (s, 10_000_000),
                None,
            ),
            (
                "4 s an op",
                |s, sight| (sight.beats, sight.ops) = (s / 4, s / 4),
                Some((32, TOO_SLOW)),
            ),
            (
                "half a millisecond an op",
                |s, sight| (sight.beats, sight.ops) = (s, s * 2_000),
                None,
            ),
            (
                "stuck just before the allowance ends",
                |s, sight| sight.beats = s.min(29),
                Some((35, HANG)),
            ),
            ("the harness is stuck", |_, sight| sight.is_in_subject = false, Some((31, TOO_SLOW))),
        ];
        for (name, at, alarm) in cases {
            assert_eq!(first_alarm(Watchdog::new(LIMITS), at), alarm, "{name}");
        }
    }

    #[test]
    fn a_deadline_does_not_hide_a_hang() {
        let stopping_by = |second| {
            let mut watchdog = Watchdog::new(LIMITS);
            watchdog.stop_by(Duration::from_secs(second));
            watchdog
        };
        let returns_at_2 = |second, sight: &mut Sight| sight.beats = second / 2;
        assert_eq!(first_alarm(stopping_by(6), returns_at_2), Some((2, Alarm::Cut(Cut::Stopped))));
        assert_eq!(first_alarm(stopping_by(6), |_, _| {}), Some((6, HANG)));
        assert_eq!(first_alarm(stopping_by(3), |_, _| {}), Some((3, Alarm::Cut(Cut::Stalled))));
    }
}
