//! Whether the subject serves what it could. Failing every request would break no other check.

use allocheck_model::reference::model_of;
use allocheck_model::sim::SimDevice;
use allocheck_model::trace::NewBlock;
use allocheck_model::{Action, Bytes, DriverCall, GIB, MIB, Request, Setup, Span};

use super::Scene;
use crate::check::Checked;
use crate::{Check, Stage};

/// What an allocator that asks the driver for nothing may want left over, if that is more than a
/// tenth of the GPU: a slab, or some headroom.
const HEADROOM: u64 = 2 * GIB;

/// The most that it may ask the driver for at once, beyond twice the request and what it holds.
const LARGEST_SLAB: u64 = 16 * GIB;

/// What a served request may have used up beyond twice its size, by opening a slab for its size class.
const WASTE_PER_REQUEST: u64 = 64 * MIB;

#[derive(Debug, Default)]
pub(crate) struct Service {
    /// What the process may reserve.
    limit: Option<Bytes>,
    /// The most of its memory that all the requests so far can have used up.
    used_up: u64,
    /// The last request that was served, while the subject holds its bytes and would treat it the same.
    last_served: Option<(Request, Span)>,
    /// What other processes and libraries left for the subject when it last obtained memory. An
    /// arena that was sized then does not grow when they leave.
    room_at_growth: Option<Bytes>,
    /// Set once a driver call may fail that an allocator need not recover from.
    pub driver_is_broken: bool,
    /// Whether the trace says that the present request fails.
    pub failure_is_expected: bool,
}

impl Service {
    pub fn new(setup: &Setup) -> Service {
        Service { limit: setup.effective_limit(), ..Service::default() }
    }

    pub fn note_driver_call(&mut self, call: DriverCall, device: &SimDevice) {
        if call.action.grows() {
            self.room_at_growth = Some(device.ledger().free() + device.held());
        } else if call.action.releases() {
            self.last_served.take_if(|(_, bytes)| bytes.overlaps(call.span));
        }
    }

    pub fn settings_changed(&mut self) {
        self.last_served = None;
    }

    #[inline]
    pub fn note_served(&mut self, scene: &mut Scene, new: &NewBlock, span: Span) {
        let request = new.request;
        if request.size == Bytes::ZERO {
            return;
        }
        if scene.run.coverage.served == 0 {
            let could_have_failed = self.ample_room(scene, request.size).is_some();
            scene.coverage().made_if(Check::UnservedRequest, could_have_failed);
        }
        scene.run.coverage.served += 1;
        let waste = request.size.0.saturating_mul(2).saturating_add(WASTE_PER_REQUEST);
        self.used_up = self.used_up.saturating_add(waste);
        self.last_served = (!new.routing.any_is_open).then_some((request, span));
    }

    /// Judges a request that failed, where no model beside the subject failed too.
    #[cold]
    pub fn judge_failure(&self, scene: &mut Scene, request: Request) {
        if request.size == Bytes::ZERO || scene.stage != Stage::Op {
            return;
        }
        scene.run.coverage.failed_alone += 1;
        let Some(room) = self.ample_room(scene, request.size) else { return };
        if scene.run.violation_of(Check::UnservedRequest).is_none()
            && self.policy_serves(scene, request)
        {
            let (size, room) = (request.size, room.approximate());
            let evidence = format!("a request for {size} failed, though {room} was unused");
            scene.coverage().made(Check::UnservedRequest);
            scene.warn(*Check::UnservedRequest.broken(evidence));
        }
    }

    /// The unused bytes, if they are so many that no rounding, slab or fragmentation can excuse a failure.
    fn ample_room(&self, scene: &Scene, size: Bytes) -> Option<Bytes> {
        let (seen, ledger) = (scene.device().seen(), scene.device().ledger());
        let Service { limit, used_up, driver_is_broken, failure_is_expected, .. } = *self;
        if seen.injected
            || driver_is_broken
            || failure_is_expected
            || ledger.spec().recorded_grants_only
        {
            return None;
        }
        // The figures are those of the op's fullest moment, before anything that it released.
        let calls = |wanted: &'static [Action]| {
            seen.calls.iter().filter(move |call| wanted.contains(&call.action))
        };
        let released = calls(&[Action::SegmentFree, Action::SegmentUnmap]).map(|c| c.span.size);
        let outside = if scene.features().own_memory {
            scene.executor.live_bytes().1
        } else {
            released.sum()
        };
        let held = scene.device().held() + outside;
        let under_limit = limit.map_or(Bytes(u64::MAX), |limit| limit.saturating_sub(held));
        let free = ledger.free().saturating_sub(outside).min(under_limit);

        let rounded = size.0.saturating_mul(2);
        if scene.features().max_total.is_some_and(|most| held.0.saturating_add(rounded) > most.0) {
            return None;
        }
        let (unused, margin) = if calls(&[Action::Refused]).next().is_some() {
            (free, 2 * held.0 + LARGEST_SLAB)
        } else {
            let used = held.0.min(used_up);
            let room = (free + held).min(self.room_at_growth.unwrap_or(Bytes(u64::MAX)));
            (room.saturating_sub(Bytes(used)), used + HEADROOM.max(ledger.spec().total().0 / 10))
        };
        (unused.0 >= rounded.saturating_add(margin)).then_some(unused)
    }

    /// A policy may turn a request down on an empty GPU.
    fn policy_serves(&self, scene: &Scene, request: Request) -> bool {
        let (device, limit) = (scene.device().ledger().spec().clone(), self.limit);
        let setup = Setup { policy: scene.policy().cloned(), limit, device, ..Setup::default() };
        let serves = || model_of(&setup).alloc(&mut SimDevice::new(&setup.device), request).is_ok();
        setup.policy.is_none() || serves()
    }

    /// The request that the `reuse` check makes once everything is freed, if it can be made.
    pub fn request_to_repeat(&self) -> Option<Request> {
        self.last_served.map(|(request, _)| request)
    }

    /// To be called once that request has been answered.
    pub fn check_reuse(&self, scene: &mut Scene, failed_alone: bool) -> Checked {
        scene.coverage().made(Check::Reuse);
        let Some((request, span)) = self.last_served.filter(|_| failed_alone) else {
            return Ok(());
        };
        let evidence = format!(
            "with nothing live, a request for {} failed, though the {span} that served it is still held",
            request.size
        );
        Err(Check::Reuse.broken(evidence).at(span))
    }
}
