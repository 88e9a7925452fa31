//! A communicator that Python knows is Python's to close, whoever made it. Its [`Handle`] holds the object, so that
//! Python does not close it unasked.

use std::ptr::NonNull;
use std::sync::Arc;

use pyo3::prelude::*;

use super::capsule::shared;
use super::{held, hold};
use crate::handle::{Handle, Membership};
use crate::{Communicator, Error, ErrorKind};

/// A handle for a `covey.Communicator`.
pub(super) fn handle_of(object: &Bound<'_, PyAny>) -> PyResult<Arc<Handle>> {
    let py = object.py();
    // SAFETY: the thread is attached.
    let raw = NonNull::new(unsafe { (shared(py)?.comm_handle)(object.as_ptr()) }).ok_or_else(|| PyErr::fetch(py))?;
    // SAFETY: it is open, since no Python code has run meanwhile.
    let handle = unsafe { Handle::retain(raw) };
    hold(&handle.owner, object);
    Ok(handle)
}

/// The `covey.Communicator` of a handle, which takes it over if it was Rust's.
pub(super) fn object_of<'py>(py: Python<'py>, handle: &Handle) -> PyResult<Bound<'py, PyAny>> {
    // First, since a membership that ends after another thread has handed it over closes nothing.
    let membership = handle.membership();
    if let Some(object) = held(py, &handle.owner) {
        return Ok(object);
    }
    let api = shared(py)?;
    let Some(_open) = membership else {
        let message = "this window's communicator has been dropped, which closed it; hand the window to Python first";
        return Err(Error::new(ErrorKind::State, message).into());
    };
    // SAFETY: the thread is attached, the membership keeps the handle open, and the result is a new reference. Threads
    // that come here together get the same object.
    let object = unsafe { Bound::from_owned_ptr_or_err(py, (api.comm_object)(handle.raw())) }?;
    hold(&handle.owner, &object);
    Ok(object)
}

/// Takes an open `covey.Communicator`, which Python may go on using, in turn. It stays open while this holds it, unless
/// Python closes it; calls then give errors of the kind `State`.
impl FromPyObject<'_, '_> for Communicator {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        handle_of(&object).map(Membership::new).map(Self::of)
    }
}

/// Gives the `covey.Communicator` that this came from. One that was made in Rust becomes Python's, from then on.
impl<'py> IntoPyObject<'py> for &Communicator {
    type Target = PyAny;
    type Output = Bound<'py, PyAny>;
    type Error = PyErr;

    fn into_pyobject(self, py: Python<'py>) -> PyResult<Self::Output> {
        object_of(py, self.handle())
    }
}

/// As for a reference.
impl<'py> IntoPyObject<'py> for Communicator {
    type Target = PyAny;
    type Output = Bound<'py, PyAny>;
    type Error = PyErr;

    fn into_pyobject(self, py: Python<'py>) -> PyResult<Self::Output> {
        (&self).into_pyobject(py)
    }
}
