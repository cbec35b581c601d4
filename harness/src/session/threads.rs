//! Runs a trace from several threads at once, as PyTorch's backward pass does, and judges safety.
//!
//! It goes in rounds. A round's requests and frees are dealt out to the threads, which call the subject
//! with no lock of ours between them, and all is checked once they are back. A block that is freed in a
//! round no longer counts as live, and one that is made in it is freed in a later one, so the checks hold
//! whatever order the threads really went in.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, PoisonError};

use allocheck_model::sim::SimDevice;
use allocheck_model::{
    AllocId, Allocation, Allocator, Device, DeviceWrapper, Op, Request, Span, Trace,
};

use super::{Live, Session};
use crate::check::Checked;
use crate::guard::guarded;
use crate::{CannotRun, Factory, Reached, Run, Violation, Watcher};

/// Long enough that the threads overlap for longer than they take to start.
const ROUND: usize = 512;

type Caller = Box<dyn Allocator + Send>;

#[derive(Clone, Copy)]
enum Task {
    Alloc(AllocId, Request),
    Free(Allocation, Request),
}

struct SharedDevice<'a>(&'a Mutex<&'a mut SimDevice>);

impl DeviceWrapper for SharedDevice<'_> {
    fn around<T>(&mut self, call: impl FnOnce(&mut dyn Device) -> T) -> T {
        call(*self.0.lock().unwrap_or_else(PoisonError::into_inner))
    }
}

impl Session {
    /// Runs a trace's ops, but for those on pools and settings, from `threads` threads.
    pub fn run_threaded(
        new: &Factory,
        trace: &Trace,
        threads: usize,
        watcher: &mut dyn Watcher,
    ) -> Result<Run, CannotRun> {
        let mut session = Session::start(new, &trace.setup, usize::MAX)?;
        if session.stopped {
            return Ok(session.finish_watched(watcher));
        }
        (session.safety_only, session.model) = (true, None);
        let callers =
            (0..threads).map(|_| session.subject.for_another_thread()).collect::<Option<Vec<_>>>();
        let mut callers = callers
            .ok_or_else(|| CannotRun("the subject cannot be called from several threads".into()))?;
        let mut queue: VecDeque<_> = trace.ops.iter().enumerate().collect();
        while !queue.is_empty() && !session.stopped {
            let verdict = session.round(&mut queue, &mut callers, watcher);
            session.conclude(verdict);
        }
        session.step = trace.ops.len();
        Ok(session.finish_watched(watcher))
    }

    fn round(
        &mut self,
        queue: &mut VecDeque<(usize, &Op)>,
        callers: &mut [Caller],
        watcher: &mut dyn Watcher,
    ) -> Checked {
        self.device.begin_op();
        let (mut tasks, mut later) = (Vec::new(), Vec::new());
        for (step, op) in queue.drain(..ROUND.min(queue.len())) {
            self.step = step;
            if !self.goes_on(watcher, None) {
                return Ok(());
            }
            let is_being_made =
                |id| tasks.iter().any(|task| matches!(task, Task::Alloc(made, _) if *made == id));
            match *op {
                Op::Alloc { id, request, .. } => {
                    tasks.extend(self.adapted(request).map(|request| Task::Alloc(id, request)));
                }
                Op::Free(id) | Op::Use(id, _) if self.live.slot_of(id).is_none() => {
                    later.extend(is_being_made(id).then_some((step, op)));
                }
                Op::Free(id) => {
                    let block = self.live.slot_of(id).map(|slot| self.retire(slot));
                    tasks.extend(block.map(|block| Task::Free(block.allocation, block.request)));
                }
                Op::Use(..)
                | Op::Stream(..)
                | Op::Refuse(_)
                | Op::Claim(..)
                | Op::EmptyCache(None) => {
                    self.perform(op)?;
                    self.device.begin_op();
                }
                _ => {}
            }
        }
        later.into_iter().rev().for_each(|op| queue.push_front(op));
        self.run.ops += tasks.len() as u64;

        let blocks = race(&tasks, callers, &mut self.device)?;
        self.check_driver_calls()?;
        // A violation is put down to the whole round, since any of its ops may have had a part in it.
        for &(id, request, block) in &blocks {
            let Some(block) = block else { continue };
            self.admit(Live::new(id, request, block, Allocation::NULL, None))?;
            self.note_served(request, Span::new(block.address, request.size));
            self.reach().add(Reached::Allocations, true);
        }
        for &(_, request, _) in blocks.iter().filter(|(.., block)| block.is_none()) {
            self.judge_failure(request);
            self.reach().add(Reached::Ooms, true);
        }
        Ok(())
    }
}

type Answered = (AllocId, Request, Option<Allocation>);

/// Deals out the tasks, starts the threads together, and returns what the requests got.
fn race(
    tasks: &[Task],
    callers: &mut [Caller],
    device: &mut SimDevice,
) -> Result<Vec<Answered>, Box<Violation>> {
    let (device, ready, count) = (&Mutex::new(device), &AtomicUsize::new(0), callers.len());
    let work = |index: usize, caller: &mut Caller| {
        let (mut device, mut answered) = (SharedDevice(device), Vec::with_capacity(ROUND));
        // Waking from a barrier takes longer than a whole round.
        ready.fetch_add(1, Ordering::Relaxed);
        while ready.load(Ordering::Relaxed) < count {
            std::thread::yield_now();
        }
        for task in tasks.iter().skip(index).step_by(count) {
            match *task {
                Task::Alloc(id, request) => {
                    answered.push((id, request, caller.alloc(&mut device, request).ok()))
                }
                Task::Free(block, request) => caller.free(&mut device, block, request),
            }
        }
        answered
    };
    std::thread::scope(|scope| {
        let spawn = |(index, caller)| scope.spawn(move || guarded(|| work(index, caller)));
        let threads: Vec<_> = callers.iter_mut().enumerate().map(spawn).collect();
        let results =
            threads.into_iter().map(|thread| thread.join().expect("a subject's panic is caught"));
        Ok(results.collect::<Result<Vec<_>, _>>()?.concat())
    })
}
