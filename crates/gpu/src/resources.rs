//! All that one rank holds on its GPU: setting it up, and giving it back.

use std::any::Any;
use std::cell::OnceCell;
use std::mem::offset_of;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use oxccl_core::{Error, Exchange, Result, Settings, StreamHandle, error, log};

use crate::device_api::WindowSpace;
use crate::driver::cuda;
use crate::driver::table::Address;
use crate::inbox::Inboxes;
use crate::kernels::{Kernel, Kernels};
use crate::layout::{HALT_SUSPENDED, Launch, State};
use crate::memory::{Allocation, Registered};
use crate::monitor::Boards;
use crate::topology::Topology;
use crate::{Gpu, Stream};

/// What a stream is for on which calls run beside the caller's.
#[derive(Clone, Copy, Debug)]
pub enum Side {
    Eager,
    /// A capture keeps its streams until it ends.
    Captured,
    /// The rings' kernel, beside the switchboard's copies.
    Rings,
}

pub struct Resources {
    /// For work that is on no stream of the caller's.
    pub stream: Stream,
    side_streams: [OnceCell<Stream>; 3],
    /// The part of the kernels' argument that no call changes.
    pub launch: Launch,
    pub windows: WindowSpace,
    _state: Allocation,
    _boards: Registered,
    pub inboxes: Inboxes,
    /// Why they are in host memory, if they are.
    pub staging_cause: Option<Error>,
    /// Other memory that queued work may use.
    pub kept: Vec<Box<dyn Any + Send>>,
}

impl Resources {
    /// Collective. The context must be current.
    pub fn open(
        exchange: &mut impl Exchange,
        gpu: Gpu,
        kernels: &Kernels,
        topology: &Topology,
        boards: &Boards,
        settings: &Settings,
        first_count: u64,
    ) -> Result<Self> {
        let stream = Stream::new(gpu)?;
        let state = Allocation::private(gpu, size_of::<State>())?;
        let (calls, short_count) = (first_count, first_count as u32);
        let first = State {
            calls,
            relayed_calls: calls,
            steps: calls,
            rings: short_count,
            ticket: short_count,
            ..State::default()
        };
        // SAFETY: both have that size, and `first` outlives the wait.
        unsafe { gpu.copy(state.address, (&raw const first) as Address, size_of::<State>(), stream.as_raw())? };
        stream.synchronize()?;
        let registered = Registered::new(gpu, Arc::clone(boards.memory()))?;
        let launch = Launch {
            state: state.address,
            boards: registered.address,
            rank: exchange.rank() as u32,
            size: exchange.size() as u32,
            rings_doorbells: topology.time_sliced.into(),
            ..Launch::default()
        };

        let mut on_devices = if topology.p2p_disable {
            Err(error!(InvalidUsage, "NCCL_P2P_DISABLE is set"))
        } else if !topology.one_vendor {
            Err(error!(Device, "the GPUs are of two vendors"))
        } else {
            let inboxes = Inboxes::on_devices(exchange, &stream, topology.packet_bytes, calls)?;
            unanimous(exchange, inboxes)?
        };
        if let (Ok(inboxes), false) = (&on_devices, topology.one_gpu) {
            let tested = probe(exchange, kernels, &stream, inboxes.describe(launch), boards)?;
            on_devices = unanimous(exchange, tested)?.and(on_devices);
        }
        let staging_cause = on_devices.as_ref().err().cloned();
        let inboxes = on_devices.or_else(|cause| {
            log::info(settings, format_args!("rank {} stages through host memory: {cause}", launch.rank));
            Inboxes::on_host(exchange, &stream, topology.packet_bytes, calls)
        })?;
        let (launch, side_streams, kept) = (inboxes.describe(launch), Default::default(), Vec::new());
        let windows = WindowSpace::new(gpu, &launch, &inboxes);
        Ok(Self {
            launch,
            stream,
            side_streams,
            windows,
            _state: state,
            _boards: registered,
            inboxes,
            staging_cause,
            kept,
        })
    }

    /// It is made on first use, since streams share the GPU's few hardware queues.
    pub fn side_stream(&self, side: Side) -> Result<StreamHandle> {
        let cell = &self.side_streams[side as usize];
        match cell.get() {
            Some(stream) => Ok(stream.as_raw()),
            None => Stream::new(self.stream.gpu).map(|stream| cell.get_or_init(|| stream).as_raw()),
        }
    }

    /// Frees the scratch memory. No rank's kernels may be running.
    pub fn suspend(&mut self) -> Result<()> {
        self.set_halt(HALT_SUSPENDED).map(|()| self.inboxes.suspend())
    }

    /// Collective. The context must be current.
    pub fn resume(&mut self, exchange: &mut impl Exchange) -> Result<()> {
        let (mut calls, at) = (0u64, self.launch.state + offset_of!(State, calls) as u64);
        // SAFETY: both have that size, and `calls` outlives the wait.
        unsafe { self.stream.gpu.copy((&raw mut calls) as Address, at, size_of::<u64>(), self.stream.as_raw())? };
        self.stream.synchronize()?;
        self.inboxes.resume(exchange, &self.stream, calls)?;
        self.set_halt(0)
    }

    fn set_halt(&self, halt: u32) -> Result<()> {
        // SAFETY: the word is ours.
        unsafe { self.stream.fill(self.launch.state + offset_of!(State, halt) as u64, size_of::<u32>(), halt) }
    }

    /// Frees everything once all the context's work is done, which it reports through `idle`. Other communicators'
    /// kernels can hold that up for any time, so call it on a thread that nobody has to wait for.
    pub fn close(self, idle: impl FnOnce()) {
        // SAFETY: it takes no arguments.
        self.stream.gpu.clean_up(|driver| unsafe { cuda!(driver, cuCtxSynchronize()) });
        idle();
    }
}

/// `ours` if every rank succeeded, and else the first rank's failure.
fn unanimous<T>(exchange: &mut impl Exchange, ours: Result<T>) -> Result<Result<T>> {
    let failures = exchange.all_gather(&ours.as_ref().err().cloned())?;
    let first = failures.into_iter().enumerate().find_map(|(rank, failure)| Some((rank, failure?)));
    Ok(first.map_or(ours, |(rank, cause)| Err(error!(Device, "on rank {rank}, {cause}"))))
}

/// Collective. The inner error says that this rank's writes or reads of peers' memory go nowhere.
fn probe(
    exchange: &mut impl Exchange,
    kernels: &Kernels,
    stream: &Stream,
    launch: Launch,
    boards: &Boards,
) -> Result<Result<()>> {
    for first_step in 0..2 {
        // SAFETY: the stream is alive, and so is the memory until the wait below has ended.
        unsafe { kernels.launch(Kernel::Probe, (1, 1), &Launch { first_step, ..launch }, stream.as_raw())? };
        stream.synchronize()?;
        exchange.barrier()?;
    }
    let works = boards.own().tokens_seen.load(Ordering::Relaxed) == launch.size;
    Ok(if works { Ok(()) } else { Err(error!(Device, "peer access is granted but does not work")) })
}
