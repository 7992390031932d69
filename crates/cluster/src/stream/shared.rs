//! A stream through shared memory, between two ranks of one host.
//!
//! Each direction has a ring of bytes. Each rank also maps the other's scratch, so a put to there is one copy.

use std::io::{IoSlice, IoSliceMut};
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering, fence};
use std::time::Duration;

use oxccl_core::{Result, ensure};
use oxccl_net::Socket;
use oxccl_node::SharedMemory;
use oxccl_transport::{Channel, Memory, Sleep};
use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags, recv, send};

use super::{Pipe, StreamChannel};

const NOTE_BYTES: usize = (8 << 10) + 64;
const RING_BYTES: usize = 256 << 10;
/// The reader can start on this much while the writer copies the next.
const WRITE_BYTES: usize = RING_BYTES / 4;
/// What a pair of ranks shares.
pub const PAIR_BYTES: usize = 2 * size_of::<End>();

/// What one rank of the pair writes. Zeros are a valid start.
#[repr(C)]
struct End {
    written: Line<AtomicUsize>,
    read: Line<AtomicUsize>,
    /// The peer clears it, and then rings the doorbell.
    is_asleep: Line<AtomicBool>,
    bytes: [u8; RING_BYTES],
}

#[repr(C, align(128))]
struct Line<T>(T);

/// `pair` has [`PAIR_BYTES`], and one of its two ranks `is_first`. `doorbell` leads to the other.
pub fn channel(pair: SharedMemory, is_first: bool, doorbell: Socket, scratches: Scratches) -> Result<Box<dyn Channel>> {
    ensure!(pair.bytes() == PAIR_BYTES, Remote, "the peer shared {} bytes, not {PAIR_BYTES}", pair.bytes());
    let rings = Rings { pair, own: usize::from(is_first), doorbell, has_hung_up: false, has_ended: false };
    Ok(Box::new(StreamChannel::new(vec![rings], NOTE_BYTES, Some(scratches))))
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

struct Rings {
    pair: SharedMemory,
    own: usize,
    doorbell: Socket,
    has_hung_up: bool,
    has_ended: bool,
}

/// The atomics of an [`End`], and its bytes, to which no reference may be made.
struct View<'a> {
    written: &'a AtomicUsize,
    read: &'a AtomicUsize,
    is_asleep: &'a AtomicBool,
    bytes: *mut u8,
}

impl Rings {
    /// This rank's end, and the peer's.
    fn ends(&self) -> [View<'_>; 2] {
        [self.own, 1 - self.own].map(|index| {
            // SAFETY: the mapping has two ends, and references are made to their atomics alone.
            unsafe {
                let end = self.pair.as_ptr().cast::<End>().add(index);
                let (written, read, is_asleep) = (&(*end).written.0, &(*end).read.0, &(*end).is_asleep.0);
                View { written, read, is_asleep, bytes: (&raw mut (*end).bytes).cast() }
            }
        })
    }

    /// Where the bytes from `writer` to `reader` start, and how many there are. No counts lead outside the ring.
    fn backlog(writer: &View, reader: &View) -> (usize, usize) {
        // Acquire: both pair with the releases in `write` and `read`.
        let (written, read) = (writer.written.load(Ordering::Acquire), reader.read.load(Ordering::Acquire));
        (read, written.wrapping_sub(read).min(RING_BYTES))
    }

    fn wake(&self, peer: &View) {
        // Pairs with the fence in `prepare_sleep`: either the peer sees our count, or we see its flag.
        fence(Ordering::SeqCst);
        if peer.is_asleep.load(Ordering::Relaxed) && peer.is_asleep.swap(false, Ordering::Relaxed) {
            let _ = send(&self.doorbell, &[0], SendFlags::NOSIGNAL);
        }
    }
}

/// Cuts the first `limit` bytes of `parts`, each a start and a length, into runs that do not pass the ring's end.
/// `copy` gets each run's offset in the ring, its start and its length. Returns the bytes in all.
fn in_runs(
    parts: impl Iterator<Item = (*mut u8, usize)>,
    (position, limit): (usize, usize),
    copy: impl Fn(usize, *mut u8, usize),
) -> usize {
    let mut done = 0;
    for (mut start, mut len) in parts {
        while len > 0 && done < limit {
            let offset = position.wrapping_add(done) % RING_BYTES;
            let run = len.min(limit - done).min(RING_BYTES - offset);
            copy(offset, start, run);
            (start, len, done) = (start.wrapping_add(run), len - run, done + run);
        }
    }
    done
}

impl Pipe for Rings {
    fn write(&mut self, parts: &[IoSlice]) -> usize {
        let [own, peer] = self.ends();
        let (read, backlog) = Self::backlog(&own, &peer);
        let (position, room) = (read.wrapping_add(backlog), (RING_BYTES - backlog).min(WRITE_BYTES));
        let parts = parts.iter().map(|part| (part.as_ptr().cast_mut(), part.len()));
        // SAFETY: each run lies in its part and in the ring, where the peer has finished with it.
        let copy = |offset, start: *mut u8, len| unsafe { start.copy_to_nonoverlapping(own.bytes.add(offset), len) };
        let done = in_runs(parts, (position, room), copy);
        if done > 0 {
            // Release: pairs with the acquire in the peer's `backlog`, also for puts to its scratch.
            own.written.store(position.wrapping_add(done), Ordering::Release);
            self.wake(&peer);
        }
        done
    }

    fn read(&mut self, parts: &mut [IoSliceMut]) -> usize {
        let [own, peer] = self.ends();
        let (position, backlog) = Self::backlog(&peer, &own);
        let parts = parts.iter_mut().map(|part| (part.as_mut_ptr(), part.len()));
        // SAFETY: each run lies in its part and in the ring, where the peer has published it.
        let copy = |offset, start: *mut u8, len| unsafe { start.copy_from_nonoverlapping(peer.bytes.add(offset), len) };
        let done = in_runs(parts, (position, backlog), copy);
        if done > 0 {
            // Release: pairs with the acquire in the peer's `backlog`.
            own.read.store(position.wrapping_add(done), Ordering::Release);
            self.wake(&peer);
        }
        self.has_ended = self.has_hung_up && backlog == 0;
        done
    }

    fn has_ended(&self) -> bool {
        self.has_ended
    }

    fn prepare_sleep(&mut self, sleep: &mut Sleep, _: bool, writes: bool) {
        let heard = recv(&self.doorbell, &mut [0; 64], RecvFlags::empty());
        self.has_hung_up |= !matches!(heard, Ok((1.., _)) | Err(Errno::AGAIN | Errno::INTR));
        let [own, peer] = self.ends();
        own.is_asleep.store(true, Ordering::Relaxed);
        // Pairs with the fence in `wake`.
        fence(Ordering::SeqCst);
        let can_write = writes && Self::backlog(&own, &peer).1 < RING_BYTES;
        if self.has_hung_up || can_write || Self::backlog(&peer, &own).1 > 0 {
            sleep.at_most(Duration::ZERO);
        }
        sleep.readable.push(self.doorbell.as_fd().as_raw_fd());
    }
}
