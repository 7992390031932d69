//! The folders in which packs are looked for.

use std::ffi::{CStr, OsStr, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::{env, fs, mem};

use oxccl_core::Settings;

const IN_PREFIX: &str = "share/oxccl/kernels";

/// In order: those of `OXCCL_KERNEL_PATH`, the installation's, and the user's own.
pub fn folders(settings: &Settings) -> Vec<PathBuf> {
    // The library and the command are one folder down from the prefix, and Python's extension is in it.
    let own = own_file().unwrap_or_default();
    let installed = own.ancestors().skip(1).take(2).map(|prefix| prefix.join(IN_PREFIX)).find(|it| it.is_dir());
    settings.kernel_path.iter().cloned().chain(installed).chain(users(settings)).collect()
}

/// Where new packs go unless a folder is named. They are found there.
pub fn default_folder(settings: &Settings) -> Option<PathBuf> {
    settings.kernel_path.first().cloned().or_else(|| users(settings))
}

fn users(settings: &Settings) -> Option<PathBuf> {
    settings.cache_dir.as_ref().map(|cache| cache.join("packs"))
}

/// The library or the program that holds this code.
fn own_file() -> Option<PathBuf> {
    let locate = |address: *const c_void| {
        // SAFETY: zeros are a valid `Dl_info`, and `dladdr` only looks the address up.
        unsafe {
            let mut found: libc::Dl_info = mem::zeroed();
            (libc::dladdr(address, &mut found) != 0 && !found.dli_fname.is_null()).then_some(found)
        }
    };
    let own = locate(own_file as *const c_void)?;
    // SAFETY: it takes no pointer.
    let program = locate(unsafe { libc::getauxval(libc::AT_PHDR) } as *const c_void);
    // For a program the loader has only the name by which it was called.
    if program.is_some_and(|program| program.dli_fbase == own.dli_fbase) {
        return env::current_exe().ok();
    }
    // SAFETY: the name is a C string that lasts as the library does.
    fs::canonicalize(Path::new(OsStr::from_bytes(unsafe { CStr::from_ptr(own.dli_fname) }.to_bytes()))).ok()
}
