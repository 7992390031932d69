//! Going on after a failure: revoking a communicator, agreeing on who is lost, shrinking and growing.
//!
//! None of it uses the engine or the links, which may have failed. Each rank posts a *notice* of the call that it is
//! in, and reads those of the others, who need not do anything for that.

mod census;
mod notice;
mod regroup;
mod roll;
mod scout;
mod standing;

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, MutexGuard, TryLockError};
use std::thread;
use std::time::Duration;

use oxccl_cluster::MAX_RANKS;
use oxccl_core::{Error, Result, ensure, error};
use oxccl_net::{UniqueId, Watch};
use oxccl_watch::{Medium, Waiter};

use self::notice::Request;
use self::roll::Roll;
pub use self::standing::Standing;
use crate::{Communicator, Config, Device};

const PAUSE_FOR_TURN: Duration = Duration::from_millis(1);

/// How a communicator stood when the user made a call, which another thread may begin later.
#[derive(Clone, Copy)]
pub struct Outset {
    revokes: u64,
    is_healthy: bool,
}

impl Communicator {
    /// Gives up on the communicator's calls, from any thread and with no help from other ranks, as [`Self::abort`]
    /// does. But the rank stays: it can still ask for the lost ranks, shrink and grow.
    ///
    /// It also ends a grow that is under way, and the first time any of the others too.
    pub fn revoke(&self) {
        self.standing.revokes.fetch_add(1, Ordering::Relaxed);
        self.give_up_calls();
    }

    /// The ranks that are lost, in ascending order. All others call it, and all get the same list, even if more are
    /// lost meanwhile. One that is lost too late to be listed fails the next call that needs it.
    ///
    /// A rank is lost once its process has ended, its host has gone silent, or it has aborted or dropped its
    /// communicator. One that is only late or stopped is waited for, and is lost once the timeout has passed, if there
    /// is one.
    pub fn lost_ranks(&self) -> Result<Vec<usize>> {
        let watch = self.watch_recovery(&self.config, self.outset());
        let _turn = self.check_seat().and_then(|()| self.take_turn(&watch))?;
        if self.size() == 1 {
            return Ok(Vec::new());
        }
        let mut roll = self.open_roll(Request::Census, None, watch)?;
        census::take(&mut roll, &self.settings).map(Vec::from_iter).inspect_err(|error| {
            roll.give_up(error);
            roll.linger();
        })
    }

    /// A new communicator of all ranks but the `excluded`, in the same order. Those ranks call it, with the same list,
    /// and need nothing of the others. They keep their device, and without a `config` they keep this communicator's.
    ///
    /// It first waits for this rank's queued calls: [`Self::revoke`] gives them up instead. If the communicator has
    /// failed it is revoked, and otherwise it stays usable. After an error it can be shrunk again.
    ///
    /// ```
    /// # use oxccl::{Communicator, Config, Device, ErrorKind};
    /// let mut ranks = Communicator::local(2, &Config::new().device(Device::Cpu))?;
    /// let comm = ranks.remove(1);
    /// drop(ranks);
    /// assert_eq!(comm.barrier().unwrap_err().kind(), ErrorKind::Remote);
    /// let lost = comm.lost_ranks()?;
    /// let comm = comm.shrink(&lost, None)?;
    /// assert_eq!((lost, comm.rank(), comm.size()), (vec![0], 0, 1));
    /// # Ok::<(), oxccl::Error>(())
    /// ```
    pub fn shrink(&self, excluded: &[usize], config: Option<&Config>) -> Result<Self> {
        self.change(self.outset(), Request::Shrink(self.check_excluded("excluded", excluded)?), None, config)
    }

    /// A new communicator of `size` ranks, in which these keep their numbers. All of them call it, and at least one
    /// passes a new `id`, with which the newcomers call [`Self::join`] for the numbers that follow.
    ///
    /// Devices, the `config` and this communicator are treated as by [`Self::shrink`], except that a failure of this
    /// communicator during the wait ends the grow and does not revoke it. After an error, use another id.
    pub fn grow(&self, id: Option<&UniqueId>, size: usize, config: Option<&Config>) -> Result<Self> {
        self.grow_from(self.outset(), id, size, config)
    }

    /// The same, for a call that the user made at the `outset`.
    #[doc(hidden)]
    pub fn grow_from(
        &self,
        outset: Outset,
        id: Option<&UniqueId>,
        size: usize,
        config: Option<&Config>,
    ) -> Result<Self> {
        self.check_growth("size", size)?;
        self.change(outset, Request::Grow(size), id, config)
    }

    #[doc(hidden)]
    pub fn outset(&self) -> Outset {
        Outset { revokes: self.standing.revokes.load(Ordering::Relaxed), is_healthy: self.check().is_ok() }
    }

    /// The checks of a shrink's argument, which is called `name`.
    #[doc(hidden)]
    pub fn check_excluded(&self, name: &str, excluded: &[usize]) -> Result<BTreeSet<usize>> {
        let (size, mut set) = (self.size(), BTreeSet::new());
        for &rank in excluded {
            ensure!(rank < size, InvalidArgument, "{name} has rank {rank}, which is out of range for {size} ranks");
            ensure!(rank != self.rank(), InvalidArgument, "{name} has rank {rank}, but an excluded rank makes no call");
            ensure!(set.insert(rank), InvalidArgument, "{name} has rank {rank} twice");
        }
        Ok(set)
    }

    /// The same for a grow.
    #[doc(hidden)]
    pub fn check_growth(&self, name: &str, size: usize) -> Result<()> {
        let least = self.size() + 1;
        let fits = (least..=MAX_RANKS).contains(&size);
        ensure!(fits, InvalidArgument, "{name} {size} is out of range: to grow it must be {least} to {MAX_RANKS}");
        Ok(())
    }

    /// NCCL's split, which is a call of recovery once this rank has revoked the communicator, as all then must.
    ///
    /// [`Self::split`] fails instead: a caller cannot tell whether another thread's revoke has just come, and so would
    /// not know which of the two calls it makes.
    #[doc(hidden)]
    pub fn split_or_recover(&self, color: Option<u32>, key: i64, config: Option<&Config>) -> Result<Option<Self>> {
        if !self.standing.is_revoked.load(Ordering::Relaxed) {
            return self.split(color, key, config);
        }
        let (outset, config) = (self.outset(), config.unwrap_or(&self.config));
        let renewed = self.change(outset, Request::Split, None, Some(config))?;
        // The user has no handle of it to abort.
        renewed.standing.origin.get_or_init(|| self.watch_recovery(config, outset));
        renewed.split(color, key, Some(config))
    }

    /// Tells the ranks that recover, now or later, not to wait for this one.
    pub(crate) fn post_abort(&self) {
        self.standing.post(self.peers.get().map(|peers| &peers.company), |notice| notice.has_aborted = true);
    }

    fn change(&self, outset: Outset, request: Request, id: Option<&UniqueId>, config: Option<&Config>) -> Result<Self> {
        self.check_seat()?;
        let config = config.unwrap_or(&self.config).clone().device(self.device());
        let (grows, have_met) = (matches!(request, Request::Grow(_)), Arc::new(AtomicBool::new(false)));
        let watch = if grows {
            self.watch_growth(&config, outset, have_met.clone())
        } else {
            self.watch_recovery(&config, outset)
        };
        // A kernel that waits can hold up the driver calls of a set-up. No abort flag ends this, so it has no turn yet.
        let health = if self.device() == Device::Cpu { self.check() } else { self.flush() };
        // A grow may run in the background, and must not let go of a stream whose failure the user has yet to see.
        if health.is_err() && !(grows && outset.is_healthy) {
            self.give_up_calls();
        }
        let _turn = self.take_turn(&watch)?;
        // A call that has been given up already opens its roll too, which is how the others hear of that.
        let outcome = match (request, id) {
            (request, _) if self.size() > 1 => {
                self.open_roll(request, id, watch).and_then(|roll| self.regroup(roll, &config, &have_met))
            }
            (Request::Grow(size), Some(id)) => Self::join_in_stages(id, (0, size), &config, watch, &have_met),
            (Request::Grow(_), None) => Err(error!(InvalidArgument, "grow needs the id that the newcomers hold")),
            _ => Self::join(&UniqueId::local()?, 0, 1, &config),
        };
        // A replay may have failed meanwhile, and would hold its stream.
        if !grows && self.check().is_err() {
            self.give_up_calls();
        }
        outcome
    }

    /// A revoke that ends no call of recovery.
    fn give_up_calls(&self) {
        if !self.standing.is_revoked.swap(true, Ordering::Relaxed) {
            self.abort_with(revoked(self.rank()));
        }
    }

    /// Fails if the others count this rank as lost, or it is a forked copy.
    fn check_seat(&self) -> Result<()> {
        self.check_process().and_then(|()| self.watch_recovery(&self.config, self.outset())(&[]))
    }

    fn take_turn(&self, watch: &Watch) -> Result<MutexGuard<'_, ()>> {
        loop {
            match self.standing.turn.try_lock() {
                Ok(turn) => return Ok(turn),
                Err(TryLockError::Poisoned(poisoned)) => return Ok(poisoned.into_inner()),
                Err(TryLockError::WouldBlock) => watch(&[]).map(|()| thread::sleep(PAUSE_FOR_TURN))?,
            }
        }
    }

    fn open_roll(&self, request: Request, id: Option<&UniqueId>, watch: Watch) -> Result<Roll> {
        let (company, id) = (self.peers()?.company.clone(), id.map(|id| self.id.wrap(id)).transpose()?);
        let watchers = (watch, self.lookout()?.stall(Waiter::Meeting, Medium::Links));
        Ok(Roll::open((self.standing.clone(), company), (self.rank(), self.size()), (request, id), watchers))
    }

    /// Unlike the watch of a meeting, it does not mind that the communicator has failed.
    fn watch_recovery(&self, config: &Config, outset: Outset) -> Watch {
        let (rank, standing, abort_flag) = (self.rank(), self.standing.clone(), config.watch(self.rank()));
        Arc::new(move |missing| {
            ensure!(!standing.notice().has_aborted, Aborted, "rank {rank} aborted the communicator");
            // Only the first counts: every thread that sees a failure may revoke, while one is recovering already.
            let is_new = outset.revokes == 0 && standing.revokes.load(Ordering::Relaxed) > 0;
            if is_new { Err(revoked(rank)) } else { abort_flag(missing) }
        })
    }

    /// Any revoke ends a grow, which would keep the turn from the recovery that follows. So does a new failure, but
    /// only until the ranks `have_met`: after that some may be through, and abort the old communicator.
    fn watch_growth(&self, config: &Config, outset: Outset, have_met: Arc<AtomicBool>) -> Watch {
        let (rank, standing, health) = (self.rank(), self.standing.clone(), self.health.clone());
        let watch = self.watch_recovery(config, outset);
        Arc::new(move |missing| {
            watch(missing)?;
            if standing.revokes.load(Ordering::Relaxed) != outset.revokes {
                return Err(revoked(rank));
            }
            if outset.is_healthy && !have_met.load(Ordering::Relaxed) { health.check() } else { Ok(()) }
        })
    }
}

fn revoked(rank: usize) -> Error {
    error!(Revoked, "rank {rank} revoked the communicator")
}
