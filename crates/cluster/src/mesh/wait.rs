//! The one wait of a call: poll, yield, then sleep, always watching for failure.
//!
//! Signatures cost a call nothing here. Its keys keep it from any peer that disagrees, so it ends up waiting, and
//! whoever waits shows the peer its signature. Every chain of waits leads to a rank that differs, or to a late one.

use std::task::Poll;
use std::time::{Duration, Instant};
use std::{future, mem, thread};

use oxccl_core::{Error, Patience, Result, Settings};
use oxccl_node::Pace;
use oxccl_watch::{Deed, Medium, Needs, Position, Sight, Stall, Waiter};

use super::loss::{Fate, Loss, likeliest};
use super::{Entry, Mesh, Message, Movement, sleep};
use crate::transfer::receives_needed;

/// Shorter waits only yield. A poll of a socket is a system call anyway, so none spins.
const YIELD_FOR: Duration = Duration::from_micros(500);
const CROWDED_YIELDS: u32 = 2;
/// A yield to other work loses a whole time slice, where a sleeper is woken at once. After one, none is made this long.
const SHUN_YIELDS_FOR: Duration = Duration::from_millis(200);
const SLICE: Duration = Duration::from_micros(900);
/// The first look for trouble, and knock. Later ones come less often, up to the second figure.
const FIRST_LOOK: Duration = Duration::from_millis(5);
const LOOK_EVERY: Duration = Duration::from_millis(100);
/// Time for news of a better cause than a closed port or an ordinary farewell.
pub(super) const TIME_FOR_NEWS: Duration = Duration::from_millis(100);

/// What a wait is for.
#[derive(Clone, Copy)]
pub enum Purpose<'a> {
    Collective { call: &'a Entry, needs_all: bool },
    Other(&'a dyn Fn() -> String),
}

impl Purpose<'_> {
    fn name(self) -> String {
        match self {
            Self::Collective { call, .. } => call.label(),
            Self::Other(name) => name(),
        }
    }
}

/// The clocks of one wait.
pub(super) struct Vigil {
    /// When an awaited link last moved, and the pauses since.
    idle_since: Instant,
    pauses: u32,
    last_look: Instant,
    pub next_look: Instant,
    /// When a loss was first seen that may yet get a better cause.
    weak_loss_since: Option<Instant>,
    patience: Patience,
    /// All is done, but for the arrival of what was sent.
    is_done: bool,
    stall: Option<Stall>,
}

impl Vigil {
    pub fn new(settings: &Settings) -> Self {
        let (now, patience) = (Instant::now(), Patience::new(settings));
        Self {
            idle_since: now,
            pauses: 0,
            last_look: now,
            next_look: now + FIRST_LOOK,
            weak_loss_since: None,
            patience,
            is_done: false,
            stall: None,
        }
    }

    pub fn note_look(&mut self, now: Instant) {
        (self.last_look, self.next_look) = (now, now + (now - self.idle_since).clamp(FIRST_LOOK, LOOK_EVERY));
    }

    /// Other awaited peers may be lost, so the looks go on.
    pub fn note_progress(&mut self, now: Instant) {
        (self.idle_since, self.pauses) = (now, 0);
        self.next_look = (now + FIRST_LOOK).min(self.last_look + LOOK_EVERY);
    }
}

/// Keeps a NIC from writing to the caller's memory after a panic.
pub(super) struct Unwinding<'a>(pub &'a mut Mesh);

impl Drop for Unwinding<'_> {
    fn drop(&mut self) {
        if thread::panicking() {
            self.0.links.iter_mut().flatten().for_each(|link| link.channel = None);
            self.0.home.ring();
        }
    }
}

impl Mesh {
    /// Calls `advance` until it says that it is done, and what it sent is sure to arrive. Each time that it is not, it
    /// must have named the peers that it waits for. An error fails the communicator.
    pub async fn drive(
        &mut self,
        pace: Pace<'_>,
        purpose: Purpose<'_>,
        mut advance: impl FnMut(&mut Self) -> Result<bool>,
    ) -> Result<()> {
        let mut vigil = Vigil::new(&self.home.settings);
        self.position = Position::Unknown;
        let mut turn = |mesh: &mut Self| -> Poll<Result<()>> {
            loop {
                mesh.home.health.check()?;
                mesh.awaited.clear();
                mesh.must_poll = false;
                vigil.is_done = vigil.is_done || advance(mesh)?;
                if vigil.is_done && mesh.await_delivery() {
                    return Poll::Ready(Ok(()));
                }
                mesh.awaited.sort_unstable();
                mesh.awaited.dedup();
                let now = Instant::now();
                if now >= vigil.next_look {
                    mesh.look_for_trouble(purpose, now, &mut vigil)?;
                }
                match (mesh.poll()?, pace) {
                    (Movement::Awaited, _) => {
                        vigil.note_progress(Instant::now());
                        pace.note_progress();
                    }
                    (Movement::Other, _) => {}
                    (Movement::None, Pace::Poll(_)) => return Poll::Pending,
                    (Movement::None, Pace::Block) => mesh.pause(now, &mut vigil),
                }
            }
        };
        let mesh = Unwinding(self);
        let outcome = future::poll_fn(|_| turn(mesh.0)).await;
        mesh.0.awaited.clear();
        if outcome.is_ok() && mesh.0.has_work() {
            mesh.0.home.ring();
        }
        outcome.map_err(|error| mesh.0.fail(error))
    }

    /// Fails the communicator, and returns the first cause.
    pub fn fail(&mut self, error: Error) -> Error {
        let first = self.home.health.fail(error);
        self.close();
        first
    }

    /// Returns whether nothing is left to wait for.
    fn await_delivery(&mut self) -> bool {
        let is_pending = |peer: &usize| self.links[*peer].as_ref().is_some_and(|link| !link.is_delivered());
        self.awaited.extend(self.active.iter().copied().filter(is_pending));
        self.awaited.is_empty()
    }

    pub(super) fn pause(&mut self, now: Instant, vigil: &mut Vigil) {
        let waited = now - vigil.idle_since;
        vigil.pauses += 1;
        if waited < YIELD_FOR && now >= self.yields_from && !(self.is_crowded && vigil.pauses > CROWDED_YIELDS) {
            thread::yield_now();
            if now.elapsed() > SLICE {
                self.yields_from = now + SHUN_YIELDS_FOR;
            }
            return;
        }
        let limit = vigil.next_look - now;
        self.sleep_at_most(if self.must_poll { limit.min(waited / 16).min(FIRST_LOOK) } else { limit });
    }

    /// It must follow a poll in which nothing happened.
    pub fn sleep_at_most(&mut self, limit: Duration) {
        let mut next = self.prepare_sleep();
        next.at_most(limit);
        if sleep(next) {
            self.home.has_events.store(true, std::sync::atomic::Ordering::Relaxed);
        }
    }

    fn look_for_trouble(&mut self, purpose: Purpose<'_>, now: Instant, vigil: &mut Vigil) -> Result<()> {
        let waited = now - vigil.idle_since;
        vigil.note_look(now);
        self.meeting.as_ref().map_or(Ok(()), |(_, watch)| watch(&[]))?;
        let meeting = self.meeting.as_ref().map(|(purpose, _)| *purpose);
        let name = || meeting.map_or_else(|| purpose.name(), str::to_owned);
        self.dial_next()?;
        if self.awaited.is_empty() {
            return Ok(());
        }
        let call = if let Purpose::Collective { call, .. } = purpose { Some(call) } else { None };
        let mut is_weak = |loss: &Loss| {
            matches!(loss.fate, Fate::Vanished | Fate::Left)
                && now - *vigil.weak_loss_since.get_or_insert(now) < TIME_FOR_NEWS
        };
        if let Some(loss) = self.loss(purpose).filter(|loss| !is_weak(loss)) {
            let error = loss.error(&name(), self.home.rank, call.is_some());
            self.cause = call.map(|_| loss);
            return Err(error);
        }
        self.awaited.clone().into_iter().for_each(|peer| self.knock(peer, call));
        let stall = vigil.stall.get_or_insert_with(|| self.home.lookout.stall(self.waiter(call), Medium::Links));
        let needs = match purpose {
            Purpose::Collective { needs_all: true, .. } => Needs::Everyone,
            _ if vigil.is_done => Needs::Nobody,
            _ => Needs::Missing,
        };
        let receives =
            |send: &Deed| self.links[send.peer].as_ref().map_or(0, |it| receives_needed(&self.home, it, send));
        stall.look(Sight { call: name(), missing: &self.awaited, waited, needs, receives: Some(&receives) })?;
        self.ask_questions();
        vigil.patience.check(self.home.rank, waited, || stall.story())
    }

    /// Sends the lookout's questions. Some may be those of the rank's other mesh, for peers that have no link here.
    pub fn ask_questions(&mut self) {
        for (peer, letter) in self.home.lookout.questions(Medium::Links) {
            let link = self.links[peer].as_mut().filter(|link| link.control.is_some());
            if link.is_some_and(|link| !mem::replace(&mut link.awaits_answer, true)) {
                self.tell(peer, &Message::Question(letter));
            }
        }
    }

    /// A GPU rank's calls are run by its proxy, for a stream.
    fn waiter(&self, collective: Option<&Entry>) -> Waiter {
        match collective {
            _ if self.meeting.is_some() => Waiter::Meeting,
            _ if !self.home.lookout.is_on_gpu() => Waiter::Thread,
            Some(call) => Waiter::Stream(Position::Collective(call.number)),
            None => Waiter::Stream(self.position),
        }
    }

    /// The likeliest reason why the wait cannot end, if it cannot.
    fn loss(&self, purpose: Purpose<'_>) -> Option<Loss> {
        let lost = self.loss_among(&self.awaited);
        let news = match purpose {
            Purpose::Collective { call, needs_all } => self.losses.dooming(call.turn, needs_all),
            Purpose::Other(_) => None,
        };
        // A peer that has failed has passed its own cause on first.
        likeliest(news.into_iter().chain(&lost)).cloned()
    }

    /// The likeliest cause among those of `ranks` from which nothing more will come.
    pub fn loss_among(&self, ranks: &[usize]) -> Option<Loss> {
        let lost = |&rank: &usize| {
            let link = self.links[rank].as_ref()?;
            if link.is_unanswered() {
                // A dial to a dead rank may take long to fail.
                return self.losses.of(rank).cloned();
            }
            let fate = link.lost()?.clone();
            let seen = Loss { rank, fate, witness: self.home.rank, from_turn: 0, is_certain: true };
            likeliest(self.losses.of(rank).into_iter().chain([&seen])).cloned().map(|loss| self.losses.explain(loss))
        };
        likeliest(Vec::from_iter(ranks.iter().filter_map(lost)).iter()).cloned()
    }
}
