//! A rank's handle, and the one path that all its calls take.

use std::sync::{Arc, Mutex, MutexGuard, OnceLock};
use std::{fmt, mem, ptr};

use oxccl_core::{Call, Collective, Error, Result, ensure, error};
use oxccl_cpu::HostEngine;
use oxccl_gpu::{GpuEngine, Residence, Stream};
use oxccl_net::UniqueId;
use oxccl_node::{Birthplace, Lifeline, Pace, Roster, block_on};

use crate::Device;

/// One rank's membership of a set of ranks.
///
/// Calls from several threads take turns, but the ranks must agree on their order. Dropping it waits for its queued GPU
/// calls, unless they fail, and never for a rank that has ended.
pub struct Communicator {
    pub(crate) id: UniqueId,
    rank: usize,
    size: usize,
    device: Device,
    /// A lone rank has none, and so costs next to nothing.
    peers: Option<Peers>,
    lone_failure: OnceLock<Error>,
    birthplace: Birthplace,
}

/// In the order of their drops: the engine finishes its work before the lifeline says that the rank has left.
pub(crate) struct Peers {
    pub engine: Mutex<Engine>,
    pub roster: Arc<Roster>,
    pub lifeline: Lifeline,
}

pub(crate) enum Engine {
    Host(HostEngine),
    Gpu(Box<GpuEngine>),
}

/// A call that has passed its checks.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Checked {
    pub call: Call,
    /// On a GPU communicator.
    residence: Option<Residence>,
}

impl Checked {
    /// The same call, sure to have finished when it returns.
    #[inline]
    pub fn blocking(self) -> Self {
        Self { residence: self.residence.map(|_| Residence::HOST), ..self }
    }
}

impl Communicator {
    pub(crate) fn new(id: UniqueId, rank: usize, size: usize, device: Device, peers: Option<Peers>) -> Self {
        Self { id, rank, size, device, peers, lone_failure: OnceLock::new(), birthplace: Birthplace::here() }
    }

    /// This rank, from 0.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.size
    }

    /// Where this rank's collectives run.
    pub fn device(&self) -> Device {
        self.device
    }

    /// The communicator's first failure, if it has had one. This is how queued GPU calls report theirs.
    #[inline]
    pub fn check(&self) -> Result<()> {
        ensure!(self.birthplace.is_here(), InvalidUsage, "a forked process cannot use its parent's communicator");
        match &self.peers {
            Some(peers) => peers.roster.check(),
            None => self.lone_failure.get().map_or(Ok(()), |error| Err(error.clone())),
        }
    }

    /// Fails the communicator, from any thread and with no help from other ranks. Its calls that wait return an error,
    /// its kernels end and leave their outputs unfinished, and ranks that need this one get an error that names it.
    pub fn abort(&self) {
        self.abort_with(error!(Aborted, "rank {} aborted the communicator", self.rank));
    }

    /// As [`Self::abort`], with `cause` as the failure unless there was an earlier one.
    #[doc(hidden)]
    pub fn abort_with(&self, cause: Error) {
        match &self.peers {
            Some(peers) if self.birthplace.is_here() => peers.roster.abort(cause),
            _ => _ = self.lone_failure.set(cause),
        }
    }

    /// Waits until `stream` has done all its work, or this communicator fails.
    pub fn synchronize(&self, stream: &Stream) -> Result<()> {
        block_on(Pace::Block.until(|| {
            // In this order: an abort also makes the stream idle.
            let is_idle = stream.is_idle()?;
            self.check().map(|()| is_idle)
        }))
    }

    /// Waits until the calls queued so far are done, on whatever stream, or one fails. Replays of graphs do not count.
    pub fn flush(&self) -> Result<()> {
        self.check()?;
        match self.peers.as_ref().map(Peers::lock).transpose()?.as_deref() {
            Some(Engine::Gpu(engine)) => engine.flush(),
            _ => Ok(()),
        }
    }

    /// Makes any collective call, with NCCL's rules for buffers and streams.
    ///
    /// Ordinary host memory takes a null stream, and the call has finished when it returns. On a GPU communicator, a
    /// call on memory that the driver knows (device, pinned or managed) is queued on its stream, which may be null and
    /// may be capturing a graph; so is a barrier.
    ///
    /// # Safety
    /// The buffers have the sizes that the call implies. They and the stream stay valid until the call is done, and
    /// until then nothing else writes either buffer or reads the output.
    #[inline]
    pub unsafe fn submit(&self, call: &Call) -> Result<()> {
        let checked = self.check_call(call)?;
        // SAFETY: the caller's promise.
        block_on(unsafe { self.run(&checked, Pace::Block) })
    }

    #[inline]
    pub(crate) fn check_call(&self, call: &Call) -> Result<Checked> {
        self.check()?;
        call.validate(self.rank, self.size)?;
        let residence = match self.device {
            Device::Gpu(gpu) => Some(Residence::of(gpu, call, self.rank, self.size)?),
            Device::Cpu if call.stream.is_null() => None,
            Device::Cpu => {
                return Err(error!(InvalidArgument, "{}: stream must be null on a host communicator", call.collective));
            }
        };
        Ok(Checked { call: *call, residence })
    }

    /// # Safety
    /// As for [`Self::submit`], and `checked` came from this communicator.
    #[inline]
    #[expect(clippy::await_holding_lock, reason = "a group has one call of a communicator under way at a time")]
    pub(crate) async unsafe fn run(&self, checked: &Checked, pace: Pace<'_>) -> Result<()> {
        let call = &checked.call;
        if call.count == 0 && call.collective != Collective::Barrier {
            return Ok(());
        }
        // SAFETY: the caller's promise. With one rank, both buffers have `bytes`, and overlap wholly or not at all.
        unsafe {
            match (&self.peers, self.device, checked.residence) {
                (Some(peers), ..) => peers.lock()?.run(checked, pace).await.map_err(|error| peers.roster.fail(error)),
                _ if call.collective == Collective::Barrier || call.send == call.recv => Ok(()),
                (None, Device::Gpu(gpu), Some(residence)) => residence.copy_alone(gpu, call),
                (None, ..) => {
                    ptr::copy_nonoverlapping(call.send, call.recv, call.bytes());
                    Ok(())
                }
            }
        }
    }
}

impl Peers {
    #[inline]
    fn lock(&self) -> Result<MutexGuard<'_, Engine>> {
        let engine = self.engine.lock().map_err(|_| self.roster.fail(error!(Internal, "an earlier call panicked")))?;
        // The call that had the engine before may have failed in mid-step.
        self.roster.check().map(|()| engine)
    }
}

impl Engine {
    /// # Safety
    /// As for [`Communicator::run`].
    #[inline]
    async unsafe fn run(&mut self, Checked { call, residence }: &Checked, pace: Pace<'_>) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            match self {
                Self::Host(engine) => engine.run(call, pace).await,
                Self::Gpu(engine) => engine.run(call, residence.expect("a GPU call has one"), pace).await,
            }
        }
    }
}

impl Drop for Communicator {
    fn drop(&mut self) {
        // A forked child has neither the threads nor the GPU context, and must not give up its parent's seat.
        if !self.birthplace.is_here() {
            mem::forget(self.peers.take());
        }
    }
}

impl fmt::Debug for Communicator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Communicator(rank {} of {} on {:?})", self.rank, self.size, self.device)
    }
}
