//! Plain accesses, of which loom is told. Each asks of its caller what its namesake in `std` does.

pub use std::ptr::with_exposed_provenance_mut;

pub use self::{copy as copy_nonoverlapping, read as read_unaligned, write as write_unaligned};
use super::touch;

pub unsafe fn copy<T>(from: *const T, to: *mut T, count: usize) {
    touch(from.cast(), count * size_of::<T>(), false);
    touch(to.cast(), count * size_of::<T>(), true);
    // SAFETY: the caller's promise.
    unsafe { std::ptr::copy(from, to, count) }
}

pub unsafe fn read<T>(from: *const T) -> T {
    touch(from.cast(), size_of::<T>(), false);
    // SAFETY: the caller's promise.
    unsafe { from.read_unaligned() }
}

pub unsafe fn write<T>(to: *mut T, value: T) {
    touch(to.cast(), size_of::<T>(), true);
    // SAFETY: the caller's promise.
    unsafe { to.write_unaligned(value) }
}
