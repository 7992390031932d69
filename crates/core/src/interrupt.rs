//! Letting a thread's owner end its long waits, as an interpreter must for Ctrl-C.

use std::cell::Cell;
use std::time::Duration;

use crate::{Result, ensure};

/// A shorter wait does not ask.
pub const ASK_AFTER: Duration = Duration::from_millis(50);

thread_local!(static IS_INTERRUPTED: Cell<Option<fn() -> bool>> = const { Cell::new(None) });

/// Runs `work`, whose long waits now and then ask `is_interrupted`, and fail with `Aborted` if it says so.
#[inline]
pub fn during<T>(is_interrupted: fn() -> bool, work: impl FnOnce() -> T) -> T {
    struct Restore(Option<fn() -> bool>);
    impl Drop for Restore {
        #[inline]
        fn drop(&mut self) {
            IS_INTERRUPTED.set(self.0);
        }
    }
    let _outer = Restore(IS_INTERRUPTED.replace(Some(is_interrupted)));
    work()
}

/// Asks now. `story` says what is waited for.
pub fn check(story: impl FnOnce() -> String) -> Result<()> {
    ensure!(!IS_INTERRUPTED.get().is_some_and(|ask| ask()), Aborted, "{}, and was interrupted", story());
    Ok(())
}
