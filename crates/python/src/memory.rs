//! Memory that can be a window.

use std::mem;
use std::sync::Arc;

use oxccl::background::Birthplace;
use oxccl::raw;
use pyo3::prelude::*;

/// An allocation that a forked child leaves alone.
pub struct Pages(Option<raw::Memory>, Birthplace);

impl Pages {
    pub fn new(device: oxccl::Device, bytes: usize) -> oxccl::Result<Arc<Self>> {
        Ok(Arc::new(Self(Some(raw::Memory::new(device, bytes)?), Birthplace::here())))
    }

    pub fn address(&self) -> usize {
        self.0.as_ref().map_or(0, |memory| memory.as_ptr().expose_provenance())
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        match self.0.take() {
            memory if !self.1.is_here() => mem::forget(memory),
            // Freeing a GPU's memory waits for its kernels, which may wait for a rank on another thread.
            memory => _ = Python::try_attach(|py| py.detach(|| drop(memory))),
        }
    }
}

/// Keeps memory from `Communicator.allocate` mapped.
#[pyclass(frozen, module = "oxccl._native")]
pub struct Memory {
    pub pages: Arc<Pages>,
    #[pyo3(get)]
    pub nbytes: usize,
}

#[pymethods]
impl Memory {
    #[getter]
    fn address(&self) -> usize {
        self.pages.address()
    }
}
