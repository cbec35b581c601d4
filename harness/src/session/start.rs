//! How a session begins: the device, the subject and the model, and the segments that they start with.

use allocheck_model::sim::SimDevice;
use allocheck_model::trace::{Resolver, StartSegment, Step};
use allocheck_model::{
    AllocError, Allocation, Allocator, Device, Features, Policy, Request, Setup,
};

use super::{LEAST_RECOUNT_INTERVAL, SHORT_CASE, Session};
use crate::check::Checked;
use crate::checks::{Conformance, Efficiency, Live, Safety, Scene, Service};
use crate::guard::{catch_crash, guarded};
use crate::{CannotRun, Check, Executor, Factory, Stage};

/// Stands in for a subject that crashed while it was being made.
struct NullAllocator;

impl Allocator for NullAllocator {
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
            Err(crash) => ((Features::default(), Box::new(NullAllocator) as _), Some(crash)),
        };
        let executor = Executor::new(subject, device, Resolver::new(setup, features));
        let (live, counters, run) = Default::default();
        let mut session = Session {
            scene: Scene { executor, live, counters, step: 0, stage: Stage::Start, run },
            safety: Safety::default(),
            conformance: setup.policy.is_some().then(|| Conformance::new(setup)),
            efficiency: Efficiency::default(),
            service: Service::new(setup),
            safety_only: features.own_memory,
            stopped: false,
            last_answer: None,
            recount_every_op: length <= SHORT_CASE,
            next_recount: LEAST_RECOUNT_INTERVAL as u64,
        };
        session.scene.coverage().made(Check::Crash);
        session.scene.coverage().made(Check::Hang);
        let started = match crash {
            Some(crash) => Err(crash),
            None => match session.check_driver_calls() {
                Ok(()) => session.take_start(&setup.start)?,
                misuse => misuse,
            },
        };
        session.conclude(started);
        session.scene.stage = Stage::Op;
        Ok(session)
    }

    /// A subject that cannot adopt segments is asked for their blocks instead.
    fn take_start(&mut self, start: &[StartSegment]) -> Result<Checked, CannotRun> {
        if !self.features().adopt {
            return Ok(start
                .iter()
                .flat_map(StartSegment::requests)
                .try_for_each(|op| self.perform(&op).map(drop)));
        }
        if let Some(family) = self.scene.policy().map(Policy::family)
            && !family.rules().has_reservations
            && start.iter().any(|one| one.segment.expandable)
        {
            return Err(CannotRun(format!(
                "the {family} policy maps only in its own arena, so it cannot start with an expandable segment"
            )));
        }
        for one in start {
            one.validate().map_err(CannotRun)?;
            self.device_mut().preload(&one.segment).map_err(|error| {
                let segment = one.segment.span;
                CannotRun(format!("the device has no place for the segment of {segment}: {error}"))
            })?;
            if let Err(violation) = self.adopt(one) {
                return Ok(Err(violation));
            }
        }
        Ok(self.check_counters())
    }

    fn adopt(&mut self, StartSegment { segment, live }: &StartSegment) -> Checked {
        let home = segment.home;
        if let Some(calls) = self.scene.executor.resolver.adopt_pool(home.owner) {
            let step = Step::Pool(calls);
            guarded(|| self.scene.executor.execute(&step))?;
            self.conformance.as_mut().and_then(|c| c.follow(&step, self.scene.device()));
        }
        let requests: Vec<_> = live.iter().map(|(_, size)| *size).collect();
        let blocks = guarded(|| self.scene.executor.allocator.adopt(segment, &requests))?;
        if blocks.len() != requests.len() {
            let evidence = format!("it adopted {} of {} live blocks", blocks.len(), requests.len());
            return Err(Check::Tiling.broken(evidence).at(segment.span));
        }
        let slots: Vec<_> =
            live.iter().map(|(id, _)| self.scene.executor.resolver.name(*id)).collect();
        if let Some(conformance) = &mut self.conformance {
            conformance.adopt(segment, &requests, &slots);
        }
        for ((&(id, size), block), slot) in live.iter().zip(blocks).zip(slots) {
            let request = Request::new(size, home.stream);
            self.scene.executor.receive(slot, block, request);
            self.safety.admit(&mut self.scene, slot, Live::new(id, request, &block, None))?;
        }
        Ok(())
    }
}
