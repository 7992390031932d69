//! Reading the peers' notices: from shared memory on one host, and else by asking each.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use oxccl_cluster::{Cluster, Enquiry, Reply};
use oxccl_core::{Result, error};

use super::notice::Notice;
use crate::communicator::Company;

/// A wait looks again after this share of its time so far, within these bounds.
const PAUSE_SHARE: u32 = 8;
const SHORTEST_PAUSE: Duration = Duration::from_micros(200);
const LONGEST_PAUSE: Duration = Duration::from_millis(50);
/// The leader asks all and is asked by all. So with more peers than this, each adds to the time between enquiries.
const FEW_PEERS: usize = 8;
const PAUSE_PER_PEER: Duration = Duration::from_millis(2);
/// Among many, the others also rest in proportion to the time that the leader took to answer, up to this.
const LONGEST_REST: Duration = Duration::from_secs(1);
/// Peers that are not urgent are asked in turn, one in this time. Among many, all but the leader take longer.
const ROUND_STEP: Duration = Duration::from_millis(25);
/// Each enquiry takes a descriptor, so only this many run at once. One to a stopped peer soon ceases to count.
const ENQUIRIES: usize = 16;
const SLOW_ENQUIRY: Duration = Duration::from_millis(500);

/// One look at a peer.
pub struct Sighting {
    pub peer: usize,
    /// On one host it outlasts the peer.
    pub notice: Option<Notice>,
    /// Why the peer is lost, as in "whose process has ended".
    pub fate: Option<String>,
}

pub struct Scout {
    company: Company,
    size: usize,
    start: Instant,
    enquiries: BTreeMap<usize, (Enquiry, Instant)>,
    /// When each peer was last asked.
    asked: BTreeMap<usize, Instant>,
    /// The last peer whose turn it was, and when the next one's comes.
    round: (usize, Instant),
    /// How long the leader's last answer took.
    round_trip: Duration,
}

impl Scout {
    pub fn new(company: Company, (rank, size): (usize, usize)) -> Self {
        let (start, enquiries, asked) = (Instant::now(), BTreeMap::new(), BTreeMap::new());
        Self { company, size, start, enquiries, asked, round: (rank, start + ROUND_STEP), round_trip: Duration::ZERO }
    }

    /// Whether a peer's notice can be read only while the peer lives.
    pub fn needs_peers(&self) -> bool {
        matches!(self.company, Company::Cluster(_))
    }

    /// What has been seen of `peers` since the last look, without waiting. Those that are `urgent` are seen often.
    /// Both are in ascending order.
    pub fn look(&mut self, peers: &[usize], urgent: &[usize]) -> Result<Vec<Sighting>> {
        match self.company.clone() {
            Company::Host(roster) => {
                let see = |&peer: &usize| {
                    // In this order: what a rank posted before its end counts.
                    let fate = roster.end_of(peer).map(str::to_owned);
                    sighting((peer, self.size), Some(&roster.notice_of(peer)), fate)
                };
                peers.iter().map(see).collect()
            }
            Company::Cluster(cluster) => self.ask(&cluster, peers, urgent).and_then(|()| self.hear(&cluster, peers)),
        }
    }

    /// Waits until another look is worth its cost.
    pub fn pause(&self) -> Result<()> {
        oxccl_net::Enquiry::await_any(self.enquiries.values().map(|it| it.0.as_ref()), self.pause_length())
    }

    /// A new look at each of `peers` that answers within `limit`.
    pub fn survey(&mut self, peers: &[usize], limit: Duration) -> Result<Vec<Sighting>> {
        (self.start, self.enquiries, self.asked) = (Instant::now(), BTreeMap::new(), BTreeMap::new());
        let (mut unseen, mut sightings) = (peers.to_vec(), Vec::new());
        loop {
            let new = self.look(&unseen, &unseen)?;
            unseen.retain(|&peer| new.iter().all(|sighting| sighting.peer != peer));
            sightings.extend(new);
            if unseen.is_empty() || self.start.elapsed() >= limit {
                sightings.sort_by_key(|sighting| sighting.peer);
                return Ok(sightings);
            }
            self.pause()?;
        }
    }

    fn pause_length(&self) -> Duration {
        (self.start.elapsed() / PAUSE_SHARE).clamp(SHORTEST_PAUSE, LONGEST_PAUSE)
    }

    fn ask(&mut self, cluster: &Cluster, peers: &[usize], urgent: &[usize]) -> Result<()> {
        let crowding = PAUSE_PER_PEER * peers.len().saturating_sub(FEW_PEERS) as u32;
        let leads = peers.first().is_none_or(|&first| cluster.rank() < first);
        let rest = (self.round_trip * (peers.len() / FEW_PEERS) as u32).min(LONGEST_REST);
        let lag = if leads || rest.is_zero() { Duration::ZERO } else { self.round_trip.min(LONGEST_REST) + rest };
        let (now, pause) = (Instant::now(), self.pause_length() + crowding + lag);
        let step = if leads { ROUND_STEP } else { ROUND_STEP + 2 * crowding + lag };
        let is_due = |peer: &usize| self.asked.get(peer).is_none_or(|&asked| now - asked >= pause);
        let mut due = Vec::from_iter(urgent.iter().copied().filter(is_due));
        due.sort_by_key(|peer| self.asked.get(peer).copied());
        due.extend(self.heirs(cluster, peers));
        while now >= self.round.1 && !peers.is_empty() {
            let next = peers[peers.partition_point(|&peer| peer <= self.round.0) % peers.len()];
            self.round = (next, self.round.1.max(now - LONGEST_PAUSE) + step);
            due.insert(0, next);
        }
        let mut recent = self.enquiries.values().filter(|(_, start)| now - *start < SLOW_ENQUIRY).count();
        for peer in due {
            if recent < ENQUIRIES && !self.enquiries.contains_key(&peer) {
                self.enquiries.insert(peer, (cluster.enquire(peer)?, now));
                self.asked.insert(peer, now);
                recent += 1;
            }
        }
        Ok(())
    }

    /// While the lowest peer does not connect, those that may be lost with it or lead after it are asked once. So the
    /// ranks of a silent host do not cost a timeout each.
    fn heirs(&self, cluster: &Cluster, peers: &[usize]) -> Vec<usize> {
        let stalled =
            |peer| self.enquiries.get(peer).filter(|it| it.0.as_ref().unconnected_for() >= Some(SLOW_ENQUIRY));
        let Some((_, since)) = peers.first().and_then(stalled) else { return Vec::new() };
        let next = peers.iter().take_while(|peer| stalled(peer).is_some()).count() + ENQUIRIES;
        let topology = cluster.directory().topology();
        let neighbours =
            topology.members(topology.host_of(peers[0])).iter().filter(|it| peers.binary_search(it).is_ok());
        let is_unasked = |peer: &usize| self.asked.get(peer).is_none_or(|asked| asked < since);
        peers.iter().take(next).chain(neighbours).copied().filter(is_unasked).collect()
    }

    fn hear(&mut self, cluster: &Cluster, peers: &[usize]) -> Result<Vec<Sighting>> {
        self.enquiries.retain(|peer, _| peers.binary_search(peer).is_ok());
        let mut sightings = Vec::new();
        for (&peer, (enquiry, start)) in &mut self.enquiries {
            let reply = cluster.advance(enquiry)?;
            if peer == peers[0] && matches!(reply, Some(Reply::Notice(_))) {
                self.round_trip = start.elapsed();
            }
            match reply {
                Some(Reply::Notice(bytes)) => sightings.push(sighting((peer, self.size), Some(&bytes), None)?),
                Some(Reply::Gone(fate)) => sightings.push(sighting((peer, self.size), None, Some(fate))?),
                None => {}
            }
        }
        sightings.iter().for_each(|sighting| _ = self.enquiries.remove(&sighting.peer));
        Ok(sightings)
    }
}

fn sighting((peer, size): (usize, usize), notice: Option<&[u8]>, fate: Option<String>) -> Result<Sighting> {
    let read = |bytes| Notice::read(bytes, size).ok_or_else(|| error!(Remote, "rank {peer} posted a garbled notice"));
    let notice = notice.map(read).transpose()?;
    let has_aborted = notice.as_ref().is_some_and(|notice| notice.has_aborted);
    Ok(Sighting { peer, notice, fate: has_aborted.then(|| "which aborted its communicator".to_owned()).or(fate) })
}
