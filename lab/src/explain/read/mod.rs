//! Reads whatever the user has, and recognizes it by content.

mod counters;
mod excerpts;
mod message;
mod smi;
mod squeeze;

use std::io;

use allocheck_model::sim::DeviceSpec;

pub(super) use counters::Counters;
pub use message::{Figures, Message, Wording};
pub(super) use smi::Smi;

use crate::formats::{self, ReadError};
use crate::input::{self, Input};
use crate::job::Job;
use crate::pickle;
use crate::snapshot::Snapshot;
use excerpts::Excerpts;
use squeeze::squeeze;

/// What marks the parts of a log that are worth reading. A message has the first three, so that one
/// survives wherever the line is wrapped.
const PHRASES: [&str; 9] = [
    "Tried to allocate",
    "of memory",
    "total capac",
    "Allocation on device",
    "Allocated memory",
    "Allocated Memory",
    "allocated_bytes",
    "memory.total",
    "used_gpu_memory",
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

impl Evidence {
    /// Takes in one file, and says whether it held anything of use. `gpu` picks a snapshot's device.
    pub fn read(&mut self, input: Input, gpu: Option<u32>) -> Result<bool, ReadError> {
        let (start, mut input) = input::peek(input)?;
        if pickle::is_pickle(&start) {
            let snapshot = Snapshot::read(&mut input, gpu)?;
            // A checksum comes last.
            io::copy(&mut input, &mut io::sink())?;
            check_sizes(&snapshot)?;
            return self.keep(Record::Snapshot(snapshot));
        }
        formats::refuse_archive(&start)?;
        let (start, mut text) = input::peek(input::with_line_feeds(input::as_text(input))?)?;
        if formats::begins_trace(&String::from_utf8_lossy(&start)) {
            return self.keep(Record::Trace(formats::read_input(text, gpu)?));
        }
        let Excerpts { passages, counts } = Excerpts::of(&mut text, &PHRASES)?;
        let (mut found, mut messages, mut fault) = (false, Vec::new(), None);
        for passage in passages {
            let squeezed = squeeze(&passage);
            let counters = Counters::last_in(&squeezed);
            messages.extend(Message::all_in(&squeezed));
            let tables = self.smi.read(&passage).map_err(|error| fault = Some(error));
            found |= tables == Ok(true) || counters.is_some();
            self.counters = counters.or(self.counters);
        }
        // In a log, lines that only look like a table must not hide the message.
        if let Some(error) = fault.filter(|_| messages.is_empty()) {
            return Err(error);
        }
        if !messages.is_empty() {
            self.message_count += counts[0].max(messages.len() as u64);
            self.messages.extend(messages);
            found = true;
        }
        Ok(found)
    }

    fn keep(&mut self, record: Record) -> Result<bool, ReadError> {
        match self.record.replace(record) {
            None => Ok(true),
            Some(_) => Err(ReadError::Content("give one snapshot or trace at a time".into())),
        }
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
