//! The model, with what it reports passed through functions that a test chooses.

use allocheck_harness::model::reference::model_of;
use allocheck_harness::model::{
    AllocError, Allocation, Allocator, Bytes, Counters, Device, Features, MemoryStats, Policy,
    PoolId, PoolOp, Request, Segment, Setup, StreamId, Trace, policy::Settings,
};
use allocheck_harness::{Check, Replay, replay};

pub type Answer = Result<Allocation, AllocError>;

#[derive(Clone, Copy)]
pub struct Lies {
    /// The policy that it really follows, if not the trace's.
    pub policy: Option<&'static str>,
    pub features: fn(&mut Features),
    pub request: fn(&mut Request),
    pub answer: fn(Answer) -> Answer,
    pub counters: fn(Counters) -> Counters,
    pub layout: fn(Vec<Segment>) -> Option<Vec<Segment>>,
    pub stats: fn(&mut MemoryStats),
    pub flushes: bool,
    pub before_flush: fn(&mut dyn Device),
    pub when_dropped: fn(),
}

pub const HONEST: Lies = Lies {
    policy: None,
    features: |_| {},
    request: |_| {},
    answer: |answer| answer,
    counters: |counters| counters,
    layout: Some,
    stats: |_| {},
    flushes: true,
    before_flush: |_| {},
    when_dropped: || {},
};

/// It tells no counters, so that they cannot give a lie away first.
pub const UNCOUNTED: Lies = Lies { counters: |_| Counters::default(), ..HONEST };

/// A trace whose lines are separated by `;`.
pub fn trace(lines: &str) -> Trace {
    lines.replace(';', "\n").parse().unwrap()
}

impl Lies {
    pub fn allocator(self, setup: &Setup) -> Box<dyn Allocator> {
        let policy = self.policy.map(|name| name.parse::<Policy>().unwrap());
        let model = model_of(&Setup { policy: policy.or(setup.policy.clone()), ..setup.clone() });
        Box::new(Liar { lies: self, model, truths: Vec::new() })
    }

    pub fn replay(self, lines: &str) -> Replay {
        replay(&|setup, _| self.allocator(setup), &trace(lines), &mut ()).unwrap()
    }

    pub fn breaks(self, lines: &str) -> Option<Check> {
        self.replay(lines).run.violation.map(|violation| violation.check)
    }

    /// The check that fails, and its evidence.
    pub fn evidence(self, lines: &str) -> String {
        self.replay(lines).run.violation.map(|violation| violation.to_string()).unwrap_or_default()
    }
}

struct Liar {
    lies: Lies,
    model: Box<dyn Allocator>,
    /// The model's own answers, by the handles that were given out for them.
    truths: Vec<Allocation>,
}

impl Liar {
    fn keep(&mut self, truth: Allocation) -> Allocation {
        self.truths.push(truth);
        Allocation { handle: self.truths.len() as u64 - 1, ..truth }
    }
}

impl Drop for Liar {
    fn drop(&mut self) {
        (self.lies.when_dropped)();
    }
}

impl Allocator for Liar {
    fn alloc(&mut self, device: &mut dyn Device, mut request: Request) -> Answer {
        (self.lies.request)(&mut request);
        (self.lies.answer)(self.model.alloc(device, request).map(|truth| self.keep(truth)))
    }

    fn free(&mut self, device: &mut dyn Device, block: Allocation, request: Request) {
        self.model.free(device, self.truths[block.handle as usize], request);
    }

    fn features(&self) -> Features {
        let mut features = self.model.features();
        (self.lies.features)(&mut features);
        features
    }

    fn record_stream(&mut self, device: &mut dyn Device, block: Allocation, stream: StreamId) {
        self.model.record_stream(device, self.truths[block.handle as usize], stream);
    }

    fn empty_cache(&mut self, device: &mut dyn Device, only: Option<PoolId>) {
        (self.lies.before_flush)(device);
        if self.lies.flushes {
            self.model.empty_cache(device, only);
        }
    }

    fn pool(&mut self, device: &mut dyn Device, pool: PoolId, op: PoolOp) {
        self.model.pool(device, pool, op);
    }

    fn configure(&mut self, device: &mut dyn Device, conf: &str, settings: &Settings) {
        self.model.configure(device, conf, settings);
    }

    fn adopt(&mut self, segment: &Segment, requests: &[Bytes]) -> Vec<Allocation> {
        self.model.adopt(segment, requests).into_iter().map(|truth| self.keep(truth)).collect()
    }

    fn counters(&self) -> Counters {
        (self.lies.counters)(self.model.counters())
    }

    fn layout(&self) -> Option<Vec<Segment>> {
        self.model.layout().and_then(self.lies.layout)
    }

    fn memory_stats(&self) -> Option<MemoryStats> {
        let mut stats = self.model.memory_stats()?;
        (self.lies.stats)(&mut stats);
        Some(stats)
    }
}

/// Lies that differ from others in a layout, edited in place.
macro_rules! layout {
    ($base:expr, |$segments:ident| $edit:expr) => {
        Lies {
            layout: |mut $segments| {
                $segments.sort_by_key(|segment| segment.span.address);
                if !$segments.is_empty() {
                    $edit;
                }
                Some($segments)
            },
            ..$base
        }
    };
}

pub(crate) use layout;
