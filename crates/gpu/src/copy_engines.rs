//! Collectives under the zero CTA policy: copies between barriers, and kernels only for the adds.
//!
//! Data goes through staging buffers in the steps of `kernels/staged.h`, with a barrier after each. On symmetric
//! windows, a rank fetches its result straight from its peers' buffers. It never writes to those, since its copies
//! cannot be stopped once it has aborted.

use std::mem::offset_of;

use oxccl_core::{Call, Collective, Place, Result, Scalar, Signature, Windows, ensure, error};
use oxccl_node::Pace;

use crate::GpuEngine;
use crate::driver::table::{self, Address, MemOp};
use crate::inbox::Inboxes;
use crate::layout::{Control, Launch};
use crate::order::Queue;
use crate::plan::{LINE_BYTES, Plan};
use crate::rendezvous::Rendezvous;

/// What one rank does before one barrier.
#[derive(Default)]
struct Step {
    /// Each is a destination, a source and a size.
    copies: Vec<(Address, Address, usize)>,
    /// The step of the staged kernel that adds what earlier steps brought.
    adds: Option<u32>,
}

impl GpuEngine {
    /// # Safety
    /// As for [`Self::queue`], and `queue` is that of the call's stream.
    pub(crate) async unsafe fn queue_copies(
        &mut self,
        call: &Call,
        queue: Queue,
        windows: &Windows,
        pace: Pace<'_>,
    ) -> Result<()> {
        let can_wait = self.gpu.attribute(table::ATTRIBUTE_CAN_USE_64_BIT_STREAM_MEM_OPS)? != 0;
        ensure!(
            can_wait,
            Unsupported,
            "the zero CTA policy needs 64-bit stream memory operations, which this GPU lacks"
        );
        self.copied_calls += 1;
        let (gpu, launch, stream) = (self.gpu, self.resources().launch, call.stream);
        let place = shared_place(call, windows, launch);
        let adds = call.collective.reduces().then(|| self.plan_adds(call));
        let too_short = |peer| {
            let (rank, call) = (launch.rank, Signature::of(call).label(self.calls));
            error!(
                Mismatch,
                "ranks disagree: rank {rank} called {call} with {place}, but rank {peer}'s part is too short"
            )
        };
        let steps = match &adds {
            Some(plan) => reduce(call, &plan.launch, &self.resources().inboxes),
            None if place.exists() => {
                fetch(call, launch, |peer, bytes| windows.address(peer, place, bytes).ok_or_else(|| too_short(peer)))?
            }
            None => pass_on(call, launch, &self.resources().inboxes, self.copy_staging()),
        };
        let signature = Signature::of(call).with_route(place.exists(), true);
        let rendezvous = Rendezvous::new(launch, &self.roster, (self.calls, signature), place, steps.len().max(1));

        for nth in 0..rendezvous.count {
            // SAFETY: the caller's promise, and the steps stay within the call's buffers and the staging buffers.
            unsafe {
                let context = gpu.enter()?;
                if nth == 0 {
                    self.order.before_call(queue, stream)?;
                    self.publish_scalar(call)?;
                }
                if let Some(step) = steps.get(nth) {
                    step.copies.iter().try_for_each(|&(to, from, bytes)| gpu.copy(to, from, bytes, stream))?;
                    if let (Some(plan), Some(first_step)) = (&adds, step.adds) {
                        let launch = Launch { first_step, end_step: first_step + 1, ..plan.launch };
                        self.kernels.launch(plan.kernel, (plan.blocks, plan.threads), &launch, stream)?;
                    }
                }
                self.kernels.operate(stream, &mut rendezvous.arrive(nth))?;
                drop(context);
                self.meet_siblings(queue, pace, call.name()).await?;
                let _context = gpu.enter()?;
                self.kernels.operate(stream, &mut rendezvous.depart(nth))?;
                if nth + 1 == rendezvous.count {
                    self.order.after_copies(queue, stream)?;
                }
            }
        }
        Ok(())
    }

    pub(crate) fn plan_adds(&self, call: &Call) -> Plan {
        self.planner.adds(call, self.copy_staging())
    }

    fn copy_staging(&self) -> (usize, usize) {
        self.resources().inboxes.sizes().for_copies(self.topology.zero_ctas)
    }

    /// # Safety
    /// As for [`Self::queue`], and the context is current.
    unsafe fn publish_scalar(&self, call: &Call) -> Result<()> {
        let word = self.resources().inboxes.inbox(self.roster.rank()) + offset_of!(Control, scalar) as u64;
        // SAFETY: the caller's promise. Peers read the word only between the barriers of this call.
        unsafe {
            match call.scale {
                Some(Scalar::Value(bytes)) => {
                    self.kernels.operate(call.stream, &mut [MemOp::write_64(word, u64::from_le_bytes(bytes))])
                }
                Some(Scalar::At(address)) => self.gpu.copy(word, address as Address, call.dtype.size(), call.stream),
                _ => Ok(()),
            }
        }
    }
}

/// Where the buffer is that peers would fetch from. The host cannot ask them, so it must be the same on all ranks:
/// in the other collectives, the in-place form gives each rank its own offset.
fn shared_place(call: &Call, windows: &Windows, launch: Launch) -> Place {
    let places = windows.places(call, launch.rank as usize, launch.size as usize);
    match call.collective {
        Collective::AllToAll => places.send,
        Collective::AllGather | Collective::Broadcast => places.recv,
        _ => Place::default(),
    }
}

/// For a call that only moves data: the offsets in the input and in the output of what `source` gives to `receiver`.
fn part(call: &Call, source: usize, receiver: usize) -> Option<(usize, usize)> {
    let (ours, theirs) = (source * call.bytes(), receiver * call.bytes());
    match call.collective {
        Collective::AllGather => Some((0, ours)),
        Collective::AllToAll => Some((theirs, ours)),
        Collective::Gather if receiver == call.root => Some((0, ours)),
        Collective::Scatter if source == call.root => Some((theirs, 0)),
        Collective::Broadcast if source == call.root => Some((0, 0)),
        _ => None,
    }
}

/// Every rank once, from the one after `launch`'s to itself, which spreads the load on the links.
fn in_turn(launch: &Launch) -> impl Iterator<Item = usize> + use<> {
    let (rank, size) = (launch.rank as usize, launch.size as usize);
    (1..=size).map(move |turn| (rank + turn) % size)
}

fn at(buffer: *const u8, offset: usize) -> Address {
    (buffer.addr() + offset) as Address
}

/// Moves data on windows. `shared(peer, bytes)` finds a peer's buffer.
fn fetch(call: &Call, launch: Launch, shared: impl Fn(usize, usize) -> Result<usize>) -> Result<Vec<Step>> {
    let (rank, bytes) = (launch.rank as usize, call.bytes());
    let mut steps = [Step::default(), Step::default()];
    for source in in_turn(&launch) {
        let Some((input, output)) = part(call, source, rank) else { continue };
        // Unless the inputs are shared, a rank has copied its own to its output.
        let offset = if call.collective == Collective::AllToAll { input } else { output };
        let from =
            if source == rank { at(call.send, input) } else { (shared(source, offset + bytes)? + offset) as u64 };
        steps[usize::from(source != rank)].copies.push((at(call.recv, output), from, bytes));
    }
    Ok(steps.into())
}

/// Moves data through the receivers' staging buffers.
fn pass_on(call: &Call, launch: Launch, inboxes: &Inboxes, (offset, room): (usize, usize)) -> Vec<Step> {
    let (rank, size, total) = (launch.rank as usize, launch.size as usize, call.bytes());
    let piece = room / 2 / size / LINE_BYTES * LINE_BYTES;
    let mut steps: Vec<_> = (0..=total.div_ceil(piece)).map(|_| Step::default()).collect();
    for (round, start) in (0..total).step_by(piece).enumerate() {
        let bytes = piece.min(total - start);
        let slot = |owner, source| inboxes.scratch(owner) + (offset + round % 2 * room / 2 + source * piece) as u64;
        for peer in in_turn(&launch) {
            if let Some((input, output)) = part(call, rank, peer) {
                let to = if peer == rank { at(call.recv, output + start) } else { slot(peer, rank) };
                steps[round].copies.push((to, at(call.send, input + start), bytes));
            }
            if let Some((_, output)) = part(call, peer, rank).filter(|_| peer != rank) {
                steps[round + 1].copies.push((at(call.recv, output + start), slot(rank, peer), bytes));
            }
        }
    }
    steps
}

/// The scatter and gather stages of a staged reduction. A round's pieces of all channels lie side by side.
fn reduce(call: &Call, launch: &Launch, inboxes: &Inboxes) -> Vec<Step> {
    let (rank, round_bytes) = (launch.rank as usize, (launch.channels * launch.piece_bytes) as usize);
    let gathers = launch.steps - launch.rounds == 2 && launch.recv != 0;
    let mut steps: Vec<_> = (0..launch.steps).map(|_| Step::default()).collect();
    for round in 0..launch.rounds as usize {
        let slot = |owner: usize, source: usize, written: usize| {
            let half = launch.staging_offset as usize + written % 2 * launch.staging_half_bytes as usize;
            inboxes.scratch(owner) + (half + source * round_bytes) as u64
        };
        steps[round + 1].adds = Some(round as u32 + 1);
        for peer in in_turn(launch).filter(|&peer| peer != rank) {
            let shard = peer * launch.shard_stride as usize;
            let end = (shard + launch.shard_bytes as usize).min(launch.total_bytes as usize);
            let start = shard + round * round_bytes;
            let bytes = round_bytes.min(end.saturating_sub(start));
            steps[round].copies.push((slot(peer, rank, round), at(call.send, start), bytes));
            if gathers {
                steps[round + 2].copies.push((at(call.recv, start), slot(peer, peer, round + 1), bytes));
            }
        }
    }
    steps
}
