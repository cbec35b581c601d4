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

mod campaign;
mod check;
mod failure;
pub mod generate;
mod guard;
mod reach;
mod replay;
mod session;
pub mod shrink;
mod subject;
mod transcript;

pub use allocheck_model as model;
pub use campaign::{Budget, Campaign, Progress, Report, Shard};
pub use check::{Check, Class, Violation};
pub use failure::Failure;
pub use generate::Plan;
pub use reach::{Reach, Reached};
pub use replay::{
    Course, Departure, Replay, ReplayVerdict, Unchecked, Usage, replay, replay_without_model,
};
pub use session::{Live, Session};
pub use subject::{CannotRun, Factory, InProcess, Run, Subject, trace_of};
pub use transcript::{Answer, Transcript, transcribe};

use model::{Allocator, Device, Setup};

/// Runs a default campaign on the allocators that `new` makes, one for each case.
///
/// For another seed or length, or to claim a policy, make a [`Campaign`].
///
/// # Panics
/// With the shrunk trace, if a check fails.
#[track_caller]
pub fn assert_correct<A: Allocator + 'static>(
    new: impl Fn(&Setup, &mut dyn Device) -> A + Send + Sync + 'static,
) -> Report {
    let campaign = Campaign { budget: Budget::Cases(2_000), ..Campaign::default() };
    match campaign.run(&InProcess::new(new)) {
        Ok(Report { failure: Some(failure), .. }) => panic!("\n{failure}"),
        Ok(report) => report,
        Err(error) => panic!("{error}"),
    }
}
