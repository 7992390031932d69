//! The fuzzer's entry: all that a rank reads from its peers in a cluster.

use oxccl_core::{Collective, DataType};
use oxccl_fuzzing::Input;
use oxccl_plan::{Planner, Policy, Request};

use crate::mesh::fuzzing::{control, greeting, puts};
use crate::stream::fuzzing::frames;
use crate::{Card, Directory};

/// The first byte chooses the parser.
pub fn run(bytes: &[u8]) {
    let (mut input, parsers) = (Input(bytes), [cards, greeting, control, frames, puts]);
    parsers[input.below(parsers.len())](input);
}

/// Whatever the ranks say of themselves, both ends of a link take the same route, and a call can be planned.
fn cards(mut input: Input) {
    let cards = Vec::from_iter(std::iter::from_fn(|| input.value::<Card>()).take(8));
    let Ok(directory) = Directory::new(cards) else { return };
    for rank in 0..directory.topology().ranks() {
        assert_eq!(directory.route(0, rank), directory.route(rank, 0));
        directory.is_crowded(rank);
    }
    assert!((1..=16).contains(&directory.streams()));
    let planner = Planner::new(directory.topology().clone(), Policy::default());
    planner.plan(Request::new(Collective::AllReduce, 1 << 30, DataType::F32)).unwrap();
}

#[test]
fn the_seeds_pass() {
    oxccl_fuzzing::replay("links", run);
}
