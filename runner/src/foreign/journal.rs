//! Memory that a case shares with its supervisor, so that what it did and found outlives its death.
#![allow(unsafe_code, reason = "the memory is shared across a fork")]

use std::cell::UnsafeCell;
use std::io;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use allocheck_foreign::exit;
use allocheck_harness::{Check, Cut, Run, Session, Stage, Watcher};
use allocheck_model::Op;
use allocheck_model::sim::Heartbeat;
use nix::libc;
use serde::{Deserialize, Serialize};

/// Room for some million ops. Only the pages that are written cost anything.
const ROOM: usize = 64 << 20;

#[derive(Serialize, Deserialize)]
enum Entry {
    Generated(Op),
    /// The run so far, whenever it has found something more.
    Found(Box<Run>),
}

#[repr(C)]
pub(super) struct Journal {
    pub heartbeat: Heartbeat,
    /// The index of the op that is running.
    step: AtomicUsize,
    stage: AtomicUsize,
    length: AtomicUsize,
    entries: UnsafeCell<[u8; ROOM]>,
}

impl Journal {
    /// An empty journal that forks of this process will share.
    pub fn shared() -> io::Result<&'static Journal> {
        let (access, flags) = (
            libc::PROT_READ | libc::PROT_WRITE,
            libc::MAP_SHARED | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE,
        );
        // SAFETY: a new mapping that is never undone, and all zeros are an empty journal.
        unsafe {
            match libc::mmap(std::ptr::null_mut(), size_of::<Journal>(), access, flags, -1, 0) {
                libc::MAP_FAILED => Err(io::Error::last_os_error()),
                address => Ok(&*address.cast()),
            }
        }
    }

    pub fn clear(&self) {
        let Heartbeat { beats, calls_open, ops } = &self.heartbeat;
        [beats, calls_open, ops].into_iter().for_each(|counter| counter.store(0, Relaxed));
        self.step.store(0, Relaxed);
        self.stage.store(Stage::Start as usize, Relaxed);
        self.length.store(0, Relaxed);
    }

    /// The op that the case is at, and what it is doing.
    pub fn position(&self) -> (usize, Stage) {
        let stage = Stage::from_repr(self.stage.load(Relaxed));
        (self.step.load(Relaxed), stage.unwrap_or(Stage::Op))
    }

    /// What the case writes through.
    pub fn writer(&self) -> impl Watcher {
        Writer { journal: self, written: (None, 0) }
    }

    fn append(&self, entry: &Entry) {
        // SAFETY: one thread of the case writes, and the supervisor reads only once the case is dead.
        let room = unsafe { &mut (&mut *self.entries.get())[self.length.load(Relaxed)..] };
        let Ok(written) = postcard::to_slice(entry, room) else {
            exit::cannot_run("the case is too long to be written down");
        };
        self.length.fetch_add(written.len(), Release);
    }

    /// What a dead case had found, and the ops that it had generated.
    pub fn read(&self) -> (Run, Vec<Op>) {
        // SAFETY: nothing writes any more.
        let all = unsafe { &*self.entries.get() };
        let mut rest = all.get(..self.length.load(Acquire)).unwrap_or_default();
        let (mut run, mut ops) = (Run::default(), Vec::new());
        while let Ok((entry, after)) = postcard::take_from_bytes(rest) {
            rest = after;
            match entry {
                Entry::Generated(op) => ops.push(op),
                Entry::Found(so_far) => run = *so_far,
            }
        }
        (Run { ops: self.heartbeat.ops.load(Relaxed), ..run }, ops)
    }
}

struct Writer<'a> {
    journal: &'a Journal,
    /// The check of the worst violation that has been written, and the number of findings.
    written: (Option<Check>, usize),
}

impl Watcher for Writer<'_> {
    fn before_op(&mut self, session: &Session, generated: Option<&Op>) -> Option<Cut> {
        let (journal, (step, stage)) = (self.journal, session.position());
        let Run { ops, violation, findings, .. } = session.run();
        journal.step.store(step, Relaxed);
        journal.stage.store(stage as usize, Relaxed);
        journal.heartbeat.ops.store(*ops, Relaxed);
        let found = (violation.as_ref().map(|violation| violation.check), findings.len());
        if std::mem::replace(&mut self.written, found) != found {
            journal.append(&Entry::Found(session.run().clone().into()));
        }
        generated.inspect(|op| journal.append(&Entry::Generated((*op).clone())));
        // It is the supervisor that ends a case.
        None
    }
}
