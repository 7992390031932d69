//! Matching tagged messages, and moving them.
//!
//! Every send posts an *envelope* at once, with its tag and length, so that receives can match in any order. A small
//! message is in its envelope, unless many of the peer's are unreceived. Any other waits for the receiver's offers.

use std::collections::{BTreeMap, VecDeque};
use std::mem;
use std::time::Instant;

use oxccl_core::{Direction, Error, Result, SMALL_SEND_BYTES, ensure, error};
use rustc_hash::FxHashMap;

use super::{Address, Message};
use crate::chunks::Progress;
use crate::mesh::{self, Link, Mesh, fill};
use crate::transfer::{UNRECEIVED, as_slice, move_chunks};
use crate::{InPlace, keys};

/// A message's number among those from its sender to its receiver.
type Nth = u64;

/// What a peer must do for a message to end: begin this many tagged calls in this direction with this rank.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Lack {
    pub direction: Direction,
    pub number: u64,
}

#[derive(Default)]
pub struct Desk {
    /// Those that have been handed in and not yet looked at.
    fresh: VecDeque<Message>,
    /// Sends whose links are not open yet, by peer.
    unposted: BTreeMap<usize, VecDeque<Message>>,
    /// Receives that no envelope has matched, and envelopes that no receive has, by tag and the oldest first.
    wanted: FxHashMap<i64, VecDeque<Message>>,
    unwanted: FxHashMap<i64, VecDeque<(usize, Nth)>>,
    /// How many of the wanted are for each peer.
    sources: BTreeMap<Option<usize>, usize>,
    moving: Vec<Moving>,
    tallies: FxHashMap<usize, Tally>,
    first_loss: Option<Instant>,
}

#[derive(Clone, Copy, Default)]
struct Tally {
    /// The peer's envelopes that have been looked at.
    seen: u64,
    /// Sends to it that have ended, and could not have without their receives.
    taken: u64,
}

/// A send that is posted, or a receive that is matched.
struct Moving {
    message: Message,
    peer: usize,
    nth: Nth,
    /// None if the bytes are in the envelope.
    progress: Option<Progress>,
}

impl Desk {
    pub fn admit(&mut self, message: Message) {
        self.fresh.push_back(message);
    }

    pub fn is_empty(&self) -> bool {
        self.fresh.is_empty() && self.unposted.is_empty() && self.wanted.is_empty() && self.moving.is_empty()
    }

    /// Does what can be done, and names the peers that it waits for.
    pub fn advance(&mut self, mesh: &mut Mesh) -> Result<()> {
        while let Some(message) = self.fresh.pop_front() {
            match message.address {
                Address { direction: Direction::Send, peer: Some(peer), .. } => {
                    self.unposted.entry(peer).or_default().push_back(message);
                }
                _ => self.want(message, mesh)?,
            }
        }
        for (&peer, sends) in &mut self.unposted {
            let link = mesh.link(peer)?;
            while let Some(progress) = sends.front().and_then(|send| post_envelope(link, send)) {
                let message = sends.pop_front().expect("it has just been posted");
                self.moving.push(Moving { message, peer, nth: link.counts.sent - 1, progress });
            }
            mesh.await_peer(peer);
        }
        self.unposted.retain(|_, sends| !sends.is_empty());
        let mut sources = Vec::from_iter(self.sources.keys().flatten().copied());
        if self.sources.contains_key(&None) {
            sources.extend(mesh.peers());
        }
        sources.into_iter().try_for_each(|peer| self.open_envelopes(peer, mesh))?;
        let mut index = 0;
        while let Some(moving) = self.moving.get_mut(index) {
            if !moving.advance(mesh.link(moving.peer)?) {
                mesh.await_peer(moving.peer);
                index += 1;
                continue;
            }
            let Moving { message, peer, progress, .. } = self.moving.swap_remove(index);
            let was_taken = message.address.direction == Direction::Send && progress.is_some();
            self.tallies.entry(peer).or_default().taken += u64::from(was_taken);
            (message.receipt)(Ok(peer));
        }
        Ok(())
    }

    /// Fails the messages of ranks that have left. Any other loss that concerns a message is an error.
    pub fn mourn(&mut self, mesh: &mut Mesh) -> Result<()> {
        let mut open = BTreeMap::new();
        let unmatched = self.unposted.values().chain(self.wanted.values()).flatten();
        open.extend(unmatched.map(|message| (message.address.peer, message.address)));
        open.extend(self.moving.iter().map(|moving| (Some(moving.peer), moving.message.address)));
        for (peer, address) in open {
            let Some(loss) = mesh.absence(peer, &mut self.first_loss) else { continue };
            mesh.verdict(&loss, &address.to_string())?;
            let mut doomed = peer.and_then(|peer| self.unposted.remove(&peer)).unwrap_or_default();
            doomed.extend(self.moving.extract_if(.., |moving| Some(moving.peer) == peer).map(|moving| moving.message));
            for receives in self.wanted.values_mut() {
                let (theirs, others) = mem::take(receives).into_iter().partition(|it| it.address.peer == peer);
                *receives = others;
                doomed.extend::<VecDeque<_>>(theirs);
            }
            self.wanted.retain(|_, receives| !receives.is_empty());
            self.sources.remove(&peer);
            for message in doomed {
                (message.receipt)(mesh.verdict(&loss, &message.address.to_string()).and_then(Err));
            }
        }
        Ok(())
    }

    /// The channels must be closed.
    pub fn fail_all(&mut self, others: Vec<Message>, error: &Error) {
        let Self { fresh, unposted, wanted, moving, .. } = mem::take(self);
        let unmatched = unposted.into_values().chain(wanted.into_values()).flatten();
        let all = moving.into_iter().map(|moving| moving.message).chain(unmatched).chain(fresh).chain(others);
        all.for_each(|message| (message.receipt)(Err(error.clone())));
    }

    /// What the message with this `serial` number certainly lacks of its peer.
    pub fn lack(&self, serial: u64, address: Address, mesh: &Mesh) -> Option<Lack> {
        let peer = address.peer.filter(|peer| mesh.peers().contains(peer))?;
        let tally = self.tallies.get(&peer).copied().unwrap_or_default();
        if address.direction == Direction::Recv {
            let is_unmatched = self.wanted.get(&address.tag)?.iter().any(|message| message.serial == serial);
            return is_unmatched.then_some(Lack { direction: Direction::Send, number: tally.seen + 1 });
        }
        let needs_receive = self.moving.iter().any(|it| it.message.serial == serial && it.progress.is_some());
        needs_receive.then_some(Lack { direction: Direction::Recv, number: tally.taken + 1 })
    }

    fn want(&mut self, receive: Message, mesh: &mut Mesh) -> Result<()> {
        let Address { peer, tag, .. } = receive.address;
        match take_first(&mut self.unwanted, tag, |(sender, _)| peer.is_none_or(|peer| peer == *sender)) {
            Some(envelope) => self.receive(receive, envelope, mesh),
            None => {
                *self.sources.entry(peer).or_default() += 1;
                self.wanted.entry(tag).or_default().push_back(receive);
                Ok(())
            }
        }
    }

    fn open_envelopes(&mut self, peer: usize, mesh: &mut Mesh) -> Result<()> {
        mesh.await_peer(peer);
        loop {
            let seen = &mut self.tallies.entry(peer).or_default().seen;
            let Some(envelope) = mesh.link(peer)?.mailbox.peek(keys::envelope(*seen)) else { return Ok(()) };
            let ((tag, ..), nth) = (parse(envelope)?, mem::replace(seen, *seen + 1));
            let Some(receive) = take_first(&mut self.wanted, tag, |it| it.address.peer.is_none_or(|it| it == peer))
            else {
                self.unwanted.entry(tag).or_default().push_back((peer, nth));
                continue;
            };
            let others = self.sources.remove(&receive.address.peer).map_or(0, |count| count - 1);
            self.sources.extend((others > 0).then_some((receive.address.peer, others)));
            self.receive(receive, (peer, nth), mesh)?;
        }
    }

    fn receive(&mut self, message: Message, (peer, nth): (usize, Nth), mesh: &mut Mesh) -> Result<()> {
        let (rank, memory, address) = (mesh.home.rank, message.memory, message.address);
        // First, so that an error finds it.
        self.moving.push(Moving { message, peer, nth, progress: None });
        let link = mesh.link(peer)?;
        let envelope = link.mailbox.take(keys::envelope(nth)).expect("the envelope has been seen");
        let (_, sent, inline) = parse(&envelope)?;
        ensure!(
            sent == memory.len as u64,
            Mismatch,
            "ranks disagree on a message with tag {} from rank {peer} to rank {rank}: rank {peer} called send with \
             count {sent} bytes, but rank {rank} called recv with count {} bytes",
            address.tag,
            memory.len
        );
        if inline.is_empty() && memory.len > 0 {
            self.moving.last_mut().expect("it has just been added").progress = Some(Progress::new(memory.len));
        } else {
            // SAFETY: the promise of the caller of `hand_in`.
            unsafe { fill(memory, inline)? };
        }
        link.counts.received += 1;
        if let received = link.counts.received
            && received.is_multiple_of(UNRECEIVED / 2)
        {
            mesh.tell(peer, &mesh::Message::Received(received));
        }
        Ok(())
    }
}

impl Moving {
    /// Returns whether it has ended.
    fn advance(&mut self, link: &mut Link) -> bool {
        let (nth, memory, address) = (self.nth, self.message.memory, self.message.address);
        let has_moved = self.progress.as_mut().is_none_or(|progress| {
            let (key, mut place) = (|it| keys::chunk(nth, memory.len, it), InPlace(|_| memory.at(0).cast_const()));
            // SAFETY: the promise of the caller of `hand_in`.
            unsafe { move_chunks(link, address.direction, key, progress, 0, &mut place) }.is_none()
        });
        has_moved && (address.direction == Direction::Recv || link.is_delivered())
    }
}

/// Returns how far its bytes have come, unless the link is not open.
fn post_envelope(link: &mut Link, Message { address, memory, .. }: &Message) -> Option<Option<Progress>> {
    let (nth, bytes) = (link.counts.sent, memory.len);
    let is_inline = bytes == 0 || bytes <= SMALL_SEND_BYTES && nth < link.counts.acknowledged + UNRECEIVED;
    // SAFETY: the promise of the caller of `hand_in`.
    let inline = if is_inline { unsafe { as_slice(*memory) } } else { &[] };
    let parts = [&address.tag.to_le_bytes(), &(bytes as u64).to_le_bytes(), inline];
    link.note(keys::envelope(nth), &parts).then(|| {
        link.counts.sent += 1;
        (!is_inline).then(|| Progress::new(bytes))
    })
}

/// An envelope's tag, length and bytes.
fn parse(envelope: &[u8]) -> Result<(i64, u64, &[u8])> {
    let parts = envelope.split_first_chunk().and_then(|(tag, rest)| Some((tag, rest.split_first_chunk()?)));
    let (tag, (bytes, inline)) = parts.ok_or_else(|| error!(Remote, "an envelope is garbled"))?;
    Ok((i64::from_le_bytes(*tag), u64::from_le_bytes(*bytes), inline))
}

fn take_first<T>(by_tag: &mut FxHashMap<i64, VecDeque<T>>, tag: i64, fits: impl Fn(&T) -> bool) -> Option<T> {
    let queue = by_tag.get_mut(&tag)?;
    let first = queue.remove(queue.iter().position(fits)?);
    if queue.is_empty() {
        by_tag.remove(&tag);
    }
    first
}
