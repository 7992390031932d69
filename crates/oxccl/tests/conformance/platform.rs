//! The places where a scenario can run.

use std::ops::RangeInclusive;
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
    /// The numbers of ranks that it takes.
    pub ranks: RangeInclusive<usize>,
    /// Whether its ranks need the cluster engine.
    pub is_cluster: bool,
    /// The `NCCL_HOSTID` of a rank. Those of one process share it.
    host_id: Option<fn(usize) -> usize>,
    /// Whether every third rank, from rank 1, is on the CPU and not on the back end.
    mixes_devices: bool,
    /// If it differs little from another platform, the scenarios that are enough.
    pub only: Option<&'static [&'static str]>,
    env: &'static [(&'static str, &'static str)],
    /// What the log must say about the route that data takes.
    pub logs: Option<&'static str>,
}

pub const MOST_RANKS: usize = 256;
const THREADS: usize = 64;
const PROCESSES: usize = 1;
const EIGHT_GPUS: (&str, &str) = ("OXCCL_SIM_GPUS", "8");
/// Its odd ranks use HIP.
const TWO_VENDORS: &str = "sim_two_vendors";
const WAVE_64: (&str, &str) = ("OXCCL_SIM_WAVE", "64");
const NO_ACCESS: (&str, &str) = ("OXCCL_SIM_PEER_ACCESS", "no");
const HIP: (&str, &str) = ("OXCCL_DEVICE", "hip");

const fn platform(name: &'static str, backend: Backend, ranks_per_process: usize, most_ranks: usize) -> Platform {
    let (ranks, is_cluster, host_id, mixes_devices) = (1..=most_ranks, false, None, false);
    Platform {
        name,
        backend,
        ranks_per_process,
        ranks,
        is_cluster,
        host_id,
        mixes_devices,
        only: None,
        env: &[],
        logs: None,
    }
}

const fn through_host(name: &'static str, env: &'static [(&'static str, &'static str)], why: &'static str) -> Platform {
    Platform { env, logs: Some(why), ..platform(name, Backend::Simulated, PROCESSES, 3) }
}

const fn simulated_hip(
    name: &'static str,
    ranks_per_process: usize,
    env: &'static [(&'static str, &'static str)],
    only: &'static [&'static str],
) -> Platform {
    Platform { env, only: Some(only), ..platform(name, Backend::Simulated, ranks_per_process, 4) }
}

/// It starts at the fewest ranks that make it differ from the platforms before it.
const fn cluster(
    name: &'static str,
    backend: Backend,
    ranks_per_process: usize,
    ranks: RangeInclusive<usize>,
) -> Platform {
    Platform { ranks, is_cluster: true, ..platform(name, backend, ranks_per_process, 0) }
}

const fn lone_hosts(name: &'static str, backend: Backend, most_ranks: usize) -> Platform {
    Platform { host_id: Some(|rank| rank), ..cluster(name, backend, PROCESSES, 2..=most_ranks) }
}

/// Six ranks are {0, 2, 4}, {1, 5} and {3}. The ids are not in the order of the hosts.
const fn uneven_hosts(name: &'static str, backend: Backend, most_ranks: usize) -> Platform {
    let host_id = |rank: usize| [7, 3, 7, 5, 7, 3, 1, 5, 0][rank % 9];
    Platform { host_id: Some(host_id), ..cluster(name, backend, PROCESSES, 3..=most_ranks) }
}

const fn paired_hosts(name: &'static str, backend: Backend) -> Platform {
    Platform { host_id: Some(|rank| rank / 2), ..cluster(name, backend, 2, 4..=6) }
}

/// Two hosts, whose ranks are processes that share a GPU.
const fn alternating_hosts(name: &'static str, backend: Backend) -> Platform {
    Platform {
        host_id: Some(|rank| rank % 2),
        only: Some(ESSENTIALS_AND_RAILS),
        ..cluster(name, backend, PROCESSES, 4..=6)
    }
}

const fn with_cpu(name: &'static str, backend: Backend) -> Platform {
    Platform { mixes_devices: true, ..cluster(name, backend, PROCESSES, 2..=4) }
}

const fn with_cpu_hosts(name: &'static str, backend: Backend) -> Platform {
    Platform { mixes_devices: true, only: Some(ESSENTIALS), ranks: 4..=6, ..uneven_hosts(name, backend, 6) }
}

/// Emulation is slow, so it takes few ranks and scenarios. The log must show that verbs carried them.
const fn soft_roce(name: &'static str, env: &'static [(&'static str, &'static str)], logs: &'static str) -> Platform {
    Platform { env, logs: Some(logs), only: Some(OVER_RDMA), ..lone_hosts(name, Backend::Cpu, 3) }
}

/// Those that use what HIP does differently.
const ON_HIP: &[&str] = &[
    "any_number_of_ranks",
    "known_values",
    "a_graph_replays_with_new_input_while_a_rank_lags",
    "calls_keep_their_order_across_streams",
    "ranks_pass_different_kinds_of_memory",
    "a_group_takes_messages_in_any_order",
    "collectives_on_windows_are_direct",
    "puts_arrive_before_their_signals",
    "copy_engines_run_every_collective",
    "copy_engines_replay_in_a_graph",
    "copy_engines_do_not_believe_an_aborted_rank",
    "all_outlasts_a_suspension",
    "counters_pass_two_to_the_thirty_second",
];

const OVER_RDMA: &[&str] = &[
    "any_number_of_ranks",
    "a_killed_rank_is_named",
    "an_exit_after_the_last_call_is_no_error",
    "messages_of_every_size_go_round_a_ring",
    "a_group_takes_messages_in_any_order",
    "small_sends_finish_without_their_receives",
    "collectives_take_windows_in_a_cluster",
    "puts_arrive_before_their_signals",
    "survivors_go_on_without_a_killed_rank",
    "ranks_leave_and_come_back",
];
const ROCE_PORTS: (&str, &str) = ("NCCL_IB_HCA", "=rxe0,rxe1");
const NET_LOG: (&str, &str) = ("NCCL_DEBUG_SUBSYS", "INIT,NET");

const ESSENTIALS: &[&str] = ESSENTIALS_AND_RAILS.split_at(4).1;
const ESSENTIALS_AND_RAILS: &[&str] = &[
    "rails_give_the_same_bits",
    "a_neighbour_that_fails_in_set_up_is_named",
    "neighbours_are_named_by_their_ranks",
    "a_graph_replays_messages_near_and_far",
    "any_number_of_ranks",
    "rmsnorm_of_any_number_of_ranks",
    "hosts_add_first_and_round_their_partials",
    "a_killed_rank_is_named",
    "puts_arrive_before_their_signals",
    "splits_keep_their_ranks_hosts",
    "survivors_go_on_without_a_killed_rank",
];

/// Platforms that differ little from another, and so leave the costly scenarios to it.
const VARIANTS: &[&str] =
    &["sim_mixed", "sim_gpus_no_access", "cpu_uneven_hosts", "cpu_sockets", "sim_paired_hosts", "sim_with_cpu"];

const COSTLY: &[&str] = &[
    "many_rounds",
    "every_size_and_alignment",
    "every_disagreement_is_named",
    "messages_of_every_size_go_round_a_ring",
    "a_group_meets_calls_made_one_by_one",
    "a_group_spans_communicators_and_streams",
    "a_late_rank_is_reported_once_and_waited_for",
    "a_late_rank_is_an_error_past_the_timeout",
    "all_outlasts_a_suspension",
    "counters_pass_two_to_the_thirty_second",
    "communicators_run_side_by_side",
];

pub const PLATFORMS: &[Platform] = &[
    platform("cpu_threads", Backend::Cpu, THREADS, 64),
    platform("cpu_processes", Backend::Cpu, PROCESSES, 64),
    Platform { env: &[("OXCCL_SIM_SMS", "8")], ..platform("sim_threads", Backend::Simulated, THREADS, 64) },
    Platform { env: &[WAVE_64], ..platform("sim_processes", Backend::Simulated, PROCESSES, 9) },
    platform("sim_mixed", Backend::Simulated, 2, 5),
    Platform { env: &[EIGHT_GPUS], ..platform("sim_gpus", Backend::Simulated, 2, 8) },
    through_host("sim_gpus_no_access", &[EIGHT_GPUS, NO_ACCESS], "cuMemSetAccess failed"),
    Platform {
        only: Some(&["known_values", "without_peer_access_windows_are_staged"]),
        ..through_host("sim_gpus_bad_access", &[EIGHT_GPUS, ("OXCCL_SIM_PEER_ACCESS", "broken")], "does not work")
    },
    simulated_hip("sim_hip_siblings", THREADS, &[HIP, WAVE_64, ("OXCCL_PACKET_BYTES", "8192")], ON_HIP),
    // At wave 64 the kernels for any type have AMD's form.
    simulated_hip(
        "sim_hip_types",
        THREADS,
        &[HIP, WAVE_64],
        &["types_and_operators_that_nccl_lacks", "scales_and_biases_of_every_type"],
    ),
    simulated_hip("sim_hip_processes", PROCESSES, &[HIP, WAVE_64], ON_HIP),
    simulated_hip("sim_hip_gpus", 2, &[HIP, WAVE_64, EIGHT_GPUS], ON_HIP.split_at(8).0),
    Platform {
        logs: Some("has no peer access"),
        ..simulated_hip("sim_hip_no_access", 2, &[HIP, WAVE_64, EIGHT_GPUS, NO_ACCESS], &["known_values"])
    },
    Platform {
        logs: Some("the GPUs are of two vendors"),
        ..simulated_hip(TWO_VENDORS, PROCESSES, &[WAVE_64], &["known_values"])
    },
    platform("cuda_threads", Backend::Cuda, THREADS, 64),
    platform("cuda_processes", Backend::Cuda, PROCESSES, 9),
    platform("cuda_mixed", Backend::Cuda, 2, 5),
    Platform {
        env: &[("NCCL_P2P_DISABLE", "1")],
        logs: Some("NCCL_P2P_DISABLE"),
        ..platform("cuda_through_host", Backend::Cuda, THREADS, 3)
    },
    lone_hosts("cpu_hosts", Backend::Cpu, 9),
    uneven_hosts("cpu_uneven_hosts", Backend::Cpu, 7),
    Platform { env: &[("NCCL_SHM_DISABLE", "1")], ..cluster("cpu_sockets", Backend::Cpu, THREADS, 1..=5) },
    Platform { host_id: Some(|rank| rank / 8), ..cluster("cpu_many_hosts", Backend::Cpu, 8, 65..=MOST_RANKS) },
    Platform { env: &[EIGHT_GPUS], ..lone_hosts("sim_hosts", Backend::Simulated, 3) },
    Platform { env: &[EIGHT_GPUS], ..paired_hosts("sim_paired_hosts", Backend::Simulated) },
    alternating_hosts("sim_alternating_hosts", Backend::Simulated),
    with_cpu("sim_with_cpu", Backend::Simulated),
    with_cpu_hosts("sim_with_cpu_hosts", Backend::Simulated),
    Platform {
        env: &[HIP, WAVE_64],
        only: Some(&["rails_give_the_same_bits", "a_killed_rank_is_named"]),
        ..alternating_hosts("sim_hip_alternating_hosts", Backend::Simulated)
    },
    lone_hosts("cuda_hosts", Backend::Cuda, 4),
    paired_hosts("cuda_paired_hosts", Backend::Cuda),
    alternating_hosts("cuda_alternating_hosts", Backend::Cuda),
    with_cpu("cuda_with_cpu", Backend::Cuda),
    with_cpu_hosts("cuda_with_cpu_hosts", Backend::Cuda),
    soft_roce(
        "roce_ib",
        &[("NCCL_NET", "IB"), ("NCCL_IB_MERGE_NICS", "0"), ROCE_PORTS, NET_LOG],
        "of puts went over 1 queue pair on rxe",
    ),
    soft_roce(
        "roce_cast",
        &[("NCCL_NET", "ib-cast"), ("NCCL_IB_QPS_PER_CONNECTION", "2"), ROCE_PORTS, NET_LOG],
        "of puts went over 4 weighted queue pairs on rxe",
    ),
];

impl Platform {
    /// Whether every rank has one.
    pub fn has_gpu(&self) -> bool {
        self.backend != Backend::Cpu && !self.mixes_devices
    }

    /// The host of each of `ranks`, numbered in the order in which they first appear.
    pub fn hosts(&self, ranks: impl IntoIterator<Item = usize>) -> Vec<usize> {
        let mut ids = Vec::new();
        let number = |id| ids.iter().position(|&seen| seen == id).unwrap_or_else(|| (ids.len(), ids.push(id)).0);
        ranks.into_iter().map(self.host_id.unwrap_or(|_| 0)).map(number).collect()
    }

    /// Whether some of several hosts have more than one rank, and all ranks have the same kind of device.
    pub fn has_two_levels(&self) -> bool {
        self.name.ends_with("uneven_hosts") || self.name.ends_with("paired_hosts")
    }

    /// Whether it runs only in the guest of `.ci/with-soft-roce`.
    pub fn needs_soft_roce(&self) -> bool {
        self.name.starts_with("roce_")
    }

    pub fn has_processes(&self) -> bool {
        self.ranks_per_process == PROCESSES
    }

    pub fn has_threads(&self) -> bool {
        self.ranks_per_process == THREADS
    }

    /// One platform of each back end and engine, for what does not depend on where the ranks are.
    pub fn is_first_of_its_kind(&self) -> bool {
        self.name.ends_with("_threads") || matches!(self.name, "cpu_hosts" | "sim_hosts" | "cuda_hosts")
    }

    /// For ranks that a scenario makes by itself, in one process.
    pub fn has_one_process(&self) -> bool {
        self.name.ends_with("_threads") || self.name == "cpu_sockets"
    }

    /// Where the slowest scenarios run: on all of a real GPU's platforms, and once on each other back end and engine.
    pub fn takes_heavy_work(&self) -> bool {
        self.backend == Backend::Cuda
            || matches!(self.name, "cpu_processes" | "sim_gpus" | "cpu_uneven_hosts" | "sim_hosts")
    }

    pub fn runs(&self, scenario: &str) -> bool {
        let is_variant = VARIANTS.contains(&self.name);
        self.only.is_none_or(|names| names.contains(&scenario)) && !(is_variant && COSTLY.contains(&scenario))
    }

    /// Whether ranks can put into each other's windows.
    pub fn reaches_peers(&self) -> bool {
        self.is_cluster || self.logs.is_none()
    }

    /// For the process whose first rank is `rank`.
    pub fn configure(&self, command: &mut Command, rank: usize) {
        let is_on_cpu = self.backend == Backend::Cpu || self.mixes_devices && rank % 3 == 1;
        // The platforms for a real GPU serve AMD's too.
        let has_amds = self.backend == Backend::Cuda && std::env::var(HIP.0).is_ok_and(|device| device == HIP.1);
        let uses_hip = has_amds || self.env.contains(&HIP) || self.name == TWO_VENDORS && rank % 2 == 1;
        let gpu = if uses_hip { HIP.1 } else { "cuda" };
        command.env("OXCCL_DEVICE", if is_on_cpu { "cpu" } else { gpu }).envs(self.env.iter().copied());
        command.envs(self.host_id.map(|id| ("NCCL_HOSTID", format!("host-{}", id(rank)))));
        if self.is_cluster {
            command.env("NCCL_SOCKET_IFNAME", "=lo");
        }
        if self.logs.is_some() {
            command.env("NCCL_DEBUG", "INFO");
        }
        if self.backend == Backend::Simulated {
            let library = oxccl_sim::library();
            let driver = if uses_hip { "OXCCL_HIP_LIBRARY" } else { "OXCCL_CUDA_LIBRARY" };
            command.env(driver, &library).env("OXCCL_NVRTC_LIBRARY", &library);
            command.env("OXCCL_CACHE_DIR", concat!(env!("CARGO_TARGET_TMPDIR"), "/kernels"));
        }
    }
}
