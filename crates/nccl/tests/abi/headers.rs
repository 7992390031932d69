//! The headers, in each language and with or without the vendors'.

use crate::support::{Program, compiler, source, succeed};

const STANDARDS: [&str; 2] = ["c99", "c++11"];

#[test]
fn they_need_no_vendor_and_agree_with_the_library() {
    for standard in STANDARDS {
        for flavour in ["-UFOR_RCCL", "-DFOR_RCCL"] {
            let mut compiler = compiler(standard);
            compiler.args(["-pedantic", flavour]);
            succeed(&mut Program::build_with(compiler, "headers.c").command());
        }
    }
}

#[test]
fn they_bring_in_cuda_and_get_on_with_it_in_either_order() {
    get_on("cuda", "nccl.h", "cuda_runtime.h", &["-DSYNCHRONIZE=cudaStreamSynchronize"]);
}

#[test]
fn rccls_brings_in_hip_and_gets_on_with_it_in_either_order() {
    let flags = ["-DSYNCHRONIZE=hipStreamSynchronize", "-DFOR_RCCL", "-D__HIP_PLATFORM_AMD__"];
    get_on("hip", "rccl/rccl.h", "hip/hip_runtime.h", &flags);
}

fn get_on(folder: &str, ours: &str, theirs: &str, flags: &[&str]) {
    let orders: [&[&str]; 3] = [&[ours], &[ours, theirs], &[theirs, ours]];
    for standard in STANDARDS {
        for order in orders {
            let mut compiler = compiler(standard);
            compiler.args(flags).args(["-pedantic", "-fsyntax-only", "-I"]).arg(source(folder));
            succeed(compiler.args(order.iter().flat_map(|header| ["-include", header])).arg(source("headers.c")));
        }
    }
}
