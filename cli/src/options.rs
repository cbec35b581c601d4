//! Arguments that several commands share.

use std::path::Path;
use std::str::FromStr;

use allocheck_model::sim::DeviceSpec;
use allocheck_model::{Bytes, Trace};
use anyhow::Context;

/// A value with the text that it was typed as, which the output echoes.
#[derive(Clone, Debug)]
pub struct Typed<T> {
    pub text: String,
    pub value: T,
}

impl<T: FromStr> FromStr for Typed<T> {
    type Err = T::Err;

    fn from_str(text: &str) -> Result<Typed<T>, T::Err> {
        Ok(Typed { text: text.to_owned(), value: text.parse()? })
    }
}

/// A class of checks that fails a run only on request.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Deny {
    /// Needless out-of-memory errors and needless growth
    Efficiency,
}

pub fn capacity(text: &str) -> anyhow::Result<Bytes> {
    let size = text.parse()?;
    anyhow::ensure!(size <= DeviceSpec::LARGEST, "the largest device has {}", DeviceSpec::LARGEST);
    Ok(size)
}

pub fn read_trace(path: &Path) -> anyhow::Result<Trace> {
    allocheck_lab::formats::read_trace(path).with_context(|| path.display().to_string())
}
