//! The headers, in each language and with or without CUDA's.

use crate::support::{Program, compiler, source, succeed};

const STANDARDS: [&str; 2] = ["c99", "c++11"];

#[test]
fn they_need_no_cuda_and_agree_with_the_library() {
    for standard in STANDARDS {
        let mut compiler = compiler(standard);
        compiler.arg("-pedantic");
        succeed(&mut Program::build_with(compiler, "headers.c").command());
    }
}

#[test]
fn they_bring_in_cuda_and_get_on_with_it_in_either_order() {
    let orders: [&[&str]; 3] = [&["nccl.h"], &["nccl.h", "cuda_runtime.h"], &["cuda_runtime.h", "nccl.h"]];
    for standard in STANDARDS {
        for order in orders {
            let mut compiler = compiler(standard);
            compiler.args(["-pedantic", "-fsyntax-only", "-DWITH_CUDA", "-I"]).arg(source("cuda"));
            succeed(compiler.args(order.iter().flat_map(|header| ["-include", header])).arg(source("headers.c")));
        }
    }
}
