//! The embedded kernel source, and its code for a GPU.

#[cfg(test)]
mod disassembly;

use std::sync::LazyLock;

use oxccl_core::{Result, Settings};
pub use oxccl_packs::Source;
use oxccl_packs::{Sources, Supply, Target};

use crate::driver::table::Cuda;
use crate::{Vendor, driver_version, layout};

macro_rules! files_in {
    ($folder:literal: $($name:literal),*) => {
        &[$(($name, include_str!(concat!("../../../", $folder, "/", $name)))),*]
    };
}

macro_rules! kernel_files {
    ($($name:literal),*) => { files_in!("kernels": $($name),*) };
}

pub const COLLECTIVES: Source = kernel_files!("collectives.cu")[0];
pub const RELAY: Source = kernel_files!("relay.cu")[0];
pub const GIN: Source = kernel_files!("gin.cu")[0];
pub const RMSNORM: Source = kernel_files!("rmsnorm.cu")[0];
const HEADERS: &[Source] = kernel_files!(
    "buffers.h",
    "call.h",
    "dialect_hip.h",
    "direct.h",
    "elements.h",
    "packets.h",
    "platform.h",
    "rmsnorm_lanes.h",
    "rmsnorm_packets.h",
    "rmsnorm_staged.h",
    "rmsnorm_tokens.h",
    "staged.h",
    "transfers.h",
    "tree.h",
    "vectors.h"
);

/// The kernels are written on the device API's.
const PUBLIC_HEADERS: &[Source] = files_in!("include":
    "nccl.h",
    "nccl_device.h",
    "nccl_device/coop.h",
    "nccl_device/gin.h",
    "nccl_device/gin_actions.h",
    "nccl_device/gin_barrier.h",
    "nccl_device/gin_queue.h",
    "nccl_device/host.h",
    "nccl_device/ll_a2a.h",
    "nccl_device/lsa_barrier.h",
    "nccl_device/platform.h",
    "nccl_device/platform_builtins.h",
    "nccl_device/platform_cuda.h",
    "nccl_device/platform_hip.h",
    "nccl_device/platform_sim.h",
    "nccl_device/sym_ptr.h",
    "nccl_device/target.h",
    "nccl_device/team.h",
    "nccl_device/types.h",
    "nccl_device/wait.h",
    "nccl_device/window.h"
);

/// What a pack holds.
const PROGRAMS: &[Source] = &[COLLECTIVES, RELAY, GIN, RMSNORM];

static SOURCES: LazyLock<Sources> = LazyLock::new(|| {
    let layout = ("layout.h", &*layout::header().leak());
    Sources { suite: None, programs: PROGRAMS.into(), headers: [HEADERS, PUBLIC_HEADERS, &[layout]].concat() }
});

/// All that this library's programs may include, for those of other crates.
pub fn kernel_headers() -> &'static [Source] {
    &SOURCES.headers
}

/// What finds or compiles the code of this library's kernels. It needs no GPU.
pub fn kernel_supply(settings: &Settings) -> Supply<'_> {
    let is_nvidias = Cuda::get(settings).is_ok_and(|driver| driver.vendor() == Vendor::Nvidia);
    let version = is_nvidias.then(driver_version).and_then(Result::ok);
    Supply { sources: &SOURCES, settings, driver_release: version.map(|[major, _]| major as u32) }
}

/// The code of the kernels in `source` for `target`, such as `sm_90` or `gfx942`.
pub fn kernel_image(source: Source, target: &str, settings: &Settings) -> Result<Vec<u8>> {
    kernel_supply(settings).image(source, &Target::of_gpu(target)?)
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::io::Write;

    use super::*;

    #[test]
    fn a_pack_has_every_program() {
        let files = fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../../kernels")).unwrap();
        for name in files.map(|file| file.unwrap().file_name().into_string().unwrap()) {
            assert!(!name.ends_with(".cu") || PROGRAMS.iter().any(|it| it.0 == name), "PROGRAMS lacks {name}");
        }
    }

    #[test]
    fn nvrtc_compiles_the_kernels() {
        let settings = Settings::from_env().unwrap();
        // The first driver that a process loads stays, and other tests need the simulated one.
        let supply = Supply { sources: &SOURCES, settings: &settings, driver_release: None };
        // The oldest has the most fall-backs. `.ci/kernels` compiles for the rest.
        let target = Target::of_gpu("sm_80").unwrap();
        let compilers = supply.compilers(&target);
        if let (Err(error), None) = (&compilers, &settings.nvrtc_library) {
            let _ = writeln!(std::io::stderr(), "skipped nvrtc_compiles_the_kernels: {error}");
            return;
        }
        for &program in PROGRAMS {
            let image = supply.compile(compilers.as_ref().unwrap(), program, &target).unwrap();
            assert!(image.code.starts_with(b"\x7fELF"));
        }
    }
}
