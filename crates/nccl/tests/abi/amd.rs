//! The device API's examples for AMD's GPUs: compiled against HIP's own headers, and run through the simulated HIP.

use std::fs;
use std::io::{self, Write};
use std::os::unix::fs::symlink;
use std::process::Command;

use crate::device::{example_passes, root, simulated};
use crate::support::{library, succeed};

/// One of each family of instruction sets, since each takes seconds. The examples share nearly all their headers.
/// `.ci/kernels` names more.
const BUILDS: [(&str, &str); 4] =
    [("lsa", "gfx1030"), ("multimem", "gfx1100"), ("gin", "gfx1201"), ("hybrid", "gfx942")];

#[test]
fn the_examples_compile_for_each_family() {
    let has_clang = Command::new("clang++-22").arg("--version").output().is_ok();
    let (Some(headers), true) = (std::env::var_os("HIP_HEADERS"), has_clang) else {
        let _ = writeln!(io::stderr(), "skipped the examples for AMD's GPUs: they need HIP_HEADERS and clang++-22");
        return;
    };
    // Enough of a ROCm for a compiler that does not link.
    let rocm = tempfile::tempdir().unwrap();
    symlink(headers, rocm.path().join("include")).and(fs::create_dir_all(rocm.path().join("share/hip"))).unwrap();
    fs::write(rocm.path().join("share/hip/version"), "HIP_VERSION_MAJOR=7\nHIP_VERSION_MINOR=0\nHIP_VERSION_PATCH=0\n")
        .unwrap();
    let named = std::env::var("AMD_TARGETS_OF_EXAMPLES").unwrap_or_default();
    let more = named.split_whitespace().flat_map(|target| BUILDS.map(|(example, _)| (example, target)));
    for (example, target) in BUILDS.into_iter().chain(more) {
        let mut clang = Command::new("clang++-22");
        clang.args("-x hip -std=c++17 -O1 -Wall -Wextra -Werror -I include --offload-device-only -S -o -".split(' '));
        clang.args([
            "-nogpulib".into(),
            format!("--rocm-path={}", rocm.path().display()),
            format!("--offload-arch={target}"),
        ]);
        let code = succeed(clang.arg(format!("examples/device_api/rmsnorm_{example}.cu")).current_dir(root())).stdout;
        assert!(code.contains(&format!("amdhsa--{target}")) && code.contains(".amdhsa_kernel"), "{example}");
    }
}

#[test]
fn the_examples_pass_with_the_library_on_hip() {
    for (source, flags) in
        [("examples/device_api/rmsnorm_lsa.cu", "-n 4 --processes 2"), ("examples/device_api/rmsnorm_gin.cu", "-n 2")]
    {
        let mut example = simulated(source, 32);
        example.env("OXCCL_DEVICE", "hip").env("OXCCL_HIP_LIBRARY", library().with_file_name("liboxccl_sim.so"));
        example_passes(example.env("OXCCL_SIM_GPUS", "2"), flags);
    }
}
