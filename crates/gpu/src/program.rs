//! Loading a program of kernels, and launching them.

use std::ffi::{CString, c_void};
use std::ptr;
use std::sync::{Mutex, PoisonError};

use oxccl_core::{Result, Settings, StreamHandle, log};
use oxccl_packs::{Source, Sources, Supply, Target};

use crate::driver::cuda;
use crate::driver::table::{self, Handle, LaunchAttribute, LaunchConfig};
use crate::layout::MAX_THREADS;
use crate::{Gpu, Vendor, kernel_supply};

/// A program in one context. It is never unloaded, since that would wait for every running kernel.
#[derive(Debug)]
pub struct Program {
    gpu: Gpu,
    module: usize,
    functions: Mutex<Vec<Function>>,
    /// The most threads that a block should have.
    pub threads_per_block: usize,
    /// The threads of a wave.
    pub wave: usize,
    /// Those of the GPU.
    pub multiprocessors: usize,
}

impl Program {
    /// One of another crate's `sources`, from a pack, the cache or a compiler. It is loaded once for each context,
    /// which can wait for all that runs there.
    pub fn of(gpu: Gpu, sources: &Sources, source: Source) -> Result<&'static Self> {
        static LOADED: Mutex<Vec<(&str, &Program)>> = Mutex::new(Vec::new());
        let mut loaded = LOADED.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some((_, program)) = loaded.iter().find(|(file, program)| (*file, program.gpu) == (source.0, gpu)) {
            return Ok(program);
        }
        let settings = Settings::from_env()?;
        let image = Supply { sources, ..kernel_supply(&settings) }.image(source, &Target::of_gpu(&gpu.target()?)?)?;
        let program = Box::leak(Box::new(Self::load(gpu, image)?));
        loaded.push((source.0, program));
        Ok(program)
    }

    pub(crate) fn load(gpu: Gpu, image: Vec<u8>) -> Result<Self> {
        let (_context, image, mut module) = (gpu.enter_relaxed()?, image.leak(), ptr::null_mut());
        // SAFETY: the image is the compiler's whole output, and stays in place for a driver that loads lazily.
        unsafe { cuda!(gpu.driver, cuModuleLoadData(&mut module, image.as_ptr().cast()))? };
        Ok(Self {
            gpu,
            module: module as usize,
            functions: Mutex::default(),
            threads_per_block: gpu.attribute(table::ATTRIBUTE_MAX_THREADS_PER_BLOCK)?.min(MAX_THREADS),
            wave: gpu.attribute(table::ATTRIBUTE_WARP_SIZE)?,
            multiprocessors: gpu.attribute(table::ATTRIBUTE_MULTIPROCESSOR_COUNT)?,
        })
    }

    /// The kernel of that name. The first call for it can wait as loading does.
    pub fn function(&self, name: &str) -> Result<Function> {
        let mut functions = self.functions.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(function) = functions.iter().find(|function| function.name == name) {
            return Ok(*function);
        }
        let (gpu, _context) = (self.gpu, self.gpu.enter_relaxed()?);
        let (symbol, mut handle) = (CString::new(name).expect("the name has no zero byte"), ptr::null_mut());
        // SAFETY: the module is loaded, and the pointers are to live locals.
        unsafe { cuda!(gpu.driver, cuModuleGetFunction(&mut handle, self.module as Handle, symbol.as_ptr()))? };
        if gpu.vendor() == Vendor::Nvidia {
            // SAFETY: the context is current, and the function is loaded in it.
            unsafe { make_room_for_stack(gpu, handle)? };
        }
        log!(Coll, "loaded the kernel {name}");
        let function = Function { gpu, handle: handle as usize, name: String::from(name).leak() };
        functions.push(function);
        Ok(function)
    }
}

/// Otherwise the first launch would, and for that it waits for all kernels: even for one that waits for it.
///
/// # Safety
/// The context is current, and has `function`.
unsafe fn make_room_for_stack(gpu: Gpu, function: Handle) -> Result<()> {
    // Two programs may be loaded at once, and neither must lower the limit.
    static RAISING: Mutex<()> = Mutex::new(());
    let (_raising, mut needed, mut limit) = (RAISING.lock(), 0, 0);
    // SAFETY: the caller's promise, and the pointers are to live locals.
    unsafe {
        cuda!(gpu.driver, cuFuncGetAttribute(&mut needed, table::FUNCTION_LOCAL_SIZE_BYTES, function))?;
        cuda!(gpu.driver, cuCtxGetLimit(&mut limit, table::LIMIT_STACK_SIZE))?;
        if needed as usize > limit {
            cuda!(gpu.driver, cuCtxSetLimit(table::LIMIT_STACK_SIZE, needed as usize))?;
        }
    }
    Ok(())
}

/// A loaded kernel, which takes one struct.
#[derive(Clone, Copy, Debug)]
pub struct Function {
    gpu: Gpu,
    handle: usize,
    name: &'static str,
}

impl Function {
    /// Queues it on a grid of blocks and threads.
    ///
    /// # Safety
    /// `stream` is alive, and `argument` has the kernel's type. The addresses in it stay valid until the kernel ends.
    pub unsafe fn launch<T>(&self, grid: (usize, usize), argument: &T, stream: StreamHandle) -> Result<()> {
        let _context = self.gpu.enter()?;
        // SAFETY: the caller's promise, and the context is current.
        unsafe { self.launch_in_context(grid, argument, stream, false) }
    }

    /// One that `starts_early` need not wait for the end of the kernel before it.
    ///
    /// # Safety
    /// As for [`Self::launch`], and the context is current. If it starts early, it waits for that kernel itself.
    #[inline]
    pub(crate) unsafe fn launch_in_context<T>(
        &self,
        (blocks, threads): (usize, usize),
        argument: &T,
        stream: StreamHandle,
        starts_early: bool,
    ) -> Result<()> {
        log!(Coll, "launching the kernel {}", self.name);
        let mut size = size_of::<T>();
        let mut options: [*mut c_void; 5] = [
            table::LAUNCH_PARAM_BUFFER_POINTER as _,
            ptr::from_ref(argument).cast_mut().cast(),
            table::LAUNCH_PARAM_BUFFER_SIZE as _,
            (&raw mut size).cast(),
            ptr::null_mut(),
        ];
        let early =
            LaunchAttribute { id: table::LAUNCH_PROGRAMMATIC_STREAM_SERIALIZATION, value: [1, 0, 0, 0, 0, 0, 0, 0] };
        let config = LaunchConfig {
            blocks: [blocks as u32, 1, 1],
            threads: [threads as u32, 1, 1],
            shared_bytes: 0,
            stream,
            attributes: &early,
            attribute_count: starts_early.into(),
        };
        let (function, extra) = (self.handle as Handle, options.as_mut_ptr());
        // SAFETY: the driver only copies the argument. The rest is the caller's promise.
        unsafe { cuda!(self.gpu.driver, cuLaunchKernelEx(&config, function, ptr::null_mut(), extra)) }
    }
}
