//! The library as C programs see it.

mod amd;
mod device;
mod device_compilers;
mod exports;
mod fnuz;
mod gin;
mod headers;
mod layouts;
mod settings;
mod support;

use std::path::Path;

use support::{Program, succeed};

/// One test for each named scenario of a program.
macro_rules! scenarios {
    ($($program:ident: $($scenario:ident)*;)*) => {$(
        mod $program {$(
            #[test]
            fn $scenario() {
                let program = super::Program::build(concat!(stringify!($program), ".c"));
                super::succeed(program.command().arg(stringify!($scenario)));
            }
        )*}
    )*};
}

scenarios! {
    collectives: alone threads processes one_thread from_env type_codes;
    groups: nested per_thread refusal_cancels_all inits failed_inits destroy_before_end at_exit simulated;
    bad_input: communicators outputs calls inits configs last_error;
    transfers: any_order small_send to_self parts refusals disagreement;
    operators: scalars lifetime refusals;
    rmsnorm: in_place to_fp8 refusals;
    moe: experts_alone layer exchange outlasts_its_communicator;
    call_configs: twins selections refusals;
    memory: allocations hints;
    windows: in_a_group outlast_free refusals after_failure one_sided bad_signals;
    split: colors in_a_group inheritance;
    queries: suspend properties old_properties teams odds_and_ends;
    non_blocking: init in_a_group abort_init failed_init split abort_split other_waits mixed_group from_env;
    recovery: revoking in_a_group in_the_background giving_up refusals killed_ranks;
    hosts: order teams many_ranks;
    deadlocks: both_receive_first opposite_order idle_threads late_thread opposite_groups no_group;
    cost: no_allocation;
    rccl: all_to_all bias routes;
    failures: mismatch killed_rank timeout abort_from_another_thread destroy_from_another_thread;
}

#[test]
fn errors_are_printed_if_nccl_debug_asks() {
    let program = Program::build("bad_input.c");
    let printed = |level| succeed(program.command().arg("outputs").env("NCCL_DEBUG", level)).stderr;
    assert!(printed("WARN").contains("WARN ncclCommCount: count is null"));
    assert_eq!(printed("VERSION"), "");
}

/// One test for each named scenario of `gpu.c`, on two simulated GPUs.
macro_rules! gpu_scenarios {
    ($($scenario:ident)*) => {
        mod gpu {$(
            #[test]
            fn $scenario() {
                super::on_simulated_gpus(stringify!($scenario));
            }
        )*}
    };
}

gpu_scenarios! {
    one_thread events transfers scalars windows segmented_windows policies split_and_suspend non_blocking recovery
    destroy_frees_a_failed_exchanges_stream
}

fn on_simulated_gpus(scenario: &str) {
    let (program, simulator) = (Program::build("gpu.c"), oxccl_sim::library());
    let mut command = program.command();
    command.arg(scenario).env("OXCCL_DEVICE", "cuda").env("OXCCL_SIM_GPUS", "2");
    command.env("OXCCL_CUDA_LIBRARY", &simulator).env("OXCCL_NVRTC_LIBRARY", &simulator);
    succeed(command.env("OXCCL_CACHE_DIR", Path::new(env!("CARGO_TARGET_TMPDIR")).join("kernels")));
}
