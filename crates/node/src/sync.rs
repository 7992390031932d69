//! All that code uses to touch shared memory. `crates/models` compiles that same code with loom's in their place.

pub use std::ptr;
pub use std::sync::atomic;
use std::sync::atomic::AtomicU32;
use std::time::Duration;

use rustix::thread::futex;

/// Sleeps for at most `limit`, unless `word` no longer holds `value`. It may also return for no reason.
pub(crate) fn sleep_on(word: &AtomicU32, value: u32, limit: Duration) {
    let _ = futex::wait(word, futex::Flags::empty(), value, futex::Timespec::try_from(limit).ok().as_ref());
}

/// Wakes all who sleep on `word`, in any process.
#[inline]
pub(crate) fn wake_all(word: &AtomicU32) {
    let _ = futex::wake(word, futex::Flags::empty(), i32::MAX as u32);
}
