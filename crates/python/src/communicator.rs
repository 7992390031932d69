//! A host communicator that takes addresses. The Python side turns tensors into those.

use std::ptr;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use oxccl::raw::{Call, Collective};
use oxccl::{Config, DataType, Device, ReduceOp, UniqueId};
use pyo3::prelude::*;

use crate::error::{Error, InvalidArgumentError, exception};
use crate::interrupt;

/// A new id, as text. `NCCL_COMM_ID` does not count, since any rank may be some group's rank 0.
#[pyfunction]
pub fn unique_id() -> PyResult<String> {
    UniqueId::random().map(|id| id.to_string()).map_err(exception)
}

/// One rank of a host communicator.
#[pyclass(frozen, module = "oxccl._native")]
pub struct Communicator {
    /// `None` once closed. A call holds its own reference and not the lock, so that another thread can abort it.
    open: Mutex<Option<Arc<oxccl::Communicator>>>,
}

#[pymethods]
impl Communicator {
    /// Joins the ranks that hold `id`. With no `timeout`, `OXCCL_TIMEOUT` applies.
    #[new]
    fn new(py: Python<'_>, id: &str, rank: usize, size: usize, timeout: Option<Duration>) -> PyResult<Self> {
        let id: UniqueId = id.parse().map_err(exception)?;
        let config = timeout.into_iter().fold(Config::new().device(Device::Cpu), Config::timeout);
        let joined = interrupt::on_other_thread(py, move || oxccl::Communicator::join(&id, rank, size, &config))?;
        let comm = Arc::new(joined.map_err(exception)?);
        interrupt::watch(py, &comm)?;
        Ok(Self { open: Mutex::new(Some(comm)) })
    }

    /// Runs one collective to its end, without the GIL. The caller vouches for the addresses.
    #[expect(clippy::too_many_arguments, reason = "building an object for each call would cost more than a small call")]
    fn submit(
        &self,
        py: Python<'_>,
        collective: &str,
        send: usize,
        recv: usize,
        count: usize,
        dtype: &str,
        op: &str,
        root: usize,
    ) -> PyResult<()> {
        let collective = named(Collective::ALL, Collective::name, collective)?;
        let dtype = named(DataType::ALL, DataType::name, dtype)?;
        let op = named(ReduceOp::ALL, ReduceOp::name, op)?;
        let comm =
            self.lock().clone().ok_or_else(|| Error::new_err(format!("{collective}: the group is destroyed")))?;
        let outcome = interrupt::in_call(py, &comm, || {
            let (send, recv) = (ptr::with_exposed_provenance(send), ptr::with_exposed_provenance_mut(recv));
            let call = Call::new(collective, send, recv, count, dtype).with_op(op).with_root(root);
            // SAFETY: the module is private, and its caller holds dense host tensors of these sizes until we return.
            unsafe { comm.submit(&call) }
        });
        outcome?.map_err(exception)
    }

    /// Fails the communicator and ends its waits, from any thread.
    fn abort(&self) {
        if let Some(comm) = &*self.lock() {
            comm.abort();
        }
    }

    /// Leaves the communicator, as soon as any call on another thread has ended.
    fn close(&self, py: Python<'_>) {
        let comm = self.lock().take();
        py.detach(|| drop(comm));
    }
}

impl Communicator {
    fn lock(&self) -> MutexGuard<'_, Option<Arc<oxccl::Communicator>>> {
        self.open.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn named<T: Copy>(all: &[T], name_of: fn(T) -> &'static str, name: &str) -> PyResult<T> {
    let found = all.iter().copied().find(|&value| name_of(value) == name);
    found.ok_or_else(|| InvalidArgumentError::new_err(format!("{name:?} is not a name that oxccl knows")))
}
