//! Trees, up which a shard is reduced and down which it is broadcast. None reduces in the fixed order.
//!
//! In the *double binary tree*, as in NCCL, hosts are nodes in order, so that odd places are leaves. The second tree is
//! its mirror image, or for an odd number of hosts is shifted by one, which makes those leaves its inner nodes. Lanes
//! take the two in turn, so a host sends two shards for each in all, to at most four peers, over a logarithmic depth.
//!
//! With hosts sorted by domain, the upper edges of such a tree cross between domains, one after another. The *compact*
//! layout, as in RCCL, deals the first half of the hosts to the even places and the second to the odd ones. With two
//! equal domains, only edges to leaves then cross, so a path crosses once; but there are many more of them.
//!
//! In a call with a root, both trees hang from it, and the second shifts only the other hosts. A *chain* is the ring
//! cut open at the root. `RCCL_TREES` gives an all-reduce trees within the host.

use super::builder::Builder;
use super::stage::{Stage, Steps};
use crate::request::Ending;
use crate::{Algorithm, Arithmetic, Cells, Phase, Span};

/// A node's neighbours, as places, hosts or ranks.
#[derive(Debug)]
struct Node {
    parent: Option<usize>,
    children: Vec<usize>,
}

impl Node {
    fn map(self, name: impl Fn(usize) -> usize) -> Self {
        Self { parent: self.parent.map(&name), children: self.children.into_iter().map(name).collect() }
    }

    fn in_chain(place: usize, size: usize) -> Self {
        Self { parent: place.checked_sub(1), children: (place + 1..size).take(1).collect() }
    }

    /// A place's height is its number of trailing zeros. Place 0 is above all, with one child.
    fn in_binary_tree(place: usize, size: usize) -> Self {
        let reach = if place == 0 { size.next_power_of_two() } else { 1 << place.trailing_zeros() };
        let left = (place > 0 && reach > 1).then(|| place - reach / 2);
        let right = (0..reach.ilog2()).rev().map(|height| place + (1 << height)).find(|&child| child < size);
        let is_left_child = place & (reach * 2) == 0 && place + reach < size;
        let parent = if place == 0 { None } else { Some(if is_left_child { place + reach } else { place - reach }) };
        Self { parent, children: left.into_iter().chain(right).collect() }
    }

    fn in_rooted_double_tree(place: usize, size: usize, is_second: bool) -> Self {
        let turn =
            |place: usize, by: usize| if is_second && place > 0 { (place - 1 + by) % (size - 1) + 1 } else { place };
        Self::in_binary_tree(turn(place, size - 2), size).map(|other| turn(other, 1))
    }

    fn in_double_tree(place: usize, size: usize, is_second: bool, compact: bool) -> Self {
        let evens = size.div_ceil(2);
        let deal = |place| if place < evens { 2 * place } else { 2 * (place - evens) + 1 };
        let collect = |place: usize| place / 2 + place % 2 * evens;
        let turn = |place: usize, shift: usize| match (is_second, size % 2) {
            (false, _) => place,
            (true, 0) => size - 1 - place,
            (true, _) => (place + shift) % size,
        };
        let node = Self::in_binary_tree(turn(if compact { deal(place) } else { place }, size - 1), size);
        node.map(|other| turn(other, 1)).map(|other| if compact { collect(other) } else { other })
    }
}

impl Builder<'_> {
    /// All-reduces `shard` along the rail.
    pub fn double_tree(&mut self, compact: bool, shard: Span) -> Span {
        let node = self.node_in_double_tree(compact).map(|host| self.rail_peer(host));
        self.all_reduce_on(&node, shard)
    }

    /// Reduces or broadcasts along the rail, on a chain or a double tree.
    pub fn rooted_tree(&mut self, shard: Option<Span>) -> Option<Span> {
        let (topology, numerics) = (self.job.topology, self.job.numerics);
        let (hosts, first) = (topology.hosts(), topology.place_of(self.root_host()?));
        let place = (topology.place_of(self.host) + hosts - first) % hosts;
        let node = match self.job.algorithm {
            Algorithm::Ring => Node::in_chain(place, hosts),
            _ => Node::in_rooted_double_tree(place, hosts, self.takes_second_tree()),
        };
        let node = node.map(|place| self.rail_peer(topology.host_at(first + place)));
        if self.job.request.combines() {
            self.reduce_up(Phase::BetweenHosts, &node, shard?, numerics.total)
        } else {
            Some(self.broadcast_down(Phase::BetweenHosts, &node, shard, self.job.grid.shard(self.local)))
        }
    }

    /// A whole all-reduce: up this lane's tree in each host, through a double tree of their roots, and down again.
    pub fn through_host_trees(&mut self, compact: bool) {
        let (job, lane, members) = (self.job, self.lane, self.members);
        let tree_of = |host| {
            let trees = Vec::from_iter(job.policy.trees(job.topology.members(host).len()));
            trees[lane % trees.len()]
        };
        let tree = tree_of(self.host);
        let rank_on = |host, nth| job.topology.members(host)[job.topology.on_device(host, nth)];
        let own = (0..members.len()).find(|&nth| rank_on(self.host, nth) == self.rank).expect("each rank has a device");
        let node = Node { parent: tree.parent(own), children: tree.children(own).collect() };
        let node = node.map(|nth| rank_on(self.host, nth));
        let mut own = job.input(job.grid.all());
        if job.request.premultiplied {
            let (mut steps, product) = (Steps::default(), self.scratch.take(own.cells, job.numerics.operand));
            steps.reduce([own], product, Arithmetic { premultiply: true, ..Arithmetic::default() });
            self.stages.push(Stage::listed(Phase::WithinHost, steps));
            own = product;
        }
        let mut held = self.reduce_up(Phase::WithinHost, &node, own, job.numerics.partial);
        if let Some(partial) = held.filter(|_| job.topology.hosts() > 1) {
            let roots = self.node_in_double_tree(compact).map(|host| rank_on(host, tree_of(host).root()));
            held = Some(self.all_reduce_on(&roots, partial));
        }
        let total = self.broadcast_down(Phase::WithinHost, &node, held, own.cells);
        self.deliver(total);
    }

    fn takes_second_tree(&self) -> bool {
        self.lane >= self.job.period() / 2
    }

    fn node_in_double_tree(&self, compact: bool) -> Node {
        let (topology, is_second) = (self.job.topology, self.takes_second_tree());
        let node = Node::in_double_tree(topology.place_of(self.host), topology.hosts(), is_second, compact);
        node.map(|place| topology.host_at(place))
    }

    fn all_reduce_on(&mut self, node: &Node, own: Span) -> Span {
        let total = self.reduce_up(Phase::BetweenHosts, node, own, self.job.numerics.total);
        self.broadcast_down(Phase::BetweenHosts, node, total, own.cells)
    }

    /// Gives the root the result.
    fn reduce_up(&mut self, phase: Phase, node: &Node, own: Span, at_root: Ending) -> Option<Span> {
        let (mut steps, mut operands, hop) = (Steps::default(), vec![own], self.job.numerics.hop);
        for &child in &node.children {
            operands.push(self.scratch.take(own.cells, hop));
            steps.credit(child, operands[operands.len() - 1]);
        }
        node.children.iter().for_each(|&child| steps.receive(child));
        let ending = if node.parent.is_some() { Ending::plain(hop) } else { at_root };
        let mut sum = own;
        if node.parent.is_none() || operands.len() > 1 || own.width != hop {
            sum = self.scratch.take(own.cells, ending.width);
            steps.reduce(operands, sum, ending.arithmetic);
        }
        if let Some(parent) = node.parent {
            steps.send(parent, sum);
        }
        self.stages.push(Stage::listed(phase, steps));
        node.parent.is_none().then_some(sum)
    }

    /// Gives every node what the root has.
    fn broadcast_down(&mut self, phase: Phase, node: &Node, at_root: Option<Span>, cells: Cells) -> Span {
        let mut steps = Steps::default();
        let held = at_root.unwrap_or_else(|| self.scratch.take(cells, self.job.numerics.total.width));
        if let Some(parent) = node.parent {
            steps.credit(parent, held);
            steps.receive(parent);
        }
        node.children.iter().for_each(|&child| steps.send(child, held));
        self.stages.push(Stage::listed(phase, steps));
        held
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_tree_of_fourteen_is_nccls() {
        let parents = Vec::from_iter((1..14).filter_map(|place| Node::in_binary_tree(place, 14).parent));
        assert_eq!(parents, [2, 4, 2, 8, 6, 4, 6, 0, 10, 12, 10, 8, 12]);
    }

    #[test]
    fn at_most_one_host_is_an_inner_node_of_both_trees() {
        for (size, compact) in (2..70).flat_map(|size| [(size, false), (size, true)]) {
            let is_inner = |place, second| !Node::in_double_tree(place, size, second, compact).children.is_empty();
            assert!((0..size).filter(|&place| is_inner(place, false) && is_inner(place, true)).count() <= size % 2);
        }
    }

    #[test]
    fn below_a_root_too_at_most_one_host_is_an_inner_node_of_both() {
        for size in 2..70 {
            let is_inner = |place, second| !Node::in_rooted_double_tree(place, size, second).children.is_empty();
            assert!((1..size).filter(|&place| is_inner(place, false) && is_inner(place, true)).count() <= 1);
        }
    }

    #[test]
    fn the_compact_layout_crosses_between_two_domains_only_at_leaves() {
        let inner_crossings = |size: usize, second, compact| {
            let nodes = (0..size).map(|place| (place, Node::in_double_tree(place, size, second, compact)));
            let inner = nodes.filter(|(_, node)| !node.children.is_empty());
            inner.filter(|(place, node)| node.parent.is_some_and(|up| (up < size / 2) != (*place < size / 2))).count()
        };
        for (size, second) in (8..70).step_by(2).flat_map(|size| [(size, false), (size, true)]) {
            assert_eq!(inner_crossings(size, second, true), 0, "{size}");
            assert!(inner_crossings(size, second, false) > 0, "{size}");
        }
    }
}
