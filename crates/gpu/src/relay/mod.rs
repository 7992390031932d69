//! How a GPU rank reaches the ranks with which it shares no device memory: through a thread on the host, the *proxy*.
//!
//! A call's kernel (`kernels/relay.cu`) posts a [`Request`] in pinned memory, so that every replay of a graph posts it
//! again. The proxy takes it from its [`Desk`], and has the kernel copy between the caller's buffers and pinned *slots*
//! until it ends the call's last step. So the proxy never calls the driver, where it could block behind that very
//! kernel. A call that fails gets no more tasks, and holds its stream.

mod desk;
mod launch;
mod rails;
mod request;

use std::sync::Arc;

use oxccl_core::{Call, Exchange, Result};
use oxccl_node::{Lifeline, Roster, SharedMemory};

use self::desk::Summons;
pub use self::desk::{Desk, Rows, Ticket};
use self::rails::Rails;
pub use self::request::{Phase, Portion, Request};
use crate::driver::table::Address;
use crate::memory::Registered;
use crate::{Gpu, GpuEngine, Site};

/// What a relay must know of the whole communicator.
pub struct Spread<'a> {
    /// Each rank's, unless it is on a CPU.
    pub sites: &'a [Option<Site>],
    /// The bytes of the slots.
    pub slot_bytes: usize,
    /// The most elements, of each part, in one piece of a collective.
    pub piece_len: Box<dyn Fn(&Call) -> usize + Send>,
}

pub struct Relay {
    /// The communicator's.
    pub size: usize,
    /// As kernels address them.
    queues: Address,
    slots: Address,
    /// The GPU takes turns between this context and another rank's, so a waiting kernel would waste its whole turn.
    has_doorbells: bool,
    piece_len: Box<dyn Fn(&Call) -> usize + Send>,
    rails: Option<Rails>,
    summons: Arc<Summons>,
}

impl GpuEngine {
    /// As [`Self::open`], among the roster's members, and with a relay for all other ranks and for every collective.
    /// A thread must serve the desk for as long as the engine lives.
    pub fn open_with_relay(
        exchange: &mut impl Exchange,
        gpu: Gpu,
        (roster, lifeline): (&Arc<Roster>, &Lifeline),
        Spread { sites, slot_bytes, piece_len }: Spread<'_>,
        first_count: u64,
    ) -> Result<(Self, Desk)> {
        let (mut engine, _) = Self::open_quietly(exchange, gpu, roster.clone(), lifeline, first_count)?;
        let (_context, site) = (gpu.enter_relaxed()?, Site::of(gpu)?);
        let (rank, size) = (roster.number(), sites.len());
        oxccl_core::log!(Init, "rank {rank} of {size} is on {gpu:?}: {:?}", engine.topology);
        Site::warn_of_sharing(sites, rank);
        engine.kernels.load_relay(roster.settings())?;
        let memory = Arc::new(SharedMemory::private(Desk::SLOTS_OFFSET + slot_bytes)?);
        let pinned = Registered::new(gpu, memory.clone())?;
        let relay = Relay {
            size: sites.len(),
            queues: pinned.address,
            slots: pinned.address + Desk::SLOTS_OFFSET as u64,
            has_doorbells: sites.iter().flatten().any(|&other| site.takes_turns_with(other)),
            piece_len,
            rails: None,
            summons: Arc::default(),
        };
        let desk = Desk::new(memory, engine.boards.clone(), roster.clone(), relay.summons.clone());
        engine.keep_until_idle(Box::new(pinned));
        engine.relay = Some(relay);
        Ok((engine, desk))
    }

    fn relay(&self) -> &Relay {
        self.relay.as_ref().expect("only an engine with a relay has ranks beyond its roster")
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        self.summons.dismiss();
    }
}
