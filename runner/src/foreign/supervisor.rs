//! A worker process: forks for each task, watches the fork, and makes a violation of its death.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use allocheck_foreign::exit;
use allocheck_harness::{CannotRun, Check, Cut, Limits, Stage, Violation, generate};
use allocheck_model::Trace;
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::prctl;
use nix::sys::signal::{SigHandler, Signal, killpg, signal};
use nix::sys::wait::{Id, WaitPidFlag, WaitStatus, waitid, waitpid};
use nix::unistd::{ForkResult, Pid, dup2_stderr, dup2_stdin, fork, setpgid};

use super::journal::Journal;
use super::own_time::OwnTime;
use super::watchdog::{Alarm, Sight, Watchdog};
use super::{Assignment, Order, wire};
use crate::task::{Local, Reply, Task};

/// How often a case is looked at, in milliseconds.
const TICK: u8 = 25;

/// The subject's standard error is dropped when it grows past this.
const MOST_CHATTER: u64 = 8 << 20;

/// How a case ended.
enum End {
    Replied(Vec<u8>),
    Died(WaitStatus),
    Killed(Alarm),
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
        // An order to stop may have crossed the reply of the case that it was for.
        let Order::Run(limits, task) = wire::decode(&wire::receive(&self.socket)?)? else {
            return Ok(());
        };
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
        let end = self.watch(child, limits, results);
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
        self.journal.heartbeat.install();
        let reply = self.local.perform_watched(task, &mut self.journal.writer());
        exit::now(i32::from(wire::send(results, &wire::encode(&reply)).is_err()))
    }

    fn watch(&self, case: Pid, limits: Limits, mut results: impl Read + AsFd) -> io::Result<End> {
        let (started, mut own_time) = (Instant::now(), OwnTime::of(case));
        let mut watchdog = Watchdog::new(limits);
        // The subject may close the pipe and live on, or leave it open in a child of its own and die.
        let mut pipe_is_open = true;
        loop {
            let mut events =
                [self.socket.as_fd(), results.as_fd()].map(|fd| PollFd::new(fd, PollFlags::POLLIN));
            let (count, wait) = if pipe_is_open { (2, TICK) } else { (1, 1) };
            let flags = WaitPidFlag::WEXITED | WaitPidFlag::WNOWAIT | WaitPidFlag::WNOHANG;
            // Asked first, so that a reply that was written just before the end is not missed.
            let status = waitid(Id::Pid(case), flags)?;
            poll(&mut events[..count], wait)?;
            let [has_order, has_reply] = events.map(|event| event.any().unwrap_or(true));
            if has_reply {
                match wire::receive(&mut results) {
                    Ok(reply) => return Ok(End::Replied(reply)),
                    Err(_) => pipe_is_open = false,
                }
            }
            if status != WaitStatus::StillAlive {
                return Ok(End::Died(status));
            }
            if self.chatter.metadata()?.len() > MOST_CHATTER {
                self.chatter.set_len(0)?;
            }
            let heartbeat = &self.journal.heartbeat;
            let sight = Sight {
                own_time: own_time.read(),
                wall_time: started.elapsed(),
                beats: heartbeat.beats.load(Relaxed),
                ops: heartbeat.ops.load(Relaxed),
                is_in_subject: heartbeat.calls_open.load(Relaxed) > 0,
                is_starting: self.journal.position().1 == Stage::Start,
            };
            if let Some(alarm) = watchdog.look(sight) {
                return Ok(End::Killed(alarm));
            }
            if has_order {
                match wire::decode(&wire::receive(&self.socket)?)? {
                    Order::Stop { grace } if grace > Duration::ZERO => {
                        watchdog.stop_by(sight.wall_time + grace);
                    }
                    _ => return Ok(End::Killed(Alarm::Cut(Cut::Stopped))),
                }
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
        let ((mut run, ops), mut words) = (self.journal.read(), self.last_words());
        let lacks_a_symbol = words.last().is_some_and(|line| line.contains("undefined symbol"));
        // Each with whether the machine's load can be the cause.
        let death = match end {
            End::Died(WaitStatus::Exited(_, status))
                if status == exit::CANNOT_RUN || lacks_a_symbol =>
            {
                if run.violation.is_none() {
                    words.reverse();
                    return Err(CannotRun(words.join("\n  after: ")));
                }
                None
            }
            End::Died(WaitStatus::Exited(_, exit::ENDLESS_CALLS)) => {
                Some((Check::Hang, "one op keeps calling the driver".into(), false))
            }
            End::Died(WaitStatus::Exited(_, status)) => {
                Some((Check::Crash, format!("it exited with status {status}"), false))
            }
            End::Died(WaitStatus::Signaled(_, signal, _)) => Some((
                Check::Crash,
                format!("it was killed by {signal}"),
                signal == Signal::SIGKILL,
            )),
            End::Killed(Alarm::Hang(timeout)) => {
                Some((Check::Hang, format!("one op made no progress for {timeout:?}"), true))
            }
            End::Killed(Alarm::Cut(cut)) => {
                run.cut = Some(cut);
                None
            }
            End::Died(_) | End::Replied(_) => unreachable!("only an exit is waited for"),
        };
        if let Some((check, what, may_be_load)) = death {
            words.insert(0, what);
            let (step, stage) = self.journal.position();
            run.worsen(Violation {
                step,
                stage,
                may_be_load,
                ..*check.broken(words.join("\n    "))
            });
        }
        if let Task::Explore(plan, tape) = task
            && (run.violation.is_some() || !run.findings.is_empty())
        {
            run.trace = Some(Trace::new(generate::setup_of(plan, tape), ops));
        }
        Ok(Reply::Run(run.into()))
    }
}
