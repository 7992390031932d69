//! Finding a plugin's library, and its table.

use std::ffi::{CStr, c_char, c_void};
use std::mem::ManuallyDrop;
use std::sync::Mutex;

use libloading::os::unix::{Library, RTLD_LOCAL, RTLD_NOW};
use oxccl_core::{Result, error};

use crate::abi::{Code, Table, VERSIONS};
use crate::{lock, logger};

/// A loaded plugin. It is never unloaded, since it may have threads and exit handlers.
pub struct Plugin {
    /// The name of its network.
    pub name: String,
    pub version: u32,
    pub table: Table,
    /// Held while a communicator starts or stops using it. Before version 11, it has the outcome of the one `init`.
    pub started: Mutex<Option<Result<()>>>,
}

impl Plugin {
    /// The plugin that one entry of `NCCL_NET_PLUGIN` names, or why there is none.
    pub fn load(name: &str) -> Result<&'static Self, String> {
        static LOADED: Mutex<Vec<(usize, &Plugin)>> = Mutex::new(Vec::new());
        let mut reasons = Vec::new();
        let found = files(name).into_iter().find_map(|file| find_table(&file).map_err(|why| reasons.push(why)).ok());
        let (symbol, version) = found.ok_or_else(|| reasons.join("; "))?;
        let mut loaded = lock(&LOADED);
        if let Some(&(_, plugin)) = loaded.iter().find(|(known, _)| *known == symbol.addr()) {
            return Ok(plugin);
        }
        // SAFETY: the symbol's name says so.
        let table = unsafe { Table::read(symbol, version) }
            .map_err(|slot| format!("ncclNetPlugin_v{version} of {name} has no {slot}"))?;
        // SAFETY: the name is a C string.
        let name = unsafe { text(table.name) };
        let plugin = Box::leak(Box::new(Self { name, version, table, started: Mutex::new(None) }));
        loaded.push((symbol.addr(), plugin));
        Ok(plugin)
    }

    /// Makes a call. If it fails, the error has what the plugin warned of meanwhile.
    pub fn call(&self, function: &str, call: impl FnOnce() -> Code) -> Result<()> {
        logger::take_warning();
        let cause = match call() {
            0 => return Ok(()),
            1 => "a CUDA error".into(),
            2 => "a system error".into(),
            3 => "an internal error".into(),
            4 => "an invalid argument".into(),
            5 => "invalid usage".into(),
            6 => "a remote error".into(),
            code => format!("code {code}"),
        };
        let warning = logger::take_warning().map(|warning| format!(": {warning}")).unwrap_or_default();
        Err(error!(System, "{function} of the network plugin {} failed with {cause}{warning}", self.name))
    }
}

/// # Safety
/// `string` is null or a C string.
pub unsafe fn text(string: *const c_char) -> String {
    // SAFETY: the caller's promise.
    if string.is_null() { String::new() } else { unsafe { CStr::from_ptr(string) }.to_string_lossy().into_owned() }
}

/// What `name` may stand for, in order.
fn files(name: &str) -> Vec<String> {
    let is_a_file = name.contains('/') || (name.starts_with("lib") && name.ends_with(".so"));
    [name.to_owned()].into_iter().chain((!is_a_file).then(|| format!("libnccl-net-{name}.so"))).collect()
}

/// The newest table in a library, and its version.
fn find_table(file: &str) -> Result<(*const c_void, u32), String> {
    let library = if file.eq_ignore_ascii_case("STATIC_PLUGIN") {
        Library::this()
    } else {
        // SAFETY: a plugin is trusted as the program is.
        unsafe { Library::open(Some(file), RTLD_NOW | RTLD_LOCAL) }.map_err(|error| {
            std::error::Error::source(&error).map_or_else(|| format!("{file}: {error}"), ToString::to_string)
        })?
    };
    let library = ManuallyDrop::new(library);
    let table = |version| {
        // SAFETY: only its address is taken.
        let symbol = unsafe { library.get::<*const c_void>(format!("ncclNetPlugin_v{version}").as_str()) }.ok()?;
        Some((*symbol, version))
    };
    let (oldest, newest) = VERSIONS.into_inner();
    VERSIONS.rev().find_map(table).ok_or_else(|| format!("{file} has none of ncclNetPlugin_v{oldest} to v{newest}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_short_name_is_tried_as_a_suffix_too() {
        assert_eq!(files("ofi"), ["ofi", "libnccl-net-ofi.so"]);
        assert_eq!(files("libfabric"), ["libfabric", "libnccl-net-libfabric.so"]);
        assert_eq!(files("libnccl-net.so"), ["libnccl-net.so"]);
        assert_eq!(files("./ofi"), ["./ofi"]);
    }
}
