//! Tests of the built library, through the table by which oxccl loads it.

/// Calls the driver, and gives its status.
macro_rules! status {
    ($name:ident($($argument:expr),*)) => {
        // SAFETY: the tests pass what the vendor's documentation asks for.
        unsafe { ($crate::support::CUDA.$name)($($argument),*) }
    };
}

/// Calls the driver, which must succeed.
macro_rules! call {
    ($name:ident($($argument:expr),*)) => {
        assert_eq!(status!($name($($argument),*)), 0, stringify!($name))
    };
}

/// Calls the driver, and gives what it returns through its first argument.
macro_rules! get {
    ($name:ident($($argument:expr),*)) => {{
        let mut value = Default::default();
        call!($name(&mut value $(, $argument)*));
        value
    }};
}

mod kernels;
mod memory;
mod streams;
mod support;
#[allow(dead_code)]
#[path = "../../../gpu/src/driver/table.rs"]
#[rustfmt::skip]
mod table;
