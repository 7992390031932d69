//! What NVML and KFD add.

use std::io::Write;
use std::path::PathBuf;
use std::process::Command;

use oxccl_topo::Machine;

use crate::support::*;

/// `machine` with what `nvml.c` says, or `None` without NVIDIA's header.
fn with_nvml(machine: Machine, options: &str) -> Option<Machine> {
    let home = std::env::var_os("CUDA_HOME");
    let include = home.as_ref().map_or("/usr/local/cuda".into(), PathBuf::from).join("include");
    if home.is_none() && !include.join("nvml.h").exists() {
        let _ = writeln!(std::io::stderr(), "skipped a test of NVML: CUDA_HOME is not set");
        return None;
    }
    let folder = tempfile::tempdir().unwrap();
    let (source, library) = (concat!(env!("CARGO_MANIFEST_DIR"), "/tests/topo/nvml.c"), folder.path().join("nvml.so"));
    let mut compiler = Command::new("cc");
    compiler.args(["-shared", "-fPIC", source]).args(options.split(' ')).arg("-I").arg(include).arg("-o").arg(&library);
    assert!(compiler.status().unwrap().success());
    Some(machine.with_nvml(&library))
}

#[test]
fn nvlinks_count_if_they_reach_every_gpu() {
    let found = server(2).machine();
    for (machine, options, gpus, speed) in [
        (&found, "-DGPUS=8 -DSWITCHED=1", 8, Some(200_000)),
        (&found, "-DGPUS=1 -DSWITCHED=1", 8, Some(200_000)),
        (&found, "-DGPUS=8 -DSWITCHED=0", 8, Some(63_015)),
        (&found, "-DGPUS=0 -DSWITCHED=1", 8, Some(63_015)),
        (&Machine::default(), "-DGPUS=2 -DSWITCHED=0", 2, Some(200_000)),
        (&Machine::default(), "-DGPUS=1 -DSWITCHED=1", 1, None),
    ] {
        let Some(machine) = with_nvml(machine.clone(), options) else { return };
        assert_eq!((machine.gpu_count(), machine.peer_megabytes_per_s(0)), (gpus, speed), "{options}");
        assert_eq!(described(&machine.to_xml()).unwrap().peer_megabytes_per_s(0), speed, "{options}");
    }
}

#[test]
fn without_nvml_sysfs_stands() {
    let machine = server(1).machine();
    assert_eq!(machine.clone().with_nvml("/no/such/library.so".as_ref()), machine);
    assert_eq!(machine.clone().with_nvml("libc.so.6".as_ref()), machine);
}

#[test]
fn mig_instances_differ_in_their_uuid() {
    let Some(machine) = with_nvml(server(3).machine(), "-DGPUS=8 -DSWITCHED=1 -DMIG") else { return };
    let uuid = |first: u128| (first << 120 | 1).to_be_bytes();
    let ranks = [("0000:13:00.0", 0xa1), ("0000:13:00.0", 0xa4), ("0000:14:00.0", 0xa1)];
    assert_eq!(ranks.map(|(id, first)| machine.gpu_number(id, uuid(first))), [Some(0), Some(1), Some(2)]);
    assert_eq!(shares(&machine)[..3], ["0", "1", "2"]);
    assert_eq!([1, 2].map(|gpu| machine.peer_megabytes_per_s(gpu)), [Some(63_015 / 2), Some(200_000)]);
}

/// Three GPUs in a line, each of `parts` partitions. KFD numbers them against PCI order, after the processor.
fn amd(parts: u32) -> Sysfs {
    let (sysfs, nodes) = (Sysfs::new(&["0-7"]), "class/kfd/kfd/topology/nodes");
    sysfs.write(format!("{nodes}/0/properties"), "cpu_cores_count 8\nsimd_count 0\nlocation_id 0\ndomain 0");
    let gpu_of = |node: u32| 3 - (node - 1) / parts;
    for node in 1..=3 * parts {
        let (gpu, part) = (gpu_of(node), (node - 1) % parts);
        if part == 0 {
            sysfs.device(&format!("{gpu}0 {gpu}0:01.0 {gpu}1:00.0"), 0, "0x120000", AMD);
        }
        let location = (gpu * 16 + 1) << 8 | part;
        let properties = format!("simd_count 152\nhive_id 18446744073709551615\nlocation_id {location}\ndomain 0");
        sysfs.write(format!("{nodes}/{node}/properties"), &properties);
        for other in (0..=3 * parts).filter(|&other| other != node) {
            let (kind, speed) = match (other > 0).then(|| gpu_of(other).abs_diff(gpu)) {
                None => (2, 32_000),
                Some(0) => (11, 819_200),
                Some(1) => (11, 64_000),
                Some(_) => (11, 0),
            };
            let properties = format!("type {kind}\nnode_from {node}\nnode_to {other}\nmax_bandwidth {speed}");
            sysfs.write(format!("{nodes}/{node}/io_links/{other}/properties"), &properties);
        }
    }
    sysfs
}

#[test]
fn kfd_gives_xgmi_links() {
    let machine = amd(1).machine();
    assert_eq!(machine.gpu_count(), 3);
    assert_eq!([0, 1, 2].map(|gpu| machine.peer_megabytes_per_s(gpu).unwrap()), [64_000, 128_000, 64_000]);
}

#[test]
fn amds_partitions_differ_in_their_function() {
    let sysfs = amd(4);
    sysfs.rdma("a", "20 20:02.0 22:00.0", 0, 400);
    sysfs.rdma("b", "20 20:03.0 23:00.0", 0, 400);
    let machine = sysfs.machine();
    let ranks = ["0000:11:00.0", "0000:21:00.0", "0000:21:00.3", "0000:31:00.1"];
    assert_eq!(ranks.map(|id| machine.gpu_number(id, [0; 16]).unwrap()), [0, 4, 7, 9]);
    assert_eq!(shares(&machine)[4..8], ["a", "a", "b", "b"]);
    assert_eq!((machine.gpu_count(), machine.peer_megabytes_per_s(5)), (12, Some(32_000)));
}
