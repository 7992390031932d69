//! libibverbs, loaded at run time, and owners for its objects.

pub mod abi;
mod device;
mod queues;
#[cfg(test)]
mod vendor_header;

use std::ffi::{CStr, c_char, c_int, c_void};
use std::io;
use std::ptr::NonNull;
use std::sync::OnceLock;

use libloading::Library;
use oxccl_core::{Result, error};

use self::abi::*;
pub use self::device::{Device, MemoryRegion, refusal};
pub use self::queues::{CompletionQueue, Endpoint, MAX_CHAIN, QueuePair, Request};

macro_rules! function_table {
    (
        needed { $($name:ident($($argument:ty),*) -> $result:ty;)* }
        newer { $($newer:ident($($newer_argument:ty),*) -> $newer_result:ty;)* }
    ) => {
        /// The library's functions. Those in an `Option` are missing from older versions.
        #[derive(Clone)]
        pub struct Verbs {
            $(pub $name: unsafe extern "C" fn($($argument),*) -> $result,)*
            $(pub $newer: Option<unsafe extern "C" fn($($newer_argument),*) -> $newer_result>,)*
        }

        impl Verbs {
            /// Each function's name, and the sizes of its arguments.
            #[cfg(test)]
            const SIGNATURES: &[(&str, &[usize])] = &[
                $((stringify!($name), &[$(size_of::<$argument>()),*]),)*
                $((stringify!($newer), &[$(size_of::<$newer_argument>()),*]),)*
            ];

            fn resolve(library: &'static Library) -> Result<Self, String> {
                // SAFETY: each type is the header's declaration, and the library stays loaded.
                unsafe {
                    Ok(Self {
                        $($name: *library.get(stringify!($name))
                            .map_err(|_| concat!("it lacks ", stringify!($name)))?,)*
                        $($newer: library.get(stringify!($newer)).ok().map(|symbol| *symbol),)*
                    })
                }
            }
        }
    };
}

function_table! {
    needed {
        ibv_fork_init() -> c_int;
        ibv_get_device_list(*mut c_int) -> *mut *mut abi::Device;
        ibv_free_device_list(*mut *mut abi::Device) -> ();
        ibv_get_device_name(*mut abi::Device) -> *const c_char;
        ibv_open_device(*mut abi::Device) -> *mut Context;
        ibv_close_device(*mut Context) -> c_int;
        ibv_query_device(*mut Context, *mut DeviceAttributes) -> c_int;
        ibv_query_port(*mut Context, u8, *mut PortAttributes) -> c_int;
        ibv_query_gid(*mut Context, u8, c_int, *mut Gid) -> c_int;
        ibv_alloc_pd(*mut Context) -> *mut Pd;
        ibv_dealloc_pd(*mut Pd) -> c_int;
        ibv_reg_mr(*mut Pd, usize, usize, u32) -> *mut Mr;
        ibv_dereg_mr(*mut Mr) -> c_int;
        ibv_create_comp_channel(*mut Context) -> *mut CompletionChannel;
        ibv_destroy_comp_channel(*mut CompletionChannel) -> c_int;
        ibv_create_cq(*mut Context, c_int, usize, *mut CompletionChannel, c_int) -> *mut Cq;
        ibv_destroy_cq(*mut Cq) -> c_int;
        ibv_get_cq_event(*mut CompletionChannel, *mut *mut Cq, *mut *mut c_void) -> c_int;
        ibv_ack_cq_events(*mut Cq, u32) -> ();
        ibv_create_qp(*mut Pd, *mut QpRecipe) -> *mut Qp;
        ibv_modify_qp(*mut Qp, *mut QpAttributes, c_int) -> c_int;
        ibv_destroy_qp(*mut Qp) -> c_int;
        ibv_wc_status_str(c_int) -> *const c_char;
    }
    newer {
        ibv_reg_mr_iova2(*mut Pd, usize, usize, u64, u32) -> *mut Mr;
        ibv_reg_dmabuf_mr(*mut Pd, u64, usize, u64, c_int, u32) -> *mut Mr;
        ibv_is_fork_initialized() -> c_int;
    }
}

impl Verbs {
    /// The process's table, loaded on first use.
    pub fn get() -> Result<&'static Self> {
        static VERBS: OnceLock<Result<Verbs, String>> = OnceLock::new();
        VERBS.get_or_init(Self::load).as_ref().map_err(|cause| error!(Unsupported, "cannot use libibverbs: {cause}"))
    }

    fn load() -> Result<Self, String> {
        // SAFETY: the library may be loaded at any time.
        let library = unsafe { Library::new("libibverbs.so.1") };
        let library = library.map_err(|cause| std::error::Error::source(&cause).unwrap_or(&cause).to_string())?;
        let verbs = Self::resolve(Box::leak(Box::new(library)))?;
        // Before Linux 5.12 a fork could part a process from its registered pages. The remedy hides them from the
        // child, so it is used only where it is needed. It is refused if others have registered memory already.
        // SAFETY: neither takes an argument.
        unsafe {
            if verbs.ibv_is_fork_initialized.is_none_or(|status| status() == FORK_DISABLED) {
                (verbs.ibv_fork_init)();
            }
        }
        Ok(verbs)
    }

    /// Why a request failed, in words.
    pub fn explain(&self, completion: &Completion) -> String {
        // SAFETY: it returns a static C string for any status.
        let status = unsafe { CStr::from_ptr((self.ibv_wc_status_str)(completion.status)) }.to_string_lossy();
        format!("{status} (status {}, vendor error {})", completion.status, completion.vendor_error)
    }
}

/// For the calls that return an object, or null and set `errno`.
fn made<T>(object: *mut T) -> io::Result<NonNull<T>> {
    NonNull::new(object).ok_or_else(io::Error::last_os_error)
}

/// For the calls that return an error number. Some providers negate it, and some return -1 and set `errno`.
fn checked(status: c_int) -> io::Result<()> {
    match status {
        0 => Ok(()),
        -1 => Err(io::Error::last_os_error()),
        _ => Err(io::Error::from_raw_os_error(status.abs())),
    }
}
