//! The workers of one subject, as the main process sees them.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::sync::Mutex;
use std::time::Duration;

use allocheck_harness::{Bounds, CannotRun};
use nix::poll::{PollFd, PollFlags, poll};
use serde::de::DeserializeOwned;

use super::{Assignment, Order, wire};
use crate::WORKER_ARGUMENT;
use crate::task::{Host, Reply, Task};

/// How often the bounds of a running task are looked at, in milliseconds.
const TICK: u8 = 20;

/// As many workers as there have been tasks at once.
pub(super) struct Workers {
    assignment: Assignment,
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
        worker.ask(&wire::encode(assignment), Bounds::default()).map(|()| worker)
    }

    fn ask<T: DeserializeOwned>(&self, question: &[u8], bounds: Bounds) -> Result<T, CannotRun> {
        let answer = wire::send(&self.socket, question)
            .and_then(|()| self.wait_for_answer(bounds))
            .and_then(|()| wire::decode(&wire::receive(&self.socket)?));
        answer.map_err(|error| CannotRun(format!("a worker was lost: {error}")))?
    }

    /// Has the worker stop its case when the bounds expire, and at once if the case is called off.
    fn wait_for_answer(&self, bounds: Bounds) -> io::Result<()> {
        let mut ordered = None;
        loop {
            match poll(&mut [PollFd::new(self.socket.as_fd(), PollFlags::POLLIN)], TICK) {
                Ok(0) | Err(nix::Error::EINTR) => {}
                ready => return ready.map(drop).map_err(io::Error::from),
            }
            let grace = if bounds.is_called_off() { Duration::ZERO } else { bounds.grace };
            if bounds.have_expired() && ordered.replace(grace) != Some(grace) {
                wire::send(&self.socket, &wire::encode(&Order::Stop { grace }))?;
            }
        }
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
    pub fn start(assignment: Assignment) -> Result<Workers, CannotRun> {
        let idle = Mutex::new(vec![Worker::start(&assignment)?]);
        Ok(Workers { assignment, idle })
    }
}

impl Host for Workers {
    fn perform(&self, task: Task, bounds: Bounds) -> Result<Reply, CannotRun> {
        let idle = || self.idle.lock().expect("nothing panics with the list in hand");
        let worker = idle().pop();
        let worker = worker.map_or_else(|| Worker::start(&self.assignment), Ok)?;
        let reply = worker.ask(&wire::encode(&Order::Run(bounds.limits, task)), bounds)?;
        idle().push(worker);
        Ok(reply)
    }
}
