//! How a failure leaves the library.

use std::cell::RefCell;
use std::ffi::{CString, c_char};
use std::io::Write;
use std::panic::{AssertUnwindSafe, catch_unwind};

thread_local! {
    static LAST: RefCell<CString> = RefCell::default();
}

/// Keeps a text for the caller to read, in place of the last.
pub(crate) fn keep(text: String) {
    // A thread that is ending has nowhere to keep it.
    let _ = LAST.try_with(|last| last.replace(CString::new(text).unwrap_or_default()));
}

pub(crate) fn last() -> *const c_char {
    LAST.try_with(|last| last.borrow().as_ptr()).unwrap_or(c"the allocator failed".as_ptr())
}

/// For the functions that have no way to return an error.
pub(crate) fn print_last() {
    let _ = LAST.try_with(|last| {
        writeln!(std::io::stderr(), "allocheck: {}", last.borrow().to_string_lossy())
    });
}

/// Runs `work`. If it fails or panics, its message is kept.
#[inline]
pub(crate) fn contained<T>(work: impl FnOnce() -> Result<T, String>) -> Option<T> {
    let result = catch_unwind(AssertUnwindSafe(work));
    result.unwrap_or_else(|_| Err("the allocheck allocator panicked".into())).map_err(keep).ok()
}

/// Throws the last message as a `c10::Error`, which Python sees as a `RuntimeError`. Returns only if
/// PyTorch is not in this process.
#[cold]
pub(crate) fn throw_under_pytorch() {
    type CheckFail = extern "C-unwind" fn(*const c_char, *const c_char, u32, *const c_char);
    #[cfg(target_os = "linux")]
    // SAFETY: with RTLD_NOLOAD nothing is loaded, and this is the type in the symbol's name.
    let fail = unsafe {
        const RTLD_NOLOAD: i32 = 4;
        let c10 = libloading::os::unix::Library::open(
            Some("libc10.so"),
            libloading::os::unix::RTLD_LAZY | RTLD_NOLOAD,
        );
        c10.and_then(|c10| {
            c10.get::<CheckFail>("_ZN3c106detail14torchCheckFailEPKcS2_jS2_").map(|fail| *fail)
        })
        .ok()
    };
    #[cfg(not(target_os = "linux"))]
    let fail: Option<CheckFail> = None;
    if let Some(fail) = fail {
        fail(c"allocheck_malloc".as_ptr(), c"allocheck".as_ptr(), 0, last());
    }
}
