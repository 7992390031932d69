//! Making a link, on a thread that lasts only that long.
//!
//! Either rank may dial. If both do, the lower one's call stands. The dialler then makes the link's other connections,
//! and both set the channel up.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use oxccl_core::{Breach, Error, ErrorKind, Result, ensure, error};
use oxccl_net::{Socket, dial_counting};
use oxccl_node::{HostAllocation, SharedMemory};
use oxccl_transport::{Channel, Wire};
use oxccl_watch::Counter;
use serde::{Deserialize, Serialize};

use super::Home;
use super::loss::Fate;
use crate::Route;
use crate::stream::shared::{self, PAIR_BYTES, Scratches};
use crate::stream::tcp;

const MAX_MESSAGE_BYTES: usize = 64 << 10;
const PAUSE: Duration = Duration::from_millis(50);

/// What a dialler says of a connection. The control socket is the 0th.
#[derive(Debug, Serialize, Deserialize)]
pub struct Label {
    pub rank: usize,
    pub nth: usize,
}

impl Label {
    /// In the place of `nth`: it wants no link, but only the rank's notice.
    pub const ENQUIRY: usize = u32::MAX as usize;
}

/// The first message on a control socket, from the rank that was dialled.
#[derive(Debug, Serialize, Deserialize)]
pub enum Answer {
    Welcome,
    /// It is dialling too.
    Busy,
    Gone(Fate),
}

impl Answer {
    /// A new socket has room for it, so this does not wait.
    pub fn send(&self, socket: &Socket) {
        let bytes = postcard::to_stdvec(self).expect("an answer is plain data");
        let _ = socket.send(&bytes, None, Some(Instant::now()), &|| Ok(()));
    }
}

pub enum Outcome {
    Open(Socket, Box<dyn Channel>),
    Lost(Fate),
    /// The fault is this rank's.
    Failed(Error),
}

/// A link in the making. Dropping it ends the attempt, and [`Self::cancel`] gives its thread to wait for.
pub struct Attempt {
    flags: Arc<Flags>,
    pub start: Instant,
    thread: Option<JoinHandle<()>>,
    outcome: mpsc::Receiver<Outcome>,
    /// If the peer has dialled: for its further connections.
    more: Option<mpsc::Sender<(usize, Socket)>>,
}

#[derive(Default)]
struct Flags {
    is_cancelled: AtomicBool,
    is_welcome: AtomicBool,
}

impl Attempt {
    /// Dials `peer`, or goes on from the control socket with which that has dialled.
    pub fn start(home: &Arc<Home>, peer: usize, dialled: Option<Socket>) -> Result<Self> {
        let ((report, outcome), (more, further)) = (mpsc::channel(), mpsc::channel());
        let (flags, more) = (Arc::new(Flags::default()), dialled.is_some().then_some(more));
        let maker = Maker { home: home.clone(), peer, flags: flags.clone() };
        let make = move || {
            let outcome = match dialled {
                Some(control) => maker.answer(control, &further),
                None => maker.call(),
            };
            let _ = report.send(outcome.unwrap_or_else(|error| judge(error, maker.home.rank)));
            maker.home.ring();
        };
        let thread = oxccl_core::spawn("oxccl-connect", make)?;
        Ok(Self { flags, start: Instant::now(), thread: Some(thread), outcome, more })
    }

    pub fn is_dialling(&self) -> bool {
        self.more.is_none()
    }

    /// If so, the peer cannot have sent anything yet.
    pub fn is_unanswered(&self) -> bool {
        self.is_dialling() && !self.flags.is_welcome.load(Ordering::SeqCst)
    }

    pub fn hand_over(&self, nth: usize, socket: Socket) {
        let _ = self.more.as_ref().map(|more| more.send((nth, socket)));
    }

    pub fn outcome(&self) -> Option<Outcome> {
        match self.outcome.try_recv() {
            Err(mpsc::TryRecvError::Disconnected) => Some(Outcome::Failed(error!(Internal, "making a link panicked"))),
            outcome => outcome.ok(),
        }
    }

    pub fn cancel(mut self) -> JoinHandle<()> {
        self.thread.take().expect("only this takes it")
    }
}

impl Drop for Attempt {
    fn drop(&mut self) {
        self.flags.is_cancelled.store(true, Ordering::Relaxed);
    }
}

fn judge(error: Error, rank: usize) -> Outcome {
    match error.breach() {
        Some(Breach::Silent) => Outcome::Lost(Fate::Silent),
        Some(Breach::Closed | Breach::Refused) => Outcome::Lost(Fate::Vanished),
        None if error.kind() != ErrorKind::Remote => Outcome::Failed(error),
        _ => Outcome::Lost(Fate::Unreachable(format!("on rank {rank}, {error}"))),
    }
}

struct Maker {
    home: Arc<Home>,
    peer: usize,
    flags: Arc<Flags>,
}

impl Maker {
    fn call(&self) -> Result<Outcome> {
        let control = loop {
            let control = self.dial(0)?;
            control.watch_for_silence(self.home.settings.socket.silence_timeout)?;
            match postcard::from_bytes(&self.receive(&control)?.0).map_err(|_| error!(Remote, "it answers nonsense"))? {
                Answer::Welcome => break control,
                Answer::Gone(fate) => return Ok(Outcome::Lost(fate)),
                // Its call ends this attempt, unless it dies first.
                Answer::Busy => thread::sleep(PAUSE),
            }
            self.check()?;
        };
        self.flags.is_welcome.store(true, Ordering::SeqCst);
        let further = (1..=self.further_connections()).map(|nth| self.dial(nth)).collect::<Result<_>>()?;
        self.send(&control, &[], None)?;
        self.finish(control, further)
    }

    fn answer(&self, control: Socket, arrivals: &mpsc::Receiver<(usize, Socket)>) -> Result<Outcome> {
        control.watch_for_silence(self.home.settings.socket.silence_timeout)?;
        Answer::Welcome.send(&control);
        self.receive(&control)?;
        let mut further = Vec::new();
        while further.len() < self.further_connections() {
            self.check()?;
            further.extend(arrivals.recv_timeout(PAUSE));
        }
        further.sort_by_key(|(nth, _)| *nth);
        self.finish(control, further.into_iter().map(|(_, socket)| socket).collect())
    }

    fn finish(&self, control: Socket, mut further: Vec<Socket>) -> Result<Outcome> {
        let Home { rank, scratch, transport, .. } = &*self.home;
        let channel = match (self.route(), transport) {
            (Route::Shared, _) => {
                let is_first = *rank < self.peer;
                let pair = if is_first {
                    let file = HostAllocation::new(PAIR_BYTES)?.share()?;
                    self.send(&control, &[], Some(&file)).and_then(|()| SharedMemory::map(&file))?
                } else {
                    self.receive_memory(&control)?
                };
                self.send(&control, &[], Some(&scratch.share()?))?;
                let scratches = Scratches { own: scratch.range(), peers: self.receive_memory(&control)? };
                shared::channel(pair, is_first, further.swap_remove(0), scratches)?
            }
            (Route::Network, Some(transport)) => transport.connect(&mut OverControl(self, &control))?,
            _ => tcp::channel(further),
        };
        Ok(Outcome::Open(control, channel))
    }

    fn route(&self) -> Route {
        self.home.directory.route(self.home.rank, self.peer)
    }

    fn further_connections(&self) -> usize {
        match self.route() {
            Route::Shared => 1,
            Route::Tcp => 1 + self.home.directory.streams(),
            Route::Network => 0,
        }
    }

    fn dial(&self, nth: usize) -> Result<Socket> {
        let Home { rank, key, directory, settings, .. } = &*self.home;
        let label = postcard::to_stdvec(&Label { rank: *rank, nth }).expect("a label is plain data");
        let (contact, is_local) = (&directory.cards()[self.peer].contact, self.route() == Route::Shared);
        let retried = |count| self.home.lookout.recorder.count(self.peer, Counter::Retries, count);
        dial_counting(contact, *key, &label, is_local, settings, &|| self.check(), &retried)
    }

    fn send(&self, control: &Socket, bytes: &[u8], file: Option<&OwnedFd>) -> Result<()> {
        control.send(bytes, file.map(AsFd::as_fd), None, &|| self.check())
    }

    fn receive(&self, control: &Socket) -> Result<(Vec<u8>, Option<OwnedFd>)> {
        control.receive(MAX_MESSAGE_BYTES, None, &|| self.check())
    }

    fn receive_memory(&self, control: &Socket) -> Result<SharedMemory> {
        SharedMemory::map(&self.receive(control)?.1.ok_or_else(|| error!(Remote, "it shared no memory"))?)
    }

    fn check(&self) -> Result<()> {
        ensure!(!self.flags.is_cancelled.load(Ordering::Relaxed), Aborted, "the link is no longer wanted");
        Ok(())
    }
}

struct OverControl<'a>(&'a Maker, &'a Socket);

impl Wire for OverControl<'_> {
    fn swap(&mut self, bytes: &[u8]) -> Result<Vec<u8>> {
        let Self(maker, control) = *self;
        maker.send(control, bytes, None)?;
        maker.receive(control).map(|(bytes, _)| bytes)
    }
}
