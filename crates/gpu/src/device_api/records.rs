//! The places of windows' records. A record's address is the `ncclWindow_t`, which a caller gets before the ranks meet.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, PoisonError};

use oxccl_core::{Result, error};

use crate::driver::table::Address;
use crate::layout::{RECORDS, WindowRecord};

/// The free ones, with that which has been free for longest in front.
type Free = Arc<Mutex<VecDeque<u16>>>;

pub struct Records {
    first: Address,
    free: Free,
}

/// Room for a [`WindowRecord`] in device memory.
#[derive(Debug)]
pub struct Record {
    first: Address,
    index: u16,
    free: Free,
}

impl Records {
    pub fn new(first: Address) -> Self {
        Self { first, free: Arc::new(Mutex::new((0..RECORDS as u16).collect())) }
    }

    pub fn reserve(&self) -> Result<Record> {
        let index = self.free.lock().unwrap_or_else(PoisonError::into_inner).pop_front();
        let index = index.ok_or_else(|| error!(InvalidUsage, "{RECORDS} windows are registered or on their way"))?;
        Ok(Record { first: self.first, index, free: self.free.clone() })
    }
}

impl Record {
    /// Its address.
    pub fn address(&self) -> Address {
        self.first + (usize::from(self.index) * size_of::<WindowRecord>()) as u64
    }
}

impl Drop for Record {
    fn drop(&mut self) {
        self.free.lock().unwrap_or_else(PoisonError::into_inner).push_back(self.index);
    }
}
