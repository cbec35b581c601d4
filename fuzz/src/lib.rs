//! The claims that the fuzz targets make. Each takes one input, and says what is wrong if it fails.
//!
//! Under cargo-fuzz a target is a libFuzzer program. Under plain cargo it takes files, such as a
//! crash file, and prints the shrunk trace of the first that fails.

mod cases;
mod files;

use std::process::ExitCode;

use arbitrary::{Arbitrary, Unstructured};

pub use cases::{lockstep, planted, refusals};
pub use files::parsers;

/// A failure is a trace whose comments say what broke.
pub type Verdict = Result<(), String>;

/// Makes a program of a claim.
#[macro_export]
macro_rules! target {
    ($claim:path) => {
        #[cfg(fuzzing)]
        libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
            if let Err(failure) = $crate::judge($claim, bytes) {
                panic!("\n{failure}");
            }
        });

        #[cfg(not(fuzzing))]
        fn main() -> std::process::ExitCode {
            $crate::judge_files(|bytes| $crate::judge($claim, bytes))
        }
    };
}

/// Tries a claim on the input that a fuzzer's bytes spell.
pub fn judge<'a, T: Arbitrary<'a>>(claim: fn(T) -> Verdict, bytes: &'a [u8]) -> Verdict {
    T::arbitrary_take_rest(Unstructured::new(bytes)).map_or(Ok(()), claim)
}

/// Tries a claim on each file of the command line. The exit status is as `allocheck`'s.
pub fn judge_files(judge: impl Fn(&[u8]) -> Verdict) -> ExitCode {
    if std::env::args_os().len() < 2 {
        eprintln!("name the files to try; to fuzz, use `cargo fuzz run`");
        return ExitCode::from(2);
    }
    for path in std::env::args_os().skip(1) {
        match std::fs::read(&path).map(|bytes| judge(&bytes)) {
            Ok(Ok(())) => eprintln!("{}: passes", path.display()),
            Ok(Err(failure)) => {
                print!("{failure}");
                return ExitCode::FAILURE;
            }
            Err(error) => {
                eprintln!("{}: {error}", path.display());
                return ExitCode::from(2);
            }
        }
    }
    ExitCode::SUCCESS
}

/// A trace under a comment.
fn annotated(comment: impl std::fmt::Display, trace: &allocheck_model::Trace) -> String {
    let comment: String = comment.to_string().lines().map(|line| format!("# {line}\n")).collect();
    format!("{comment}{trace}")
}
