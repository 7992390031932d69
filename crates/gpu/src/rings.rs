//! From sends and receives to the kernel that moves them through rings (`kernels/transfers.h`).

use std::mem::offset_of;

use oxccl_core::{Direction, MAX_LOCAL_RANKS, Result, StreamHandle, Transfer};

use crate::GpuEngine;
use crate::kernels::Kernel;
use crate::layout::{Control, INLINE_MESSAGES, Launch, MAX_LANES, RING_SLOTS, TransferList, UPLOAD_WORDS, Upload};
use crate::plan::LINE_BYTES;

/// A pair gets more lanes only while their slots stay this large.
const GOOD_SLOT_BYTES: usize = 16 << 10;

/// The lanes of a pair, and the bytes in a slot, if a rank's rings have `room` bytes.
fn geometry(room: usize, size: usize, channels: usize) -> (usize, usize) {
    let per_slot = room / (size - 1) / RING_SLOTS;
    let lanes = (per_slot / GOOD_SLOT_BYTES).min(channels).min(MAX_LANES / size).max(1);
    (lanes, per_slot / lanes / LINE_BYTES * LINE_BYTES)
}

impl GpuEngine {
    /// # Safety
    /// As for [`Self::transfer`]. The context is current, and `stream` has been ordered after the call before.
    pub(crate) unsafe fn launch_transfers(
        &self,
        transfers: &mut [&Transfer],
        launch: Launch,
        stream: StreamHandle,
    ) -> Result<()> {
        let key = |transfer: &Transfer| 2 * transfer.peer as u32 + u32::from(transfer.direction == Direction::Send);
        // The sort is stable, so each queue keeps its order.
        transfers.sort_by_key(|transfer| key(transfer));
        let words: Vec<_> = transfers.iter().flat_map(|it| [it.buffer as u64, it.bytes() as u64]).collect();

        let room = self.resources().inboxes.sizes().rings;
        let (lanes, slot_bytes) = geometry(room, self.roster.size(), self.topology.channels);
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
            list.queues[list.queue_count as usize] = first << 8 | key(queue[0]);
            (list.queue_count, first) = (list.queue_count + 1, first + queue.len() as u32);
        }
        list.queues[list.queue_count as usize] = first << 8;

        let blocks = self.resident_blocks(((list.queue_count * list.lanes_used) as usize).min(self.topology.channels));
        // SAFETY: the caller's promise, and the table has room for the words.
        unsafe {
            match list.messages.get_mut(..words.len()) {
                Some(inline) => inline.copy_from_slice(&words),
                None => self.upload(&words, stream)?,
            }
            self.kernels.launch(Kernel::Transfers, (blocks, self.kernels.threads_per_block), &list, stream)
        }
    }

    /// # Safety
    /// The context is current, `stream` is alive, and the words fit [`Control::messages`].
    unsafe fn upload(&self, words: &[u64], stream: StreamHandle) -> Result<()> {
        let mut to = self.resources().launch.inbox(self.roster.rank()) + offset_of!(Control, messages) as u64;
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
            let (lanes, slot_bytes) = geometry(MAIL_BYTES, size, 132);
            assert!(slot_bytes >= SMALL_SEND_BYTES && size * lanes <= MAX_LANES, "{size} ranks");
            assert!((size - 1) * lanes * RING_SLOTS * slot_bytes <= MAIL_BYTES, "{size} ranks");
        }
    }
}
