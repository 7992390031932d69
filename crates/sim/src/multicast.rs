//! Multicast memory.

use std::ffi::c_int;

use crate::abi::Address;

/// The `nth` GPU's memory behind a multicast address, or zero after the last.
pub extern "C" fn copy_behind(_address: Address, _nth: c_int) -> Address {
    0
}
