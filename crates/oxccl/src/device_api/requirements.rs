//! What a device communicator is asked to have, and where each thing then lies.

use oxccl_core::{Result, ensure, error};
use oxccl_gpu::device_api::DevComm;
use oxccl_gpu::gin::Needs;
use serde::{Deserialize, Serialize};

/// A handle counts in these.
const RESOURCE_UNIT: usize = 128;
/// The memory starts at a multiple of this on every GPU.
const MOST_ALIGNMENT: usize = 2 << 20;
const MOST_BYTES: usize = u32::MAX as usize * RESOURCE_UNIT;
/// The count is only a hint. This many, times the most signals or counters, can be numbered in 32 bits.
const MOST_CONTEXTS: usize = 256;
const MOST_SIGNALS: usize = (1 << 24) - 1;

/// `ncclDevCommRequirements_t`. All ranks must ask for the same.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Requirements {
    pub lsa_barriers: usize,
    /// Each is an LSA barrier and two of GIN's.
    pub hybrid_barriers: usize,
    pub rail_gin_barriers: usize,
    pub world_gin_barriers: usize,
    /// Whether GIN is asked for by name.
    pub connects_gin: bool,
    pub gin_contexts: usize,
    pub gin_signals: usize,
    pub gin_counters: usize,
    pub resources: Vec<Resource>,
    pub lsa_multimem: bool,
    /// The size and the stride of each other team that needs multimem.
    pub multimem_teams: Vec<(usize, usize)>,
}

/// `ncclDevResourceRequirements_t`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Resource {
    pub bytes: usize,
    pub alignment: usize,
    pub signals: usize,
    pub counters: usize,
}

/// The handle of a [`Resource`]'s buffer, and its first signal and counter.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Grant {
    pub buffer: u32,
    pub signal: u32,
    pub counter: u32,
}

impl Grant {
    /// Where its buffer starts in the resource window.
    pub fn offset(self) -> usize {
        self.buffer as usize * RESOURCE_UNIT
    }
}

/// What has been given out so far.
#[derive(Debug)]
pub struct Budget {
    pub bytes: usize,
    pub signals: usize,
    pub counters: usize,
}

impl Resource {
    /// See `lsa_barrier.h`.
    pub fn lsa_barriers(count: usize, team_size: usize) -> Self {
        Self { bytes: (count * (3 + team_size)).saturating_mul(size_of::<u32>()), ..Self::default() }
    }

    /// See `ll_a2a.h`.
    pub fn ll_a2a(blocks: usize, slots: usize) -> Self {
        Self { bytes: (blocks * (1 + 2 * slots)).saturating_mul(16), ..Self::default() }
    }

    pub fn gin_barriers(count: usize, team_size: usize) -> Self {
        Self { signals: count * team_size, ..Self::default() }
    }
}

impl Requirements {
    /// Whether it needs GIN. Hybrid barriers alone do not, since they also serve the LSA team.
    pub fn needs_gin(&self) -> bool {
        let listed = self.resources.iter().map(|resource| resource.signals + resource.counters).sum::<usize>();
        let counted = self.rail_gin_barriers + self.world_gin_barriers + self.gin_signals + self.gin_counters;
        self.connects_gin || listed + counted > 0
    }

    /// What it needs of GIN, if anything.
    pub fn gin(&self, &Budget { signals, counters, .. }: &Budget) -> Option<Needs> {
        let contexts = self.gin_contexts.clamp(1, MOST_CONTEXTS) as u32;
        self.needs_gin().then_some(Needs { contexts, signals: signals as u32, counters: counters as u32 })
    }

    /// Gives `comm` its barriers, and each listed resource its place.
    pub fn lay_out(&self, comm: &mut DevComm) -> Result<(Budget, Vec<Grant>)> {
        // The memory starts with the word that says that the waits have stopped. The caller's signals come first.
        let mut budget = Budget { bytes: RESOURCE_UNIT, signals: self.gin_signals, counters: self.gin_counters };
        let grants = self.resources.iter().map(|&resource| budget.grant(resource)).collect::<Result<_>>()?;
        let (world, lsa) = (comm.n_ranks as usize, comm.lsa_size as usize);
        for (handle, count) in
            [(&mut comm.lsa_barrier, self.lsa_barriers), (&mut comm.hybrid_lsa_barrier, self.hybrid_barriers)]
        {
            *handle = [budget.grant(Resource::lsa_barriers(count, lsa))?.buffer, count as u32];
        }
        let hybrid_barriers = if self.needs_gin() { self.hybrid_barriers } else { 0 };
        for (handle, count, team_size) in [
            (&mut comm.rail_gin_barrier, self.rail_gin_barriers, world / lsa),
            (&mut comm.world_gin_barrier, self.world_gin_barriers, world),
            (&mut comm.hybrid_rail_gin_barrier, hybrid_barriers, world / lsa),
            (&mut comm.hybrid_world_gin_barrier, hybrid_barriers, world),
        ] {
            *handle = [budget.grant(Resource::gin_barriers(count, team_size))?.signal, count as u32];
        }
        Ok((budget, grants))
    }

    /// Refuses ranks that ask for different things.
    pub fn compare(all: &[Self]) -> Result<()> {
        let Some(rank) = all.iter().position(|other| *other != all[0]) else { return Ok(()) };
        let fields = all[0].fields().into_iter().zip(all[rank].fields());
        let ((name, ours), (_, theirs)) = { fields }.find(|(ours, theirs)| ours != theirs).expect("they differ");
        Err(error!(
            InvalidUsage,
            "ranks disagree: rank 0 called ncclDevCommCreate with {name} {ours}, but rank {rank} with {theirs}"
        ))
    }

    fn fields(&self) -> [(&'static str, String); 11] {
        [
            ("lsaBarrierCount", self.lsa_barriers.to_string()),
            ("barrierCount", self.hybrid_barriers.to_string()),
            ("railGinBarrierCount", self.rail_gin_barriers.to_string()),
            ("worldGinBarrierCount", self.world_gin_barriers.to_string()),
            ("ginConnectionType", if self.connects_gin { "set" } else { "none" }.to_owned()),
            ("ginContextCount", self.gin_contexts.to_string()),
            ("ginSignalCount", self.gin_signals.to_string()),
            ("ginCounterCount", self.gin_counters.to_string()),
            ("resourceRequirementsList", format!("{:?}", self.resources)),
            ("lsaMultimem", self.lsa_multimem.to_string()),
            ("teamRequirementsList", format!("{:?}", self.multimem_teams)),
        ]
    }
}

impl Budget {
    fn grant(&mut self, Resource { bytes, alignment, signals, counters }: Resource) -> Result<Grant> {
        ensure!(
            alignment == 0 || alignment.is_power_of_two() && alignment <= MOST_ALIGNMENT,
            InvalidArgument,
            "bufferAlign {alignment} is not a power of two up to {MOST_ALIGNMENT}"
        );
        let start = self.bytes.next_multiple_of(alignment.max(RESOURCE_UNIT));
        let grant = Grant {
            buffer: (start / RESOURCE_UNIT) as u32,
            signal: self.signals as u32,
            counter: self.counters as u32,
        };
        *self = Self {
            bytes: start.saturating_add(bytes),
            signals: self.signals + signals,
            counters: self.counters + counters,
        };
        ensure!(self.bytes <= MOST_BYTES, InvalidArgument, "the buffers and barriers need over {MOST_BYTES} bytes");
        let fits = self.signals.max(self.counters) <= MOST_SIGNALS;
        ensure!(fits, InvalidArgument, "the signals, counters and GIN barriers number over {MOST_SIGNALS}");
        Ok(grant)
    }
}
