//! Reads whatever the user has, and recognizes it by content.

mod counters;
mod excerpts;
mod message;
mod smi;
mod squeeze;

use allocheck_model::sim::DeviceSpec;

pub(super) use counters::Counters;
pub(super) use message::CONVOLUTIONS;
pub use message::{Figures, Message, Wording};
pub(super) use smi::{Card, Smi};

use crate::content::Content;
use crate::error::ReadError;
use crate::formats;
use crate::input::Input;
use crate::job::Job;
use crate::snapshot::Snapshot;
use excerpts::Excerpts;
use squeeze::squeeze;

/// What marks the parts of a log that are worth reading. A message has the first three, so that one
/// survives wherever the line is wrapped.
const PHRASES: [&str; 10] = [
    "Tried to allocate",
    "of memory",
    "total capac",
    "Allocation on device",
    "Allocated memory",
    "Allocated Memory",
    "allocated_bytes",
    "memory.total",
    "used_gpu_memory",
    "NVIDIA-SMI",
];

/// A record of the allocator's own.
pub(super) enum Record {
    Snapshot(Snapshot),
    Trace(Job),
}

/// All that has been read about one failure.
#[derive(Default)]
pub struct Evidence {
    /// The messages that were kept, in order.
    pub(super) messages: Vec<Message>,
    /// How many there were.
    pub(super) message_count: u64,
    pub(super) counters: Option<Counters>,
    pub(super) smi: Smi,
    pub(super) record: Option<Record>,
}

/// What came of one file.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Reading {
    /// Whether it held anything of use.
    pub is_of_use: bool,
    /// What of it could not be used, and why.
    pub notes: Vec<String>,
}

impl Evidence {
    /// Takes in one file. `gpu` picks a snapshot's device.
    pub fn read(&mut self, input: Input, gpu: Option<u32>) -> Result<Reading, ReadError> {
        let record = match Content::of(input)? {
            Content::Pickle(input) => {
                let snapshot = Snapshot::read(input, gpu)?;
                check_sizes(&snapshot)?;
                Record::Snapshot(snapshot)
            }
            Content::Text { start, text } if formats::begins_trace(&start) => {
                Record::Trace(formats::read_text(&start, text, gpu)?)
            }
            Content::Text { start, text } => return self.read_log(&start, text),
        };
        match self.record.replace(record) {
            None => Ok(Reading { is_of_use: true, notes: Vec::new() }),
            Some(_) => Err(ReadError::Content("give one snapshot or trace at a time".into())),
        }
    }

    fn read_log(&mut self, start: &str, mut text: Input) -> Result<Reading, ReadError> {
        let Excerpts { passages, counts, cut } = Excerpts::of(&mut text, &PHRASES)?;
        let (mut is_of_use, mut notes) = (false, Vec::new());
        let (mut messages, mut fault) = (Vec::new(), None);
        for passage in passages {
            let squeezed = squeeze(&passage);
            let counters = Counters::last_in(&squeezed);
            messages.extend(Message::all_in(&squeezed));
            let tables = self.smi.read(&passage, &mut notes).map_err(|error| fault = Some(error));
            is_of_use |= tables == Ok(true) || counters.is_some();
            self.counters = counters.or(self.counters);
        }
        match fault {
            Some(error) if messages.is_empty() => return Err(error),
            // In a log, lines that only look like a table must not hide the message.
            Some(error) => {
                notes.push(format!("a table of nvidia-smi is left out, for its {error}"))
            }
            None => {}
        }
        if !messages.is_empty() {
            self.message_count += counts[0].max(messages.len() as u64);
            self.messages.extend(messages);
            is_of_use = true;
        }
        notes.extend(cut.map(|error| format!("{error}, and is read as far as it goes")));
        notes.extend(smi::why_unusable(start).filter(|_| !is_of_use).map(str::to_owned));
        notes.dedup();
        Ok(Reading { is_of_use, notes })
    }
}

/// The message that a recording holds as an answer.
pub(super) fn message_in(text: &str) -> Option<Message> {
    Message::all_in(&squeeze(text)).pop()
}

/// The account adds these sizes up and subtracts them.
fn check_sizes(Snapshot { segments, .. }: &Snapshot) -> Result<(), ReadError> {
    let mut reserved = 0;
    for segment in segments {
        let blocks: u128 = segment.blocks.iter().map(|block| u128::from(block.span.size.0)).sum();
        reserved += segment.span.size.0;
        if blocks > segment.span.size.0.into() || reserved > DeviceSpec::LARGEST.0 {
            let address = segment.span.address;
            return Err(ReadError::Content(format!("the segment at {address} does not add up")));
        }
    }
    Ok(())
}
