//! Launches. Each block gets an OS thread, on which the module's copy of `shim/block.cpp` runs its threads as fibers.

use std::cell::Cell;
use std::ffi::{CStr, CString, c_char, c_int, c_uint};
use std::sync::{Arc, Mutex, mpsc};

use crate::abi::{Address, Error, Handle, Result, array, lock, new_handle, require};
use crate::device::{Gpu, Machine};
use crate::pages::{Pages, page_bytes};
use crate::threads::{self, back_off};
use crate::{module, multicast, stack, stream};

/// As on a real GPU, the rest of a very large grid waits for earlier blocks to return.
const RESIDENT_BLOCKS: c_uint = 256;
/// Not a power of two, so that the stacks' tops fall in different cache sets.
const STACK_BYTES: usize = (128 << 10) + 320;

pub type RunBlock = unsafe extern "C" fn(&Block) -> *const c_char;

#[derive(Clone, Copy)]
pub struct Function {
    pub gpu: Gpu,
    pub kernel: Address,
    pub run_block: RunBlock,
    pub stack_bytes: usize,
}

/// The twin of `Block` in `shim/block.cpp`.
#[repr(C)]
pub struct Block {
    kernel: Address,
    parameters: *const u8,
    parameter_bytes: usize,
    stacks: Address,
    stack_bytes: usize,
    back_off: extern "C" fn(c_uint),
    multicast: extern "C" fn(Address, c_int) -> Address,
    index: c_uint,
    blocks: c_uint,
    threads: c_uint,
    seed: c_uint,
}

struct Launch {
    function: Function,
    parameters: Vec<u8>,
    blocks: c_uint,
    threads: c_uint,
}

thread_local! {
    static STACKS: Pages = new_stacks().expect("there is address space for a block's stacks");
    static LAUNCHES: Cell<u64> = const { Cell::new(0) };
}

/// For tests: the kernels that this thread has launched or captured.
#[unsafe(no_mangle)]
extern "C" fn oxccl_sim_launches() -> u64 {
    LAUNCHES.get()
}

/// For tests: launches of the kernel with this name block in the driver, until it is called again. It may be null.
#[unsafe(no_mangle)]
unsafe extern "C" fn oxccl_sim_hold_launches(name: *const c_char) {
    // SAFETY: the caller passes a C string.
    *lock(&HELD) = (!name.is_null()).then(|| unsafe { CStr::from_ptr(name) }.to_owned());
}

static HELD: Mutex<Option<CString>> = Mutex::new(None);

fn is_held(kernel: Address) -> bool {
    // SAFETY: all zeros are a valid `Dl_info`, and a name that is found there is a C string.
    lock(&HELD).as_deref().is_some_and(|name| unsafe {
        let mut info: libc::Dl_info = std::mem::zeroed();
        libc::dladdr(kernel as *const _, &mut info);
        !info.dli_sname.is_null() && CStr::from_ptr(info.dli_sname) == name
    })
}

impl Launch {
    fn run(self: &Arc<Self>) {
        let (running, all_returned) = mpsc::sync_channel::<()>(0);
        for first in 1..self.blocks.min(RESIDENT_BLOCKS) {
            let (launch, running) = (self.clone(), running.clone());
            threads::spawn(move || {
                launch.run_blocks(first);
                drop(running);
            });
        }
        self.run_blocks(0);
        drop(running);
        let _ = all_returned.recv();
    }

    fn run_blocks(&self, first: c_uint) {
        for index in (first..self.blocks).step_by(RESIDENT_BLOCKS as usize) {
            let block = Block {
                kernel: self.function.kernel,
                parameters: self.parameters.as_ptr(),
                parameter_bytes: self.parameters.len(),
                stacks: STACKS.with(|stacks| stacks.start),
                stack_bytes: STACK_BYTES,
                back_off,
                multicast: multicast::copy_behind,
                index,
                blocks: self.blocks,
                threads: self.threads,
                seed: new_handle() as c_uint,
            };
            // SAFETY: the sizes were checked, the stacks are this thread's, and the launch vouched for the kernel.
            let fault = unsafe { (self.function.run_block)(&block) };
            if !fault.is_null() {
                // SAFETY: the shim returns a string literal.
                eprintln!("oxccl-sim: block {index}: {}", unsafe { CStr::from_ptr(fault) }.to_string_lossy());
                std::process::abort();
            }
        }
    }
}

fn new_stacks() -> Result<Pages> {
    let threads = Machine::get()?.max_threads() as usize;
    let stacks = Pages::reserve((threads * STACK_BYTES).next_multiple_of(page_bytes()), page_bytes())?;
    stacks.open(stacks.start, stacks.bytes)?;
    // SAFETY: advice on our own range. Little of it is touched, and huge pages would make all of it real.
    unsafe { libc::madvise(stacks.start as *mut _, stacks.bytes, libc::MADV_NOHUGEPAGE) };
    Ok(stacks)
}

/// # Safety
///
/// `extra` must be a list of keys and values as `cuLaunchKernel` takes.
unsafe fn parameters(mut extra: *const usize) -> Result<Vec<u8>> {
    const END: usize = 0;
    const BUFFER_POINTER: usize = 1;
    const BUFFER_SIZE: usize = 2;

    let (mut buffer, mut bytes) = (0, 0);
    // SAFETY: a value follows each key but the last; the size's value points to the size of the buffer.
    unsafe {
        while *extra != END {
            match *extra {
                BUFFER_POINTER => buffer = *extra.add(1),
                BUFFER_SIZE => bytes = *(*extra.add(1) as *const usize),
                _ => return Err(Error::INVALID_VALUE),
            }
            extra = extra.add(2);
        }
        // A smaller struct would travel in registers, which depend on its fields' types.
        require(buffer != 0 && (17..=4096).contains(&bytes))?;
        Ok(array(buffer as *const u8, bytes).to_vec())
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuLaunchKernel(
    function: Handle,
    blocks: c_uint,
    blocks_y: c_uint,
    blocks_z: c_uint,
    threads: c_uint,
    threads_y: c_uint,
    threads_z: c_uint,
    dynamic_shared_bytes: c_uint,
    stream: Handle,
    separate_parameters: Address,
    extra: *const usize,
) -> Result {
    let function = module::function(function)?;
    stack::check(function)?;
    let flat = [blocks_y, blocks_z, threads_y, threads_z] == [1; 4];
    if !flat || dynamic_shared_bytes != 0 || separate_parameters != 0 || extra.is_null() {
        return Err(Error::NOT_SUPPORTED);
    }
    require(blocks > 0 && (1..=Machine::get()?.max_threads() as c_uint).contains(&threads))?;
    // SAFETY: the caller passes such a list.
    let launch = Arc::new(Launch { function, parameters: unsafe { parameters(extra) }?, blocks, threads });
    while is_held(function.kernel) {
        std::thread::sleep(std::time::Duration::from_millis(1));
    }
    LAUNCHES.set(LAUNCHES.get() + 1);
    stream::submit(stream, move || launch.run()).map(drop)
}

/// `CUlaunchConfig`.
#[derive(Clone, Copy)]
#[repr(C)]
struct Config {
    blocks: [c_uint; 3],
    threads: [c_uint; 3],
    shared_bytes: c_uint,
    stream: Handle,
    attributes: Address,
    attribute_count: c_uint,
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuLaunchKernelEx(
    config: Option<&Config>,
    function: Handle,
    separate_parameters: Address,
    extra: *const usize,
) -> Result {
    let &Config { blocks: [x, y, z], threads: [tx, ty, tz], shared_bytes, stream, attribute_count, .. } =
        config.ok_or(Error::INVALID_VALUE)?;
    if attribute_count != 0 {
        return Err(Error::NOT_SUPPORTED);
    }
    // SAFETY: the caller passes what that function takes.
    unsafe { cuLaunchKernel(function, x, y, z, tx, ty, tz, shared_bytes, stream, separate_parameters, extra) }
}
