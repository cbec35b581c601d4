//! Reads a trace in any supported format, which is recognized by content.

mod recording;

use std::io;
use std::path::Path;

use allocheck_model::Trace;
use allocheck_model::trace::{Parser, TraceError};

use crate::input;

/// Why a file is not a trace.
#[derive(Debug, thiserror::Error)]
pub enum ReadError {
    /// It cannot be read or decompressed.
    #[error(transparent)]
    Io(#[from] io::Error),
    /// One of its lines is wrong.
    #[error(transparent)]
    Line(#[from] TraceError),
    /// It is wrong as a whole.
    #[error("{0}")]
    Content(String),
}

/// Reads the trace in a file, or on standard input for `-`.
pub fn read_trace(path: &Path) -> Result<Trace, ReadError> {
    let (start, mut text) = input::peek(input::as_text(input::open(path)?))?;
    if start.contains(&0) {
        return Err(ReadError::Content("it is not text, or any other format of trace".into()));
    }
    if start.trim_ascii_start().starts_with(b"{") {
        return recording::read(&mut text);
    }
    let mut parser = Parser::default();
    input::for_each_line(&mut text, |number, line| {
        parser.read(number, line).map_err(ReadError::Line)
    })?;
    match parser.finish() {
        trace if trace == Trace::default() => Err(ReadError::Content("it holds no trace".into())),
        trace => Ok(trace),
    }
}
