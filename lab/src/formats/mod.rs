//! Reads a trace in any supported format, which is recognized by content, and writes one in three.

mod minimalloc;
mod profile;
mod recording;
mod rmm_log;
pub(crate) mod table;
mod write;

use std::collections::BTreeMap;
use std::path::Path;

use allocheck_model::trace::Parser;
use allocheck_model::{Op, Trace};

pub use crate::error::ReadError;
pub use recording::{is_recordable, recording};
pub use write::{Format, compressed_as};

use crate::content::Content;
use crate::gpus::choose_gpu;
use crate::input::{self, Input};
use crate::job::Job;
use crate::snapshot::Snapshot;
use crate::workloads;

/// What marks the files that only `explain` reads.
const REPORTS: [&str; 8] = [
    "out of memory",
    "OutOfMemoryError",
    "Traceback (most recent call last)",
    "memory summary",
    "allocated_bytes",
    "NVIDIA-SMI",
    "memory.total",
    "used_gpu_memory",
];

/// Reads the trace in a file, on standard input for `-`, or of a built-in `workload:NAME`.
pub fn read_trace(path: &Path) -> Result<Trace, ReadError> {
    read_job(path, None).map(|job| job.trace)
}

/// The same with its call stacks, for one device: `gpu`, or else the busiest.
pub fn read_job(path: &Path, gpu: Option<u32>) -> Result<Job, ReadError> {
    let name = path.to_str().filter(|_| !path.exists()).unwrap_or_default();
    let built_in = match name.strip_prefix("workload:") {
        Some(name) => Some(workloads::named(name).map_err(ReadError::Content)?),
        None => workloads::named(name).ok(),
    };
    let job = built_in.map_or_else(|| read_input(input::open(path)?, gpu), |t| Ok(t.into()))?;
    let own = BTreeMap::from([(job.trace.setup.device.gpu, ())]);
    choose_gpu(&own, gpu).map(|_| job).map_err(ReadError::Content)
}

/// The same from a stream that is not compressed.
pub fn read_input(input: Input, gpu: Option<u32>) -> Result<Job, ReadError> {
    match Content::of(input)? {
        Content::Pickle(input) => Snapshot::read(input, gpu)?.to_job(),
        Content::Text { start, text } => read_text(&start, text, gpu),
    }
}

/// The same from a text that begins with `start`.
pub(crate) fn read_text(start: &str, text: Input, gpu: Option<u32>) -> Result<Job, ReadError> {
    if start.contains('\0') {
        return Err(ReadError::Content("it is not text, or any other format of trace".into()));
    }
    let is_report = || REPORTS.iter().any(|mark| start.contains(mark)) && !begins_trace(start);
    parse(start, text, gpu).map_err(|error| match error {
        ReadError::Line(_) | ReadError::Content(_) if is_report() => ReadError::Content(format!(
            "it looks like a log or a report, and `allocheck explain` reads it. As a trace: {error}"
        )),
        error => error,
    })
}

fn parse(start: &str, text: Input, gpu: Option<u32>) -> Result<Job, ReadError> {
    let mut lines = start.lines().map(str::trim);
    let first = lines.find(|line| !line.is_empty() && !line.starts_with('#')).unwrap_or_default();
    let trace = if first.starts_with(['{', '[']) && profile::begins(first) {
        return profile::read(text, gpu);
    } else if first.starts_with('{') {
        recording::read(text)?
    } else if let Some(table) = table::find(start, rmm_log::COLUMNS) {
        rmm_log::read(&table, text)?
    } else if let Some(table) = table::find(start, minimalloc::COLUMNS) {
        minimalloc::read(&table, text)?
    } else {
        let mut parser = Parser::default();
        text.for_each_line(|number, line| {
            parser.read(number, line).map_err(|error| table::explain(error, line))
        })?;
        parser.finish()
    };
    match trace == Trace::default() {
        true => Err(ReadError::Content("it holds no trace".into())),
        false => Ok(trace.into()),
    }
}

/// Whether a text that starts so is a trace, where it might as well be a log.
pub(crate) fn begins_trace(start: &str) -> bool {
    let lines = start.lines().map(str::trim);
    let lines: Vec<_> = lines.filter(|l| !l.is_empty() && !l.starts_with('#')).take(30).collect();
    let mut parser = Parser::default();
    let statements = lines.iter().filter(|line| parser.read(1, line).is_ok()).count();
    let is_op = |line: &&str| line.starts_with('{') && line.contains("\"op\"");
    let is_json = lines.first().is_some_and(|first| first.starts_with(['{', '[']));
    statements * 2 > lines.len()
        || is_json && lines.iter().any(|line| is_op(line) && line.contains("\"alloc\""))
        || is_json && profile::KEYS.iter().any(|key| start.contains(&format!("\"{key}\"")))
        || [rmm_log::COLUMNS, minimalloc::COLUMNS].iter().any(|c| table::find(start, c).is_some())
}

/// Puts requests before the first op, and says why, if there are any.
fn start_with(trace: &mut Trace, older: Vec<Op>, why: &str) {
    trace.inferred.extend((!older.is_empty()).then(|| why.to_owned()));
    trace.prepend(older);
}
