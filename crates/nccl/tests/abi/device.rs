//! The device API as an application uses it: whole programs, built as the examples are, on the simulated GPU.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Arc, Mutex, OnceLock};

use crate::support::{Printed, library, succeed};

pub fn root() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..")
}

/// The command that runs the program at `source`, a path in the tree, on a simulated GPU whose waves have `wave` lanes.
/// The program is built once for all tests.
pub fn simulated(source: &'static str, wave: u32) -> Command {
    type Builds = BTreeMap<(&'static str, u32), Arc<OnceLock<()>>>;
    static BUILDS: Mutex<Builds> = Mutex::new(BTreeMap::new());
    let (scratch, name) = (Path::new(env!("CARGO_TARGET_TMPDIR")), Path::new(source).file_stem().unwrap());
    let folder = scratch.join(format!("device-{wave}")).join(name);
    let build = BUILDS.lock().unwrap().entry((source, wave)).or_default().clone();
    build.get_or_init(|| {
        let mut command = Command::new(root().join("examples/device_api/build"));
        command.arg("sim").arg(root().join(source)).env("OXCCL_SIM_WAVE", wave.to_string()).env("FLAGS", "-O0 -Werror");
        succeed(command.env("LIBRARIES", library().parent().unwrap()).env("OUTPUT", &folder));
    });
    // A hang becomes a failure. The first program to run compiles the library's kernels.
    let mut command = Command::new("timeout");
    command.arg("300").arg(folder.join(name));
    for (name, _) in std::env::vars_os().filter(|(name, _)| name.to_string_lossy().contains("CCL_")) {
        command.env_remove(name);
    }
    command.env_remove("LD_LIBRARY_PATH").env("OXCCL_DEVICE", "cuda").env("OXCCL_SIM_WAVE", wave.to_string());
    command.env("OXCCL_CACHE_DIR", scratch.join("kernels"));
    command
}

/// Runs an example on a small problem of awkward sizes.
pub fn example_passes(command: &mut Command, flags: &str) {
    let printed = succeed(command.args(["--tokens", "23", "--hidden", "201"]).args(flags.split(' ')));
    assert!(printed.stdout.contains("PASSED"), "{}", printed.stdout);
}

#[test]
fn the_lsa_example_passes() {
    let example = || simulated("examples/device_api/rmsnorm_lsa.cu", 32);
    for flags in ["-n 1", "-n 4", "-n 4 --processes 2"] {
        example_passes(&mut example(), flags);
    }
    example_passes(example().env("OXCCL_SIM_GPUS", "3"), "-n 3 --processes 3");
}

#[test]
fn the_multimem_example_passes_or_says_why_it_cannot_run() {
    let example = |gpus, multicast| {
        let mut command = simulated("examples/device_api/rmsnorm_multimem.cu", 32);
        command.env("OXCCL_SIM_GPUS", gpus).env("OXCCL_SIM_MULTICAST", multicast);
        command
    };
    example_passes(&mut example("4", "yes"), "-n 4");
    example_passes(&mut example("3", "yes"), "-n 3 --processes 3");
    for mut command in [example("4", "no"), example("2", "yes")] {
        let output = command.output().unwrap();
        assert_eq!(output.status.code(), Some(77));
        assert!(String::from_utf8_lossy(&output.stderr).contains("not supported here: multimem needs"));
    }
}

#[test]
fn an_example_fails_on_a_wrong_result() {
    let output = simulated("crates/nccl/tests/abi/device/wrong.cu", 32).args(["--tokens", "8"]).output().unwrap();
    assert_eq!(output.status.code(), Some(1));
    assert!(String::from_utf8_lossy(&output.stderr).contains("WRONG on rank"));
}

#[test]
fn the_guides_first_kernel_prints_what_the_guide_says() {
    const SOURCE: &str = concat!(env!("CARGO_TARGET_TMPDIR"), "/greet.cu");
    let guide = include_str!("../../../../docs/device-api.md");
    std::fs::write(SOURCE, guide.split_once("```cuda\n").unwrap().1.split_once("```").unwrap().0).unwrap();
    let stdout = succeed(&mut simulated(SOURCE, 32)).stdout;
    assert!(["rank 0 got 101", "rank 1 got 100"].iter().all(|line| stdout.contains(line) && guide.contains(line)));
}

fn scenario(name: &str, wave: u32, settings: &str) -> Printed {
    let settings = settings.split_whitespace().map(|setting| setting.split_once('=').unwrap());
    succeed(simulated("crates/nccl/tests/abi/device/lsa.cu", wave).arg(name).envs(settings))
}

/// One test for each named scenario of `lsa.cu`, at these wave widths and with these settings.
macro_rules! scenarios {
    ($($name:ident: $($wave:literal)*, $settings:literal;)*) => {$(
        #[test]
        fn $name() {
            $(scenario(stringify!($name), $wave, $settings);)*
        }
    )*};
}

scenarios! {
    coops: 32 64, "";
    coops_in_processes: 32 64, "OXCCL_SIM_GPUS=2";
    many_barriers: 32, "";
    low_latency: 32 64, "";
    team_arithmetic: 32, "";
    addresses: 32, "OXCCL_SIM_GPUS=2";
    addresses_on_two_hosts: 32, "";
    addresses_without_peer_access: 32, "OXCCL_SIM_GPUS=2 OXCCL_SIM_PEER_ACCESS=no";
    resources: 32, "";
    multimem: 32, "OXCCL_SIM_GPUS=4 OXCCL_SIM_MULTICAST=yes";
    multimem_on_two_hosts: 32, "OXCCL_SIM_GPUS=8 OXCCL_SIM_MULTICAST=yes";
    refusals: 32, "";
    in_the_background: 32, "";
    abort_ends_waits: 32, "";
    a_peer_dies: 32, "";
    a_peer_dies_in_a_cluster: 32, "";
    a_late_peer_hides_no_death: 32, "";
    all_peers_leave: 32, "";
    destroy_beside_a_held_stream: 32, "";
    destroy_beside_a_peers_kernel: 32, "";
    a_barrier_too_many: 32, "";
    destroy_with_a_kernel_running: 32, "";
}

#[test]
fn a_late_rank_is_named_once_and_one_that_has_left_is_no_error() {
    let stderr = scenario("one_leaves_and_one_is_late", 32, "OXCCL_WARN_AFTER=0.2").stderr;
    let warnings = stderr.lines().filter(|line| line.contains("a kernel's LSA barrier 0, and goes on waiting"));
    let warnings = Vec::from_iter(warnings.filter(|line| line.contains("for rank 2 in")));
    assert!(matches!(warnings[..], [warning] if warning.contains("rank 0 has waited")), "{stderr}");
}

#[test]
fn a_wait_past_the_timeout_fails_and_lets_no_peer_pass() {
    // Set-up must not time out behind the compilation of the library's kernels.
    scenario("a_barrier_too_many", 32, "");
    scenario("timeout", 32, "OXCCL_TIMEOUT=1.5");
}
