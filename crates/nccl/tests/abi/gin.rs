//! GIN, on the simulated GPU. A placement is the number of ranks, of processes and of pretended hosts.

use std::process::Command;

use crate::device::{example_passes, simulated};
use crate::support::succeed;

fn program(wave: u32) -> Command {
    simulated("crates/nccl/tests/abi/device/gin.cu", wave)
}

#[track_caller]
fn run(command: &mut Command, scenario: &str, placement: [usize; 3]) {
    succeed(command.arg(scenario).args(placement.map(|count| count.to_string())));
}

#[test]
fn each_call_works_through_shared_memory_and_tcp() {
    for placement in [[1, 1, 1], [3, 1, 1], [4, 2, 2]] {
        run(&mut program(32), "calls", placement);
    }
    run(program(32).env("OXCCL_SIM_GPUS", "2").env("OXCCL_SIM_PEER_ACCESS", "no"), "calls", [2, 2, 1]);
}

#[test]
fn each_call_works_in_waves_of_64() {
    run(&mut program(64), "calls", [2, 1, 1]);
}

#[test]
fn waiting_threads_need_no_kernel_of_ours() {
    run(&mut program(32), "without_porter", [2, 1, 1]);
}

#[test]
fn there_are_4096_barriers_and_signals() {
    run(&mut program(32), "barriers", [2, 1, 1]);
}

#[test]
fn a_sender_needs_no_kernel_of_its_peer_and_may_leave() {
    for placement in [[2, 2, 1], [2, 2, 2]] {
        run(&mut program(32), "flood", placement);
    }
}

#[test]
fn a_mistake_fails_the_communicator_and_writes_nothing() {
    run(&mut program(32), "mistakes", [2, 2, 1]);
    run(&mut program(32), "no_gin", [1, 1, 1]);
}

#[test]
fn an_abort_ends_every_wait() {
    run(&mut program(32), "aborts", [2, 2, 1]);
}

#[test]
fn a_wait_names_the_rank_that_was_killed_or_has_left() {
    for placement in [[2, 2, 1], [3, 3, 3]] {
        run(&mut program(32), "losses", placement);
    }
}

#[test]
fn a_timeout_names_the_late_rank() {
    run(program(32).env("OXCCL_TIMEOUT", "3"), "timeout", [2, 2, 1]);
}

#[test]
fn the_gin_example_passes() {
    for flags in ["-n 3", "-n 4 --hosts 2"] {
        example_passes(&mut simulated("examples/device_api/rmsnorm_gin.cu", 32), flags);
    }
}

#[test]
fn the_hybrid_example_passes() {
    for flags in ["-n 2", "-n 4 --hosts 2", "-n 3 --hosts 3"] {
        example_passes(&mut simulated("examples/device_api/rmsnorm_hybrid.cu", 32), flags);
    }
}
