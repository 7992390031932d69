//! Sends and receives.
//!
//! A send starts with an *envelope*, a note that has its length and, if it is small, its bytes. Other bytes follow in
//! chunks, for which the receiver makes offers without waiting for the envelope. A batch has a queue for each peer and
//! direction, and all advance together, so no order of the transfers can deadlock.

use std::cell::Cell;
use std::slice;

use oxccl_core::{Direction, Result, SMALL_SEND_BYTES, Transfer, ensure, error};
use oxccl_node::Pace;
use oxccl_transport::Memory;
use oxccl_watch::{Act, Deed, Position};

use crate::chunks::Progress;
use crate::mesh::{Home, Link, Mesh, Message, Purpose, fill};
use crate::{Chunks, Cluster, Route, keys};

/// The most sends to one peer that it has not received. It reports each half of these.
pub const UNRECEIVED: u64 = 32;

struct Queue {
    peer: usize,
    direction: Direction,
    /// The numbers of its messages in the batch, the last first.
    messages: Vec<usize>,
    /// Of the first.
    progress: Progress,
    has_envelope: bool,
}

/// Why a message has not finished.
pub enum Stall {
    Peer,
    Chunk,
}

impl Stall {
    fn report(self, mesh: &mut Mesh, peer: usize) {
        match self {
            Self::Peer => mesh.await_peer(peer),
            Self::Chunk => mesh.must_poll = true,
        }
    }
}

impl Cluster {
    /// Does all of `transfers` together, but for those of a rank with itself. The bytes are where `chunks` says. The
    /// future must be polled to its end. An error fails the communicator.
    ///
    /// # Safety
    /// They have passed [`Transfer::validate`], and each chunk is memory that nothing else uses until it is finished.
    #[expect(clippy::await_holding_lock, reason = "a communicator makes one call at a time")]
    pub async unsafe fn transfer(
        &self,
        transfers: &[Transfer],
        chunks: &mut impl Chunks,
        pace: Pace<'_>,
    ) -> Result<()> {
        let mut order = Vec::from_iter((0..transfers.len()).rev().filter(|&it| transfers[it].peer != self.home.rank));
        // Each rank starts with those after it, so that not all turn to the same one first.
        let (rank, size) = (self.home.rank, self.home.directory.topology().ranks());
        let queue_of =
            |message: usize| ((transfers[message].peer + size - rank) % size, transfers[message].direction as u8);
        order.sort_by_key(|&message| queue_of(message));
        let queues = order.chunk_by(|&a, &b| queue_of(a) == queue_of(b)).map(|messages| {
            let first @ Transfer { peer, direction, .. } = transfers[messages[messages.len() - 1]];
            let progress = Progress::new(first.bytes());
            Queue { peer, direction, messages: messages.to_vec(), progress, has_envelope: false }
        });
        let (mut queues, open) = (Vec::from_iter(queues), Cell::new([false; 2]));
        let name = || {
            let names = [Direction::Send, Direction::Recv].into_iter().filter(|&end| open.get()[end as usize]);
            Some(Vec::from_iter(names.map(Direction::name)).join(" and "))
                .filter(|it| !it.is_empty())
                .unwrap_or("send".into())
        };
        let advance = |mesh: &mut Mesh| {
            // SAFETY: the caller's promise.
            queues.iter_mut().try_for_each(|queue| unsafe { queue.advance(mesh, transfers, chunks) })?;
            queues.retain(|queue| !queue.messages.is_empty());
            open.set([Direction::Send, Direction::Recv].map(|end| queues.iter().any(|queue| queue.direction == end)));
            Ok(queues.is_empty())
        };
        self.mesh()?.drive(pace, Purpose::Other(&name), advance).await
    }
}

impl Queue {
    /// # Safety
    /// As for [`Cluster::transfer`].
    unsafe fn advance(&mut self, mesh: &mut Mesh, transfers: &[Transfer], chunks: &mut impl Chunks) -> Result<()> {
        let (rank, peer) = (mesh.home.rank, self.peer);
        let may_be_on_device = may_be_on_device(&mesh.home, peer);
        while let Some(&message) = self.messages.last() {
            let link = mesh.link(peer)?;
            let limit = inline_limit(link, may_be_on_device);
            // SAFETY: the caller's promise.
            let stall = unsafe {
                match (self.direction, limit) {
                    (Direction::Recv, _) => self.receive(link, (rank, limit), message, chunks)?,
                    (Direction::Send, Some(limit)) => self.send(link, limit, message, chunks),
                    (Direction::Send, None) if self.has_envelope => self.send(link, 0, message, chunks),
                    (Direction::Send, None) => Some(Stall::Peer),
                }
            };
            match stall {
                Some(stall) => {
                    let done = if self.direction == Direction::Send { link.counts.sent } else { link.counts.received };
                    mesh.position = Position::With(Act::Transfer(self.direction), peer, done + 1);
                    stall.report(mesh, peer);
                    break;
                }
                None if self.direction == Direction::Send => link.counts.sent += 1,
                None => {
                    link.counts.received += 1;
                    if let received = link.counts.received
                        && received.is_multiple_of(UNRECEIVED / 2)
                    {
                        mesh.tell(peer, &Message::Received(received));
                    }
                }
            }
            self.messages.pop();
            let bytes = self.messages.last().map_or(0, |&next| transfers[next].bytes());
            (self.progress, self.has_envelope) = (Progress::new(bytes), false);
        }
        Ok(())
    }

    /// # Safety
    /// As for [`Cluster::transfer`].
    unsafe fn send(
        &mut self,
        link: &mut Link,
        limit: usize,
        message: usize,
        chunks: &mut impl Chunks,
    ) -> Option<Stall> {
        let (nth, bytes) = (link.counts.sent, self.progress.bytes);
        if !self.has_envelope {
            if nth >= link.counts.acknowledged + UNRECEIVED || link.fate.is_some() {
                return Some(Stall::Peer);
            }
            let small = if bytes <= limit { Some(chunks.chunk(message, 0..bytes)) } else { None };
            let Some(inline) = small.unwrap_or(Some(Memory::host(std::ptr::null(), 0))) else {
                return Some(Stall::Chunk);
            };
            // SAFETY: the caller's promise.
            if !link.note(keys::envelope(nth), &[&(bytes as u64).to_le_bytes(), unsafe { as_slice(inline) }]) {
                return Some(Stall::Peer);
            }
            if small.is_some() {
                chunks.finished(message, 0..bytes);
                return None;
            }
            self.has_envelope = true;
        }
        // SAFETY: the caller's promise.
        unsafe {
            move_chunks(link, Direction::Send, |it| keys::chunk(nth, bytes, it), &mut self.progress, message, chunks)
        }
    }

    /// # Safety
    /// As for [`Cluster::transfer`].
    unsafe fn receive(
        &mut self,
        link: &mut Link,
        (rank, limit): (usize, Option<usize>),
        message: usize,
        chunks: &mut impl Chunks,
    ) -> Result<Option<Stall>> {
        let (nth, bytes) = (link.counts.received, self.progress.bytes);
        if let Some(envelope) = link.mailbox.peek(keys::envelope(nth)) {
            let (sent, inline) =
                envelope.split_first_chunk().ok_or_else(|| error!(Remote, "an envelope is garbled"))?;
            let sent = u64::from_le_bytes(*sent);
            if sent != bytes as u64 {
                return Err(Transfer::mismatch(nth, (self.peer, sent), (rank, bytes as u64)));
            }
            if inline.len() == bytes {
                let is_small = self.progress.started == 0 && limit.is_none_or(|limit| bytes <= limit);
                ensure!(is_small, Remote, "rank {} sent {bytes} bytes in an envelope", self.peer);
                let Some(target) = chunks.chunk(message, 0..bytes) else { return Ok(Some(Stall::Chunk)) };
                // SAFETY: the caller's promise.
                unsafe { fill(target, inline)? };
                link.mailbox.take(keys::envelope(nth));
                chunks.finished(message, 0..bytes);
                return Ok(None);
            }
            link.mailbox.take(keys::envelope(nth));
            self.has_envelope = true;
        }
        if !self.has_envelope && limit.is_none_or(|limit| bytes <= limit) {
            return Ok(Some(Stall::Peer));
        }
        let key = |index| keys::chunk(nth, bytes, index);
        // SAFETY: the caller's promise.
        let stall = unsafe { move_chunks(link, Direction::Recv, key, &mut self.progress, message, chunks) };
        Ok(stall.or((!self.has_envelope).then_some(Stall::Peer)))
    }
}

/// Only the smallest messages are sure not to be in a GPU's memory at either end.
fn may_be_on_device(home: &Home, peer: usize) -> bool {
    home.directory.has_gpus() && home.directory.route(home.rank, peer) == Route::Network
}

/// The most bytes in an envelope, once the link is open.
fn inline_limit(link: &Link, may_be_on_device: bool) -> Option<usize> {
    link.note_limit().map(|limit| if may_be_on_device { SMALL_SEND_BYTES } else { limit - size_of::<u64>() })
}

/// How many receives the peer at the end of `link` must have begun for `send` to end.
pub fn receives_needed(home: &Home, link: &Link, send: &Deed) -> u64 {
    match inline_limit(link, may_be_on_device(home, send.peer)) {
        Some(limit) if send.count * send.dtype.size() > limit => send.number,
        _ => send.number.saturating_sub(UNRECEIVED).next_multiple_of(UNRECEIVED / 2),
    }
}

/// Sends the chunks of a put. Returns whether all have gone, and else tells the mesh what they wait for.
///
/// # Safety
/// As for [`Cluster::transfer`].
pub unsafe fn put_chunks(
    mesh: &mut Mesh,
    peer: usize,
    progress: &mut Progress,
    chunks: &mut impl Chunks,
) -> Result<bool> {
    let link = mesh.link(peer)?;
    let nth = link.counts.large_puts;
    // SAFETY: the caller's promise.
    match unsafe { move_chunks(link, Direction::Send, |index| keys::put_chunk(nth, index), progress, 0, chunks) } {
        Some(stall) => stall.report(mesh, peer),
        None => link.counts.large_puts += 1,
    }
    Ok(progress.is_done())
}

/// # Safety
/// As for [`Cluster::transfer`].
pub unsafe fn move_chunks(
    link: &mut Link,
    direction: Direction,
    key: impl Fn(usize) -> oxccl_transport::Key,
    progress: &mut Progress,
    message: usize,
    chunks: &mut impl Chunks,
) -> Option<Stall> {
    let open = if direction == Direction::Send { &link.mailbox.sending } else { &link.mailbox.offered };
    while let Some(index) = progress.oldest().filter(|&index| !open.contains(&key(index))) {
        chunks.finished(message, progress.range(index));
        progress.finished += 1;
    }
    while let Some(index) = progress.next() {
        let Some(memory) = chunks.chunk(message, progress.range(index)) else {
            // A chunk that is under way is asked about again when it ends.
            return Some(if progress.oldest().is_some() { Stall::Peer } else { Stall::Chunk });
        };
        // SAFETY: the caller's promise.
        unsafe {
            if direction == Direction::Send { link.put(key(index), memory) } else { link.offer(key(index), memory) }
        };
        progress.started += 1;
    }
    (!progress.is_done()).then_some(Stall::Peer)
}

/// # Safety
/// It is host memory that nothing writes while the slice is used.
pub unsafe fn as_slice<'a>(memory: Memory) -> &'a [u8] {
    assert!(!memory.is_on_device, "the CPU cannot read a GPU's memory");
    // SAFETY: the caller's promise.
    if memory.len == 0 { &[] } else { unsafe { slice::from_raw_parts(memory.at(0), memory.len) } }
}
