//! Traces: a setup, a list of ops, and what is expected of them.
//!
//! Any subset of a trace's ops is still a trace. An op that does not apply, such as the free of a
//! block that was never allocated, is skipped.

mod expect;
mod late;
mod parse;
mod print;
mod resolve;
mod what_if;
mod words;

use serde::{Deserialize, Serialize};

pub use expect::{Expect, Expectation};
pub use parse::{Parser, TraceError};
pub use resolve::{DeviceChange, NewBlock, PoolCalls, Pools, Resolver, Routing, Slot, Step};
pub use what_if::PACKED_PAGE;

use crate::policy::Policy;
use crate::sim::{DeviceSpec, Holder, Refusal, StreamOp};
use crate::{
    AllocId, Block, BlockState, Bytes, Contract, Home, PoolId, PoolOptions, Request, Segment, Span,
    StreamId,
};

/// The newest version of the text format.
pub const FORMAT_VERSION: u32 = 1;

/// One step of a trace.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Op {
    /// Asks for a block.
    Alloc {
        /// What later ops call it.
        id: AllocId,
        /// What is asked for.
        request: Request,
        /// A private pool to open for this one request, or the default to leave routings alone.
        pool: PoolId,
    },
    /// Frees a block.
    Free(AllocId),
    /// Uses a block on another stream until it is freed: `record_stream`.
    Use(AllocId, StreamId),
    /// Lets a stream finish, or holds it.
    Stream(StreamOp, StreamId),
    /// `empty_cache()`, or the sweep of one released pool that ends a `MemPool`.
    EmptyCache(Option<PoolId>),
    /// Makes a `MemPool` object.
    Pool(PoolId, PoolOptions),
    /// Routes all allocations to a pool until it is left: `use_mem_pool`.
    Enter(PoolId),
    /// Starts to capture a graph on a stream. The graph holds the pool until it is released.
    Capture(PoolId, StreamId),
    /// Ends a capture or a `use_mem_pool`.
    Leave(PoolId),
    /// Destroys a graph or a `MemPool` object.
    Release(PoolId),
    /// Makes the driver refuse calls.
    Refuse(Refusal),
    /// Makes someone other than the allocator hold this much memory.
    Claim(Holder, Bytes),
    /// Applies a settings string at run time.
    Configure(Box<str>),
}

impl Op {
    /// A request outside any pool.
    pub fn alloc(id: AllocId, size: Bytes, stream: StreamId) -> Op {
        Op::Alloc { id, request: Request::new(size, stream), pool: PoolId::DEFAULT }
    }

    /// The allocation that the op makes or names.
    pub fn id(&self) -> Option<AllocId> {
        match self {
            Op::Alloc { id, .. } | Op::Free(id) | Op::Use(id, _) => Some(*id),
            _ => None,
        }
    }

    /// The same, to be changed.
    pub fn id_mut(&mut self) -> Option<&mut AllocId> {
        match self {
            Op::Alloc { id, .. } | Op::Free(id) | Op::Use(id, _) => Some(id),
            _ => None,
        }
    }

    /// The stream that the op names.
    pub fn stream_mut(&mut self) -> Option<&mut StreamId> {
        match self {
            Op::Alloc { request, .. } => Some(&mut request.stream),
            Op::Use(_, stream) | Op::Stream(_, stream) | Op::Capture(_, stream) => Some(stream),
            _ => None,
        }
    }
}

/// Everything that is settled before the first op.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Setup {
    /// The policy that the allocator follows, if any is claimed.
    pub policy: Option<Policy>,
    /// The most that the process may reserve. It overrides a fraction in the settings.
    pub limit: Option<Bytes>,
    /// What the subject is spared.
    pub contract: Contract,
    /// The device.
    pub device: DeviceSpec,
    /// What the allocator already holds.
    pub start: Vec<StartSegment>,
}

impl Setup {
    /// The default device under `policy`.
    pub fn under(policy: Policy) -> Setup {
        Setup { policy: Some(policy), ..Setup::default() }
    }

    /// The limit in force: the one given, or the settings' fraction of the device.
    pub fn effective_limit(&self) -> Option<Bytes> {
        self.limit.or_else(|| {
            let policy = self.policy.as_ref()?;
            let share = policy.settings().memory_fraction? * self.device.total().0 as f64;
            Some(Bytes(
                if policy.family().rules().rounds_limit { share.round() } else { share } as u64
            ))
        })
    }
}

/// A segment that exists before the first op (R55). It has no pending blocks.
#[derive(Clone, Debug, PartialEq)]
pub struct StartSegment {
    /// Its layout. An expandable one is the whole reservation.
    pub segment: Segment,
    /// The id and the requested size of each live block, in address order.
    pub live: Vec<(AllocId, Bytes)>,
}

impl StartSegment {
    /// The requests that its live blocks answered.
    pub fn requests(&self) -> impl Iterator<Item = Op> {
        let Home { owner, stream, .. } = self.segment.home;
        let request = move |size| Request::new(size, stream);
        self.live.iter().map(move |&(id, size)| Op::Alloc {
            id,
            request: request(size),
            pool: owner,
        })
    }

    /// Says what is wrong with it, if no caching allocator could hold it.
    pub fn validate(&self) -> Result<(), String> {
        let Segment { span, expandable, ref blocks, .. } = self.segment;
        let live = blocks.iter().filter(|block| block.state == BlockState::Live);
        let page = Bytes::mib(2);
        let is_pages =
            |span: Span| span.address.is_aligned(page) && span.size.down(page) == span.size;
        let is_sound = |block: &Block| match block.state {
            BlockState::Unmapped => expandable && is_pages(block.span),
            BlockState::Pending => false,
            BlockState::Live | BlockState::Free => block.span.size.0.is_multiple_of(512),
        };
        let fault = if span.size < page || span.size > DeviceSpec::LARGEST * 2 {
            "has a size that no segment has"
        } else if !blocks.iter().all(is_sound) || expandable && !is_pages(span) {
            "has a block that is not a multiple of 512 bytes, or a gap that is not whole pages"
        } else if self.segment.bytes(BlockState::Unmapped) == span.size {
            "has nothing mapped"
        } else if live.clone().count() != self.live.len()
            || live.zip(&self.live).any(|(b, (_, size))| !(1..=b.span.size.0).contains(&size.0))
        {
            "has a live block that does not hold its request"
        } else {
            return Ok(());
        };
        Err(format!("the segment at {} {fault}", span.address))
    }
}

/// A sequence of ops, with all that is needed to run it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Trace {
    /// The state before the first op.
    pub setup: Setup,
    /// The ops.
    pub ops: Vec<Op>,
    /// What should hold along the way, in the order of the ops.
    pub expectations: Vec<Expectation>,
    /// The line of each op in its file, or nothing if it came from none.
    pub lines: Vec<u32>,
    /// The name of each allocation by id, or nothing if they have none.
    pub names: Vec<Box<str>>,
    /// What had to be guessed when it was recorded. With any, a mismatch is not a failure.
    pub inferred: Vec<String>,
    /// Whether the recording states neither its capacity nor its limit.
    pub room_is_assumed: bool,
}

impl Trace {
    /// A trace with no expectations.
    pub fn new(setup: Setup, ops: Vec<Op>) -> Trace {
        Trace { setup, ops, ..Trace::default() }
    }

    /// Puts ops before the first. They come from no line.
    pub fn prepend(&mut self, first: Vec<Op>) {
        if !self.lines.is_empty() {
            self.lines.splice(..0, first.iter().map(|_| 0));
        }
        self.expectations.iter_mut().for_each(|expectation| expectation.after += first.len());
        self.ops.splice(..0, first);
    }

    /// Appends an op that was read from `line`.
    pub fn push(&mut self, op: Op, line: u32) {
        self.ops.push(op);
        self.lines.push(line);
    }

    /// Appends what should hold after the ops so far.
    pub fn expect(&mut self, what: Expect, line: u32) {
        self.expectations.push(Expectation { after: self.ops.len(), line, what });
    }
}

/// A setup travels as a trace with no ops.
impl Serialize for Setup {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        Trace::new(self.clone(), Vec::new()).serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Setup {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Setup, D::Error> {
        Trace::deserialize(deserializer).map(|trace| trace.setup)
    }
}

/// A trace travels as its text.
impl Serialize for Trace {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for Trace {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Trace, D::Error> {
        String::deserialize(deserializer)?.parse().map_err(serde::de::Error::custom)
    }
}
