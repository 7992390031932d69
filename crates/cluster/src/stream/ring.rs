//! A ring of bytes for each direction, in memory that two ranks share.
//!
//! A rank that is about to sleep says so, and its peer must then ring a doorbell after its next read or write.

use std::io::{IoSlice, IoSliceMut};

use oxccl_node::sync::atomic::{AtomicBool, AtomicUsize, Ordering, fence};
use oxccl_node::sync::ptr;

/// What one rank of the pair writes. Zeros are a valid start.
#[repr(C)]
pub struct End<const BYTES: usize> {
    written: Line<AtomicUsize>,
    read: Line<AtomicUsize>,
    /// The peer clears it, and then rings the doorbell.
    is_asleep: Line<AtomicBool>,
    bytes: [u8; BYTES],
}

#[repr(C, align(128))]
struct Line<T>(T);

/// The atomics of an [`End`], and its bytes, to which no reference may be made.
struct View<'a> {
    written: &'a AtomicUsize,
    read: &'a AtomicUsize,
    is_asleep: &'a AtomicBool,
    bytes: *mut u8,
}

/// Both rings, as one rank sees them.
pub struct Rings<'a, const BYTES: usize> {
    own: View<'a>,
    peer: View<'a>,
}

impl<const BYTES: usize> Rings<'_, BYTES> {
    /// The reader can start on this much while the writer copies the next.
    const WRITE_BYTES: usize = BYTES / 4;

    /// # Safety
    /// `ends` began as zeros and outlives this. It is only two ranks', of which one `is_first`, and each uses one such
    /// view at a time.
    pub unsafe fn at(ends: *mut [End<BYTES>; 2], is_first: bool) -> Self {
        let [own, peer] = [is_first, !is_first].map(|index| {
            // SAFETY: there are two ends, and references are made to their atomics alone.
            unsafe {
                let end = ends.cast::<End<BYTES>>().add(index.into());
                let (written, read, is_asleep) = (&(*end).written.0, &(*end).read.0, &(*end).is_asleep.0);
                View { written, read, is_asleep, bytes: (&raw mut (*end).bytes).cast() }
            }
        });
        Self { own, peer }
    }

    /// Returns how many bytes it took.
    pub fn write(&self, parts: &[IoSlice], ring_doorbell: impl FnOnce()) -> usize {
        let (read, backlog) = Self::backlog(&self.own, &self.peer);
        let (position, room) = (read.wrapping_add(backlog), (BYTES - backlog).min(Self::WRITE_BYTES));
        let parts = parts.iter().map(|part| (part.as_ptr().cast_mut(), part.len()));
        // SAFETY: each run lies in its part and in the ring, where the peer has finished with it.
        let copy = |at, start: *mut u8, len| unsafe { ptr::copy_nonoverlapping(start, self.own.bytes.add(at), len) };
        let done = Self::in_runs(parts, (position, room), copy);
        if done > 0 {
            // Release: pairs with the acquire in the peer's `backlog`, also for puts to its scratch.
            self.own.written.store(position.wrapping_add(done), Ordering::Release);
            self.wake(ring_doorbell);
        }
        done
    }

    /// Returns how many bytes it gave, and how many there were.
    pub fn read(&self, parts: &mut [IoSliceMut], ring_doorbell: impl FnOnce()) -> (usize, usize) {
        let (position, backlog) = Self::backlog(&self.peer, &self.own);
        let parts = parts.iter_mut().map(|part| (part.as_mut_ptr(), part.len()));
        // SAFETY: each run lies in its part and in the ring, where the peer has published it.
        let copy = |at, start: *mut u8, len| unsafe { ptr::copy_nonoverlapping(self.peer.bytes.add(at), start, len) };
        let done = Self::in_runs(parts, (position, backlog), copy);
        if done > 0 {
            // Release: pairs with the acquire in the peer's `backlog`.
            self.own.read.store(position.wrapping_add(done), Ordering::Release);
            self.wake(ring_doorbell);
        }
        (done, backlog)
    }

    /// Asks for the doorbell. Returns whether there is nothing to read, and no room if this rank `writes`.
    pub fn may_sleep(&self, writes: bool) -> bool {
        self.own.is_asleep.store(true, Ordering::Relaxed);
        // Pairs with the fence in `wake`.
        fence(Ordering::SeqCst);
        let can_write = writes && Self::backlog(&self.own, &self.peer).1 < BYTES;
        !can_write && Self::backlog(&self.peer, &self.own).1 == 0
    }

    /// Where the bytes from `writer` to `reader` start, and how many there are. No counts lead outside the ring.
    fn backlog(writer: &View, reader: &View) -> (usize, usize) {
        // Acquire: both pair with the releases in `write` and `read`.
        let (written, read) = (writer.written.load(Ordering::Acquire), reader.read.load(Ordering::Acquire));
        (read, written.wrapping_sub(read).min(BYTES))
    }

    fn wake(&self, ring_doorbell: impl FnOnce()) {
        // Pairs with the fence in `may_sleep`: either the peer sees our count, or we see its flag.
        fence(Ordering::SeqCst);
        if self.peer.is_asleep.load(Ordering::Relaxed) && self.peer.is_asleep.swap(false, Ordering::Relaxed) {
            ring_doorbell();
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
                let offset = position.wrapping_add(done) % BYTES;
                let run = len.min(limit - done).min(BYTES - offset);
                copy(offset, start, run);
                (start, len, done) = (start.wrapping_add(run), len - run, done + run);
            }
        }
        done
    }
}
