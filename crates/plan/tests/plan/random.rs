//! Topologies, settings and calls that replay from a seed.

use oxccl_core::{Collective, DataType, ReduceOp};
use oxccl_plan::{Planner, Request, Topology};

use crate::support::policy;

pub struct Random(oxccl_reference::Random);

impl Random {
    pub fn new(seed: u64) -> Self {
        Self(oxccl_reference::Random(seed))
    }

    pub fn below(&mut self, limit: usize) -> usize {
        self.0.up_to(limit - 1)
    }

    pub fn one_in(&mut self, times: usize) -> bool {
        self.below(times) == 0
    }

    pub fn pick<T: Copy>(&mut self, among: &[T]) -> T {
        among[self.below(among.len())]
    }

    fn shuffled<T>(&mut self, items: impl Iterator<Item = T>) -> Vec<T> {
        let mut items = Vec::from_iter(items);
        self.0.shuffle(&mut items);
        items
    }

    /// Hosts of equal or of different sizes, with ranks in a row or scattered, in up to three domains.
    pub fn planner(&mut self, most_hosts: usize, most_ranks: usize) -> Planner {
        let (hosts, largest) = (1 + self.below(most_hosts), 1 + self.below(most_ranks));
        let spread = if self.one_in(2) { 1 } else { 1 + self.below(largest) };
        let mut seats = Vec::from_iter((0..hosts as u64).flat_map(|host| vec![host; largest - self.below(spread)]));
        if self.one_in(2) {
            seats = self.shuffled(seats.into_iter());
        }
        let domains = 1 + self.below(3);
        let topology = Topology::new(seats).unwrap().with_domains(|_| self.below(domains) as u64);
        let topology = topology.with_devices(|_| self.below(8));
        let order = self.pick(&["fixed", "any"]);
        let (rings, trees) = (self.routes(largest, Self::ring), self.routes(largest, Self::tree));
        Planner::new(
            topology,
            policy(&[("OXCCL_ORDER", order), ("NCCL_RINGS", &rings), ("RCCL_TREES", &trees)]).unwrap(),
        )
    }

    pub fn request(&mut self, collective: Collective, ranks: usize, most_count: usize) -> Request {
        let count = if collective == Collective::Barrier { 0 } else { 1 + self.below(most_count) };
        let mut request = Request::new(collective, count, self.pick(DataType::NCCL));
        request.root = self.below(ranks);
        if collective.reduces() {
            request.op = self.pick(&[ReduceOp::NCCL, &[ReduceOp::Sum, ReduceOp::Avg]].concat());
            request.premultiplied = request.op == ReduceOp::Sum && self.one_in(2);
            request.biased = collective == Collective::AllReduce && self.one_in(3);
        }
        request
    }

    /// Mostly none; else up to three for each size of host.
    fn routes(&mut self, largest: usize, write: fn(&mut Self, &[usize]) -> String) -> String {
        let mut routes = Vec::new();
        for size in 1..=if self.one_in(4) { largest } else { 0 } {
            for _ in 0..=self.below(3) {
                let gpus = self.shuffled(0..size);
                routes.push(write(self, &gpus));
            }
        }
        routes.join("|")
    }

    fn ring(&mut self, gpus: &[usize]) -> String {
        Vec::from_iter(gpus.iter().map(usize::to_string)).join(" ")
    }

    fn tree(&mut self, gpus: &[usize]) -> String {
        let each = (gpus.len() - 1).div_ceil(1 + self.below(3)).max(1);
        format!("({}{})", gpus[0], String::from_iter(gpus[1..].chunks(each).map(|subtree| self.tree(subtree))))
    }
}
