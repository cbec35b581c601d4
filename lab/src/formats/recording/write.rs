//! Writes a run as a recording, so that it can stand as ground truth for a version and a GPU.

use std::collections::BTreeSet;
use std::fmt::Write;

use allocheck_harness::{Answer, Transcript};
use allocheck_model::sim::{DeviceSpec, StreamOp};
use allocheck_model::{Op, PoolId, PoolOptions, Setup, Trace};
use rustc_hash::FxHashSet;
use serde_json::{Value, json};

use crate::gpus::DRIVER_MARGIN;

/// Whether a recording can say this op.
pub fn is_recordable(op: &Op) -> bool {
    match op {
        Op::Alloc { request, .. } => request.alignment == 0,
        Op::Pool(_, options) => *options == PoolOptions::default(),
        Op::Free(_) | Op::Use(..) | Op::Stream(..) | Op::EmptyCache(None) => true,
        _ => false,
    }
}

fn header(trace: &Trace, subject: &str, card: Option<&str>) -> Value {
    let (setup, device) = (&trace.setup, &trace.setup.device);
    let mut header = json!({
        "allocheck": subject,
        "policy": setup.policy,
        "gpu": card.unwrap_or("simulated"),
        "limit_bytes": setup.limit,
        "device_total_bytes": device.total(),
    });
    let version = |policy: &allocheck_model::Policy| {
        policy.family().to_string().strip_prefix("pytorch@").map(str::to_owned)
    };
    if let Some((version, policy)) =
        setup.policy.as_ref().and_then(|policy| Some((version(policy)?, policy)))
    {
        (header["torch"], header["conf"]) = (version.into(), policy.conf().into());
    }
    if device.capacity != device.total() {
        header["device_free_bytes"] = json!(device.capacity + DRIVER_MARGIN);
    }
    if let Some(rest) = rest_of_setup(trace) {
        header["setup"] = rest.into();
    }
    header
}

/// What no other key of the header says, as the lines of a trace. Its blocks are named by their ids.
fn rest_of_setup(trace: &Trace) -> Option<Vec<String>> {
    let Setup { contract, device, start, .. } = trace.setup.clone();
    let DeviceSpec { capacity, context, idle_streams, .. } = DeviceSpec::default();
    let device = DeviceSpec { capacity, context, idle_streams, ..device };
    let mut rest = Trace::new(Setup { contract, device, start, ..Setup::default() }, Vec::new());
    let ids = rest.setup.start.iter().flat_map(|start| &start.live).map(|(id, _)| id.0 + 1);
    rest.names = (0..ids.max().unwrap_or(0)).map(|id| format!("t{id}").into()).collect();
    Some(rest.header()).filter(|lines| !lines.is_empty())
}

fn with_answer(mut row: Value, Answer { block, calls, counters }: &Answer) -> Value {
    match block {
        Some(Ok((address, _))) => row["addr"] = json!(address),
        Some(Err(message)) => row["oom"] = json!(message),
        None => {}
    }
    if !counters.is_empty() {
        row["after"] =
            counters.iter().map(|(counter, value)| (counter.to_string(), value)).collect();
    }
    if !calls.is_empty() {
        row["driver"] = calls
            .iter()
            .map(|call| json!([call.action, call.span.address, call.span.size]))
            .collect();
    }
    row
}

/// The recording of what `subject` answered to a trace, or the op that no recording can say.
pub fn recording(
    trace: &Trace,
    transcript: &Transcript,
    subject: &str,
    card: Option<&str>,
) -> Result<String, String> {
    if let Some(op) = trace.ops.iter().find(|op| !is_recordable(op)) {
        return Err(format!("a recording has no way to say `{}`", trace.line(op)));
    }
    let mut text = String::new();
    let mut write = |row: Value| writeln!(text, "{row}").expect("a string takes all");
    write(header(trace, subject, card));
    // A recording's streams are idle unless they are held.
    let streams: BTreeSet<_> =
        trace.ops.iter().filter_map(|op| op.clone().stream_mut().copied()).collect();
    let mut held = if trace.setup.device.idle_streams { BTreeSet::new() } else { streams };
    held.iter().for_each(|stream| write(json!({"op": "hold", "stream": stream})));
    let start = trace.setup.start.iter().flat_map(|start| &start.live);
    let mut live: FxHashSet<_> = start.map(|(id, _)| *id).collect();
    for (op, answer) in trace.ops.iter().zip(&transcript.answers) {
        let row = match *op {
            Op::Alloc { id, request, pool } if answer.block.is_some() => {
                live.extend(matches!(answer.block, Some(Ok(_))).then_some(id));
                let mut row = json!({"op": "alloc", "id": id, "size": request.size, "stream": request.stream});
                if pool != PoolId::DEFAULT {
                    row["pool"] = json!(pool);
                }
                row
            }
            Op::Free(id) if live.remove(&id) => json!({"op": "free", "id": id}),
            Op::Use(id, stream) if live.contains(&id) => {
                json!({"op": "record_stream", "id": id, "stream": stream})
            }
            Op::Stream(op, stream) => {
                let stays_held =
                    op == StreamOp::Hold || op == StreamOp::Done && held.contains(&stream);
                if op == StreamOp::Done && stays_held {
                    write(json!({"op": "drain", "stream": stream}));
                }
                _ = if stays_held { held.insert(stream) } else { held.remove(&stream) };
                json!({"op": if stays_held { "hold" } else { "drain" }, "stream": stream})
            }
            Op::EmptyCache(_) => json!({"op": "empty_cache"}),
            _ => continue,
        };
        write(with_answer(row, answer));
    }
    if let Some(stats) = &transcript.replay.memory_stats {
        write(json!({"op": "final_stats", "memory_stats": stats.by_key()}));
    }
    Ok(text)
}
