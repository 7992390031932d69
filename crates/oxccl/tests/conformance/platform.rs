//! The places where a scenario can run.

use std::process::Command;

#[derive(Clone, Copy, PartialEq)]
pub enum Backend {
    Cpu,
    Simulated,
    Cuda,
}

pub struct Platform {
    pub name: &'static str,
    pub backend: Backend,
    pub ranks_per_process: usize,
    pub most_ranks: usize,
    env: &'static [(&'static str, &'static str)],
    /// What the log must say about the route that data takes.
    pub logs: Option<&'static str>,
}

const THREADS: usize = 64;
const PROCESSES: usize = 1;
const EIGHT_GPUS: (&str, &str) = ("OXCCL_SIM_GPUS", "8");

const fn platform(name: &'static str, backend: Backend, ranks_per_process: usize, most_ranks: usize) -> Platform {
    Platform { name, backend, ranks_per_process, most_ranks, env: &[], logs: None }
}

const fn through_host(name: &'static str, env: &'static [(&'static str, &'static str)], why: &'static str) -> Platform {
    Platform { env, logs: Some(why), ..platform(name, Backend::Simulated, PROCESSES, 3) }
}

pub const PLATFORMS: &[Platform] = &[
    platform("cpu_threads", Backend::Cpu, THREADS, 64),
    platform("cpu_processes", Backend::Cpu, PROCESSES, 64),
    Platform { env: &[("OXCCL_SIM_SMS", "8")], ..platform("sim_threads", Backend::Simulated, THREADS, 64) },
    Platform { env: &[("OXCCL_SIM_WAVE", "64")], ..platform("sim_processes", Backend::Simulated, PROCESSES, 9) },
    platform("sim_mixed", Backend::Simulated, 2, 5),
    Platform { env: &[EIGHT_GPUS], ..platform("sim_gpus", Backend::Simulated, 2, 8) },
    through_host("sim_gpus_no_access", &[EIGHT_GPUS, ("OXCCL_SIM_PEER_ACCESS", "no")], "cuMemSetAccess failed"),
    through_host("sim_gpus_bad_access", &[EIGHT_GPUS, ("OXCCL_SIM_PEER_ACCESS", "broken")], "does not work"),
    platform("cuda_threads", Backend::Cuda, THREADS, 64),
    platform("cuda_processes", Backend::Cuda, PROCESSES, 9),
    platform("cuda_mixed", Backend::Cuda, 2, 5),
    Platform {
        env: &[("NCCL_P2P_DISABLE", "1")],
        logs: Some("NCCL_P2P_DISABLE"),
        ..platform("cuda_through_host", Backend::Cuda, THREADS, 3)
    },
];

impl Platform {
    pub fn has_gpu(&self) -> bool {
        self.backend != Backend::Cpu
    }

    pub fn has_processes(&self) -> bool {
        self.ranks_per_process == PROCESSES
    }

    pub fn has_threads(&self) -> bool {
        self.ranks_per_process == THREADS
    }

    /// One platform of each back end, for what does not depend on where the ranks are.
    pub fn is_first_of_its_kind(&self) -> bool {
        self.name.ends_with("_threads")
    }

    /// Where the slowest scenarios run: on all of a real GPU's platforms, and once on each other back end.
    pub fn takes_heavy_work(&self) -> bool {
        self.backend == Backend::Cuda || matches!(self.name, "cpu_processes" | "sim_gpus")
    }

    /// Once it is set up, bad peer access is the same as none.
    pub fn runs(&self, scenario: &str) -> bool {
        self.name != "sim_gpus_bad_access"
            || matches!(scenario, "known_values" | "without_peer_access_windows_are_staged")
    }

    /// Whether ranks can map each other's windows.
    pub fn reaches_peers(&self) -> bool {
        self.logs.is_none()
    }

    pub fn configure(&self, command: &mut Command) {
        command.env("OXCCL_DEVICE", if self.has_gpu() { "cuda" } else { "cpu" }).envs(self.env.iter().copied());
        if self.logs.is_some() {
            command.env("NCCL_DEBUG", "INFO");
        }
        if self.backend == Backend::Simulated {
            let library = oxccl_sim::library();
            command.env("OXCCL_CUDA_LIBRARY", &library).env("OXCCL_NVRTC_LIBRARY", &library);
            command.env("OXCCL_CACHE_DIR", concat!(env!("CARGO_TARGET_TMPDIR"), "/kernels"));
        }
    }
}
