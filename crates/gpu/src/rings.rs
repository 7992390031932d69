//! From sends and receives to the kernel that moves them through rings (`kernels/transfers.h`).

use std::mem::offset_of;

use oxccl_core::tuning::Key;
use oxccl_core::{Direction, MAX_LOCAL_RANKS, Result, StreamHandle, Transfer};

use crate::GpuEngine;
use crate::driver::table::Address;
use crate::kernels::Kernel;
use crate::layout::{Control, INLINE_MESSAGES, Launch, MAX_LANES, RING_SLOTS, TransferList, UPLOAD_WORDS, Upload};
use crate::order::Queue;
use crate::plan::LINE_BYTES;

/// The lanes of a pair, and the bytes in a slot, if a rank's rings have `room` bytes.
fn geometry(room: usize, size: usize, channels: usize, good_slot_bytes: usize) -> (usize, usize) {
    let per_slot = room / (size - 1) / RING_SLOTS;
    let lanes = (per_slot / good_slot_bytes).min(channels).min(MAX_LANES / size).max(1);
    (lanes, per_slot / lanes / LINE_BYTES * LINE_BYTES)
}

impl GpuEngine {
    /// Launches one kernel for the messages of the rings, whose peers are those of the roster, and those of the relay.
    ///
    /// # Safety
    /// As for [`Self::transfer`]. The context is current, and `stream` has been ordered after the call before.
    pub(crate) unsafe fn launch_transfers(
        &self,
        (ringed, relayed): (&mut [Transfer], Vec<Transfer>),
        launch: Launch,
        (queue, stream): (Queue, StreamHandle),
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            let rings = (!ringed.is_empty()).then(|| self.list_transfers(ringed, launch, stream)).transpose()?;
            let launch_kernel = |(list, blocks)| {
                let grid = (self.resident_blocks(blocks), self.kernels.threads_per_block);
                self.kernels.launch::<TransferList>(Kernel::Transfers, grid, &list, stream)
            };
            match relayed.is_empty() {
                true => rings.map_or(Ok(()), launch_kernel),
                false => self.relay_transfers(relayed, rings, launch, (queue, stream)),
            }
        }
    }

    /// The argument of the rings' kernel, and the most blocks that are of use to it.
    ///
    /// # Safety
    /// As for [`Self::launch_transfers`].
    unsafe fn list_transfers(
        &self,
        transfers: &mut [Transfer],
        launch: Launch,
        stream: StreamHandle,
    ) -> Result<(TransferList, usize)> {
        let key = |transfer: &Transfer| 2 * transfer.peer as u32 + u32::from(transfer.direction == Direction::Send);
        // The sort is stable, so each queue keeps its order.
        transfers.sort_by_key(key);
        let words: Vec<_> = transfers.iter().flat_map(|it| [it.buffer as u64, it.bytes() as u64]).collect();

        let room = self.resources().inboxes.sizes().rings;
        let (lanes, slot_bytes) =
            geometry(room, self.roster.size(), self.topology.channels, self.topology.tuning[Key::LaneBytes]);
        let longest = transfers.iter().map(|transfer| transfer.bytes()).fold(1, usize::max);
        let mut list = TransferList {
            launch,
            messages: [0; 2 * INLINE_MESSAGES],
            is_uploaded: (transfers.len() > INLINE_MESSAGES).into(),
            lanes: lanes as u32,
            lanes_used: longest.div_ceil(slot_bytes).min(lanes) as u32,
            slot_bytes: slot_bytes as u32,
            queue_count: 0,
            queues: [0; 2 * MAX_LOCAL_RANKS + 1],
        };
        let mut first = 0;
        for queue in transfers.chunk_by(|a, b| key(a) == key(b)) {
            list.queues[list.queue_count as usize] = first << 8 | key(&queue[0]);
            (list.queue_count, first) = (list.queue_count + 1, first + queue.len() as u32);
        }
        list.queues[list.queue_count as usize] = first << 8;

        let table = self.resources().inboxes.inbox(self.roster.rank()) + offset_of!(Control, messages) as u64;
        match list.messages.get_mut(..words.len()) {
            Some(inline) => inline.copy_from_slice(&words),
            // SAFETY: the caller's promise, and the table has room for the words.
            None => unsafe { self.upload(table, &words, stream)? },
        }
        let blocks = ((list.queue_count * list.lanes_used) as usize).min(self.topology.channels);
        Ok((list, blocks))
    }

    /// # Safety
    /// The context is current, `stream` is alive, and there is room for the words at `to`.
    pub(crate) unsafe fn upload(&self, mut to: Address, words: &[u64], stream: StreamHandle) -> Result<()> {
        for chunk in words.chunks(UPLOAD_WORDS) {
            let mut upload = Upload { to, count: chunk.len() as u64, words: [0; UPLOAD_WORDS] };
            upload.words[..chunk.len()].copy_from_slice(chunk);
            // SAFETY: the caller's promise.
            unsafe { self.kernels.launch(Kernel::Upload, (1, self.kernels.threads_per_block), &upload, stream)? };
            to += size_of_val(chunk) as u64;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use oxccl_core::SMALL_SEND_BYTES;

    use super::*;
    use crate::inbox::MAIL_BYTES;

    #[test]
    fn the_smallest_rings_fit_their_room_and_hold_small_sends() {
        for size in 2..=MAX_LOCAL_RANKS {
            let (lanes, slot_bytes) = geometry(MAIL_BYTES, size, 132, *Key::LaneBytes.limits().start());
            assert!(slot_bytes >= SMALL_SEND_BYTES && size * lanes <= MAX_LANES, "{size} ranks");
            assert!((size - 1) * lanes * RING_SLOTS * slot_bytes <= MAIL_BYTES, "{size} ranks");
        }
    }
}
