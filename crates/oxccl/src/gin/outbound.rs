//! From a kernel's descriptors to letters.
//!
//! Each peer has a queue of *jobs*, which are cut into pieces only as it has room for them. So a slot waits for a
//! kernel, but never for a peer, and a slow peer holds up no other.

use std::collections::{BTreeMap, VecDeque};

use oxccl_cluster::Conduit;
use oxccl_core::{Error, Result, ensure, error};
use oxccl_gpu::gin::{Addition, Depot, Descriptor, Fetch};

use super::atlas::{Atlas, Span};
use super::inbound::{Inbound, Step};
use super::letter::Header;

pub struct Outbound {
    rank: usize,
    size: usize,
    /// Only peers that have any.
    jobs: BTreeMap<usize, VecDeque<Job>>,
    /// In the order in which they were cut.
    pieces: VecDeque<Piece>,
}

struct Job {
    /// That of the last piece, but with the span of all that is left.
    header: Header,
    source: Source,
    /// What follows when it has gone.
    then: Option<Step>,
}

#[derive(Clone, Copy)]
enum Source {
    Window(Span),
    /// So many bytes of this value.
    Value(u64, usize),
}

struct Piece {
    peer: usize,
    header: Header,
    body: Body,
    then: Option<Step>,
}

enum Body {
    Fetch(Fetch),
    Value(u64, usize),
}

const NOTHING: Source = Source::Value(0, 0);

impl Outbound {
    pub fn new(rank: usize, size: usize) -> Self {
        Self { rank, size, jobs: BTreeMap::new(), pieces: VecDeque::new() }
    }

    /// Checks all of a descriptor before any of it is done.
    pub fn admit(
        &mut self,
        posted: (u64, Descriptor),
        depot: &Depot,
        atlas: &Atlas,
        inbound: &mut Inbound,
    ) -> Result<()> {
        let call = match posted.1.kind {
            Descriptor::PUT if posted.1.far_window == 0 => "signal",
            Descriptor::PUT => "put",
            Descriptor::PUT_VALUE => "putValue",
            _ => "get",
        };
        let in_call = |it: Error| error!(InvalidUsage, "a kernel of rank {} called GIN's {call} {it}", self.rank);
        let (peer, job) = self.check(posted, depot, atlas, inbound).map_err(in_call)?;
        self.jobs.entry(peer).or_default().push_back(job);
        Ok(())
    }

    /// Queues the answer to a peer's get, whose span has been checked.
    pub fn answer(&mut self, peer: usize, span: Span) -> Result<()> {
        let (jobs, header) = (self.jobs.entry(peer).or_default(), Header { kind: Header::ANSWER, ..Header::default() });
        ensure!(
            jobs.len() < 2 * Depot::DESCRIPTORS,
            Remote,
            "rank {peer} has sent more gets than it can have under way"
        );
        jobs.push_back(Job { header: header.with_span(span), source: Source::Window(span), then: None });
        Ok(())
    }

    /// Cuts pieces for each peer in turn, while there is room. Returns whether there was any.
    pub fn cut(&mut self, depot: &mut Depot, atlas: &Atlas, conduit: &mut Conduit) -> Result<bool> {
        let before = self.pieces.len();
        loop {
            let so_far = self.pieces.len();
            for (&peer, jobs) in &mut self.jobs {
                let Some(job) = jobs.front_mut().filter(|_| depot.can_fetch()) else { continue };
                let Some(room) = conduit.reserve(peer)? else { continue };
                let room = (room - Header::ROOM).min(Depot::PIECE_BYTES);
                let (piece, is_last) = job.cut((self.rank, peer), room, depot, atlas)?;
                self.pieces.push_back(piece);
                if is_last {
                    jobs.pop_front();
                }
            }
            if self.pieces.len() == so_far {
                self.jobs.retain(|_, jobs| !jobs.is_empty());
                return Ok(so_far > before);
            }
        }
    }

    /// Sends the pieces that have been fetched. Returns whether there were any.
    pub fn send(&mut self, depot: &mut Depot, conduit: &mut Conduit, inbound: &mut Inbound) -> Result<bool> {
        let before = self.pieces.len();
        while self.pieces.front().is_some_and(|it| !matches!(&it.body, Body::Fetch(it) if !depot.is_done(it.mark))) {
            let Piece { peer, header, body, then } = self.pieces.pop_front().expect("it was just seen");
            let header = bytemuck::bytes_of(&header);
            match body {
                Body::Fetch(fetch) => conduit.send(peer, &[header, depot.collect(fetch)])?,
                Body::Value(value, bytes) => conduit.send(peer, &[header, &value.to_le_bytes()[..bytes]])?,
            }
            then.into_iter().for_each(|step| inbound.follow_up(step, depot));
        }
        Ok(self.pieces.len() < before)
    }

    /// The peers that have no room for their next piece.
    pub fn awaited(&self) -> impl Iterator<Item = usize> {
        self.jobs.keys().copied()
    }

    /// Ends the jobs for a peer that has left, as if they had reached it just too late.
    pub fn discard(&mut self, peer: usize, depot: &mut Depot, inbound: &mut Inbound) {
        // A job's earlier pieces may not have been fetched yet.
        if self.pieces.iter().all(|piece| piece.peer != peer) {
            let jobs = self.jobs.remove(&peer).into_iter().flatten();
            jobs.filter_map(|job| job.then).for_each(|step| inbound.follow_up(step, depot));
        }
    }

    fn check(
        &self,
        (number, it): (u64, Descriptor),
        depot: &Depot,
        atlas: &Atlas,
        inbound: &mut Inbound,
    ) -> Result<(usize, Job)> {
        let peer = usize::try_from(it.peer).ok().filter(|&peer| peer < self.size);
        let peer =
            peer.ok_or_else(|| error!(InvalidUsage, "for rank {}, but there are {} ranks", it.peer, self.size))?;
        let span = |role, owner, window, offset| match it.bytes {
            0 => Ok(Span::default()),
            bytes => atlas.span(role, owner, (window, offset, bytes)),
        };
        let (near, far) = (
            |role| span(role, self.rank, it.near_window, it.near_offset),
            |role| span(role, peer, it.far_window, it.far_offset),
        );
        let source = match it.kind {
            Descriptor::PUT | Descriptor::GET if it.bytes == 0 => NOTHING,
            Descriptor::PUT => Source::Window(near("source")?),
            Descriptor::PUT_VALUE if it.bytes <= 8 => Source::Value(it.near_offset, it.bytes as usize),
            Descriptor::GET => {
                let header = Header { kind: Header::GET, ..Header::default() }.with_span(far("source")?);
                inbound.expect_answer(peer, near("destination")?, number);
                return Ok((peer, Job { header, source: NOTHING, then: None }));
            }
            _ => return Err(error!(InvalidUsage, "with a descriptor that is garbled")),
        };
        let mut header = Header { flags: it.flags.into(), signal: it.signal, amount: it.amount, ..Header::default() };
        if it.signal_window != 0 {
            header.signal_window = atlas.span("signal", peer, (it.signal_window, it.signal, 8))?.window;
            ensure!(it.signal % 8 == 0, InvalidUsage, "with a signal at offset {}, which is not aligned", it.signal);
        }
        let then = match it.flags & Descriptor::COUNTS {
            0 => Step::Finish(number),
            _ => {
                let address =
                    depot.counter(it.counter).ok_or_else(|| error!(InvalidUsage, "with an unknown counter"))?;
                Step::Count(Addition { address, amount: 1 }, number)
            }
        };
        Ok((peer, Job { header: header.with_span(far("destination")?), source, then: Some(then) }))
    }
}

impl Job {
    /// The next piece, and whether it is the last.
    fn cut(
        &mut self,
        (rank, peer): (usize, usize),
        room: usize,
        depot: &mut Depot,
        atlas: &Atlas,
    ) -> Result<(Piece, bool)> {
        let source = match &mut self.source {
            Source::Window(source) => source.cut(room as u64),
            &mut Source::Value(value, bytes) => {
                let body = Body::Value(value, bytes);
                return Ok((Piece { peer, header: self.header, body, then: self.then }, true));
            }
        };
        let gone = || error!(InvalidUsage, "rank {rank} deregistered a window while GIN read it for rank {peer}");
        let address = atlas.address(rank, source)?.ok_or_else(gone)?;
        // SAFETY: a window's memory is not freed until the tasks that were issued while it was in the atlas are done.
        let body = Body::Fetch(unsafe { depot.fetch(address, source.bytes as usize) });
        let mut rest = self.header.span();
        let header = self.header.with_span(rest.cut(source.bytes));
        if rest.bytes == 0 {
            return Ok((Piece { peer, header, body, then: self.then }, true));
        }
        // The pieces are delivered in any order, so the signal has to wait for the others.
        self.header = Header { flags: header.flags | u32::from(Descriptor::STRONG), ..header }.with_span(rest);
        Ok((Piece { peer, header: Header { flags: 0, ..header }, body, then: None }, false))
    }
}
