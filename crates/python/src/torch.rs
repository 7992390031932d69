//! What PyTorch's tensors and options say, with no link to PyTorch.

use oxccl::{DataType, ReduceOp};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;
use pyo3::types::{PyList, PyType};

use crate::arguments::{data_type, operator};
use crate::error::exception;

/// How to know an ordinary tensor: one of the plain class, dense, on the CPU, and of a type that can be reduced.
#[derive(FromPyObject)]
pub struct Tensors {
    kind: Py<PyType>,
    strided: Py<PyAny>,
    /// No quantized or conjugated tensor has one of these.
    #[pyo3(from_py_with = types)]
    types: Vec<(Py<PyAny>, DataType)>,
}

#[derive(Clone)]
pub struct Tensor<'py> {
    /// The list that it came in may be changed during a call.
    _owner: Bound<'py, PyAny>,
    pub address: usize,
    pub count: usize,
    pub dtype: DataType,
}

impl Tensor<'_> {
    pub fn bytes(&self) -> usize {
        self.count * self.dtype.size()
    }
}

impl Tensors {
    pub fn ordinary<'py>(&self, tensor: &Bound<'py, PyAny>) -> PyResult<Option<Tensor<'py>>> {
        let py = tensor.py();
        let is_ordinary = tensor.is_exact_instance(self.kind.bind(py))
            && tensor.getattr(intern!(py, "is_cpu"))?.is_truthy()?
            && tensor.getattr(intern!(py, "layout"))?.is(&self.strided)
            && !tensor.getattr(intern!(py, "is_nested"))?.is_truthy()?
            && !tensor.call_method0(intern!(py, "is_neg"))?.is_truthy()?
            && tensor.call_method0(intern!(py, "is_contiguous"))?.is_truthy()?;
        if !is_ordinary {
            return Ok(None);
        }
        let own = tensor.getattr(intern!(py, "dtype"))?;
        let Some(&(_, dtype)) = self.types.iter().find(|(known, _)| own.is(known)) else { return Ok(None) };
        let number = |method| tensor.call_method0(method)?.extract::<usize>();
        let (address, count) = (number(intern!(py, "data_ptr"))?, number(intern!(py, "numel"))?);
        let is_freed = count > 0 && address == number(intern!(py, "storage_offset"))? * dtype.size();
        Ok((!is_freed).then(|| Tensor { _owner: tensor.clone(), address, count, dtype }))
    }

    /// For a list of one.
    pub fn only<'py>(&self, tensors: &Bound<'py, PyAny>) -> PyResult<Option<Tensor<'py>>> {
        match tensors.cast_exact::<PyList>() {
            Ok(list) if list.len() == 1 => self.ordinary(&list.get_item(0)?),
            _ => Ok(None),
        }
    }
}

/// Where one class of options keeps its fields, which `oxccl._torch.options` has found by trial.
#[derive(FromPyObject)]
pub struct Layout {
    kind: Py<PyType>,
    /// Of the pointer to the C++ structure, in the Python object. The others are offsets in that structure.
    pointer: usize,
    is_async: usize,
    timeout: usize,
    operator: Option<usize>,
    root: Option<usize>,
    #[pyo3(from_py_with = operators)]
    operators: Vec<(u8, ReduceOp)>,
}

impl Layout {
    /// The operator and the root, if these are options of a blocking call with no timeout of its own.
    pub fn blocking(&self, options: &Bound<'_, PyAny>) -> Option<(ReduceOp, usize)> {
        if !options.is_exact_instance(self.kind.bind(options.py())) {
            return None;
        }
        // SAFETY: the module is private, and its caller has seen these fields at these offsets in objects of this very
        // class. The pointer is null until `__init__` has run, and the GIL keeps others from writing.
        let (is_async, milliseconds, number, root) = unsafe {
            let fields = options.as_ptr().byte_add(self.pointer).cast::<*const u8>().read();
            if fields.is_null() {
                return None;
            }
            let (byte, long) = (|at| fields.add(at).read(), |at| fields.add(at).cast::<i64>().read_unaligned());
            (byte(self.is_async) != 0, long(self.timeout), self.operator.map(byte), self.root.map_or(0, long))
        };
        let known = |number| self.operators.iter().find(|known| known.0 == number).map(|known| known.1);
        (!is_async && milliseconds <= 0).then_some((number.map_or(Some(ReduceOp::Sum), known)?, root.try_into().ok()?))
    }
}

fn types(pairs: &Bound<'_, PyAny>) -> PyResult<Vec<(Py<PyAny>, DataType)>> {
    let pairs: Vec<(_, PyBackedStr)> = pairs.extract()?;
    pairs.into_iter().map(|(theirs, name)| Ok((theirs, data_type(&name).map_err(exception)?))).collect()
}

fn operators(pairs: &Bound<'_, PyAny>) -> PyResult<Vec<(u8, ReduceOp)>> {
    let pairs: Vec<(_, PyBackedStr)> = pairs.extract()?;
    pairs.into_iter().map(|(theirs, name)| Ok((theirs, operator(&name).map_err(exception)?))).collect()
}
