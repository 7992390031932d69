//! The device API under the GPUs' compilers, which get no flag of ours. None of this code is run.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::device::root;
use crate::support::{Program, succeed};

const EVERY_CALL: &str = "crates/nccl/tests/abi/device/every_call.cu";

/// The compiler that `variable` names. CI sets them all.
fn compiler(variable: &str) -> Option<PathBuf> {
    let compiler = std::env::var_os(variable).map(PathBuf::from);
    if compiler.is_none() {
        let test = std::thread::current().name().unwrap_or_default().to_owned();
        let _ = writeln!(std::io::stderr(), "skipped {test}: {variable} is not set");
    }
    compiler
}

fn output_of(compiler: &Path, flags: &str, source: &str) -> String {
    let output = tempfile::NamedTempFile::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let mut command = Command::new(compiler);
    succeed(command.current_dir(root()).args(flags.split(' ')).args(["-Iinclude", source, "-o"]).arg(output.path()));
    String::from_utf8_lossy(&std::fs::read(&output).unwrap()).into_owned()
}

#[test]
fn nvcc_keeps_a_waves_sync_within_it() {
    let Some(nvcc) = compiler("NVCC") else { return };
    let code = output_of(&nvcc, "-arch sm_90 -Werror all-warnings -DWITHIN_A_WAVE -ptx", EVERY_CALL);
    assert!(code.contains("bar.warp.sync") && code.contains("multimem.ld_reduce"));
    assert!(!code.contains("bar.sync") && !code.contains("barrier.sync") && !code.contains("barrier.cta"));
}

#[test]
fn nvcc_compiles_a_whole_example() {
    let Some(nvcc) = compiler("NVCC") else { return };
    output_of(&nvcc, "-arch sm_90 -Werror all-warnings -c", "examples/device_api/rmsnorm_multimem.cu");
}

#[test]
fn nvrtc_needs_no_other_header() {
    let Some(nvrtc) = compiler("OXCCL_NVRTC_LIBRARY") else { return };
    let (program, text) = (Program::build("nvrtc.c"), std::fs::read_to_string(root().join(EVERY_CALL)).unwrap());
    let mut command = program.command();
    // NVRTC loads a second library by name.
    let folders = command.get_envs().filter(|(name, _)| *name == "LD_LIBRARY_PATH").filter_map(|(_, ours)| ours);
    let folders = std::env::join_paths(folders.chain(nvrtc.parent().map(|folder| folder.as_os_str()))).unwrap();
    command.env("LD_LIBRARY_PATH", folders).arg(nvrtc).arg(text).args(["-arch=sm_80", "-I"]);
    succeed(command.arg(root().join("include")));
}

#[test]
fn clang_for_hip_keeps_a_waves_sync_within_it_at_both_widths() {
    let Some(clang) = compiler("HIP_CLANG") else { return };
    for target in ["gfx942", "gfx1201"] {
        let flags = format!("-x hip --offload-arch={target} --offload-device-only -nogpuinc -nogpulib -Wall -Wextra");
        let code = output_of(&clang, &format!("{flags} -Werror -O1 -S"), EVERY_CALL);
        let (in_a_wave, in_a_block) = code.split_once("\nin_a_block:").unwrap();
        assert!(in_a_wave.contains("\nwithin_a_wave:") && !in_a_wave.contains("s_barrier"), "{target}");
        assert!(in_a_block.contains("s_barrier"), "{target}");
    }
}
