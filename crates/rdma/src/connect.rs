//! Setting up the rails to a peer, in three swaps: ports, queue pairs, and that both are ready.

use std::time::Instant;

use oxccl_core::{Error, Result, ensure, error, log, refused};
use oxccl_transport::Wire;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::buffer::Buffer;
use crate::job::Ends;
use crate::place::{Directions, MAX_SEGMENTS, Place};
use crate::ports::{MAX_PORTS, PortAddress};
use crate::rails::{BELL, CONTROL_BYTES, Rail, Rails};
use crate::scheduler::Scheduler;
use crate::stream::{RECEIVES, RING_BYTES};
use crate::verbs::abi::QpAttributes;
use crate::verbs::{CompletionQueue, Endpoint, QueuePair};
use crate::{Rdma, lane};

const MAX_QUEUE_PAIRS: usize = 128;

#[derive(Serialize, Deserialize)]
pub struct Hello {
    ports: Vec<PortAddress>,
    queue_pairs: usize,
    /// The most in an offer.
    max_segments: usize,
}

#[derive(Serialize, Deserialize)]
pub struct Lanes {
    endpoints: Vec<Endpoint>,
    pub ring: Directions,
}

/// This end's part, before it knows the peer's queue pairs.
struct Half {
    queue_pairs: Vec<QueuePair>,
    rails: Vec<Rail>,
    paths: Vec<QpAttributes>,
    control: Buffer,
}

/// Returns the rails, and the most segments that both ends take in an offer.
pub fn connect(rdma: &Rdma, wire: &mut dyn Wire) -> Result<(Rails, usize)> {
    let own = Hello {
        ports: rdma.ports.iter().map(|port| port.address).collect(),
        queue_pairs: rdma.settings.queue_pairs,
        max_segments: if rdma.settings.is_multi_segment { MAX_SEGMENTS } else { 1 },
    };
    let peer: Hello = swap(wire, Ok(&own))?;

    let half = Half::new(rdma, &peer);
    let peer_lanes: Lanes = swap(wire, half.as_ref().map(Half::lanes).as_ref().map_err(|&error| error))?;

    let rails = half?.join(rdma, peer_lanes);
    swap::<()>(wire, rails.as_ref().map(|_| &()))?;
    let rails = rails?;
    log!(Net, "IB: connected {rails}");
    Ok((rails, peer.max_segments.clamp(1, own.max_segments)))
}

impl Half {
    fn new(rdma: &Rdma, peer: &Hello) -> Result<Self> {
        let is_sane = (1..=MAX_PORTS).contains(&peer.ports.len()) && peer.queue_pairs <= MAX_QUEUE_PAIRS;
        ensure!(is_sane, Remote, "the peer has {} ports with {} queue pairs", peer.ports.len(), peer.queue_pairs);
        let lanes_per_rail = rdma.settings.queue_pairs.max(peer.queue_pairs);
        let (mut rails, mut paths) = (Vec::new(), Vec::new());
        for index in 0..rdma.ports.len().max(peer.ports.len()) {
            let ends = Ends { own: index % rdma.ports.len(), peer: index % peer.ports.len() };
            let (port, device) = (rdma.ports[ends.own].clone(), rdma.registry.devices[ends.own].clone());
            paths.push(port.path_to(&peer.ports[ends.peer], &rdma.settings)?);
            let loopback = port.path_to(&port.address, &rdma.settings)?;
            // When a queue pair fails, every request completes, signaled or not.
            let completions = CompletionQueue::new(&device, (lanes_per_rail + 1) * lane::DEPTH + RECEIVES)?;
            rails.push(Rail { port, device, completions, loopback, ends });
        }
        let receives = |lane| if lane < rails.len() { RECEIVES } else { 0 };
        let make = |lane: usize| QueuePair::new(&rails[lane % rails.len()].completions, lane::DEPTH, receives(lane));
        let queue_pairs = (0..lanes_per_rail * rails.len()).map(make).collect::<Result<_>>()?;
        Ok(Self { queue_pairs, rails, paths, control: Buffer::new(&rdma.registry, CONTROL_BYTES)? })
    }

    fn lanes(&self) -> Lanes {
        let endpoints = self.queue_pairs.iter().map(|queue_pair| queue_pair.endpoint).collect();
        Lanes { endpoints, ring: self.control.place.directions(RING_BYTES) }
    }

    fn join(mut self, rdma: &Rdma, peer: Lanes) -> Result<Rails> {
        let (count, theirs) = (self.queue_pairs.len(), peer.endpoints.len());
        ensure!(count == theirs, Remote, "the peer has made {theirs} queue pairs, not {count}");
        let peer_ring = Place::of_peer(peer.ring, RING_BYTES, 1)?;
        // A port may have died since it was opened. Its rail is then given up at once, as a live link's would be.
        let mut faults: Vec<Option<Error>> = vec![None; self.rails.len()];
        for ((queue_pair, peer), rail) in self.queue_pairs.iter_mut().zip(peer.endpoints).zip((0..faults.len()).cycle())
        {
            faults[rail] = faults[rail].take().or_else(|| queue_pair.connect(&self.paths[rail], peer).err());
        }
        if let Some(Some(first)) = faults.iter().all(Option::is_some).then(|| faults.swap_remove(0)) {
            return Err(first);
        }
        for rail in (0..faults.len()).filter(|&rail| faults[rail].is_none()) {
            let expect = |_| self.queue_pairs[rail].expect(BELL | rail as u64);
            (0..RECEIVES).try_for_each(expect).map_err(refused("post an RDMA receive"))?;
        }
        let scheduler = Scheduler::new(count, &rdma.settings, rdma.is_cast, Instant::now());
        let mut rails = Rails::new(self.rails, self.queue_pairs, self.control, peer_ring, scheduler, rdma.deadline);
        for (rail, fault) in faults.iter().enumerate() {
            fault.iter().for_each(|fault| rails.give_up(rail, fault));
        }
        Ok(rails)
    }
}

/// An end that has failed sends its error, so that both stop at the same swap and say why.
fn swap<T: Serialize + DeserializeOwned>(wire: &mut dyn Wire, own: Result<&T, &Error>) -> Result<T> {
    let answer = wire.swap(&postcard::to_stdvec(&own).expect("a vector has room"));
    own.map_err(Error::clone)?;
    let peer: Result<T> =
        postcard::from_bytes(&answer?).map_err(|_| error!(Remote, "the peer's RDMA set-up is garbled"))?;
    peer.map_err(|cause| error!(Remote, "the peer cannot set up RDMA: {cause}"))
}
