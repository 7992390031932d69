//! One rank's links.

mod attendant;
mod connect;
mod control;
mod courier;
mod events;
#[cfg(any(test, feature = "fuzzing"))]
pub mod fuzzing;
mod landing;
mod ledger;
mod link;
mod loss;
mod mailbox;
mod metered;
mod wait;

use std::collections::VecDeque;
use std::mem;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use oxccl_core::{Health, Result, Settings, refused};
use oxccl_net::{Port, Watch};
use oxccl_node::HostAllocation;
use oxccl_transport::{Sleep, Transport};
use oxccl_watch::{Lookout, Position};
use rustix::event::{PollFd, PollFlags, Timespec, epoll, poll};
use rustix::io::Errno;

pub use self::attendant::Attendant;
pub use self::connect::Label;
pub use self::control::Message;
pub use self::courier::{Clocks, Errand};
use self::landing::Windows;
pub use self::landing::{Parcel, PutHeader, WindowPart};
pub use self::ledger::Entry;
use self::ledger::Ledger;
pub use self::link::Link;
use self::loss::Losses;
pub use self::loss::{Fate, Loss};
pub use self::mailbox::fill;
pub use self::wait::Purpose;
use crate::Directory;

/// What all of a rank's threads share.
pub struct Home {
    pub rank: usize,
    /// What peers must prove.
    pub key: [u8; 32],
    pub directory: Directory,
    pub settings: Settings,
    pub health: Arc<Health>,
    pub lookout: Arc<Lookout>,
    pub windows: Windows,
    pub transport: Option<Arc<dyn Transport>>,
    pub scratch: Arc<HostAllocation>,
    /// An eventfd among the mesh's events.
    pub bell: OwnedFd,
    /// The attendant has seen an event, but a call holds the mesh.
    pub has_events: AtomicBool,
    /// A conduit has the mesh, and leaves the attendant nothing but the events.
    pub is_occupied: AtomicBool,
    /// The channels have been closed for good.
    pub is_silent: AtomicBool,
    /// What a peer that enquires is told.
    pub notice: Mutex<Vec<u8>>,
}

impl Home {
    /// Wakes whoever attends to the mesh.
    pub fn ring(&self) {
        let _ = rustix::io::write(&self.bell, &1u64.to_ne_bytes());
    }
}

/// What a poll has found.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Movement {
    None,
    Other,
    /// On a link for which the call waits.
    Awaited,
}

pub struct Mesh {
    /// By rank.
    links: Vec<Option<Box<Link>>>,
    /// The peers that have a link, those whose links are in the making, and those whose links are polled.
    peers: Vec<usize>,
    connecting: Vec<usize>,
    active: Vec<usize>,
    /// Those that wait for their turn to be dialled.
    undialled: VecDeque<usize>,
    /// Those for which the current call waits, sorted before each poll.
    awaited: Vec<usize>,
    /// The call waits for something that ends no sleep.
    pub must_poll: bool,
    /// One of the messages or signals that the current call lacks.
    pub position: Position,
    pub home: Arc<Home>,
    pub ledger: Ledger,
    /// The purpose of the meeting that is under way, and what is asked whether to go on waiting in it.
    pub meeting: Option<(&'static str, Watch)>,
    port: Port,
    /// An epoll of the bell, the port and the control sockets.
    events: OwnedFd,
    losses: Losses,
    /// The loss from which this rank's failure follows.
    cause: Option<Loss>,
    is_closed: bool,
    is_crowded: bool,
    yields_from: Instant,
    unsent_control: Vec<usize>,
    /// The threads of finished and abandoned attempts.
    threads: Vec<JoinHandle<()>>,
}

impl Mesh {
    pub fn new(home: Arc<Home>, port: Port, first_count: u64) -> Result<Self> {
        let mesh = Self {
            links: (0..home.directory.topology().ranks()).map(|_| None).collect(),
            peers: Vec::new(),
            connecting: Vec::new(),
            active: Vec::new(),
            undialled: VecDeque::new(),
            awaited: Vec::new(),
            must_poll: false,
            position: Position::Unknown,
            ledger: Ledger::new(first_count),
            meeting: None,
            events: epoll::create(epoll::CreateFlags::CLOEXEC).map_err(refused("create an epoll"))?,
            losses: Losses::default(),
            cause: None,
            is_closed: false,
            is_crowded: home.directory.is_crowded(home.rank),
            yields_from: Instant::now(),
            unsent_control: Vec::new(),
            threads: Vec::new(),
            port,
            home,
        };
        mesh.listen_to(mesh.home.bell.as_raw_fd(), events::BELL)?;
        mesh.port.fds().into_iter().try_for_each(|port| mesh.listen_to(port, events::PORT))?;
        Ok(mesh)
    }

    /// The link to `peer`, which is polled from now on while it has work. If it is new, this rank dials.
    pub fn link(&mut self, peer: usize) -> Result<&mut Link> {
        if self.links[peer].is_none() && peer != self.home.rank {
            self.entry(peer).is_undialled = true;
            self.undialled.push_back(peer);
            self.dial_next()?;
        }
        Ok(self.activate(peer))
    }

    /// The current call cannot go on without `peer`, which has a link.
    pub fn await_peer(&mut self, peer: usize) {
        self.awaited.push(peer);
    }

    /// Has `peer` attend to its channel, unless it has yet to answer the last request.
    pub fn knock(&mut self, peer: usize, call: Option<&Entry>) {
        let link = self.entry(peer);
        if link.control.is_some() && !mem::replace(&mut link.awaits_heard, true) {
            self.tell(peer, &Message::Knock(call.map(|call| (call.turn, call.signature))));
        }
    }

    pub fn tell(&mut self, peer: usize, message: &Message) {
        let link = self.entry(peer);
        link.tell(message);
        if link.control.as_mut().is_some_and(|control| !control.flush()) && !self.unsent_control.contains(&peer) {
            self.unsent_control.push(peer);
        }
    }

    fn entry(&mut self, peer: usize) -> &mut Link {
        self.links[peer].get_or_insert_with(|| {
            self.peers.push(peer);
            Box::new(Link::new())
        })
    }

    fn activate(&mut self, peer: usize) -> &mut Link {
        if !mem::replace(&mut self.entry(peer).is_active, true) {
            self.active.push(peer);
        }
        self.entry(peer)
    }

    /// Polls the active links.
    fn poll(&mut self) -> Result<Movement> {
        let has_news = self.home.has_events.load(Ordering::Relaxed) && self.attend()?;
        let mut movement = if has_news { Movement::Other } else { Movement::None };
        let mut index = 0;
        while let Some(&peer) = self.active.get(index) {
            let link = self.links[peer].as_mut().expect("an active peer has a link");
            let is_awaited = self.awaited.binary_search(&peer).is_ok();
            if is_awaited || link.has_work() {
                let was_explained = link.fate.is_some();
                if link.poll(&self.home, peer) {
                    movement = movement.max(if is_awaited { Movement::Awaited } else { Movement::Other });
                }
                if let Some(fate) = link.fate.clone().filter(|_| !was_explained) {
                    // The peer may be alive and unaware, and only the end of the control socket tells it.
                    self.tell(peer, &Message::Leaving(fate.clone()));
                    self.witness(peer, fate);
                }
                index += 1;
            } else {
                link.is_active = false;
                self.active.swap_remove(index);
            }
        }
        Ok(movement)
    }

    /// What ends a sleep that follows a poll in which nothing happened.
    fn prepare_sleep(&mut self) -> Sleep {
        let mut sleep = Sleep { readable: vec![self.events.as_raw_fd()], ..Sleep::default() };
        for &peer in &self.active {
            self.links[peer].iter_mut().for_each(|link| link.prepare_sleep(&mut sleep));
        }
        sleep
    }
}

/// Returns whether it was ended by an event, which are the first that it waits for.
fn sleep(Sleep { readable, writable, limit }: Sleep) -> bool {
    if limit == Some(Duration::ZERO) {
        return false;
    }
    let entry = |flags| {
        // SAFETY: the descriptor is only polled. If another thread has closed it, the sleep ends early or late.
        move |fd| PollFd::from_borrowed_fd(unsafe { BorrowedFd::borrow_raw(fd) }, flags)
    };
    let mut entries = Vec::from_iter(readable.into_iter().map(entry(PollFlags::IN)));
    entries.extend(writable.into_iter().map(entry(PollFlags::OUT)));
    match poll(&mut entries, limit.and_then(|limit| Timespec::try_from(limit).ok()).as_ref()) {
        Ok(_) | Err(Errno::INTR) => {}
        // There are more entries than the limit on open files.
        Err(_) => std::thread::sleep(Duration::from_micros(100)),
    }
    !entries[0].revents().is_empty()
}
