//! What a communicator keeps for recovery.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};

use oxccl_net::Watch;

use super::notice::Notice;
use crate::communicator::Company;

#[derive(Default)]
pub struct Standing {
    pub is_revoked: AtomicBool,
    /// The user's. A shrink or a grow that revokes by itself does not count.
    pub revokes: AtomicU64,
    /// The watch of the revoked communicator for whose split this one stands in.
    pub origin: OnceLock<Watch>,
    /// Held for the whole of a call.
    pub turn: Mutex<()>,
    notice: Mutex<Notice>,
    /// For each leader, its last call whose summons this rank has followed. That stays posted for a while.
    followed: Mutex<HashMap<usize, u64>>,
}

impl Standing {
    pub fn notice(&self) -> MutexGuard<'_, Notice> {
        self.notice.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn followed(&self) -> MutexGuard<'_, HashMap<usize, u64>> {
        self.followed.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Changes the notice, and shows it to the `company` if there is any.
    pub fn post(&self, company: Option<&Company>, change: impl FnOnce(&mut Notice)) {
        let mut notice = self.notice();
        change(&mut notice);
        let bytes = postcard::to_stdvec(&*notice).expect("a notice is plain data");
        match company {
            Some(Company::Host(roster)) => roster.post_notice(&bytes),
            Some(Company::Cluster(cluster)) => cluster.post_notice(bytes),
            None => {}
        }
    }
}
