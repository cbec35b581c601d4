//! The two sides on one trace: their peaks, their failures, and whether they answer alike.

use allocheck_harness::{CannotRun, Class, Replay, Stage, Usage, Violation};
use allocheck_model::{Action, Bytes, GIB, Trace};
use serde::Serialize;

use super::{Gate, Measured, SIDES};

/// The two sides on one trace.
#[derive(Clone, Debug, Serialize)]
pub struct MemoryRow {
    /// The trace's name.
    pub trace: String,
    /// How many ops it has.
    pub ops: usize,
    /// How many of them the figures are of: those before either side broke a safety check.
    pub compared_ops: usize,
    /// Peak reserved, old and new. There are no figures if a side cannot even start.
    pub peak_reserved: [Option<Bytes>; 2],
    /// How often a request, a library or another process went without memory, old and new.
    pub ooms: [Option<u64>; 2],
    /// How many ops did not apply, old and new.
    pub ignored_ops: [Option<u64>; 2],
    /// The check that the new side broke on it, unless that is a known bug.
    pub violation: Option<String>,
}

/// The violation that ended a replay early, or cost it its figures.
fn stop_of(replay: &Replay) -> Option<&Violation> {
    let violation = replay.run.violation.as_ref().filter(|v| v.check.class() == Class::Safety)?;
    (violation.stage == Stage::Op || !replay.has_figures).then_some(violation)
}

/// Whether the peak is one driver allocation that is far larger than the trace needs.
fn is_one_arena(replay: &Replay) -> bool {
    let Usage { requested, reserved, .. } = replay.peak;
    let is_one = replay.course.calls.contains_key(&(Action::SegmentAlloc, reserved));
    is_one && reserved.0 / 2 > requested.0.max(GIB / 2)
}

impl Gate<'_> {
    pub(super) fn compare_on(
        &self,
        measured: &mut Measured,
        name: &str,
        trace: &Trace,
    ) -> Result<(), CannotRun> {
        let mut traces = [0, 1].map(|side| self.version_for(side, trace));
        let ops = traces[0].ops.len();
        let Some(mut replays) = self.replay_both(measured, name, &traces)? else { return Ok(()) };
        let violation = self.judge_new_side(measured, (&replays[1], &traces[1]), name);

        let stops = (0..2).filter_map(|side| Some((side, stop_of(&replays[side])?)));
        let mut compared_ops = ops;
        if let Some((side, stop)) = stops.min_by_key(|(_, stop)| stop.step) {
            let (side, check) = (SIDES[side], stop.check);
            compared_ops = stop.step.min(ops);
            measured.skipped.push(format!(
                "{name} after {compared_ops} of its {ops} ops, where {side} breaks `{check}`"
            ));
            traces.iter_mut().for_each(|trace| trace.ops.truncate(compared_ops));
            let Some(shorter) = self.replay_both(measured, name, &traces)? else { return Ok(()) };
            replays = shorter;
        }
        let figures = replays.each_ref().map(|replay| replay.has_figures.then_some(replay));
        let row = MemoryRow {
            trace: name.to_owned(),
            ops,
            compared_ops,
            peak_reserved: figures.map(|replay| Some(replay?.peak.reserved)),
            ooms: figures.map(|replay| replay.map(Replay::shortages)),
            ignored_ops: figures.map(|replay| Some(replay?.ignored_count)),
            violation,
        };
        if let Some(reason) = row.regression(self.thresholds.memory) {
            measured.judgement.fail(reason);
        }
        measured.memory.push(row);
        if replays.iter().all(is_one_arena) {
            measured
                .skipped
                .push(format!("waste on {name}, which fits in one arena on both sides"));
        }
        if measured.difference.is_none() && replays[0].digest != replays[1].digest {
            (self.before_step)(&format!("placement on {name}"));
            measured.difference = self.first_difference_in(trace)?;
        }
        Ok(())
    }

    /// Both replays, unless one did not finish.
    fn replay_both(
        &self,
        measured: &mut Measured,
        name: &str,
        traces: &[Trace; 2],
    ) -> Result<Option<[Replay; 2]>, CannotRun> {
        let mut replays = Vec::new();
        for (side, trace) in traces.iter().enumerate() {
            let replay = self.replay(side, trace)?;
            if let Some(cut) = replay.run.cut {
                measured.stop(cut, side, name);
                return Ok(None);
            }
            replays.push(replay);
        }
        Ok(replays.try_into().ok())
    }
}

impl MemoryRow {
    fn regression(&self, allowed_growth: f64) -> Option<String> {
        let MemoryRow { trace, peak_reserved: [old, new], ooms, .. } = self;
        let (old, new, old_ooms, new_ooms) = ((*old)?, (*new)?, ooms[0]?, ooms[1]?);
        if new_ooms > old_ooms {
            return Some(format!(
                "out-of-memory errors on {trace} rose from {old_ooms} to {new_ooms}"
            ));
        }
        // A side that serves more requests may well need more memory.
        let grew = new_ooms == old_ooms && new.0 as f64 > old.0 as f64 * (1.0 + allowed_growth);
        let [old, new] = [old, new].map(Bytes::approximate);
        grew.then(|| format!("peak reserved memory on {trace} grew from {old} to {new}"))
    }
}
