//! The driver's C types, as Rust types of the same layout.
//!
//! Every exported function trusts its caller to pass pointers as the vendor's documentation requires.

use std::ffi::{c_char, c_int};
use std::mem::MaybeUninit;
use std::num::NonZero;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, MutexGuard};

/// `Result<()>` has the ABI of a C `int` that is 0 on success, so exported functions return it as it is.
pub type Result<T = ()> = std::result::Result<T, Error>;
/// A number that names an object. None is used twice, so a stale one is an error.
pub type Handle = usize;
pub type Address = usize;

#[derive(Clone, Copy, Debug, PartialEq)]
#[repr(transparent)]
pub struct Error(NonZero<c_int>);

impl Error {
    pub const fn new(code: c_int) -> Self {
        Self(NonZero::new(code).unwrap())
    }
}

macro_rules! errors {
    ($($name:ident = $code:literal,)*) => {
        impl Error {
            $(pub const $name: Self = Self::new($code);)*
        }

        const NAMES: &[(c_int, &str)] =
            &[(0, "CUDA_SUCCESS\0"), $(($code, concat!("CUDA_ERROR_", stringify!($name), "\0")),)*];
    };
}

errors! {
    INVALID_VALUE = 1,
    OUT_OF_MEMORY = 2,
    NOT_INITIALIZED = 3,
    NO_DEVICE = 100,
    INVALID_DEVICE = 101,
    INVALID_IMAGE = 200,
    INVALID_CONTEXT = 201,
    OPERATING_SYSTEM = 304,
    INVALID_HANDLE = 400,
    ILLEGAL_STATE = 401,
    NOT_FOUND = 500,
    NOT_READY = 600,
    HOST_MEMORY_ALREADY_REGISTERED = 712,
    HOST_MEMORY_NOT_REGISTERED = 713,
    LAUNCH_FAILED = 719,
    NOT_SUPPORTED = 801,
    STREAM_CAPTURE_UNSUPPORTED = 900,
    STREAM_CAPTURE_INVALIDATED = 901,
    STREAM_CAPTURE_MERGE = 902,
    STREAM_CAPTURE_UNMATCHED = 903,
    STREAM_CAPTURE_UNJOINED = 904,
    STREAM_CAPTURE_ISOLATION = 905,
    STREAM_CAPTURE_IMPLICIT = 906,
    CAPTURED_EVENT = 907,
    STREAM_CAPTURE_WRONG_THREAD = 908,
}

#[unsafe(no_mangle)]
extern "C" fn cuGetErrorName(code: c_int, name: Out<*const c_char>) -> Result {
    let found = NAMES.iter().find(|entry| entry.0 == code);
    name.set(found.map_or(std::ptr::null(), |entry| entry.1.as_ptr().cast()))?;
    require(found.is_some())
}

/// A pointer through which a call returns a value.
#[repr(transparent)]
pub struct Out<'a, T>(Option<&'a mut MaybeUninit<T>>);

impl<T> Out<'_, T> {
    pub fn set(self, value: T) -> Result {
        self.0.ok_or(Error::INVALID_VALUE)?.write(value);
        Ok(())
    }

    /// For a result that the caller may decline with a null pointer.
    pub fn offer(self, value: T) {
        let _ = self.set(value);
    }
}

/// A C array, which may be null when it is empty.
///
/// # Safety
///
/// `first` must point to `count` values that outlive the slice.
pub unsafe fn array<'a, T>(first: *const T, count: usize) -> &'a [T] {
    // SAFETY: the caller's promise.
    if count == 0 { &[] } else { unsafe { std::slice::from_raw_parts(first, count) } }
}

pub fn require(valid: bool) -> Result {
    if valid { Ok(()) } else { Err(Error::INVALID_VALUE) }
}

pub fn new_handle() -> Handle {
    // The lowest numbers name the default streams and the contexts.
    static NEXT: AtomicUsize = AtomicUsize::new(0x1000);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().expect("a panic in the simulator ends the process")
}
