//! Turns a subject's panic into a violation, without the usual noise on standard error.

use std::cell::Cell;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Once;

use allocheck_model::sim::{EndlessCalls, Heartbeat};

use crate::{CannotRun, Check, Violation};

thread_local! {
    static IN_SUBJECT: Cell<bool> = const { Cell::new(false) };
}

/// Silences panics inside [`guarded`], and leaves all others to the hook that was there.
fn silence_subject_panics() {
    static INSTALLED: Once = Once::new();
    INSTALLED.call_once(|| {
        let usual = panic::take_hook();
        panic::set_hook(Box::new(move |info| {
            if !IN_SUBJECT.get() {
                usual(info);
            }
        }));
    });
}

/// Runs a subject's code outside any session. A panic is a violation.
pub fn catch_crash<T>(call: impl FnOnce() -> T) -> Result<Result<T, Box<Violation>>, CannotRun> {
    silence_subject_panics();
    match guarded(|| unless_it_cannot_run(call)) {
        Ok(result) => result.map(Ok),
        Err(crash) => Ok(Err(crash)),
    }
}

/// Runs a call of the subject's. The subject must not be used again if it fails.
#[inline]
pub(crate) fn guarded<T>(call: impl FnOnce() -> T) -> Result<T, Box<Violation>> {
    IN_SUBJECT.set(true);
    let result = Heartbeat::during(|| panic::catch_unwind(AssertUnwindSafe(call)));
    IN_SUBJECT.set(false);
    result.map_err(|payload| {
        if payload.is::<EndlessCalls>() {
            return Check::Hang.broken("one op keeps calling the driver");
        }
        let message = payload.downcast_ref::<String>().map(String::as_str);
        let message = message.or(payload.downcast_ref::<&str>().copied()).unwrap_or("a panic");
        match payload.downcast_ref::<Violation>() {
            Some(violation) => Box::new(violation.clone()),
            None => Check::Crash.broken(message),
        }
    })
}

/// A factory that lacks something of the machine's, such as a GPU, says so by unwinding with the reason.
fn unless_it_cannot_run<T>(make: impl FnOnce() -> T) -> Result<T, CannotRun> {
    let made = panic::catch_unwind(AssertUnwindSafe(make));
    made.map_err(|payload| *payload.downcast().unwrap_or_else(|other| panic::resume_unwind(other)))
}
