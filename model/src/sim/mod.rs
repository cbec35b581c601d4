//! A simulated GPU. It stores no contents, so a GPU of any size costs nothing.
//!
//! It answers as the real driver does, and it is adversarial where the real one may be: addresses
//! come back adjacent, descending or reused, calls are refused on demand, and a stream finishes only
//! when told to or waited for. It also watches: it logs each call and notes any misuse.

mod addresses;
mod driver;
mod faults;
mod heartbeat;
mod ledger;
mod pages;
mod script;
mod spec;
mod streams;
mod work;

use std::collections::{BTreeMap, BTreeSet};

pub use faults::{Call, Refusal};
pub use heartbeat::Heartbeat;
pub use ledger::{GpuUse, Holder, Ledger};
pub use spec::{AddressOrder, DeviceSpec};
pub use streams::{StreamOp, Streams};

use crate::{Address, Bytes, DriverCall, DriverError, Segment, Span, StreamId};
use addresses::AddressSpace;
use faults::Faults;
use pages::PageTable;
use script::Script;
use work::Work;

/// The simulated device.
#[derive(Debug)]
pub struct SimDevice {
    page: Bytes,
    ledger: Ledger,
    space: AddressSpace,
    regions: BTreeMap<Address, Region>,
    /// For each page that small allocations share, how many it holds.
    shared_pages: BTreeMap<Address, u32>,
    /// What is left of the newest such page.
    shared_room: Span,
    pages: PageTable,
    malloced: Bytes,
    streams: Streams,
    work: Work,
    faults: Faults,
    script: Script,
    seen: Seen,
    hides_stream_order: bool,
}

/// What the device saw during one op.
#[derive(Debug, Default)]
pub struct Seen {
    /// The calls that obtained, released or were refused memory.
    pub calls: Vec<DriverCall>,
    /// The first call that a correct allocator would not have made.
    pub misuse: Option<Misuse>,
    /// Whether a call was refused on purpose.
    pub injected: bool,
    count: u32,
    /// The events that were asked about or waited for, if a heartbeat is watched.
    events: BTreeSet<u64>,
}

/// A wrong use of the driver.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Misuse {
    /// The real driver would reject it.
    #[error("{0}")]
    Illegal(String),
    /// Pages went while a stream could still touch them.
    #[error("{0} was unmapped while {1} may still use it")]
    EarlyUnmap(Span, StreamId),
}

/// The payload of the panic that stops an allocator which calls the driver without end.
#[derive(Debug)]
pub struct EndlessCalls;

/// A range that the driver handed out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Region {
    /// Where it lies, as it was asked for.
    pub span: Span,
    /// Whether it is only addresses.
    pub reservation: bool,
}

impl SimDevice {
    /// A device on which the allocator holds nothing yet.
    pub fn new(spec: &DeviceSpec) -> SimDevice {
        SimDevice {
            page: spec.page,
            ledger: Ledger::new(spec),
            space: AddressSpace::new(spec.addresses, spec.page),
            regions: BTreeMap::new(),
            shared_pages: BTreeMap::new(),
            shared_room: Span::default(),
            pages: PageTable::default(),
            malloced: Bytes::ZERO,
            streams: Streams::new(spec.idle_streams),
            work: Work::default(),
            faults: Faults::default(),
            script: Script::new(spec.recorded_grants_only),
            seen: Seen::default(),
            hides_stream_order: false,
        }
    }

    /// Forgets what was seen, so that the next op starts a new log.
    #[inline]
    pub fn begin_op(&mut self) {
        self.seen.calls.clear();
        (self.seen.misuse, self.seen.injected, self.seen.count) = (None, false, 0);
        self.script.clear();
        if !self.seen.events.is_empty() {
            self.seen.events.clear();
        }
    }

    /// Whether a call has finished streams that a real driver would have left running.
    pub fn hides_stream_order(&self) -> bool {
        self.hides_stream_order
    }

    /// What was seen since [`begin_op`](Self::begin_op).
    pub fn seen(&self) -> &Seen {
        &self.seen
    }

    /// Makes the present op get a recording's addresses: those of its driver calls or, where these
    /// are not known, that of its block.
    pub fn follow(&mut self, calls: &[DriverCall], block: Option<Address>) {
        self.script.load(calls, block);
    }

    /// Refuses calls to come.
    pub fn refuse(&mut self, refusal: Refusal) {
        self.faults.add(refusal);
    }

    /// Drops the refusals that have not been used.
    pub fn stop_refusing(&mut self) {
        self.faults = Faults::default();
    }

    /// Who holds the GPU's memory.
    pub fn ledger(&self) -> &Ledger {
        &self.ledger
    }

    /// The same, for taking memory behind the allocator's back.
    pub fn ledger_mut(&mut self) -> &mut Ledger {
        &mut self.ledger
    }

    /// How far each stream has got.
    pub fn streams_mut(&mut self) -> &mut Streams {
        &mut self.streams
    }

    /// The bytes that the allocator has obtained and not returned, as it asked for them.
    pub fn held(&self) -> Bytes {
        self.malloced + self.pages.held()
    }

    /// Queues work on `stream` that touches `span`.
    #[inline]
    pub fn touch(&mut self, stream: StreamId, span: Span) {
        self.work.add(&mut self.streams, stream, span);
    }

    /// Another stream whose work on `span` may run after what `stream` queues next.
    #[inline]
    pub fn races_with(&mut self, stream: StreamId, span: Span) -> Option<StreamId> {
        self.work.unordered(&self.streams, Some(stream), span)
    }

    /// The driver's range that holds `address`.
    pub fn region_at(&self, address: Address) -> Option<Region> {
        let (_, region) = self.regions.range(..=address).next_back()?;
        (address < region.span.end()).then_some(*region)
    }

    /// Whether all of `span` is usable memory inside one of the driver's ranges.
    pub fn backs(&self, span: Span) -> bool {
        self.region_at(span.address).is_some_and(|region| {
            region.span.contains(span) && (!region.reservation || self.pages.usable(span))
        })
    }

    /// Whether any page has ever been mapped at two addresses.
    #[inline]
    pub fn has_aliases(&self) -> bool {
        self.pages.ever_aliased
    }

    /// The other addresses at which bytes of `span` are mapped.
    pub fn aliases(&self, span: Span) -> Vec<Span> {
        self.pages.aliases(span)
    }

    /// Hands the allocator a segment that it is to start with.
    pub fn preload(&mut self, segment: &Segment) -> Result<(), DriverError> {
        let Span { address, size } = segment.span;
        if size == Bytes::ZERO || !self.space.take_at(address, size) {
            return Err(DriverError::InvalidValue);
        }
        self.regions
            .insert(address, Region { span: segment.span, reservation: segment.expandable });
        if !segment.expandable {
            self.ledger.charge(size.up(self.page))?;
            self.malloced += size;
            return Ok(());
        }
        for run in segment.mapped_runs() {
            self.ledger.charge(run.span.size)?;
            self.pages.map_pooled(run.span);
        }
        Ok(())
    }
}
