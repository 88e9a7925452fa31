//! Shares communicators and windows with the Python package, in an extension made with PyO3.
//!
//! A [`Communicator`](crate::Communicator) or a [`Window`](crate::Window) is an ordinary argument or result of a
//! `#[pyfunction]`, and an [`Error`](crate::Error) becomes the package's exception. An extension turns off this crate's
//! default features, so that it holds no core of its own and calls the one that Python has loaded.
//!
//! ```
//! use covey::{Communicator, Op};
//! use pyo3::prelude::*;
//!
//! fn total(py: Python<'_>, comm: Communicator, mut x: Vec<f64>) -> PyResult<Vec<f64>> {
//!     // Other ranks may be threads that need the GIL. The communicator is not `Sync`, so it is moved.
//!     py.detach(move || {
//!         comm.all_reduce(&mut x, Op::Sum)?;
//!         Ok(x)
//!     })
//! }
//! ```

mod capsule;
mod communicator;
mod exception;
mod window;

use std::sync::OnceLock;

use pyo3::prelude::*;

use crate::handle::Owner;

pub use capsule::import;
pub(crate) use capsule::{find_core, interrupt, is_shared};
pub use window::window_on;

pub(crate) fn is_pythons_thread() -> bool {
    // SAFETY: any thread may call it, with no interpreter too.
    unsafe { !pyo3::ffi::PyGILState_GetThisThreadState().is_null() }
}

/// A reference that is dropped without the GIL is given up later, or never once the interpreter has ended.
fn hold(owner: &OnceLock<Owner>, object: &Bound<'_, PyAny>) {
    _ = owner.set(Box::new(object.clone().unbind()));
}

fn held<'py>(py: Python<'py>, owner: &OnceLock<Owner>) -> Option<Bound<'py, PyAny>> {
    Some(owner.get()?.downcast_ref::<Py<PyAny>>()?.bind(py).clone())
}
