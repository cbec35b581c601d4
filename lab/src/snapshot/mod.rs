//! PyTorch's memory snapshots (R49-R58): what one says of one device, and the trace that this makes.

mod history;
mod ranges;
mod read;
mod reservations;
mod source;
mod start;
mod state_name;
mod write;

use allocheck_model::{Action, Address, Bytes, Policy, PoolId, Segment, Span, StreamId};
use strum::{EnumString, IntoStaticStr, VariantArray};

pub use source::Source;
pub(crate) use state_name::StateName;
pub use write::write;

use crate::job::{StackId, Stacks};

/// One device's part of a snapshot. Streams are numbered in the order of their handles, with the
/// default stream as 0, and private pools as they come.
#[derive(Clone, Debug, Default)]
pub struct Snapshot {
    /// The device.
    pub gpu: u32,
    /// Every device that has segments or a history.
    pub gpus: Vec<u32>,
    /// The settings, under the version that the layout suggests.
    pub policy: Policy,
    /// Why that is not the whole truth, if it is not.
    pub policy_note: Option<String>,
    /// The state at the end, in address order. An expandable segment is its mapped runs.
    pub segments: Vec<Segment>,
    /// The live and the pending blocks of those segments, in address order.
    pub tensors: Vec<Tensor>,
    /// The history, oldest first.
    pub entries: Vec<Entry>,
    /// The call stacks of both.
    pub stacks: Stacks,
    /// What it was made from, if allocheck wrote it.
    pub source: Option<Box<Source>>,
}

/// A block that is in use when the snapshot is taken.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tensor {
    /// The whole block.
    pub span: Span,
    /// What was asked for.
    pub requested: Bytes,
    /// Where that was.
    pub stack: StackId,
}

/// What an entry of the history records (R52).
#[derive(Clone, Copy, Debug, PartialEq, Eq, EnumString, IntoStaticStr, VariantArray)]
#[strum(serialize_all = "snake_case")]
#[allow(missing_docs, reason = "the names are PyTorch's")]
pub enum Event {
    Alloc,
    FreeRequested,
    FreeCompleted,
    SegmentAlloc,
    SegmentFree,
    SegmentMap,
    SegmentUnmap,
    Oom,
}

impl Event {
    /// The driver call that it stands for.
    pub fn action(self) -> Option<Action> {
        Some(match self {
            Event::SegmentAlloc => Action::SegmentAlloc,
            Event::SegmentFree => Action::SegmentFree,
            Event::SegmentMap => Action::SegmentMap,
            Event::SegmentUnmap => Action::SegmentUnmap,
            _ => return None,
        })
    }
}

/// One entry of the history.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Entry {
    /// What happened.
    pub event: Event,
    /// To which bytes. A block's size is the request; a failure's is the rounded request, and its
    /// address is the GPU's free bytes.
    pub span: Span,
    /// The block's own stream.
    pub stream: StreamId,
    /// Its owner, where the entry says (V11).
    pub pool: PoolId,
    /// Who called.
    pub stack: StackId,
}

/// A request that failed. The job may have caught the error and gone on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct OomEntry {
    /// Its index among the entries.
    pub index: usize,
    /// The rounded request.
    pub size: Bytes,
    /// What the GPU had free.
    pub device_free: Bytes,
    /// Whether a later request succeeded.
    pub survived: bool,
}

impl Snapshot {
    /// Its failures, oldest first.
    pub fn ooms(&self) -> impl Iterator<Item = OomEntry> {
        let last_success = self.entries.iter().rposition(|entry| entry.event == Event::Alloc);
        let ooms = self.entries.iter().enumerate().filter(|(_, entry)| entry.event == Event::Oom);
        ooms.map(move |(index, &Entry { span, .. })| OomEntry {
            index,
            size: span.size,
            device_free: Bytes(span.address.0),
            survived: last_success > Some(index),
        })
    }

    /// The block in use at an address, at the end.
    pub fn tensor_at(&self, address: Address) -> Option<&Tensor> {
        let index = self.tensors.binary_search_by_key(&address, |tensor| tensor.span.address);
        Some(&self.tensors[index.ok()?])
    }
}
