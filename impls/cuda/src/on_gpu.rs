//! Any allocator, moved onto a real GPU.

use std::panic::resume_unwind;

use allocheck_model::policy::Settings;
use allocheck_model::{
    Address, AllocError, Allocation, Allocator, Bytes, Counters, Device, DriverError, Event,
    Features, MemoryStats, PageHandle, PoolId, PoolOp, Request, Segment, Span, StreamId,
};
use rustc_hash::FxHashMap;

use crate::mirror::Mirror;
use crate::{Corruption, CudaDevice, NoGpu, Patterns};

/// A GPU that is ready for cases, one after another.
#[derive(Debug)]
pub struct Card {
    pub(crate) patterns: Patterns,
    pub(crate) device: CudaDevice,
    /// The real event and its stream, for each simulated one.
    pub(crate) events: FxHashMap<u64, (StreamId, Event)>,
    pub(crate) handles: FxHashMap<PageHandle, PageHandle>,
    /// The first error of a call that should have succeeded.
    error: Option<DriverError>,
}

impl Card {
    /// The GPU with this index.
    pub fn open(gpu: u32) -> Result<Card, NoGpu> {
        let mut device = CudaDevice::open(gpu)?;
        let patterns =
            Patterns::new(&mut device).map_err(|error| NoGpu::Refused(gpu, error.to_string()))?;
        Ok(Card {
            patterns,
            device,
            events: FxHashMap::default(),
            handles: FxHashMap::default(),
            error: None,
        })
    }

    pub(crate) fn note(&mut self, result: Result<(), DriverError>) {
        self.error = self.error.or(result.err());
    }

    pub(crate) fn with_all_work_done(
        &mut self,
        call: impl FnOnce(&mut Card) -> Result<(), DriverError>,
    ) {
        let result = self.patterns.run_all(&mut self.device).and_then(|()| call(self));
        self.note(result);
    }
}

/// What only the GPU can tell of an allocator.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GpuFault {
    /// A block does not hold what was written to it.
    Corruption(Corruption),
    /// A block is memory that the driver gave it behind the device's back, so nothing can be judged.
    OwnDriver,
}

/// An allocator whose driver calls go to a GPU too, and whose blocks are filled and read back there.
pub struct OnGpu {
    inner: Box<dyn Allocator>,
    /// Only missing while it is dropped.
    card: Option<Card>,
    /// Each live block's bytes, its word, and the streams that use it.
    blocks: FxHashMap<Address, (Span, u32, Vec<StreamId>)>,
    /// The pools that are capturing a graph, in which no use really runs.
    captures: Vec<PoolId>,
    report: fn(GpuFault) -> !,
    done: Box<dyn FnMut(Card)>,
}

impl OnGpu {
    /// `new` makes the allocator. `report` must unwind. `done` gets the GPU back, with nothing held on it.
    pub fn new(
        mut card: Card,
        device: &mut dyn Device,
        new: impl FnOnce(&mut dyn Device) -> Box<dyn Allocator>,
        report: fn(GpuFault) -> !,
        done: impl FnMut(Card) + 'static,
    ) -> OnGpu {
        let inner = new(&mut Mirror { card: &mut card, simulated: device });
        OnGpu {
            inner,
            card: Some(card),
            blocks: FxHashMap::default(),
            captures: Vec::new(),
            report,
            done: Box::new(done),
        }
    }

    fn card(&mut self) -> &mut Card {
        self.card.as_mut().expect("it is there until the drop")
    }

    fn call<T>(
        &mut self,
        simulated: &mut dyn Device,
        call: impl FnOnce(&mut dyn Allocator, &mut dyn Device) -> T,
    ) -> T {
        let card = self.card.as_mut().expect("it is there until the drop");
        let result = call(&mut *self.inner, &mut Mirror { card, simulated });
        self.raise_faults();
        result
    }

    fn raise_faults(&mut self) {
        if let Some(corruption) = self.card().patterns.corruption.take() {
            (self.report)(GpuFault::Corruption(corruption));
        }
        if let Some(error) = self.card().error.take() {
            resume_unwind(Box::new(format!(
                "the GPU failed a call that the simulated device took: {error}"
            )));
        }
    }
}

impl Allocator for OnGpu {
    fn alloc(
        &mut self,
        device: &mut dyn Device,
        request: Request,
    ) -> Result<Allocation, AllocError> {
        let block = self.call(device, |inner, device| inner.alloc(device, request))?;
        let span = Span::new(block.address, request.size);
        // A write outside mapped memory would end the context. The checks report such a block themselves.
        let is_writable = self.features().own_memory || device.is_mapped(span);
        if span.size > Bytes::ZERO && !is_writable && self.card().device.is_anothers(span.address) {
            (self.report)(GpuFault::OwnDriver);
        }
        if span.size > Bytes::ZERO && span.address.is_aligned(Bytes(4)) && is_writable {
            let card = self.card();
            let filled = card.patterns.fill(&mut card.device, span, request.stream);
            card.note(filled.map(drop));
            self.blocks
                .extend(filled.map(|word| (span.address, (span, word, vec![request.stream]))));
            self.raise_faults();
        }
        Ok(block)
    }

    fn free(&mut self, device: &mut dyn Device, block: Allocation, request: Request) {
        if let Some((span, word, streams)) = self.blocks.remove(&block.address) {
            let own_memory = self.features().own_memory;
            let card = self.card();
            streams.into_iter().for_each(|stream| card.patterns.read_later(span, word, stream));
            // Its streams are its own, so it cannot know of the reads.
            if own_memory {
                card.with_all_work_done(|_| Ok(()));
            }
        }
        self.call(device, |inner, device| inner.free(device, block, request));
    }

    fn features(&self) -> Features {
        Features { adopt: false, ..self.inner.features() }
    }

    fn record_stream(&mut self, device: &mut dyn Device, block: Allocation, stream: StreamId) {
        let users = self.blocks.get_mut(&block.address).filter(|_| self.captures.is_empty());
        if let Some((_, _, streams)) = users.filter(|(_, _, streams)| !streams.contains(&stream)) {
            streams.push(stream);
        }
        self.call(device, |inner, device| inner.record_stream(device, block, stream));
    }

    fn empty_cache(&mut self, device: &mut dyn Device, only: Option<PoolId>) {
        self.call(device, |inner, device| inner.empty_cache(device, only));
    }

    fn pool(&mut self, device: &mut dyn Device, pool: PoolId, op: PoolOp) {
        match op {
            PoolOp::Open { capture: Some(_) } => self.captures.push(pool),
            PoolOp::Close => self.captures.retain(|capturing| *capturing != pool),
            _ => {}
        }
        self.call(device, |inner, device| inner.pool(device, pool, op));
    }

    fn configure(&mut self, device: &mut dyn Device, conf: &str, settings: &Settings) {
        self.call(device, |inner, device| inner.configure(device, conf, settings));
    }

    fn counters(&self) -> Counters {
        self.inner.counters()
    }

    fn layout(&self) -> Option<Vec<Segment>> {
        self.inner.layout()
    }

    fn memory_stats(&self) -> Option<MemoryStats> {
        self.inner.memory_stats()
    }
}

impl Drop for OnGpu {
    fn drop(&mut self) {
        let Some(mut card) = self.card.take() else { return };
        card.with_all_work_done(|_| Ok(()));
        card.device.give_everything_back();
        let corruption = card.patterns.corruption.take();
        (card.events, card.handles, card.error) = Default::default();
        (self.done)(card);
        if let Some(corruption) = corruption.filter(|_| !std::thread::panicking()) {
            (self.report)(GpuFault::Corruption(corruption));
        }
    }
}
