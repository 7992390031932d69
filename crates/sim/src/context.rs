//! Each GPU's primary context, and each thread's stack of current ones.

use std::cell::RefCell;
use std::ffi::c_int;
use std::mem::ManuallyDrop;
use std::sync::atomic::{AtomicBool, Ordering};

use crate::abi::{Error, Handle, Out, Result, new_handle};
use crate::device::{self, Gpu, Machine};
use crate::queue::Mark;
use crate::stream::Streams;

const FIRST_CONTEXT: Handle = 0x100;

static HAS_FAULTED: AtomicBool = AtomicBool::new(false);

thread_local! {
    // Never dropped, since exit handlers call the driver too.
    static STACK: RefCell<ManuallyDrop<Vec<Gpu>>> = const { RefCell::new(ManuallyDrop::new(Vec::new())) };
    static THREAD: Handle = new_handle();
}

/// The GPU of this thread's current context.
pub fn current() -> Result<Gpu> {
    Machine::get()?;
    STACK.with_borrow(|stack| stack.last().copied()).ok_or(Error::INVALID_CONTEXT)
}

/// As [`current`], for a call that queues work or waits for it.
pub fn working() -> Result<Gpu> {
    if HAS_FAULTED.load(Ordering::Relaxed) { Err(Error::LAUNCH_FAILED) } else { current() }
}

/// For tests: from now on this process's GPUs behave as if a kernel had trapped. None may be running.
#[unsafe(no_mangle)]
extern "C" fn oxccl_sim_fault() {
    HAS_FAULTED.store(true, Ordering::Relaxed);
}

pub fn this_thread() -> Handle {
    THREAD.with(|&thread| thread)
}

/// Waits for all work issued to a GPU so far.
pub fn synchronize(gpu: Gpu) {
    let unfinished = Streams::lock().unfinished(|stream| stream.gpu == gpu);
    unfinished.iter().for_each(Mark::wait);
}

#[unsafe(no_mangle)]
extern "C" fn cuDevicePrimaryCtxRetain(context: Out<Handle>, ordinal: c_int) -> Result {
    context.set(FIRST_CONTEXT + device::gpu(ordinal)?)
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxGetCurrent(context: Out<Handle>) -> Result {
    Machine::get()?;
    context.set(current().map_or(0, |gpu| FIRST_CONTEXT + gpu))
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxGetDevice(ordinal: Out<c_int>) -> Result {
    ordinal.set(current()? as c_int)
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxPushCurrent_v2(context: Handle) -> Result {
    Machine::get()?;
    let ordinal = c_int::try_from(context.wrapping_sub(FIRST_CONTEXT)).ok();
    let gpu = ordinal.and_then(|ordinal| device::gpu(ordinal).ok()).ok_or(Error::INVALID_CONTEXT)?;
    STACK.with_borrow_mut(|stack| stack.push(gpu));
    Ok(())
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxPopCurrent_v2(context: Out<Handle>) -> Result {
    context.offer(FIRST_CONTEXT + current()?);
    STACK.with_borrow_mut(|stack| stack.pop());
    Ok(())
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxSynchronize() -> Result {
    let gpu = working()?;
    Streams::lock().forbid_captures(Error::STREAM_CAPTURE_UNSUPPORTED, |stream| stream.gpu == gpu)?;
    synchronize(gpu);
    Ok(())
}
