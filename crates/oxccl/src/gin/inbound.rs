//! From letters to device memory.
//!
//! Letters wait in ordinary memory until there is a slot, so a sender does not depend on this rank's kernels. Tasks are
//! done in any order, so what must follow a task is a *step*, which is taken only when that is known to be done.

use std::collections::{BTreeMap, VecDeque};

use oxccl_cluster::Conduit;
use oxccl_core::{Error, Result, error};
use oxccl_gpu::gin::{Addition, Depot, Mark};

use super::atlas::{Atlas, Span};
use super::letter::{Grounds, Letter, Signal, Strength};
use super::outbound::Outbound;

/// Beyond this, senders have to wait.
const MOST_WAITING_BYTES: usize = 1 << 30;
const MOST_STEPS: usize = 4096;

pub struct Inbound {
    rank: usize,
    letters: VecDeque<(usize, Vec<u8>)>,
    waiting_bytes: usize,
    /// Each with the tasks that it follows. They keep their order.
    steps: VecDeque<(Mark, Step)>,
    /// By peer: the last task that delivers one of its pieces.
    last_piece: Vec<Mark>,
    /// The last task of a [`Step::Signal`].
    last_signal: Mark,
    /// By peer: what is left of each get's destination, and its descriptor's number. Only peers that have any.
    gets: BTreeMap<usize, VecDeque<(Span, u64)>>,
    /// For peers that have gone: the tasks that include their last, once that has been issued.
    draining: BTreeMap<usize, Option<Mark>>,
}

#[derive(Clone, Copy, Debug)]
pub enum Step {
    Signal(Signal),
    /// It also follows the earlier signals, so that they may be reset after the barrier.
    Arrive(Signal),
    /// Raises a counter, and then finishes this descriptor.
    Count(Addition, u64),
    Finish(u64),
    Answer(usize, Span),
    /// It comes after the last step for a peer that has gone.
    Drain(usize),
}

impl Inbound {
    pub fn new(rank: usize, size: usize) -> Self {
        let (letters, waiting_bytes, steps, last_signal, gets, draining) = Default::default();
        Self {
            rank,
            letters,
            waiting_bytes,
            steps,
            last_piece: vec![Mark::default(); size],
            last_signal,
            gets,
            draining,
        }
    }

    /// For a job that has gone.
    pub fn follow_up(&mut self, step: Step, depot: &mut Depot) {
        match step {
            Step::Finish(number) => depot.finish(number),
            _ => self.steps.push_back((Mark::default(), step)),
        }
    }

    pub fn expect_answer(&mut self, peer: usize, destination: Span, number: u64) {
        self.gets.entry(peer).or_default().push_back((destination, number));
    }

    /// The peers that have yet to answer a get.
    pub fn awaited(&self) -> impl Iterator<Item = usize> {
        self.gets.keys().copied()
    }

    /// For a peer that has gone: whether all that it sent is in device memory. Ask again while it matters.
    pub fn has_drained(&mut self, peer: usize, depot: &Depot) -> bool {
        if self.waiting_bytes >= MOST_WAITING_BYTES || self.letters.iter().any(|letter| letter.0 == peer) {
            return false;
        }
        let state = self.draining.entry(peer).or_insert_with(|| {
            self.steps.push_back((Mark::default(), Step::Drain(peer)));
            None
        });
        state.is_some_and(|mark| depot.is_done(mark))
    }

    pub fn receive(&mut self, conduit: &mut Conduit) -> Result<()> {
        if self.waiting_bytes >= MOST_WAITING_BYTES {
            return Ok(());
        }
        conduit.receive(|peer, letter| {
            self.waiting_bytes += letter.len();
            self.letters.push_back((peer, letter));
        })
    }

    /// Gives kernels all that there is room for. Returns whether anything was done.
    pub fn deliver(&mut self, depot: &mut Depot, atlas: &Atlas, outbound: &mut Outbound) -> Result<bool> {
        // First, or a stream of pieces could leave them no room.
        let mut has_moved = self.take_steps(depot, atlas, outbound)?;
        let grounds = Grounds { rank: self.rank, atlas, needs: depot.needs(), signals: depot.signals() };
        while depot.can_deliver()
            && self.steps.len() < MOST_STEPS
            && let Some((peer, letter)) = self.letters.pop_front()
        {
            (self.waiting_bytes, has_moved) = (self.waiting_bytes - letter.len(), true);
            let faulty =
                |it: Error| error!(Remote, "rank {peer} sent rank {} a faulty GIN message: {it}", grounds.rank);
            grounds.read(&letter).and_then(|letter| self.open(peer, letter, depot, atlas)).map_err(faulty)?;
        }
        Ok(self.take_steps(depot, atlas, outbound)? || has_moved)
    }

    fn open(&mut self, peer: usize, letter: Letter, depot: &mut Depot, atlas: &Atlas) -> Result<()> {
        let step = match letter {
            Letter::Put { piece, mut signal } => {
                if let Some((address, piece)) = piece {
                    let is_alone = depot.is_done(self.last_piece[peer]);
                    let at_once = signal.take_if(|it| it.strength == Strength::Weak || is_alone);
                    // SAFETY: see `take_steps`.
                    self.last_piece[peer] = unsafe { depot.deliver(address, piece, at_once.map(|it| it.addition)) };
                }
                signal.map(|it| if it.strength == Strength::Barrier { Step::Arrive(it) } else { Step::Signal(it) })
            }
            Letter::Get(span) => Some(Step::Answer(peer, span)),
            Letter::Answer(piece) => self.take_answer(peer, piece, depot, atlas)?.map(Step::Finish),
        };
        self.steps.extend(step.map(|step| (self.last_piece[peer], step)));
        Ok(())
    }

    /// Returns the number of the get that this piece completes, if it does.
    fn take_answer(&mut self, peer: usize, piece: &[u8], depot: &mut Depot, atlas: &Atlas) -> Result<Option<u64>> {
        let gets = self.gets.get_mut(&peer).filter(|gets| gets[0].0.bytes >= piece.len() as u64);
        let gets = gets.ok_or_else(|| error!(Remote, "it has bytes that no get asked for"))?;
        if let Some(address) = atlas.address(self.rank, gets[0].0.cut(piece.len() as u64))? {
            // SAFETY: see `take_steps`.
            self.last_piece[peer] = unsafe { depot.deliver(address, piece, None) };
        }
        let complete = if gets[0].0.bytes == 0 { gets.pop_front() } else { None };
        if gets.is_empty() {
            self.gets.remove(&peer);
        }
        Ok(complete.map(|(_, number)| number))
    }

    fn take_steps(&mut self, depot: &mut Depot, atlas: &Atlas, outbound: &mut Outbound) -> Result<bool> {
        let mut has_moved = false;
        while let Some(&(mark, step)) = self.steps.front()
            && depot.can_add()
            && depot.is_done(if matches!(step, Step::Arrive(_)) { mark.max(self.last_signal) } else { mark })
        {
            self.steps.pop_front();
            has_moved = true;
            // SAFETY: GIN's own words outlast all tasks, and a window's memory those that are issued while it is in
            // the atlas.
            let mut add = |addition| unsafe { depot.add(addition) };
            match step {
                Step::Signal(signal) | Step::Arrive(signal) if signal.window.is_some_and(|it| !atlas.has(it)) => {}
                Step::Signal(signal) => self.last_signal = add(signal.addition),
                Step::Arrive(signal) => _ = add(signal.addition),
                Step::Count(addition, number) => self.steps.push_back((add(addition), Step::Finish(number))),
                Step::Finish(number) => depot.finish(number),
                Step::Drain(peer) => _ = self.draining.insert(peer, Some(depot.mark())),
                Step::Answer(peer, span) => outbound.answer(peer, span)?,
            }
        }
        Ok(has_moved)
    }
}
