//! The claim about files.

use std::io::{Seek, Write};
use std::path::Path;

use allocheck_harness::{Factory, replay};
use allocheck_impls::{Fast, Full};
use allocheck_lab::explain::{Cause, Evidence, Explanation};
use allocheck_lab::{formats, input};
use allocheck_model::Trace;
use allocheck_model::reference::model_of;
use tempfile::NamedTempFile;

use crate::{Verdict, annotated};

thread_local! {
    static FILE: NamedTempFile = NamedTempFile::new().expect("a temporary file can be made");
}

/// Reads bytes as the commands do: from a file, in whichever format its content shows.
fn read<T>(bytes: &[u8], reader: fn(&Path) -> Option<T>) -> Option<T> {
    FILE.with(|named| {
        let mut file = named.as_file();
        let written = file.rewind().and_then(|()| file.write_all(bytes));
        written.and_then(|()| file.set_len(bytes.len() as u64)).expect("the file can be written");
        reader(named.path())
    })
}

fn explanation(path: &Path) -> Option<Explanation> {
    let mut evidence = Evidence::default();
    evidence.read(input::open(path).ok()?, None).ok().filter(|reading| reading.is_of_use)?;
    Explanation::of(evidence, None).ok()
}

/// A file that is no trace is refused by `explain` too, or gets at most three causes.
fn is_explained(bytes: &[u8]) -> Verdict {
    let Some(explanation) = read(bytes, explanation) else { return Ok(()) };
    match explanation.verdict.causes().filter(|cause| *cause != Cause::Undetermined).count() {
        ..=3 => Ok(()),
        count => Err(format!("# it gets {count} causes\n")),
    }
}

/// A file is refused, explained, or a trace whose text reads back the same, and on which the fast allocator
/// equals the model. Under a peer's policy, which only the model has, the model passes every check.
pub fn parsers(bytes: &[u8]) -> Verdict {
    let Some(mut trace) = read(bytes, |path| formats::read_trace(path).ok()) else {
        return is_explained(bytes);
    };
    let text = trace.to_string();
    match text.parse::<Trace>() {
        Ok(again) if again.to_string() == text => {}
        Ok(again) => return Err(annotated(format!("it reads back as\n{again}"), &trace)),
        Err(error) => return Err(annotated(format!("it does not read back: {error}"), &trace)),
    }
    let subject: &Factory = match trace.setup.policy.get_or_insert_default().family().is_peer() {
        true => &|setup, _| model_of(setup),
        false => &|setup, _| Box::new(Fast::<Full>::new(setup)),
    };
    match replay(subject, &trace, &mut ()).ok().and_then(|replay| replay.run.violation) {
        None => Ok(()),
        Some(violation) => Err(annotated(violation, &trace)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_log_seed_reaches_each_of_explains_readers() {
        let seed = include_bytes!("../seeds/logs/failure.log");
        let account = read(seed, explanation).unwrap().account;
        assert!(account.rounding.is_some() && account.driver_reserve.is_some());
        assert_eq!(account.others[0].pid, Some(9));
        assert_eq!(parsers(seed), Ok(()));
    }
}
