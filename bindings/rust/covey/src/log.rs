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
        #[cfg(feature = "pyo3")]
        if crate::python::is_shared() && !crate::python::is_pythons_thread() {
            return emit_aside(level, line.into_owned());
        }
        emit(level, &line);
        true
    });
    IS_IN_SUBSCRIBER.set(outer);
    taken.unwrap_or(false).into()
}

fn emit(level: sys::covey_log_level, line: &str) {
    match level {
        sys::COVEY_LOG_ERROR => tracing::error!(target: "covey", "{line}"),
        sys::COVEY_LOG_WARN => tracing::warn!(target: "covey", "{line}"),
        sys::COVEY_LOG_INFO => tracing::info!(target: "covey", "{line}"),
        _ => tracing::debug!(target: "covey", "{line}"),
    }
}

/// The core's threads log with locks held. A subscriber may wait for the GIL, whose holder may need those locks, and
/// Python's collector may close a communicator on its thread. So they wait only a moment, which keeps lines in order.
#[cfg(feature = "pyo3")]
fn emit_aside(level: sys::covey_log_level, line: String) -> bool {
    const PATIENCE: std::time::Duration = std::time::Duration::from_millis(50);
    let (running, ended) = std::sync::mpsc::channel::<()>();
    let dispatcher = tracing::dispatcher::get_default(Clone::clone);
    let emitter = crate::background::spawn("covey-log", move || {
        _ = call_back(|| tracing::dispatcher::with_default(&dispatcher, || emit(level, &line)));
        drop(running);
    });
    _ = ended.recv_timeout(PATIENCE);
    emitter.is_ok()
}
