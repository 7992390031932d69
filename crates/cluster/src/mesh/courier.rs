//! The wait of a mesh that carries tagged messages. It can be left at any time, and taken up by another thread.

use std::time::Instant;

use oxccl_core::{Error, Result};

use super::loss::{Fate, Loss, likeliest};
use super::wait::{TIME_FOR_NEWS, Unwinding, Vigil};
use super::{Mesh, Movement};

/// What a courier does with the mesh.
pub trait Errand {
    /// Does what can be done, and names the peers that it waits for. Returns whether to stop.
    fn advance(&mut self, mesh: &mut Mesh) -> Result<bool>;

    /// Called every so often while it waits.
    fn look(&mut self, mesh: &mut Mesh) -> Result<()>;
}

/// The clocks of a mesh's waits, which go on from one courier to the next.
pub struct Clocks(Vigil);

impl Clocks {
    /// For a new message, which is likely to end soon.
    pub fn restart(&mut self) {
        self.0.note_progress(Instant::now());
    }
}

impl Mesh {
    pub fn clocks(&self) -> Clocks {
        Clocks(Vigil::new(&self.home.settings))
    }

    /// Runs `errand` until it stops, or the time is `until` and nothing moves. An error fails the communicator.
    pub fn carry(&mut self, errand: &mut impl Errand, Clocks(vigil): &mut Clocks, until: Instant) -> Result<()> {
        let mut turn = |mesh: &mut Self| loop {
            mesh.home.health.check()?;
            mesh.awaited.clear();
            mesh.must_poll = false;
            if errand.advance(mesh)? {
                return Ok(());
            }
            mesh.awaited.sort_unstable();
            mesh.awaited.dedup();
            let now = Instant::now();
            if now >= vigil.next_look {
                vigil.note_look(now);
                mesh.dial_next()?;
                mesh.awaited.clone().into_iter().for_each(|peer| mesh.knock(peer, None));
                errand.look(mesh)?;
                continue;
            }
            match mesh.poll()? {
                Movement::Awaited => vigil.note_progress(now),
                Movement::Other => {}
                Movement::None if now >= until => return Ok(()),
                Movement::None => {
                    vigil.next_look = vigil.next_look.min(until);
                    mesh.pause(now, vigil);
                }
            }
        };
        let mesh = Unwinding(self);
        let outcome = turn(mesh.0);
        mesh.0.awaited.clear();
        outcome.map_err(|error| mesh.0.fail(error))
    }

    /// Polls every link, for an owner that expects something of any. Returns whether anything happened.
    pub fn poll_all(&mut self) -> Result<bool> {
        self.home.health.check()?;
        if self.awaited.len() != self.peers.len() {
            self.awaited.clone_from(&self.peers);
            self.awaited.sort_unstable();
            self.peers.clone().into_iter().for_each(|peer| _ = self.activate(peer));
        }
        self.poll().map(|movement| movement != Movement::None)
    }

    /// Whether all that has been sent is sure to arrive.
    pub fn is_delivered(&self) -> bool {
        self.peers.iter().flat_map(|&peer| &self.links[peer]).all(|link| link.is_delivered())
    }

    /// Leaves to the attendant what no message needs any more.
    pub fn hand_over(&mut self) {
        if self.has_work() {
            self.home.ring();
        }
    }

    /// The peers that have a link, or one in the making.
    pub fn peers(&self) -> &[usize] {
        &self.peers
    }

    /// Why nothing more will come from `peer`, or for none, why a message from any rank is not to be waited for.
    pub fn absence(&self, peer: Option<usize>, first_seen: &mut Option<Instant>) -> Option<Loss> {
        let loss = match peer {
            Some(peer) => self.loss_among(&[peer])?,
            None => {
                let (rank, seen) = (self.home.rank, self.peers.iter().filter_map(|&peer| self.loss_among(&[peer])));
                let seen = Vec::from_iter(seen);
                // What a linked rank sent before its end may still be on its way.
                let is_unlinked = |loss: &&Loss| loss.rank != rank && self.links[loss.rank].is_none();
                let known = seen.iter().chain(self.losses.all().iter().filter(is_unlinked));
                let have_all_left = seen.len() + 1 == self.links.len();
                likeliest(known.filter(|loss| have_all_left || loss.fate != Fate::Left))?.clone()
            }
        };
        let is_weak =
            loss.fate == Fate::Vanished && first_seen.get_or_insert_with(Instant::now).elapsed() < TIME_FOR_NEWS;
        (!is_weak).then_some(loss)
    }

    /// The error of a `call` that lacks a lost rank. It is `Ok` if that left in good order, which spoils nothing else.
    pub fn verdict(&self, loss: &Loss, call: &str) -> Result<Error> {
        let error = loss.error(call, self.home.rank, false);
        if loss.fate == Fate::Left { Ok(error) } else { Err(error) }
    }
}
