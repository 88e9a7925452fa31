//! Shares communicators and windows with the Python package, in an extension made with PyO3.
//!
//! A [`Communicator`](crate::Communicator) or a window is an ordinary argument or result of a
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

pub use capsule::import;
pub(crate) use capsule::{find_core, interrupt, is_shared};
