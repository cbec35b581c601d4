//! Reads a trace in any supported format, which is recognized by content, and writes one in three.

mod minimalloc;
mod profile;
mod record;
mod recording;
mod rmm_log;
pub(crate) mod table;
mod write;

use std::collections::BTreeMap;
use std::io;
use std::path::Path;

use allocheck_model::trace::{Parser, TraceError};
use allocheck_model::{Op, Trace};

pub use record::{is_recordable, recording};
pub(crate) use recording::DRIVER_MARGIN;
pub use write::{Format, compressed_as};

use crate::input::{self, Input};
use crate::job::Job;
use crate::pickle::{self, PickleError};
use crate::snapshot::Snapshot;
use crate::workloads;

/// Why a file is not a trace.
#[derive(Debug, thiserror::Error)]
pub enum ReadError {
    /// It cannot be read or decompressed.
    #[error(transparent)]
    Io(#[from] io::Error),
    /// One of its lines is wrong.
    #[error(transparent)]
    Line(#[from] TraceError),
    /// It is no pickle of plain data.
    #[error(transparent)]
    Pickle(#[from] PickleError),
    /// It is wrong as a whole.
    #[error("{0}")]
    Content(String),
}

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
    let (start, mut input) = input::peek(input)?;
    if pickle::is_pickle(&start) {
        let job = Snapshot::read(&mut input, gpu)?.to_job()?;
        // A checksum comes last.
        io::copy(&mut input, &mut io::sink())?;
        return Ok(job);
    }
    refuse_archive(&start)?;
    let (start, mut text) = input::peek(input::with_line_feeds(input::as_text(input))?)?;
    if start.contains(&0) {
        return Err(ReadError::Content("it is not text, or any other format of trace".into()));
    }
    let start = String::from_utf8_lossy(&start);
    let mut lines = start.lines().map(str::trim);
    let first = lines.find(|line| !line.is_empty() && !line.starts_with('#')).unwrap_or_default();
    let trace = if first.starts_with(['{', '[']) && profile::begins(first) {
        return profile::read(&mut text, gpu);
    } else if first.starts_with('{') {
        recording::read(&mut text)?
    } else if let Some(table) = table::find(&start, rmm_log::COLUMNS) {
        rmm_log::read(&table, &mut text)?
    } else if let Some(table) = table::find(&start, minimalloc::COLUMNS) {
        minimalloc::read(&table, &mut text)?
    } else {
        let mut parser = Parser::default();
        input::for_each_line(&mut text, |number, line| {
            parser.read(number, line).map_err(|error| table::explain(error, line))
        })?;
        parser.finish()
    };
    match trace == Trace::default() {
        true => Err(ReadError::Content("it holds no trace".into())),
        false => Ok(trace.into()),
    }
}

pub(crate) fn refuse_archive(start: &[u8]) -> Result<(), ReadError> {
    match start.starts_with(b"PK\x03\x04") {
        true => Err(ReadError::Content("it is a zip archive; unpack it first".into())),
        false => Ok(()),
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
pub(crate) fn start_with(trace: &mut Trace, older: Vec<Op>, why: &str) {
    trace.inferred.extend((!older.is_empty()).then(|| why.to_owned()));
    trace.prepend(older);
}

/// The device that is `wanted`, or else the one with the greatest weight, the first on a tie.
pub(crate) fn choose_gpu<W: Ord>(
    weights: &BTreeMap<u32, W>,
    wanted: Option<u32>,
) -> Result<u32, String> {
    match wanted {
        Some(gpu) if weights.contains_key(&gpu) => Ok(gpu),
        Some(gpu) => {
            Err(format!("it has nothing of gpu {gpu}, only of {}", listed(weights.keys())))
        }
        None => {
            Ok(weights.iter().rev().max_by_key(|(_, weight)| *weight).map_or(0, |(gpu, _)| *gpu))
        }
    }
}

/// Says that there were other devices to choose.
pub(crate) fn gpu_note(gpu: u32, all: &[u32]) -> Option<String> {
    (all.len() > 1).then(|| format!("this is gpu {gpu} of {}; --gpu picks another", listed(all)))
}

fn listed<'a>(gpus: impl IntoIterator<Item = &'a u32>) -> String {
    match gpus.into_iter().take(64).map(u32::to_string).collect::<Vec<_>>().join(", ") {
        none if none.is_empty() => "no gpu".to_owned(),
        some => format!("gpu {some}"),
    }
}
