//! Things that a communicator has given out handles for.

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::ptr;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};

use oxccl::ReduceOp;

/// Names one value of one registry. All registries draw from one series, so that a stale or foreign key finds nothing.
/// Its range is that of a created `ncclRedOp_t`.
pub type Key = c_int;

pub struct Registry<T>(Mutex<BTreeMap<Key, T>>);

impl<T: Clone> Registry<T> {
    pub const fn new() -> Self {
        Self(Mutex::new(BTreeMap::new()))
    }

    pub fn insert(&self, value: T) -> Key {
        static DRAWN: AtomicU32 = AtomicU32::new(0);
        let mut values = self.lock();
        loop {
            // The series starts again after 2^31 keys, which a program that makes an operator for each call can reach.
            let key = DRAWN.fetch_add(1, Ordering::Relaxed) as Key & Key::MAX;
            if key as usize >= ReduceOp::NCCL.len() && !values.contains_key(&key) {
                values.insert(key, value);
                return key;
            }
        }
    }

    pub fn get(&self, key: Key) -> Option<T> {
        self.lock().get(&key).cloned()
    }

    pub fn remove(&self, key: Key) -> Option<T> {
        self.lock().remove(&key)
    }

    fn lock(&self) -> MutexGuard<'_, BTreeMap<Key, T>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// A key where C expects a pointer.
#[derive(Clone, Copy, Debug)]
#[repr(transparent)]
pub struct Token(pub *mut ());

/// The upper half of every token. No address has it.
const TAG: usize = 0x0cc2_0000;

impl Token {
    pub const NULL: Self = Self(ptr::null_mut());

    pub fn new(key: Key) -> Self {
        Self(ptr::without_provenance_mut(TAG << 32 | key as usize))
    }

    pub fn key(self) -> Option<Key> {
        (self.0.addr() >> 32 == TAG).then_some(self.0.addr() as Key)
    }
}
