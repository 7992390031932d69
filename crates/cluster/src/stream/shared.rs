//! A stream through shared memory, between two ranks of one host.
//!
//! Each direction has a ring of bytes. Each rank also maps the other's scratch, so a put to there is one copy.

use std::io::{IoSlice, IoSliceMut};
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd};
use std::time::Duration;

use oxccl_core::{Result, ensure};
use oxccl_net::Socket;
use oxccl_node::SharedMemory;
use oxccl_transport::{Channel, Memory, Sleep};
use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags, recv, send};

use super::ring::{End, Rings};
use super::{Pipe, StreamChannel};

const NOTE_BYTES: usize = (8 << 10) + 64;
const RING_BYTES: usize = 256 << 10;
/// What a pair of ranks shares.
pub const PAIR_BYTES: usize = 2 * size_of::<End<RING_BYTES>>();

/// `pair` has [`PAIR_BYTES`], and one of its two ranks `is_first`. `doorbell` leads to the other.
pub fn channel(pair: SharedMemory, is_first: bool, doorbell: Socket, scratches: Scratches) -> Result<Box<dyn Channel>> {
    ensure!(pair.bytes() == PAIR_BYTES, Remote, "the peer shared {} bytes, not {PAIR_BYTES}", pair.bytes());
    let pipe = SharedPipe { pair, is_first, doorbell, has_hung_up: false, has_ended: false };
    Ok(Box::new(StreamChannel::new(vec![pipe], NOTE_BYTES, Some(scratches))))
}

/// The two ranks' scratch.
pub struct Scratches {
    pub own: Range<usize>,
    pub peers: SharedMemory,
}

impl Scratches {
    /// As in a frame's header.
    pub(super) fn place_of(&self, target: Memory) -> u32 {
        let is_inside =
            target.len > 0 && self.own.start <= target.address && target.address + target.len <= self.own.end;
        if is_inside { u32::try_from(target.address - self.own.start + 1).unwrap_or(0) } else { 0 }
    }

    /// # Safety
    /// `source` is valid host memory.
    pub(super) unsafe fn write(&self, place: u32, source: Memory) -> Result<()> {
        let offset = place as usize - 1;
        ensure!(offset + source.len <= self.peers.bytes(), Remote, "the peer offered memory outside its scratch");
        // SAFETY: the caller's promise, and the range lies in the mapping, whose owner has offered it.
        unsafe { source.at(0).copy_to_nonoverlapping(self.peers.as_ptr().add(offset), source.len) };
        Ok(())
    }
}

struct SharedPipe {
    pair: SharedMemory,
    is_first: bool,
    doorbell: Socket,
    has_hung_up: bool,
    has_ended: bool,
}

impl SharedPipe {
    fn rings(&self) -> Rings<'_, RING_BYTES> {
        // SAFETY: the mapping is this pair's and has two ends, and no view outlasts a call.
        unsafe { Rings::at(self.pair.as_ptr().cast(), self.is_first) }
    }

    fn ring_doorbell(&self) {
        let _ = send(&self.doorbell, &[0], SendFlags::NOSIGNAL);
    }
}

impl Pipe for SharedPipe {
    fn write(&mut self, parts: &[IoSlice]) -> usize {
        self.rings().write(parts, || self.ring_doorbell())
    }

    fn read(&mut self, parts: &mut [IoSliceMut]) -> usize {
        let (done, backlog) = self.rings().read(parts, || self.ring_doorbell());
        self.has_ended = self.has_hung_up && backlog == 0;
        done
    }

    fn has_ended(&self) -> bool {
        self.has_ended
    }

    fn prepare_sleep(&mut self, sleep: &mut Sleep, _: bool, writes: bool) {
        let heard = recv(&self.doorbell, &mut [0; 64], RecvFlags::empty());
        self.has_hung_up |= !matches!(heard, Ok((1.., _)) | Err(Errno::AGAIN | Errno::INTR));
        if self.has_hung_up || !self.rings().may_sleep(writes) {
            sleep.at_most(Duration::ZERO);
        }
        sleep.readable.push(self.doorbell.as_fd().as_raw_fd());
    }
}
