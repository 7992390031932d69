//! Finding NVRTC, which is part of the CUDA toolkit or of a Python environment, and not of the driver.

use std::ffi::{CStr, OsStr, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::{env, fs, mem};

use libloading::Library;
use oxccl_core::{Result, Settings, error};

use super::open;
use super::table::{Cuda, Nvrtc};

/// CUDA's major releases, each with the folder in which pip puts its NVRTC.
const RELEASES: [(i32, &str); 2] = [(13, "nvidia/cu13/lib"), (12, "nvidia/cuda_nvrtc/lib")];
const PACKAGE_FOLDERS: [&str; 2] = ["site-packages", "dist-packages"];

impl Nvrtc {
    /// The process's kernel compiler, loaded on first use.
    pub fn get(settings: &Settings) -> Result<&'static Self> {
        static COMPILER: OnceLock<Result<Nvrtc, String>> = OnceLock::new();
        let load = || match settings.nvrtc_library.clone() {
            Some(chosen) => open(&[chosen]),
            None => open(&candidates(driver_release(settings), &package_folders())),
        };
        let loaded = COMPILER.get_or_init(|| load().and_then(Self::resolve).inspect(Self::load_builtins));
        loaded.as_ref().map_err(|cause| {
            let suffix = if driver_release(settings) == Some(12) { "-cu12" } else { "" };
            error!(
                Device,
                "cannot load NVRTC to compile kernels ({cause}); \
                 run `pip install nvidia-cuda-nvrtc{suffix}`, or set OXCCL_NVRTC_LIBRARY to libnvrtc.so"
            )
        })
    }

    /// NVRTC opens a second library by its bare name, and does not look beside itself. One that is loaded answers.
    fn load_builtins(&self) {
        let [mut major, mut minor] = [0, 0];
        // SAFETY: the pointers are to live locals, and zeros are a valid `Dl_info`, whose name lasts as the library does.
        let compiler = unsafe {
            (self.nvrtcVersion)(&mut major, &mut minor);
            let mut found: libc::Dl_info = mem::zeroed();
            if libc::dladdr(self.nvrtcVersion as *const c_void, &mut found) == 0 || found.dli_fname.is_null() {
                return;
            }
            Path::new(OsStr::from_bytes(CStr::from_ptr(found.dli_fname).to_bytes()))
        };
        let Ok(compiler) = fs::canonicalize(compiler) else { return };
        // SAFETY: it is the vendor's. If it is elsewhere, NVRTC finds it or names it when it compiles.
        mem::forget(unsafe { Library::new(compiler.with_file_name(format!("libnvrtc-builtins.so.{major}.{minor}"))) });
    }
}

fn driver_release(settings: &Settings) -> Option<i32> {
    let mut version = 0;
    // SAFETY: the pointer is to a live local.
    (unsafe { (Cuda::get(settings).ok()?.cuDriverGetVersion)(&mut version) } == 0).then_some(version / 1000)
}

/// The newest release first, unless the driver would refuse its code. A bare name also finds what is already loaded.
fn candidates(driver_release: Option<i32>, package_folders: &[PathBuf]) -> Vec<PathBuf> {
    let mut releases = RELEASES;
    releases.sort_by_key(|&(release, _)| driver_release.is_some_and(|served| release > served));
    let of_release = |(release, folder): (i32, &str)| {
        let name = PathBuf::from(format!("libnvrtc.so.{release}"));
        let in_packages = package_folders.iter().map(|packages| packages.join(folder).join(&name));
        let elsewhere = in_packages.chain([Path::new(TOOLKIT).join(&name)]).filter(|path| path.exists());
        Vec::from_iter([name.clone()].into_iter().chain(elsewhere))
    };
    let of_any_release = [PathBuf::from("libnvrtc.so"), Path::new(TOOLKIT).join("libnvrtc.so")];
    releases.into_iter().flat_map(of_release).chain(of_any_release).collect()
}

const TOOLKIT: &str = "/usr/local/cuda/lib64";

/// Python's folders of packages: those from which the process has loaded code, and then the active environment's.
fn package_folders() -> Vec<PathBuf> {
    let maps = fs::read("/proc/self/maps").unwrap_or_default();
    let mut code = Vec::from_iter(maps.split(|&byte| byte == b'\n').filter_map(mapped_code));
    code.dedup();
    let of_code = code.iter().filter_map(|file| file.ancestors().find(|folder| holds_packages(folder, file)));

    let prefixes = ["VIRTUAL_ENV", "CONDA_PREFIX"].into_iter().filter_map(env::var_os).map(PathBuf::from);
    let libraries = prefixes.filter(|it| it.is_absolute()).flat_map(|it| fs::read_dir(it.join("lib"))).flatten();
    let pythons = libraries.flatten().filter(|entry| entry.file_name().as_bytes().starts_with(b"python3"));

    let mut folders = Vec::new();
    for folder in of_code.map(Path::to_owned).chain(pythons.map(|python| python.path().join(PACKAGE_FOLDERS[0]))) {
        if !folders.contains(&folder) {
            folders.push(folder);
        }
    }
    folders
}

/// The file of a line of `/proc/self/maps`, if it is executable there.
fn mapped_code(line: &[u8]) -> Option<&Path> {
    let (fields, file) = line.split_at(line.iter().position(|&byte| byte == b'/')?);
    fields.split(|&byte| byte == b' ').nth(1)?.contains(&b'x').then(|| Path::new(OsStr::from_bytes(file)))
}

/// Under `pip install --target` the folder has any name, and is known by our own package.
fn holds_packages(folder: &Path, file: &Path) -> bool {
    PACKAGE_FOLDERS.iter().any(|name| folder.ends_with(name))
        || (file.starts_with(folder.join("oxccl")) && folder.join("oxccl/__init__.py").exists())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_release_that_the_driver_serves_comes_first() {
        let packages = tempfile::tempdir().unwrap();
        let [new, old] = RELEASES.map(|(release, folder)| {
            let file = packages.path().join(folder).join(format!("libnvrtc.so.{release}"));
            fs::create_dir_all(file.parent().unwrap()).and(fs::write(&file, "")).unwrap();
            file
        });
        let in_packages = |driver| {
            let all = candidates(driver, &[packages.path().join("empty"), packages.path().into()]);
            Vec::from_iter(all.into_iter().filter(|file| file.starts_with(&packages)))
        };
        assert_eq!(in_packages(Some(12)), [&*old, &*new]);
        for driver in [Some(13), Some(14), None] {
            assert_eq!(in_packages(driver), [&*new, &*old]);
        }
    }

    #[test]
    fn only_code_tells_where_packages_are() {
        let line = |access| format!("7f00-7f80 {access} 00001000 fe:00 4711       /my env/site-packages/torch/_C.so");
        assert_eq!(mapped_code(line("r-xp").as_bytes()), Some(Path::new("/my env/site-packages/torch/_C.so")));
        assert_eq!(mapped_code(line("rw-s").as_bytes()), None);
        assert_eq!(mapped_code(b"7f00-7f80 r-xp 00000000 00:00 0       [vdso]"), None);
    }
}
