//! The claim about files.

use std::io::{Seek, Write};

use allocheck_harness::{Factory, replay};
use allocheck_impls::{Fast, Full};
use allocheck_model::Trace;
use allocheck_model::reference::model_of;
use tempfile::NamedTempFile;

use crate::{Verdict, annotated};

thread_local! {
    static FILE: NamedTempFile = NamedTempFile::new().expect("a temporary file can be made");
}

/// Reads bytes as the commands do: from a file, in whichever format its content shows.
fn read(bytes: &[u8]) -> Option<Trace> {
    FILE.with(|named| {
        let mut file = named.as_file();
        let written = file.rewind().and_then(|()| file.write_all(bytes));
        written.and_then(|()| file.set_len(bytes.len() as u64)).expect("the file can be written");
        allocheck_lab::formats::read_trace(named.path()).ok()
    })
}

/// A file is refused, or is a trace whose text reads back the same, and on which the fast allocator
/// equals the model. Under a peer's policy, which only the model has, the model passes every check.
pub fn parsers(bytes: &[u8]) -> Verdict {
    let Some(mut trace) = read(bytes) else { return Ok(()) };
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
    match replay(subject, &trace, &mut |_, _| {}).ok().and_then(|replay| replay.run.violation) {
        None => Ok(()),
        Some(violation) => Err(annotated(violation, &trace)),
    }
}
