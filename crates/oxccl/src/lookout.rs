//! A rank's lookout, and what it is told of set-up and meetings.

use std::sync::Arc;
use std::time::Instant;

use oxccl_core::Result;
use oxccl_net::Watch;
use oxccl_watch::{Lookout, Medium, Needs, Sight, Stall, Waiter};

use crate::{Communicator, Device};

impl Communicator {
    /// Stops or resumes the flight recorder, to measure what it costs. No deadlock is proved afterwards.
    #[doc(hidden)]
    pub fn pause_recorder(&self, is_paused: bool) {
        self.lookout.get().iter().for_each(|lookout| lookout.pause(is_paused));
    }

    /// It is made when it is first needed, which for a lone rank may be never.
    pub(crate) fn lookout(&self) -> Result<&Arc<Lookout>> {
        if let Some(lookout) = self.lookout.get() {
            return Ok(lookout);
        }
        let gpu = if let Device::Gpu(gpu) = self.device() { Some(gpu.ordinal()) } else { None };
        let place = (self.rank(), self.size());
        let lookout = Lookout::new(self.fingerprint(), place, gpu, self.health.clone(), &self.settings)?;
        Ok(self.lookout.get_or_init(|| lookout))
    }

    /// Sets the rank's back end up by `connect`, once the ranks have met.
    pub(crate) fn under_lookout<T>(
        &self,
        is_cluster: bool,
        connect: impl FnOnce(Arc<Lookout>) -> Result<T>,
    ) -> Result<T> {
        let lookout = self.lookout()?;
        lookout.identify(self.fingerprint(), is_cluster, self.config.first_count);
        connect(lookout.clone()).inspect(|_| lookout.report_failures())
    }

    /// Runs `business` as the rank's next meeting.
    pub(crate) fn noting_meeting<T>(&self, purpose: &str, business: impl FnOnce() -> Result<T>) -> Result<T> {
        // Another thread may be in a call, which must not hold the meeting up.
        let (lookout, engine) = (self.lookout()?, &self.peers()?.engine);
        let has_turn = engine.try_lock().map(|_turn| lookout.meeting(purpose, true)).is_ok();
        if !has_turn {
            lookout.meeting(purpose, false);
        }
        business().inspect(|_| _ = engine.try_lock().map(|_turn| lookout.end()))
    }

    /// Has a session's `watch` also report its waits, until the stall is dropped.
    pub(crate) fn observed(&self, purpose: &'static str, watch: Watch) -> Result<(Watch, Arc<Stall>)> {
        let stall = Arc::new(self.lookout()?.stall(Waiter::Meeting, Medium::SharedMemory));
        let (start, weak, needs) = (Instant::now(), Arc::downgrade(&stall), Needs::Everyone);
        let watch = move |missing: &[usize]| {
            watch(missing)?;
            let sight = Sight { call: purpose.into(), missing, waited: start.elapsed(), needs, receives: None };
            weak.upgrade().map_or(Ok(()), |stall| stall.look(sight))
        };
        Ok((Arc::new(watch), stall))
    }
}
