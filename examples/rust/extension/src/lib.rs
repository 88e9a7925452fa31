//! A Python extension that works on communicators and windows that Python made, and hands back its own.
//!
//! In this folder, with the package `covey` installed: `maturin develop`, and then `python demo.py`.

use std::sync::{Mutex, PoisonError};

use covey::{Communicator, Host, Op, Signal, Window};
use numpy::{PyReadwriteArrayDyn, PyUntypedArrayMethods};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

/// A slice in column-major order would pair different elements on ranks that store theirs differently.
fn elements<'a>(x: &'a mut PyReadwriteArrayDyn<'_, f32>) -> PyResult<&'a mut [f32]> {
    if !x.is_c_contiguous() {
        return Err(PyValueError::new_err("x is not contiguous in row-major order; pass a contiguous copy"));
    }
    Ok(x.as_slice_mut()?)
}

/// Sums an array of float32 over the ranks, in place.
#[pyfunction]
fn all_reduce(py: Python<'_>, comm: Communicator, mut x: PyReadwriteArrayDyn<'_, f32>) -> PyResult<()> {
    let x = elements(&mut x)?;
    // Other ranks may be threads that need the GIL. The communicator is not `Sync`, so it is moved.
    Ok(py.detach(move || comm.all_reduce(x, Op::Sum))?)
}

/// Collective. A new communicator for each `size` consecutive ranks.
#[pyfunction]
fn teams(py: Python<'_>, comm: Communicator, size: usize) -> PyResult<Option<Communicator>> {
    let team = comm.rank().checked_div(size).ok_or_else(|| PyValueError::new_err("a team has at least one rank"))?;
    Ok(py.detach(move || comm.split(Some(team), 0))?)
}

/// Collective. A new window with a float32 for each rank.
#[pyfunction]
fn board(py: Python<'_>, comm: Communicator) -> covey::Result<Window<f32>> {
    py.detach(move || comm.window(Host, comm.size()))
}

/// Writes `value` at this rank's place in every part of a window, adds 1 to each signal 0, and returns the window.
#[pyfunction]
fn post(py: Python<'_>, comm: Communicator, board: Window<f32>, value: f32) -> covey::Result<Window<f32>> {
    py.detach(move || {
        (0..comm.size()).try_for_each(|peer| board.put_signal(&[value], peer, comm.rank(), Signal::add(0, 1)))?;
        Ok(board)
    })
}

/// Holds a communicator, which Python may use between its calls.
#[pyclass(frozen)]
struct Averager(Mutex<Communicator>);

#[pymethods]
impl Averager {
    #[new]
    fn new(comm: Communicator) -> Self {
        Self(Mutex::new(comm))
    }

    /// Averages an array of float32 over the ranks, in place.
    fn average(&self, py: Python<'_>, mut x: PyReadwriteArrayDyn<'_, f32>) -> PyResult<()> {
        let x = elements(&mut x)?;
        // The lock is taken without the GIL, which its holder may be waiting for.
        Ok(py.detach(|| self.0.lock().unwrap_or_else(PoisonError::into_inner).all_reduce(x, Op::Avg))?)
    }
}

#[pymodule]
mod covey_extension {
    use pyo3::prelude::*;

    #[pymodule_export]
    use super::{Averager, all_reduce, board, post, teams};

    #[pymodule_init]
    fn init(module: &Bound<'_, PyModule>) -> PyResult<()> {
        covey::python::import(module.py())
    }
}
