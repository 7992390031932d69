//! What happens when a live rank is late.

use std::time::Duration;

use crate::{Result, Settings, ensure, interrupt, log};

/// Follows one wait: reports it once when it gets long, and ends it at the timeout or an [`interrupt`].
#[derive(Clone, Copy, Debug)]
pub struct Patience {
    warn_after: Duration,
    timeout: Option<Duration>,
    warned: bool,
}

impl Patience {
    /// For a wait that has just begun.
    pub fn new(settings: &Settings) -> Self {
        Self { warn_after: settings.warn_after, timeout: settings.timeout, warned: false }
    }

    /// Whether a wait of this length needs neither a report nor an end.
    pub fn lasts(&self, waited: Duration) -> bool {
        waited < self.warn_after && self.timeout.is_none_or(|timeout| waited < timeout)
    }

    /// `awaited` says for whom and in what, as in "rank 2 in all_reduce #41".
    pub fn check(&mut self, rank: usize, waited: Duration, awaited: impl Fn() -> String) -> Result<()> {
        let story = || format!("rank {rank} has waited {:.1} s for {}", waited.as_secs_f64(), awaited());
        ensure!(self.timeout.is_none_or(|timeout| waited < timeout), Timeout, "{}, past its timeout", story());
        if waited >= self.warn_after && !self.warned {
            self.warned = true;
            log::warn(format_args!("{}, and goes on waiting", story()));
        }
        if waited >= interrupt::ASK_AFTER { interrupt::check(story) } else { Ok(()) }
    }
}
