use std::ffi::CStr;

use crate::support::*;
use crate::table::*;

fn check_barriers(wave: u32, option: &CStr) {
    enter(0);
    let threads = get!(cuDeviceGetAttribute(ATTRIBUTE_MAX_THREADS_PER_BLOCK, 0)) as u32;
    assert_eq!(threads, 2 * wave);
    let (permute, stream, words) = (kernel(c"permute", option), new_stream(), 3 * threads as usize);
    let (values, votes) = (zeros(words), zeros(3));
    let rotate = |thread| thread - thread % wave + (thread + 1) % wave;
    let expected: Vec<_> =
        (0..3 * threads).map(|index| 1000 * (index / threads) + threads - 1 - rotate(index % threads)).collect();

    launch(permute, 3, threads, stream, [values, votes, 1]);
    assert_ne!(read(values, words, stream), expected, "a missing barrier shows");
    launch(permute, 3, threads, stream, [values, votes, 0]);
    assert_eq!(read(values, words, stream), expected);
    assert_eq!(read(votes, 3, stream), [7; 3]);
}

#[test]
fn barriers_at_wave_32() {
    check_barriers(32, c"--gpu-architecture=sm_032");
}

#[test]
fn barriers_at_wave_64() {
    if in_child(&[("OXCCL_SIM_WAVE", "64")]) {
        check_barriers(64, c"--gpu-architecture=sm_064");
    }
}

#[test]
fn barriers_with_portable_fibers() {
    check_barriers(32, c"-DOXCCL_SIM_PORTABLE_FIBERS");
}

#[test]
fn kernels_on_two_streams_wait_for_each_other() {
    enter(0);
    let (rally, ours, theirs, stream) = (kernel(c"rally", c""), zeros(4), zeros(4), new_stream());
    launch(rally, 4, 64, stream, [ours, theirs, 20]);
    assert_eq!(status!(cuStreamQuery(stream)), ERROR_NOT_READY);
    launch(rally, 4, 64, new_stream(), [theirs, ours, 20]);
    assert_eq!(read(ours, 4, stream), [20; 4]);
}

#[test]
fn many_launches_can_be_queued() {
    enter(0);
    let (add, sum, stream) = (kernel(c"add", c""), zeros(1), new_stream());
    (0..20_000).for_each(|_| launch(add, 1, 64, stream, [sum, 0, 1]));
    launch(add, 300, 1, stream, [sum, 0, 1]);
    assert_eq!(read(sum, 1, stream), [20_000 * 64 + 300]);
}

#[test]
fn a_spinning_kernel_lets_the_process_exit() {
    if in_child(&[]) {
        enter(0);
        let (ours, stream) = (zeros(4), new_stream());
        launch(kernel(c"rally", c""), 4, 64, stream, [ours, zeros(4), 1]);
        while read(ours, 4, new_stream()) != [1; 4] {}
        call!(cuStreamDestroy_v2(stream));
    }
}

#[test]
fn a_compile_error_is_in_the_log() {
    let log = compile(c"int x = undeclared;", &[]).unwrap_err();
    assert!(log.contains("k.cu:1") && log.contains("undeclared"), "{log}");
}
