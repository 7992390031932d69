//! The calls that read the settings.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::io::Write;
use std::ptr;
use std::sync::LazyLock;
use std::sync::atomic::AtomicPtr;

use oxccl::settings::{self, Setting};
use oxccl::{Error, Result};
use oxccl_core::settings::{Binary, names};
use oxccl_core::{ensure, error, log};

use crate::argument::{non_null, put};
use crate::export::{Outcome, export};
use crate::last_error::keep;

/// `ncclParamHandle_t`: one more than a place in [`names`], so that a bad one can be refused without being followed.
#[derive(Clone, Copy)]
#[repr(transparent)]
struct Parameter(usize);

impl Parameter {
    /// # Safety
    /// `key` is null or a C string.
    unsafe fn named(key: *const c_char) -> Result<Self> {
        // SAFETY: the caller's promise.
        let key = unsafe { CStr::from_ptr(non_null("key", key.cast_mut())?.as_ptr()) }.to_string_lossy();
        let place = names().iter().position(|name| *name == key);
        place.map(|place| Self(place + 1)).ok_or_else(|| error!(InvalidArgument, "key {key} is not a setting of oxccl"))
    }

    fn setting(self) -> Result<Setting> {
        ensure!((1..=names().len()).contains(&self.0), InvalidArgument, "h is not a handle from ncclParamBind");
        Ok(settings::list()?.swap_remove(self.0 - 1))
    }
}

/// As in NCCL, a getter takes its own type alone, even if the value would fit.
fn wrong_type(setting: &Setting) -> Error {
    let getter = match setting.binary() {
        Binary::Text => "Str",
        Binary::Enum(_) => "",
        Binary::I32(_) => "I32",
        Binary::U32(_) => "U32",
        Binary::U64(_) => "U64",
    };
    error!(InvalidArgument, "{} has another type: read it with ncclParamGet{getter}", setting.name())
}

fn bytes(setting: &Setting) -> Vec<u8> {
    match setting.binary() {
        Binary::Text => [setting.value().as_bytes(), &[0]].concat(),
        Binary::Enum(value) | Binary::I32(value) => value.to_ne_bytes().into(),
        Binary::U32(value) => value.to_ne_bytes().into(),
        Binary::U64(value) => value.to_ne_bytes().into(),
    }
}

/// A getter with no variant is for a type that no setting has.
macro_rules! integer_getters {
    ($($name:ident: $type:ty $(= $variant:ident)?;)*) => {
        export! {$(
            fn $name(h: Parameter, out: *mut $type) -> Result<()> {
                let setting = h.setting()?;
                non_null("out", out)?;
                $(if let Binary::$variant(value) = setting.binary() {
                    // SAFETY: the caller's promise.
                    return unsafe { put("out", out, value) };
                })?
                Err(wrong_type(&setting))
            }
        )*}
    };
}

integer_getters! {
    ncclParamGetI8: i8;
    ncclParamGetI16: i16;
    ncclParamGetI32: i32 = I32;
    ncclParamGetI64: i64;
    ncclParamGetU8: u8;
    ncclParamGetU16: u16;
    ncclParamGetU32: u32 = U32;
    ncclParamGetU64: u64 = U64;
}

export! {
    fn ncclParamBind(out: *mut Parameter, key: *const c_char) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { put("out", out, Parameter::named(key)?) }
    }

    fn ncclParamGetStr(h: Parameter, out: *mut *const c_char) -> Result<()> {
        let setting = h.setting()?;
        if setting.binary() != Binary::Text {
            return Err(wrong_type(&setting));
        }
        // SAFETY: the caller's promise.
        unsafe { put("out", out, keep(setting.value()).as_ptr()) }
    }

    fn ncclParamGet(h: Parameter, out: *mut c_void, maxLen: c_int, len: *mut c_int) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { put("len", len, 0)? };
        let (setting, out) = (h.setting()?, non_null("out", out.cast::<u8>())?);
        let (name, bytes) = (setting.name(), bytes(&setting));
        let fits = usize::try_from(maxLen).is_ok_and(|room| room >= bytes.len());
        ensure!(fits, InvalidArgument, "maxLen {maxLen} is too small: {name} takes {} bytes", bytes.len());
        // SAFETY: the caller's promise that `out` has room for `maxLen` bytes.
        unsafe {
            ptr::copy_nonoverlapping(bytes.as_ptr(), out.as_ptr(), bytes.len());
            put("len", len, bytes.len() as c_int)
        }
    }

    fn ncclParamGetParameter(key: *const c_char, value: *mut *const c_char, valueLen: *mut c_int) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            put("value", value, ptr::null())?;
            put("valueLen", valueLen, 0)?;
            let text = keep(Parameter::named(key)?.setting()?.value());
            put("value", value, text.as_ptr())?;
            put("valueLen", valueLen, text.count_bytes() as c_int)
        }
    }

    fn ncclParamGetAllParameterKeys(table: *mut *const *const c_char, tableLen: *mut c_int) -> Result<()> {
        // An `AtomicPtr` is laid out as a pointer, and may be shared between threads.
        static KEYS: LazyLock<Vec<AtomicPtr<c_char>>> =
            LazyLock::new(|| names().iter().map(|name| AtomicPtr::new(keep(name).as_ptr().cast_mut())).collect());
        // SAFETY: the caller's promise.
        unsafe {
            put("table", table, KEYS.as_ptr().cast())?;
            put("tableLen", tableLen, KEYS.len() as c_int)
        }
    }

    fn ncclParamDumpAll() -> Result<NoCode> {
        aloud(settings::list().map(|settings| {
            let line = |setting: &Setting| format!("{}={} ({})\n", setting.name(), setting.value(), setting.source());
            // A closed stream is the program's own choice.
            let _ = std::io::stdout().write_all(settings.iter().map(line).collect::<String>().as_bytes());
        }))
    }

    fn ncclResetDebugInit() -> Result<NoCode> {
        aloud(settings::reload())
    }

    fn ncclResetDebugInitInternal() -> Result<NoCode> {
        aloud(settings::reload())
    }
}

/// What a `void` function gives.
struct NoCode;

/// With no result code, the caller has no reason to ask for the last error.
fn aloud(outcome: Result<()>) -> Result<NoCode> {
    outcome.inspect_err(|error| log::warn(format_args!("{error}"))).map(|()| NoCode)
}

impl Outcome for NoCode {
    type C = ();

    fn success(self) {}

    fn failure(_: &Error) {}
}
