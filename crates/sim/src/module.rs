//! Modules. An image is a shared object behind a tag and its length, since the loader is given only a pointer.

use std::collections::BTreeMap;
use std::ffi::{CStr, CString, c_char, c_void};
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::sync::Mutex;

use crate::abi::{Address, Error, Handle, Out, Result, array, lock, new_handle, require};
use crate::device::Gpu;
use crate::kernel::{Function, RunBlock};
use crate::{context, stack};

const TAG: [u8; 8] = *b"oxcclsim";

/// Never unloaded, so its code outlives every launch.
#[derive(Clone, Copy)]
struct Module {
    gpu: Gpu,
    library: Address,
    run_block: RunBlock,
}

static MODULES: Mutex<BTreeMap<Handle, Module>> = Mutex::new(BTreeMap::new());
static FUNCTIONS: Mutex<BTreeMap<Handle, Function>> = Mutex::new(BTreeMap::new());

pub fn image(object: &[u8]) -> Vec<u8> {
    [&TAG, &object.len().to_ne_bytes(), object].concat()
}

pub fn function(handle: Handle) -> Result<Function> {
    let gpu = context::current()?;
    lock(&FUNCTIONS).get(&handle).filter(|function| function.gpu == gpu).copied().ok_or(Error::INVALID_HANDLE)
}

/// # Safety
///
/// `object` must come from our compiler.
unsafe fn open(object: &[u8]) -> io::Result<*mut c_void> {
    // The loader takes a name that it has seen for the same library, which rules out `/proc/self/fd`.
    let mut file = tempfile::Builder::new().prefix(&format!("oxccl-sim-{}-", new_handle())).tempfile()?;
    file.write_all(object)?;
    let path = CString::new(file.path().as_os_str().as_bytes())?;
    // SAFETY: the path is a C string, and the caller vouches for the code.
    let library = unsafe { libc::dlopen(path.as_ptr(), libc::RTLD_NOW | libc::RTLD_LOCAL) };
    if library.is_null() {
        // SAFETY: a failed `dlopen` leaves a message for this thread.
        return Err(io::Error::other(unsafe { CStr::from_ptr(libc::dlerror()) }.to_string_lossy()));
    }
    Ok(library)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuModuleLoadData(module: Out<Handle>, image: *const u8) -> Result {
    let gpu = context::current()?;
    require(!image.is_null())?;
    // SAFETY: any image is longer than the tag.
    if unsafe { array(image, TAG.len()) } != TAG {
        return Err(Error::INVALID_IMAGE);
    }
    // SAFETY: the tag says that our compiler made this image, so a length and an object follow.
    let library = unsafe {
        let length = image.add(TAG.len()).cast::<usize>();
        open(array(length.add(1).cast(), length.read_unaligned()))
    };
    let library = library.inspect_err(|cause| eprintln!("oxccl-sim: {cause}")).map_err(|_| Error::INVALID_IMAGE)?;
    // SAFETY: the library is open, and the shim defines this symbol with this type.
    let run_block: Option<RunBlock> =
        unsafe { std::mem::transmute(libc::dlsym(library, c"oxccl_sim_run_block".as_ptr())) };
    let (handle, run_block) = (new_handle(), run_block.ok_or(Error::INVALID_IMAGE)?);
    lock(&MODULES).insert(handle, Module { gpu, library: library as Address, run_block });
    module.set(handle)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuModuleGetFunction(function: Out<Handle>, module: Handle, name: *const c_char) -> Result {
    require(!name.is_null())?;
    let Module { gpu, library, run_block } = *lock(&MODULES).get(&module).ok_or(Error::INVALID_HANDLE)?;
    // SAFETY: the library is open, and the name is a C string.
    let (own, global) = unsafe { (libc::dlsym(library as *mut _, name), libc::dlsym(libc::RTLD_DEFAULT, name)) };
    // The search goes on into the C library, whose `send` is no kernel.
    if own.is_null() || own == global {
        return Err(Error::NOT_FOUND);
    }
    // SAFETY: the name is a C string.
    let (handle, stack_bytes) = (new_handle(), stack::bytes_of(unsafe { CStr::from_ptr(name) }));
    lock(&FUNCTIONS).insert(handle, Function { gpu, kernel: own as Address, run_block, stack_bytes });
    function.set(handle)
}

/// For `shim/cuda_runtime.h`: a kernel that is linked into the program, with the program's own copy of the shim.
#[unsafe(no_mangle)]
extern "C" fn oxccl_sim_linked_function(function: Out<Handle>, kernel: Address, run_block: RunBlock) -> Result {
    let (gpu, mut functions) = (context::current()?, lock(&FUNCTIONS));
    let known = functions.iter().find(|(_, known)| (known.gpu, known.kernel) == (gpu, kernel));
    let handle = known.map_or_else(new_handle, |(&handle, _)| handle);
    functions.insert(handle, Function { gpu, kernel, run_block, stack_bytes: 0 });
    function.set(handle)
}
