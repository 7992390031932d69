//! Dispatch and combine. A test is named `exchange::platform::scenario`, and those of `gpu_*` need a real GPU.

mod case;
mod failures;
mod ranks;
mod results;

use self::ranks::{Backend, Platform};

macro_rules! platforms {
    ($($(#[$attribute:meta])? $name:ident = $platform:expr => $scenarios:tt;)*) => {$(
        mod $name {
            use super::*;
            const PLATFORM: Platform = $platform;
            platforms!(@tests [$($attribute)?] $scenarios);
        }
    )*};
    (@tests $attribute:tt [$($module:ident::$scenario:ident),*]) => {
        $(platforms!(@test $attribute $module $scenario);)*
    };
    (@test [$($attribute:meta)?] $module:ident $scenario:ident) => {
        #[test]
        $(#[$attribute])?
        fn $scenario() {
            PLATFORM.run($module::$scenario);
        }
    };
}

const WAVE_64: (&str, &str) = ("OXCCL_SIM_WAVE", "64");
const HIP: (&str, &str) = ("OXCCL_DEVICE", "hip");
/// Kernels that wait for each other need a hardware queue each. A GPU has room for few such processes at once.
const MANY_QUEUES: (&str, &str) = ("CUDA_DEVICE_MAX_CONNECTIONS", "32");
const EIGHT_GPUS: (&str, &str) = ("OXCCL_SIM_GPUS", "8");
const NO_ACCESS: (&str, &str) = ("OXCCL_SIM_PEER_ACCESS", "no");

const fn cpu(ranks: usize, per_process: usize) -> Platform {
    Platform { backend: Backend::Cpu, ranks, per_process, hosts: &[], settings: &[] }
}

const fn sim(ranks: usize, per_process: usize, settings: &'static [(&'static str, &'static str)]) -> Platform {
    Platform { backend: Backend::Simulated, settings, ..cpu(ranks, per_process) }
}

const fn gpu(ranks: usize, per_process: usize) -> Platform {
    Platform { backend: Backend::Gpu, ..cpu(ranks, per_process) }
}

platforms! {
    cpu_alone = cpu(1, 1) => [results::every_form, results::safe_calls];
    cpu_threads = cpu(5, 5)
        => [results::every_form, results::halves, results::safe_calls, failures::refusals, failures::faults];
    cpu_processes = cpu(3, 1) => [results::halves, failures::abort, failures::late_rank, failures::killed_rank];
    cpu_hosts = Platform { hosts: &[0, 1, 0, 2], ..cpu(4, 1) }
        => [results::every_form, results::halves, failures::faults, failures::abort, failures::killed_rank];

    sim_alone = sim(1, 1, &[]) => [results::every_form, results::graphs, failures::replays_out_of_turn];
    sim_threads = sim(3, 3, &[]) => [
        results::every_form, results::halves, results::safe_calls, results::graphs, failures::refusals,
        failures::faults, failures::a_held_stream
    ];
    sim_processes = sim(3, 1, &[WAVE_64]) => [results::every_form, failures::abort, failures::killed_rank];
    sim_gpus = sim(3, 1, &[EIGHT_GPUS]) => [
        results::halves, results::graphs, results::racing, failures::faults, failures::abort, failures::late_rank,
        failures::killed_rank, failures::abort_before_a_send, failures::mixed_devices
    ];
    sim_hip = sim(3, 3, &[HIP, WAVE_64]) => [results::halves, results::graphs];
    sim_no_access = sim(2, 2, &[EIGHT_GPUS, NO_ACCESS]) => [results::halves];
    sim_hosts = Platform { hosts: &[0, 0, 1, 1], ..sim(4, 2, &[EIGHT_GPUS, WAVE_64]) }
        => [results::every_form, results::graphs];
    sim_lone_hosts = Platform { hosts: &[0, 1, 2], ..sim(3, 1, &[EIGHT_GPUS]) }
        => [failures::faults, failures::abort, failures::late_rank, failures::killed_rank];
    sim_hosts_on_one_gpu = Platform { hosts: &[0, 0, 1], ..sim(3, 2, &[]) } => [results::halves];

    #[ignore = "it needs a GPU"]
    gpu_alone = gpu(1, 1) => [results::every_form, results::graphs, results::small, failures::replays_out_of_turn];
    #[ignore = "it needs a GPU"]
    gpu_threads = Platform { settings: &[MANY_QUEUES], ..gpu(4, 4) } => [
        results::every_form, results::halves, results::safe_calls, results::graphs, results::large, results::small,
        results::racing, failures::refusals, failures::faults, failures::abort, failures::a_held_stream
    ];
    #[ignore = "it needs a GPU"]
    gpu_processes = gpu(3, 1) => [results::every_form, results::graphs, failures::abort, failures::killed_rank];
    #[ignore = "it needs a GPU"]
    gpu_hosts = Platform { hosts: &[0, 0, 1, 1], settings: &[MANY_QUEUES], ..gpu(4, 2) }
        => [results::every_form, results::graphs, results::large, results::racing];
    #[ignore = "it needs a GPU"]
    gpu_lone_hosts = Platform { hosts: &[0, 1], ..gpu(2, 1) } => [results::halves, results::small, failures::faults];
}
