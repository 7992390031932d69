//! `oxccl._native`, the private extension module under the Python package. `python/oxccl/_native.pyi` has its types.

#![cfg(feature = "extension")]

mod communicator;
mod error;
mod interrupt;

#[pyo3::pymodule]
mod _native {
    #[pymodule_export]
    use crate::communicator::{Communicator, unique_id};
}
