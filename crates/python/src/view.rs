//! The memory behind the buffer protocol and DLPack.

use std::ffi::{CStr, c_int, c_void};
use std::{ptr, slice};

use oxccl::DataType;
use pyo3::exceptions::PyBufferError;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;
use pyo3::types::PyMemoryView;
use pyo3::{ffi, intern};

unsafe extern "C" {
    /// Python's headers have dropped it, but the stable ABI keeps it. `PyObject_GetBuffer` joined that only in 3.11.
    fn PyObject_AsReadBuffer(object: *mut ffi::PyObject, start: *mut *const c_void, bytes: *mut isize) -> c_int;
}

/// DLPack's `DLTensor`.
#[repr(C)]
struct Tensor {
    start: usize,
    device_kind: i32,
    device: i32,
    dimensions: i32,
    code: u8,
    bits: u8,
    lanes: u16,
    shape: *const i64,
    strides: *const i64,
    offset: u64,
}

/// DLPack's `DLManagedTensorVersioned`. The older kind starts with its tensor.
#[repr(C)]
struct Versioned {
    version: [u32; 2],
    manager: [usize; 2],
    flags: u64,
    tensor: Tensor,
}

const READ_ONLY: u64 = 1;
const COPIED: u64 = 2;

/// Holds an object's memory in place.
#[pyclass(frozen, module = "oxccl._native")]
pub struct View {
    #[pyo3(get)]
    address: usize,
    #[pyo3(get)]
    nbytes: usize,
    #[pyo3(get)]
    itemsize: usize,
    /// oxccl's name for the elements' type, or else a description.
    #[pyo3(get)]
    dtype: String,
    #[pyo3(get)]
    is_known_type: bool,
    #[pyo3(get)]
    is_read_only: bool,
    #[pyo3(get)]
    is_contiguous: bool,
    #[pyo3(get)]
    gpu: Option<usize>,
    _owner: Py<PyAny>,
}

#[pymethods]
impl View {
    #[staticmethod]
    fn of_buffer(object: &Bound<'_, PyAny>) -> PyResult<Self> {
        let (py, view) = (object.py(), PyMemoryView::from(object)?);
        let format: PyBackedStr = view.getattr(intern!(py, "format"))?.extract()?;
        // Between colons are the names of fields.
        if format.split(':').step_by(2).any(|codes| codes.contains('O')) {
            return Err(PyBufferError::new_err("its elements are Python objects"));
        }
        let item_bytes: usize = view.getattr(intern!(py, "itemsize"))?.extract()?;
        let nbytes = view.getattr(intern!(py, "nbytes"))?.extract()?;
        let (is_contiguous, mut start) = (view.getattr(intern!(py, "c_contiguous"))?.is_truthy()?, ptr::null());
        // SAFETY: it only writes the two results. The address stays valid while the view lives.
        if is_contiguous && unsafe { PyObject_AsReadBuffer(view.as_ptr(), &raw mut start, &mut 0) } != 0 {
            return Err(PyErr::fetch(py));
        }
        let dtype = match format.trim_start_matches(['@', '=', '<']) {
            "b" | "h" | "i" | "l" | "q" | "n" => format!("i{}", 8 * item_bytes),
            "B" | "H" | "I" | "L" | "Q" | "N" => format!("u{}", 8 * item_bytes),
            "e" | "f" | "d" => format!("f{}", 8 * item_bytes),
            "Zf" | "Zd" | "F" | "D" => format!("complex{}", 8 * item_bytes),
            "?" => "bool".into(),
            _ => format!("format {:?}", &*format),
        };
        Ok(Self {
            address: start.expose_provenance(),
            nbytes,
            itemsize: item_bytes,
            is_known_type: is_known(&dtype),
            dtype,
            is_read_only: view.getattr(intern!(py, "readonly"))?.is_truthy()?,
            is_contiguous: is_contiguous || nbytes == 0,
            gpu: None,
            _owner: view.into_any().unbind(),
        })
    }

    /// The capsule is not consumed, so its own end frees the tensor.
    #[staticmethod]
    fn of_capsule(capsule: Bound<'_, PyAny>) -> PyResult<Self> {
        let refusal = |why: String| Err(PyBufferError::new_err(why));
        // SAFETY: a capsule of either name holds what DLPack says, and every version starts with its number.
        let (tensor, flags) = unsafe {
            let find = |name: &CStr| {
                let is_there = ffi::PyCapsule_IsValid(capsule.as_ptr(), name.as_ptr()) != 0;
                is_there.then(|| ffi::PyCapsule_GetPointer(capsule.as_ptr(), name.as_ptr()))
            };
            match (find(c"dltensor_versioned").map(|it| it.cast::<Versioned>()), find(c"dltensor")) {
                (Some(it), _) if (*it).version[0] == 1 => (&(*it).tensor, (*it).flags),
                (Some(it), _) => return refusal(format!("its DLPack version is {}, not 1", (*it).version[0])),
                (None, Some(it)) => (&*it.cast::<Tensor>(), 0),
                (None, None) => return refusal("__dlpack__ gave no unused DLPack capsule".into()),
            }
        };
        let gpu = match tensor.device_kind {
            1 | 3 | 11 => None,
            2 | 10 | 13 => Some(tensor.device as usize),
            kind => {
                return refusal(format!("it is on a device of DLPack's type {kind}, and not the CPU, CUDA or ROCm"));
            }
        };
        let dimensions = usize::try_from(tensor.dimensions).unwrap_or(0);
        let [shape, strides] = [tensor.shape, tensor.strides].map(|numbers| {
            // SAFETY: there is one for each dimension, unless it is null.
            if numbers.is_null() { &[][..] } else { unsafe { slice::from_raw_parts(numbers, dimensions) } }
        });
        let bits = usize::from(tensor.bits) * usize::from(tensor.lanes);
        let bytes = shape.iter().try_fold(bits / 8, |bytes, &len| bytes.checked_mul(len.try_into().ok()?));
        let Some(nbytes) = bytes.filter(|_| bits > 0 && bits % 8 == 0) else {
            return refusal(format!("it has the shape {shape:?}, and elements of {bits} bits"));
        };
        let next_stride = |stride, (&len, &own): (&i64, &i64)| (len == 1 || own == stride).then(|| stride * len);
        let dtype = match (tensor.code, tensor.lanes) {
            (0, 1) => format!("i{bits}"),
            (1, 1) => format!("u{bits}"),
            (2, 1) => format!("f{bits}"),
            (4, 1) => format!("bf{bits}"),
            (5, 1) => format!("complex{bits}"),
            (6, 1) => "bool".into(),
            (10, 1) => "f8e4m3".into(),
            (12, 1) => "f8e5m2".into(),
            (code, _) => format!("DLPack's type {code} of {bits} bits"),
        };
        Ok(Self {
            address: tensor.start.wrapping_add(tensor.offset as usize),
            nbytes,
            itemsize: bits / 8,
            is_known_type: is_known(&dtype),
            dtype,
            is_read_only: flags & (READ_ONLY | COPIED) != 0,
            is_contiguous: nbytes == 0 || shape.iter().zip(strides).rev().try_fold(1, next_stride).is_some(),
            gpu,
            _owner: capsule.unbind(),
        })
    }
}

fn is_known(name: &str) -> bool {
    DataType::ALL.iter().any(|dtype| dtype.name() == name)
}
