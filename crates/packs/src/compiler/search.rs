//! Where compilers may be. They are part of a toolkit or of a Python environment, and not of the driver.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::{env, fs};

/// CUDA's major releases, each with the folder in which pip puts its NVRTC.
const RELEASES: [(u32, &str); 2] = [(13, "nvidia/cu13/lib"), (12, "nvidia/cuda_nvrtc/lib")];
const TOOLKIT: &str = "/usr/local/cuda/lib64";
const PACKAGE_FOLDERS: [&str; 2] = ["site-packages", "dist-packages"];

/// The first clang whose AMD code we have looked at is ROCm 6.3's.
pub const OLDEST_CLANG: u32 = 18;

pub fn nvrtc(driver_release: Option<u32>) -> Vec<PathBuf> {
    let code = loaded_code();
    nvrtc_among(driver_release, &code, &package_folders(&code))
}

/// The newest release first, unless the driver would refuse its code.
fn nvrtc_among(driver_release: Option<u32>, code: &[PathBuf], package_folders: &[PathBuf]) -> Vec<PathBuf> {
    let mut releases = RELEASES;
    releases.sort_by_key(|&(release, _)| driver_release.is_some_and(|served| release > served));
    let of_release = |(release, folder): (u32, &str)| {
        let name = format!("libnvrtc.so.{release}");
        let in_packages = package_folders.iter().map(|packages| packages.join(folder).join(&name));
        let elsewhere = in_packages.chain([Path::new(TOOLKIT).join(&name)]).filter(|path| path.exists());
        Vec::from_iter(named(code, &name).cloned().chain([name.clone().into()]).chain(elsewhere))
    };
    let of_any_release = [PathBuf::from("libnvrtc.so"), Path::new(TOOLKIT).join("libnvrtc.so")];
    releases.into_iter().flat_map(of_release).chain(of_any_release).collect()
}

/// That beside the process's HIP runtime first.
pub fn hiprtc() -> Vec<PathBuf> {
    const NAMES: [&str; 3] = ["libhiprtc.so.7", "libhiprtc.so.6", "libhiprtc.so"];
    let code = loaded_code();
    let within = |folder: PathBuf| NAMES.into_iter().map(move |name| folder.join(name)).filter(|path| path.exists());
    let beside_runtime = named(&code, "libamdhip64.so").filter_map(|runtime| runtime.parent().map(Path::to_owned));
    let packages = package_folders(&code).into_iter().flat_map(|it| [it.join("_rocm_sdk_core"), it.join("torch")]);
    let installed = packages.chain(rocm_prefixes()).chain(prefixes(["CONDA_PREFIX"])).map(|it| it.join("lib"));
    beside_runtime.flat_map(within).chain(NAMES.map(PathBuf::from)).chain(installed.flat_map(within)).collect()
}

/// The one that CI checks, then ROCm's, then any other that is on the path.
pub fn clang() -> Vec<PathBuf> {
    let path = env::var_os("PATH").unwrap_or_default();
    let on_path = |name: &str| env::split_paths(&path).map(|folder| folder.join(name)).find(|file| file.is_file());
    let of_rocm = rocm_prefixes().map(|prefix| prefix.join("lib/llvm/bin/clang")).filter(|file| file.is_file());
    let numbered = (OLDEST_CLANG..=30).rev().map(|version| format!("clang-{version}"));
    let others = ["amdclang".into()].into_iter().chain(numbered).chain(["clang".into()]);
    on_path("clang-22").into_iter().chain(of_rocm).chain(others.filter_map(|name| on_path(&name))).collect()
}

fn rocm_prefixes() -> impl Iterator<Item = PathBuf> {
    prefixes(["ROCM_PATH"]).chain(["/opt/rocm".into()])
}

fn prefixes<const N: usize>(variables: [&str; N]) -> impl Iterator<Item = PathBuf> {
    variables.into_iter().filter_map(env::var_os).map(PathBuf::from).filter(|prefix| prefix.is_absolute())
}

fn named<'a>(files: &'a [PathBuf], start: &'a str) -> impl Iterator<Item = &'a PathBuf> {
    files.iter().filter(|file| file.file_name().is_some_and(|name| name.as_bytes().starts_with(start.as_bytes())))
}

fn loaded_code() -> Vec<PathBuf> {
    let maps = fs::read("/proc/self/maps").unwrap_or_default();
    let mut code = Vec::from_iter(maps.split(|&byte| byte == b'\n').filter_map(mapped_code).map(Path::to_owned));
    code.dedup();
    code
}

/// Python's folders of packages: those from which the process has loaded code, and then the active environment's.
fn package_folders(code: &[PathBuf]) -> Vec<PathBuf> {
    let of_code = code.iter().filter_map(|file| file.ancestors().find(|folder| holds_packages(folder, file)));

    let libraries = prefixes(["VIRTUAL_ENV", "CONDA_PREFIX"]).flat_map(|it| fs::read_dir(it.join("lib"))).flatten();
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
            let all = nvrtc_among(driver, &[], &[packages.path().join("empty"), packages.path().into()]);
            Vec::from_iter(all.into_iter().filter(|file| file.starts_with(&packages)))
        };
        assert_eq!(in_packages(Some(12)), [&*old, &*new]);
        for driver in [Some(13), Some(14), None] {
            assert_eq!(in_packages(driver), [&*new, &*old]);
        }
    }

    #[test]
    fn what_the_process_has_loaded_comes_before_what_the_loader_would_find() {
        let code = ["/a/libnvrtc-builtins.so.13.0", "/a/libnvrtc.so.13.0.88"].map(PathBuf::from);
        assert_eq!(nvrtc_among(None, &code, &[])[..2], [&*code[1], Path::new("libnvrtc.so.13")]);
    }

    #[test]
    fn only_code_tells_where_packages_are() {
        let line = |access| format!("7f00-7f80 {access} 00001000 fe:00 4711       /my env/site-packages/torch/_C.so");
        assert_eq!(mapped_code(line("r-xp").as_bytes()), Some(Path::new("/my env/site-packages/torch/_C.so")));
        assert_eq!(mapped_code(line("rw-s").as_bytes()), None);
        assert_eq!(mapped_code(b"7f00-7f80 r-xp 00000000 00:00 0       [vdso]"), None);
    }
}
