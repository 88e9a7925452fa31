//! Keeps panics away from C and from destructors.

use std::any::Any;
use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::error::refuse;

/// Runs the caller's code, and gives the message of its panic in place of unwinding.
pub(crate) fn contain<R>(work: impl FnOnce() -> R) -> Result<R, String> {
    catch_unwind(AssertUnwindSafe(work)).map_err(|payload| {
        let message = panic_message(&*payload).to_owned();
        // A payload may panic as it is dropped, and so may the payload of that panic.
        catch_unwind(AssertUnwindSafe(|| drop(payload))).unwrap_or_else(std::mem::forget);
        message
    })
}

thread_local!(static IS_IN_CALLBACK: Cell<bool> = const { Cell::new(false) });

/// As `contain`, for code that the core calls in the midst of its own work, and that must not start more.
pub(crate) fn call_back<R>(work: impl FnOnce() -> R) -> Result<R, String> {
    let outer = IS_IN_CALLBACK.replace(true);
    let outcome = contain(work);
    IS_IN_CALLBACK.set(outer);
    outcome
}

#[inline]
pub(crate) fn is_in_callback() -> bool {
    IS_IN_CALLBACK.get()
}

/// Refuses what could wait for a lock or a thread that the core is using to run this callback.
#[inline]
pub(crate) fn refuse_callback() -> crate::Result<()> {
    if is_in_callback() {
        refuse!(State, "Covey is running this code as a callback, such as a waker; make the call after it returns");
    }
    Ok(())
}

pub(crate) fn panic_message(payload: &(dyn Any + Send)) -> &str {
    let text = payload.downcast_ref::<&str>().copied();
    text.or_else(|| payload.downcast_ref::<String>().map(String::as_str)).unwrap_or("no message")
}

/// No lock of this crate guards a state that a panic could leave half changed.
pub(crate) fn lock<T: ?Sized>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
