//! Checks a GPU allocator on generated sequences, with no GPU.
//!
//! Implement [`Allocator`] and call [`assert_correct`] from a test:
//!
//! ```
//! use allocheck_harness::model::{AllocError, Allocation, Allocator, Device, Request};
//!
//! struct Direct;
//!
//! impl Allocator for Direct {
//!     fn alloc(&mut self, device: &mut dyn Device, request: Request) -> Result<Allocation, AllocError> {
//!         if request.size.0 == 0 {
//!             return Ok(Allocation::NULL);
//!         }
//!         Ok(Allocation::at(device.malloc(request.size)?))
//!     }
//!
//!     fn free(&mut self, device: &mut dyn Device, allocation: Allocation, _: Request) {
//!         device.free(allocation.address).expect("the address came from the driver");
//!     }
//! }
//!
//! allocheck_harness::assert_correct(|_setup, _device| Direct);
//! ```
//!
//! A case is a tape of words. [`generate`] turns it into a setup and ops, a [`Session`] runs and checks
//! them, [`shrink`] cuts a failure down, and a [`Campaign`] does all that for many cases.

mod bounds;
mod campaign;
mod check;
mod checks;
mod coverage;
mod exec;
mod failure;
pub mod generate;
mod guard;
mod replay;
mod session;
pub mod shrink;
mod subject;
mod transcript;
mod verdict;

pub use allocheck_model as model;
pub use bounds::{Bounds, Clock, Cut, Limits, Watcher};
pub use campaign::{Budget, Campaign, Progress, Report, Shard};
pub use check::{Check, Class, Stage, Violation};
pub use checks::Live;
pub use coverage::{Coverage, Reached};
pub use exec::{Caller, Executor, Response, Usage, change_device};
pub use failure::Failure;
pub use generate::Plan;
pub use guard::catch_crash;
pub use replay::{
    Course, Mismatch, Observer, RecordedPeaks, Replay, replay, replay_watched, replay_without_model,
};
pub use session::Session;
pub use subject::{CannotRun, Factory, InProcess, Run, Subject, trace_of};
pub use transcript::{Answer, Transcript, transcribe};
pub use verdict::{Judgement, Verdict};

use std::io::Write;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use model::{Allocator, Device, Setup};

const CASES_IN_A_TEST: u64 = 2_000;

/// How long a test goes without a word.
const SILENCE: Duration = Duration::from_secs(10);

/// Runs a default campaign on the allocators that `new` makes, one for each case.
///
/// For another seed or length, or to claim a policy, make a [`Campaign`].
///
/// # Panics
/// With the shrunk trace if a check fails, and with the reason if the run is inconclusive.
#[track_caller]
pub fn assert_correct<A: Allocator + 'static>(
    new: impl Fn(&Setup, &mut dyn Device) -> A + Send + Sync + 'static,
) -> Report {
    let cases_done = &AtomicU64::new(0);
    let progress = |progress| {
        if let Progress::Checking { cases, .. } = progress {
            cases_done.store(cases, Relaxed);
        }
    };
    let budget = Budget::Cases(CASES_IN_A_TEST);
    let campaign = Campaign { budget, progress: &progress, ..Campaign::default() };
    let report = std::thread::scope(|scope| {
        let (_running, ended) = mpsc::channel::<()>();
        scope.spawn(move || {
            while ended.recv_timeout(SILENCE) == Err(RecvTimeoutError::Timeout) {
                // Not `eprintln!`, whose output a test holds back until it has ended.
                let done = cases_done.load(Relaxed);
                let _ = writeln!(std::io::stderr(), "allocheck: {done} of {CASES_IN_A_TEST} cases");
            }
        });
        campaign.run(&InProcess::new(new))
    });
    let report = report.unwrap_or_else(|error| panic!("{error}"));
    report.assert_passed();
    report
}
