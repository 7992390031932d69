//! The embedded source of this crate's kernels. It has a fingerprint and a pack of its own.

use std::sync::LazyLock;

use oxccl_core::Result;
use oxccl_gpu::{Gpu, Program};
use oxccl_packs::{Source, Sources};

macro_rules! files {
    ($($name:literal),*) => { &[$(($name, include_str!(concat!("../../../kernels/moe/", $name)))),*] };
}

const PROGRAMS: &[Source] = files!("exchange.cu", "experts.cu");
const HEADERS: &[Source] = files!(
    "exchange_await.h",
    "exchange_call.h",
    "exchange_route.h",
    "exchange_rows.h",
    "experts_output.h",
    "experts_platform.h",
    "experts_product.h",
    "experts_strip.h",
    "experts_tiles.h",
    "matrix.h",
    "matrix_mfma.h",
    "matrix_mma.h",
    "matrix_plain.h",
    "matrix_wmma.h"
);

/// A header's name, and what writes it from Rust's structs.
type Generated = (&'static str, fn() -> String);
const GENERATED: &[Generated] = &[
    ("exchange_layout.h", crate::exchange::layout::header),
    ("experts_layout.h", crate::experts::gpu::layout::header),
];

/// The programs, with their own headers and the library's.
pub static SOURCES: LazyLock<Sources> = LazyLock::new(|| {
    let generated = Vec::from_iter(GENERATED.iter().map(|&(name, write)| (name, &*write().leak())));
    Sources {
        suite: Some("moe"),
        programs: PROGRAMS.into(),
        headers: [oxccl_gpu::kernel_headers(), HEADERS, &generated].concat(),
    }
});

/// The program in `file`, such as `experts.cu`. The first call for a GPU can wait for all that runs on it.
pub fn load(gpu: Gpu, file: &str) -> Result<&'static Program> {
    let source = PROGRAMS.iter().find(|source| source.0 == file).expect("PROGRAMS has every program");
    Program::of(gpu, &SOURCES, *source)
}
