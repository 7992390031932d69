//! Dispatch and combine.
//!
//! A call has two halves. The *send* writes to the other ranks' windows and tells them so, and never waits. The
//! *receive* waits until every rank has sent, and then reads only this rank's memory. Calls use the two halves of the
//! windows in turn: a rank that has received call n knows that all have sent it, so all are done with call n-1.
//!
//! A token travels once to each rank that needs it, which copies it for each of its experts. A result travels for each
//! slot, since adding some of them first would make the bits depend on where the experts are.

mod call;
mod config;
mod cpu;
mod fault;
mod gpu;
pub mod layout;
mod safe;

use std::ops::{Deref, Range};
use std::sync::atomic::{AtomicU64, Ordering};
use std::{fmt, ptr};

use oxccl::{Communicator, Device};
use oxccl_core::{ErrorKind, Result, StreamHandle, ensure, error};
use oxccl_gpu::Succession;

pub use self::call::{Arrivals, Carries, Combine, Dispatch};
pub use self::config::ExchangeConfig;
use self::cpu::OnCpu;
use self::gpu::OnGpu;
use self::layout::Layout;
pub use self::safe::{ExchangeOnStream, Routing};
use crate::buffer::Arguments;

/// Moves tokens to the ranks that hold their experts, and the results back. `C` is any pointer to a communicator.
///
/// ```
/// use oxccl::{Communicator, Config, DataType, Device, bf16};
/// use oxccl_moe::{Exchange, ExchangeConfig};
///
/// let comm = Communicator::local(1, &Config::new().device(Device::Cpu))?.remove(0);
/// // Tokens of 8 elements, 4 experts, 2 of them for each token, and at most 16 tokens.
/// let mut exchange = Exchange::new(&comm, ExchangeConfig::new(DataType::Bf16, 8, 4, 2, 16))?;
/// let (token, mut output) = ([bf16::ONE; 8], [bf16::ZERO; 8]);
/// let (mut routing, mut rows, mut offsets) = (exchange.routing()?, [bf16::ZERO; 16], [0; 5]);
/// exchange.dispatch(&token, &[3, 1], &mut routing, &mut rows, &mut offsets)?;
/// assert_eq!(offsets, [0, 0, 1, 1, 2]);
/// // Here the experts would turn the rows into results.
/// exchange.combine(&routing, &rows, Some(&[0.5, 2.0]), &mut output)?;
/// assert_eq!(output[0].to_f32(), 2.5);
/// # Ok::<(), oxccl::Error>(())
/// ```
///
/// All ranks make the same calls in the same order, and one send at most awaits its receive. On a GPU the calls are
/// queued, run in that order whatever their streams, and are waited for by [`Communicator::synchronize`].
/// What they find wrong when they run, such as an expert that does not exist, fails the communicator and holds the
/// stream until an abort. Dropping a GPU's exchange waits for all work on that GPU, unless the communicator fails.
pub struct Exchange<C: Deref<Target = Communicator>> {
    comm: C,
    config: ExchangeConfig,
    layout: Layout,
    backend: Backend,
    phase: Phase,
    /// On a GPU.
    order: Option<Succession>,
}

enum Backend {
    Cpu(Box<OnCpu>),
    Gpu(Box<OnGpu>),
}

#[derive(Clone, Copy)]
enum Phase {
    Idle,
    Dispatched { call: Dispatch, is_counted: bool },
    Combined(Combine),
}

// SAFETY: the pointers are the caller's, who keeps them valid until the receive, on whatever thread that is made.
unsafe impl Send for Phase {}
// SAFETY: nothing reads through them without `&mut`.
unsafe impl Sync for Phase {}

impl<C: Deref<Target = Communicator>> Exchange<C> {
    /// Every rank calls it, and it returns when all have. They are all on CPUs or all on GPUs.
    pub fn new(comm: C, config: ExchangeConfig) -> Result<Self> {
        static MADE: AtomicU64 = AtomicU64::new(0);
        let (rank, size) = (comm.rank(), comm.size());
        comm.check().and_then(|()| config.validate(size))?;
        let gpu = if let Device::Gpu(gpu) = comm.device() { Some(gpu.identity()?.1) } else { None };
        let all = comm.confer("create_exchange", &(config.terms(size), gpu))?;
        config::compare(all.iter().map(|(terms, _)| terms))?;
        let gpus = Vec::from_iter(all.iter().filter_map(|(_, gpu)| *gpu));
        let is_mixed = !gpus.is_empty() && gpus.len() < size;
        ensure!(!is_mixed, Unsupported, "an exchange needs all ranks on CPUs, or all on GPUs");

        let mark = comm.fingerprint() ^ (MADE.fetch_add(1, Ordering::Relaxed) << 24 | rank as u64);
        let layout = Layout::new(&config, (rank, size), mark | 1 << 63);
        let (backend, order) = match comm.device() {
            Device::Gpu(gpu) => {
                let order = Succession::new(gpu).map_err(|error| comm.fail(error))?;
                (Backend::Gpu(OnGpu::open(&comm, (gpu, &gpus), layout, config.dtype)?.into()), Some(order))
            }
            _ => (Backend::Cpu(OnCpu::open(&comm, layout, config.dtype)?.into()), None),
        };
        Ok(Self { comm, config, layout, backend, phase: Phase::Idle, order })
    }

    /// Its communicator.
    pub fn comm(&self) -> &Communicator {
        &self.comm
    }

    /// Its sizes.
    pub fn config(&self) -> &ExchangeConfig {
        &self.config
    }

    /// The experts that `rank` holds. Of E experts and R ranks, its first is `rank * E / R`, so it may have none.
    pub fn experts_of(&self, rank: usize) -> Range<usize> {
        self.config.experts_of(rank, self.comm.size())
    }

    /// How many this rank holds.
    pub fn local_experts(&self) -> usize {
        self.layout.local_experts as usize
    }

    /// The most rows that can arrive.
    pub fn max_rows(&self) -> usize {
        self.layout.max_rows as usize
    }

    /// The size of [`Dispatch::routing`], which is aligned to 16 bytes.
    pub fn routing_bytes(&self) -> usize {
        self.layout.routing_bytes as usize
    }

    /// For tests of how kernels wait for each other, on a machine that has one GPU. Every rank calls it.
    #[doc(hidden)]
    pub fn pretend_own_gpus(&mut self) {
        if let Backend::Gpu(gpu) = &mut self.backend {
            gpu.shares_gpus = false;
        }
    }

    /// Both halves of a dispatch.
    ///
    /// # Safety
    /// As for [`Self::send_dispatch`].
    pub unsafe fn dispatch_raw(&mut self, call: &Dispatch, arrivals: &Arrivals, stream: StreamHandle) -> Result<()> {
        arrivals.validate(call, self.comm.device())?;
        // SAFETY: the caller's promise.
        unsafe { self.send_dispatch(call, stream).and_then(|()| self.receive_dispatch(arrivals, stream)) }
    }

    /// Sends the tokens, and waits for no rank. `stream` is null on a CPU.
    ///
    /// # Safety
    /// The buffers have the sizes that the call implies. They and the stream stay valid until the receive is done, and
    /// until then nothing else writes an input or uses an output. Only dispatches write a routing. The program orders a
    /// graph's replay with the exchange's other calls.
    pub unsafe fn send_dispatch(&mut self, call: &Dispatch, stream: StreamHandle) -> Result<()> {
        self.check_idle("dispatch", stream)?;
        call.validate(&self.config, self.comm.device())?;
        // SAFETY: the caller's promise.
        unsafe {
            self.step(stream, Phase::Dispatched { call: *call, is_counted: false }, |backend, comm| match backend {
                Backend::Cpu(cpu) => cpu.send_dispatch(comm, call),
                Backend::Gpu(gpu) => gpu.send_dispatch(call, stream),
            })
        }
    }

    /// Between the halves of a dispatch: waits for the ranks, and writes [`Arrivals::offsets`] alone. The caller can
    /// then allocate just the rows that have arrived.
    ///
    /// # Safety
    /// As for [`Self::send_dispatch`].
    pub unsafe fn count_rows(&mut self, offsets: *mut i32, stream: StreamHandle) -> Result<()> {
        let (call, is_counted) = self.sent_dispatch("count_rows", stream)?;
        ensure!(!is_counted, InvalidArgument, "count_rows: this dispatch's rows have been counted");
        Arguments { call: "count_rows", device: self.comm.device() }.pointer("offsets", offsets)?;
        // SAFETY: the caller's promise.
        unsafe {
            self.step(stream, Phase::Dispatched { call, is_counted: true }, |backend, comm| match backend {
                Backend::Cpu(cpu) => cpu.await_dispatch(comm, &call, offsets),
                Backend::Gpu(gpu) => gpu.await_dispatch(comm, &call, offsets, stream),
            })
        }
    }

    /// Waits for the ranks, and delivers what they have dispatched.
    ///
    /// # Safety
    /// As for [`Self::send_dispatch`].
    pub unsafe fn receive_dispatch(&mut self, arrivals: &Arrivals, stream: StreamHandle) -> Result<()> {
        let (call, is_counted) = self.sent_dispatch("receive_dispatch", stream)?;
        arrivals.validate(&call, self.comm.device())?;
        // SAFETY: the caller's promise.
        unsafe {
            self.step(stream, Phase::Idle, |backend, comm| {
                match backend {
                    _ if is_counted => {}
                    Backend::Cpu(cpu) => cpu.await_dispatch(comm, &call, ptr::null_mut())?,
                    Backend::Gpu(gpu) => gpu.await_dispatch(comm, &call, ptr::null_mut(), stream)?,
                }
                match backend {
                    Backend::Cpu(cpu) => cpu.deliver(&call, arrivals),
                    Backend::Gpu(gpu) => gpu.deliver(&call, arrivals, stream),
                }
            })
        }
    }

    /// Both halves of a combine.
    ///
    /// # Safety
    /// As for [`Self::send_dispatch`].
    pub unsafe fn combine_raw(&mut self, call: &Combine, stream: StreamHandle) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.send_combine(call, stream).and_then(|()| self.receive_combine(stream)) }
    }

    /// Sends the results back to their tokens' ranks, and waits for no rank.
    ///
    /// # Safety
    /// As for [`Self::send_dispatch`].
    pub unsafe fn send_combine(&mut self, call: &Combine, stream: StreamHandle) -> Result<()> {
        self.check_idle("combine", stream)?;
        call.validate(&self.config, self.comm.device())?;
        // SAFETY: the caller's promise.
        unsafe {
            self.step(stream, Phase::Combined(*call), |backend, comm| match backend {
                Backend::Cpu(cpu) => cpu.send_combine(comm, call),
                Backend::Gpu(gpu) => gpu.send_combine(call, stream),
            })
        }
    }

    /// Waits for the ranks, and adds up each token's results: in `f32`, from 0, in the order of its slots, and with
    /// each product rounded by itself.
    ///
    /// # Safety
    /// As for [`Self::send_dispatch`].
    pub unsafe fn receive_combine(&mut self, stream: StreamHandle) -> Result<()> {
        self.check_use("receive_combine", stream)?;
        let Phase::Combined(call) = self.phase else {
            return Err(error!(InvalidArgument, "receive_combine: no combine has been sent"));
        };
        // SAFETY: the caller's promise.
        unsafe {
            self.step(stream, Phase::Idle, |backend, comm| match backend {
                Backend::Cpu(cpu) => cpu.receive_combine(comm, &call),
                Backend::Gpu(gpu) => gpu.receive_combine(comm, &call, stream),
            })
        }
    }

    /// Does `work` in its turn, which leads to the `next` phase. Any error but a refusal fails the communicator.
    ///
    /// # Safety
    /// `stream` is alive.
    unsafe fn step(
        &mut self,
        stream: StreamHandle,
        next: Phase,
        work: impl FnOnce(&mut Backend, &Communicator) -> Result<()>,
    ) -> Result<()> {
        let outcome = match &mut self.order {
            // SAFETY: the caller's promise.
            Some(order) => unsafe { order.queue_raw(stream, || work(&mut self.backend, &self.comm)) },
            None => work(&mut self.backend, &self.comm),
        };
        outcome
            .map_err(|error| if error.kind() == ErrorKind::InvalidArgument { error } else { self.comm.fail(error) })?;
        self.phase = next;
        Ok(())
    }

    fn sent_dispatch(&self, call: &str, stream: StreamHandle) -> Result<(Dispatch, bool)> {
        self.check_use(call, stream)?;
        match self.phase {
            Phase::Dispatched { call, is_counted } => Ok((call, is_counted)),
            _ => Err(error!(InvalidArgument, "{call}: no dispatch has been sent")),
        }
    }

    fn check_idle(&self, call: &str, stream: StreamHandle) -> Result<()> {
        self.check_use(call, stream)?;
        let earlier = match self.phase {
            Phase::Idle => return Ok(()),
            Phase::Dispatched { .. } => "dispatch",
            Phase::Combined(_) => "combine",
        };
        Err(error!(
            InvalidArgument,
            "{call}: the exchange's last {earlier} has not been received; to overlap two calls, use two exchanges"
        ))
    }

    fn check_use(&self, call: &str, stream: StreamHandle) -> Result<()> {
        self.comm.check().and_then(|()| self.comm.check_awake())?;
        let is_fit = stream.is_null() || self.comm.device() != Device::Cpu;
        ensure!(is_fit, InvalidArgument, "{call}: stream must be null on a host communicator");
        Ok(())
    }
}

impl<C: Deref<Target = Communicator>> Drop for Exchange<C> {
    fn drop(&mut self) {
        let is_idle = matches!(self.phase, Phase::Idle);
        // After a failure the communicator keeps the windows until its end.
        let _ = match &self.backend {
            Backend::Cpu(cpu) => cpu.close(&self.comm, is_idle),
            Backend::Gpu(gpu) => gpu.close(&self.comm),
        };
    }
}

impl<C: Deref<Target = Communicator>> fmt::Debug for Exchange<C> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Exchange").field(&*self.comm).field(&self.config).finish()
    }
}
