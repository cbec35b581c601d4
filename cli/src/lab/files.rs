//! The files that these commands read and write.

use std::path::{Path, PathBuf};

use allocheck_lab::job::Job;
use allocheck_runner::saved::write_atomically;
use anyhow::Context;

pub fn read_job(path: &Path, gpu: Option<u32>) -> anyhow::Result<Job> {
    allocheck_lab::formats::read_job(path, gpu).with_context(|| path.display().to_string())
}

/// Refuses an output that is a folder or one of the inputs, under any name.
pub fn check_output(output: &Path, inputs: &[PathBuf]) -> anyhow::Result<()> {
    let Ok(real) = output.canonicalize() else { return Ok(()) };
    let name = output.display();
    anyhow::ensure!(real.is_file(), "{name} is not a plain file");
    let is_input = inputs.iter().any(|input| input.canonicalize().is_ok_and(|input| input == real));
    anyhow::ensure!(!is_input, "{name} is an input, which is never overwritten");
    Ok(())
}

pub fn write(path: &Path, contents: &[u8]) -> anyhow::Result<()> {
    write_atomically(path, contents).with_context(|| path.display().to_string())
}
