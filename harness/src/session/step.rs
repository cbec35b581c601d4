//! One step: what the checks are shown before the executor runs it, and what they judge afterwards.

use allocheck_model::trace::{DeviceChange, NewBlock, Slot, Step};
use allocheck_model::{Allocation, Op, PoolId, Span};

use super::Session;
use crate::check::Checked;
use crate::checks::{Conformance, Live, Safety, accounting};
use crate::exec::Response;
use crate::guard::guarded;
use crate::{Reached, Violation};

impl Session {
    /// Runs an op, and says whether it applied.
    pub(super) fn perform(&mut self, op: &Op) -> Result<bool, Box<Violation>> {
        match self.scene.executor.resolver.resolve(op) {
            Some(step) => self.take_step(&step),
            None => Ok(false),
        }
    }

    #[inline]
    pub(super) fn take_step(&mut self, step: &Step) -> Result<bool, Box<Violation>> {
        let refused_claims = self.executor().refused_claims();
        self.before(step);
        let response = guarded(|| self.scene.executor.execute(step))?;
        if self.executor().refused_claims() > refused_claims {
            return Ok(false);
        }
        if !matches!(step, Step::Device(_)) {
            self.check_driver_calls()?;
        }
        let expected = self.conformance.as_mut().and_then(|c| c.follow(step, self.scene.device()));
        match step.new_block().zip(response) {
            Some((new, response)) => self.after_request(step, new, response, expected)?,
            None => self.after_other(step)?,
        }
        self.scene.run.ops += 1;
        Ok(true)
    }

    #[inline]
    fn before(&mut self, step: &Step) {
        match *step {
            Step::Free(slot) => self.retire(slot),
            Step::Use(slot, stream) => Safety::note_use(&mut self.scene, slot, stream),
            Step::Configure(..) => self.service.settings_changed(),
            Step::Device(DeviceChange::Refuse(refusal)) if !refusal.call.takes_memory() => {
                self.keep_only_safety();
                self.service.driver_is_broken = true;
            }
            Step::Alloc(_)
            | Step::AllocInPool(..)
            | Step::EmptyCache(_)
            | Step::Pool(_)
            | Step::Device(_) => {}
        }
    }

    #[inline]
    pub(super) fn retire(&mut self, slot: Slot) {
        let block = self.safety.retire(&mut self.scene, slot);
        self.efficiency.note_free(&block);
    }

    /// Checks what the subject asked of the driver during one op.
    #[inline]
    pub(super) fn check_driver_calls(&mut self) -> Checked {
        for index in 0..self.device().seen().calls.len() {
            let call = self.device().seen().calls[index];
            self.efficiency.note_driver_call(call);
            self.service.note_driver_call(call, self.scene.device());
            // A pool that goes too early is best caught before anything uses it again.
            if call.action.releases() && self.pools().released_count() > 0 {
                self.next_recount = 0;
            }
            Safety::check_driver_call(&mut self.scene, call)?;
        }
        Safety::check_driver_contract(&mut self.scene)
    }

    #[inline]
    fn after_request(
        &mut self,
        step: &Step,
        new: &NewBlock,
        response: Response,
        expected: Option<Response>,
    ) -> Checked {
        let policy_fails_too = matches!(expected, Some(Err(_)));
        self.judge_response(new, response.as_ref().ok(), policy_fails_too)?;
        self.check_counters()?;
        if let Some(expected) = &expected {
            self.compare(|_, scene| Conformance::check_response(scene, &response, expected))?;
        }
        self.compare(Conformance::check_step)?;
        let is_retry = self.efficiency.note_request(&self.scene, step, response.is_ok());
        if !self.safety_only {
            self.efficiency.judge(&mut self.scene, new, response.as_ref().ok(), is_retry);
        }
        self.last_answer = Some((new.request, response));
        Ok(())
    }

    /// What can be judged of a response whatever the order of the ops was.
    #[inline]
    pub(super) fn judge_response(
        &mut self,
        new: &NewBlock,
        block: Option<&Allocation>,
        policy_fails_too: bool,
    ) -> Checked {
        let Some(block) = block else {
            if !policy_fails_too {
                self.service.judge_failure(&mut self.scene, new.request);
            }
            self.scene.coverage().add(Reached::Ooms, true);
            return Ok(());
        };
        let owner = (!new.routing.is_contested).then_some(new.routing.owner);
        let live = Live::new(new.id, new.request, block, owner);
        self.safety.admit(&mut self.scene, new.slot, live)?;
        self.service.note_served(&mut self.scene, new, Span::new(block.address, new.request.size));
        self.scene.coverage().add(Reached::Allocations, true);
        self.scene.coverage().add(Reached::PoolAllocations, owner != Some(PoolId::DEFAULT));
        Ok(())
    }

    #[inline]
    fn after_other(&mut self, step: &Step) -> Checked {
        self.efficiency.note_other_step();
        if !matches!(step, Step::Device(_)) {
            self.check_counters()?;
            self.compare(Conformance::check_step)?;
        }
        if matches!(step, Step::EmptyCache(None)) {
            self.account(accounting::check_cache_is_empty)?;
        }
        Ok(())
    }

    #[inline]
    pub(super) fn check_counters(&mut self) -> Checked {
        self.scene.counters = guarded(|| self.subject().counters())?;
        self.account(accounting::check_counters)
    }
}
