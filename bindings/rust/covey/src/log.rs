//! Passes the core's log to `tracing`.

use std::cell::Cell;
use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::Once;

use covey_sys as sys;
use tracing::subscriber::NoSubscriber;

use crate::guard::call_back;

pub(crate) fn redirect() {
    static ONCE: Once = Once::new();
    // Python's core has one callback for all extensions, so one that has no use for it must leave it to the others.
    #[cfg(feature = "pyo3")]
    if !ONCE.is_completed() && crate::python::is_shared() && !has_subscriber() {
        return;
    }
    // SAFETY: the callback uses no context, and may run on any thread.
    ONCE.call_once(|| unsafe { sys::covey_log_redirect(Some(forward), std::ptr::null_mut()) });
}

thread_local!(static IS_IN_SUBSCRIBER: Cell<bool> = const { Cell::new(false) });

/// Whether this thread is handling a line of the core's.
pub(crate) fn is_in_subscriber() -> bool {
    IS_IN_SUBSCRIBER.get()
}

fn has_subscriber() -> bool {
    !tracing::dispatcher::get_default(|dispatcher| dispatcher.is::<NoSubscriber>())
}

/// With no subscriber the line stays the core's, so that a warning is not lost.
unsafe extern "C" fn forward(level: sys::covey_log_level, line: *const c_char, _: *mut c_void) -> c_int {
    let outer = IS_IN_SUBSCRIBER.replace(true);
    let taken = call_back(|| {
        if !has_subscriber() {
            return false;
        }
        // SAFETY: the core passes a string.
        let line = unsafe { CStr::from_ptr(line) }.to_string_lossy();
        match level {
            sys::COVEY_LOG_ERROR => tracing::error!(target: "covey", "{line}"),
            sys::COVEY_LOG_WARN => tracing::warn!(target: "covey", "{line}"),
            sys::COVEY_LOG_INFO => tracing::info!(target: "covey", "{line}"),
            _ => tracing::debug!(target: "covey", "{line}"),
        }
        true
    });
    IS_IN_SUBSCRIBER.set(outer);
    taken.unwrap_or(false).into()
}
