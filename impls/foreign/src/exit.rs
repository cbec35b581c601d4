//! How a case ends when nothing can be returned or unwound, because foreign frames are in the way.

use std::io::Write;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

/// The exit status of a case that could not be run. The last line of its standard error says why.
pub const CANNOT_RUN: i32 = 86;

/// The exit status of a case that kept calling the driver.
pub const ENDLESS_CALLS: i32 = 87;

static SUPERVISED: AtomicBool = AtomicBool::new(false);

/// Says that a supervisor reads this process's status. Without one it is the command's own.
pub fn report_to_supervisor() {
    SUPERVISED.store(true, Relaxed);
}

/// Ends the process at once, running no destructor of the subject's.
pub fn now(status: i32) -> ! {
    // SAFETY: `_exit` has no preconditions.
    unsafe { libc::_exit(status) }
}

/// Ends the case with no verdict.
pub fn cannot_run(why: impl std::fmt::Display) -> ! {
    let _ = writeln!(std::io::stderr(), "\n{}", why.to_string().replace('\n', " "));
    now(if SUPERVISED.load(Relaxed) { CANNOT_RUN } else { 2 })
}
