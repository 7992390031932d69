//! Choosing HIP: the simulated runtime, and AMD's own where it finds no GPU.

use std::fs;
use std::io::{self, Write};
use std::path::Path;
use std::process::Command;

use crate::support::{Ended, checked_json, oxccl, simulated};

fn bench(device: &str) -> Command {
    let mut command = oxccl("bench all_reduce -n 2 -b 256 -e 256 --iters 2");
    command.env("OXCCL_DEVICE", device);
    command
}

pub fn on_simulated_hip(command: Command) -> Command {
    let mut command = simulated(command);
    command.env_remove("OXCCL_CUDA_LIBRARY").env("OXCCL_HIP_LIBRARY", oxccl_sim::library());
    command
}

#[test]
fn auto_takes_the_runtime_that_is_named() {
    assert_eq!(checked_json(&mut on_simulated_hip(bench("auto")))["device"], "hip");
    assert_eq!(checked_json(on_simulated_hip(bench("auto")).env("OXCCL_SIM_GPUS", "0"))["device"], "cpu");
    Ended::run(bench("auto").env("OXCCL_HIP_LIBRARY", "/absent.so")).expect(1, "OXCCL_HIP_LIBRARY: /absent.so");
}

#[test]
fn a_runtime_that_does_not_load_is_told_from_none() {
    let rocm = tempfile::tempdir().unwrap();
    let attempt = || Ended::run(bench("hip").env("ROCM_PATH", rocm.path()));
    if !attempt().stderr.contains("libamdhip64.so is not found") {
        let _ = writeln!(io::stderr(), "skipped the search for HIP: the system has one");
        return;
    }
    fs::create_dir(rocm.path().join("lib")).and(fs::write(rocm.path().join("lib/libamdhip64.so.7"), "")).unwrap();
    attempt().expect(1, "libamdhip64.so.7: file too short");
    // Nor does it fail a job that has not asked for it.
    checked_json(bench("auto").env("ROCM_PATH", rocm.path()));
}

#[test]
fn amds_runtime_without_a_gpu_leaves_the_cpu() {
    let libraries = std::env::var_os("HIP_LIBRARIES").filter(|_| !Path::new("/dev/kfd").exists());
    let (Some(libraries), Ok(0)) = (libraries, oxccl::gpu::Gpu::count()) else {
        let _ = writeln!(io::stderr(), "skipped the fall-back from HIP: it needs HIP_LIBRARIES, and no GPU");
        return;
    };
    let rocm = Path::new(&libraries).parent().unwrap();
    let quiet = Ended::run(bench("auto").arg("--json").env("ROCM_PATH", rocm)).expect(0, "");
    assert!(quiet.stdout.contains("\"cpu\"") && quiet.stderr.is_empty(), "{quiet:?}");
    Ended::run(bench("hip").env("ROCM_PATH", rocm)).expect(1, "hipInit failed with hipError");
}
