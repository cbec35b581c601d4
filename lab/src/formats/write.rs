//! The formats that are written, by the file's name.

use std::io::{self, Write};
use std::path::Path;

use allocheck_harness::CannotRun;
use flate2::write::GzEncoder;
use lzma_rust2::{XzOptions, XzWriter};
use strum::{Display, EnumString, VariantNames};

use super::minimalloc;
use crate::job::Job;
use crate::snapshot;

/// A format that can be written.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Display, EnumString, VariantNames)]
#[strum(serialize_all = "lowercase", ascii_case_insensitive)]
pub enum Format {
    /// Our own text, with the recorded answers.
    Trace,
    /// minimalloc's lifetimes.
    Csv,
    /// A memory snapshot of the replay.
    Pickle,
}

fn extension(path: &Path) -> String {
    path.extension().unwrap_or_default().to_string_lossy().to_lowercase()
}

impl Format {
    /// What each is called.
    pub fn names() -> &'static [&'static str] {
        Format::VARIANTS
    }

    /// The format that a name ends in, before any `.gz` or `.xz`.
    pub fn of(path: &Path) -> Option<Format> {
        match extension(path).as_str() {
            "gz" | "xz" => Format::of(&path.with_extension("")),
            "" | "txt" => Some(Format::Trace),
            "pkl" => Some(Format::Pickle),
            other => other.parse().ok(),
        }
    }

    /// The job in this format.
    pub fn write(self, job: &Job) -> Result<Vec<u8>, CannotRun> {
        match self {
            Format::Trace => Ok(job.trace.to_string().into_bytes()),
            Format::Csv => Ok(minimalloc::write(&job.trace).into_bytes()),
            Format::Pickle => snapshot::write(job),
        }
    }
}

/// The contents, compressed if the name ends in `.gz` or `.xz`.
pub fn compressed_as(path: &Path, contents: Vec<u8>) -> io::Result<Vec<u8>> {
    match extension(path).as_str() {
        "gz" => {
            let mut encoder = GzEncoder::new(Vec::new(), flate2::Compression::default());
            encoder.write_all(&contents).and_then(|()| encoder.finish())
        }
        "xz" => {
            let mut encoder = XzWriter::new(Vec::new(), XzOptions::with_preset(1))?;
            encoder.write_all(&contents).and_then(|()| encoder.finish())
        }
        _ => Ok(contents),
    }
}
