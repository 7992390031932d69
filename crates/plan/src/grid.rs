//! How a round is cut into cells.
//!
//! Each rail has a *shard*, a run of cells. In a shard each host may have a *block*. Blocks lie in the order of their
//! hosts' numbers with the bits reversed, so that the hosts that agree in their low bits have one run between them:
//! that is what a step of recursive halving sends. If the collective has parts, a cell is a piece of one rank's part,
//! and rail j's block has the cells of the host's ranks j, j + rails, and so on.

use crate::{Cells, Topology};

/// What a cell stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cut {
    /// The whole round.
    Whole,
    /// A shard.
    Shards,
    /// A block.
    Blocks,
    /// A piece of a rank's part.
    Parts,
}

/// Running totals over the blocks, with empty ones that pad the hosts to a power of two.
#[derive(Clone, Debug)]
pub struct Tables {
    hosts_before: Vec<u32>,
    /// For one rail after another.
    parts_before: Vec<u32>,
    rank_of_part: Vec<usize>,
}

impl Tables {
    pub fn new(members: &[Vec<usize>], rails: usize) -> Self {
        let padded = members.len().next_power_of_two();
        let hosts = || (0..padded).map(|place| members.get(reverse(place, padded)));
        let mut tables = Self { hosts_before: vec![0], parts_before: vec![0], rank_of_part: Vec::new() };
        for (place, host) in hosts().enumerate() {
            tables.hosts_before.push(tables.hosts_before[place] + u32::from(host.is_some()));
        }
        for rail in 0..rails {
            for host in hosts() {
                tables.rank_of_part.extend(host.into_iter().flatten().skip(rail).step_by(rails));
                tables.parts_before.push(tables.rank_of_part.len() as u32);
            }
        }
        tables
    }
}

/// `value` with the bits below `limit`, a power of two, in reverse.
fn reverse(value: usize, limit: usize) -> usize {
    value.reverse_bits().checked_shr(usize::BITS - limit.ilog2()).unwrap_or(0)
}

#[derive(Clone, Copy, Debug)]
pub struct Grid<'a> {
    pub topology: &'a Topology,
    pub cut: Cut,
}

impl Grid<'_> {
    pub fn all(self) -> Cells {
        Cells { start: 0, end: self.shard(self.topology.rails() - 1).end }
    }

    pub fn shard(self, rail: usize) -> Cells {
        self.blocks(rail, 0, 1)
    }

    pub fn block(self, rail: usize, host: usize) -> Cells {
        self.blocks(rail, host, self.topology.hosts().next_power_of_two())
    }

    /// The blocks of the hosts that equal `host` modulo `modulus`, a power of two. A shard without blocks is not cut.
    pub fn blocks(self, rail: usize, host: usize, modulus: usize) -> Cells {
        let (hosts, tables) = (self.topology.hosts(), &self.topology.tables);
        let padded = hosts.next_power_of_two();
        let run = padded / modulus;
        let first = reverse(host % modulus, modulus) * run;
        let between = |totals: &[u32], base| Cells { start: base + totals[first], end: base + totals[first + run] };
        match self.cut {
            Cut::Whole => Cells::at(0, 1),
            Cut::Shards => Cells::at(rail, 1),
            Cut::Blocks => between(&tables.hosts_before, (rail * hosts) as u32),
            Cut::Parts => between(&tables.parts_before[rail * padded..], 0),
        }
    }

    /// The most cells in any block.
    pub fn largest_block(self) -> usize {
        if self.cut == Cut::Parts { self.topology.largest_host().div_ceil(self.topology.rails()) } else { 1 }
    }

    /// The cell of `rank`'s part.
    pub fn part(self, rank: usize) -> Cells {
        let (local, rails) = (self.topology.local_of(rank), self.topology.rails());
        Cells::at(self.block(local % rails, self.topology.host_of(rank)).start as usize + local / rails, 1)
    }

    pub fn rank_of_part(self, cell: u32) -> usize {
        self.topology.tables.rank_of_part[cell as usize]
    }
}
