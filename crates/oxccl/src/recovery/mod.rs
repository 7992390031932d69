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
use std::sync::atomic::Ordering;
use std::sync::{Arc, MutexGuard, PoisonError};

use oxccl_cluster::MAX_RANKS;
use oxccl_core::{Result, ensure, error};
use oxccl_net::{UniqueId, Watch};
use oxccl_watch::{Medium, Waiter};

use self::notice::Request;
use self::roll::Roll;
pub use self::standing::Standing;
use crate::{Communicator, Config, Device};

impl Communicator {
    /// Gives up on the communicator's calls, from any thread and with no help from other ranks, as [`Self::abort`]
    /// does. But the rank stays: it can still ask for the lost ranks, shrink, grow and split.
    ///
    /// The first time, it also ends any of those that is under way. Later times it does nothing.
    pub fn revoke(&self) {
        if !self.standing.is_revoked.swap(true, Ordering::Relaxed) {
            self.abort_with(error!(Revoked, "rank {} revoked the communicator", self.rank()));
        }
    }

    /// The ranks that are lost, in ascending order. All others call it, and all get the same list, even if more are
    /// lost meanwhile. One that is lost too late to be listed fails the next call that needs it.
    ///
    /// A rank is lost once its process has ended, its host has gone silent, or it has aborted or dropped its
    /// communicator. One that is only late or stopped is waited for, and is lost once the timeout has passed, if there
    /// is one.
    pub fn lost_ranks(&self) -> Result<Vec<usize>> {
        let _turn = self.take_turn()?;
        if self.size() == 1 {
            return Ok(Vec::new());
        }
        let settings = self.config.settings()?;
        let mut roll = self.open_roll(Request::Census, None, self.watch_recovery(&self.config))?;
        census::take(&mut roll, &settings).map(Vec::from_iter).inspect_err(|error| {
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
        self.change(Request::Shrink(self.check_excluded("excluded", excluded)?), None, config)
    }

    /// A new communicator of `size` ranks, in which these keep their numbers. All of them call it, and at least one
    /// passes a new `id`, with which the newcomers call [`Self::join`] for the numbers that follow.
    ///
    /// Devices, the `config` and this communicator are treated as by [`Self::shrink`]. After an error, use another id.
    pub fn grow(&self, id: Option<&UniqueId>, size: usize, config: Option<&Config>) -> Result<Self> {
        self.check_growth("size", size)?;
        self.change(Request::Grow(size), id, config)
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

    pub(crate) fn is_revoked(&self) -> bool {
        self.standing.is_revoked.load(Ordering::Relaxed)
    }

    /// A working communicator of the same ranks, for a revoked one to be split.
    pub(crate) fn renew(&self, config: &Config) -> Result<Self> {
        self.change(Request::Split, None, Some(config))
    }

    /// Tells the ranks that recover, now or later, not to wait for this one.
    pub(crate) fn post_abort(&self) {
        self.standing.post(self.peers.get().map(|peers| &peers.company), |notice| notice.has_aborted = true);
    }

    fn change(&self, request: Request, id: Option<&UniqueId>, config: Option<&Config>) -> Result<Self> {
        let (_turn, config) = (self.take_turn()?, config.unwrap_or(&self.config).clone().device(self.device()));
        // A kernel that waits can hold up the driver calls of a set-up.
        let health = if self.device() == Device::Cpu { self.check() } else { self.flush() };
        if health.is_err() {
            self.revoke();
        }
        let watch = self.watch_recovery(&config);
        let outcome = match (request, id) {
            (request, _) if self.size() > 1 => {
                self.open_roll(request, id, watch).and_then(|roll| self.regroup(roll, &config))
            }
            (Request::Grow(size), Some(id)) => Self::join_watched(id, 0, size, &config, watch),
            (Request::Grow(_), None) => Err(error!(InvalidArgument, "grow needs the id that the newcomers hold")),
            _ => Self::join(&UniqueId::local()?, 0, 1, &config),
        };
        // A replay may have failed meanwhile, and would hold its stream.
        if self.check().is_err() {
            self.revoke();
        }
        outcome
    }

    fn take_turn(&self) -> Result<MutexGuard<'_, ()>> {
        self.check_process()?;
        let turn = self.standing.turn.lock().unwrap_or_else(PoisonError::into_inner);
        self.watch_recovery(&self.config)(&[]).map(|()| turn)
    }

    fn open_roll(&self, request: Request, id: Option<&UniqueId>, watch: Watch) -> Result<Roll> {
        let (company, id) = (self.peers()?.company.clone(), id.map(|id| self.id.wrap(id)).transpose()?);
        let watchers = (watch, self.lookout()?.stall(Waiter::Meeting, Medium::Links));
        Ok(Roll::open((self.standing.clone(), company), (self.rank(), self.size()), (request, id), watchers))
    }

    /// Unlike the watch of a meeting, it does not mind that the communicator has failed.
    fn watch_recovery(&self, config: &Config) -> Watch {
        let (rank, was_revoked, standing) = (self.rank(), self.is_revoked(), self.standing.clone());
        let abort_flag = config.watch(rank);
        Arc::new(move |missing| {
            ensure!(!standing.notice().has_aborted, Aborted, "rank {rank} aborted the communicator");
            let is_new = !was_revoked && standing.is_revoked.load(Ordering::Relaxed);
            ensure!(!is_new, Revoked, "rank {rank} revoked the communicator");
            abort_flag(missing)
        })
    }
}
