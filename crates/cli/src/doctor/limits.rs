//! The limits on this process, on its control groups, and in the kernel.

use rustix::process::{Resource, getrlimit, getuid};
use rustix::thread::sched_getaffinity;

use super::finding::{Check, Finding};
use crate::system::System;
use crate::units::{bytes, counted};

/// A link over TCP has a control socket, one for notes and two for large messages.
const DESCRIPTORS_PER_LINK: u64 = 4;
/// What a rank has open besides its links, with room for the program's own.
const OTHER_DESCRIPTORS: u64 = 64;
/// The usual soft limit. It is enough unless ranks call all-to-all in their hundreds.
const USUAL_DESCRIPTORS: u64 = 1024;
/// Eight ranks of a training job, with the threads of their drivers and libraries, need about this many.
const FEW_THREADS: u64 = 1024;
const LITTLE_MEMORY: u64 = 1 << 30;
/// The kernel's defaults, or a little less.
const KERNEL_DEFAULTS: [(&str, u64, &str); 2] =
    [("vm.max_map_count", 65_530, "mappings in a process"), ("net.core.somaxconn", 128, "connections in a queue")];

#[derive(Clone, Copy, Default)]
pub struct Limits {
    descriptors: Option<u64>,
    /// As far as the user can raise that.
    most_descriptors: Option<u64>,
    address_space: Option<u64>,
    data: Option<u64>,
    file_size: Option<u64>,
    locked: Option<u64>,
    threads: Option<u64>,
    cores: usize,
}

impl Limits {
    pub fn here() -> Self {
        let soft = |resource| getrlimit(resource).current;
        Self {
            descriptors: soft(Resource::Nofile),
            most_descriptors: getrlimit(Resource::Nofile).maximum,
            address_space: soft(Resource::As),
            data: soft(Resource::Data),
            file_size: soft(Resource::Fsize),
            locked: soft(Resource::Memlock),
            // Root is exempt.
            threads: soft(Resource::Nproc).filter(|_| !getuid().is_root()),
            cores: sched_getaffinity(None).map_or(0, |set| set.count() as usize),
        }
    }
}

pub fn examine(system: &System, limits: Limits) -> Vec<Finding> {
    let mut findings = vec![descriptors(limits), threads(system, limits), cores(system, limits.cores)];
    findings.extend(memory(system));
    findings.push(locked(system, limits.locked));
    for (check, limit, what, flag) in [
        ("limits.address_space", limits.address_space, "address space, of which CUDA reserves many GiB", "-v"),
        ("limits.data", limits.data, "private memory", "-d"),
        ("limits.file_size", limits.file_size, "one file, and so of shared memory or a window", "-f"),
    ] {
        let warn = |limit| {
            Check(check).warning(format_args!("{} of {what}", bytes(limit)), format_args!("ulimit {flag} unlimited"))
        };
        findings.extend(limit.map(warn));
    }
    findings.extend(kernel(system));
    findings
}

fn descriptors(limits: Limits) -> Finding {
    let check = Check("limits.descriptors");
    let Some(soft) = limits.descriptors else { return check.ok("no limit on descriptors") };
    let peers = soft.saturating_sub(OTHER_DESCRIPTORS) / DESCRIPTORS_PER_LINK;
    let message = format_args!("{soft} descriptors: enough for links over TCP to about {peers} peers");
    match limits.most_descriptors.unwrap_or(u64::MAX).min(65_536) {
        _ if soft >= USUAL_DESCRIPTORS => check.ok(message),
        hard if hard >= USUAL_DESCRIPTORS => check.warning(message, format_args!("ulimit -n {hard}")),
        _ => check.warning(message, "raise nofile in /etc/security/limits.conf, or docker run --ulimit nofile=65536"),
    }
}

fn threads(system: &System, limits: Limits) -> Finding {
    let check = Check("limits.threads");
    let of_user = limits.threads.map(|most| (most, "processes and threads for this user", "raise ulimit -u"));
    let remedy = "raise the group's pids.max: docker run --pids-limit -1, or systemd's TasksMax";
    let of_group = system.group_threads().map(|room| (room, "more threads in the control group", remedy));
    match of_user.into_iter().chain(of_group).min() {
        Some((count, what, remedy)) if count < FEW_THREADS => {
            check.warning(format_args!("only {count} {what}"), remedy)
        }
        Some((count, what, _)) => check.ok(format_args!("{count} {what}")),
        None => check.ok("no limit on threads"),
    }
}

fn cores(system: &System, allowed: usize) -> Finding {
    let check = Check("limits.cores");
    let online = system.text("proc/stat").map_or(0, |text| {
        text.lines().filter(|line| line.strip_prefix("cpu").is_some_and(|rest| !rest.starts_with(' '))).count()
    });
    match system.group_cores() {
        Some(share) if share < allowed as f64 => check.warning(
            format_args!(
                "{} to run on, but the control group has time for {share:.2}: once spinning ranks have used that up, \
                 all stand still",
                counted(allowed, "core")
            ),
            "start fewer ranks than that, or limit cores in place of time: docker run --cpuset-cpus, or taskset",
        ),
        _ if allowed == 1 && online > 1 => check.warning(
            format_args!("bound to 1 core of {online}, which a rank shares with its other threads"),
            "mpirun --bind-to none, or srun --cpus-per-task",
        ),
        _ => check.ok(format_args!("{} to run on, of {}", counted(allowed, "core"), online.max(allowed))),
    }
}

fn memory(system: &System) -> Option<Finding> {
    let check = Check("limits.memory");
    let of_machine = system.available_memory().map(|left| (left, "is available", "end other programs"));
    let remedy = "raise the group's limit: docker run --memory, or srun --mem";
    let of_group = system.group_memory().map(|most| (most, "for the control group, shared memory included", remedy));
    let (amount, what, remedy) = of_machine.into_iter().chain(of_group).min()?;
    let message = format_args!("{} of memory {what}", bytes(amount));
    Some(if amount < LITTLE_MEMORY { check.warning(message, remedy) } else { check.ok(message) })
}

fn locked(system: &System, limit: Option<u64>) -> Finding {
    const CAP_IPC_LOCK: u32 = 14;
    let check = Check("limits.locked_memory");
    let status = system.text("proc/self/status").unwrap_or_default();
    let powers = status.lines().find_map(|line| u64::from_str_radix(line.strip_prefix("CapEff:")?.trim(), 16).ok());
    match limit.filter(|_| powers.unwrap_or(0) >> CAP_IPC_LOCK & 1 == 0) {
        None => check.ok("no limit on locked memory"),
        Some(limit) if system.entries("sys/class/infiniband").is_empty() => {
            check.ok(format_args!("{} of locked memory, which only RDMA would need", bytes(limit)))
        }
        Some(limit) => check.warning(
            format_args!(
                "{} of locked memory: RDMA pins 16 MiB at least, and every buffer that is registered",
                bytes(limit)
            ),
            "ulimit -l unlimited, or docker run --ulimit memlock=-1",
        ),
    }
}

fn kernel(system: &System) -> Vec<Finding> {
    const FEW_PORTS: u32 = 4096;
    let file = |name: &str| format!("proc/sys/{}", name.replace('.', "/"));
    let (check, mut findings) = (Check("limits.kernel"), Vec::new());
    for (name, usual, what) in KERNEL_DEFAULTS {
        if let Some(value) = system.number::<u64>(file(name)).filter(|&value| value < usual) {
            findings.push(
                check.warning(format_args!("{name} allows only {value} {what}"), format_args!("sysctl {name}={usual}")),
            );
        }
    }
    let range = system.text(file("net.ipv4.ip_local_port_range")).unwrap_or_default();
    if let [Ok(first), Ok(last)] = range.split_whitespace().map(str::parse::<u32>).collect::<Vec<_>>()[..]
        && last.saturating_sub(first) < FEW_PORTS
    {
        let message = format_args!("net.ipv4.ip_local_port_range has only the ports from {first} to {last}");
        findings.push(check.warning(message, "sysctl net.ipv4.ip_local_port_range='32768 60999'"));
    }
    if system.number(file("vm.overcommit_memory")) == Some(2) {
        let message = "vm.overcommit_memory is 2, under which touching shared memory can end a rank with SIGBUS";
        findings.push(check.warning(message, "sysctl vm.overcommit_memory=0"));
    }
    findings
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::doctor::finding::faults;
    use crate::system::tests::made_up;

    fn faults_of(files: &[(&str, &str)], limits: Limits) -> Vec<String> {
        let (system, _folder) = made_up(files);
        faults(examine(&system, limits))
    }

    fn is_one(faults: &[String], start: &str) -> bool {
        matches!(faults, [only] if only.starts_with(start))
    }

    #[test]
    fn a_tight_container_is_warned_of() {
        let (limits, group) = (Limits { cores: 8, ..Limits::default() }, ("proc/self/cgroup", "0::/"));
        for (file, ample, tight, start) in [
            ("sys/fs/cgroup/cpu.max", "800000 100000", "250000 100000", "Warning limits.cores: 8 cores to run on, but"),
            ("sys/fs/cgroup/memory.max", "4294967296", "268435456", "Warning limits.memory: 256 MiB of memory for"),
            ("sys/fs/cgroup/pids.max", "max", "100", "Warning limits.threads: only 100 more"),
            ("proc/meminfo", "MemAvailable: 9000000 kB", "MemAvailable: 1024 kB", "Warning limits.memory: 1 MiB"),
            ("proc/sys/vm/max_map_count", "65530", "500", "Warning limits.kernel: vm.max_map_count allows only 500"),
            ("proc/sys/net/ipv4/ip_local_port_range", "32768\t60999", "50000\t50100", "Warning limits.kernel: net"),
            ("proc/sys/vm/overcommit_memory", "1", "2", "Warning limits.kernel: vm.overcommit_memory is 2"),
        ] {
            assert_eq!(faults_of(&[group, (file, ample)], limits), [""; 0]);
            let faults = faults_of(&[group, (file, tight)], limits);
            assert!(is_one(&faults, start), "{faults:?}");
        }
    }

    #[test]
    fn one_core_is_a_fault_only_among_several() {
        let limits = Limits { cores: 1, ..Limits::default() };
        assert_eq!(faults_of(&[("proc/stat", "cpu  1\ncpu0 1\nintr 2")], limits), [""; 0]);
        let faults = faults_of(&[("proc/stat", "cpu  2\ncpu0 1\ncpu1 1")], limits);
        assert!(is_one(&faults, "Warning limits.cores: bound to 1 core of 2"), "{faults:?}");
    }

    #[test]
    fn locked_memory_matters_only_to_rdma_without_the_capability() {
        let limits = Limits { locked: Some(8 << 20), ..Limits::default() };
        let (device, capable) =
            (("sys/class/infiniband/mlx5_0/node_type", "1: CA"), ("proc/self/status", "CapEff:\t4000"));
        assert_eq!(faults_of(&[], limits), [""; 0]);
        assert_eq!(faults_of(&[device, capable], limits), [""; 0]);
        assert!(is_one(&faults_of(&[device], limits), "Warning limits.locked_memory: 8 MiB"));
    }
}
