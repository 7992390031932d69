//! Choosing: which algorithms the settings allow, and which pipeline suits each.

use std::fmt;

use oxccl_core::{Collective, Result, ensure, error};

use crate::grid::Cut;
use crate::plan::Job;
use crate::policy::Name;
use crate::{Algorithm, Choice, Plan, Policy, Protocol, Recipe, Request, Topology, cost};

const DEFAULT_SCRATCH_BYTES: u32 = 64 << 20;
/// Unless the settings give more rings or trees than this.
const MAX_LANES: usize = 64;

/// Plans the calls of one communicator. Ranks that have equal planners get equal plans.
#[derive(Clone, Debug)]
pub struct Planner {
    topology: Topology,
    policy: Policy,
    scratch_bytes: usize,
}

/// Why an algorithm is not a candidate.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Exclusion {
    /// It would change the order of the adds.
    Order,
    /// `NCCL_ALGO` leaves it out.
    Algo,
    /// `NCCL_PROTO` leaves no protocol.
    Proto,
    /// Even cells of one element need more scratch than there is.
    Scratch,
}

impl fmt::Display for Exclusion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Order => "needs OXCCL_ORDER=any",
            Self::Algo => "left out by NCCL_ALGO",
            Self::Proto => "left out by NCCL_PROTO",
            Self::Scratch => "needs more scratch",
        })
    }
}

impl Planner {
    /// One with 64 MiB of scratch a rank.
    pub fn new(topology: Topology, policy: Policy) -> Self {
        Self { topology, policy, scratch_bytes: DEFAULT_SCRATCH_BYTES as usize }
    }

    /// The same, with this much scratch a rank.
    #[must_use]
    pub fn with_scratch(self, bytes: u32) -> Self {
        Self { scratch_bytes: bytes as usize, ..self }
    }

    /// The topology.
    pub fn topology(&self) -> &Topology {
        &self.topology
    }

    /// The candidate with the least predicted time, of those that use `RCCL_TREES` if any may.
    pub fn plan(&self, request: Request) -> Result<Plan<'_>> {
        let (candidates, collective) = (self.candidates(request)?, request.collective);
        let plans = candidates.iter().filter_map(|(_, plan)| plan.ok());
        plans.min_by_key(|plan| (plan.job.grid.cut != Cut::Whole, plan.prediction().time_ns)).ok_or_else(|| {
            let any = |why| candidates.iter().any(|(_, plan)| plan.is_err_and(|it| it == why));
            if any(Exclusion::Scratch) {
                let (bytes, ranks) = (self.scratch_bytes, self.topology.ranks());
                error!(InvalidUsage, "{collective}: {bytes} bytes of scratch are too few for {ranks} ranks")
            } else if any(Exclusion::Proto) {
                error!(InvalidUsage, "NCCL_PROTO leaves no protocol for {collective}")
            } else {
                error!(InvalidUsage, "NCCL_ALGO leaves no algorithm for {collective}: oxccl has Tree, Ring and PAT")
            }
        })
    }

    /// The plan that this planner gave before, without choosing again.
    pub fn resume(&self, Recipe { request, choice, footprint }: Recipe) -> Plan<'_> {
        let job = Job::new(&self.topology, &self.policy, request, choice.algorithm);
        Plan { job, choice, footprint, stride: request.count }
    }

    /// Every algorithm for the collective, with its best plan or the reason that it has none.
    pub fn candidates(&self, request: Request) -> Result<Vec<(Algorithm, Result<Plan<'_>, Exclusion>)>> {
        request.validate(self.topology.ranks())?;
        let all = Algorithm::all_for(request.collective, self.topology.hosts(), self.topology.domains());
        ensure!(!all.is_empty(), Unsupported, "{} cannot be planned", request.collective);
        let tuned = |algorithm| self.tune(Job::new(&self.topology, &self.policy, request, algorithm));
        Ok(all.into_iter().map(|algorithm| (algorithm, tuned(algorithm))).collect())
    }

    /// For the log: where a setting or an algorithm does less to `request` than its name suggests.
    pub fn remarks(&self, request: Request) -> Vec<String> {
        let mut remarks = self.policy.remarks(&self.topology);
        let names = |name| self.policy.allows_algorithm(request.collective, name);
        if request.is_inexact()
            && !self.policy.any_order
            && names(Name::Ring)
            && !names(Name::Tree)
            && !names(Name::Pat)
        {
            remarks.push("NCCL_ALGO=Ring shapes only the phases that move data, unless OXCCL_ORDER=any".into());
        }
        if self.topology.hosts() == 1 {
            remarks.push("there is one host, so the algorithm's phases between hosts are left out".into());
        }
        remarks
    }

    /// Tries powers of two for the lanes, each with the fewest rounds that the scratch allows and with more.
    fn tune<'a>(&self, job: Job<'a>) -> Result<Plan<'a>, Exclusion> {
        self.admit(&job)?;
        let protocols = self.policy.protocols(job.request.collective);
        if protocols.is_empty() {
            return Err(Exclusion::Proto);
        }
        let (legs, period, whole) = (cost::legs(&job), job.period(), job.whole_cell_len().max(1));
        let footprint = cost::footprint(&legs);
        let lane_counts =
            (0..).map(|doublings| period << doublings).take_while(|&lanes| lanes <= MAX_LANES.max(period));
        let mut choices = Vec::new();
        for lanes in lane_counts {
            let longest = self.scratch_bytes / (lanes * footprint).max(1);
            if longest == 0 {
                break;
            }
            let fewest = whole.div_ceil(longest).next_multiple_of(lanes);
            for cell_len in [1, 4, 16, 64].map(|times| whole.div_ceil(fewest * times)) {
                let lanes = lanes.min(job.rounds(cell_len)).max(1);
                let choice = |&protocol: &Protocol| Choice { algorithm: job.algorithm, protocol, lanes, cell_len };
                choices.extend(protocols.iter().map(choice));
            }
        }
        let best = choices.into_iter().min_by_key(|&choice| cost::time_ps(&job, &legs, choice));
        best.map(|choice| Plan { job, choice, footprint, stride: job.request.count }).ok_or(Exclusion::Scratch)
    }

    fn admit(&self, job: &Job) -> Result<(), Exclusion> {
        let (collective, is_fixed) = (job.request.collective, job.order_is_fixed());
        let names = |name| self.policy.allows_algorithm(collective, name);
        let is_named = match job.algorithm {
            // These have no phase that a ring could take over, so Ring alone must not leave them with nothing.
            Algorithm::Halving { .. } if is_fixed && collective != Collective::AllReduce && names(Name::Ring) => true,
            Algorithm::Halving { .. } => names(Name::Pat) || names(Name::Tree),
            Algorithm::Exchange { .. } | Algorithm::DoubleTree { .. } => names(Name::Tree),
            Algorithm::HalvingRing { .. } | Algorithm::Ring => names(Name::Ring),
            Algorithm::Relay | Algorithm::Direct => true,
        };
        match (is_named, is_fixed && !job.algorithm.keeps_order()) {
            (false, _) => Err(Exclusion::Algo),
            (true, true) => Err(Exclusion::Order),
            (true, false) => Ok(()),
        }
    }
}
