//! What every reader fails with.

use std::io;

use allocheck_model::trace::TraceError;

use crate::pickle::PickleError;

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
