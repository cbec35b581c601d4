//! The committed seeds pass, and a crash file becomes a shrunk trace.

use std::path::{Path, PathBuf};
use std::process::Command;

use allocheck_harness::{Check, Subject};
use allocheck_model::Trace;
use allocheck_planted::Bug;

fn seeds(folder: &str) -> Vec<PathBuf> {
    let entries = Path::new(env!("CARGO_MANIFEST_DIR")).join("seeds").join(folder).read_dir();
    let mut paths: Vec<_> = entries.unwrap().map(|entry| entry.unwrap().path()).collect();
    paths.sort();
    paths
}

#[test]
fn every_seed_passes() {
    for (program, folder) in [
        (env!("CARGO_BIN_EXE_lockstep"), "tapes"),
        (env!("CARGO_BIN_EXE_refusals"), "tapes"),
        (env!("CARGO_BIN_EXE_planted"), "tapes"),
        (env!("CARGO_BIN_EXE_parsers"), "files"),
    ] {
        let output = Command::new(program).args(seeds(folder)).output().unwrap();
        assert!(output.status.success(), "{program}: {output:?}");
    }
}

#[test]
fn every_file_seed_is_a_trace() {
    for path in seeds("files") {
        assert!(!allocheck_lab::formats::read_trace(&path).unwrap().ops.is_empty(), "{path:?}");
    }
}

#[test]
fn a_crash_file_becomes_a_shrunk_trace() {
    let bug = Bug::ReservedNotLowered;
    let mut command = Command::new(env!("CARGO_BIN_EXE_planted"));
    let output = command.env("PLANTED_BUG", bug.to_string()).args(seeds("tapes")).output().unwrap();
    assert_eq!(output.status.code(), Some(1));
    let trace: Trace = String::from_utf8(output.stdout).unwrap().parse().unwrap();
    let violation = bug.subject().replay(&trace).unwrap().run.violation.unwrap();
    assert_eq!((violation.check, trace.ops.len()), (Check::Recount, 1));
}
