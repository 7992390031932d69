//! PyTorch's blocking collectives on ordinary tensors, which take less time than planning them in Python would.
//!
//! Whatever is unusual or wrong is left to a plan, which also words the errors. Ranks need not agree on which way they
//! go, so both must come to the same call.

use oxccl::raw::{Call, Collective};
use oxccl::{DataType, ReduceOp};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyList, PyTuple};

use crate::arguments::{self, pointer};
use crate::communicator::Communicator;
use crate::error::exception;
use crate::torch::{Layout, Tensor, Tensors};

/// For one collective.
#[pyclass(frozen, module = "oxccl._native")]
pub struct Shortcut {
    collective: Collective,
    tensors: Tensors,
    options: Layout,
}

#[pymethods]
impl Shortcut {
    #[new]
    fn new(collective: &str, tensors: Tensors, options: Layout) -> PyResult<Self> {
        Ok(Self { collective: arguments::collective(collective).map_err(exception)?, tensors, options })
    }

    fn attempt(&self, comm: &Bound<'_, Communicator>, arguments: &Bound<'_, PyTuple>) -> PyResult<bool> {
        let (py, comm, collective) = (comm.py(), comm.get(), self.collective);
        let options = arguments.iter().next_back().and_then(|options| self.options.blocking(&options));
        let Some((op, root)) = options.filter(|&(_, root)| root < comm.size) else { return Ok(false) };
        let Some((output, input)) = self.tensors(arguments, comm.size)? else { return Ok(false) };
        let (send, recv) = match collective {
            Collective::Reduce if comm.rank != root => (input.address, 0),
            Collective::Broadcast if comm.rank != root => (0, output.address),
            _ => (input.address, output.address),
        };
        let (count, dtype, op) = match collective {
            Collective::Broadcast | Collective::AllGather => (input.bytes(), DataType::U8, ReduceOp::Sum),
            Collective::AllToAll => (input.bytes() / comm.size, DataType::U8, ReduceOp::Sum),
            _ => (output.count, output.dtype, op),
        };
        comm.in_turn(py, collective.name(), |comm| {
            let call = Call::new(collective, pointer(send), pointer(recv), count, dtype);
            // SAFETY: `input` and `output` hold dense tensors of these sizes until the call returns.
            unsafe { comm.submit(&call.with_op(op).with_root(root)) }
        })?;
        Ok(true)
    }
}

impl Shortcut {
    /// The output and the input, if they are ordinary and suit each other.
    fn tensors<'py>(
        &self,
        arguments: &Bound<'py, PyTuple>,
        ranks: usize,
    ) -> PyResult<Option<(Tensor<'py>, Tensor<'py>)>> {
        let pair = |suit: &dyn Fn(usize, usize) -> bool| {
            let ordinary = |index| self.tensors.ordinary(&arguments.get_item(index)?);
            let both = ordinary(0)?.zip(ordinary(1)?);
            Ok(both.filter(|(output, input)| output.dtype == input.dtype && suit(output.count, input.count)))
        };
        let is_empty =
            |index| arguments.get_item(index).is_ok_and(|it| it.cast::<PyList>().is_ok_and(|it| it.is_empty()));
        let has_equal_shares = |index| {
            let shape = arguments.get_item(index)?.getattr(intern!(arguments.py(), "shape"))?;
            PyResult::Ok(!shape.is_empty()? && shape.get_item(0)?.extract::<usize>()? % ranks == 0)
        };
        match (self.collective, arguments.len()) {
            (Collective::AllReduce | Collective::Reduce | Collective::Broadcast, 2) => {
                Ok(self.tensors.only(&arguments.get_item(0)?)?.map(|tensor| (tensor.clone(), tensor)))
            }
            (Collective::AllGather, 3) => pair(&|output, input| input.checked_mul(ranks) == Some(output)),
            (Collective::ReduceScatter, 3) => pair(&|output, input| output.checked_mul(ranks) == Some(input)),
            (Collective::AllToAll, 5) if is_empty(2) && is_empty(3) => match pair(&|output, input| output == input)? {
                Some(both) if has_equal_shares(0)? && has_equal_shares(1)? => Ok(Some(both)),
                _ => Ok(None),
            },
            _ => Ok(None),
        }
    }
}
