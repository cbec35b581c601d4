//! What `nvidia-smi` prints, alone or inside a log.

mod boxed;
mod query;

use allocheck_model::{Bytes, ProcessUse};

pub use query::why_unusable;

use crate::error::ReadError;

/// One GPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Card {
    pub index: u32,
    pub total: Bytes,
    /// The driver's reserve.
    pub reserve: Option<Bytes>,
    pub used: Option<Bytes>,
    pub free: Option<Bytes>,
}

/// What one process holds of one GPU.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Process {
    /// The GPU's index, which only the boxed table gives.
    pub gpu: Option<u32>,
    pub holds: ProcessUse,
}

/// What `nvidia-smi` showed.
#[derive(Clone, Debug, Default)]
pub struct Smi {
    pub cards: Vec<Card>,
    pub processes: Option<Vec<Process>>,
}

impl Smi {
    /// Takes in the tables of a text, and says whether it has any. A later one replaces an earlier.
    pub fn read(&mut self, text: &str, notes: &mut Vec<String>) -> Result<bool, ReadError> {
        let mut found = false;
        for table in boxed::tables(text).chain(query::tables(text, notes)?) {
            found |= !table.cards.is_empty() || table.processes.is_some();
            if !table.cards.is_empty() {
                self.cards = table.cards;
            }
            self.processes = table.processes.or(self.processes.take());
        }
        Ok(found)
    }
}
