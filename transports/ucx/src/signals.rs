//! Restores the process's signal handlers.
//!
//! Merely loading libucs puts a backtrace printer in place of Python's fault handler, and makes
//! SIGHUP raise the log level instead of ending the process. It does so before any code of ours can
//! ask it not to, so this undoes it in the same `dlopen`.

use std::{env, mem, ptr};

use libc::{SIGBUS, SIGFPE, SIGHUP, SIGILL, SIGSEGV, c_int, c_void};
use tfwire_ucx_sys::ucs_debug_disable_signal;

#[used]
#[unsafe(link_section = ".init_array")]
static ON_LOAD: extern "C" fn() = restore;

extern "C" fn restore() {
    let asked_for = ["UCX_HANDLE_ERRORS", "UCX_ERROR_SIGNALS", "UCX_DEBUG_SIGNO"];
    if asked_for.iter().any(|variable| env::var_os(variable).is_some()) {
        return;
    }
    for signal in [SIGILL, SIGSEGV, SIGBUS, SIGFPE, SIGHUP].into_iter().filter(|&it| is_taken(it)) {
        // SAFETY: it only reinstalls the handler that libucs found.
        unsafe { ucs_debug_disable_signal(signal) };
    }
}

/// Whether the handler is libucs's. If UCX was loaded earlier, the program may have replaced it.
fn is_taken(signal: c_int) -> bool {
    // SAFETY: all zeros is a valid action, and nothing is installed.
    let handler = unsafe {
        let mut action: libc::sigaction = mem::zeroed();
        libc::sigaction(signal, ptr::null(), &mut action);
        action.sa_sigaction
    };
    library_of(handler as *const c_void) == library_of(ucs_debug_disable_signal as *const c_void)
}

fn library_of(code: *const c_void) -> *mut c_void {
    // SAFETY: `dladdr` takes any address, and leaves the zeros if it is in no library.
    unsafe {
        let mut info: libc::Dl_info = mem::zeroed();
        libc::dladdr(code, &mut info);
        info.dli_fbase
    }
}
