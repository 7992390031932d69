//! A communicator that takes addresses. The Python side turns tensors and arrays into those, and vouches for them.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use oxccl::background::{Address, Background};
use oxccl::raw::Direction;
use oxccl::{Config, Device, UniqueId, Window};
use pyo3::prelude::*;

use crate::arguments::{self, AnyCall, Scale, TransferTuple, invalid, pointer};
use crate::error::{InvalidUsageError, exception};
use crate::interrupt::{is_interrupted, waiting};
use crate::memory::{Memory, Pages};
use crate::work::{Work, to_callback};
use crate::{exit, neglect};

/// A new id, as text. `NCCL_COMM_ID` does not count, since any rank may be some group's rank 0.
#[pyfunction]
pub fn unique_id() -> PyResult<String> {
    UniqueId::random().map(|id| id.to_string()).map_err(exception)
}

/// One rank of a communicator.
#[pyclass(frozen, module = "oxccl._native")]
pub struct Communicator {
    #[pyo3(get)]
    pub rank: usize,
    #[pyo3(get)]
    pub size: usize,
    #[pyo3(get)]
    gpu: Option<usize>,
    /// It is locked only for a moment, and with the GIL, so that a forked child finds it free.
    state: Mutex<State>,
}

/// In the order of their drops.
#[derive(Default)]
struct State {
    /// `None` once closed. A call holds its own reference and not the lock, so that another thread can abort it.
    rank: Option<Arc<Background>>,
    /// By address.
    windows: BTreeMap<usize, (Window, Arc<Pages>)>,
    /// Whether an exchange may keep the rank after it has been closed.
    is_lent: bool,
}

#[pymethods]
impl Communicator {
    #[new]
    #[pyo3(signature = (id, rank, size, timeout, device = "cpu"))]
    fn new(
        py: Python<'_>,
        id: &str,
        rank: usize,
        size: usize,
        timeout: Option<Duration>,
        device: &str,
    ) -> PyResult<Self> {
        let join = || {
            let id: UniqueId = id.parse()?;
            let excuse = |error: &_| oxccl::Communicator::excuse(&id, (rank, size), error);
            oxccl::Communicator::join(&id, rank, size, &arguments::config(timeout, device).inspect_err(excuse)?)
        };
        waiting(py, join).map(Self::from)
    }

    #[staticmethod]
    fn from_env(py: Python<'_>, timeout: Option<Duration>, device: &str) -> PyResult<Self> {
        waiting(py, || oxccl::Communicator::from_env_with(arguments::config(timeout, device))).map(Self::from)
    }

    #[staticmethod]
    fn local(py: Python<'_>, size: usize, timeout: Option<Duration>, device: &str) -> PyResult<Vec<Self>> {
        let ranks = waiting(py, || oxccl::Communicator::local(size, &arguments::config(timeout, device)?))?;
        Ok(ranks.into_iter().map(Self::from).collect())
    }

    #[expect(clippy::too_many_arguments, reason = "building an object for each call would cost more than a small call")]
    #[pyo3(signature = (collective, send, recv, count, dtype, op, root, stream = 0))]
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
        stream: usize,
    ) -> PyResult<()> {
        self.in_turn(py, collective, |comm| {
            let call = arguments::call((collective, send, recv, count, dtype, op, root))?;
            // SAFETY: the module is private, and its caller holds dense memory of these sizes until the call is done.
            unsafe { comm.submit(&call.with_stream(pointer(stream))) }
        })
    }

    #[pyo3(signature = (calls, transfers = Vec::new(), stream = 0, scale = None))]
    fn run(
        &self,
        py: Python<'_>,
        calls: Vec<AnyCall>,
        transfers: Vec<TransferTuple>,
        stream: usize,
        scale: Option<Scale>,
    ) -> PyResult<()> {
        let batch = arguments::batch(calls, &transfers, stream, scale).map_err(exception)?;
        let name = batch.name();
        // SAFETY: as in `submit`.
        self.in_turn(py, name, move |comm| unsafe { batch.submit(comm) })
    }

    #[pyo3(signature = (calls, transfers, keep, callback = None, scale = None))]
    fn start(
        this: &Bound<'_, Self>,
        calls: Vec<AnyCall>,
        transfers: Vec<TransferTuple>,
        keep: Py<PyAny>,
        callback: Option<Py<PyAny>>,
        scale: Option<Scale>,
    ) -> PyResult<Work> {
        let batch = arguments::batch(calls, &transfers, 0, scale).map_err(exception)?;
        let rank = this.get().open(batch.name())?;
        // SAFETY: the module is private, and `keep` holds dense memory of these sizes.
        let start = move || unsafe { rank.start(batch, Box::new(keep), callback.map(to_callback)) };
        waiting(this.py(), start).map(|work| Work::new(work, this))
    }

    fn open_post(&self, py: Python<'_>) -> PyResult<()> {
        let rank = self.open("open_post")?;
        waiting(py, move || rank.open_post())
    }

    fn isend(
        this: &Bound<'_, Self>,
        address: usize,
        nbytes: usize,
        peer: usize,
        tag: i64,
        keep: Py<PyAny>,
    ) -> PyResult<Work> {
        Self::post(this, Address { direction: Direction::Send, peer: Some(peer), tag }, (address, nbytes), keep)
    }

    fn irecv(
        this: &Bound<'_, Self>,
        address: usize,
        nbytes: usize,
        peer: Option<usize>,
        tag: i64,
        keep: Py<PyAny>,
    ) -> PyResult<Work> {
        Self::post(this, Address { direction: Direction::Recv, peer, tag }, (address, nbytes), keep)
    }

    fn flush(&self, py: Python<'_>) -> PyResult<()> {
        self.in_turn(py, "flush", oxccl::Communicator::flush)
    }

    fn check(&self) -> PyResult<()> {
        self.open("check")?.comm().check().map_err(exception)
    }

    fn route(
        &self,
        py: Python<'_>,
        collective: &str,
        send: usize,
        recv: usize,
        count: usize,
        dtype: &str,
    ) -> PyResult<String> {
        let route = self.in_turn(py, "route", |comm| {
            comm.route(&arguments::call((collective, send, recv, count, dtype, "sum", 0))?)
        })?;
        Ok(format!("{:?}", route.algorithm).to_lowercase())
    }

    fn allocate(&self, py: Python<'_>, nbytes: usize) -> PyResult<Memory> {
        let (window, pages) = self.in_turn(py, "allocate", |comm| {
            let bytes = nbytes.max(1);
            let pages = Pages::new(comm.device(), bytes)?;
            // SAFETY: the state holds the pages for as long as the window.
            Ok((unsafe { comm.register_raw_window(pointer(pages.address()), bytes, true) }?, pages))
        })?;
        self.state().windows.insert(pages.address(), (window, pages.clone()));
        Ok(Memory { pages, nbytes })
    }

    fn release(&self, py: Python<'_>, address: usize) -> PyResult<()> {
        self.open("release")?;
        let unknown = || invalid("release: the memory is not the start of what this communicator allocated".into());
        let window = self.state().windows.get(&address).map(|it| it.0).ok_or_else(|| exception(unknown()))?;
        self.in_turn(py, "release", |comm| comm.deregister_window(window).and_then(|()| comm.flush()))?;
        let _outside_the_lock = self.state().windows.remove(&address);
        Ok(())
    }

    #[pyo3(signature = (color, key, timeout = None))]
    fn split(&self, py: Python<'_>, color: Option<u32>, key: i64, timeout: Option<Duration>) -> PyResult<Option<Self>> {
        let config = timeout.map(|timeout| Config::new().timeout(timeout));
        Ok(self.in_turn(py, "split", |comm| comm.split(color, key, config.as_ref()))?.map(Self::from))
    }

    fn revoke(&self, py: Python<'_>) -> PyResult<()> {
        let rank = self.open("revoke")?;
        py.detach(move || rank.comm().revoke());
        Ok(())
    }

    fn lost_ranks(&self, py: Python<'_>) -> PyResult<Vec<usize>> {
        self.in_turn(py, "lost_ranks", oxccl::Communicator::lost_ranks)
    }

    fn shrink(&self, py: Python<'_>, excluded: Vec<usize>) -> PyResult<Self> {
        self.in_turn(py, "shrink", |comm| comm.shrink(&excluded, None)).map(Self::from)
    }

    fn grow(&self, py: Python<'_>, id: Option<&str>, size: usize) -> PyResult<Self> {
        let grow = |comm: &oxccl::Communicator| comm.grow(id.map(str::parse).transpose()?.as_ref(), size, None);
        self.in_turn(py, "grow", grow).map(Self::from)
    }

    fn abort(&self, py: Python<'_>) {
        let rank = self.state().rank.clone();
        py.detach(move || rank.into_iter().for_each(|rank| rank.comm().abort()));
    }

    fn close(&self, py: Python<'_>) -> PyResult<()> {
        let Some(rank) = self.state().rank.clone() else { return Ok(()) };
        let outcome = waiting(py, move || {
            rank.finish();
            Ok(())
        });
        self.leave(py);
        outcome
    }
}

impl Communicator {
    #[inline]
    pub fn in_turn<T: Send>(
        &self,
        py: Python<'_>,
        name: &str,
        calls: impl FnOnce(&oxccl::Communicator) -> oxccl::Result<T> + Send,
    ) -> PyResult<T> {
        let rank = self.open(name)?;
        waiting(py, move || rank.in_turn(calls))
    }

    pub fn lend(&self, name: &str) -> PyResult<Arc<Background>> {
        self.state().is_lent = true;
        self.open(name)
    }

    fn post(this: &Bound<'_, Self>, to: Address, (address, bytes): (usize, usize), keep: Py<PyAny>) -> PyResult<Work> {
        let rank = this.get().open(to.direction.name())?;
        // SAFETY: the module is private, and `keep` holds host memory of this size.
        let post = move || unsafe { rank.post(to, (pointer(address), bytes), Box::new(keep)) };
        waiting(this.py(), post).map(|work| Work::new(work, this))
    }

    #[inline]
    fn open(&self, name: &str) -> PyResult<Arc<Background>> {
        let rank = self.state().rank.clone();
        rank.ok_or_else(|| InvalidUsageError::new_err(format!("{name}: the communicator has been destroyed")))
    }

    fn leave(&self, py: Python<'_>) {
        let state = std::mem::take(&mut *self.state());
        py.detach(|| {
            // If the drop comes later, a failure must let go of its stream now.
            let lent = state.rank.iter().filter(|rank| state.is_lent && rank.comm().check().is_err());
            lent.for_each(|rank| rank.comm().abort());
            drop(state);
        });
    }

    #[inline]
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl From<oxccl::Communicator> for Communicator {
    fn from(comm: oxccl::Communicator) -> Self {
        let gpu = if let Device::Gpu(gpu) = comm.device() { Some(gpu.ordinal()) } else { None };
        let (rank, size, background) = (comm.rank(), comm.size(), Arc::new(Background::new(comm, is_interrupted)));
        exit::enrol(&background);
        Python::attach(neglect::watch_sigint);
        Self { rank, size, gpu, state: Mutex::new(State { rank: Some(background), ..State::default() }) }
    }
}

impl Drop for Communicator {
    /// Leaving waits for the GPU's calls, which may wait for a rank on another thread.
    fn drop(&mut self) {
        Python::try_attach(|py| self.leave(py));
    }
}
