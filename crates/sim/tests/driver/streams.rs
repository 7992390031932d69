use std::ptr::null_mut;
use std::sync::atomic::{AtomicU32, Ordering};
use std::thread;
use std::time::Duration;

use crate::support::*;
use crate::table::*;

fn follow(later: Handle, earlier: Handle) {
    let event = get!(cuEventCreate(0));
    call!(cuEventRecord(event, earlier));
    call!(cuStreamWaitEvent(later, event, 0));
    call!(cuEventDestroy_v2(event));
}

#[test]
fn a_graph_with_a_branch_replays() {
    enter(0);
    let (add, sum, origin, side) = (kernel(c"add", c""), zeros(1), new_stream(), new_stream());
    call!(cuStreamBeginCapture_v2(origin, CAPTURE_MODE_THREAD_LOCAL));
    let scratch = get!(cuMemAllocAsync(4, origin));
    follow(side, origin);
    launch(add, 1, 1, origin, [sum, 0, 1]);
    launch(add, 1, 1, side, [sum, 0, 100]);
    launch(add, 1, 1, side, [scratch, 0, 1]);
    follow(origin, side);
    call!(cuMemFreeAsync(scratch, origin));
    let mut graph = null_mut();
    call!(cuStreamEndCapture(origin, &mut graph));
    let executable = get!(cuGraphInstantiateWithFlags(graph, 0));
    call!(cuGraphDestroy(graph));

    assert_eq!(read(sum, 1, side), [0]);
    (0..5).for_each(|_| call!(cuGraphLaunch(executable, side)));
    call!(cuGraphExecDestroy(executable));
    assert_eq!(read(sum, 1, side), [505]);
}

#[test]
fn misused_captures_fail() {
    enter(0);
    let (word, origin, side, mut graph) = (zeros(1), new_stream(), new_stream(), null_mut());
    call!(cuStreamBeginCapture_v2(origin, CAPTURE_MODE_RELAXED));
    follow(side, origin);
    call!(cuMemsetD32Async(word, 1, 1, side));
    assert_eq!(status!(cuStreamEndCapture(origin, &mut graph)), 904);

    call!(cuStreamBeginCapture_v2(origin, CAPTURE_MODE_RELAXED));
    assert_eq!(status!(cuStreamQuery(origin)), 900);
    assert_eq!(status!(cuStreamEndCapture(origin, &mut graph)), 901);

    call!(cuStreamBeginCapture_v2(origin, CAPTURE_MODE_THREAD_LOCAL));
    assert_eq!(status!(cuMemAlloc_v2(&mut 0, 4)), 900);
    assert_eq!(status!(cuStreamEndCapture(origin, &mut graph)), 901);
}

#[test]
fn a_cyclic_wait_holds_its_stream_and_the_legacy_stream() {
    static FLAG: AtomicU32 = AtomicU32::new(u32::MAX);
    enter(0);
    call!(cuMemHostRegister_v2(FLAG.as_ptr().cast(), 4, HOST_REGISTER_PORTABLE_AND_MAPPED));
    let address = get!(cuMemHostGetDevicePointer_v2(FLAG.as_ptr().cast(), 0));
    let (blocking, start, end) = (get!(cuStreamCreate(0)), get!(cuEventCreate(0)), get!(cuEventCreate(0)));
    let mut wait =
        MemOp { operation: MEM_OP_WAIT_VALUE_32, address, value: 2, flags: WAIT_VALUE_GEQ, reserved: [0; 2] };
    call!(cuEventRecord(start, blocking));
    call!(cuStreamSynchronize(blocking));
    call!(cuStreamBatchMemOp_v2(blocking, 1, &mut wait, 0));
    call!(cuEventRecord(end, null_mut()));

    thread::sleep(Duration::from_millis(20));
    assert_eq!(status!(cuEventElapsedTime(&mut 0.0, start, end)), ERROR_NOT_READY);
    FLAG.store(3, Ordering::Release);
    call!(cuStreamSynchronize(null_mut()));
    let milliseconds: f32 = get!(cuEventElapsedTime(start, end));
    assert!(milliseconds >= 20.0);
}

#[test]
fn a_stream_needs_its_own_context() {
    if in_child(&[("OXCCL_SIM_GPUS", "2")]) {
        enter(0);
        let stream = new_stream();
        call!(cuCtxPopCurrent_v2(null_mut()));
        assert_eq!(status!(cuStreamQuery(stream)), 201);
        enter(1);
        assert_eq!(status!(cuStreamQuery(stream)), 201);
    }
}

#[test]
fn a_machine_may_have_no_gpu() {
    if in_child(&[("OXCCL_SIM_GPUS", "0")]) {
        assert_eq!(status!(cuInit(0)), 100);
    }
}
