//! All that one rank has of one peer.

use std::time::{Duration, Instant};

use oxccl_core::{Error, Result};
use oxccl_transport::{Channel, Key, Memory, Sleep};
use rustc_hash::FxHashMap;

use super::Home;
use super::connect::Attempt;
use super::control::{Control, Message};
use super::landing::{Landing, Window};
use super::loss::Fate;
use super::mailbox::Mailbox;
use crate::Route;

/// A channel often breaks a moment before the control socket says why.
const TIME_TO_EXPLAIN: Duration = Duration::from_millis(250);
/// How long what a peer sent before it ended may take to come.
const TIME_TO_DRAIN: Duration = Duration::from_secs(10);
/// Even if it sent nothing more, its NIC may yet acknowledge what it got.
const TIME_TO_SETTLE: Duration = Duration::from_millis(50);

/// The channel comes first, so that it is dropped before the memory that it writes.
pub struct Link {
    pub channel: Option<Box<dyn Channel>>,
    pub control: Option<Control>,
    pub attempt: Option<Attempt>,
    pub mailbox: Mailbox,
    pub landing: Landing,
    pub counts: Counts,
    pub fate: Option<Fate>,
    /// Why the channel has gone.
    fault: Option<Error>,
    /// Since the peer went or the channel broke, when something last happened.
    ending_since: Option<Instant>,
    pub is_undialled: bool,
    pub is_active: bool,
    pub awaits_heard: bool,
    pub awaits_answer: bool,
    /// The peer has knocked, so it is polled until then.
    pub attend_until: Option<Instant>,
}

/// Messages so far.
#[derive(Default)]
pub struct Counts {
    pub sent: u64,
    /// Of those, how many the peer is known to have received.
    pub acknowledged: u64,
    pub received: u64,
    pub large_puts: u64,
    /// Of each signal, those that finished waits have used up.
    pub signals: FxHashMap<usize, u64>,
}

impl Link {
    pub fn new() -> Self {
        Self {
            channel: None,
            control: None,
            attempt: None,
            mailbox: Mailbox::default(),
            landing: Landing::default(),
            counts: Counts::default(),
            fate: None,
            fault: None,
            ending_since: None,
            is_undialled: false,
            is_active: false,
            awaits_heard: false,
            awaits_answer: false,
            attend_until: None,
        }
    }

    /// The peer's fate, once nothing more will come from it.
    pub fn lost(&self) -> Option<&Fate> {
        self.fate.as_ref().filter(|_| self.channel.is_none())
    }

    /// If so, nothing can have come from the peer.
    pub fn is_unanswered(&self) -> bool {
        self.is_undialled || self.attempt.as_ref().is_some_and(Attempt::is_unanswered)
    }

    /// The most bytes in a note, once the link is open.
    pub fn note_limit(&self) -> Option<usize> {
        self.channel.as_ref().map(|channel| channel.note_limit())
    }

    /// Returns whether it went, which it does unless the channel is not there yet or no longer.
    pub fn note(&mut self, key: Key, parts: &[&[u8]]) -> bool {
        self.fate.is_none() && self.with_channel(|channel| channel.note(key, parts))
    }

    /// # Safety
    /// As for [`Channel::put`].
    pub unsafe fn put(&mut self, key: Key, source: Memory) {
        self.mailbox.sending.insert(key);
        // SAFETY: the caller's promise.
        self.with_channel(|channel| unsafe { channel.put(key, source) });
    }

    /// # Safety
    /// As for [`Channel::offer`].
    pub unsafe fn offer(&mut self, key: Key, target: Memory) {
        self.mailbox.offered.insert(key);
        // SAFETY: the caller's promise.
        self.with_channel(|channel| unsafe { channel.offer(key, target) });
    }

    pub fn tell(&mut self, message: &Message) {
        self.control.iter_mut().for_each(|control| control.send(message));
    }

    pub fn is_delivered(&self) -> bool {
        self.channel.as_ref().is_none_or(|channel| channel.is_delivered())
    }

    /// Whether it must be polled although no call waits for it.
    pub fn has_work(&mut self) -> bool {
        self.attend_until.take_if(|until| *until < Instant::now());
        let is_busy = !(self.mailbox.is_idle() && self.landing.is_idle() && self.is_delivered());
        self.channel.is_some() && (is_busy || self.attend_until.is_some()) || self.ending_since.is_some()
    }

    /// The control socket has ended, or said why it will.
    pub fn part(&mut self, fate: Fate) {
        if matches!(fate, Fate::Silent | Fate::Unreachable(_)) {
            self.channel = None;
        }
        if let (Some(channel), Fate::Ended | Fate::Reset | Fate::Vanished) = (&mut self.channel, &fate) {
            channel.hang_up();
        }
        self.ending_since = self.channel.is_some().then(Instant::now);
        self.fate.get_or_insert(fate);
    }

    /// Returns whether anything happened.
    pub fn poll(&mut self, home: &Home, peer: usize) -> bool {
        let Self { channel: Some(channel), mailbox, landing, .. } = self else {
            let is_unexplained = self.ending_since.take_if(|since| since.elapsed() > TIME_TO_EXPLAIN).is_some();
            if let Some(fault) = self.fault.as_ref().filter(|_| is_unexplained) {
                self.fate.get_or_insert(Fate::Unreachable(format!("on rank {}, {fault}", home.rank)));
            }
            return is_unexplained;
        };
        let reaches_device = |window: &Window| {
            window.parts[home.rank].is_registered_on_device && home.directory.route(home.rank, peer) == Route::Network
        };
        let outcome = channel.poll(mailbox).and_then(|has_moved| {
            Ok(landing.advance((&mut **channel, mailbox), &home.windows, reaches_device)? || has_moved)
        });
        match (outcome, &mut self.ending_since) {
            (Err(fault), _) => self.close(Some(fault)),
            (Ok(has_moved), None) => return has_moved,
            (Ok(true), Some(since)) => *since = Instant::now(),
            (Ok(false), Some(since)) if since.elapsed() < TIME_TO_SETTLE => return false,
            (Ok(false), Some(since)) if channel.has_more() && since.elapsed() < TIME_TO_DRAIN => return false,
            (Ok(false), Some(_)) => self.close(None),
        }
        true
    }

    pub fn prepare_sleep(&mut self, sleep: &mut Sleep) {
        if self.channel.is_some() && !self.with_channel(|channel| channel.prepare_sleep(sleep)) {
            sleep.at_most(Duration::ZERO);
        }
    }

    /// A fault closes the channel, and the waits for it then find the peer lost.
    fn with_channel(&mut self, action: impl FnOnce(&mut dyn Channel) -> Result<()>) -> bool {
        let Some(channel) = &mut self.channel else { return false };
        action(&mut **channel).map_err(|fault| self.close(Some(fault))).is_ok()
    }

    fn close(&mut self, fault: Option<Error>) {
        (self.channel, self.fault) = (None, fault);
        self.ending_since = self.fate.is_none().then(Instant::now);
    }
}
