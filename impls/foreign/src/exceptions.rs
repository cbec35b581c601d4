//! Catches a C++ exception, which Rust cannot do and a C++ compiler is not at hand to.
//!
//! An exception is how a pluggable allocator should say that it is out of memory (R64), so a case has to
//! go on after one. One frame of assembly has an unwinding personality that takes every exception.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};

/// An exception in flight. Dropping it destroys it, as the end of a `catch` block does.
pub(super) struct Exception {
    object: *mut c_void,
}

/// A symbol of the C++ runtime that the subject has brought with it.
fn runtime<F: Copy>(name: &CStr) -> F {
    // SAFETY: with RTLD_NOLOAD this only looks among the libraries that are loaded.
    let symbol = [c"libstdc++.so.6", c"libc++abi.so.1"].into_iter().find_map(|library| unsafe {
        let handle = libc::dlopen(library.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD);
        (!handle.is_null()).then(|| libc::dlsym(handle, name.as_ptr()))
    });
    let Some(symbol) = symbol.filter(|symbol| !symbol.is_null()) else {
        panic!("an exception of an unknown runtime left the library");
    };
    // SAFETY: each caller names the function's true type.
    unsafe { std::mem::transmute_copy(&symbol) }
}

/// The size of `_Unwind_Exception`, which the thrown object follows.
const UNWIND_HEADER: usize = 32;

/// The virtual function in a slot of an object's table, which the Itanium C++ ABI lays out.
///
/// # Safety
/// `object` must have such a slot, with a function of type `F`.
unsafe fn virtual_function<F: Copy>(object: *const c_void, slot: usize) -> F {
    // SAFETY: passed on to the caller.
    unsafe { *(*object.cast::<*const F>()).add(slot) }
}

impl Exception {
    /// Whether it is a `std::bad_alloc`, or says that it is out of memory.
    pub fn is_out_of_memory(&self) -> bool {
        const WHAT: usize = 2;
        let says_so = |exception: *mut c_void| {
            // SAFETY: `what` follows the two destructors of a `std::exception`, and gives a C string.
            let text = unsafe {
                let what: extern "C" fn(*mut c_void) -> *const c_char =
                    virtual_function(exception, WHAT);
                CStr::from_ptr(what(exception)).to_string_lossy()
            };
            text.to_lowercase().replace([' ', '_', '-'], "").contains("outofmemory")
        };
        self.caught_as(c"_ZTISt9bad_alloc").is_some()
            || self.caught_as(c"_ZTISt9exception").is_some_and(says_so)
    }

    /// What a `catch` of the class with this `type_info` would get.
    fn caught_as(&self, type_info: &CStr) -> Option<*mut c_void> {
        type CanCatch =
            extern "C" fn(*const c_void, *const c_void, &mut *mut c_void, c_uint) -> bool;
        /// `__do_catch` in libstdc++, and `can_catch` in libc++abi.
        const CAN_CATCH: usize = 4;
        let thrown = runtime::<extern "C" fn() -> *const c_void>(c"__cxa_current_exception_type")();
        let (class, mut object) = (runtime::<*const c_void>(type_info), self.object);
        // SAFETY: `class` is a `type_info` of the runtime's own.
        let can_catch: CanCatch = unsafe { virtual_function(class, CAN_CATCH) };
        (!thrown.is_null() && can_catch(class, thrown, &mut object, 1)).then_some(object)
    }

    /// Ends the process as an uncaught exception does, which prints its type and its message.
    pub fn terminate(self) -> ! {
        runtime::<extern "C" fn() -> !>(c"_ZSt9terminatev")()
    }
}

impl Drop for Exception {
    fn drop(&mut self) {
        runtime::<extern "C" fn()>(c"__cxa_end_catch")();
    }
}

/// Runs `call`, which is nothing but calls of foreign code.
pub(super) fn catch<T, F: FnOnce() -> T>(call: F) -> Result<T, Exception> {
    extern "C-unwind" fn run<T, F: FnOnce() -> T>(state: &mut (Option<F>, Option<T>)) {
        state.1 = state.0.take().map(|call| call());
    }
    let mut state = (Some(call), None);
    // SAFETY: `run` gets the argument of its own type, and nothing in the frames between needs a drop
    // that unwinding would not give it.
    let thrown = unsafe { try_call((&raw mut state).cast(), run::<T, F> as *const c_void) };
    state.1.ok_or_else(|| {
        runtime::<extern "C" fn(*mut c_void) -> *mut c_void>(c"__cxa_begin_catch")(thrown);
        Exception { object: thrown.wrapping_byte_add(UNWIND_HEADER) }
    })
}

/// Calls `function(argument)`, and returns the exception that it threw, if it did.
#[cfg(target_arch = "x86_64")]
#[unsafe(naked)]
unsafe extern "C" fn try_call(argument: *mut c_void, function: *const c_void) -> *mut c_void {
    std::arch::naked_asm!(
        ".cfi_startproc",
        ".cfi_personality 0x1b, {personality}",
        "push rax",
        ".cfi_adjust_cfa_offset 8",
        "call rsi",
        // A return and a catch both go on from here.
        "pop rcx",
        ".cfi_adjust_cfa_offset -8",
        "ret",
        ".cfi_endproc",
        personality = sym personality,
    )
}

/// Elsewhere an exception ends the case as a crash.
#[cfg(not(target_arch = "x86_64"))]
unsafe extern "C" fn try_call(argument: *mut c_void, function: *const c_void) -> *mut c_void {
    // SAFETY: the caller passes a function that takes the argument.
    unsafe { std::mem::transmute::<_, extern "C-unwind" fn(*mut c_void)>(function)(argument) };
    std::ptr::null_mut()
}

#[cfg(target_arch = "x86_64")]
extern "C" fn personality(
    _: c_int,
    actions: c_int,
    _: u64,
    exception: usize,
    frame: *mut c_void,
) -> c_int {
    const SEARCH_PHASE: c_int = 1;
    const HANDLER_FOUND: c_int = 6;
    const INSTALL_CONTEXT: c_int = 7;
    unsafe extern "C" {
        fn _Unwind_SetGR(frame: *mut c_void, register: c_int, value: usize);
    }
    if actions & SEARCH_PHASE != 0 {
        return HANDLER_FOUND;
    }
    // SAFETY: `frame` is the unwinder's own, and register 0 holds the result of `try_call`.
    unsafe { _Unwind_SetGR(frame, 0, exception) };
    INSTALL_CONTEXT
}
