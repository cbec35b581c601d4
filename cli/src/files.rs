//! The files that commands read and write.

use std::io::{BufRead, Write};
use std::path::{Path, PathBuf};

use allocheck_harness::Judgement;
use allocheck_lab::job::Job;
use allocheck_lab::{formats, input};
use allocheck_model::Trace;
use allocheck_runner::saved::write_atomically;
use anyhow::{Context, ensure};
use same_file::Handle;

pub fn read_job(path: &Path, gpu: Option<u32>) -> anyhow::Result<Job> {
    formats::read_job(path, gpu).with_context(|| path.display().to_string())
}

pub fn read_trace(path: &Path) -> anyhow::Result<Trace> {
    formats::read_trace(path).with_context(|| path.display().to_string())
}

/// A saved failure's trace, and the comments at its top.
pub fn read_saved(path: &Path) -> anyhow::Result<(Trace, Vec<String>)> {
    let trace = read_trace(path)?;
    let lines = input::open(path)?.into_text()?.lines().map_while(Result::ok);
    let lines = lines.filter(|line| !line.trim().is_empty());
    let comments = lines.map_while(|line| Some(line.trim().strip_prefix('#')?.trim().to_owned()));
    Ok((trace, comments.collect()))
}

/// Opening anything but a plain file could wait, or take what a pipe holds.
fn identity(path: &Path) -> Option<Handle> {
    match path == "-" {
        true => Handle::stdin().ok(),
        false => path.is_file().then(|| Handle::from_path(path).ok())?,
    }
}

/// Refuses an output that is a folder or one of the inputs, under any name.
pub fn check_output(output: &Path, inputs: &[PathBuf]) -> anyhow::Result<()> {
    let name = output.display();
    ensure!(output != "-", "name a file to write; /dev/stdout is standard output");
    ensure!(!output.is_dir(), "{name} is a folder");
    let Some(file) = identity(output) else { return Ok(()) };
    let is_input = inputs.iter().filter_map(|input| identity(input)).any(|input| input == file);
    ensure!(!is_input, "{name} is an input, which is never overwritten");
    Ok(())
}

/// The same for the reports of one command. In `--csv *.pickle` the shell makes the first input the
/// report's name, so a report never replaces a trace.
pub fn check_reports<'a>(
    reports: impl IntoIterator<Item = &'a PathBuf>,
    inputs: &[PathBuf],
) -> anyhow::Result<()> {
    let mut taken = Vec::new();
    for report in reports {
        check_output(report, inputs)?;
        let name = report.display();
        let is_trace = || formats::read_trace(report).is_ok_and(|trace| !trace.ops.is_empty());
        ensure!(!(report.is_file() && is_trace()), "{name} is a trace, which no report replaces");
        let place = report.canonicalize().or_else(|_| std::path::absolute(report))?;
        ensure!(!taken.contains(&place), "two reports are both named {name}");
        taken.push(place);
    }
    Ok(())
}

pub fn write(path: &Path, contents: &[u8]) -> anyhow::Result<()> {
    // `/dev/stdout` may lead to a file that the shell is appending to.
    let is_stdout =
        identity(path).is_some_and(|file| Handle::stdout().is_ok_and(|out| out == file));
    let written = if is_stdout {
        std::io::stdout().write_all(contents)
    } else {
        write_atomically(path, contents)
    };
    written.with_context(|| path.display().to_string())
}

/// An output that was asked for and could not be written keeps a run from passing, and hides no failure.
/// Returns what to tell the user if it is not among the reasons.
pub fn unwritten(written: anyhow::Result<()>, judgement: &mut Judgement) -> Option<String> {
    let reason = format!("a file was not written: {:#}", written.err()?);
    judgement.doubt(&reason);
    (!judgement.reasons().contains(&reason)).then_some(reason)
}
