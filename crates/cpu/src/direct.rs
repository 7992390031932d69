//! Collectives on windows, which stage nothing: ranks read each other's buffers.
//!
//! No rank writes a peer's memory, because the peer may have failed and gone on to use it. A closing step keeps each
//! rank's buffers unchanged until all have read them.

use std::ptr;
use std::sync::atomic::{Ordering, fence};

use oxccl_core::{Call, Collective, MAX_LOCAL_RANKS, Place, Places, Result, Shards, Signature, Windows};
use oxccl_node::Pace;

use crate::HostEngine;
use crate::copy::Copier;
use crate::moves::Moves;
use crate::tuning::CACHE_LINE;

/// Where this rank has mapped one buffer of each rank.
pub type Buffers = [*const u8; MAX_LOCAL_RANKS];

/// Whether `rank`, with its buffers at `places`, lets `call` go direct.
pub fn allows(call: &Call, rank: usize, places: Places) -> bool {
    if call.norm.is_some() {
        return places.send.exists();
    }
    // Peers pull their parts of a scatter, and only the root's input has them.
    let hides_parts = call.collective == Collective::Scatter && rank == call.root && !places.send.exists();
    places.allow_direct(call.collective) && !hides_parts
}

impl HostEngine {
    /// With a norm, peers read only the input.
    pub(crate) fn own_places(&self, call: &Call, windows: &Windows) -> Places {
        match call.norm {
            Some(_) => Places { send: windows.input_place(call), ..Places::default() },
            None => windows.places(call, self.roster.rank(), self.roster.size()),
        }
    }

    /// Takes a step to learn where all buffers are, and does the call if they allow it. Returns whether it did.
    ///
    /// # Safety
    /// As for [`Self::run`].
    pub(crate) async unsafe fn try_direct(&mut self, call: &Call, windows: &Windows, pace: Pace<'_>) -> Result<bool> {
        self.exchange(call, self.own_places(call, windows), pace, |engine| &mut engine.places).await?;
        if !self.places.iter().enumerate().all(|(rank, places)| allows(call, rank, *places)) {
            return Ok(false);
        }
        // SAFETY: the caller's promise.
        let outcome = unsafe { self.direct(call, windows, pace) }.await.map_err(|error| self.roster.fail(error));
        // Pairs with the fence in `check_departures`: a peer that reads what our caller writes next also sees that we
        // failed.
        fence(Ordering::Release);
        outcome.map(|()| true)
    }

    /// # Safety
    /// As for [`Self::run`], and all ranks' places allow it.
    async unsafe fn direct(&mut self, call: &Call, windows: &Windows, pace: Pace<'_>) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            if let Some(norm) = &call.norm {
                let inputs = self.locate(call, windows, |places| places.send, call.bytes())?;
                return self.rmsnorm((call, norm), Some(&inputs), pace).await;
            }
            match call.collective {
                Collective::AllReduce => self.pull_and_share(call, windows, pace).await?,
                Collective::ReduceScatter | Collective::Reduce => self.pull_and_reduce(call, windows)?,
                _ => self.pull_parts(call, windows, pace).await?,
            }
        }
        self.check_departures(call)?;
        self.finish_step(call, pace).await
    }

    /// Comes between reading the peers' buffers and the next post. A peer that failed while it waited for us has
    /// returned, and we may have read what it wrote afterwards. No peer can have left for another reason, since none
    /// finishes without our post.
    pub(crate) fn check_departures(&self, call: &Call) -> Result<()> {
        // Pairs with the fence in `try_direct`.
        fence(Ordering::Acquire);
        let departed = self.roster.departed();
        if departed.is_empty() {
            Ok(())
        } else {
            Err(self.roster.loss(departed, &Signature::of(call).label(self.calls)))
        }
    }

    /// Each rank combines one shard into its output, a piece a step, and copies the peers' pieces of the step before.
    ///
    /// # Safety
    /// As for [`Self::direct`].
    async unsafe fn pull_and_share(&mut self, call: &Call, windows: &Windows, pace: Pace<'_>) -> Result<()> {
        let (rank, piece) = (self.roster.rank(), self.tuning.direct_piece());
        let shards = Shards::of(call, self.roster.size(), CACHE_LINE);
        let inputs = self.locate(call, windows, |places| places.send, call.bytes())?;
        let outputs = self.locate(call, windows, |places| places.recv, call.bytes())?;
        for offset in (0..shards.stride).step_by(piece) {
            let own = shards.piece(rank, offset, piece);
            let input = |_: &_, source: usize| inputs[source].wrapping_add(own.start);
            // SAFETY: in place, too, no other rank touches this piece of any buffer before our post.
            unsafe { self.reduce(call, input, &[call.recv.add(own.start)], (own.len(), false)) };
            self.finish_step(call, pace).await?;
            for owner in self.roster.peers().after(rank) {
                let theirs = shards.piece(owner, offset, piece);
                let (from, to) = (outputs[owner].wrapping_add(theirs.start), call.recv.wrapping_add(theirs.start));
                // SAFETY: the owner has written the piece, and so has finished with that of our input.
                unsafe {
                    if self.tuning.streams(call) {
                        Copier::Streaming.copy(from, to, theirs.len());
                    } else {
                        self.gatherer.copy(from, to, theirs.len());
                    }
                }
            }
        }
        Ok(())
    }

    /// Each rank that has an output combines it from all the inputs.
    ///
    /// # Safety
    /// As for [`Self::direct`].
    unsafe fn pull_and_reduce(&mut self, call: &Call, windows: &Windows) -> Result<()> {
        let (rank, size) = (self.roster.rank(), self.roster.size());
        let inputs = self.locate(call, windows, |places| places.send, call.send_bytes(rank, size))?;
        let start = if call.collective == Collective::ReduceScatter { rank * call.bytes() } else { 0 };
        let input = |_: &_, source: usize| inputs[source].wrapping_add(start);
        // SAFETY: all inputs are mapped. In place, the output is the part of our input that only we read.
        unsafe { self.reduce(call, input, &[call.recv], (call.recv_bytes(rank, size), self.tuning.streams(call))) };
        Ok(())
    }

    /// Each rank copies its parts from the sources' inputs. If one of those is outside the windows, which all-gather
    /// and broadcast allow, it copies them from the sources' outputs instead.
    ///
    /// # Safety
    /// As for [`Self::direct`].
    async unsafe fn pull_parts(&mut self, call: &Call, windows: &Windows, pace: Pace<'_>) -> Result<()> {
        let (rank, size, bytes, moves) = (self.roster.rank(), self.roster.size(), call.bytes(), Moves::of(call));
        let output = self.tuning.output_for(call.recv_bytes(rank, size));
        let from_inputs = (0..size).all(|source| !moves.is_source(source) || self.places[source].send.exists());
        // SAFETY: the caller's promise.
        unsafe { moves.keep_own(call, rank, (0, bytes), output) };
        if !from_inputs {
            self.finish_step(call, pace).await?;
        }
        for source in moves.sources(rank, self.roster.peers()).after(rank) {
            let (Places { send, recv }, part) = (self.places[source], source * moves.recv_stride);
            let (place, start) = if from_inputs { (send, rank * moves.send_stride) } else { (recv, part) };
            let from =
                ptr::with_exposed_provenance::<u8>(self.find(call, windows, (source, place), start + bytes)? + start);
            // SAFETY: the part is mapped, and the output has room for it. In place, peers read only our own part.
            unsafe { output.copy(from, call.recv.add(part), bytes) };
        }
        Ok(())
    }

    fn locate(&self, call: &Call, windows: &Windows, which: fn(&Places) -> Place, bytes: usize) -> Result<Buffers> {
        let mut buffers = [ptr::null(); MAX_LOCAL_RANKS];
        for (rank, places) in self.places.iter().enumerate() {
            buffers[rank] = ptr::with_exposed_provenance(self.find(call, windows, (rank, which(places)), bytes)?);
        }
        Ok(buffers)
    }

    fn find(&self, call: &Call, windows: &Windows, (owner, place): (usize, Place), bytes: usize) -> Result<usize> {
        let label = || Signature::of(call).label(self.calls);
        let unknown = || Windows::unknown_place(&label(), self.roster.rank(), (owner, place));
        windows.address(owner, place, bytes).ok_or_else(unknown)
    }
}
