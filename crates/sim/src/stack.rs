//! The limit on a thread's stack. A real driver raises it in a launch that needs more, and first waits for the whole
//! context, which can deadlock. Here such a launch fails.

use std::collections::BTreeMap;
use std::ffi::{CStr, c_int};
use std::sync::Mutex;

use crate::abi::{Error, Handle, Out, Result, lock, require};
use crate::device::Gpu;
use crate::kernel::Function;
use crate::{context, module};

const LIMIT_STACK_SIZE: c_int = 0;
const ATTRIBUTE_LOCAL_SIZE_BYTES: c_int = 3;
const DEFAULT_LIMIT: usize = 1024;

static LIMITS: Mutex<BTreeMap<Gpu, usize>> = Mutex::new(BTreeMap::new());

/// As NVRTC 13.0 makes it for sm_90.
pub fn bytes_of(kernel: &CStr) -> usize {
    if kernel == c"oxccl_staged_any" { 1040 } else { 0 }
}

fn with_limit<T>(work: impl FnOnce(&mut usize) -> T) -> Result<T> {
    let gpu = context::current()?;
    Ok(work(lock(&LIMITS).entry(gpu).or_insert(DEFAULT_LIMIT)))
}

pub fn check(function: Function) -> Result {
    if with_limit(|limit| function.stack_bytes <= *limit)? {
        return Ok(());
    }
    eprintln!("oxccl-sim: this launch would wait for the whole context, to raise the limit on stacks");
    Err(Error::NOT_SUPPORTED)
}

/// HIP has no such wait.
pub fn make_room(function: Function) -> Result {
    with_limit(|limit| *limit = function.stack_bytes.max(*limit))
}

#[unsafe(no_mangle)]
extern "C" fn cuFuncGetAttribute(value: Out<c_int>, attribute: c_int, function: Handle) -> Result {
    require(attribute == ATTRIBUTE_LOCAL_SIZE_BYTES)?;
    value.set(module::function(function)?.stack_bytes as c_int)
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxGetLimit(bytes: Out<usize>, which: c_int) -> Result {
    require(which == LIMIT_STACK_SIZE)?;
    bytes.set(with_limit(|limit| *limit)?)
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxSetLimit(which: c_int, bytes: usize) -> Result {
    require(which == LIMIT_STACK_SIZE)?;
    with_limit(|limit| *limit = bytes)
}
