//! Passing text from rank 0 to all through Open MPI's launcher, with the PMIx library that comes with it.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::mem::ManuallyDrop;
use std::{env, ptr};

use libloading::Library;

const KEY: &CStr = c"oxccl-id";
const TYPE_STRING: u16 = 3;
const SCOPE_GLOBAL: u8 = 3;

/// `pmix_proc_t`.
#[repr(C)]
struct Process {
    job: [c_char; 256],
    rank: u32,
}

/// `pmix_value_t`, as it holds a string.
#[repr(C)]
struct Value {
    kind: u16,
    text: *const c_char,
    rest: [usize; 2],
}

/// A list of `pmix_info_t`, of which we pass none.
type Options = *const c_void;

/// Every rank calls it once, and rank 0 has the text. The library counts its users, so the program may use MPI too.
pub fn broadcast(ours: Option<String>) -> Result<String, String> {
    // Its threads and exit handlers may outlast this call.
    let library = ManuallyDrop::new(load()?);
    // SAFETY: the signatures are those of the PMIx standard, and each pointer is valid for its call. A value that it
    // returns is ours, from `malloc`.
    unsafe {
        macro_rules! call {
            ($name:literal($($argument:expr => $type:ty),*)) => {{
                let function = library.get::<unsafe extern "C" fn($($type),*) -> c_int>($name);
                match function.map_err(|cause| cause.to_string())?($($argument),*) {
                    0 => {}
                    status => return Err(format!("{} returned {status}", $name)),
                }
            }};
        }
        let (mut process, none) = (Process { job: [0; 256], rank: 0 }, ptr::null());
        call!("PMIx_Init"(&mut process => *mut Process, none => Options, 0 => usize));
        if let Some(text) = ours.and_then(|text| CString::new(text).ok()) {
            let mut value = Value { kind: TYPE_STRING, text: text.as_ptr(), rest: [0; 2] };
            call!("PMIx_Put"(SCOPE_GLOBAL => u8, KEY.as_ptr() => *const c_char, &mut value => *mut Value));
        }
        call!("PMIx_Commit"());
        call!("PMIx_Fence"(ptr::null() => *const Process, 0 => usize, none => Options, 0 => usize));
        let (first, mut value) = (Process { rank: 0, ..process }, ptr::null_mut::<Value>());
        call!("PMIx_Get"(
            &first => *const Process, KEY.as_ptr() => *const c_char, none => Options, 0 => usize,
            &mut value => *mut *mut Value
        ));
        let found = value.as_ref().filter(|value| value.kind == TYPE_STRING && !value.text.is_null());
        let found = found.ok_or("PMIx_Get returned no text")?.text;
        let text = CStr::from_ptr(found).to_string_lossy().into_owned();
        libc::free(found.cast_mut().cast());
        libc::free(value.cast());
        // Rank 0 must not leave before the others have read.
        call!("PMIx_Fence"(ptr::null() => *const Process, 0 => usize, none => Options, 0 => usize));
        call!("PMIx_Finalize"(none => Options, 0 => usize));
        Ok(text)
    }
}

/// The launcher's own copy is tried first, since another may be too old for it.
fn load() -> Result<Library, String> {
    let prefixes = ["PMIX_PREFIX", "OPAL_PREFIX"].into_iter().filter_map(|name| env::var(name).ok());
    let folders =
        prefixes.flat_map(|prefix| ["lib", "lib64", "lib/openmpi"].map(|folder| format!("{prefix}/{folder}/")));
    // SAFETY: PMIx's initialisers ask nothing of whoever loads it.
    let open = |folder| unsafe { Library::new(format!("{folder}libpmix.so.2")) }.ok();
    folders.chain([String::new()]).find_map(open).ok_or_else(|| "libpmix.so.2 cannot be loaded".into())
}
