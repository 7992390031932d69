//! gfx942's own encoding of fp8, on simulated GPUs that go by that name and have a pack but no compiler.

use std::path::Path;

use oxccl_core::Settings;
use oxccl_packs::{Image, Pack, Target};

use crate::support::{Program, succeed};

#[test]
fn fp8_is_fnuz_on_gfx942_alone() {
    let cache_dir = Some(Path::new(env!("CARGO_TARGET_TMPDIR")).join("kernels"));
    let settings = Settings { nvrtc_library: Some(oxccl_sim::library()), cache_dir, ..Settings::from_env().unwrap() };
    let (supply, packs) = (oxccl_gpu::kernel_supply(&settings), tempfile::tempdir().unwrap());
    let image = |&source: &oxccl_packs::Source| {
        let code = supply.image(source, &Target::of_gpu("sm_064").unwrap()).unwrap();
        Image { program: source.0.trim_end_matches(".cu"), compiler: "c++".into(), cuda_release: 0, code }
    };
    let images = Vec::from_iter(supply.sources.programs.iter().map(image));
    for target in ["gfx942", "gfx950"].map(|name| Target::of_gpu(name).unwrap()) {
        Pack::new(&target, supply.sources, &images).unwrap().save(&packs.path().join(target.file_name())).unwrap();
    }

    let program = Program::build("fnuz.c");
    let mut command = program.command();
    command.arg("encodings").env("OXCCL_DEVICE", "hip").env("OXCCL_HIP_LIBRARY", oxccl_sim::library());
    command.envs([("OXCCL_SIM_WAVE", "64"), ("OXCCL_SIM_GPUS", "4"), ("OXCCL_CLANG", "/absent")]);
    succeed(command.env("OXCCL_SIM_TARGETS", "gfx942,gfx942,gfx950,gfx950").env("OXCCL_KERNEL_PATH", packs.path()));
}
