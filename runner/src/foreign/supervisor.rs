//! A worker process: forks for each task, watches the fork, and makes a violation of its death.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use allocheck_foreign::{exit, pulse};
use allocheck_harness::{CannotRun, Check, Run, Violation, generate};
use allocheck_model::Trace;
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::prctl;
use nix::sys::signal::{SigHandler, Signal, killpg, signal};
use nix::sys::wait::{Id, WaitPidFlag, WaitStatus, waitid, waitpid};
use nix::unistd::{ForkResult, Pid, dup2_stderr, dup2_stdin, fork, setpgid};

use super::journal::Journal;
use super::{Assignment, wire};
use crate::task::{Local, Reply, Task};

/// How often a case is looked at, in milliseconds.
const TICK: u8 = 25;

/// How long a subject may take to load and start.
const TIMEOUT_AT_THE_START: Duration = Duration::from_secs(30);

/// How long a benchmark may go without a sign of life, since its loop gives none.
const TIMEOUT_WHILE_TIMING: Duration = Duration::from_secs(300);

/// A generated case that is still making progress after this long is given up, with no verdict.
const LONGEST_CASE: Duration = Duration::from_secs(30);

/// The subject's standard error is dropped when it grows past this.
const MOST_CHATTER: u64 = 8 << 20;

/// How a case ended.
enum End {
    Replied(Vec<u8>),
    Died(WaitStatus),
    Stuck(Duration),
    TooSlow,
}

struct Supervisor {
    socket: UnixStream,
    local: Local,
    journal: &'static Journal,
    /// The standard error of this process, and so of every case.
    chatter: File,
}

/// Serves the socket on standard input until it closes.
pub(crate) fn serve() -> io::Result<()> {
    exit::report_to_supervisor();
    let socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    dup2_stdin(File::open("/dev/null")?)?;
    let (foreign, gpu): Assignment = wire::decode(&wire::receive(&socket)?)?;
    let prepared = foreign.prepare(gpu);
    wire::send(&socket, &wire::encode(&prepared.as_ref().map(drop)))?;
    let Ok(local) = prepared else { return Ok(()) };

    let chatter = File::from(memfd_create("stderr", MFdFlags::MFD_CLOEXEC)?);
    fcntl(&chatter, FcntlArg::F_SETFL(OFlag::O_APPEND))?;
    dup2_stderr(&chatter)?;
    let supervisor = Supervisor { socket, local, journal: Journal::shared()?, chatter };
    let served = std::iter::repeat(()).try_for_each(|()| supervisor.serve_one());
    // The peers' destructors would call a driver that is not there.
    exit::now(i32::from(served.is_err_and(|error| error.kind() != io::ErrorKind::UnexpectedEof)))
}

impl Supervisor {
    fn serve_one(&self) -> io::Result<()> {
        let (timeout, task): (Duration, Task) = wire::decode(&wire::receive(&self.socket)?)?;
        self.journal.clear();
        self.chatter.set_len(0)?;
        let (results, writer) = io::pipe()?;
        #[allow(unsafe_code, reason = "a fork is what makes a case cheap")]
        // SAFETY: a worker has one thread.
        let ForkResult::Parent { child } = (unsafe { fork() })? else {
            self.be_the_case(&task, writer)
        };
        drop(writer);
        // Both sides do this, so that the group exists whichever runs first.
        let _ = setpgid(child, child);
        let end = self.watch(child, &task, timeout, results);
        let _ = (killpg(child, Signal::SIGKILL), waitpid(child, None));
        match end? {
            End::Replied(reply) => wire::send(&self.socket, &reply),
            end => wire::send(&self.socket, &wire::encode(&self.post_mortem(&task, end))),
        }
    }

    fn be_the_case(&self, task: &Task, results: impl Write) -> ! {
        let _ =
            (setpgid(Pid::from_raw(0), Pid::from_raw(0)), prctl::set_pdeathsig(Signal::SIGKILL));
        // Shrinking a crash would otherwise leave a core file for every try.
        let _ = prctl::set_dumpable(false);
        #[allow(unsafe_code, reason = "Rust's own handler would hide a fault in the guard page")]
        // SAFETY: it installs no handler.
        let _ = unsafe { signal(Signal::SIGSEGV, SigHandler::SigDfl) };
        pulse::report_to(&self.journal.pulse);
        let reply = self.local.perform_watched(task, &mut |step, op| self.journal.note(step, op));
        exit::now(i32::from(wire::send(results, &wire::encode(&reply)).is_err()))
    }

    fn watch(
        &self,
        case: Pid,
        task: &Task,
        timeout: Duration,
        mut results: impl Read + AsFd,
    ) -> io::Result<End> {
        let started = Instant::now();
        let (mut pulse, mut last_beat) = (0, started);
        let death =
            |flags| waitid(Id::Pid(case), WaitPidFlag::WEXITED | WaitPidFlag::WNOWAIT | flags);
        loop {
            let mut events =
                [results.as_fd(), self.socket.as_fd()].map(|fd| PollFd::new(fd, PollFlags::POLLIN));
            poll(&mut events, TICK)?;
            match events.map(|event| event.any().unwrap_or(true)) {
                [_, true] => return Err(io::ErrorKind::UnexpectedEof.into()),
                [true, _] => {
                    let reply = wire::receive(&mut results).map(End::Replied);
                    return reply.or_else(|_| Ok(End::Died(death(WaitPidFlag::empty())?)));
                }
                _ => {}
            }
            if self.chatter.metadata()?.len() > MOST_CHATTER {
                self.chatter.set_len(0)?;
            }
            if std::mem::replace(&mut pulse, self.journal.pulse.load(Relaxed)) != pulse {
                last_beat = Instant::now();
            }
            let timeout = match task {
                Task::Time(_) => TIMEOUT_WHILE_TIMING,
                _ if pulse == 0 => TIMEOUT_AT_THE_START.max(timeout),
                _ => timeout,
            };
            if last_beat.elapsed() > timeout {
                return Ok(End::Stuck(timeout));
            }
            let is_alive = last_beat.elapsed() < Duration::from_millis(2 * u64::from(TICK));
            if matches!(task, Task::Explore(..)) && started.elapsed() > LONGEST_CASE && is_alive {
                return Ok(End::TooSlow);
            }
        }
    }

    /// The last few lines of the case's standard error.
    fn last_words(&self) -> Vec<String> {
        let length = self.chatter.metadata().map_or(0, |metadata| metadata.len());
        let mut tail = vec![0; length.min(4096) as usize];
        let offset = length - tail.len() as u64;
        let _ = self.chatter.read_exact_at(&mut tail, offset);
        let tail = String::from_utf8_lossy(&tail);
        // c10 follows a message with its own backtrace.
        let is_telling = |line: &&str| {
            !line.is_empty()
                && !line.starts_with("frame #")
                && !line.starts_with("Exception raised from")
        };
        let lines: Vec<_> = tail
            .lines()
            .map(str::trim)
            .filter(is_telling)
            .map(|line| line.replace(char::is_control, " "))
            .collect();
        lines[lines.len().saturating_sub(4)..].to_vec()
    }

    fn post_mortem(&self, task: &Task, end: End) -> Result<Reply, CannotRun> {
        let (step, mut words) = (self.journal.step.load(Relaxed), self.last_words());
        let mut run = Run { ops: step as u64, ..Run::default() };
        let lacks_a_symbol = words.last().is_some_and(|line| line.contains("undefined symbol"));
        let (check, what) = match end {
            End::Died(WaitStatus::Exited(_, status))
                if status == exit::CANNOT_RUN || lacks_a_symbol =>
            {
                words.reverse();
                return Err(CannotRun(words.join("\n  after: ")));
            }
            End::Died(WaitStatus::Exited(_, exit::ENDLESS_CALLS)) => {
                (Check::Hang, "one op keeps calling the driver".into())
            }
            End::Died(WaitStatus::Exited(_, status)) => {
                (Check::Crash, format!("it exited with status {status}"))
            }
            End::Died(WaitStatus::Signaled(_, signal, _)) => {
                (Check::Crash, format!("it was killed by {signal}"))
            }
            End::Stuck(timeout) => (Check::Hang, format!("one op took more than {timeout:?}")),
            _ => {
                run.reach.cut_short = 1;
                return Ok(Reply::Run(run.into()));
            }
        };
        words.insert(0, what);
        let step = if let Task::Threaded(trace, _) = task {
            trace.ops.len().saturating_sub(1)
        } else {
            step
        };
        run.violation = Some(Violation { step, ..*check.broken(words.join("\n    ")) });
        if let Task::Explore(plan, tape) = task {
            run.trace = Some(Trace::new(generate::setup_of(plan, tape), self.journal.ops()));
        }
        Ok(Reply::Run(run.into()))
    }
}
