//! Stands in for the robust mutex. Its holder's death is a release that nothing announces.

use crate::sync::atomic::{AtomicBool, Ordering};

pub struct LifeLock(AtomicBool);

impl LifeLock {
    pub fn take(&self) -> std::io::Result<()> {
        assert!(self.try_take());
        Ok(())
    }

    pub fn try_take(&self) -> bool {
        self.0.compare_exchange(false, true, Ordering::Acquire, Ordering::Relaxed).is_ok()
    }

    pub fn release(&self) {
        self.0.store(false, Ordering::Release);
    }
}
