//! How a rank that cannot come to set-up tells those that would wait for it.
//!
//! Its call must return soon, its process may then exit, and it may also mend the fault and come after all. So it
//! takes no place in the tree. A *courier* thread leaves an *excuse* with the hub and with the matchmaker, and the top
//! of the tree fails set-up if the rank stays away. A second try retracts the excuse.

mod courier;

use std::collections::HashSet;
use std::mem;
use std::time::{Duration, Instant};

use oxccl_core::{Result, error};
use serde::{Deserialize, Serialize};

pub use self::courier::{excuse, retract};
use crate::message::{Message, Missing};
use crate::tree::GRACE_AFTER_REFUSAL;

/// No greeting starts like this.
const MARK: [u8; 12] = [0xff; 12];
/// So that an excuse fits a label, behind a topic.
const MAX_CAUSE_BYTES: usize = 200;
/// The most that are kept for one set-up.
pub const MAX_EXCUSES: usize = 64;
/// The time for a second try, if nobody else is missing.
const GRACE: Duration = Duration::from_millis(500);

/// Why a rank does not come. It travels as a connection's label.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Excuse {
    token: u64,
    /// `None` if the rank's number is what is wrong.
    rank: Option<usize>,
    /// Of the set-up that it is for, since an id may recur. `None` if that may be what is wrong.
    size: Option<usize>,
    cause: String,
}

impl Excuse {
    pub fn new(token: u64, (rank, size): (Option<usize>, Option<usize>), cause: &str) -> Self {
        let end = (0..=MAX_CAUSE_BYTES).rfind(|&end| cause.is_char_boundary(end)).unwrap_or(0);
        Self { token, rank, size, cause: format!("{}{}", &cause[..end], if end < cause.len() { "..." } else { "" }) }
    }

    pub fn to_label(&self) -> Vec<u8> {
        postcard::to_extend(self, MARK.to_vec()).expect("an excuse is plain data")
    }

    pub fn from_label(label: &[u8]) -> Option<Self> {
        postcard::from_bytes(label.strip_prefix(&MARK)?).ok()
    }
}

/// Those that a rank has heard of, and not yet passed up.
#[derive(Debug, Default)]
pub struct Excuses {
    heard: Vec<(Instant, Excuse)>,
    retracted: HashSet<u64>,
}

impl Excuses {
    pub fn hear(&mut self, excuse: Excuse) {
        let is_news = !self.retracted.contains(&excuse.token) && self.heard.iter().all(|it| it.1 != excuse);
        if is_news && self.heard.len() < MAX_EXCUSES {
            self.heard.push((Instant::now(), excuse));
        }
    }

    pub fn retract(&mut self, tokens: Vec<u64>) {
        self.retracted.extend(tokens);
        self.heard.retain(|(_, excuse)| !self.retracted.contains(&excuse.token));
    }

    /// Gives them up, for the parent.
    pub fn take(&mut self) -> impl Iterator<Item = Message> + use<> {
        let Self { heard, retracted } = mem::take(self);
        let retraction = (!retracted.is_empty()).then(|| Message::Retracted(retracted.into_iter().collect()));
        retraction.into_iter().chain(heard.into_iter().map(|(_, excuse)| Message::Excused(excuse)))
    }

    /// At the top: fails once it is no use to wait for the `absent`, which are in ascending order. Those of them that
    /// have no excuse get a while to come, since they may not hear of the failure afterwards.
    pub fn judge(&self, absent: &[usize], size: usize) -> Result<()> {
        let stands = |it: &&(_, Excuse)| it.1.rank.is_none_or(|rank| absent.binary_search(&rank).is_ok());
        let standing = || self.heard.iter().filter(|it| it.1.size.is_none_or(|theirs| theirs == size)).filter(stands);
        let Some((since, Excuse { rank, cause, .. })) = standing().min_by_key(|it| it.1.rank.is_none()) else {
            return Ok(());
        };
        let are_excused = absent.iter().all(|&rank| standing().any(|it| it.1.rank == Some(rank)));
        if absent.is_empty() || since.elapsed() < if are_excused { GRACE } else { GRACE_AFTER_REFUSAL } {
            return Ok(());
        }
        Err(match rank {
            Some(rank) => error!(Remote, "rank {rank} failed during set-up: {cause}"),
            None => error!(Remote, "{} did not come, and a rank failed during set-up: {cause}", Missing::new(absent)),
        })
    }
}
