//! How a case ends: everything is freed, and what the subject then still holds is checked.

use allocheck_model::{Counter, Op, PoolId};

use super::Session;
use crate::check::Checked;
use crate::checks::{Scene, accounting};
use crate::guard::guarded;
use crate::{Check, Executor, Reached, Run, Stage, Violation, Watcher};

impl Session {
    /// Frees everything, checks that nothing is left, and says how the case went.
    pub fn finish(self) -> Run {
        self.finish_watched(&mut ())
    }

    pub(crate) fn finish_watched(mut self, watcher: &mut dyn Watcher) -> Run {
        if !self.stopped {
            let checked = self.close(watcher);
            self.conclude(checked);
        }
        // The subject's destructor may be the end of the process, so the watcher sees the result first.
        watcher.before_op(&self, None);
        let Scene { executor, mut run, counters, live, step, stage } = self.scene;
        let Executor { allocator: subject, device, .. } = executor;
        if let (Err(crash), None) = (guarded(|| drop(subject)), &run.violation) {
            run.worsen(Violation { step, stage, ..*crash });
        }
        if device.hides_stream_order() {
            run.coverage.blind(Check::StreamOrder);
        }
        run.coverage.add(Reached::Retries, counters.get(Counter::Retries).unwrap_or(0));
        run.coverage.most_live = live.most();
        run
    }

    fn close(&mut self, watcher: &mut dyn Watcher) -> Checked {
        if self.begin(Stage::Recount, watcher) {
            self.recount()?;
        }
        self.device_mut().stop_refusing();
        if let Some(retry) = self.efficiency.retry(self.executor().resolver.unused_id())
            && self.begin(Stage::Retry, watcher)
        {
            self.perform(&retry)?;
        }
        self.free_everything(Stage::Free, watcher)?;
        if let Some(request) = self.service.request_to_repeat().filter(|_| !self.safety_only)
            && self.begin(Stage::Reuse, watcher)
        {
            self.perform(&Op::Alloc {
                id: self.executor().resolver.unused_id(),
                request,
                pool: PoolId::DEFAULT,
            })?;
            // A model that is still beside the subject has given the same answer.
            let failed_alone = matches!(self.last_answer, Some((_, Err(_))))
                && self.conformance.is_none()
                && !self.safety_only;
            let checked = self.service.check_reuse(&mut self.scene, failed_alone);
            self.note(checked)?;
            self.free_everything(Stage::Reuse, watcher)?;
        }
        if self.begin(Stage::Flush, watcher) {
            if self.perform(&Op::EmptyCache(None))? {
                self.account(accounting::check_nothing_is_held)?;
            }
            self.recount()?;
        }
        Ok(())
    }

    /// Begins one of the closing ops, unless the case has been stopped.
    fn begin(&mut self, stage: Stage, watcher: &mut dyn Watcher) -> bool {
        self.scene.stage = stage;
        self.device_mut().begin_op();
        !self.stopped && self.goes_on(watcher, None)
    }

    /// Releases every pool, frees every block, and lets every stream finish.
    fn free_everything(&mut self, stage: Stage, watcher: &mut dyn Watcher) -> Checked {
        for op in self.pools().closing_ops() {
            if self.begin(stage, watcher) {
                self.perform(&op)?;
            }
        }
        while let Some(id) = self.scene.live.newest().map(|block| block.id)
            && self.begin(stage, watcher)
        {
            self.perform(&Op::Free(id))?;
        }
        if let Some(conformance) = &mut self.conformance {
            conformance.streams.finish_all();
        }
        self.device_mut().streams_mut().finish_all();
        Ok(())
    }
}
