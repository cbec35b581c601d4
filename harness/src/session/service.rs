//! Whether the subject serves what it could. Failing every request would break no other check.

use allocheck_model::reference::model_of;
use allocheck_model::sim::SimDevice;
use allocheck_model::{Action, Bytes, GIB, MIB, Request, Setup, Span};

use super::Session;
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
pub(super) struct Service {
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

    pub fn grew(&mut self, device: &SimDevice) {
        self.room_at_growth = Some(device.ledger().free() + device.held());
    }

    pub fn released(&mut self, span: Span) {
        self.last_served.take_if(|(_, bytes)| bytes.overlaps(span));
    }

    pub fn settings_changed(&mut self) {
        self.last_served = None;
    }
}

impl Session {
    /// Tells the checks whether the trace says that the next request fails.
    #[inline]
    pub(crate) fn expect_failure(&mut self, is_expected: bool) {
        self.service.failure_is_expected = is_expected;
    }

    #[inline]
    pub(super) fn note_served(&mut self, request: Request, span: Span) {
        if request.size == Bytes::ZERO {
            return;
        }
        if self.run.reach.served == 0 {
            let could_have_failed = self.ample_room(request.size).is_some();
            self.reach().made_if(Check::UnservedRequest, could_have_failed);
        }
        self.run.reach.served += 1;
        let waste = request.size.0.saturating_mul(2).saturating_add(WASTE_PER_REQUEST);
        self.service.used_up = self.service.used_up.saturating_add(waste);
        self.service.last_served = (!self.pools.is_routing()).then_some((request, span));
    }

    /// Judges a request that failed, where no model beside the subject failed too.
    #[cold]
    pub(super) fn judge_failure(&mut self, request: Request) {
        if request.size == Bytes::ZERO || self.stage != Stage::Op {
            return;
        }
        self.run.reach.failed_alone += 1;
        let Some(room) = self.ample_room(request.size) else { return };
        if self.run.violation_of(Check::UnservedRequest).is_none() && self.policy_serves(request) {
            let (size, room) = (request.size, room.approximate());
            let evidence = format!("a request for {size} failed, though {room} was unused");
            self.reach().made(Check::UnservedRequest);
            self.find(*Check::UnservedRequest.broken(evidence));
        }
    }

    /// The unused bytes, if they are so many that no rounding, slab or fragmentation can excuse a failure.
    fn ample_room(&self, size: Bytes) -> Option<Bytes> {
        let (seen, ledger) = (self.device.seen(), self.device.ledger());
        let Service { limit, used_up, driver_is_broken, failure_is_expected, .. } = self.service;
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
        let outside = if self.features.own_memory { self.live.allocated } else { released.sum() };
        let held = self.device.held() + outside;
        let under_limit = limit.map_or(Bytes(u64::MAX), |limit| limit.saturating_sub(held));
        let free = ledger.free().saturating_sub(outside).min(under_limit);

        let rounded = size.0.saturating_mul(2);
        if self.features.max_total.is_some_and(|most| held.0.saturating_add(rounded) > most.0) {
            return None;
        }
        let (unused, margin) = if calls(&[Action::Refused]).next().is_some() {
            (free, 2 * held.0 + LARGEST_SLAB)
        } else {
            let used = held.0.min(used_up);
            let room = (free + held).min(self.service.room_at_growth.unwrap_or(Bytes(u64::MAX)));
            (room.saturating_sub(Bytes(used)), used + HEADROOM.max(ledger.spec().total().0 / 10))
        };
        (unused.0 >= rounded.saturating_add(margin)).then_some(unused)
    }

    /// A policy may turn a request down on an empty GPU.
    fn policy_serves(&self, request: Request) -> bool {
        let (device, limit) = (self.device.ledger().spec().clone(), self.service.limit);
        let setup = Setup { policy: self.policy.clone(), limit, device, ..Setup::default() };
        let serves = || model_of(&setup).alloc(&mut SimDevice::new(&setup.device), request).is_ok();
        setup.policy.is_none() || serves()
    }

    /// The request that the `reuse` check makes once everything is freed, if it can be made.
    pub(super) fn request_to_repeat(&self) -> Option<Request> {
        self.service.last_served.filter(|_| !self.safety_only).map(|(request, _)| request)
    }

    /// To be called once that request has been answered.
    pub(super) fn check_reuse(&mut self) -> Checked {
        self.reach().made(Check::Reuse);
        let failed = matches!(self.last_answer, Some((_, Err(_))));
        // A model that is still beside the subject has given the same answer.
        let Some((request, span)) = self.service.last_served else { return Ok(()) };
        if !failed || self.model.is_some() || self.safety_only {
            return Ok(());
        }
        let evidence = format!(
            "with nothing live, a request for {} failed, though the {span} that served it is still held",
            request.size
        );
        Err(Check::Reuse.broken(evidence).at(span))
    }
}
