//! The handle of a call that goes on by itself.

use std::time::Duration;

use oxccl::background::{self, Callback};
use pyo3::exceptions::{PyBaseException, PyException};
use pyo3::prelude::*;

use crate::communicator::Communicator;
use crate::error::exception;
use crate::interrupt::{is_main_thread, raise_later, waiting};

#[pyclass(frozen, module = "oxccl._native")]
pub struct Work {
    work: background::Work,
    /// Dropping it would cancel a message.
    _comm: Py<Communicator>,
}

#[pymethods]
impl Work {
    #[pyo3(signature = (timeout = None))]
    fn wait(&self, py: Python<'_>, timeout: Option<Duration>) -> PyResult<bool> {
        if self.done() { self.work.wait(timeout).map_err(exception) } else { waiting(py, || self.work.wait(timeout)) }
    }

    fn done(&self) -> bool {
        self.work.outcome().is_some()
    }

    fn exception(&self, py: Python<'_>) -> Option<Py<PyBaseException>> {
        Some(exception(self.work.outcome()?.clone().err()?).into_value(py))
    }

    #[getter]
    fn source(&self) -> Option<usize> {
        self.work.outcome()?.clone().ok()?
    }

    fn add_done_callback(&self, py: Python<'_>, callback: Py<PyAny>) -> PyResult<()> {
        waiting(py, || self.work.then(to_callback(callback)))
    }
}

impl Work {
    pub fn new(work: background::Work, comm: &Bound<'_, Communicator>) -> Self {
        Self { work, _comm: comm.clone().unbind() }
    }
}

/// What `callback` raises is printed, but for an interrupt on the main thread, which ends the wait that it came in.
pub fn to_callback(callback: Py<PyAny>) -> Callback {
    Box::new(move |error| {
        Python::try_attach(|py| {
            let callback = callback.into_bound(py);
            match callback.call1((error.map(|error| exception(error.clone()).into_value(py)),)) {
                Ok(_) => {}
                Err(raised) if !raised.is_instance_of::<PyException>(py) && is_main_thread() => raise_later(raised),
                Err(raised) => raised.write_unraisable(py, Some(&callback)),
            }
        });
    })
}
