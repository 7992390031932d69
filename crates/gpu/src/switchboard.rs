//! Sends, receives and signals between siblings: ranks that are threads in one context.
//!
//! There a kernel must never wait for one that has not been launched (see `gate`), and only the two ends of a message
//! know of it. So the ends are matched on the host. The second to come queues one copy behind the first one's event,
//! and answers with an event of its own. Streams only ever wait for events already recorded, which cannot deadlock.
//! A small send that comes first is copied to the receiver's mail, and does not wait.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError, Weak};

use oxccl_core::{Direction, Exchange, Put, Result, SMALL_SENDS, StreamHandle, Transfer, Wait, error};
use oxccl_node::{Bell, Pace, RankSet, Roster, block_on};

use crate::driver::table::Address;
use crate::inbox::MAIL_BYTES;
use crate::{Event, GpuEngine};

/// The event after the copy of one message, once that has been queued.
type Answer = Arc<OnceLock<Arc<Event>>>;

/// One end of a message that waits for the other.
struct Offer {
    direction: Direction,
    /// The buffer, unless the data is in a slot of the receiver's mail.
    buffer: Address,
    mail_slot: Option<usize>,
    bytes: usize,
    ready: Arc<Event>,
    answer: Answer,
}

/// What passes from one rank to another.
#[derive(Default)]
struct Line {
    /// All are sends, or all are receives.
    offers: VecDeque<Offer>,
    /// The messages whose ends have both come.
    matched: u64,
    /// The answer to the last message in each slot.
    mail: [Option<Answer>; SMALL_SENDS],
    /// For each signal: how often it has been raised, less how often it has been waited for.
    signals: BTreeMap<usize, i64>,
}

#[derive(Default)]
pub struct Switchboard {
    /// By sender and receiver.
    lines: Mutex<HashMap<(usize, usize), Line>>,
    bell: Bell,
}

impl Switchboard {
    /// Collective. Siblings get the same one.
    pub fn open(exchange: &mut impl Exchange, siblings: RankSet) -> Result<Arc<Self>> {
        static OPEN: Mutex<BTreeMap<u64, Weak<Switchboard>>> = Mutex::new(BTreeMap::new());
        static KEYS: AtomicU64 = AtomicU64::new(0);
        let open = || OPEN.lock().unwrap_or_else(PoisonError::into_inner);
        let (ours, key) = (Arc::new(Self::default()), KEYS.fetch_add(1, Ordering::Relaxed));
        open().retain(|_, switchboard| switchboard.strong_count() > 0);
        open().insert(key, Arc::downgrade(&ours));
        let first = siblings.fold(exchange.rank(), usize::min);
        let key = exchange.all_gather(&key)?[first];
        let shared = open().get(&key).and_then(Weak::upgrade);
        shared.ok_or_else(|| error!(Remote, "rank {first} ended during set-up, or uses another copy of oxccl"))
    }

    /// Queues transfers with siblings on `stream`, and waits until the other ends have come.
    ///
    /// # Safety
    /// As for [`GpuEngine::transfer`], and the buffers are ready when `stream` gets there.
    pub async unsafe fn transfer(
        &self,
        engine: &GpuEngine,
        transfers: &[Transfer],
        stream: StreamHandle,
        pace: Pace<'_>,
    ) -> Result<()> {
        let mut awaited = Vec::new();
        // SAFETY: the caller's promise.
        let mut outcome = unsafe { self.connect(engine, transfers, stream, &mut awaited) };
        Bell::ring([&self.bell]);
        if outcome.is_ok() {
            let peers = awaited.iter().map(|(peer, _)| *peer).collect();
            let has_answered = |peer| awaited.iter().all(|(other, answer)| *other != peer || answer.get().is_some());
            outcome = engine.roster.meet(peers, &self.bell, pace, has_answered, || "send/recv".to_owned()).await;
        }
        if outcome.is_err() {
            // The caller may now free the buffers.
            let is_ours = |offer: &Offer| awaited.iter().any(|(_, answer)| Arc::ptr_eq(answer, &offer.answer));
            self.lines().values_mut().for_each(|line| line.offers.retain(|offer| !is_ours(offer)));
        }
        let mut events: Vec<_> = awaited.iter().filter_map(|(_, answer)| answer.get()).collect();
        events.dedup_by(|a, b| Arc::ptr_eq(a, b));
        // SAFETY: the caller's promise.
        outcome.and(events.iter().try_for_each(|event| unsafe { event.precede_raw(stream) }))
    }

    /// Notes that a signal to `peer` has been queued.
    pub fn raise(&self, roster: &Roster, peer: usize, put: &Put) {
        self.add_to_signal((roster.rank(), peer), put.signal, 1);
        Bell::ring([&self.bell]);
    }

    /// Waits until the signals that `wait` needs of `peer` have been queued.
    pub fn await_raised(&self, roster: &Roster, peer: usize, wait: &Wait) -> Result<()> {
        let line = (peer, roster.rank());
        self.add_to_signal(line, wait.signal, -i64::from(wait.count));
        let (peer, is_raised) = (RankSet::from_iter([peer]), |_| self.add_to_signal(line, wait.signal, 0) >= 0);
        block_on(roster.meet(peer, &self.bell, Pace::Block, is_raised, || "wait_signal".to_owned()))
    }

    /// Copies the messages whose other ends have come, and offers the rest, adding those that wait to `awaited`.
    ///
    /// # Safety
    /// As for [`Self::transfer`].
    unsafe fn connect(
        &self,
        engine: &GpuEngine,
        transfers: &[Transfer],
        stream: StreamHandle,
        awaited: &mut Vec<(usize, Answer)>,
    ) -> Result<()> {
        let (gpu, rank, resources) = (engine.gpu, engine.roster.rank(), engine.resources());
        let slot_bytes = MAIL_BYTES / engine.roster.size() / SMALL_SENDS / 16 * 16;
        // Every rank maps the inboxes for itself, so a slot is named by its number.
        let mail = |(sender, receiver): (usize, usize), slot: usize| {
            let offset = resources.inboxes.sizes().mail_offset() + (sender * SMALL_SENDS + slot) * slot_bytes;
            resources.inboxes.inbox(receiver) + offset as u64
        };
        // SAFETY: the caller's promise, and an offer's buffer stays valid until it is answered or withdrawn, for which
        // its owner needs the lock.
        unsafe {
            let ready = Arc::new(Event::at_end_of(gpu, stream)?);
            let (mut lines, mut answers) = (self.lines(), Vec::new());
            for transfer in transfers {
                let (direction, own, bytes) = (transfer.direction, transfer.buffer as Address, transfer.bytes());
                let sends = direction == Direction::Send;
                let ends = if sends { (rank, transfer.peer) } else { (transfer.peer, rank) };
                let line = lines.entry(ends).or_default();
                let has_come = line.offers.front().is_some_and(|offer| offer.direction != direction);
                if let Some(offer) = has_come.then(|| line.offers.pop_front()).flatten() {
                    let other = (offer.mail_slot.map_or(offer.buffer, |slot| mail(ends, slot)), offer.bytes);
                    let ((from, sent), (to, room)) = if sends { ((own, bytes), other) } else { (other, (own, bytes)) };
                    if sent != room {
                        let [sender, receiver] = [ends.0, ends.1].map(|end| engine.roster.number_of(end));
                        return Err(Transfer::mismatch(line.matched, (sender, sent as u64), (receiver, room as u64)));
                    }
                    line.matched += 1;
                    offer.ready.precede_raw(stream)?;
                    gpu.copy(to, from, bytes, stream)?;
                    answers.push(offer.answer);
                    continue;
                }
                let is_free = |slot: &Option<Answer>| slot.as_ref().is_none_or(|answer| answer.get().is_some());
                let mail_slot = line.mail.iter().position(is_free).filter(|_| sends && bytes <= slot_bytes);
                let mut offer =
                    Offer { direction, buffer: own, mail_slot, bytes, ready: ready.clone(), answer: Answer::default() };
                if let Some(slot) = mail_slot {
                    let last = line.mail[slot].replace(offer.answer.clone());
                    last.iter()
                        .filter_map(|answer| answer.get())
                        .try_for_each(|emptied| emptied.precede_raw(stream))?;
                    gpu.copy(mail(ends, slot), own, bytes, stream)?;
                    offer.ready = Arc::new(Event::at_end_of(gpu, stream)?);
                } else {
                    awaited.push((transfer.peer, offer.answer.clone()));
                }
                line.offers.push_back(offer);
            }
            if !answers.is_empty() {
                let done = Arc::new(Event::at_end_of(gpu, stream)?);
                answers.iter().for_each(|answer| _ = answer.set(done.clone()));
            }
        }
        Ok(())
    }

    fn add_to_signal(&self, line: (usize, usize), signal: usize, change: i64) -> i64 {
        let mut lines = self.lines();
        let balance = lines.entry(line).or_default().signals.entry(signal).or_default();
        *balance += change;
        *balance
    }

    fn lines(&self) -> MutexGuard<'_, HashMap<(usize, usize), Line>> {
        self.lines.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
