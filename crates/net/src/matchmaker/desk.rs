//! What the matchmaker remembers and answers. It does no I/O.

use std::collections::{HashMap, VecDeque};

use oxccl_core::{Error, ErrorKind};
use serde::{Deserialize, Serialize};

use crate::Contact;
use crate::children::parent_of;
use crate::excuse::{Excuse, MAX_EXCUSES};

/// How many set-ups that are over it can still tell a latecomer of.
const REMEMBERED: usize = 4096;

/// Names one set-up, and tells nothing of its id's secret.
pub type Topic = [u8; 16];
/// Names one hub's connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Visitor {
    pub number: u64,
    /// It came through the Unix socket.
    pub is_near: bool,
}

/// Like the answers, these change only with the id's version.
#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    /// From the matchmaker's own host, which opens no TCP port unless another host comes.
    Watch {
        rank: usize,
    },
    CheckIn {
        rank: usize,
        contact: Contact,
    },
    /// The hub has a parent, or all ranks have come.
    Leave,
    Fail(Error),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Answer {
    OthersHaveCome,
    First,
    Parent { rank: usize, contact: Contact },
    Failed(Error),
    Over,
    Excused(Excuse),
}

#[derive(Default)]
pub struct Desk {
    /// Whether a topic starts afresh once it is over.
    topics_recur: bool,
    meetings: HashMap<Topic, Meeting>,
    watchers: HashMap<Topic, Visitor>,
    /// The latest last.
    endings: VecDeque<Ending>,
    excuses: VecDeque<(Topic, Excuse)>,
}

struct Meeting {
    top: Visitor,
    /// In the order in which they came.
    hubs: Vec<(usize, Contact)>,
}

struct Ending {
    topic: Topic,
    answer: Answer,
    /// If it took place on this host alone, and succeeded or ran out of time, the id may be used here again, as it
    /// could with no matchmaker.
    is_final: bool,
}

impl Desk {
    pub fn new(topics_recur: bool) -> Self {
        Self { topics_recur, ..Self::default() }
    }

    /// Gives what to tell whom.
    pub fn hear(&mut self, visitor: Visitor, topic: Topic, request: Request) -> Vec<(Visitor, Answer)> {
        let ending = self.endings.iter().rfind(|ending| ending.topic == topic);
        match (request, ending) {
            (Request::Watch { .. }, Some(ending)) if ending.is_final => vec![(visitor, ending.answer.clone())],
            (Request::Watch { .. }, _) if self.meetings.contains_key(&topic) => vec![(visitor, Answer::OthersHaveCome)],
            (Request::Watch { .. }, _) => {
                self.watchers.insert(topic, visitor);
                self.excuses_for(visitor, topic).collect()
            }
            (Request::CheckIn { .. }, Some(ending)) => vec![(visitor, ending.answer.clone())],
            (Request::CheckIn { rank, contact }, None) => self.check_in(visitor, topic, (rank, contact)),
            (Request::Leave, _) => self.leave(visitor, topic, Answer::Over),
            (Request::Fail(error), _) => self.leave(visitor, topic, Answer::Failed(error)),
        }
    }

    /// Keeps it for the first hub, and tells that if it has come.
    pub fn excuse(&mut self, topic: Topic, excuse: Excuse) -> Option<(Visitor, Answer)> {
        let kept = || self.excuses.iter().filter(|it| it.0 == topic);
        if kept().count() == MAX_EXCUSES || kept().any(|it| it.1 == excuse) {
            return None;
        }
        self.excuses.drain(..self.excuses.len().saturating_sub(REMEMBERED - 1));
        self.excuses.push_back((topic, excuse.clone()));
        let top = self.meetings.get(&topic).map(|meeting| meeting.top).or(self.watchers.get(&topic).copied());
        top.map(|top| (top, Answer::Excused(excuse)))
    }

    fn excuses_for(&self, visitor: Visitor, topic: Topic) -> impl Iterator<Item = (Visitor, Answer)> {
        self.excuses.iter().filter(move |it| it.0 == topic).map(move |it| (visitor, Answer::Excused(it.1.clone())))
    }

    fn check_in(&mut self, visitor: Visitor, topic: Topic, hub: (usize, Contact)) -> Vec<(Visitor, Answer)> {
        let hubs = &mut self.meetings.entry(topic).or_insert(Meeting { top: visitor, hubs: Vec::new() }).hubs;
        let parent = parent_of(hubs.len()).map(|parent| hubs[parent].clone());
        hubs.push(hub);
        let answer = parent.map_or(Answer::First, |(rank, contact)| Answer::Parent { rank, contact });
        let watcher = self.watchers.remove(&topic).map(|watcher| (watcher, Answer::OthersHaveCome));
        let is_first = answer == Answer::First;
        let excuses = is_first.then(|| self.excuses_for(visitor, topic)).into_iter().flatten();
        watcher.into_iter().chain([(visitor, answer)]).chain(excuses).collect()
    }

    fn leave(&mut self, visitor: Visitor, topic: Topic, answer: Answer) -> Vec<(Visitor, Answer)> {
        let was_watching = self.watchers.get(&topic) == Some(&visitor);
        let has_failed = answer != Answer::Over;
        match self.meetings.get(&topic).map(|meeting| meeting.top) {
            Some(top) if top != visitor => return has_failed.then_some((top, answer)).into_iter().collect(),
            None if !was_watching && !has_failed => return Vec::new(),
            _ => {}
        }
        let had_other_hosts = self.meetings.remove(&topic).is_some() || !visitor.is_near;
        let is_final = had_other_hosts || matches!(&answer, Answer::Failed(it) if it.kind() != ErrorKind::Timeout);
        self.excuses.retain(|excuse| excuse.0 != topic);
        let watcher = self.watchers.remove(&topic).filter(|_| !was_watching).map(|watcher| (watcher, answer.clone()));
        // The first cause stands.
        if !self.topics_recur && self.endings.iter().all(|ending| ending.topic != topic) {
            self.endings.drain(..self.endings.len().saturating_sub(REMEMBERED - 1));
            self.endings.push_back(Ending { topic, answer, is_final });
        }
        watcher.into_iter().collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::children::FAN_OUT;

    #[test]
    fn a_million_ranks_on_hosts_of_eight_make_a_shallow_tree() {
        let (mut desk, contact) = (Desk::new(false), Contact::near([0; 8]));
        let (mut depths, mut children) = (Vec::new(), vec![0; 1 << 17]);
        for host in 0..children.len() {
            let request = Request::CheckIn { rank: 8 * host, contact: contact.clone() };
            depths.push(match desk.hear(Visitor { number: host as u64, is_near: false }, [0; 16], request)[..] {
                [(_, Answer::First)] if host == 0 => 0,
                [(_, Answer::Parent { rank, .. })] => {
                    children[rank / 8] += 1;
                    depths[rank / 8] + 1
                }
                ref answers => panic!("{answers:?}"),
            });
        }
        assert_eq!((depths.iter().max(), children.iter().max()), (Some(&5), Some(&FAN_OUT)));
    }

    #[test]
    fn what_is_over_takes_bounded_memory() {
        let (mut desk, visitor) = (Desk::new(false), Visitor { number: 0, is_near: true });
        for number in 0..REMEMBERED as u128 + 10 {
            desk.hear(visitor, number.to_le_bytes(), Request::Watch { rank: 0 });
            desk.hear(visitor, number.to_le_bytes(), Request::Leave);
        }
        assert_eq!((desk.endings.len(), desk.watchers.len(), desk.meetings.len()), (REMEMBERED, 0, 0));
    }
}
