//! `--record`, of `check` and `replay`.

use std::path::Path;

use allocheck_harness::{Campaign, Plan, trace_of};
use allocheck_lab::formats::{compressed_as, is_recordable, recording};
use allocheck_model::Trace;
use allocheck_model::sim::DeviceSpec;
use allocheck_runner::Loaded;
use anyhow::{anyhow, bail};

use crate::files;

/// A generated case is recorded if it has about as many ops as the recordings that there are.
const RECORDED_OPS: std::ops::Range<usize> = 1_500..5_000;

/// Runs a trace again with the driver's own answers, and saves what the subject did.
pub fn save(path: &Path, subject: &str, loaded: &Loaded, mut trace: Trace) -> anyhow::Result<()> {
    trace.forget_answers();
    trace.setup.device.page = DeviceSpec::default().page;
    let transcript = loaded.subject.transcribe(&trace)?;
    let card = loaded.subject.card().map(|card| card.name.as_str());
    let text = recording(&trace, &transcript, subject, card).map_err(|cause| anyhow!(cause))?;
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
