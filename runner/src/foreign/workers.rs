//! The workers of one subject, as the main process sees them.

use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use allocheck_harness::{CannotRun, Check};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{Assignment, wire};
use crate::WORKER_ARGUMENT;
use crate::task::{Host, Reply, Task};

/// Once a subject has hung, an op gets this share of the usual timeout, or shrinking would take all day.
const TIMEOUT_CUT: u32 = 20;

/// As many workers as there have been tasks at once.
pub(super) struct Workers {
    assignment: Assignment,
    timeout: Duration,
    has_hung: AtomicBool,
    idle: Mutex<Vec<Worker>>,
}

struct Worker {
    socket: UnixStream,
    process: Child,
}

impl Worker {
    fn start(assignment: &Assignment) -> Result<Worker, CannotRun> {
        let spawn = || {
            let (socket, theirs) = UnixStream::pair()?;
            let mut command = Command::new(std::env::current_exe()?);
            command.arg(WORKER_ARGUMENT).stdin(OwnedFd::from(theirs)).stdout(Stdio::null());
            // The settings of a case come from the case.
            for variable in [
                "PYTORCH_CUDA_ALLOC_CONF",
                "PYTORCH_HIP_ALLOC_CONF",
                "PYTORCH_ALLOC_CONF",
                "PYTORCH_NO_CUDA_MEMORY_CACHING",
            ] {
                command.env_remove(variable);
            }
            // Outside our group, so that Ctrl-C does not look like a crash of the subject.
            io::Result::Ok(Worker { socket, process: command.process_group(0).spawn()? })
        };
        let worker =
            spawn().map_err(|error| CannotRun(format!("cannot start a worker: {error}")))?;
        worker.ask(assignment).map(|()| worker)
    }

    fn ask<T: DeserializeOwned>(&self, question: &impl Serialize) -> Result<T, CannotRun> {
        let answer = wire::send(&self.socket, &wire::encode(question))
            .and_then(|()| wire::receive(&self.socket));
        let answer = answer.and_then(|bytes| wire::decode(&bytes));
        answer.map_err(|error| CannotRun(format!("a worker was lost: {error}")))?
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        // A worker ends, and ends its case, when its socket closes. So it does if we are killed.
        let _ = (self.socket.shutdown(std::net::Shutdown::Both), self.process.wait());
    }
}

impl Workers {
    /// Starts the first worker, so that a subject that cannot be loaded is found out at once.
    pub fn start(assignment: Assignment, timeout: Duration) -> Result<Workers, CannotRun> {
        let idle = Mutex::new(vec![Worker::start(&assignment)?]);
        Ok(Workers { assignment, timeout, has_hung: AtomicBool::new(false), idle })
    }
}

impl Host for Workers {
    fn perform(&self, task: &Task) -> Result<Reply, CannotRun> {
        let idle = || self.idle.lock().expect("nothing panics with the list in hand");
        let worker = idle().pop();
        let worker = worker.map_or_else(|| Worker::start(&self.assignment), Ok)?;
        let is_shrinking_a_hang = matches!(task, Task::Replay(_)) && self.has_hung.load(Relaxed);
        let timeout = self.timeout / if is_shrinking_a_hang { TIMEOUT_CUT } else { 1 };
        let reply = worker.ask(&(timeout, task))?;
        if let (Task::Explore(..), Reply::Run(run)) = (task, &reply) {
            self.has_hung.fetch_or(run.violation_of(Check::Hang).is_some(), Relaxed);
        }
        idle().push(worker);
        Ok(reply)
    }
}
