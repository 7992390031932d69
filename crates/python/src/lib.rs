//! `oxccl._native`, the private extension module under the Python package. `python/oxccl/_native.pyi` has its types.

#![cfg(feature = "extension")]

mod arguments;
mod communicator;
mod error;
mod exit;
mod interrupt;
mod memory;
mod moe;
mod neglect;
mod shortcut;
mod torch;
mod view;
mod work;

#[pyo3::pymodule]
mod _native {
    use pyo3::prelude::*;

    #[pymodule_export]
    use crate::communicator::{Communicator, unique_id};
    #[pymodule_export]
    use crate::memory::Memory;
    #[pymodule_export]
    use crate::moe::{Exchange, Experts};
    #[pymodule_export]
    use crate::shortcut::Shortcut;
    #[pymodule_export]
    use crate::view::View;
    #[pymodule_export]
    use crate::work::Work;

    #[pymodule_init]
    fn init(module: &Bound<'_, PyModule>) -> PyResult<()> {
        let settle = wrap_pyfunction!(crate::exit::settle, module)?;
        module.py().import("atexit")?.call_method1("register", (settle,)).map(drop)
    }
}
