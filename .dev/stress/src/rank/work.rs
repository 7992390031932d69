//! The steps of a job. Every rank draws the same ones from the seed, and checks every result.

use std::sync::Arc;

use fastrand::Rng;
use oxccl::gpu::Stream;
use oxccl::raw::{Call, Group, Put, StreamHandle, Wait};
use oxccl::{Communicator, Config, DataType, Error, UniqueId, Window};

use super::arena::Arena;
use super::case::{Case, Message};
use super::striker::Striker;
use crate::event::now;
use crate::trial::{Flaw, Trial};

/// Why a rank cannot go on.
pub enum Halt {
    /// With its time.
    Error(Error, f64),
    Wrong(String),
}

impl From<Error> for Halt {
    fn from(error: Error) -> Self {
        Self::Error(error, now())
    }
}

pub type Done = Result<(), Halt>;

/// A communicator, and where its ranks are.
pub struct Team {
    pub comm: Arc<Communicator>,
    /// The job's number for each.
    pub members: Vec<usize>,
    hosts: Vec<usize>,
    window: Option<Window>,
}

pub struct Work<'a> {
    pub trial: &'a Trial,
    pub rank: usize,
    pub config: Config,
    pub striker: &'a Striker,
    pub stream: Option<&'a Stream>,
    /// The second is for windows.
    pub arenas: [Arena<'a>; 2],
    /// The job's own, and then one that a step has made.
    pub teams: Vec<Team>,
}

impl Work<'_> {
    pub fn join(&mut self, id: &UniqueId, members: Vec<usize>) -> Done {
        let rank = members.iter().position(|&member| member == self.rank).expect("it is a member");
        let comm = Communicator::join(id, rank, members.len(), &self.config)?;
        self.enter(comm, members);
        Ok(())
    }

    pub fn enter(&mut self, comm: Communicator, members: Vec<usize>) {
        let (comm, hosts) = (Arc::new(comm), members.iter().map(|&member| self.trial.hosts[member]).collect());
        self.striker.expose(&comm);
        self.teams.push(Team { comm, members, hosts, window: None });
    }

    pub fn team(&self) -> &Team {
        self.teams.last().expect("the rank has joined")
    }

    /// On the job's own communicator.
    pub fn step(&mut self, step: u64) -> Done {
        let random = &mut Rng::with_seed(self.trial.seed.wrapping_add(step));
        let is_soak = self.trial.is_soak();
        match random.u32(..if is_soak { 5000 } else { 25 }) {
            0 | 1 => self.toggle_window(),
            2 => self.split(random),
            3 => self.team().comm.suspend().and_then(|()| self.team().comm.resume()).map_err(Halt::from),
            4 if is_soak => self.join_afresh(random),
            _ => self.calls(random),
        }
    }

    fn calls(&mut self, random: &mut Rng) -> Done {
        let size = self.team().members.len();
        let bytes = draw_bytes(random, self.trial.is_soak());
        let (arena, message) =
            (usize::from(self.team().window.is_some() && random.bool()), Message { seed: random.u64(..), bytes });
        match (random.u8(..10), self.team().window) {
            (0, _) if size > 1 => self.relay(arena, [message; 2], 0),
            (1, _) => self.group(arena, &[], Some((message, random.usize(..size)))),
            (2, _) => {
                let cases: Vec<_> = (0..random.u8(2..5)).map(|_| Case::draw(random, size, bytes / 4)).collect();
                let message = Message { bytes: bytes / 4, ..message };
                self.group(arena, &cases, random.bool().then(|| (message, random.usize(..size))))
            }
            (3 | 4, Some(window)) if size > 1 => self.put(window, message, random.usize(1..size)),
            _ => self.collective(arena, Case::draw(random, size, bytes)),
        }
    }

    pub fn barrier(&self) -> Done {
        self.barriers(&[&self.team().comm])
    }

    /// One after another on the same stream.
    pub fn barriers(&self, comms: &[&Communicator]) -> Done {
        // SAFETY: the stream outlives the communicators.
        comms.iter().try_for_each(|comm| unsafe { comm.submit(&Call::barrier().with_stream(self.raw_stream())) })?;
        Ok(self.stream.map_or(Ok(()), |stream| comms.iter().try_for_each(|comm| comm.synchronize(stream)))?)
    }

    pub fn collective(&mut self, arena: usize, case: Case) -> Done {
        let team = self.teams.last().expect("the rank has joined");
        let call = case.prepare(&mut self.arenas[arena], team.comm.rank(), &team.hosts);
        self.arenas[arena].upload()?;
        // SAFETY: the arena has the call's buffers, and it and the stream outlive the communicator.
        unsafe { team.comm.submit(&call.with_stream(self.raw_stream()))? };
        self.verify(arena, || format!("{case:?}"))
    }

    /// Collectives, and a message to the rank that is so many places on.
    fn group(&mut self, arena: usize, cases: &[Case], shift: Option<(Message, usize)>) -> Done {
        let (Team { comm, hosts, .. }, stream) = (self.teams.last().expect("the rank has joined"), self.raw_stream());
        let (memory, rank, size, mut group) = (&mut self.arenas[arena], comm.rank(), comm.size(), Group::new());
        for case in cases {
            group.push(comm, &case.prepare(memory, rank, hosts).with_stream(stream))?;
        }
        if let Some((message, by)) = shift {
            let ends =
                [message.recv(memory, rank, (rank + size - by) % size), message.send(memory, rank, (rank + by) % size)];
            group.push_transfers(comm, &ends.map(|end| end.with_stream(stream)))?;
        }
        memory.upload()?;
        // SAFETY: as in `collective`.
        unsafe { group.submit()? };
        self.verify(arena, || format!("a group of {cases:?}"))
    }

    /// Messages go round the ranks one after another, so each rank waits for one that waits in turn.
    pub fn relay(&mut self, arena: usize, [received, sent]: [Message; 2], first_sender: usize) -> Done {
        let (comm, stream) = (self.team().comm.clone(), self.raw_stream());
        let (memory, rank, size) = (&mut self.arenas[arena], comm.rank(), comm.size());
        let mut ends =
            [received.recv(memory, rank, (rank + size - 1) % size), sent.send(memory, rank, (rank + 1) % size)];
        if rank == first_sender {
            ends.reverse();
        }
        memory.upload()?;
        // SAFETY: as in `collective`.
        ends.iter().try_for_each(|end| unsafe { comm.transfer(&[end.with_stream(stream)]) })?;
        self.verify(arena, || format!("a relay of {} bytes", sent.bytes))
    }

    fn put(&mut self, window: Window, message: Message, by: usize) -> Done {
        let (comm, stream) = (self.team().comm.clone(), self.raw_stream());
        let (memory, rank, size) = (&mut self.arenas[1], comm.rank(), comm.size());
        let (from, to) = ((rank + size - by) % size, (rank + by) % size);
        // The target is the first thing in every rank's arena.
        message.recv(memory, rank, from);
        let put = Put::new(message.send(memory, rank, to).buffer, message.bytes, DataType::U8, to, window, 0);
        memory.upload()?;
        self.barrier()?;
        // SAFETY: as in `collective`. Since the barrier, the peer leaves the target alone until it has the signal.
        unsafe {
            comm.put(&put.with_stream(stream)).and_then(|()| comm.wait(&Wait::new(from, 1).with_stream(stream)))?
        };
        self.verify(1, || format!("a put of {} bytes", message.bytes))
    }

    fn toggle_window(&mut self) -> Done {
        let team = &mut self.teams[0];
        match team.window.take() {
            Some(window) => team.comm.deregister_window(window)?,
            None => team.window = Some(self.arenas[1].register(&team.comm)?),
        }
        Ok(())
    }

    fn split(&mut self, random: &mut Rng) -> Done {
        let Team { comm, members, .. } = self.team();
        let colors: Vec<_> =
            members.iter().map(|_| [None, Some(0), Some(0), Some(0), Some(1)][random.usize(..5)]).collect();
        let (color, way) = (colors[comm.rank()], if random.bool() { 1 } else { -1 });
        let mut members: Vec<_> = members.iter().zip(&colors).filter(|it| *it.1 == color).map(|it| *it.0).collect();
        if way < 0 {
            members.reverse();
        }
        let Some(child) = comm.split(color, way * comm.rank() as i64, None)? else { return Ok(()) };
        self.enter(child, members);
        self.visit(random)
    }

    pub fn join_afresh(&mut self, random: &mut Rng) -> Done {
        let Team { comm, members, .. } = self.team();
        let maker = random.usize(..comm.size());
        let mut id = if comm.rank() == maker { *UniqueId::new()?.as_bytes() } else { [0; UniqueId::BYTES] };
        comm.broadcast(&mut id, maker)?;
        self.join(&UniqueId::from_bytes(&id)?, members.clone())?;
        self.visit(random)
    }

    /// Uses the newest communicator a little, and ends it.
    fn visit(&mut self, random: &mut Rng) -> Done {
        (0..3).try_for_each(|_| self.calls(random))?;
        self.teams.pop();
        Ok(())
    }

    /// Ends all communicators.
    pub fn leave(&mut self) {
        if let Some(stream) = self.stream {
            // A failed call holds its stream, and the calls behind it may fail in turn.
            if self.teams.iter().any(|team| team.comm.check().is_err()) {
                self.teams.iter().for_each(|team| team.comm.abort());
            }
            stream.synchronize().expect("the GPU works");
        }
        while self.teams.pop().is_some() {}
        self.arenas.iter_mut().for_each(Arena::clear);
    }

    fn verify(&mut self, arena: usize, call: impl Fn() -> String) -> Done {
        self.settle()?;
        let wrong = self.arenas[arena].verify(self.trial.has_flaw(self.rank, Flaw::WrongResult))?;
        wrong.map_or(Ok(()), |wrong| Err(Halt::Wrong(format!("{wrong} after {}", call()))))
    }

    fn settle(&self) -> Done {
        Ok(self.stream.map_or(Ok(()), |stream| self.team().comm.synchronize(stream))?)
    }

    fn raw_stream(&self) -> StreamHandle {
        self.stream.map_or(std::ptr::null_mut(), Stream::as_raw)
    }
}

/// The largest are more than one piece of any algorithm, and three of them fit an arena.
pub fn draw_bytes(random: &mut Rng, is_soak: bool) -> usize {
    let most = match random.u32(..if is_soak { 10_000 } else { 100 }) {
        0 => return random.usize(2 << 20..super::arena::BYTES / 3 - 4096),
        1..15 => 512 << 10,
        15..50 => 16 << 10,
        50..500 if is_soak => 8 << 10,
        _ => 128,
    };
    random.usize(..most)
}
