//! The state of one rank, and the step that all algorithms are made of.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use oxccl_core::{Algorithm, Call, Collective, Exchange, Result, Signature, Windows, log};
use oxccl_node::{Pace, Roster};
use oxccl_reduce::Reducer;

use crate::area::Area;
use crate::tuning::Tuning;

/// Runs one rank's collectives on host memory.
pub struct HostEngine {
    pub(crate) area: Area,
    pub(crate) roster: Arc<Roster>,
    pub(crate) tuning: Tuning,
    reducer: Reducer,
    /// The step that this rank posts next.
    pub(crate) step: u64,
    /// The number of the current or last call, from 1.
    calls: u64,
    /// Room for a reduction's inputs, so that no call allocates.
    inputs: Box<[*const u8]>,
}

// SAFETY: the pointers in `inputs` are only scratch within one call of `reduce`.
unsafe impl Send for HostEngine {}

impl HostEngine {
    /// Sets up the shared memory. Every rank calls this. Its counters start from `first_count`.
    pub fn open(exchange: &mut impl Exchange, roster: Arc<Roster>, first_count: u64) -> Result<Self> {
        let (rank, size) = (roster.rank(), roster.size());
        let reducer = Reducer::new(roster.settings().simd)?;
        log::info(roster.settings(), format_args!("rank {rank} of {size} is on the host, with {:?}", reducer.simd()));
        Ok(Self {
            area: Area::open(exchange)?,
            tuning: Tuning::new(size, roster.is_crowded()),
            roster,
            reducer,
            step: first_count + 1,
            calls: first_count,
            inputs: vec![std::ptr::null(); size].into(),
        })
    }

    /// Does `call`. The future must be polled to its end. An error fails the communicator.
    ///
    /// # Safety
    /// `call` has passed [`Call::validate`], and its buffers are host memory that nothing else uses meanwhile.
    #[inline]
    pub async unsafe fn run(&mut self, call: &Call, _windows: &Windows, pace: Pace<'_>) -> Result<()> {
        self.calls += 1;
        let (size, limit) = (self.roster.size(), self.tuning.one_shot_limit);
        // SAFETY: the caller's promise is the one that the algorithms ask for.
        unsafe {
            match call.collective {
                Collective::Barrier => self.finish_step(call, pace).await,
                Collective::AllGather | Collective::Broadcast => self.share(call, pace).await,
                _ if call.send_bytes(0, size) <= limit => self.one_shot(call, pace).await,
                _ => self.two_shot(call, pace).await,
            }
        }
    }

    /// What [`Self::run`] would do, if the peers pass the same kind of memory.
    pub fn algorithm(&self, _call: &Call, _windows: &Windows) -> Algorithm {
        todo!()
    }

    /// Publishes what this rank wrote for the current step, and waits until all peers have done so for the same call.
    #[inline]
    pub(crate) async fn finish_step(&mut self, call: &Call, pace: Pace<'_>) -> Result<()> {
        let Self { area, roster, step, calls, .. } = &*self;
        let (rank, signature) = (roster.rank(), Signature::of(call));
        let mailbox = area.mailbox(rank, *step);
        // SAFETY: peers have finished with this mailbox (see `area`), and do not read it until the store below.
        unsafe { mailbox.signature.get().write(signature) };
        // Release: pairs with the acquire load in the peers' `posted`.
        mailbox.step.store(*step, Ordering::Release);

        let posted = |peer| area.mailbox(peer, *step).step.load(Ordering::Acquire) == *step;
        roster.meet(roster.peers(), area.bell(), pace, posted, || signature.label(*calls)).await?;
        for peer in roster.peers() {
            // SAFETY: the peer wrote it before its post, and writes it next after our next post.
            let theirs = unsafe { area.mailbox(peer, *step).signature.get().read() };
            if theirs != signature {
                return Err(roster.fail(Signature::mismatch(*calls, (rank, signature), (peer, theirs))));
            }
        }
        self.step += 1;
        Ok(())
    }

    /// Combines `bytes` at `input(area, rank)` of every rank, in the fixed order, into each of `outputs`.
    ///
    /// # Safety
    /// The ranges are valid and aligned for the call's type. An output overlaps an input exactly or not at all.
    #[inline]
    pub(crate) unsafe fn reduce(
        &mut self,
        call: &Call,
        input: impl Fn(&Area, usize) -> *const u8,
        outputs: &[*mut u8],
        bytes: usize,
    ) {
        for (rank, pointer) in self.inputs.iter_mut().enumerate() {
            *pointer = input(&self.area, rank);
        }
        let count = bytes >> call.dtype.size().trailing_zeros();
        // SAFETY: the caller's promise.
        unsafe { self.reducer.reduce(call.dtype, call.op, &self.inputs, outputs, count) }
    }
}
