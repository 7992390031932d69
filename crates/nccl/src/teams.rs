//! `ncclTeam_t`: evenly spaced ranks of a communicator, as one of them sees them.

use std::ffi::c_int;

use oxccl::{Communicator, Error, Result};

use crate::export::{Outcome, export};
use crate::handle::Handle;
use crate::layout::Team;

/// A rank or a count, for a function that has no result code.
#[repr(transparent)]
pub struct Number(pub c_int);

export! {
    fn ncclTeamWorld(comm: Handle) -> Result<Team> {
        comm.with(|comm| Ok(world(comm)))
    }

    fn ncclTeamLsa(comm: Handle) -> Result<Team> {
        comm.with(lsa)
    }

    fn ncclTeamRail(comm: Handle) -> Result<Team> {
        comm.with(rail)
    }

    fn ncclTeamRankToWorld(comm: Handle, team: Team, rank: c_int) -> Result<Number> {
        comm.with(|comm| Ok(translate(rank, team, world(comm))))
    }

    fn ncclTeamRankToLsa(comm: Handle, team: Team, rank: c_int) -> Result<Number> {
        comm.with(|comm| Ok(translate(rank, team, lsa(comm)?)))
    }
}

fn world(comm: &Communicator) -> Team {
    Team { nRanks: comm.size() as c_int, rank: comm.rank() as c_int, stride: 1 }
}

/// The ranks whose windows this one can load from and store to.
fn lsa(comm: &Communicator) -> Result<Team> {
    let size = comm.lsa_size()?;
    Ok(Team { nRanks: size as c_int, rank: (comm.rank() % size) as c_int, stride: 1 })
}

/// The ranks that have this one's place in their own load-and-store teams.
pub fn rail(comm: &Communicator) -> Result<Team> {
    let (world, stride) = (world(comm), lsa(comm)?.nRanks);
    Ok(Team { nRanks: world.nRanks / stride, rank: world.rank / stride, stride })
}

/// `to` has a stride of 1.
fn translate(rank: c_int, from: Team, to: Team) -> Number {
    Number(rank.wrapping_sub(from.rank).wrapping_mul(from.stride).wrapping_add(to.rank))
}

impl Outcome for Team {
    type C = Self;

    fn success(self) -> Self {
        self
    }

    fn failure(_: &Error) -> Self {
        Self { nRanks: 0, rank: -1, stride: 0 }
    }
}

impl Outcome for Number {
    type C = Self;

    fn success(self) -> Self {
        self
    }

    fn failure(_: &Error) -> Self {
        Self(-1)
    }
}
