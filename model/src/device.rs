//! The driver, as an allocator sees it.

use std::fmt;

use serde::{Deserialize, Serialize};
use strum::{Display, EnumString, VariantNames};

use crate::{Address, Bytes, Span, StreamId};

/// A GPU's memory and streams. Any call may be refused, and a refused call changes nothing.
pub trait Device {
    /// `cudaMalloc`.
    fn malloc(&mut self, size: Bytes) -> Result<Address, DriverError>;
    /// `cudaFree`, which first waits for every stream.
    fn free(&mut self, address: Address) -> Result<(), DriverError>;

    /// Reserves addresses with no memory behind them.
    fn reserve(&mut self, size: Bytes) -> Result<Address, DriverError>;
    /// Gives back a whole reservation in which nothing is mapped.
    fn unreserve(&mut self, span: Span) -> Result<(), DriverError>;
    /// Backs part of a reservation with new pages of size `page`, ready to use: all or none.
    fn map(&mut self, span: Span, page: Bytes) -> Result<(), DriverError>;
    /// Returns the pages in `span` to the driver. It waits for no stream.
    fn unmap(&mut self, span: Span) -> Result<(), DriverError>;

    /// Marks the work queued on `stream` so far.
    fn record_event(&mut self, stream: StreamId) -> Result<Event, DriverError>;
    /// Whether the marked work has finished.
    fn event_finished(&mut self, event: Event) -> Result<bool, DriverError>;
    /// Blocks until the marked work has finished.
    fn wait_event(&mut self, event: Event) -> Result<(), DriverError>;
    /// Says that an event will not be used again.
    fn drop_event(&mut self, _event: Event) {}
    /// Makes later work on `stream` run after the marked work, without blocking.
    fn stream_wait_event(&mut self, stream: StreamId, event: Event) -> Result<(), DriverError>;
    /// Blocks until all work queued on `stream` has finished.
    fn wait_stream(&mut self, stream: StreamId) -> Result<(), DriverError>;
    /// Whether all work queued on `stream` has finished.
    fn stream_finished(&mut self, stream: StreamId) -> Result<bool, DriverError>;
    /// Blocks until all work on every stream has finished.
    fn wait_all(&mut self) -> Result<(), DriverError>;

    /// The figures of an out-of-memory message.
    fn memory_info(&mut self) -> MemoryInfo;

    /// Where a recording put the block that is being asked for. A model may settle by it a choice
    /// that its rules leave open.
    fn recorded_address(&self) -> Option<Address> {
        None
    }

    /// Makes the next call for memory or addresses give this address, or be refused if there is none.
    /// It is how a simulated device is kept in step with a real one.
    fn dictate(&mut self, _answer: Option<Address>) {}

    /// Takes note of what a CUDA shim has seen in a call.
    fn report(&mut self, _report: ShimReport) {}

    /// Whether `span` is known to be usable memory.
    fn is_mapped(&mut self, _span: Span) -> bool {
        false
    }

    /// The separate steps of [`map`](Self::map), where the device offers them.
    fn page_handles(&mut self) -> Option<&mut dyn PageHandles> {
        None
    }
}

/// What a CUDA shim sees that no call of a [`Device`] can say.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ShimReport {
    /// The real driver would reject this call.
    Illegal(&'static str),
    /// A stream-ordered free is made as a plain one, which waits for every stream.
    AsyncFree,
}

/// Physical memory by handle, for an allocator that moves pages or maps them twice.
pub trait PageHandles {
    /// `cuMemCreate`.
    fn create(&mut self, size: Bytes) -> Result<PageHandle, DriverError>;
    /// `cuMemRelease`. The memory goes once it is no longer mapped.
    fn release(&mut self, handle: PageHandle) -> Result<(), DriverError>;
    /// `cuMemMap`. [`Device::unmap`] undoes it.
    fn map_handle(&mut self, span: Span, handle: PageHandle) -> Result<(), DriverError>;
    /// `cuMemSetAccess`, which makes mapped pages usable.
    fn set_access(&mut self, span: Span) -> Result<(), DriverError>;
}

/// A point in a stream's work. Only the device that made it knows what the number means.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Event(pub u64);

/// Physical pages.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct PageHandle(pub u64);

/// A refused call. The values are the CUDA driver's codes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error, Serialize, Deserialize)]
pub enum DriverError {
    /// The arguments are wrong.
    #[error("CUDA_ERROR_INVALID_VALUE")]
    InvalidValue = 1,
    /// There is no room.
    #[error("CUDA_ERROR_OUT_OF_MEMORY")]
    OutOfMemory = 2,
    /// The driver cannot do that.
    #[error("CUDA_ERROR_NOT_SUPPORTED")]
    NotSupported = 801,
    /// Anything else.
    #[error("CUDA_ERROR_UNKNOWN")]
    Unknown = 999,
}

/// What the driver and NVML report of a GPU.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct MemoryInfo {
    /// The GPU's index.
    pub gpu: u32,
    /// Its memory, less the driver's reserve.
    pub total: Bytes,
    /// What nobody holds.
    pub free: Bytes,
    /// Who holds the rest.
    pub processes: Vec<ProcessUse>,
}

/// One row of NVML's process list.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ProcessUse {
    /// The process, or `None` for this one.
    pub pid: Option<u32>,
    /// What it is charged for.
    pub used: Bytes,
}

/// What a driver call did. The first four are the actions of PyTorch's snapshots (R52).
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Display,
    EnumString,
    VariantNames,
    Serialize,
    Deserialize,
)]
#[strum(serialize_all = "snake_case", ascii_case_insensitive)]
#[serde(rename_all = "snake_case")]
pub enum Action {
    /// A `cudaMalloc`.
    SegmentAlloc,
    /// A `cudaFree`.
    SegmentFree,
    /// Pages became usable.
    SegmentMap,
    /// Pages were unmapped.
    SegmentUnmap,
    /// Addresses were reserved.
    Reserve,
    /// A reservation was given back.
    Unreserve,
    /// A call for memory or addresses was refused. Only a `cudaMalloc` leaves its size.
    Refused,
}

impl Action {
    /// Whether recordings and snapshots show it (R53).
    pub fn is_recorded(self) -> bool {
        self <= Action::SegmentUnmap
    }

    /// Whether it obtained memory.
    pub fn grows(self) -> bool {
        matches!(self, Action::SegmentAlloc | Action::SegmentMap)
    }

    /// Whether it gave memory or addresses back.
    pub fn releases(self) -> bool {
        matches!(self, Action::SegmentFree | Action::SegmentUnmap | Action::Unreserve)
    }
}

/// One entry in the log of an op's driver calls.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct DriverCall {
    /// What happened.
    pub action: Action,
    /// To which bytes.
    pub span: Span,
}

impl DriverCall {
    /// Appends to a log. Pages that are unmapped one by one make one entry, as in a snapshot.
    pub fn log(calls: &mut Vec<DriverCall>, action: Action, span: Span) {
        match calls.last_mut() {
            Some(last)
                if [last.action, action] == [Action::SegmentUnmap; 2]
                    && last.span.end() == span.address =>
            {
                last.span.size += span.size;
            }
            _ => calls.push(DriverCall { action, span }),
        }
    }

    /// A list of calls on one line.
    pub fn list(calls: &[DriverCall]) -> String {
        match calls {
            [] => "none".to_owned(),
            _ => calls.iter().map(DriverCall::to_string).collect::<Vec<_>>().join(", "),
        }
    }
}

impl fmt::Display for DriverCall {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self.action {
            Action::Refused if self.span.size == Bytes::ZERO => write!(f, "refused"),
            Action::SegmentFree if self.span.size == Bytes::ZERO => {
                write!(f, "segment_free at {}", self.span.address)
            }
            Action::Refused => write!(f, "refused {}", self.span.size),
            action => write!(f, "{action} {}", self.span),
        }
    }
}
