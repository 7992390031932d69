//! Which ranks a waiting kernel need not hope for. Only the proxy can tell, since a rank's last signals may be on their
//! way long after it has gone.

use std::collections::HashMap;
use std::sync::{Mutex, MutexGuard, PoisonError};

use oxccl_cluster::Absence;
use oxccl_core::{Error, Result};

/// The ranks that have been asked about, with the answer once there is one.
#[derive(Default)]
pub struct Losses(Mutex<HashMap<Option<usize>, Option<Absence>>>);

impl Losses {
    /// The error of a `call` that lacks `peer`, if that has gone and all that it sent is in device memory. For none, it
    /// is about any rank that has died or failed. The answer takes a moment, so ask again while it matters.
    pub fn of(&self, peer: Option<usize>, call: &str) -> Option<Error> {
        self.lock().entry(peer).or_default().as_ref().map(|absence| absence.error(call))
    }

    pub(super) fn answer(&self, mut absence: impl FnMut(Option<usize>) -> Result<Option<Absence>>) -> Result<()> {
        let mut known = self.lock();
        for (&peer, answer) in known.iter_mut().filter(|(_, answer)| answer.is_none()) {
            *answer = absence(peer)?;
        }
        known.retain(|_, answer| answer.is_some());
        Ok(())
    }

    fn lock(&self) -> MutexGuard<'_, HashMap<Option<usize>, Option<Absence>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
