//! How a Rust function that may fail or panic becomes a C function.

use std::ffi::{c_char, c_int};

use oxccl::{Error, Result};

use crate::{guard, last_error, status};

/// Defines C functions, each with its profiling alias: the same name after a `p`.
macro_rules! export {
    ($($(#[$doc:meta])* fn $name:ident($($arg:ident: $type:ty),* $(,)?) -> Result<$value:ty> $body:block)*) => {$(
        const _: () = {
            $(#[$doc])*
            #[allow(clippy::too_many_arguments, reason = "the signatures are NCCL's")]
            unsafe fn run($($arg: $type),*) -> <$value as $crate::export::Outcome>::C {
                $crate::export::enter::<$value>(stringify!($name), move || $body)
            }

            #[unsafe(no_mangle)]
            unsafe extern "C" fn $name($($arg: $type),*) -> <$value as $crate::export::Outcome>::C {
                // SAFETY: the caller's promise.
                unsafe { run($($arg),*) }
            }

            // It must not call the plain name, which a profiler has replaced with a function that calls this one.
            #[unsafe(export_name = concat!("p", stringify!($name)))]
            unsafe extern "C" fn alias($($arg: $type),*) -> <$value as $crate::export::Outcome>::C {
                // SAFETY: the caller's promise.
                unsafe { run($($arg),*) }
            }
        };
    )*};
}
pub(crate) use export;

/// Runs the body of the C function called `function`.
#[inline]
pub fn enter<T: Outcome>(function: &str, body: impl FnOnce() -> Result<T>) -> T::C {
    guard::contain(&[], body).map_or_else(
        |error| {
            last_error::record(function, &error);
            T::failure(&error)
        },
        T::success,
    )
}

/// What a function gives when it succeeds, which decides what C sees when it does not.
pub trait Outcome {
    /// The C return type.
    type C;

    fn success(self) -> Self::C;

    fn failure(error: &Error) -> Self::C;
}

/// Most functions return an `ncclResult_t`.
impl Outcome for () {
    type C = c_int;

    fn success(self) -> c_int {
        status::SUCCESS
    }

    fn failure(error: &Error) -> c_int {
        status::of(error)
    }
}

/// Callers print strings without looking, so one is never null.
impl Outcome for *const c_char {
    type C = Self;

    fn success(self) -> Self {
        self
    }

    fn failure(_: &Error) -> Self {
        c"".as_ptr()
    }
}
