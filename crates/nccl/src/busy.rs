//! Whether a thread of ours is at work on a non-blocking communicator.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

/// Held while one piece of work lets its communicators go. Whoever has seen one of them free then finds all of them
/// free: some clients poll the parent of a split and go on to use the child, and others do the reverse.
static RELEASING: Mutex<()> = Mutex::new(());

#[derive(Clone, Default)]
pub struct Busy(Arc<AtomicUsize>);

impl Busy {
    #[inline]
    pub fn is_set(&self) -> bool {
        // Acquire: pairs with the release in `Claim::drop`.
        self.0.load(Ordering::Acquire) > 0 && self.is_still_set()
    }

    #[cold]
    fn is_still_set(&self) -> bool {
        let _releasing = RELEASING.lock();
        self.0.load(Ordering::Acquire) > 0
    }
}

/// Keeps communicators busy until it is dropped. It does not keep them alive, so that one which is destroyed as soon as
/// it is free has gone when `ncclCommDestroy` returns.
pub struct Claim(Vec<Busy>);

impl Claim {
    pub fn new(comms: Vec<Busy>) -> Self {
        comms.iter().for_each(|busy| _ = busy.0.fetch_add(1, Ordering::Relaxed));
        Self(comms)
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        let _releasing = RELEASING.lock();
        self.0.iter().for_each(|busy| _ = busy.0.fetch_sub(1, Ordering::Release));
    }
}
