//! The proxy thread's loop. It never calls the GPU's driver.

use std::ops::Range;
use std::ptr;
use std::sync::Arc;

use oxccl_cluster::{Cluster, PIECE_BYTES, Registration, Scope};
use oxccl_core::{Call, Put, Region, Result, Scalar, Signature, Transfer, Wait};
use oxccl_gpu::{Desk, Phase, Portion, Request, Rows, Ticket};
use oxccl_node::{Pace, block_on};

use super::staging::{SLOT_ALIGNMENT, Staging};

/// While the proxy runs one piece, the kernel delivers the piece before and fetches the piece after.
const PIECES: usize = Desk::STEPS_AHEAD;

/// The slots of a collective: for each piece under way an input, an output and a bias, and then the scalar.
pub fn slot_bytes(ranks: usize) -> usize {
    3 * PIECES * piece_bytes(ranks) + SLOT_ALIGNMENT
}

fn piece_bytes(ranks: usize) -> usize {
    PIECE_BYTES.max(8 * ranks).next_power_of_two()
}

pub struct Server {
    /// Of the slots, which the desk holds.
    _registration: Option<Registration>,
    desk: Desk,
    cluster: Arc<Cluster>,
}

impl Server {
    pub fn new(cluster: Arc<Cluster>, desk: Desk) -> Self {
        // SAFETY: the desk is dropped after the registration, and the calls that use the slots end before either.
        Self { _registration: unsafe { cluster.register(&Region::host(desk.slots())) }, desk, cluster }
    }

    /// Serves requests until the engine ends or the communicator fails.
    pub fn run(&mut self) -> Result<()> {
        while let Some(request) = self.desk.next_request()? {
            match request {
                Request::Collective(portion) => self.collective(&portion)?,
                Request::Transfers(transfers) => self.transfer(&transfers)?,
                Request::Put(put) => self.put(&put)?,
                Request::Wait(wait) => self.wait(&wait)?,
            }
        }
        Ok(())
    }

    fn collective(&mut self, portion: &Portion) -> Result<()> {
        let Portion { phase, call, pieces, .. } = *portion;
        if matches!(phase, Phase::Whole | Phase::Opening) {
            self.cluster.begin(Signature::of(&call))?;
        }
        if phase == Phase::Opening {
            self.desk.end_step();
            let barrier = Call::barrier();
            // SAFETY: it has no buffers.
            block_on(unsafe { self.cluster.run_piece(&barrier, Scope::World, Pace::Block) })?;
            self.desk.end_step();
            return Ok(());
        }
        let scalar = self.slot(PIECES, 0);
        if let Some(Scalar::At(address)) = call.scale {
            self.desk.fetch(Rows::one(address.addr(), call.dtype.size()), scalar);
        }
        let mut ready = [Ticket::default(); PIECES];
        for (nth, ready) in ready.iter_mut().enumerate().take(pieces) {
            self.fetch(portion, nth);
            *ready = if nth + 1 == PIECES.min(pieces) { self.desk.end_step() } else { self.desk.issue() };
        }
        for nth in 0..pieces {
            self.desk.wait(ready[nth % PIECES])?;
            let [send, recv, bias] = [0, 1, 2].map(|which| pointer(self.slot(nth % PIECES, which)));
            let (mut piece, bytes) = (call, bytes_of_piece(portion, nth));
            (piece.send, piece.recv, piece.count) = (send, recv, bytes.len() / call.dtype.size());
            piece.bias = if call.bias.is_null() { ptr::null() } else { bias };
            if let Some(Scalar::At(address)) = &mut piece.scale {
                *address = pointer(scalar);
            }
            if !piece.is_empty() {
                let scope = if phase == Phase::Whole { Scope::World } else { Scope::Rail };
                // SAFETY: the slots hold a piece, and the kernel has no task for them until the one below.
                block_on(unsafe { self.cluster.run_piece(&piece, scope, Pace::Block) })?;
            }
            if nth + 1 == pieces && phase != Phase::Rail {
                self.cluster.end()?;
            }
            self.desk.deliver(recv.addr(), rows(call.recv, bytes, (portion.recv_parts, portion.stride)));
            self.fetch(portion, nth + PIECES);
            ready[nth % PIECES] = self.desk.end_step();
        }
        Ok(())
    }

    /// Adds the tasks that bring the inputs of the `nth` piece, if there is one.
    fn fetch(&mut self, portion: &Portion, nth: usize) {
        let (call, bytes) = (&portion.call, bytes_of_piece(portion, nth));
        let [send, bias] = [0, 2].map(|which| self.slot(nth % PIECES, which));
        self.desk.fetch(rows(call.send, bytes.clone(), (portion.send_parts, portion.stride)), send);
        self.desk.fetch(rows(call.bias, bytes, (usize::from(!call.bias.is_null()), 0)), bias);
    }

    fn slot(&self, piece: usize, which: usize) -> usize {
        self.desk.slots().start + (3 * piece + which) * piece_bytes(self.cluster.directory().topology().ranks())
    }

    fn transfer(&mut self, transfers: &[Transfer]) -> Result<()> {
        let mut staging = Staging::new(&mut self.desk, &self.cluster, transfers);
        // SAFETY: the rank has checked the transfers, and the staging keeps the kernel away from open chunks.
        block_on(unsafe { self.cluster.transfer(transfers, &mut staging, Pace::Block) })?;
        staging.finish()
    }

    fn put(&mut self, put: &Put) -> Result<()> {
        let messages = [Transfer::send(put.source, put.count, put.dtype, put.peer)];
        let mut staging = Staging::new(&mut self.desk, &self.cluster, &messages);
        // SAFETY: as above.
        block_on(unsafe { self.cluster.put(put, &mut staging, Pace::Block) })?;
        staging.finish()
    }

    /// Once the signals have come, the kernel writes what the peer has put so far, a batch of parcels at a time.
    fn wait(&mut self, wait: &Wait) -> Result<()> {
        self.desk.end_step();
        block_on(self.cluster.wait(wait, Pace::Block))?;
        let (slots, mut batch) = (self.desk.slots(), Vec::<Range<usize>>::new());
        let mut slot = slots.start;
        for parcel in self.cluster.take_parcels(wait.peer)? {
            let (bytes, target) = (parcel.bytes.len(), parcel.address..parcel.address + parcel.bytes.len());
            let overlaps = batch.iter().any(|earlier| earlier.start < target.end && target.start < earlier.end);
            if overlaps || slot + bytes > slots.end || batch.len() == Desk::MAX_TASKS / 2 {
                let ticket = self.desk.issue();
                self.desk.wait(ticket)?;
                (slot, batch) = (slots.start, Vec::new());
            }
            assert!(slot + bytes <= slots.end, "a parcel is no larger than a chunk");
            // SAFETY: the range lies within the slots, and no unfinished task has it.
            unsafe { pointer(slot).copy_from_nonoverlapping(parcel.bytes.as_ptr(), bytes) };
            self.desk.deliver(slot, Rows::one(parcel.address, bytes));
            slot += bytes.next_multiple_of(SLOT_ALIGNMENT);
            batch.push(target);
        }
        self.desk.end_step();
        Ok(())
    }
}

/// Those of each part. They are empty beyond the call's end.
fn bytes_of_piece(portion: &Portion, nth: usize) -> Range<usize> {
    let Portion { call, piece_len, .. } = portion;
    let at = |nth: usize| (nth * piece_len).min(call.count) * call.dtype.size();
    at(nth)..at(nth + 1)
}

fn rows(buffer: *const u8, bytes: Range<usize>, (count, stride): (usize, usize)) -> Rows {
    Rows { address: buffer.addr().wrapping_add(bytes.start), bytes: bytes.len(), count, stride }
}

pub fn pointer(slot: usize) -> *mut u8 {
    ptr::with_exposed_provenance_mut(slot)
}
