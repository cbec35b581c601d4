//! One allocator on one device, with every op checked.
//!
//! This file turns an op into calls of the subject and hands what comes back to the checks, which are
//! beside it, one class to a file.

mod accounting;
mod conformance;
mod echo;
mod efficiency;
mod live;
mod picture;
pub(crate) mod pools;
mod safety;
mod threads;

use allocheck_model::sim::{SimDevice, StreamOp};
use allocheck_model::trace::StartSegment;
use allocheck_model::{
    AllocError, AllocId, Allocation, Allocator, Counter, Counters, Device, Features, Op, Policy,
    PoolId, PoolOp, Request, Segment, Setup, StreamId,
};

pub use live::Live;

use crate::check::Verdict;
use crate::guard::{guarded, silence_subject_panics, unless_it_cannot_run};
use crate::{CannotRun, Check, Class, Factory, Reach, Reached, Run, Violation};
use conformance::Lockstep;
use efficiency::Efficiency;
use live::LiveBlocks;
use pools::Pools;

/// In a case of at most this many ops, everything is recounted after each.
pub const SHORT_CASE: usize = 32;

/// In a longer one, recounts are as many ops apart as there are blocks, and at least this many.
const LEAST_RECOUNT_INTERVAL: usize = 32;

/// A subject under observation.
pub struct Session {
    subject: Box<dyn Allocator>,
    features: Features,
    policy: Option<Policy>,
    device: SimDevice,
    model: Option<Lockstep>,
    /// Set once the books are wrong, or a call may be refused that no policy has rules for.
    safety_only: bool,
    stopped: bool,
    live: LiveBlocks,
    pools: Pools,
    efficiency: Efficiency,
    counters: Counters,
    /// One more than the highest stream that any op has named.
    streams: u32,
    last_answer: Option<(Request, Result<Allocation, AllocError>)>,
    recount_every_op: bool,
    next_recount: u64,
    step: usize,
    run: Run,
}

/// Stands in for a subject that crashed while it was being made.
struct Stillborn;

impl Allocator for Stillborn {
    fn alloc(&mut self, _: &mut dyn Device, _: Request) -> Result<Allocation, AllocError> {
        Err(AllocError::OUT_OF_MEMORY)
    }
    fn free(&mut self, _: &mut dyn Device, _: Allocation, _: Request) {}
}

impl Session {
    /// Makes the device and the allocator for a case of about `length` ops.
    pub fn start(new: &Factory, setup: &Setup, length: usize) -> Result<Session, CannotRun> {
        silence_subject_panics();
        let mut device = SimDevice::new(&setup.device);
        let (subject, crash) = match guarded(|| unless_it_cannot_run(|| new(setup, &mut device))) {
            Ok(Ok(subject)) => (subject, None),
            Ok(Err(cannot_run)) => return Err(cannot_run),
            Err(crash) => (Box::new(Stillborn) as Box<dyn Allocator>, Some(crash)),
        };
        let mut session = Session {
            features: subject.features(),
            subject,
            policy: setup.policy.clone(),
            device,
            model: setup.policy.is_some().then(|| Lockstep::new(setup)),
            safety_only: false,
            stopped: false,
            live: LiveBlocks::default(),
            pools: Pools::new(setup.policy.as_ref()),
            efficiency: Efficiency::default(),
            counters: Counters::default(),
            streams: 1,
            last_answer: None,
            recount_every_op: length <= SHORT_CASE,
            next_recount: LEAST_RECOUNT_INTERVAL as u64,
            step: 0,
            run: Run::default(),
        };
        session.note_checks_that_need_nothing();
        let started = match crash {
            Some(crash) => Err(crash),
            None => match session.check_driver_calls() {
                Ok(()) => session.take_start(&setup.start)?,
                misuse => misuse,
            },
        };
        session.conclude(started);
        Ok(session)
    }

    /// A subject that cannot adopt segments is asked for their blocks instead.
    fn take_start(&mut self, start: &[StartSegment]) -> Result<Verdict, CannotRun> {
        if !self.features.adopt {
            return Ok(start
                .iter()
                .flat_map(StartSegment::requests)
                .try_for_each(|op| self.perform(&op).map(drop)));
        }
        for one in start {
            one.validate().map_err(CannotRun)?;
            self.device.preload(&one.segment).map_err(|error| {
                let segment = one.segment.span;
                CannotRun(format!("the device has no place for the segment of {segment}: {error}"))
            })?;
            if let Err(violation) = self.adopt(one) {
                return Ok(Err(violation));
            }
        }
        Ok(self.note(Session::check_counters))
    }

    fn adopt(&mut self, StartSegment { segment, live }: &StartSegment) -> Verdict {
        let home = segment.home;
        self.streams = self.streams.max(home.stream.0 + 1);
        if let Some(retain) = self.pools.create_if_new(home.owner) {
            self.change_pool(home.owner, retain)?;
        }
        let requests: Vec<_> = live.iter().map(|(_, size)| *size).collect();
        let blocks = guarded(|| self.subject.adopt(segment, &requests))?;
        let models = self.model.as_mut().map(|model| model.adopt(segment, &requests));
        for (index, (&(id, size), block)) in live.iter().zip(blocks).enumerate() {
            let model = models.as_ref().map_or(Allocation::NULL, |models| models[index]);
            self.admit(Live::new(id, Request::new(size, home.stream), block, model, None))?;
        }
        Ok(())
    }

    /// Runs and checks one op. Says whether it applied; once a safety check has failed, none does.
    #[inline]
    pub fn apply(&mut self, op: &Op) -> bool {
        self.device.begin_op();
        self.apply_scripted(op)
    }

    /// [`apply`](Self::apply), for a caller that has begun the op on the device itself.
    pub(crate) fn apply_scripted(&mut self, op: &Op) -> bool {
        if self.stopped {
            return false;
        }
        let mut applied = true;
        let verdict = self.perform(op).and_then(|done| {
            applied = done;
            let due = self.recount_every_op || self.run.ops >= self.next_recount;
            if due { self.recount() } else { Ok(()) }
        });
        self.conclude(verdict);
        self.step += 1;
        applied
    }

    fn conclude(&mut self, verdict: Verdict) {
        if let Err(violation) = verdict {
            (self.run.violation, self.stopped) = (Some(self.documented(*violation)), true);
        }
    }

    /// Makes a check that need not stop the case. If it fails, its class is given up and the case goes
    /// on, in case something worse comes of it. So how often everything is recounted does not decide
    /// which class a fault is reported in.
    #[inline]
    fn note(&mut self, check: impl FnOnce(&mut Session) -> Verdict) -> Verdict {
        let Err(violation) = check(self) else { return Ok(()) };
        match violation.check.class() {
            Class::Safety => return Err(violation),
            Class::Accounting => (self.safety_only, self.model) = (true, None),
            Class::Conformance | Class::Efficiency => self.model = None,
        }
        self.run.violation = Some(self.documented(*violation));
        Ok(())
    }

    /// A violation with its step and its picture.
    #[cold]
    fn documented(&self, violation: Violation) -> Violation {
        let picture = violation.focus.and_then(|focus| self.picture(focus));
        Violation { step: self.step, picture, ..violation }
    }

    fn perform(&mut self, op: &Op) -> Result<bool, Box<Violation>> {
        match *op {
            Op::Alloc { id, request, pool } => return self.alloc_in(id, request, pool),
            Op::Free(id) => {
                let Some(slot) = self.live.slot_of(id) else { return Ok(false) };
                self.free(slot)?;
            }
            Op::Use(id, stream) => match self.live.slot_of(id) {
                Some(slot) if self.features.record_stream => self.record_stream(slot, stream)?,
                _ => return Ok(false),
            },
            Op::Stream(op, stream) => self.change_stream(op, stream),
            Op::EmptyCache(only) if self.features.empty_cache && self.pools.may_flush(only) => {
                self.empty_cache(only)?;
            }
            Op::Refuse(refusal) => {
                self.device.refuse(refusal);
                if !refusal.call.takes_memory() {
                    (self.safety_only, self.model) = (true, None);
                }
            }
            Op::Claim(holder, size) if self.device.ledger_mut().set(holder, size).is_ok() => {}
            Op::Configure(ref conf) if self.features.configure && self.configure(conf)? => {}
            _ if self.pool_op(op)? => self.check_driver_calls()?,
            _ => return Ok(false),
        }
        self.efficiency.something_happened();
        self.run.ops += 1;
        Ok(true)
    }

    fn alloc_in(
        &mut self,
        id: AllocId,
        request: Request,
        pool: PoolId,
    ) -> Result<bool, Box<Violation>> {
        if self.live.slot_of(id).is_some() {
            return Ok(false);
        }
        let request = self.adapted(request);
        let entered = pool != PoolId::DEFAULT && self.pool_op(&Op::Enter(pool))?;
        self.alloc(id, request, pool)?;
        if entered {
            self.pool_op(&Op::Leave(pool))?;
        }
        self.run.ops += 1;
        Ok(true)
    }

    /// A request without what the subject does not take.
    #[inline]
    fn adapted(&mut self, mut request: Request) -> Request {
        if !self.features.streams {
            request.stream = StreamId(0);
        }
        if !self.features.aligned_requests {
            request.alignment = 0;
        }
        self.streams = self.streams.max(request.stream.0 + 1);
        request
    }

    /// Says whether the op is one for pools and applies.
    fn pool_op(&mut self, op: &Op) -> Result<bool, Box<Violation>> {
        let changes = self.features.pools.then(|| self.pools.translate(op)).flatten();
        let Some((pool, changes)) = changes else { return Ok(false) };
        changes.into_iter().flatten().try_for_each(|change| self.change_pool(pool, change))?;
        Ok(true)
    }

    fn alloc(&mut self, id: AllocId, request: Request, pool: PoolId) -> Verdict {
        let answer = guarded(|| self.subject.alloc(&mut self.device, request))?;
        self.check_driver_calls()?;
        let expected = self.model.as_mut().map(|m| m.run(&self.device, |m, d| m.alloc(d, request)));
        if let Ok(block) = answer {
            let model = expected.as_ref().and_then(|answer| answer.as_ref().ok().copied());
            let owner = self.pools.owner(request.stream);
            self.admit(Live::new(id, request, block, model.unwrap_or(Allocation::NULL), owner))?;
            self.run.reach.add(Reached::Allocations, true);
            self.run.reach.add(Reached::PoolAllocations, owner != Some(PoolId::DEFAULT));
        }
        self.run.reach.add(Reached::Ooms, answer.is_err());
        if answer.is_err() || !self.device.seen().calls.is_empty() {
            self.pools.note_flush(None);
        }
        self.note(Session::check_counters)?;
        if let Some(expected) = expected.filter(|_| self.model.is_some()) {
            self.note(|session| session.check_answer(&answer, &expected))?;
        }
        self.note(Session::check_against_model)?;
        self.judge_efficiency(request, pool, &answer);
        self.last_answer = Some((request, answer));
        Ok(())
    }

    /// Takes a block off the live ones, with work on it queued on every stream that uses it.
    #[inline]
    fn retire(&mut self, slot: usize) -> Live {
        let (block, merges) = self.live.remove(slot);
        self.run.reach.add(Reached::Merges, merges);
        self.run.reach.add(Reached::CrossStreamFrees, !block.other_streams.is_empty());
        if block.span.size.0 > 0 {
            for &stream in block.other_streams.iter().chain([&block.request.stream]) {
                self.device.touch(stream, block.span);
            }
            self.efficiency.freed(&block);
        }
        block
    }

    fn free(&mut self, slot: usize) -> Verdict {
        let Live { allocation, model, request, .. } = self.retire(slot);
        self.call([allocation, model], |allocator, device, block| {
            allocator.free(device, block, request)
        })
    }

    fn record_stream(&mut self, slot: usize, stream: StreamId) -> Verdict {
        self.streams = self.streams.max(stream.0 + 1);
        let block = self.live.get_mut(slot);
        // Work that is captured into a graph does not run.
        let is_new = stream != block.request.stream && !block.other_streams.contains(&stream);
        if is_new && !self.pools.capturing() {
            block.other_streams.push(stream);
        }
        let blocks = [block.allocation, block.model];
        if let Some(model) = &mut self.model {
            model.note_use(stream);
        }
        self.call(blocks, |allocator, device, block| allocator.record_stream(device, block, stream))
    }

    fn change_stream(&mut self, op: StreamOp, stream: StreamId) {
        self.device.streams_mut().apply(op, stream);
        if let Some(model) = &mut self.model {
            model.streams.apply(op, stream);
        }
    }

    fn empty_cache(&mut self, only: Option<PoolId>) -> Verdict {
        self.pools.note_flush(only);
        self.call([(); 2], |allocator, device, ()| allocator.empty_cache(device, only))?;
        if only.is_none() { self.note(Session::check_cache_is_empty) } else { Ok(()) }
    }

    fn change_pool(&mut self, pool: PoolId, op: PoolOp) -> Verdict {
        guarded(|| self.subject.pool(&mut self.device, pool, op))?;
        if let Some(model) = &mut self.model {
            model.run(&self.device, |model, device| model.pool(device, pool, op));
        }
        Ok(())
    }

    fn configure(&mut self, conf: &str) -> Result<bool, Box<Violation>> {
        let Some(Ok(policy)) = self.policy.as_ref().map(|policy| policy.reconfigured(conf)) else {
            return Ok(false);
        };
        self.call([(); 2], |allocator, device, ()| {
            allocator.configure(device, conf, policy.settings())
        })?;
        self.policy = Some(policy);
        Ok(true)
    }

    /// Makes one call of the subject and of the model, each with its own argument, and checks it.
    #[inline]
    fn call<T: Copy>(
        &mut self,
        [subjects, models]: [T; 2],
        call: impl Fn(&mut dyn Allocator, &mut dyn Device, T),
    ) -> Verdict {
        guarded(|| call(&mut *self.subject, &mut self.device, subjects))?;
        self.check_driver_calls()?;
        self.note(Session::check_counters)?;
        if let Some(model) = &mut self.model {
            model.run(&self.device, |model, device| call(model, device, models));
        }
        self.note(Session::check_against_model)
    }

    /// Checks the whole state.
    fn recount(&mut self) -> Verdict {
        let layout = if self.safety_only { None } else { self.layout()? };
        let blocks = layout.iter().flatten().map(|segment| segment.blocks.len()).sum::<usize>();
        let interval = blocks.max(self.live.len()).max(LEAST_RECOUNT_INTERVAL);
        self.next_recount = self.run.ops + interval as u64;
        self.check_physical_overlaps()?;
        if let Some(layout) = &layout {
            self.note(|session| session.check_layout(layout))?;
        }
        self.note(|session| session.check_state_against_model(layout))
    }

    /// Frees everything, checks that nothing is left, and says how the case went.
    pub fn finish(mut self) -> Run {
        if !self.stopped {
            let verdict = self.wind_down();
            self.conclude(verdict);
        }
        let Session { subject, mut run, counters, live, .. } = self;
        if let (Err(crash), None) = (guarded(|| drop(subject)), &run.violation) {
            run.violation = Some(Violation { step: self.step, ..*crash });
        }
        run.reach.add(Reached::Retries, counters.get(Counter::Retries).unwrap_or(0));
        run.reach.most_live = live.most();
        run
    }

    fn wind_down(&mut self) -> Verdict {
        self.recount()?;
        self.device.stop_refusing();
        let retry = self.efficiency.retry(self.live.unused_id());
        for op in retry.into_iter().chain(self.pools.closing_ops()) {
            self.device.begin_op();
            self.perform(&op)?;
        }
        while let Some(slot) = self.live.newest() {
            self.device.begin_op();
            self.free(slot)?;
            self.run.ops += 1;
        }
        (0..self.streams).for_each(|stream| self.change_stream(StreamOp::Done, StreamId(stream)));
        self.device.begin_op();
        if self.perform(&Op::EmptyCache(None))? {
            self.note(Session::check_nothing_is_held)?;
        }
        self.recount()
    }

    /// Whether a safety check has failed, after which the subject is not called again.
    #[inline]
    pub fn has_stopped(&self) -> bool {
        self.stopped
    }

    /// The worst violation so far.
    #[inline]
    pub fn violation(&self) -> Option<&Violation> {
        self.run.violation.as_ref()
    }

    /// What the subject takes and promises.
    pub fn features(&self) -> &Features {
        &self.features
    }

    /// The allocator.
    pub fn subject(&self) -> &dyn Allocator {
        &*self.subject
    }

    /// The device.
    pub fn device(&self) -> &SimDevice {
        &self.device
    }

    /// Gives up the conformance checks, which are then reported as skipped.
    pub(crate) fn drop_model(&mut self) {
        self.model = None;
    }

    pub(crate) fn device_mut(&mut self) -> &mut SimDevice {
        &mut self.device
    }

    /// The subject's counters after the last op.
    pub fn counters(&self) -> &Counters {
        &self.counters
    }

    /// The last request and its answer.
    pub fn last_answer(&self) -> Option<&(Request, Result<Allocation, AllocError>)> {
        self.last_answer.as_ref()
    }

    /// The subject's segments in address order, a reservation as its mapped runs.
    pub fn layout(&self) -> Result<Option<Vec<Segment>>, Box<Violation>> {
        Ok(guarded(|| self.subject.layout())?.map(normalized))
    }

    /// What the case has reached so far.
    pub fn reached(&self) -> &Reach {
        &self.run.reach
    }

    fn reach(&mut self) -> &mut Reach {
        &mut self.run.reach
    }

    fn note_checks_that_need_nothing(&mut self) {
        let always = Check::ALL.iter().take_while(|check| **check <= Check::Hang);
        let by_the_device = [
            Check::Containment,
            Check::LiveRelease,
            Check::StreamOrder,
            Check::DriverContract,
            Check::NeedlessGrowth,
        ];
        self.safety_only = self.features.own_memory;
        for check in always
            .chain(&[Check::NeedlessGrowth])
            .filter(|check| !(self.features.own_memory && by_the_device.contains(check)))
        {
            self.run.reach.made(*check);
        }
    }
}

pub(crate) fn normalized(mut layout: Vec<Segment>) -> Vec<Segment> {
    let reservations: Vec<_> = layout.extract_if(.., |segment| segment.expandable).collect();
    layout.extend(reservations.iter().flat_map(Segment::mapped_runs));
    layout.sort_unstable_by_key(|segment| segment.span.address);
    layout
}
