//! From the embedded kernel source to a GPU's code, through a cache on disk.

use std::ffi::{CString, c_char};
use std::fs::{self, File, TryLockError};
use std::io::Write;
use std::path::Path;
use std::ptr;
use std::time::{Duration, Instant};

use oxccl_core::{Result, Settings, ensure, error, limits, log, read_file};

use crate::driver::table::{Handle, Nvrtc};
use crate::layout;

macro_rules! files_in {
    ($folder:literal: $($name:literal),*) => {
        &[$(($name, include_str!(concat!("../../../", $folder, "/", $name)))),*]
    };
}

macro_rules! kernel_files {
    ($($name:literal),*) => { files_in!("kernels": $($name),*) };
}

/// A file's name and text.
pub type Source = (&'static str, &'static str);

pub const COLLECTIVES: Source = kernel_files!("collectives.cu")[0];
pub const RELAY: Source = kernel_files!("relay.cu")[0];
pub const GIN: Source = kernel_files!("gin.cu")[0];
const HEADERS: &[Source] = kernel_files!(
    "buffers.h",
    "call.h",
    "direct.h",
    "elements.h",
    "packets.h",
    "platform.h",
    "staged.h",
    "transfers.h",
    "tree.h",
    "vectors.h"
);

/// The kernels are written on the device API's.
const PUBLIC_HEADERS: &[Source] = files_in!("include":
    "nccl.h",
    "nccl_device.h",
    "nccl_device/coop.h",
    "nccl_device/gin.h",
    "nccl_device/gin_actions.h",
    "nccl_device/gin_barrier.h",
    "nccl_device/gin_queue.h",
    "nccl_device/host.h",
    "nccl_device/lsa_barrier.h",
    "nccl_device/platform.h",
    "nccl_device/platform_builtins.h",
    "nccl_device/platform_cuda.h",
    "nccl_device/platform_hip.h",
    "nccl_device/platform_sim.h",
    "nccl_device/sym_ptr.h",
    "nccl_device/target.h",
    "nccl_device/team.h",
    "nccl_device/types.h",
    "nccl_device/wait.h",
    "nccl_device/window.h"
);

/// The last three are what the numerics demand: no fused multiply-add, subnormals kept, and true division.
const OPTIONS: &[&str] =
    &["--std=c++17", "--device-as-default-execution-space", "--fmad=false", "--ftz=false", "--prec-div=true"];

/// Far more than any image.
const MAX_STORED_BYTES: usize = 256 << 20;

/// The code of the kernels in `source` for `target`, such as `sm_90`.
pub fn kernel_image(source: Source, target: &str, settings: &Settings) -> Result<Vec<u8>> {
    let program = Program::new(Nvrtc::get(settings)?, source, target);
    let compile = || {
        let start = Instant::now();
        let image = program.compile()?;
        log::info(settings, format_args!("compiled {} for {target} in {:.1?}", source.0, start.elapsed()));
        Ok(image)
    };
    match &settings.cache_dir {
        Some(folder) => cached(&folder.join(format!("{target}-{}.bin", program.fingerprint())), compile),
        None => compile(),
    }
}

/// What is stored at `path`, if it is whole; else what `make` gives, stored for next time if that can be done.
fn cached(path: &Path, make: impl FnOnce() -> Result<Vec<u8>>) -> Result<Vec<u8>> {
    if let Some(image) = stored(path) {
        return Ok(image);
    }
    let folder = path.parent().expect("the path names a file in the cache");
    // Ranks that start together compile once: the others wait for the lock, and then find the file.
    let _turn = fs::create_dir_all(folder).and_then(|()| File::open(folder)).map(Turn::await_at);
    if let Some(image) = stored(path) {
        return Ok(image);
    }
    let image = make()?;
    let store = || -> std::io::Result<()> {
        limits::check_file_size(32 + image.len(), "write them").map_err(std::io::Error::other)?;
        let mut file = tempfile::NamedTempFile::new_in(folder)?;
        file.write_all(&sealed(&image))?;
        Ok(file.persist(path).map(drop)?)
    };
    if let Err(cause) = store() {
        log::warn(format_args!("cannot keep kernels in {}: {cause}; set OXCCL_CACHE_DIR", folder.display()));
    }
    Ok(image)
}

/// A file of the cache: a checksum, and the image.
pub fn sealed(image: &[u8]) -> Vec<u8> {
    [blake3::hash(image).as_bytes(), image].concat()
}

/// The image in the file at `path`, if that is whole.
pub fn stored(path: &Path) -> Option<Vec<u8>> {
    let bytes = read_file(path, MAX_STORED_BYTES).ok()?;
    let (checksum, image) = bytes.split_first_chunk::<32>()?;
    (blake3::hash(image) == *checksum).then(|| image.to_vec())
}

/// A lock on the cache's folder.
struct Turn(File);

impl Turn {
    /// The holder may be stopped, or be the forked child of a process that has died. After this it is passed over.
    const PATIENCE: Duration = Duration::from_secs(if cfg!(test) { 1 } else { 180 });

    fn await_at(folder: File) -> Self {
        let start = Instant::now();
        while matches!(folder.try_lock(), Err(TryLockError::WouldBlock)) {
            if start.elapsed() >= Self::PATIENCE {
                log::warn(format_args!(
                    "another process keeps the cache of kernels locked, so this one compiles its own"
                ));
                break;
            }
            std::thread::sleep(Duration::from_millis(10));
        }
        Self(folder)
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        // Closing is not enough if a child has been forked meanwhile.
        let _ = self.0.unlock();
    }
}

struct Program {
    compiler: &'static Nvrtc,
    names: Vec<CString>,
    texts: Vec<CString>,
    options: Vec<CString>,
}

impl Program {
    fn new(compiler: &'static Nvrtc, source: Source, target: &str) -> Self {
        let c_string = |text: &str| CString::new(text).expect("source text has no zero byte");
        let (header, architecture) = (layout::header(), format!("--gpu-architecture={target}"));
        let headers = HEADERS.iter().chain(PUBLIC_HEADERS).copied();
        let files = [source].into_iter().chain(headers).chain([("layout.h", header.as_str())]);
        let (names, texts) = files.map(|(name, text)| (c_string(name), c_string(text))).unzip();
        let options = OPTIONS.iter().copied().chain([architecture.as_str()]).map(c_string).collect();
        Self { compiler, names, texts, options }
    }

    /// Changes with anything that could change the code.
    fn fingerprint(&self) -> String {
        let mut version = [0, 0];
        let [major, minor] = &mut version;
        // SAFETY: the pointers are to live locals.
        unsafe { (self.compiler.nvrtcVersion)(major, minor) };
        let mut hasher = blake3::Hasher::new();
        hasher.update(bytemuck::bytes_of(&version));
        for text in self.texts.iter().chain(&self.options) {
            hasher.update(text.as_bytes_with_nul());
        }
        hasher.finalize().to_hex()[..32].to_owned()
    }

    fn compile(&self) -> Result<Vec<u8>> {
        let pointers = |texts: &[CString]| texts.iter().map(|text| text.as_ptr()).collect::<Vec<*const c_char>>();
        let (names, texts, options) = (pointers(&self.names), pointers(&self.texts), pointers(&self.options));
        let (nvrtc, mut program, mut size): (_, Handle, _) = (self.compiler, ptr::null_mut(), 0);
        // SAFETY: the strings outlive the program, and each buffer has the size that the compiler asked for.
        unsafe {
            let headers = names.len() as i32 - 1;
            let status = (nvrtc.nvrtcCreateProgram)(&mut program, texts[0], names[0], headers, &texts[1], &names[1]);
            ensure!(status == 0, Device, "nvrtcCreateProgram failed with status {status}");
            let status = (nvrtc.nvrtcCompileProgram)(program, options.len() as i32, options.as_ptr());
            let outcome = if status == 0 && (nvrtc.nvrtcGetCUBINSize)(program, &mut size) == 0 {
                let mut image = vec![0; size];
                let status = (nvrtc.nvrtcGetCUBIN)(program, image.as_mut_ptr());
                if status == 0 { Ok(image) } else { Err(error!(Device, "nvrtcGetCUBIN failed with status {status}")) }
            } else {
                (nvrtc.nvrtcGetProgramLogSize)(program, &mut size);
                let mut log = vec![0u8; size + 1];
                (nvrtc.nvrtcGetProgramLog)(program, log.as_mut_ptr().cast());
                Err(error!(Device, "cannot compile the kernels: {}", String::from_utf8_lossy(&log).replace('\0', "")))
            };
            (nvrtc.nvrtcDestroyProgram)(&mut program);
            outcome
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_cache_is_used_only_while_whole() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("new/kernels.bin");
        assert_eq!(cached(&path, || Ok(vec![1, 2])), Ok(vec![1, 2]));
        assert_eq!(cached(&path, || Ok(vec![3])), Ok(vec![1, 2]));
        let stored = fs::read(&path).unwrap();
        fs::write(&path, &stored[..stored.len() - 1]).unwrap();
        assert_eq!(cached(&path, || Ok(vec![4])), Ok(vec![4]));
        assert_eq!(cached(&path.join("below a file"), || Ok(vec![5])), Ok(vec![5]));
    }

    #[test]
    fn a_huge_file_or_a_pipe_in_the_cache_is_replaced_unread() {
        let folder = tempfile::tempdir().unwrap();
        let (huge, pipe) = (folder.path().join("huge"), folder.path().join("pipe"));
        File::create(&huge).unwrap().set_len(1 << 40).unwrap();
        rustix::fs::mkfifoat(rustix::fs::CWD, &pipe, rustix::fs::Mode::RWXU).unwrap();
        for path in [huge, pipe] {
            assert_eq!((cached(&path, || Ok(vec![1])), stored(&path)), (Ok(vec![1]), Some(vec![1])));
        }
    }

    #[test]
    fn a_lock_that_is_never_released_is_passed_over() {
        let folder = tempfile::tempdir().unwrap();
        let _stuck = Turn::await_at(File::open(&folder).unwrap());
        assert_eq!(cached(&folder.path().join("kernels.bin"), || Ok(vec![1])), Ok(vec![1]));
    }

    #[test]
    fn nvrtc_compiles_the_kernels() {
        let settings = Settings { cache_dir: None, ..Settings::from_env().unwrap() };
        if let (Err(error), None) = (Nvrtc::get(&settings), &settings.nvrtc_library) {
            let _ = writeln!(std::io::stderr(), "skipped nvrtc_compiles_the_kernels: {error}");
            return;
        }
        for (source, target) in [COLLECTIVES, RELAY, GIN].into_iter().flat_map(|it| [(it, "sm_80"), (it, "sm_90")]) {
            assert!(kernel_image(source, target, &settings).unwrap().starts_with(b"\x7fELF"));
        }
    }
}
