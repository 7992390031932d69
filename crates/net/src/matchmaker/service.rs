//! The matchmaker's thread.

use std::collections::BTreeMap;
use std::mem::MaybeUninit;
use std::os::fd::AsFd;
use std::ptr;
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use oxccl_core::{Result, error, log, refused};
use rustix::event::{EventfdFlags, PollFlags, eventfd};

use super::desk::{Answer, Desk, Request, Topic, Visitor};
use crate::Port;
use crate::excuse::Excuse;
use crate::link::Link;
use crate::socket::{TICK, ready};
use crate::unshared::Unshared;

/// While this many hubs are on their way to their parents, the next wait in the kernel's queue.
const MAX_PASSING: usize = 64;
const MAX_REQUEST_BYTES: usize = 64 << 10;

/// Dropping it leaves the thread running.
#[derive(Debug)]
pub struct Service {
    bell: Arc<Unshared>,
    thread: JoinHandle<()>,
}

struct Server {
    port: Port,
    desk: Desk,
    visits: BTreeMap<Visitor, Visit>,
    next_visitor: u64,
    silence_timeout: Duration,
    is_at_endpoint: bool,
}

struct Visit {
    link: Link,
    topic: Topic,
    /// Whether the desk knows of it, so that its end means something.
    is_known: bool,
    is_passing: bool,
    has_checked_in: bool,
    start: Instant,
}

impl Service {
    pub fn start(port: Port, is_at_endpoint: bool, silence_timeout: Duration) -> Result<Self> {
        let bell = Arc::new(Unshared::open(|| eventfd(0, EventfdFlags::CLOEXEC)).map_err(refused("open an event"))?);
        let (desk, visits) = (Desk::new(is_at_endpoint), BTreeMap::new());
        let (mut server, stop) =
            (Server { port, desk, visits, next_visitor: 0, silence_timeout, is_at_endpoint }, bell.clone());
        let serve = move || {
            // A lack of descriptors or memory may pass.
            while server.step(&stop).inspect_err(|error| log!(Bootstrap, "{error}")).unwrap_or_else(|_| {
                thread::sleep(TICK);
                true
            }) {}
        };
        let thread = with_signals_blocked(|| oxccl_core::spawn("oxccl-matcher", serve));
        Ok(Self { bell, thread: thread? })
    }

    pub fn stop(self) {
        if rustix::io::write(&self.bell, &1u64.to_ne_bytes()).is_ok() {
            let _ = self.thread.join();
        }
    }
}

impl Server {
    /// Returns whether to go on. What was said before the `bell` rang is still passed on.
    fn step(&mut self, bell: &Unshared) -> Result<bool> {
        let has_room = self.visits.values().filter(|visit| visit.is_passing).count() < MAX_PASSING;
        let ours = [bell.as_fd()].into_iter().chain(has_room.then(|| self.port.as_fd())).map(|fd| (fd, PollFlags::IN));
        let limit = if self.visits.is_empty() { Duration::MAX } else { Duration::from_secs(1) };
        let must_stop = ready(ours.chain(self.visits.values().map(|visit| visit.link.event())), limit)?[0];
        for visitor in self.visits.keys().copied().collect::<Vec<_>>() {
            while let Some((topic, request)) = self.next_request(visitor) {
                let answers = self.desk.hear(visitor, topic, request);
                answers.into_iter().for_each(|(visitor, answer)| self.tell(visitor, &answer));
            }
        }
        for (socket, label) in if has_room && !must_stop { self.port.accept()? } else { Vec::new() } {
            let Some((&topic, errand)) = label.split_first_chunk() else { continue };
            if let Some(excuse) = Excuse::from_label(errand) {
                self.desk.excuse(topic, excuse).into_iter().for_each(|(visitor, answer)| self.tell(visitor, &answer));
            } else if errand.is_empty() {
                let link = Link::new(socket, 0, self.silence_timeout)?.with_limit(MAX_REQUEST_BYTES);
                let visitor = Visitor { number: self.next_visitor, is_near: link.is_local() };
                self.visits.insert(
                    visitor,
                    Visit {
                        link,
                        topic,
                        is_known: false,
                        is_passing: true,
                        has_checked_in: false,
                        start: Instant::now(),
                    },
                );
                self.next_visitor += 1;
            }
        }
        Ok(!must_stop)
    }

    /// A visit ends with its last request, or with its connection.
    fn next_request(&mut self, visitor: Visitor) -> Option<(Topic, Request)> {
        let visit = self.visits.get_mut(&visitor)?;
        let request = match visit.link.check_silence().and_then(|()| visit.link.receive_as()) {
            Ok(Some(Request::Watch { .. })) if !visitor.is_near || visit.is_known => Request::Leave,
            Ok(Some(Request::CheckIn { .. })) if visit.has_checked_in => Request::Fail(visit.link.garbled()),
            // At an endpoint anyone may have the ticket, and a hub that was only stopped calls again.
            Ok(None) if self.is_at_endpoint && !visit.is_known && visit.start.elapsed() > self.silence_timeout => {
                Request::Leave
            }
            Ok(request) => request?,
            Err(error) if visit.is_known => Request::Fail(error),
            Err(_) if visitor.is_near => {
                Request::Fail(error!(Remote, "a rank on the host of the unique id's maker ended during set-up"))
            }
            Err(_) => Request::Leave,
        };
        let topic = visit.topic;
        match request {
            Request::Watch { rank } => (visit.link.rank, visit.is_known, visit.is_passing) = (rank, true, false),
            Request::CheckIn { rank, .. } => {
                (visit.link.rank, visit.is_known, visit.has_checked_in) = (rank, true, true)
            }
            Request::Leave | Request::Fail(_) => drop(self.visits.remove(&visitor)),
        }
        Some((topic, request))
    }

    fn tell(&mut self, visitor: Visitor, answer: &Answer) {
        if let Some(visit) = self.visits.get_mut(&visitor) {
            visit.is_passing &= *answer != Answer::First;
            let _ = visit.link.send(answer);
        }
    }
}

/// A thread inherits the mask. The program's signals are for the program's threads.
fn with_signals_blocked<T>(spawn: impl FnOnce() -> T) -> T {
    let (mut all, mut before) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    // SAFETY: each set is filled before it is read.
    unsafe {
        libc::sigfillset(all.as_mut_ptr());
        libc::pthread_sigmask(libc::SIG_SETMASK, all.as_ptr(), before.as_mut_ptr());
        let spawned = spawn();
        libc::pthread_sigmask(libc::SIG_SETMASK, before.as_ptr(), ptr::null_mut());
        spawned
    }
}
