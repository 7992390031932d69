//! The state of one rank, and the choice of an algorithm.

use std::sync::Arc;

use oxccl_core::tuning::{Kind, Scope, Sharing, processor_model};
use oxccl_core::{Algorithm, Call, Collective, Exchange, MemoryStats, Places, Result, SIGNALS, Windows, log};
use oxccl_node::{Pace, Roster, block_on};
use oxccl_reduce::{Adjustments, Reducer};
use oxccl_watch::Lookout;

use crate::area::Area;
use crate::copy::AdaptiveCopier;
use crate::direct;
use crate::transfer::Link;
use crate::tuning::{Staging, Tuning};

/// Runs one rank's calls on host memory.
pub struct HostEngine {
    pub(crate) area: Area,
    pub(crate) roster: Arc<Roster>,
    pub(crate) tuning: Tuning,
    pub(crate) reducer: Reducer,
    /// Into this rank's slots, and into its part of a window.
    pub(crate) stager: AdaptiveCopier,
    pub(crate) gatherer: AdaptiveCopier,
    /// The step that this rank posts next.
    pub(crate) step: u64,
    /// The number of the current or last call, from 1.
    pub(crate) calls: u64,
    pub(crate) lookout: Arc<Lookout>,
    /// This rank's ends of the rings to and from each peer.
    pub(crate) links: Box<[Link]>,
    /// How many of each peer's signals earlier waits have used up.
    pub(crate) signals_seen: Box<[[u64; SIGNALS]]>,
    // One entry a rank for the current call, kept here so that no call allocates.
    pub(crate) inputs: Box<[*const u8]>,
    scales: Box<[[u8; 8]]>,
    pub(crate) places: Box<[Places]>,
}

// SAFETY: the pointers in `inputs` are only scratch within one call of `reduce`.
unsafe impl Send for HostEngine {}

impl HostEngine {
    /// Sets up the shared memory. Every rank calls this. Steps and calls are counted from `first_count`.
    pub fn open(exchange: &mut impl Exchange, roster: Arc<Roster>, first_count: u64) -> Result<Self> {
        let (rank, size, settings) = (roster.rank(), roster.size(), roster.settings());
        // A machine may have cores of several models.
        let model = exchange.all_gather(&processor_model())?.swap_remove(0);
        let sharing = if roster.is_crowded() { Sharing::Shared } else { Sharing::Distinct };
        let scope = Scope::new(Kind::Cpu, sharing, &model, size);
        let (reducer, values) = (Reducer::new(settings.simd)?, settings.tuning.values(&scope));
        log::info(settings, format_args!("rank {rank} of {size} is on the host, with {:?}", reducer.simd()));
        log!(Tuning, "rank {rank} of {size} is tuned for [{scope}]: {values:?}");
        let tuning = Tuning::new(&values, size);
        Ok(Self {
            area: Area::open(exchange, tuning.fragment)?,
            tuning,
            lookout: roster.lookout().clone(),
            roster,
            reducer,
            stager: tuning.adaptive_copier(),
            gatherer: tuning.adaptive_copier(),
            step: first_count + 1,
            calls: first_count,
            links: (0..size).map(|peer| Link::new(rank, peer, &tuning)).collect(),
            signals_seen: vec![[0; SIGNALS]; size].into(),
            inputs: vec![std::ptr::null(); size].into(),
            scales: vec![[0; 8]; size].into(),
            places: vec![Places::default(); size].into(),
        })
    }

    /// Does `call`. The future must be polled to its end. An error fails the communicator.
    ///
    /// # Safety
    /// `call` has passed [`Call::validate`], and its buffers are host memory that nothing else uses meanwhile. A lone
    /// rank's call is not plain.
    #[inline]
    pub async unsafe fn run(&mut self, call: &Call, windows: &Windows, pace: Pace<'_>) -> Result<()> {
        self.calls += 1;
        self.lookout.collective(call, false);
        // SAFETY: the caller's promise is the one that the algorithms ask for.
        unsafe {
            if let Some(scale) = call.scale {
                self.exchange(call, scale.read(call.dtype), pace, |engine| &mut engine.scales).await?;
            }
            if self.roster.size() == 1 {
                self.run_alone(call);
                return Ok(());
            }
            if self.may_go_direct(call, windows) && self.try_direct(call, windows, pace).await? {
                return Ok(());
            }
            match (self.tuning.staging(call), &call.norm) {
                (Staging::Nothing, _) => self.finish_step(call, pace).await,
                (Staging::Moves, _) => self.stage_moves(call, pace).await,
                (Staging::OneShot, None) => self.one_shot(call, pace).await,
                (Staging::OneShot, Some(_)) => {
                    self.one_shot(call, pace).await.map(|()| self.reducer.normalize_in_place(call))
                }
                (Staging::OneShots, _) => self.one_shots(call, pace).await,
                (Staging::TwoShot, None) => self.two_shot(call, pace).await,
                (Staging::TwoShot, Some(norm)) => self.rmsnorm((call, norm), None, pace).await,
            }
        }
    }

    /// [`Self::run`], for a call that has the thread to itself. A future takes a third as long as a small call does, so
    /// a plain call of one step has none.
    ///
    /// # Safety
    /// As for [`Self::run`].
    #[inline(always)]
    pub unsafe fn run_now(&mut self, call: &Call, windows: &Windows) -> Result<()> {
        let (rank, size) = (self.roster.rank(), self.roster.size());
        let expected = |bytes| if reads_peers(call, rank) { bytes } else { 0 };
        // SAFETY: the caller's promise is the one that the algorithms ask for.
        unsafe {
            match self.tuning.staging(call) {
                _ if !call.is_plain() || self.may_go_direct(call, windows) => self.run_large(call, windows),
                Staging::Nothing => {
                    self.post(call);
                    self.finish_only_step(call, 0)
                }
                Staging::Moves if call.bytes() <= self.tuning.least_step() => {
                    let chunk = self.share_chunk(call, 0..call.bytes());
                    self.finish_only_step(call, expected(call.bytes())).map(|()| self.collect_chunk(call, chunk))
                }
                Staging::OneShot => {
                    let step = self.share_input(call, call);
                    self.finish_only_step(call, expected(call.send_bytes(rank, size)))?;
                    self.combine_inputs(call, step, false);
                    Ok(())
                }
                _ => self.run_large(call, windows),
            }
        }
    }

    /// # Safety
    /// As for [`Self::run`].
    #[inline(never)]
    unsafe fn run_large(&mut self, call: &Call, windows: &Windows) -> Result<()> {
        // SAFETY: the caller's promise.
        block_on(unsafe { self.run(call, windows, Pace::Block) })
    }

    /// What [`Self::run`] would do, if the peers pass the same kind of memory.
    pub fn algorithm(&self, call: &Call, windows: &Windows) -> Algorithm {
        self.tuning.algorithm(call, direct::allows(call, self.roster.rank(), self.own_places(call, windows)))
    }

    /// Gives the staging memory back. No rank may be in a collective. It returns by itself when it is next used.
    pub fn suspend(&mut self) -> Result<()> {
        // SAFETY: a rank in a collective would get wrong bytes, but any bytes are valid, and they stay mapped.
        unsafe { self.area.discard_slots(self.roster.rank()) }
    }

    /// The most shared memory that this rank fills.
    pub fn memory(&self) -> MemoryStats {
        Area::share_of_memory(self.roster.size(), self.tuning.fragment)
    }

    /// # Safety
    /// As for [`Self::run`], and this is the only rank.
    unsafe fn run_alone(&mut self, call: &Call) {
        // SAFETY: the caller's promise. A lone rank's buffers are equally long, and overlap wholly or not at all.
        unsafe {
            match call.norm {
                Some(_) => self.reducer.add_and_normalize(call),
                None => self.reduce(call, |_, _| call.send, &[call.recv], (call.bytes(), false)),
            }
        }
    }

    /// Whether the ranks ask each other where their buffers are. Ranks that agree on the call agree on this.
    #[inline]
    pub(crate) fn may_go_direct(&self, call: &Call, windows: &Windows) -> bool {
        windows.has_had_any() && self.tuning.gains_from_windows(call)
    }

    /// Combines `bytes` at `input(area, rank)` of every rank, in the fixed order, into each of `outputs`. If it
    /// `streams`, a lone output may be written past the caches.
    ///
    /// # Safety
    /// The ranges, and `bytes` at the call's bias, are valid and aligned for its type. An output overlaps another range
    /// exactly or not at all.
    #[inline]
    pub(crate) unsafe fn reduce(
        &mut self,
        call: &Call,
        input: impl Fn(&Area, usize) -> *const u8,
        outputs: &[*mut u8],
        (bytes, streams): (usize, bool),
    ) {
        for (rank, pointer) in self.inputs.iter_mut().enumerate() {
            *pointer = input(&self.area, rank);
        }
        let count = bytes >> call.dtype.size().trailing_zeros();
        // SAFETY: the caller's promise.
        unsafe {
            // In place, the lines have just been fetched anyway.
            if let (true, &[output]) = (streams && call.is_plain(), outputs)
                && !self.inputs.contains(&output.cast_const())
            {
                self.reducer.reduce_streaming((call.dtype, call.op), &self.inputs, output, count);
            } else if call.is_plain() {
                self.reducer.reduce(call.dtype, call.op, &self.inputs, outputs, count);
            } else if let (Some(_), &[output]) = (&call.norm, outputs) {
                self.reducer.add(call.dtype, &self.inputs, call.bias, output, count);
            } else {
                let adjustments = Adjustments { scales: call.scale.map(|_| &*self.scales), bias: call.bias };
                self.reducer.reduce_adjusted((call.dtype, call.op), &self.inputs, adjustments, outputs, count);
            }
        }
    }
}

/// Whether `rank` gets any data from its peers.
#[inline(always)]
fn reads_peers(call: &Call, rank: usize) -> bool {
    match call.collective {
        Collective::Broadcast | Collective::Scatter => rank != call.root,
        Collective::Reduce | Collective::Gather => rank == call.root,
        _ => true,
    }
}
