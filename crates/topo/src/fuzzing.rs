//! The fuzzer's entry: a topology file.

use oxccl_fuzzing::with_file;

use crate::{Machine, Origin};

/// A machine that is taken answers every question, and its dump reads back with the same GPUs.
pub fn run(bytes: &[u8]) {
    let Ok(mut machine) = with_file(bytes, Machine::from_file) else { return };
    let (gpus, dump) = (machine.gpu_count(), machine.to_xml());
    let again = with_file(dump.as_bytes(), Machine::from_file).unwrap_or_else(|why| panic!("{why}, in {dump}"));
    assert_eq!(again.gpu_count(), gpus, "{dump}");
    machine.correct(&again);
    assert!(machine.to_string().lines().count() >= machine.gpus.len());
    assert!(machine.routes(3).iter().all(|route| !route.nics.is_empty()));
    let on_cores = Origin::Cores { cores: vec![0, 33], local_rank: 1, local_ranks: 3 };
    for origin in gpus.checked_sub(1).map(Origin::Gpu).into_iter().chain([on_cores]) {
        let mut names = machine.site(&origin).nic_names.concat();
        names.sort();
        assert!(names.is_sorted_by(|one, other| one < other), "{names:?}");
    }
}

#[test]
fn the_seeds_pass() {
    oxccl_fuzzing::replay("topology", run);
}
