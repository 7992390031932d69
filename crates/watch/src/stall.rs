//! How a back end reports a wait that has got long.

use std::sync::Arc;
use std::time::Duration;

use oxccl_core::Result;
use oxccl_recorder::Deed;

use crate::case::Case;
use crate::fact::Cycle;
use crate::lookout::{Lookout, State};
use crate::needs::{Medium, Waiter};
use crate::process;

/// A shorter wait asks nothing.
const ASK_AFTER: Duration = Duration::from_millis(200);

/// Whose part a collective cannot end without.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Needs {
    /// Every rank's.
    Everyone,
    /// That of the peers that it lacks.
    Missing,
    /// It only waits for its bytes to arrive.
    Nobody,
}

/// One look at a wait.
pub struct Sight<'a> {
    /// As in messages.
    pub call: String,
    /// The peers that it has just been seen to lack.
    pub missing: &'a [usize],
    /// For how long it has not got further.
    pub waited: Duration,
    /// Other calls need their peers, unless this is [`Needs::Nobody`].
    pub needs: Needs,
    /// Over links: how many receives its peer must have begun for a send to end.
    pub receives: Option<&'a dyn Fn(&Deed) -> u64>,
}

/// A wait, for as long as it lasts.
pub struct Stall {
    lookout: Arc<Lookout>,
    serial: u64,
}

impl Lookout {
    /// Begins to follow a wait. Unless a stream waits, it is on this thread.
    pub fn stall(self: &Arc<Self>, waiter: Waiter, medium: Medium) -> Stall {
        let mut state = self.state();
        state.serial += 1;
        let serial = state.serial;
        state.cases.push(Case::new(serial, waiter, medium));
        Stall { lookout: self.clone(), serial }
    }

    fn publish(&self, state: &State) {
        self.recorder.note_waits(state.cases.iter().filter_map(Case::waiting));
    }
}

impl Stall {
    /// Call it every few milliseconds. The error is a proven deadlock, which has failed the communicator.
    pub fn look(&self, sight: Sight) -> Result<()> {
        let (lookout, is_asking) = (&*self.lookout, sight.waited >= ASK_AFTER);
        let proof = self.with_case(|case| {
            case.observe(lookout, &sight);
            if is_asking {
                case.inquire(lookout, &sight);
            }
            case.weigh(lookout.timeout)
        });
        lookout.publish(&lookout.state());
        if let Some((facts, error)) = proof {
            process::fail_all_in(&Cycle(facts.iter().collect()), &error);
            return Err(lookout.health.fail(error));
        }
        if is_asking {
            process::make_round();
        }
        Ok(())
    }

    /// "rank 2 in all_reduce #41", as of the last look.
    pub fn story(&self) -> String {
        self.with_case(|case| case.story())
    }

    fn with_case<T>(&self, action: impl FnOnce(&mut Case) -> T) -> T {
        let mut state = self.lookout.state();
        action(state.cases.iter_mut().find(|case| case.serial == self.serial).expect("a stall has its case"))
    }
}

impl Drop for Stall {
    fn drop(&mut self) {
        self.with_case(|case| case.close(&self.lookout));
        let mut state = self.lookout.state();
        state.cases.retain(|case| case.serial != self.serial);
        self.lookout.publish(&state);
    }
}
