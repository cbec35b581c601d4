//! How a session begins: the device, the subject and the model, and the segments that they start with.

use allocheck_model::policy::Family;
use allocheck_model::sim::SimDevice;
use allocheck_model::trace::StartSegment;
use allocheck_model::{
    AllocError, Allocation, Allocator, Counters, Device, Features, Request, Setup,
};

use super::{
    Efficiency, LEAST_RECOUNT_INTERVAL, Live, LiveBlocks, Lockstep, Pools, SHORT_CASE, Service,
    Session, WorkStreams,
};
use crate::check::Checked;
use crate::guard::{catch_crash, guarded};
use crate::{CannotRun, Check, Factory, Run, Stage};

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
        let mut device = SimDevice::new(&setup.device);
        let made = catch_crash(|| {
            let subject = new(setup, &mut device);
            (subject.features(), subject)
        })?;
        let ((features, subject), crash) = match made {
            Ok(made) => (made, None),
            Err(crash) => ((Features::default(), Box::new(Stillborn) as _), Some(crash)),
        };
        let mut session = Session {
            features: setup.contract.narrow(features),
            subject,
            policy: setup.policy.clone(),
            device,
            model: setup.policy.is_some().then(|| Lockstep::new(setup)),
            safety_only: features.own_memory,
            stopped: false,
            live: LiveBlocks::default(),
            pools: Pools::new(setup.policy.as_ref()),
            efficiency: Efficiency::default(),
            service: Service::new(setup),
            counters: Counters::default(),
            streams: 1,
            work_streams: WorkStreams::default(),
            last_answer: None,
            recount_every_op: length <= SHORT_CASE,
            next_recount: LEAST_RECOUNT_INTERVAL as u64,
            step: 0,
            stage: Stage::Start,
            run: Run::default(),
        };
        session.reach().made(Check::Crash);
        session.reach().made(Check::Hang);
        let started = match crash {
            Some(crash) => Err(crash),
            None => match session.check_driver_calls() {
                Ok(()) => session.take_start(&setup.start)?,
                misuse => misuse,
            },
        };
        session.conclude(started);
        session.stage = Stage::Op;
        Ok(session)
    }

    /// A subject that cannot adopt segments is asked for their blocks instead.
    fn take_start(&mut self, start: &[StartSegment]) -> Result<Checked, CannotRun> {
        let is_documented = self.policy.as_ref().is_some_and(|p| p.family() == Family::Documented);
        if is_documented && start.iter().any(|one| one.segment.expandable) {
            return Err(CannotRun("the documented policy maps only in its own arena, so it cannot start with an expandable segment".into()));
        }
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

    fn adopt(&mut self, StartSegment { segment, live }: &StartSegment) -> Checked {
        let home = segment.home;
        self.streams = self.streams.max(home.stream.0 + 1);
        if let Some(retain) = self.pools.create_if_new(home.owner) {
            self.change_pool(home.owner, retain)?;
        }
        let requests: Vec<_> = live.iter().map(|(_, size)| *size).collect();
        let blocks = guarded(|| self.subject.adopt(segment, &requests))?;
        if blocks.len() != requests.len() {
            let evidence = format!("it adopted {} of {} live blocks", blocks.len(), requests.len());
            return Err(Check::Tiling.broken(evidence).at(segment.span));
        }
        let models = self.model.as_mut().map(|model| model.adopt(segment, &requests));
        for (index, (&(id, size), block)) in live.iter().zip(blocks).enumerate() {
            let model = models.as_ref().map_or(Allocation::NULL, |models| models[index]);
            self.admit(Live::new(id, Request::new(size, home.stream), block, model, None))?;
        }
        Ok(())
    }
}
