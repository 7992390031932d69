//! One suite for every back end: each scenario runs on the CPU, on simulated GPUs, and on a real GPU if there is one.
//! The ranks are on one host, or on several that `NCCL_HOSTID` pretends.
//!
//! A test is named `platform::scenario::ranks`. It starts this same program again as its ranks, so that it can set
//! their environment, read what they print, kill one, and end them all if they hang.

mod aborts;
mod buffer;
mod case;
mod copy_engines;
mod deadlocks;
mod disagreements;
mod failures;
mod groups;
mod hosts;
mod launch;
mod lifecycle;
mod memcheck;
mod normed;
mod numerics;
mod platform;
mod policies;
mod rank;
mod recovery;
mod relay;
mod rmsnorm;
mod safe_calls;
mod scenario;
mod set_up;
mod stacks;
mod streams;
mod transfers;
mod windows;

use libtest_mimic::{Arguments, Trial};

use crate::platform::{Backend, PLATFORMS};
use crate::scenario::Scenario;

fn main() {
    let scenarios: Vec<Scenario> = [
        numerics::all,
        rmsnorm::all,
        failures::all,
        deadlocks::all,
        disagreements::all,
        set_up::all,
        safe_calls::all,
        groups::all,
        streams::all,
        transfers::all,
        windows::all,
        copy_engines::all,
        lifecycle::all,
        aborts::all,
        recovery::all,
        hosts::all,
        policies::all,
        relay::all,
        memcheck::all,
    ]
    .map(|all| all())
    .concat();
    if launch::run_as_ranks(&scenarios) {
        return;
    }
    if std::env::var_os("CONFORMANCE_IS_APART").is_some() {
        return eprintln!("skipping the conformance suite here: .ci/run runs it beside the other tests");
    }
    let arguments = Arguments::from_args();
    let has_gpu = oxccl::gpu::Gpu::count().is_ok_and(|count| count > 0);
    if !has_gpu && !arguments.list {
        eprintln!("skipping the cuda_* tests: this machine has no NVIDIA GPU");
    }
    let has_soft_roce = std::env::var_os("SOFT_ROCE_GUEST").is_some();
    if !has_soft_roce && !arguments.list {
        eprintln!("skipping the roce_* tests: .ci/rdma runs them");
    }
    let mut trials = Vec::new();
    for platform in PLATFORMS {
        for &name in platform.only.unwrap_or_default() {
            let runs = scenarios.iter().any(|it| it.name == name && !it.sizes_on(platform).is_empty());
            assert!(runs, "{} lists {name}, which does not run there", platform.name);
        }
        for &scenario in scenarios.iter().filter(|it| !it.sizes_on(platform).is_empty()) {
            let shortage = scenario.memory_shortage().inspect(|why| eprintln!("skipping {}: {why}", scenario.name));
            let lacks_device =
                platform.backend == Backend::Cuda && !has_gpu || platform.needs_soft_roce() && !has_soft_roce;
            let skipped = shortage.is_some() || lacks_device;
            for size in scenario.sizes_on(platform) {
                let name = format!("{}::{}::{size}", platform.name, scenario.name);
                let run = move || Ok(launch::run(platform, &scenario, size)?);
                trials.push(Trial::test(name, run).with_ignored_flag(skipped));
            }
        }
    }
    libtest_mimic::run(&arguments, trials).exit();
}
