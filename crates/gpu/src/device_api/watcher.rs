//! The host's side of `include/nccl_device/wait.h`: it turns what an application's waiting kernels report into warnings
//! and errors.

use std::collections::HashMap;
use std::fmt;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::{Duration, Instant};

use oxccl_core::{Error, Patience, Result, error};
use oxccl_node::{RankSet, Roster};

use crate::layout::Watch;

/// `Awaited::Kind`, from 1.
const KINDS: [&str; 7] = [
    "LSA barrier",
    "LL all-to-all block",
    "GIN barrier",
    "GIN signal",
    "GIN signal at offset",
    "GIN counter",
    "GIN flush",
];
/// For the first kinds, a peer's own stores end the wait. The next ones are ended by a peer through GIN's proxy, and
/// the last by that alone, which notices for itself if it lacks a peer.
const LSA_KINDS: u8 = 2;
const GIN_WINDOW_SIGNAL: u8 = 5;
const GIN_PROXY: u8 = 7;
/// The waits of a [`Narrator`]'s kernels, for a peer's stores and for its puts. As a misuse, the first has facts, and
/// the second says that a kernel holds its stream.
const PEER_STORES: u8 = 8;
const PEER_PUTS: u8 = 9;

/// Words for what the kernels of another of this project's crates report.
#[derive(Debug)]
pub struct Narrator {
    /// The call that a wait's index stands for.
    pub call: fn(u32) -> &'static str,
    /// The error that a rank's four facts stand for.
    pub fault: fn(usize, [u64; 4]) -> Error,
}

/// It is set before any such kernel runs.
pub static NARRATOR: OnceLock<Narrator> = OnceLock::new();

/// After this long with no report of a late rank, the next one is news again.
const QUIET: Duration = Duration::from_secs(1);

/// What GIN's proxies know of ranks that have gone.
pub trait GinLosses: Send + Sync {
    /// The error of a `call` that lacks `peer`, or any rank, once that has gone and all that it sent is in device
    /// memory. The answer takes a moment, so ask again while it matters.
    fn loss(&self, peer: Option<usize>, call: &str) -> Option<Error>;
}

impl fmt::Debug for dyn GinLosses {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("GinLosses")
    }
}

pub struct Watcher {
    start: Instant,
    /// The first time on the clock that was shown after each rank of the roster had gone.
    gone_at: Vec<Option<u32>>,
    /// The same for the losses that GIN has told of.
    lost_at: HashMap<Option<usize>, u32>,
    patience: Patience,
    last_late: Instant,
}

/// What a waiting thread last said.
struct Report {
    kind: u8,
    index: u32,
    peer: Option<usize>,
    /// Times on the clock. After `at`, the thread still lacked what it waits for.
    since: u32,
    at: u32,
}

impl Watch {
    /// Ends all waits, for good.
    pub fn stop(&self) {
        self.clock.fetch_or(1 << 32, Relaxed);
    }

    /// Also ends a [`Narrator`]'s kernel that holds its stream after a failure.
    pub fn release(&self) {
        self.clock.fetch_or(3 << 32, Relaxed);
    }

    /// The call of such a kernel.
    pub fn holder(&self) -> Option<&'static str> {
        let misuse = self.misuse.load(Relaxed);
        NARRATOR.get().filter(|_| misuse as u8 == PEER_PUTS).map(|narrator| (narrator.call)((misuse >> 32) as u32))
    }
}

impl Watcher {
    pub fn new(roster: &Roster) -> Self {
        let (start, patience) = (Instant::now(), Patience::new(roster.settings()));
        Self { start, gone_at: vec![None; roster.size()], lost_at: HashMap::new(), patience, last_late: start }
    }

    pub fn look(&mut self, watch: &Watch, roster: &Roster, gin: Option<&dyn GinLosses>) -> Result<()> {
        let now = (self.start.elapsed().as_millis() as u32).max(1);
        for peer in roster.peers().filter(|&peer| roster.is_gone(peer)) {
            // A thread may have read this same millisecond at the last look.
            self.gone_at[peer].get_or_insert(now.wrapping_add(1));
        }
        // Release: pairs with the acquire in `Waiter::goes_on`, so that its next poll sees all that those ranks did.
        let _ = watch.clock.fetch_update(Release, Relaxed, |old| Some(old >> 32 << 32 | u64::from(now)));

        // Acquire: pairs with the kernel's release, for the facts.
        let misuse = watch.misuse.load(Acquire);
        if let (PEER_STORES, Some(narrator)) = (misuse as u8, NARRATOR.get()) {
            return Err((narrator.fault)(roster.number(), watch.facts.each_ref().map(|fact| fact.load(Relaxed))));
        }
        if misuse != 0 {
            let (thing, index, count) = (name(misuse as u8), misuse >> 32, misuse as u32 >> 8);
            let rank = roster.number();
            let misuse = match misuse as u8 {
                GIN_PROXY => "GIN, but its device communicator has none: set ginConnectionType".to_owned(),
                GIN_WINDOW_SIGNAL => format!("a {thing} {index}, which is not an aligned word of its window"),
                _ => {
                    format!("{thing} {index}, but its device communicator has {count}: ask ncclDevCommCreate for more")
                }
            };
            return Err(error!(InvalidUsage, "a kernel of rank {rank} used {misuse}"));
        }
        // Reads first, since swaps at every look would be most of an idle rank's work.
        let written = watch.reports.iter().filter(|words| words.iter().any(|word| word.load(Relaxed) != 0));
        let reports = written.filter_map(|words| Report::read(words.each_ref().map(|word| word.swap(0, Relaxed))));
        let reports = Vec::from_iter(reports);
        let lsa_size = watch.lsa_size.load(Relaxed).max(1) as usize;
        reports.iter().try_for_each(|report| self.check_presence(report, roster, lsa_size))?;
        if let Some(gin) = gin {
            reports.iter().try_for_each(|report| self.check_gin(report, gin, now))?;
        }

        let waited = |report: &Report| Duration::from_millis(now.wrapping_sub(report.since).into());
        match reports.iter().max_by_key(|report| waited(report)).filter(|it| !self.patience.lasts(waited(it))) {
            Some(late) => {
                self.last_late = Instant::now();
                let whom = late.peer.map_or_else(String::new, |peer| format!("rank {peer} in "));
                self.patience.check(roster.number(), waited(late), || whom.clone() + &late.label())
            }
            None => {
                if self.last_late.elapsed() > QUIET {
                    self.patience = Patience::new(roster.settings());
                }
                Ok(())
            }
        }
    }

    /// A peer may do its part and then exit, so only a wait that has outlasted it counts.
    fn check_presence(&self, report: &Report, roster: &Roster, lsa_size: usize) -> Result<()> {
        let is_teammate = |peer| roster.number_of(peer) / lsa_size == roster.number() / lsa_size;
        let is_needed = |peer| report.peer.map_or(is_teammate(peer), |number| roster.number_of(peer) == number);
        let had_gone = |peer: usize| self.gone_at[peer].is_some_and(|time| report.at.wrapping_sub(time) as i32 >= 0);
        let mut gone = RankSet::from_iter(roster.peers().filter(|&peer| is_needed(peer) && had_gone(peer)));
        // A wait that cannot name its peer may well have no need of one that has finished and left, while others stay.
        if report.peer.is_none() && gone.count() + 1 < lsa_size {
            gone = gone.such_that(|peer| !roster.has_left(peer));
        }
        let needs_stores = report.kind <= LSA_KINDS || report.kind == PEER_STORES;
        if gone.is_empty() || !needs_stores { Ok(()) } else { Err(roster.loss(gone, &report.label())) }
    }

    /// The same for a wait that needs a peer through GIN.
    fn check_gin(&mut self, report: &Report, gin: &dyn GinLosses, now: u32) -> Result<()> {
        if !(LSA_KINDS + 1..=GIN_WINDOW_SIGNAL).contains(&report.kind) && report.kind != PEER_PUTS {
            return Ok(());
        }
        let Some(error) = gin.loss(report.peer, &report.label()) else {
            return Ok(_ = self.lost_at.remove(&report.peer));
        };
        let time = *self.lost_at.entry(report.peer).or_insert(now.wrapping_add(1));
        if report.at.wrapping_sub(time) as i32 >= 0 { Err(error) } else { Ok(()) }
    }
}

impl Report {
    /// Both words are new, unless a look came between them.
    fn read([first, second]: [u64; 2]) -> Option<Self> {
        (first != 0 && second != 0).then(|| Self {
            kind: first as u8,
            index: second as u32,
            peer: (first as u32 as usize >> 8).checked_sub(1),
            since: (second >> 32) as u32,
            at: (first >> 32) as u32,
        })
    }

    fn label(&self) -> String {
        if let (PEER_STORES | PEER_PUTS, Some(narrator)) = (self.kind, NARRATOR.get()) {
            return (narrator.call)(self.index).to_owned();
        }
        let index = if self.kind == GIN_PROXY { String::new() } else { format!(" {}", self.index) };
        format!("a kernel's {}{index}", name(self.kind))
    }
}

fn name(kind: u8) -> &'static str {
    KINDS.get(usize::from(kind).wrapping_sub(1)).unwrap_or(&"wait")
}
