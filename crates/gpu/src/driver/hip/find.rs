//! Finding HIP's library. A process must have only one, since each keeps its own record of memory and streams.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::{env, fs, slice};

use libloading::Library;

use crate::driver::open;

const NAME: &str = "libamdhip64.so";

/// The file of the HIP runtime that this process has loaded. PyTorch, for one, brings its own.
pub fn loaded_from() -> Option<PathBuf> {
    fs::read("/proc/self/maps").ok()?.split(|&byte| byte == b'\n').find_map(runtime_in).map(Path::to_owned)
}

/// Whether this process has loaded CUDA's driver.
pub fn is_cuda_loaded() -> bool {
    fs::read("/proc/self/maps").is_ok_and(|maps| String::from_utf8_lossy(&maps).contains("/libcuda.so"))
}

/// Takes a line of `/proc/self/maps`. Wheels put a hash in the names of the libraries that they carry.
fn runtime_in(line: &[u8]) -> Option<&Path> {
    let file = Path::new(OsStr::from_bytes(&line[line.iter().position(|&byte| byte == b'/')?..]));
    let name = file.file_name()?.to_str()?;
    (name.starts_with(NAME) || name.starts_with("libamdhip64-") && name.contains(".so")).then_some(file)
}

/// The error says why a runtime that is there does not load.
pub fn search() -> Result<Library, Option<String>> {
    let mut fault = None;
    for file in candidates() {
        match open(slice::from_ref(&file)) {
            Ok(library) => return Ok(library),
            Err(cause) if cause.starts_with(&format!("{}: cannot open", file.display())) => {}
            Err(cause) => _ = fault.get_or_insert(cause),
        }
    }
    Err(fault)
}

fn candidates() -> Vec<PathBuf> {
    let in_rocm = |root: PathBuf| root.join("lib");
    let chosen = env::var_os("ROCM_PATH").map(PathBuf::from).filter(|root| root.is_absolute()).map(in_rocm);
    // An empty folder leaves the search to the loader.
    let folders = chosen.into_iter().chain([PathBuf::new(), in_rocm("/opt/rocm".into())]);
    let names = |folder: PathBuf| ["", ".10", ".7", ".6"].map(|major| folder.join(format!("{NAME}{major}")));
    loaded_from().into_iter().chain(folders.flat_map(names)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_loaded_runtime_is_known_by_its_name() {
        let is_runtime = |file: &str| {
            let line = format!("7f00-7f80 r-xp 00001000 fe:00 4711       {file}");
            runtime_in(line.as_bytes()).inspect(|found| assert_eq!(*found, Path::new(file))).is_some()
        };
        let runtimes = ["/my env/lib/libamdhip64.so", "/lib/libamdhip64.so.6.3.42134", "/x/libamdhip64-1f2e.so.7"];
        assert_eq!(runtimes.map(is_runtime), [true; 3]);
        assert_eq!(["/libamdhip64.so/libhiprtc.so", "/libamdhip64.txt", "[heap]"].map(is_runtime), [false; 3]);
    }
}
