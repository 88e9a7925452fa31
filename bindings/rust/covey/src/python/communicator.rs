//! A communicator that Python knows is Python's to close, whoever made it.
//!
//! Its [`Membership`] holds the object, so that Python does not close it unasked. The object holds the [`Handle`], and
//! so what Rust has registered, until it does close. Nothing that the object holds leads back to it.

use std::collections::BTreeMap;
use std::ptr::NonNull;
use std::sync::{Arc, Mutex};

use pyo3::prelude::*;
use pyo3::types::{PyCapsule, PyWeakrefReference};

use super::capsule::shared;
use crate::error::refuse;
use crate::guard::{contain, lock};
use crate::handle::{Handle, Membership};
use crate::{Communicator, Result};

/// The open communicators that Python and this crate both know, by the address of the core's handle. It is locked only
/// with the GIL, and no Python code runs meanwhile, so a fork finds it unlocked.
static KNOWN: Mutex<BTreeMap<usize, Known>> = Mutex::new(BTreeMap::new());

struct Known {
    handle: Arc<Handle>,
    object: Py<PyWeakrefReference>,
}

/// Python drops it once the communicator at this address is closed.
struct Farewell(usize);

impl Drop for Farewell {
    fn drop(&mut self) {
        let known = lock(&KNOWN).remove(&self.0);
        _ = contain(|| known.map(|known| known.handle.release_kept_if_closed()));
    }
}

/// The one handle that stands for `object` in this crate. If there is none yet, `first` gives it.
fn acquaint(object: &Bound<'_, PyAny>, address: usize, first: impl FnOnce() -> Arc<Handle>) -> PyResult<Arc<Handle>> {
    if let Some(known) = lock(&KNOWN).get(&address) {
        return Ok(known.handle.clone());
    }
    // Allocating may run Python code, and so other threads, which may close it or come here too.
    let (py, handle) = (object.py(), first());
    let known = Known { handle, object: PyWeakrefReference::new(object)?.unbind() };
    let handle = {
        let mut all = lock(&KNOWN);
        if let Some(earlier) = all.get(&address) {
            return Ok(earlier.handle.clone());
        }
        all.entry(address).or_insert(known).handle.clone()
    };
    let farewell = PyCapsule::new_with_value(py, Farewell(address), c"covey.farewell")?;
    // SAFETY: the thread is attached, and both are objects.
    if unsafe { (shared(py)?.comm_keep)(object.as_ptr(), farewell.as_ptr()) } < 0 {
        return Err(PyErr::fetch(py));
    }
    Ok(handle)
}

/// The membership of a `covey.Communicator`.
pub(super) fn membership_of(object: &Bound<'_, PyAny>) -> PyResult<Arc<Membership>> {
    let py = object.py();
    // SAFETY: the thread is attached.
    let raw = NonNull::new(unsafe { (shared(py)?.comm_handle)(object.as_ptr()) }).ok_or_else(|| PyErr::fetch(py))?;
    // SAFETY: it is open, and no Python code runs before it is retained.
    let handle = acquaint(object, raw.addr().get(), || unsafe { Handle::retain(raw) })?;
    Ok(handle.membership().unwrap_or_else(|| Membership::foreign(handle, Box::new(object.clone().unbind()))))
}

/// The `covey.Communicator` of a handle, which takes it over if it was Rust's.
pub(super) fn object_of<'py>(py: Python<'py>, handle: &Arc<Handle>) -> PyResult<Bound<'py, PyAny>> {
    let (api, address) = (shared(py)?, handle.raw().addr());
    let Some(membership) = handle.membership() else {
        return Ok(known_object(py, address)?);
    };
    if let Some(object) = membership.owner().and_then(|owner| owner.downcast_ref::<Py<PyAny>>()) {
        return Ok(object.bind(py).clone());
    }
    // SAFETY: the thread is attached, the membership keeps the handle open, and the result is a new reference. Threads
    // that come here together get the same object.
    let object = unsafe { Bound::from_owned_ptr_or_err(py, (api.comm_object)(handle.raw())) }?;
    membership.hand_over(Box::new(object.clone().unbind()));
    acquaint(&object, address, || handle.clone())?;
    Ok(object)
}

fn known_object(py: Python<'_>, address: usize) -> Result<Bound<'_, PyAny>> {
    match lock(&KNOWN).get(&address).and_then(|known| known.object.bind(py).upgrade()) {
        Some(object) => Ok(object),
        None => refuse!(State, "the communicator has been closed; keep it for as long as its windows are used"),
    }
}

/// Takes an open `covey.Communicator`, which Python may go on using, in turn. It stays open while this holds it, unless
/// Python closes it; calls then give errors of the kind `State`.
impl FromPyObject<'_, '_> for Communicator {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        membership_of(&object).map(Self::of)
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
