//! The fault that `benches/on-gpu` plants, to see that compute-sanitizer finds faults at all.

use oxccl::raw::Collective;

use crate::buffer::is_unguarded;
use crate::case::{Case, Prepared};
use crate::rank::Rank;
use crate::scenario::{Scenario, scenario};

pub fn all() -> Vec<Scenario> {
    vec![scenario!(an_input_is_one_element_short, [2], applies: |it| it.name == "cuda_processes" && is_unguarded())]
}

/// Without the sanitizer nothing shows, since the driver rounds allocations up.
fn an_input_is_one_element_short(rank: &Rank) {
    let (comm, short) = (rank.join(), rank.buffer(&[0; 4 * 1000], 0));
    let mut prepared = Prepared::new(rank.stream.as_ref(), &comm, Case::new(Collective::AllReduce, 1001));
    prepared.call.send = short.as_ptr();
    rank.complete(&comm, prepared.call).unwrap();
}
