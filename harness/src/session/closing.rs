//! How a case ends: everything is freed, and what the subject then still holds is checked.

use allocheck_model::sim::StreamOp;
use allocheck_model::{Counter, Op, PoolId, StreamId};

use super::Session;
use crate::check::Checked;
use crate::guard::guarded;
use crate::{Check, Reached, Run, Stage, Violation, Watcher};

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
        let Session { subject, mut run, counters, live, device, step, stage, .. } = self;
        if let (Err(crash), None) = (guarded(|| drop(subject)), &run.violation) {
            run.worsen(Violation { step, stage, ..*crash });
        }
        if device.hides_stream_order() {
            run.reach.blind(Check::StreamOrder);
        }
        run.reach.add(Reached::Retries, counters.get(Counter::Retries).unwrap_or(0));
        run.reach.most_live = live.most();
        run
    }

    fn close(&mut self, watcher: &mut dyn Watcher) -> Checked {
        if self.begin(Stage::Recount, watcher) {
            self.recount()?;
        }
        self.device.stop_refusing();
        if let Some(retry) = self.efficiency.retry(self.live.unused_id())
            && self.begin(Stage::Retry, watcher)
        {
            self.perform(&retry)?;
        }
        self.free_everything(Stage::Free, watcher)?;
        if let Some(request) = self.request_to_repeat()
            && self.begin(Stage::Reuse, watcher)
        {
            self.perform(&Op::Alloc { id: self.live.unused_id(), request, pool: PoolId::DEFAULT })?;
            self.note(Session::check_reuse)?;
            self.free_everything(Stage::Reuse, watcher)?;
        }
        if self.begin(Stage::Flush, watcher) {
            if self.perform(&Op::EmptyCache(None))? {
                self.note(Session::check_nothing_is_held)?;
            }
            self.recount()?;
        }
        Ok(())
    }

    /// Begins one of the closing ops, unless the case has been stopped.
    fn begin(&mut self, stage: Stage, watcher: &mut dyn Watcher) -> bool {
        self.stage = stage;
        self.device.begin_op();
        !self.stopped && self.goes_on(watcher, None)
    }

    /// Releases every pool, frees every block, and lets every stream finish.
    fn free_everything(&mut self, stage: Stage, watcher: &mut dyn Watcher) -> Checked {
        for op in self.pools.closing_ops() {
            if self.begin(stage, watcher) {
                self.perform(&op)?;
            }
        }
        while let Some(slot) = self.live.newest()
            && self.begin(stage, watcher)
        {
            self.free(slot)?;
            self.run.ops += 1;
        }
        (0..self.streams).for_each(|stream| self.change_stream(StreamOp::Done, StreamId(stream)));
        // The subject may have made streams of its own.
        self.device.streams_mut().finish_all();
        Ok(())
    }
}
