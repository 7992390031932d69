//! The GPU ranks of a cluster that map each other's memory, and how they meet.

use std::collections::HashMap;
use std::sync::Arc;

use oxccl_cluster::{Cluster, Directory};
use oxccl_core::{Error, ErrorKind, Health, MAX_LOCAL_RANKS, Result, Settings, ensure};
use oxccl_gpu::Site;
use oxccl_net::{Session, UniqueId, Watch};

use crate::Communicator;

pub struct Neighbours {
    pub cluster: Arc<Cluster>,
    /// In ascending order, this rank among them.
    pub ranks: Vec<usize>,
    id: UniqueId,
    meetings: u64,
    settings: Settings,
    health: Arc<Health>,
}

impl Neighbours {
    pub fn find(
        cluster: &Arc<Cluster>,
        comm: &Communicator,
        sites: &[Option<Site>],
        settings: &Settings,
    ) -> Result<Self> {
        let ranks = neighbours_of(comm.rank(), cluster.directory(), sites)?;
        let (id, health) = (comm.id.derive("neighbours", ranks[0] as u64), comm.health.clone());
        Ok(Self { cluster: cluster.clone(), ranks, id, meetings: 0, settings: settings.clone(), health })
    }

    /// Runs `business` in a session of their own, since files cannot pass over links. An error fails the communicator.
    pub fn meet<T>(
        &mut self,
        purpose: &'static str,
        outer: Option<Watch>,
        business: impl FnOnce(&mut Session) -> Result<T>,
    ) -> Result<T> {
        let (cluster, ranks, health) = (self.cluster.clone(), self.ranks.clone(), self.health.clone());
        let watch = move |missing: &[usize]| {
            let present = || cluster.check_presence(&Vec::from_iter(missing.iter().map(|&it| ranks[it])), purpose);
            let outcome = health.check().and_then(|()| outer.as_ref().map_or(Ok(()), |outer| outer(&[])));
            // The session passes this kind on as the cause of this rank's failure, which is not renumbered.
            let as_cause = |error| Error::new(ErrorKind::System, health.fail(error).message());
            outcome.and_then(|()| present()).map_err(as_cause)
        };
        self.meetings += 1;
        let id = self.id.derive("meeting", self.meetings).localized();
        let place = self.ranks.binary_search(&self.cluster.rank()).expect("a rank is its own neighbour");
        let session = Session::open(&id, place, self.ranks.len(), &self.settings, Arc::new(watch));
        let outcome = session.and_then(|session| session.named(purpose).conduct(business));
        outcome.map(|(value, _)| value).map_err(|error| self.health.fail(renumbered(&error, &self.ranks)))
    }
}

/// A session's error names ranks by their places in it, up to the colon after which it quotes a cause.
fn renumbered(error: &Error, ranks: &[usize]) -> Error {
    let (story, cause) = error.message().split_at(error.message().find(": ").unwrap_or(error.message().len()));
    let renumber = |(nth, text): (usize, &str)| {
        let (digits, rest) = text.split_at(text.find(|it: char| !it.is_ascii_digit()).unwrap_or(text.len()));
        let rank = digits.parse().ok().and_then(|place: usize| ranks.get(place)).filter(|_| nth > 0);
        rank.map_or(text.to_owned(), |rank| format!("{rank}{rest}"))
    };
    Error::new(error.kind(), Vec::from_iter(story.split("rank ").enumerate().map(renumber)).join("rank ") + cause)
}

/// The GPU ranks of `rank`'s host that it can share memory with. Ranks in one context are always neighbours, since only
/// neighbours keep each other from deadlocking in the driver. If that contradicts the hosts, no others are.
fn neighbours_of(rank: usize, directory: &Directory, sites: &[Option<Site>]) -> Result<Vec<usize>> {
    let context = |rank: usize| Some((sites[rank]?, directory.neighbourhood(rank)));
    let by_host = |rank: usize| {
        let seat = directory.seat(rank);
        (seat.is_gpu && seat.shares_memory).then(|| (seat.host, directory.neighbourhood(rank)))
    };
    let mut hosts = HashMap::new();
    let hosts_fit = (0..sites.len()).all(|rank| *hosts.entry(context(rank)).or_insert(by_host(rank)) == by_host(rank));
    let is_neighbour = |other: &usize| match by_host(rank).filter(|_| hosts_fit) {
        Some(host) => by_host(*other) == Some(host),
        None => context(*other) == context(rank),
    };
    let ranks = Vec::from_iter((0..sites.len()).filter(is_neighbour));
    let count = ranks.len();
    ensure!(
        count <= MAX_LOCAL_RANKS,
        Unsupported,
        "{count} ranks share a GPU in one process, and {MAX_LOCAL_RANKS} can"
    );
    Ok(ranks)
}
