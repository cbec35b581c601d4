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
use allocheck_model::trace::{NewBlock, Step};
use allocheck_model::{Allocation, Allocator, Device, DeviceWrapper, Op, Request, Trace};

use super::Session;
use crate::check::Checked;
use crate::guard::guarded;
use crate::{CannotRun, Factory, Run, Violation, Watcher};

/// Long enough that the threads overlap for longer than they take to start.
const ROUND: usize = 512;

type Caller = Box<dyn Allocator + Send>;

#[derive(Clone, Copy)]
enum Task {
    Alloc(NewBlock),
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
        session.keep_only_safety();
        session.scene.executor.resolver.ignore_pools_and_settings();
        let callers = (0..threads)
            .map(|_| session.subject().for_another_thread())
            .collect::<Option<Vec<_>>>();
        let mut callers = callers
            .ok_or_else(|| CannotRun("the subject cannot be called from several threads".into()))?;
        let mut queue: VecDeque<_> = trace.ops.iter().enumerate().collect();
        while !queue.is_empty() && !session.stopped {
            let verdict = session.round(&mut queue, &mut callers, watcher);
            session.conclude(verdict);
        }
        session.move_to(trace.ops.len());
        Ok(session.finish_watched(watcher))
    }

    fn round(
        &mut self,
        queue: &mut VecDeque<(usize, &Op)>,
        callers: &mut [Caller],
        watcher: &mut dyn Watcher,
    ) -> Checked {
        self.device_mut().begin_op();
        let (mut tasks, mut later) = (Vec::new(), Vec::new());
        for (index, op) in queue.drain(..ROUND.min(queue.len())) {
            self.move_to(index);
            if !self.goes_on(watcher, None) {
                return Ok(());
            }
            let makes_its_block =
                |task: &Task| matches!(task, Task::Alloc(new) if Some(new.id) == op.id());
            if tasks.iter().any(makes_its_block) {
                later.push((index, op));
                continue;
            }
            let Some(step) = self.scene.executor.resolver.resolve(op) else { continue };
            match step {
                Step::Alloc(new) | Step::AllocInPool(new, _) => tasks.push(Task::Alloc(new)),
                Step::Free(slot) => {
                    self.retire(slot);
                    let (block, request) = self.scene.executor.give_up(slot);
                    tasks.push(Task::Free(block, request));
                }
                Step::Use(..)
                | Step::EmptyCache(_)
                | Step::Pool(_)
                | Step::Configure(..)
                | Step::Device(_) => {
                    self.take_step(&step)?;
                    self.device_mut().begin_op();
                }
            }
        }
        later.into_iter().rev().for_each(|op| queue.push_front(op));
        self.scene.run.ops += tasks.len() as u64;

        let mut responses = race(&tasks, callers, self.device_mut())?;
        self.check_driver_calls()?;
        // A violation is put down to the whole round, since any of its ops may have had a part in it.
        // Failures come last, so that all the memory that the round took counts as used.
        responses.sort_by_key(|(_, block)| block.is_none());
        for (new, block) in responses {
            match block {
                Some(block) => self.scene.executor.receive(new.slot, block, new.request),
                None => _ = self.scene.executor.resolver.forget(new.id),
            }
            self.judge_response(&new, block.as_ref(), false)?;
        }
        Ok(())
    }
}

type Answered = (NewBlock, Option<Allocation>);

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
                Task::Alloc(new) => {
                    answered.push((new, caller.alloc(&mut device, new.request).ok()))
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
