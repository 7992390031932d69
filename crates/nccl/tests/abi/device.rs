//! The device API as an application uses it: whole programs, built as the examples are, on the simulated GPU.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Arc, Mutex, OnceLock};

use crate::support::{library, succeed};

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
    command.arg("600").arg(folder.join(name));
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
