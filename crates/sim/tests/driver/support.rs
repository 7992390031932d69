use std::ffi::CStr;
use std::process::{Command, Stdio};
use std::ptr::null_mut;
use std::sync::LazyLock;
use std::{env, thread};

use libloading::Library;

use crate::table::*;

pub static CUDA: LazyLock<Cuda> = LazyLock::new(|| Cuda::resolve(open()).unwrap());

fn open() -> Library {
    // SAFETY: the library runs nothing as it loads.
    unsafe { Library::new(oxccl_sim::library()) }.unwrap()
}

/// Runs the calling test again in a process with these settings. Only there does it return true.
pub fn in_child(settings: &[(&str, &str)]) -> bool {
    if !is_child() {
        run_child(settings, Stdio::null());
    }
    is_child()
}

pub fn is_child() -> bool {
    env::var_os("OXCCL_SIM_TEST_CHILD").is_some()
}

pub fn run_child(settings: &[(&str, &str)], input: Stdio) {
    let mut child = Command::new(env::current_exe().unwrap());
    child.args(["--exact", thread::current().name().unwrap(), "--nocapture"]).stdin(input);
    let output = child.env("OXCCL_SIM_TEST_CHILD", "1").envs(settings.iter().copied()).output().unwrap();
    assert!(output.status.success(), "{}: {}", output.status, String::from_utf8_lossy(&output.stderr));
}

pub fn enter(gpu: i32) {
    call!(cuInit(0));
    let context = get!(cuDevicePrimaryCtxRetain(gpu));
    call!(cuCtxPushCurrent_v2(context));
}

pub fn new_stream() -> Handle {
    get!(cuStreamCreate(STREAM_NON_BLOCKING))
}

pub fn zeros(words: usize) -> Address {
    let (address, stream) = (get!(cuMemAlloc_v2(4 * words)), new_stream());
    call!(cuMemsetD32Async(address, 0, words, stream));
    call!(cuStreamSynchronize(stream));
    address
}

pub fn read(address: Address, words: usize, stream: Handle) -> Vec<u32> {
    let mut values = vec![0; words];
    call!(cuMemcpyAsync(values.as_mut_ptr() as Address, address, 4 * words, stream));
    values
}

/// Gives the image, or the log of a failure.
pub fn compile(source: &CStr, options: &[&CStr]) -> Result<Vec<u8>, String> {
    let nvrtc = Nvrtc::resolve(open()).unwrap();
    let header = c"struct Parameters { unsigned *first, *second; unsigned long long value; };".as_ptr();
    let name = c"test/parameters.h".as_ptr();
    let options: Vec<_> = options.iter().map(|option| option.as_ptr()).collect();
    let (mut program, mut log_bytes, mut image_bytes) = (null_mut(), 0, 0);
    // SAFETY: the strings outlive the calls, and the buffers have the sizes that NVRTC reports.
    unsafe {
        assert_eq!((nvrtc.nvrtcCreateProgram)(&mut program, source.as_ptr(), c"k.cu".as_ptr(), 1, &header, &name), 0);
        let status = (nvrtc.nvrtcCompileProgram)(program, options.len() as i32, options.as_ptr());
        (nvrtc.nvrtcGetProgramLogSize)(program, &mut log_bytes);
        (nvrtc.nvrtcGetCUBINSize)(program, &mut image_bytes);
        let (mut log, mut image) = (vec![0u8; log_bytes], vec![0; image_bytes]);
        (nvrtc.nvrtcGetProgramLog)(program, log.as_mut_ptr().cast());
        (nvrtc.nvrtcGetCUBIN)(program, image.as_mut_ptr());
        (nvrtc.nvrtcDestroyProgram)(&mut program);
        if status == 0 && log == [0] { Ok(image) } else { Err(String::from_utf8_lossy(&log).into()) }
    }
}

/// Loads one of the kernels in `kernels.cu`.
pub fn kernel(name: &CStr, option: &CStr) -> Handle {
    let source = CStr::from_bytes_with_nul(concat!(include_str!("kernels.cu"), "\0").as_bytes()).unwrap();
    let image = compile(source, &[c"-DVOTED=7", c"--fmad=false", option]).unwrap_or_else(|log| panic!("{log}"));
    let module = get!(cuModuleLoadData(image.as_ptr().cast()));
    get!(cuModuleGetFunction(module, name.as_ptr()))
}

pub fn launch(kernel: Handle, blocks: u32, threads: u32, stream: Handle, parameters: [u64; 3]) {
    let bytes = size_of_val(&parameters);
    let (buffer, size) = (parameters.as_ptr() as usize, &raw const bytes as usize);
    let mut extra = [LAUNCH_PARAM_BUFFER_POINTER, buffer, LAUNCH_PARAM_BUFFER_SIZE, size, 0];
    let (blocks, threads, attributes) = ([blocks, 1, 1], [threads, 1, 1], std::ptr::null());
    let config = LaunchConfig { blocks, threads, shared_bytes: 0, stream, attributes, attribute_count: 0 };
    call!(cuLaunchKernelEx(&config, kernel, null_mut(), extra.as_mut_ptr().cast()));
}
