//! Runs the binary in a folder of its own.

use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::Value;
use tempfile::TempDir;

pub struct Shell(TempDir);

pub struct Output {
    pub status: i32,
    pub stdout: String,
    pub stderr: String,
}

impl Shell {
    pub fn new() -> Shell {
        Shell(TempDir::new().unwrap())
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        std::fs::write(self.path(name), contents).unwrap();
    }

    pub fn command(&self, args: &[&str]) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_allocheck"));
        command.args(args).current_dir(self.0.path());
        command
    }

    pub fn run(&self, args: &[&str]) -> Output {
        let output = self.command(args).output().unwrap();
        let [stdout, stderr] =
            [output.stdout, output.stderr].map(|s| String::from_utf8(s).unwrap());
        Output { status: output.status.code().expect("no signal ends it"), stdout, stderr }
    }

    /// The JSON of a run that ends with `status`.
    #[track_caller]
    pub fn json(&self, status: i32, args: &[&str]) -> Value {
        let output = self.run(&[args, &["--json"]].concat());
        assert_eq!(output.status, status, "{args:?}\n{}{}", output.stdout, output.stderr);
        serde_json::from_str(&output.stdout).unwrap()
    }

    /// Asserts that a run is inconclusive, with this among its reasons.
    #[track_caller]
    pub fn doubts(&self, args: &[&str], reason: &str) -> Value {
        let report = self.json(2, args);
        let reasons = report["reasons"].to_string();
        assert!(
            report["verdict"] == "inconclusive" && reasons.contains(reason),
            "{args:?}: {reasons}"
        );
        report
    }

    /// Asserts that a run cannot do its job, and says why.
    #[track_caller]
    pub fn refuses(&self, args: &[&str], cause: &str) {
        let Output { status, stdout, stderr } = self.run(args);
        assert!(
            status == 2 && stdout.is_empty() && stderr.contains(cause),
            "{args:?}: {status}\n{stdout}{stderr}"
        );
    }
}

/// A path under `examples/`.
pub fn example(name: &str) -> String {
    format!("{}/../examples/{name}", env!("CARGO_MANIFEST_DIR"))
}

/// The files in a folder whose names end in `suffix`; there must be some.
pub fn files(folder: impl AsRef<Path>, suffix: &str) -> Vec<String> {
    let paths = folder.as_ref().read_dir().unwrap().map(|entry| entry.unwrap().path());
    let mut files: Vec<_> =
        paths.map(|path| path.display().to_string()).filter(|p| p.ends_with(suffix)).collect();
    assert!(!files.is_empty());
    files.sort();
    files
}

/// A folder of the full set of recordings, which tests that are marked ignored need.
pub fn full_data(folder: &str) -> PathBuf {
    Path::new(&std::env::var("ALLOCHECK_DATA").expect("ALLOCHECK_DATA names the recordings"))
        .join(folder)
}
