//! Writing a recorder.

use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU64, fence};
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use oxccl_core::{Collective, Result};

use crate::deed::{self, Act, Deed, Place};
use crate::layout::{self, BEGUN, ENTRY_WORDS, IS_SLOW, KEPT_CALLS, LINK_TABLE, LINK_WORDS, LINKS, RETURNED};
use crate::record::Notes;
use crate::shelf::Slot;
use crate::{Identity, Record, Waiting, clock, read};

/// A smaller call gets the time of its end only if it has been kept waiting: reading the clock would slow it.
const TIMED_FROM_BYTES: usize = 16 << 10;
/// What the notes have room for.
const MOST_WAITS: usize = 3;
const MOST_PEERS: usize = 256;
const MOST_TEXT: usize = 2000;
const MOST_LABEL: usize = 200;

/// What is counted of a link.
#[derive(Clone, Copy, Debug)]
#[expect(missing_docs, reason = "they are the fields of `LinkRecord`")]
pub enum Counter {
    SentBytes = 1,
    ReceivedBytes,
    Retries,
    Errors,
    WaitedNanoseconds,
}

/// One rank's recorder. Only the thread whose turn it is on the rank may begin and end calls; any may do the rest.
pub struct Recorder {
    slot: Slot,
    notes: Mutex<Notes>,
}

impl Recorder {
    /// For `rank` of `size`, on `device`.
    pub fn new(fingerprint: u64, (rank, size): (usize, usize), device: String) -> Result<Self> {
        let host = rustix::system::uname().nodename().to_string_lossy().into_owned();
        let (pid, started_at_ns) = (std::process::id(), clock::time_of_day());
        let identity = Identity { rank, size, device, host, pid, started_at_ns, ..Identity::default() };
        let recorder = Self { slot: Slot::new()?, notes: Mutex::new(Notes { identity, ..Notes::default() }) };
        (layout::ORIGIN..).zip(clock::origin()).for_each(|(word, value)| recorder.set(word, value));
        recorder.identify(fingerprint, false);
        // Release: pairs with the fence after a reader's load.
        recorder.word(layout::STATE).store(layout::MAGIC | layout::VERSION, Release);
        Ok(recorder)
    }

    /// What the ranks have settled on once they have met.
    pub fn identify(&self, fingerprint: u64, is_cluster: bool) {
        self.edit(|Notes { identity, .. }| {
            (identity.communicator, identity.is_cluster) = (format!("{fingerprint:016x}"), is_cluster);
        });
    }

    /// Adds a call, which `joins` the one before if they are made together.
    #[inline(always)]
    pub fn begin(&self, deed: &Deed, joins: bool) {
        let index = self.get(BEGUN);
        let entry = layout::entry(index);
        // Keeps the count of the entry before ahead of this one's words, for the fence in a reader's second look.
        fence(Release);
        // Small host calls use neither. Reading them also fetches the entry, which a store would do only once the
        // flags before it had gone.
        if self.get(entry + deed::END) | self.get(entry + deed::TICKET) != 0 {
            self.set(entry + deed::END, 0);
            self.set(entry + deed::TICKET, 0);
        }
        let began = if joins { self.get(layout::entry(index.wrapping_sub(1)) + deed::BEGIN) } else { clock::ticks() };
        self.set(entry + deed::BEGIN, began);
        self.set(entry + deed::SHAPE, deed.shape() | if joins { deed::JOINS } else { 0 });
        self.set(entry + deed::COUNT, deed.count as u64);
        self.set(entry + deed::NUMBER, deed.number);
        if let Act::Meeting(letters) = deed.act {
            let [first, second] = bytemuck::cast(letters);
            self.set(entry + deed::STREAM, first);
            self.set(entry + deed::TURN, second);
        }
        if deed.count * deed.dtype.size() >= TIMED_FROM_BYTES {
            self.time_the_end();
        }
        // Release: pairs with a reader's acquire.
        self.word(BEGUN).store(index + 1, Release);
    }

    /// The current calls are to get the time of their end.
    #[inline(always)]
    pub fn time_the_end(&self) {
        self.set(IS_SLOW, 1);
    }

    /// The current calls are on a stream, or with no `place` in a graph.
    #[inline]
    pub fn queue(&self, place: Option<Place>) {
        self.time_the_end();
        // Another thread may be in a meeting.
        let entries = self.current().rev().take(KEPT_CALLS).map(layout::entry);
        for entry in entries.filter(|entry| self.get(entry + deed::SHAPE) as u8 != deed::MEETING) {
            if let Some(place) = place {
                self.set(entry + deed::STREAM, place.stream);
                self.set(entry + deed::TURN, place.turn);
            }
            // Release: pairs with the acquire in `deed`.
            self.word(entry + deed::TICKET).store(place.map_or(deed::CAPTURED, |it| it.ticket.into()), Release);
        }
    }

    /// The current calls have returned with success.
    #[inline(always)]
    pub fn end(&self) {
        let Range { start, end } = self.current();
        if self.get(IS_SLOW) != 0 && start < end {
            self.set(IS_SLOW, 0);
            self.set(layout::entry(end - 1) + deed::END, clock::ticks());
        }
        self.set(RETURNED, end);
    }

    /// The indexes of the calls that have begun and not returned.
    #[inline(always)]
    pub fn current(&self) -> Range<u64> {
        // Acquire: pairs with the release in `begin`.
        self.get(RETURNED)..self.word(BEGUN).load(Acquire)
    }

    /// The call with this index, if it is still kept.
    pub fn deed(&self, index: u64) -> Option<(Deed, Option<Place>)> {
        let has_begun = index < self.current().end;
        // Acquire: pairs with the release in `queue`, and the words after the ticket are read after it.
        let words: [u64; ENTRY_WORDS] =
            std::array::from_fn(|word| self.word(layout::entry(index) + word).load(Acquire));
        Deed::of(&words).filter(|_| has_begun && self.current().end - index < KEPT_CALLS as u64)
    }

    /// Counts `bytes` that a collective moves between this rank and each peer alike.
    #[inline(always)]
    pub fn count_for_all(&self, collective: Collective, bytes: usize) {
        self.add(layout::SHARED_BYTES + collective as usize, bytes as u64);
    }

    /// Adds to a counter of the link to `peer`. Of two threads that do so at once, one may not count.
    #[inline(always)]
    pub fn count(&self, peer: usize, counter: Counter, amount: u64) {
        let first = LINK_TABLE + peer % LINKS * LINK_WORDS;
        let link = if self.get(first) == peer as u64 + 1 { Some(first) } else { self.find_link(peer) };
        if let Some(link) = link {
            self.add(link + counter as usize, amount);
        }
    }

    /// Replaces the waits. Each has its age in the place of its start.
    pub fn note_waits(&self, waits: impl Iterator<Item = (Duration, Waiting)>) {
        let place = |(age, mut wait): (Duration, Waiting)| {
            wait.since_ns = clock::time_of_day().saturating_sub(age.as_nanos() as u64);
            wait.peers.truncate(MOST_PEERS);
            let suspicion = wait.suspicion.map(|cycle| shorten(&cycle, MOST_TEXT));
            Waiting { call: shorten(&wait.call, MOST_LABEL), suspicion, ..wait }
        };
        self.edit(|notes| {
            if notes.failure.is_none() {
                notes.waits = waits.take(MOST_WAITS).map(place).collect();
            }
        });
    }

    /// The communicator has failed. The waits stay as they are.
    pub fn note_failure(&self, cause: &str) {
        self.edit(|notes| notes.failure = Some(shorten(cause, MOST_TEXT)));
    }

    /// All that it holds.
    pub fn record(&self) -> Result<Record> {
        let copy = |first: usize, words: &mut [u64]| {
            words.iter_mut().zip(first..).for_each(|(value, word)| *value = self.get(word));
            Ok(())
        };
        let _no_edits = self.notes.lock();
        read::record(copy).map(|record| record.expect("it is in use"))
    }

    /// The place of `peer` in the table, unless that is crowded.
    #[cold]
    fn find_link(&self, peer: usize) -> Option<usize> {
        const TRIES: usize = 16;
        let claim = |link: &usize| match self.word(*link).compare_exchange(0, peer as u64 + 1, Relaxed, Relaxed) {
            Ok(_) => true,
            Err(owner) => owner == peer as u64 + 1,
        };
        (peer..peer + TRIES).map(|place| LINK_TABLE + place % LINKS * LINK_WORDS).find(claim)
    }

    fn edit(&self, change: impl FnOnce(&mut Notes)) {
        let mut notes = self.notes.lock().unwrap_or_else(PoisonError::into_inner);
        change(&mut notes);
        let bytes = postcard::to_stdvec(&*notes).expect("notes are plain data");
        assert!(bytes.len() <= (layout::ENTRIES - layout::NOTES) * size_of::<u64>());
        self.add(layout::NOTES_EDITION, 1);
        // These pair with the fences around a reader's copy.
        fence(Release);
        self.set(layout::NOTES_BYTES, bytes.len() as u64);
        for (word, chunk) in (layout::NOTES..).zip(bytes.chunks(size_of::<u64>())) {
            self.set(word, u64::from_ne_bytes(std::array::from_fn(|at| chunk.get(at).copied().unwrap_or(0))));
        }
        fence(Release);
        self.add(layout::NOTES_EDITION, 1);
    }

    #[inline(always)]
    fn word(&self, index: usize) -> &AtomicU64 {
        &self.slot.words()[index]
    }

    #[inline(always)]
    fn get(&self, index: usize) -> u64 {
        self.word(index).load(Relaxed)
    }

    #[inline(always)]
    fn set(&self, index: usize, value: u64) {
        self.word(index).store(value, Relaxed);
    }

    #[inline(always)]
    fn add(&self, index: usize, amount: u64) {
        self.set(index, self.get(index).wrapping_add(amount));
    }
}

fn shorten(text: &str, bytes: usize) -> String {
    text.char_indices().take_while(|(at, _)| *at < bytes).map(|(_, letter)| letter).collect()
}
