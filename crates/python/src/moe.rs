//! The parts of a mixture of experts, on addresses. The Python side vouches for those.

use std::mem;
use std::ops::Deref;
use std::sync::{Arc, Mutex, PoisonError};

use oxccl::background::{Background, Birthplace};
use oxccl::gpu::Gpu;
use oxccl::{Device, Error, ErrorKind};
use oxccl_moe::raw::{Arrivals, Carries, Combine, Dispatch, Grouped, Routed, Weights};
use oxccl_moe::{ExchangeConfig, ExpertShape};
use pyo3::prelude::*;

use crate::arguments::{data_type, pointer};
use crate::communicator::Communicator;
use crate::interrupt::waiting;

/// A value whose calls take turns, and which a forked child leaves alone.
struct Guarded<T: Send>(Option<Mutex<T>>, Birthplace);

impl<T: Send> Guarded<T> {
    fn new(value: T) -> Self {
        Self(Some(Mutex::new(value)), Birthplace::here())
    }

    /// It can wait, so the caller must not hold the GIL.
    fn with<R>(&self, call: impl FnOnce(&mut T) -> R) -> R {
        call(&mut self.0.as_ref().expect("only the drop takes it").lock().unwrap_or_else(PoisonError::into_inner))
    }
}

impl<T: Send> Drop for Guarded<T> {
    fn drop(&mut self) {
        match self.0.take() {
            value if !self.1.is_here() => mem::forget(value),
            // Freeing a GPU's memory waits for its kernels, which may wait for a rank on another thread.
            value => _ = Python::try_attach(|py| py.detach(|| drop(value))),
        }
    }
}

/// One rank's experts.
#[pyclass(frozen, module = "oxccl._native")]
pub struct Experts(Guarded<oxccl_moe::Experts>);

#[pymethods]
impl Experts {
    #[new]
    fn new(py: Python<'_>, gpu: Option<usize>, dtype: &str, sizes: [usize; 4]) -> PyResult<Self> {
        let [experts, hidden, inter, max_rows] = sizes;
        let make = || {
            let device = gpu.map(Gpu::new).transpose()?.map_or(Device::Cpu, Device::Gpu);
            oxccl_moe::Experts::new(device, ExpertShape::new(data_type(dtype)?, experts, hidden, inter), max_rows)
        };
        waiting(py, make).map(|experts| Self(Guarded::new(experts)))
    }

    fn routed(
        &self,
        py: Python<'_>,
        buffers: [usize; 6],
        sizes: [usize; 2],
        threads: usize,
        stream: usize,
    ) -> PyResult<()> {
        let ([gate_up, down, tokens, ids, route_weights, output], [count, topk]) = (buffers, sizes);
        self.run(py, threads, |experts| {
            let (tokens, ids, route_weights) = (pointer(tokens), pointer(ids), pointer(route_weights));
            let call = Routed { tokens, count, topk, ids, route_weights, output: pointer(output) };
            // SAFETY: the module is private, and its caller holds dense memory of these sizes until the call is done.
            unsafe { experts.routed_raw(weights(gate_up, down), call, pointer(stream)) }
        })
    }

    fn grouped(
        &self,
        py: Python<'_>,
        buffers: [usize; 5],
        count: usize,
        threads: usize,
        stream: usize,
    ) -> PyResult<()> {
        let [gate_up, down, rows, offsets, output] = buffers;
        self.run(py, threads, |experts| {
            let call = Grouped { rows: pointer(rows), count, offsets: pointer(offsets), output: pointer(output) };
            // SAFETY: as above.
            unsafe { experts.grouped_raw(weights(gate_up, down), call, pointer(stream)) }
        })
    }

    fn check(&self, py: Python<'_>) -> PyResult<()> {
        waiting(py, || self.0.with(|experts| experts.check()))
    }
}

impl Experts {
    fn run(
        &self,
        py: Python<'_>,
        threads: usize,
        call: impl FnOnce(&mut oxccl_moe::Experts) -> oxccl::Result<()> + Send,
    ) -> PyResult<()> {
        let with_threads = |experts: &mut oxccl_moe::Experts| {
            experts.set_threads(threads);
            call(experts)
        };
        waiting(py, || self.0.with(with_threads))
    }
}

fn weights(gate_up: usize, down: usize) -> Weights {
    Weights { gate_up: pointer(gate_up), down: pointer(down) }
}

struct Rank(Arc<Background>);

impl Deref for Rank {
    type Target = oxccl::Communicator;

    fn deref(&self) -> &Self::Target {
        self.0.comm()
    }
}

/// Dispatch and combine. Its calls take their turns among the communicator's.
#[pyclass(frozen, module = "oxccl._native")]
pub struct Exchange {
    #[pyo3(get)]
    max_rows: usize,
    #[pyo3(get)]
    routing_bytes: usize,
    /// Each rank's first expert, and then the number of all.
    #[pyo3(get)]
    first_experts: Vec<usize>,
    exchange: Guarded<oxccl_moe::Exchange<Rank>>,
    comm: Py<Communicator>,
}

#[pymethods]
impl Exchange {
    #[new]
    fn new(
        py: Python<'_>,
        comm: Py<Communicator>,
        dtype: &str,
        sizes: [usize; 4],
        max_rows: Option<usize>,
    ) -> PyResult<Self> {
        let ([hidden, experts, topk, max_tokens], rank) = (sizes, Rank(comm.get().lend("create_exchange")?));
        let exchange = comm.get().in_turn(py, "create_exchange", |_| {
            let mut config = ExchangeConfig::new(data_type(dtype)?, hidden, experts, topk, max_tokens);
            config.max_rows = max_rows;
            oxccl_moe::Exchange::new(rank, config)
        })?;
        let first_experts = (0..comm.get().size).map(|rank| exchange.experts_of(rank).start).chain([experts]).collect();
        let (max_rows, routing_bytes) = (exchange.max_rows(), exchange.routing_bytes());
        Ok(Self { max_rows, routing_bytes, first_experts, exchange: Guarded::new(exchange), comm })
    }

    fn send_dispatch(
        &self,
        py: Python<'_>,
        buffers: [usize; 5],
        tokens: usize,
        form: [bool; 4],
        stream: usize,
    ) -> PyResult<()> {
        let ([input, input_scales, ids, values, routing], [has_rows, has_values, fp8, reuses_routing]) =
            (buffers, form);
        self.run(py, "dispatch", |exchange| {
            let (input, input_scales, ids) = (pointer(input), pointer(input_scales), pointer(ids));
            let (values, routing, carries) = (pointer(values), pointer(routing), carries(has_rows, has_values));
            let call = Dispatch { tokens, carries, fp8, input, input_scales, ids, values, routing, reuses_routing };
            // SAFETY: the module is private, and its caller holds dense memory of these sizes until the receive is
            // done.
            unsafe { exchange.send_dispatch(&call, pointer(stream)) }
        })
    }

    fn count_rows(&self, py: Python<'_>, offsets: usize, stream: usize) -> PyResult<()> {
        // SAFETY: as above.
        self.run(py, "dispatch", |exchange| unsafe { exchange.count_rows(pointer(offsets), pointer(stream)) })
    }

    fn receive_dispatch(&self, py: Python<'_>, buffers: [usize; 4], capacity: usize, stream: usize) -> PyResult<()> {
        let [rows, scales, values, offsets] = buffers;
        self.run(py, "dispatch", |exchange| {
            let (rows, scales, values, offsets) = (pointer(rows), pointer(scales), pointer(values), pointer(offsets));
            // SAFETY: as above.
            unsafe { exchange.receive_dispatch(&Arrivals { capacity, rows, scales, values, offsets }, pointer(stream)) }
        })
    }

    fn send_combine(
        &self,
        py: Python<'_>,
        buffers: [usize; 6],
        sizes: [usize; 2],
        form: [bool; 2],
        stream: usize,
    ) -> PyResult<()> {
        let ([routing, rows, row_values, weights, output, values], [tokens, capacity]) = (buffers, sizes);
        self.run(py, "combine", |exchange| {
            let (routing, rows, row_values) = (pointer(routing), pointer(rows), pointer(row_values));
            let (weights, output, values) = (pointer(weights), pointer(output), pointer(values));
            let (carries, capacity) = (carries(form[0], form[1]), Some(capacity));
            let call = Combine { tokens, carries, routing, capacity, rows, weights, output, row_values, values };
            // SAFETY: as above.
            unsafe { exchange.send_combine(&call, pointer(stream)) }
        })
    }

    fn fail(&self, py: Python<'_>, message: &str) {
        py.detach(|| self.exchange.with(|exchange| exchange.comm().fail(Error::new(ErrorKind::InvalidUsage, message))));
    }

    fn receive_combine(&self, py: Python<'_>, stream: usize) -> PyResult<()> {
        // SAFETY: as above.
        self.run(py, "combine", |exchange| unsafe { exchange.receive_combine(pointer(stream)) })
    }
}

impl Exchange {
    fn run(
        &self,
        py: Python<'_>,
        name: &str,
        call: impl FnOnce(&mut oxccl_moe::Exchange<Rank>) -> oxccl::Result<()> + Send,
    ) -> PyResult<()> {
        self.comm.get().in_turn(py, name, |_| self.exchange.with(call))
    }
}

fn carries(has_rows: bool, has_values: bool) -> Carries {
    match (has_rows, has_values) {
        (true, false) => Carries::Rows,
        (true, true) => Carries::Both,
        (false, _) => Carries::Values,
    }
}
