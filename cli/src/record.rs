//! `--record`, of `check` and `replay`.

use std::path::Path;

use allocheck_harness::{Campaign, Plan, Replay, Transcript, trace_of};
use allocheck_lab::formats::{compressed_as, is_recordable, recording};
use allocheck_model::Trace;
use allocheck_runner::Loaded;
use anyhow::{anyhow, bail, ensure};

use crate::files;

/// A generated case is recorded if it has about as many ops as the recordings that there are.
const RECORDED_OPS: std::ops::Range<usize> = 1_500..5_000;

/// Saves what a subject did in a run of a trace.
pub fn save(
    path: &Path,
    subject: &str,
    loaded: &Loaded,
    trace: &Trace,
    transcript: &Transcript,
) -> anyhow::Result<()> {
    let Replay { run, has_figures, .. } = &transcript.replay;
    ensure!(*has_figures && run.cut.is_none(), "the run ended early and left no answers to record");
    let card = loaded.subject.card().map(|card| card.name.as_str());
    let text = recording(trace, transcript, subject, card).map_err(|cause| anyhow!(cause))?;
    files::write(path, &compressed_as(path, text.into_bytes())?)
}

/// The first long case of a seed, with only the ops that a recording can say.
pub fn long_case(plan: &Plan, seed: u64) -> anyhow::Result<Trace> {
    let (campaign, plan) =
        (Campaign { seed, ..Campaign::default() }, Plan { reconfigure: false, ..plan.clone() });
    for tape in (0..100_000)
        .map(|case| campaign.tape(case))
        .filter(|tape| RECORDED_OPS.contains(&tape.len()))
    {
        let mut trace = trace_of(&plan, &tape)?;
        trace.ops.retain(is_recordable);
        if RECORDED_OPS.contains(&trace.ops.len()) {
            return Ok(trace);
        }
    }
    bail!("no case of this seed is long enough to record")
}
