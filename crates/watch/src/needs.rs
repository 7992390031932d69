//! From a wait to the calls that it is part of, and to what those need of their peers.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

use oxccl_core::Direction;
use oxccl_recorder::{Act, Deed, KEPT_CALLS, Place};
use serde::{Deserialize, Serialize};

use crate::Lookout;

/// What waits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Waiter {
    /// This thread, in the rank's current calls.
    Thread,
    /// This thread, in set-up or in the rank's last meeting. Other threads may use the rank meanwhile.
    Meeting,
    /// A stream, in a call that was queued earlier.
    Stream(Position),
    /// This thread, for a tagged message, whose peer must begin this many tagged calls in this direction with it. Other
    /// threads may use the rank meanwhile.
    Message(Direction, u64),
}

/// How far a GPU has come in a rank's calls.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Position {
    /// To the one after that which left this ticket.
    AfterTicket(u32),
    /// To the collective with this number.
    Collective(u64),
    /// To the send, receive or wait with this peer and number.
    With(Act, usize, u64),
    /// Nobody knows.
    Unknown,
}

/// What a wait's peers are reached by.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Medium {
    /// Nothing is ever under way between them.
    SharedMemory,
    /// Anything may be.
    Links,
}

/// What a peer must do for a call to end.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Need {
    pub of: Of,
    /// It is enough that the peer's thread makes the call. Otherwise its GPU must also come to it.
    pub is_on_host: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Of {
    /// Begin the one with this number.
    Collective(u64),
    Meeting(u64),
    Send(u64),
    Recv(u64),
    Signal(u8, u64),
    /// Receive anything, to make room in shared memory. If the waiter also receives, a send may be what it lacks. This
    /// one need is not a matter of counts: it holds only if the waiter still lacks the peer well after its answer.
    Room {
        or_send: bool,
    },
    /// Begin so many tagged sends, or else receives.
    Tagged {
        is_send: bool,
        number: u64,
    },
}

impl Need {
    pub const LEAST: Self = Self { of: Of::Collective(0), is_on_host: false };
}

/// Calls that were made together.
#[derive(Clone, Debug, Default)]
pub struct Batch {
    /// In the recorder.
    pub indexes: Range<u64>,
    pub deeds: Vec<Deed>,
    pub place: Option<Place>,
}

impl Batch {
    /// What they need of `peer`, which they lack. Over links, `receives` says how many of those a send needs.
    pub fn needs(&self, peer: usize, receives: Option<&dyn Fn(&Deed) -> u64>) -> Vec<Of> {
        let with_peer =
            |direction| self.deeds.iter().filter(move |deed| deed.peer == peer && deed.act == Act::Transfer(direction));
        match self.deeds.last() {
            Some(&Deed { act: Act::Collective(_), number, .. }) => vec![Of::Collective(number)],
            Some(&Deed { act: Act::Wait(signal), number, peer: from, .. }) if from == peer => {
                vec![Of::Signal(signal, number)]
            }
            _ => {
                let send = with_peer(Direction::Recv).next_back().map(|deed| Of::Send(deed.number));
                let mut sends = with_peer(Direction::Send);
                let recv = match receives {
                    Some(receives) => sends.map(receives).max().map(Of::Recv),
                    None => sends.next().map(|_| Of::Room { or_send: send.is_some() }),
                };
                send.into_iter().chain(recv).collect()
            }
        }
    }

    /// "recv #3", for a message that goes on to name `peer`.
    pub fn label(&self, peer: usize, of: Of) -> Option<String> {
        let direction = if matches!(of, Of::Send(_)) { Direction::Recv } else { Direction::Send };
        let deed = self.deeds.iter().rev().find(|deed| deed.peer == peer && deed.act == Act::Transfer(direction));
        deed.map(|deed| format!("{} #{}", deed.name(), deed.number))
    }
}

impl Lookout {
    /// The calls of `waiter`, if all are still kept.
    pub(crate) fn batch(&self, waiter: Waiter) -> Option<Batch> {
        let indexes = match waiter {
            _ if self.is_blind.load(Relaxed) => return None,
            Waiter::Meeting | Waiter::Message(..) => return None,
            Waiter::Thread => self.recorder.current(),
            Waiter::Stream(position) => self.locate(position)?,
        };
        let entries = indexes.clone().map(|index| self.recorder.deed(index)).collect::<Option<Vec<_>>>()?;
        let place = entries.last()?.1.filter(|_| waiter != Waiter::Thread);
        Some(Batch { indexes, deeds: entries.into_iter().map(|(deed, _)| deed).collect(), place })
    }

    /// The calls that are kept, with their indexes, the oldest first.
    pub(crate) fn history(&self) -> Vec<(u64, Deed, Option<Place>)> {
        let entry = |index| self.recorder.deed(index).map(|(deed, place)| (index, deed, place));
        let newest_first = (0..self.recorder.current().end).rev().take(KEPT_CALLS).map_while(entry);
        let mut history = Vec::from_iter(newest_first);
        history.reverse();
        history
    }

    fn locate(&self, position: Position) -> Option<Range<u64>> {
        let history = self.history();
        let is_there = |deed: &Deed, place: &Place| match position {
            Position::AfterTicket(ticket) => place.ticket.wrapping_sub(ticket).cast_signed() > 0,
            Position::Collective(number) => matches!(deed.act, Act::Collective(_)) && deed.number == number,
            Position::With(act, peer, number) => (deed.act, deed.peer, deed.number) == (act, peer, number),
            Position::Unknown => false,
        };
        let place = history.iter().find_map(|(_, deed, place)| place.filter(|place| is_there(deed, place)))?;
        let mut together = history.iter().filter(|it| it.2.is_some_and(|it| it.ticket == place.ticket)).map(|it| it.0);
        let first = together.next()?;
        // Otherwise the call may be an earlier one, which is no longer kept.
        (first == 0 || first > history[0].0).then(|| first..together.next_back().unwrap_or(first) + 1)
    }
}
