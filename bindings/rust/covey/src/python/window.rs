//! Windows, which change hands without the other ranks.

use std::ffi::CStr;
use std::ptr::{self, NonNull};

use covey_sys as sys;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyCapsule;

use super::capsule::shared;
use super::communicator::{handle_of, object_of};
use super::{held, hold};
use crate::{AsStream, Element, Stream, Window};

const STREAM_OWNER: &CStr = c"covey.stream_owner";

/// `CU_STREAM_LEGACY` and `CU_STREAM_PER_THREAD`. The default stream is the first, and waits for the second.
const DEFAULT_STREAMS: [usize; 2] = [1, 2];

/// Takes a `covey.Window` on a GPU as an argument does, but gives it `stream`, which the caller orders with Python's.
///
/// Ranks that are threads need this for a window whose calls Python would put on the default stream, which they share.
/// Python's window holds each stream that it is given, so reuse them.
pub fn window_on<T: Element>(object: &Bound<'_, PyAny>, stream: &impl AsStream) -> PyResult<Window<T>> {
    take(object, Some(stream.to_stream()))
}

fn take<T: Element>(object: &Bound<'_, PyAny>, chosen: Option<Stream>) -> PyResult<Window<T>> {
    let (py, mut comm, mut stream) = (object.py(), ptr::null_mut(), ptr::null_mut());
    let api = shared(py)?;
    // SAFETY: the thread is attached, and the results are new references. The object retains the core's window.
    let (raw, comm, stream_owner) = unsafe {
        let raw = (api.window_handle)(object.as_ptr(), T::TYPE.raw(), &mut comm);
        let raw = NonNull::new(raw).ok_or_else(|| PyErr::fetch(py))?;
        let comm = Bound::from_owned_ptr(py, comm);
        (raw, comm, Bound::from_owned_ptr_or_err(py, (api.window_stream)(object.as_ptr(), &mut stream))?)
    };
    // SAFETY: queries of a retained window.
    let (device, local) = unsafe { (sys::covey_window_device(raw.as_ptr()), sys::covey_window_local(raw.as_ptr())) };
    if !local.cast::<T>().is_aligned() {
        let alignment = align_of::<T>();
        return Err(PyValueError::new_err(format!("the window's array is not aligned; align it to {alignment} bytes")));
    }
    let device = usize::try_from(device).ok();
    if let Some(theirs) = chosen.as_ref().map(Stream::device).filter(|&theirs| Some(theirs) != device) {
        let place = device.map_or("in host memory".into(), |device| format!("on GPU {device}"));
        return Err(PyValueError::new_err(format!("the stream is on GPU {theirs}, but the window is {place}")));
    }
    let stream = if DEFAULT_STREAMS.contains(&stream.addr()) { ptr::null_mut() } else { stream };
    // SAFETY: the stream is of that GPU, and its owner keeps it.
    let home =
        chosen.or_else(|| device.map(|device| unsafe { Stream::from_raw(device, stream, stream_owner.unbind()) }));
    // SAFETY: the window is of that communicator and that type, is aligned, and keeps its part, as all of Python's do.
    let window = unsafe { Window::retain(handle_of(&comm)?, raw, home, None) };
    watch(object, &window)?;
    hold(&window.owner, object);
    Ok(window)
}

/// Makes Python's `free` wait for the replays that use the window, all of which its stream follows.
fn watch<T: Element>(object: &Bound<'_, PyAny>, window: &Window<T>) -> PyResult<()> {
    let (py, local) = (object.py(), window.local());
    let Some(home) = local.stream() else { return Ok(()) };
    // Buffers of registered memory know the window only for as long as something else retains it.
    let owner = PyCapsule::new_with_value(py, (home.clone(), window.retained.clone()), STREAM_OWNER)?;
    // SAFETY: the thread is attached, and the owner keeps the stream.
    let failed = unsafe { (shared(py)?.window_watch)(object.as_ptr(), home.as_raw(), owner.as_ptr()) } < 0;
    if failed { Err(PyErr::fetch(py)) } else { Ok(()) }
}

/// Takes a `covey.Window` of which every rank's part holds `T`, in row-major order. On a GPU, its stream is the one
/// that Python would give its calls now.
///
/// Only Python frees it. After that, its calls and the graphs that use it give errors of the kind `State`, and its
/// buffers stay valid.
impl<T: Element> FromPyObject<'_, '_> for Window<T> {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        take(&object, None)
    }
}

/// Gives the `covey.Window` that this came from. One that was made in Rust becomes Python's, as does its communicator.
/// Its arrays have one axis, and on a GPU it keeps its stream.
impl<'py, T: Element> IntoPyObject<'py> for &Window<T> {
    type Target = PyAny;
    type Output = Bound<'py, PyAny>;
    type Error = PyErr;

    fn into_pyobject(self, py: Python<'py>) -> PyResult<Self::Output> {
        if let Some(object) = held(py, &self.owner) {
            return Ok(object);
        }
        let (api, comm) = (shared(py)?, object_of(py, &self.handle)?);
        self.retained.check()?;
        let home = self.local().stream().cloned();
        let stream = home.as_ref().map_or(ptr::null_mut(), Stream::as_raw);
        let stream_owner = PyCapsule::new_with_value(py, home, STREAM_OWNER)?;
        // SAFETY: the thread is attached, the window is of that communicator, and the result is a new reference.
        let object = unsafe {
            let made = (api.window_object)(comm.as_ptr(), self.as_raw(), T::TYPE.raw(), stream, stream_owner.as_ptr());
            Bound::from_owned_ptr_or_err(py, made)
        }?;
        watch(&object, self)?;
        hold(&self.owner, &object);
        // Another thread's may have come first. This one is then never used, and so never frees the window.
        Ok(held(py, &self.owner).unwrap_or(object))
    }
}

/// As for a reference.
impl<'py, T: Element> IntoPyObject<'py> for Window<T> {
    type Target = PyAny;
    type Output = Bound<'py, PyAny>;
    type Error = PyErr;

    fn into_pyobject(self, py: Python<'py>) -> PyResult<Self::Output> {
        (&self).into_pyobject(py)
    }
}
