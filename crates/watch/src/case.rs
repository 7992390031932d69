//! What one wait has asked and heard, and its verdict.

use std::collections::BTreeMap;
use std::mem;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use oxccl_core::{Direction, Error, error, name_ranks};
use oxccl_recorder::{Act, Counter, Deed, Waiting};

use crate::census::{ThreadId, this_thread};
use crate::fact::{self, CallId, Cycle, Fact, Reason};
use crate::letter::{Question, Reply, Trail};
use crate::needs::{Batch, Medium, Need, Of, Waiter};
use crate::process::Sitter;
use crate::{Lookout, Needs, Sight};

/// No more peers are asked, or passed on as late.
const MOST_PEERS: usize = 64;
/// Word of a late rank that has since come can go round among those that wait. It dies out after this many steps.
const MOST_HOPS: u8 = 64;
/// A peer that has not answered for this long has stopped, or has stopped waiting.
const HEARSAY_LASTS: Duration = Duration::from_millis(600);
/// A kernel's report that it lacks a peer may be a little old, so [`Of::Room`] takes this many after the answer.
const SIGHTINGS: u32 = 5;
const SHORT_TIMEOUT: Duration = Duration::from_secs(10);

pub struct Case {
    pub serial: u64,
    pub medium: Medium,
    waiter: Waiter,
    thread: ThreadId,
    /// Both are known once it has waited long enough to ask.
    call: Option<CallId>,
    batch: Batch,
    seen: Option<Seen>,
    inquiries: BTreeMap<(usize, Need), Inquiry>,
    has_news: bool,
    facts: Arc<[Fact]>,
    suspicion: Option<String>,
}

/// The last look.
struct Seen {
    at: Instant,
    label: String,
    missing: Vec<usize>,
    waited: Duration,
    needs: Needs,
}

#[derive(Default)]
struct Inquiry {
    reply: Option<(Arc<Reply>, Instant)>,
    /// The looks since the peer last changed its reasons.
    sightings: u32,
}

impl Case {
    pub fn new(serial: u64, waiter: Waiter, medium: Medium) -> Self {
        let (thread, (call, batch, seen, inquiries, has_news, facts, suspicion)) = (this_thread(), Default::default());
        Self { serial, medium, waiter, thread, call, batch, seen, inquiries, has_news, facts, suspicion }
    }

    pub fn observe(&mut self, lookout: &Lookout, sight: &Sight) {
        let unseen = self.seen.as_ref().map_or(sight.waited, |seen| seen.at.elapsed());
        let (label, missing) = (sight.call.clone(), sight.missing.to_vec());
        self.seen = Some(Seen { at: Instant::now(), label, missing, waited: sight.waited, needs: sight.needs });
        self.charge(lookout, unseen);
    }

    pub fn close(&self, lookout: &Lookout) {
        // Only a call's own thread ends its stall when the wait ends.
        self.seen.iter().filter(|_| self.waiter == Waiter::Thread).for_each(|it| self.charge(lookout, it.at.elapsed()));
    }

    /// Works out what to ask whom.
    pub fn inquire(&mut self, lookout: &Lookout, sight: &Sight) {
        if self.call.is_none() {
            let meeting = Deed::meeting("", lookout.counts.meetings());
            let (serial, batch) = match (self.waiter, lookout.batch(self.waiter)) {
                (Waiter::Meeting, _) => (meeting.number * 4, Batch { deeds: vec![meeting], ..Batch::default() }),
                (Waiter::Thread, Some(batch)) => (batch.indexes.start * 4 + 1, batch),
                (Waiter::Stream(_), Some(batch)) => (batch.indexes.start * 4 + 2, batch),
                (Waiter::Message(..), _) => (self.serial * 4 + 3, Batch::default()),
                (_, None) => return,
            };
            let communicator = lookout.fingerprint.load(Relaxed);
            (self.call, self.batch) = (Some(CallId { communicator, rank: lookout.rank, serial }), batch);
        }
        let peers = match (sight.needs, self.waiter, self.medium) {
            (Needs::Nobody, ..) => Vec::new(),
            // On one host, only one rank knows who is missing from a meeting.
            (_, Waiter::Meeting, Medium::SharedMemory) => {
                (0..lookout.counts.size()).filter(|&peer| peer != lookout.rank).take(MOST_PEERS).collect()
            }
            _ => sight.missing.iter().copied().take(MOST_PEERS).collect(),
        };
        let is_on_host = lookout.is_on_gpu() && self.waiter == Waiter::Thread;
        let mut earlier = mem::take(&mut self.inquiries);
        for peer in peers {
            let needs = match (self.waiter, self.common_call()) {
                (Waiter::Message(end, number), _) => vec![Of::Tagged { is_send: end == Direction::Send, number }],
                (_, Some(of)) => vec![of],
                (_, None) => self.batch.needs(peer, sight.receives),
            };
            for key in needs.into_iter().map(|of| (peer, Need { of, is_on_host })) {
                let mut inquiry = earlier.remove(&key).unwrap_or_default();
                inquiry.sightings = inquiry.sightings.saturating_add(1);
                self.has_news |= inquiry.sightings == SIGHTINGS;
                self.inquiries.insert(key, inquiry);
            }
        }
        self.has_news |= !earlier.is_empty();
    }

    pub fn questions(&self, timeout: Option<Duration>) -> impl Iterator<Item = (usize, Question)> {
        self.inquiries.keys().filter_map(move |&(peer, need)| {
            let seen = self.seen.as_ref()?;
            let label = self.batch.label(peer, need.of).unwrap_or_else(|| seen.label.clone());
            Some((peer, Question { call: self.call?, label, timeout, need, needs_all: seen.needs == Needs::Everyone }))
        })
    }

    pub fn hear(&mut self, peer: usize, reply: &Arc<Reply>) {
        let inquiry = self.inquiries.get_mut(&(peer, reply.need)).filter(|_| self.call == Some(reply.call));
        let Some(inquiry) = inquiry else { return };
        let earlier = inquiry.reply.replace((reply.clone(), Instant::now())).map(|(earlier, _)| earlier);
        let reasons = |reply: &Reply| Vec::from_iter(reply.facts.iter().filter(|it| it.call == reply.call).cloned());
        if earlier.as_deref().map(reasons) != Some(reasons(reply)) {
            inquiry.sightings = 0;
        }
        self.has_news |= earlier.is_none_or(|earlier| earlier.facts != reply.facts);
    }

    /// Draws the conclusions from what has been heard. Returns the cycle and the error of a deadlock.
    pub fn weigh(&mut self, timeout: Option<Duration>) -> Option<(Vec<Fact>, Error)> {
        let call = self.call.filter(|_| mem::take(&mut self.has_news))?;
        let is_ripe = |need: Need, it: &Inquiry| !matches!(need.of, Of::Room { .. }) || it.sightings >= SIGHTINGS;
        let replies = self.inquiries.iter().filter(|(key, it)| is_ripe(key.1, it)).flat_map(|(_, it)| &it.reply);
        self.facts = fact::leading_from(call, replies.flat_map(|it| &it.0.facts)).into_iter().cloned().collect();

        // A program may count on a short timeout, or on the shortest of several, to free its other calls.
        let is_patient = timeout.is_none_or(|timeout| timeout >= SHORT_TIMEOUT);
        let is_sure = |fact: &&Fact| fact.reason != Reason::SomeThreads && fact.timeout == timeout && is_patient;
        let proof = Cycle::holding(call, self.facts.iter().filter(is_sure));
        let suspicion = if proof.is_none() { Cycle::holding(call, self.facts.iter()) } else { None };
        self.suspicion = suspicion.map(|cycle| cycle.describe());
        let (cycle, label) = (proof?, &self.seen.as_ref()?.label);
        let is_part = cycle.0.iter().any(|fact| fact.call == call);
        let bystander = format!("; so {label} on rank {} can never end", call.rank);
        let error = error!(Mismatch, "deadlock: {}{}", cycle.describe(), if is_part { "" } else { &bystander });
        Some((cycle.0.into_iter().cloned().collect(), error))
    }

    pub fn sitter(&self) -> Option<Sitter> {
        Some(Sitter {
            call: self.call?,
            waiter: self.waiter,
            thread: self.thread,
            indexes: self.batch.indexes.clone(),
            place: self.batch.place,
            common_call: self.common_call(),
            missing: self.missing().to_vec(),
            late: self.follow(|reply| &reply.late),
            roots: self.follow(|reply| &reply.roots),
            facts: self.facts.clone(),
        })
    }

    /// With its age.
    pub fn waiting(&self) -> Option<(Duration, Waiting)> {
        let Seen { at, label, waited, .. } = self.seen.as_ref()?;
        let (call, peers, suspicion) = (label.clone(), self.culprits(), self.suspicion.clone());
        Some((*waited + at.elapsed(), Waiting { call, peers, since_ns: 0, suspicion }))
    }

    pub fn story(&self) -> String {
        let (culprits, label) = (self.culprits(), self.seen.as_ref().map_or("", |seen| &seen.label));
        let mut roots = self.follow(|reply| &reply.roots);
        roots.retain(|(rank, _)| !culprits.contains(rank));
        let remark = match &self.suspicion {
            Some(cycle) => format!(" (a deadlock, unless another thread or a timeout ends it: {cycle})"),
            None if roots.is_empty() => String::new(),
            None => format!(" (held up in turn by {})", name_ranks(roots.into_iter().map(|(rank, _)| rank))),
        };
        format!("{} in {label}{remark}", name_ranks(culprits))
    }

    fn common_call(&self) -> Option<Of> {
        let deed = self.batch.deeds.last()?;
        match deed.act {
            Act::Collective(_) => Some(Of::Collective(deed.number)),
            Act::Meeting(_) => Some(Of::Meeting(deed.number)),
            _ => None,
        }
    }

    /// Counts `time` against the peers that it waits for.
    fn charge(&self, lookout: &Lookout, time: Duration) {
        let count = |peer| lookout.recorder.count(peer, Counter::WaitedNanoseconds, time.as_nanos() as u64);
        self.culprits().into_iter().for_each(count);
    }

    /// The ranks that it lacks, or for those that wait in the same call, the ones that they do.
    fn culprits(&self) -> Vec<usize> {
        let (late, missing) = (self.follow(|reply| &reply.late), self.missing());
        if late.is_empty() || missing.len() > MOST_PEERS {
            missing.to_vec()
        } else {
            late.iter().map(|it| it.0).collect()
        }
    }

    /// The ranks that it lacks, with each that has lately given a `trail` replaced by that.
    fn follow(&self, trail: impl Fn(&Reply) -> &Option<Trail>) -> Trail {
        let mut all = Trail::new();
        for &peer in self.missing().iter().take(MOST_PEERS) {
            let replies =
                self.inquiries.range((peer, Need::LEAST)..(peer + 1, Need::LEAST)).flat_map(|(_, it)| &it.reply);
            match replies.filter(|(_, at)| at.elapsed() < HEARSAY_LASTS).find_map(|(reply, _)| trail(reply).as_ref()) {
                Some(theirs) => all.extend(theirs.iter().map(|&(rank, hops)| (rank, hops.saturating_add(1)))),
                None => all.push((peer, 0)),
            }
        }
        all.retain(|&(rank, hops)| hops < MOST_HOPS && self.call.is_none_or(|call| call.rank != rank));
        all.sort_unstable();
        all.dedup_by_key(|(rank, _)| *rank);
        all.truncate(MOST_PEERS);
        all
    }

    fn missing(&self) -> &[usize] {
        self.seen.as_ref().map_or(&[], |seen| &seen.missing)
    }
}
