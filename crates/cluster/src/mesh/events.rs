//! What happens to a mesh besides data: connections, control messages, losses, and its own end.

use std::mem;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::sync::PoisonError;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use oxccl_core::{Result, log, refused};
use oxccl_net::Socket;
use oxccl_watch::Counter;
use rustix::buffer::spare_capacity;
use rustix::event::{Timespec, epoll};
use rustix::io::Errno;

use super::Mesh;
use super::connect::{Answer, Attempt, Label, Outcome};
use super::control::{Control, Message};
use super::loss::{Fate, Loss};
use super::metered::Metered;

/// Other events are named by the peer's rank.
pub const BELL: u64 = u64::MAX;
pub const PORT: u64 = u64::MAX - 1;

/// What a knock is about may come after it, since it takes another way.
const ATTEND_FOR: Duration = Duration::from_millis(50);

/// Only a notice that lists thousands of ranks can fill a new socket.
const TIME_TO_TELL: Duration = Duration::from_millis(200);

/// Each dial takes a thread at both ends, so only this many run at once. One to a stopped peer soon ceases to count.
const DIALS: usize = 4;
const SLOW_DIAL: Duration = Duration::from_secs(2);

impl Mesh {
    pub(super) fn listen_to(&self, fd: RawFd, name: u64) -> Result<()> {
        // SAFETY: every caller owns the descriptor.
        let fd = unsafe { BorrowedFd::borrow_raw(fd) };
        epoll::add(&self.events, fd, epoll::EventData::new_u64(name), epoll::EventFlags::IN)
            .map_err(refused("watch a socket"))
    }

    /// Deals with the events so far. Returns whether a call may now get further.
    pub(super) fn attend(&mut self) -> Result<bool> {
        self.home.has_events.store(false, Ordering::Relaxed);
        let mut events = Vec::with_capacity(64);
        match epoll::wait(&self.events, spare_capacity(&mut events), Some(&Timespec::default())) {
            Ok(_) | Err(Errno::INTR) => {}
            Err(cause) => return Err(refused("wait on sockets")(cause)),
        }
        let mut has_moved = false;
        for event in events {
            has_moved |= match { event.data }.u64() {
                BELL => {
                    let _ = rustix::io::read(&self.home.bell, &mut [0; 8]);
                    self.finish_attempts()?
                }
                PORT => self.accept()?.into_iter().try_for_each(|it| self.admit(it)).map(|()| false)?,
                peer => self.hear(peer as usize)?,
            };
        }
        let links = &mut self.links;
        self.unsent_control.retain(|&peer| links[peer].iter_mut().flat_map(|it| &mut it.control).any(|it| !it.flush()));
        Ok(has_moved)
    }

    /// If it cannot even answer that it has failed, callers must be refused: they would wait in the kernel's queue.
    fn accept(&mut self) -> Result<Vec<(Socket, Vec<u8>)>> {
        let callers = self.port.accept();
        if callers.is_err() && self.is_closed {
            self.port.shut();
        }
        callers
    }

    fn admit(&mut self, (socket, label): (Socket, Vec<u8>)) -> Result<()> {
        let (rank, size) = (self.home.rank, self.links.len());
        let label = postcard::from_bytes(&label).ok().filter(|label: &Label| label.rank < size && label.rank != rank);
        let Some(Label { rank: peer, nth }) = label else { return Ok(()) };
        if nth == Label::ENQUIRY {
            let notice = self.home.notice.lock().unwrap_or_else(PoisonError::into_inner).clone();
            let _ = socket.send(&notice, None, Some(Instant::now() + TIME_TO_TELL), &|| Ok(()));
            return Ok(());
        }
        let link = self.links[peer].as_ref();
        match link.filter(|link| !link.is_undialled).map(|link| link.attempt.as_ref()) {
            Some(Some(attempt)) if nth > 0 => attempt.hand_over(nth, socket),
            _ if nth > 0 => {}
            _ if self.is_closed => Answer::Gone(self.own_fate()).send(&socket),
            Some(Some(attempt)) if !attempt.is_dialling() || rank < peer => Answer::Busy.send(&socket),
            Some(None) if link.is_some_and(|link| link.fate.is_none()) => Answer::Busy.send(&socket),
            Some(None) => Answer::Gone(Fate::Unreachable(format!("it has given rank {peer} up"))).send(&socket),
            _ => {
                let attempt = Attempt::start(&self.home, peer, Some(socket))?;
                self.entry(peer).is_undialled = false;
                match self.entry(peer).attempt.replace(attempt) {
                    Some(own) => self.retire(own),
                    None => self.connecting.push(peer),
                }
            }
        }
        Ok(())
    }

    fn finish_attempts(&mut self) -> Result<bool> {
        let mut has_moved = false;
        for peer in self.connecting.clone() {
            let Some(outcome) = self.entry(peer).attempt.as_ref().and_then(Attempt::outcome) else { continue };
            self.connecting.retain(|&other| other != peer);
            self.entry(peer).attempt.take().into_iter().for_each(|attempt| self.retire(attempt));
            has_moved = true;
            match outcome {
                Outcome::Open(socket, channel) => {
                    self.listen_to(socket.as_raw_fd(), peer as u64)?;
                    let channel = Box::new(Metered::new(channel, self.home.lookout.clone(), peer)) as _;
                    let link = self.entry(peer);
                    (link.control, link.channel) = (Some(Control::new(socket)), Some(channel));
                    self.losses.all().to_vec().into_iter().for_each(|loss| self.tell(peer, &Message::News(loss)));
                    let (rank, directory) = (self.home.rank, &self.home.directory);
                    log!(Net, "rank {rank} has a link to rank {peer}: {:?}", directory.route(rank, peer));
                }
                Outcome::Lost(fate) => self.witness(peer, fate),
                Outcome::Failed(error) => return Err(error),
            }
        }
        self.dial_next().map(|()| has_moved)
    }

    /// Starts the dials whose turn has come.
    pub fn dial_next(&mut self) -> Result<()> {
        let is_recent = |mesh: &Self, peer: usize| {
            let attempt = mesh.links[peer].as_ref().and_then(|link| link.attempt.as_ref());
            attempt.is_some_and(|attempt| attempt.is_dialling() && attempt.start.elapsed() < SLOW_DIAL)
        };
        while self.connecting.iter().filter(|&&peer| is_recent(self, peer)).count() < DIALS
            && let Some(peer) = self.undialled.pop_front()
        {
            // It may have dialled meanwhile.
            if mem::take(&mut self.entry(peer).is_undialled) {
                self.entry(peer).attempt = Some(Attempt::start(&self.home, peer, None)?);
                self.connecting.push(peer);
            }
        }
        Ok(())
    }

    fn retire(&mut self, attempt: Attempt) {
        self.threads.retain(|thread| !thread.is_finished());
        self.threads.push(attempt.cancel());
    }

    fn hear(&mut self, peer: usize) -> Result<bool> {
        let mut has_moved = false;
        while let Some(control) = &mut self.entry(peer).control {
            match control.receive() {
                Ok(None) => break,
                Ok(Some(Message::Hello)) => has_moved = true,
                Ok(Some(Message::Knock(call))) => {
                    self.tell(peer, &Message::Heard);
                    self.activate(peer).attend_until = Some(Instant::now() + ATTEND_FOR);
                    call.map_or(Ok(()), |call| self.ledger.compare(self.home.rank, peer, call))?;
                }
                Ok(Some(Message::Heard)) => self.entry(peer).awaits_heard = false,
                Ok(Some(Message::Question(letter))) => {
                    self.tell(peer, &Message::Answer(self.home.lookout.answer(peer, &letter)));
                }
                Ok(Some(Message::Answer(letter))) => {
                    self.entry(peer).awaits_answer = false;
                    self.home.lookout.hear(peer, &letter);
                }
                Ok(Some(Message::Received(count))) => {
                    let counts = &mut self.entry(peer).counts;
                    // The peer may finish a message before this end has.
                    (counts.acknowledged, has_moved) = (count.min(counts.sent + 1), true);
                }
                Ok(Some(Message::News(loss))) => self.spread(loss),
                Ok(Some(Message::Leaving(fate))) | Err(fate) => {
                    self.witness(peer, fate);
                    has_moved = true;
                }
            }
        }
        Ok(has_moved)
    }

    /// Takes note of a peer's end.
    pub(super) fn witness(&mut self, peer: usize, fate: Fate) {
        // A peer's end is no fault of the link.
        if matches!(fate, Fate::Reset | Fate::Silent | Fate::Unreachable(_)) {
            self.home.lookout.recorder.count(peer, Counter::Errors, 1);
        }
        let link = self.activate(peer);
        link.part(fate.clone());
        if let Some(control) = link.control.take() {
            // A forked child may hold the socket for a moment, and closing it alone would then leave it in the epoll.
            let _ = epoll::delete(&self.events, control.as_fd());
        }
        // The others have spoken for themselves.
        if !matches!(fate, Fate::Left | Fate::Aborted | Fate::Failed(_)) {
            self.spread(Loss { rank: peer, fate, witness: self.home.rank, from_turn: u64::MAX, is_certain: false });
        }
    }

    /// Whether the peer's host is known to have gone silent.
    pub fn has_gone_silent(&self, peer: usize) -> bool {
        let seen = self.links[peer].as_ref().and_then(|link| link.fate.as_ref());
        seen.into_iter().chain(self.losses.of(peer).map(|loss| &loss.fate)).any(|fate| *fate == Fate::Silent)
    }

    fn spread(&mut self, mut loss: Loss) {
        if !loss.is_certain {
            loss.from_turn = loss.from_turn.min(self.ledger.begun + 1);
        }
        if self.losses.add(&loss) {
            let news = Message::News(loss);
            self.peers.clone().into_iter().for_each(|peer| self.tell(peer, &news));
        }
    }

    fn own_fate(&self) -> Fate {
        self.home.health.check().map_or_else(Fate::after, |()| Fate::Left)
    }

    /// Says farewell to all peers, and ends the channels, so that none touches the user's memory again. Later callers
    /// are still told why.
    pub fn close(&mut self) {
        if mem::replace(&mut self.is_closed, true) {
            return;
        }
        let (rank, from_turn) = (self.home.rank, self.ledger.finished + 1);
        let own = Loss { rank, fate: self.own_fate(), witness: rank, from_turn, is_certain: true };
        let cause = self.cause.take().map_or(own, |cause| Loss { from_turn, is_certain: true, ..cause });
        self.spread(cause);
        let farewell = Message::Leaving(self.own_fate());
        for peer in self.peers.clone() {
            self.tell(peer, &farewell);
            let link = self.entry(peer);
            link.channel = None;
            link.attempt.take().into_iter().for_each(|attempt| self.retire(attempt));
        }
        self.connecting.clear();
        self.undialled.clear();
        self.active.clear();
        // Release: pairs with the acquire in `Cluster::await_silence`.
        self.home.is_silent.store(true, Ordering::Release);
    }
}

impl Drop for Mesh {
    fn drop(&mut self) {
        // A socket that is closed with bytes unread drops those that it has not sent yet.
        if !self.is_closed {
            let _ = self.attend();
            for (peer, link) in self.links.iter_mut().enumerate() {
                link.iter_mut().for_each(|link| _ = link.poll(&self.home, peer));
            }
        }
        self.close();
        self.links.clear();
        self.threads.drain(..).for_each(|thread| _ = thread.join());
    }
}
