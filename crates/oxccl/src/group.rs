//! Several calls that advance together.
//!
//! Puts go first, since they wait for nobody. Then every communicator makes its collectives in order and its sends and
//! receives all at once, side by side with the other communicators. Waits for signals go last.

use std::cell::Cell;
use std::task::{Context, Poll, Waker};
use std::time::Duration;
use std::{mem, ptr};

use oxccl_core::{Call, Put, Result, StreamHandle, Transfer, Wait};
use oxccl_gpu::Rejoin;
use oxccl_node::{Backoff, Pace, block_on};

use crate::route;
use crate::submit::Checked;
use crate::{Communicator, Device};

/// Calls that are made together, so that one thread can drive several ranks, several communicators in any order, and
/// sends and receives in any order. A call that is refused leaves the group as it was.
#[derive(Debug, Default)]
pub struct Group<'a> {
    lanes: Vec<Lane<'a>>,
    /// Empty, but with the room that an earlier lane had.
    spare: Vec<Transfer>,
}

/// What one rank has to do.
#[derive(Debug)]
struct Lane<'a> {
    comm: &'a Communicator,
    puts: Vec<Put>,
    calls: Vec<Checked>,
    /// Each call's place among all those of the group.
    turns: Vec<usize>,
    calls_made: Cell<usize>,
    transfers: Vec<Transfer>,
    waits: Vec<Wait>,
}

impl<'a> Group<'a> {
    /// An empty group.
    pub fn new() -> Self {
        Self::default()
    }

    /// Checks a collective and adds it.
    pub fn push(&mut self, comm: &'a Communicator, call: &Call) -> Result<()> {
        comm.check_call(call).map(|residence| self.push_checked(comm, Checked { call: *call, residence }))
    }

    /// Checks sends and receives, and adds all of them or none.
    #[inline(always)]
    pub fn push_transfers(&mut self, comm: &'a Communicator, transfers: &[Transfer]) -> Result<()> {
        if let [only] = transfers {
            let checked = comm.check_transfer(only)?;
            self.lane(comm).transfers.push(checked);
            return Ok(());
        }
        let checked = transfers.iter().map(|transfer| comm.check_transfer(transfer)).collect::<Result<Vec<_>>>()?;
        self.lane(comm).transfers.extend(checked);
        Ok(())
    }

    /// Checks a put and adds it.
    pub fn push_put(&mut self, comm: &'a Communicator, put: &Put) -> Result<()> {
        comm.check_put(put).map(|()| self.lane(comm).puts.push(*put))
    }

    /// Checks a wait and adds it.
    pub fn push_wait(&mut self, comm: &'a Communicator, wait: &Wait) -> Result<()> {
        comm.check_wait(wait).map(|()| self.lane(comm).waits.push(*wait))
    }

    /// Roughly how long the calls would take once every rank has come. It is a model, and makes none of them.
    pub fn estimate(&self) -> Duration {
        self.lanes.iter().map(Lane::estimate).max().unwrap_or_default()
    }

    /// Makes all the calls, and returns the first error. One communicator's failure does not stop another's calls.
    ///
    /// # Safety
    /// As for [`Communicator::submit`], [`Communicator::put`] and [`Communicator::wait`], for every call.
    pub unsafe fn submit(mut self) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.submit_in_place() }
    }

    /// Forgets the calls, but keeps memory for the next: allocating it takes as long as a small message does.
    #[doc(hidden)]
    #[inline]
    pub fn clear(&mut self) {
        if let Some(lane) = self.lanes.first_mut() {
            lane.transfers.clear();
            self.spare = mem::take(&mut lane.transfers);
        }
        self.lanes.clear();
    }

    /// # Safety
    /// As for [`Self::submit`]. The group is cleared before it is used again.
    #[doc(hidden)]
    #[inline]
    pub unsafe fn submit_in_place(&mut self) -> Result<()> {
        // SAFETY: the caller's promise.
        self.lanes.iter().try_for_each(|lane| unsafe { lane.comm.check_together(&lane.transfers) })?;
        if let [lane] = &self.lanes[..]
            && lane.comm.device() == Device::Cpu
            && lane.has_only_transfers()
        {
            // SAFETY: the caller's promise.
            return unsafe { lane.comm.engine()?.transfer_now(&lane.transfers) };
        }
        // SAFETY: the caller's promise.
        unsafe { self.make_calls() }
    }

    /// # Safety
    /// As for [`Self::submit`], and each lane's transfers have been checked together.
    unsafe fn make_calls(&mut self) -> Result<()> {
        self.align_turns();
        let mut outcome = Ok(());
        // SAFETY: the caller's promise, and every call was checked by its own communicator.
        unsafe {
            for Lane { comm, puts, .. } in &self.lanes {
                outcome = outcome.and(puts.iter().try_for_each(|put| comm.engine()?.put(put)));
            }
            let finish = |end: Result<Option<Rejoin>>| end?.map_or(Ok(()), |rejoin| rejoin.finish());
            outcome = match &self.lanes[..] {
                [lane] => outcome.and(finish(block_on(self.advance(lane, Pace::Block)))),
                _ => self.advance_all().into_iter().map(finish).fold(outcome, Result::and),
            };
            for Lane { comm, waits, .. } in &self.lanes {
                outcome = outcome.and(waits.iter().try_for_each(|wait| comm.engine()?.wait(wait)));
            }
        }
        outcome
    }

    pub(crate) fn push_checked(&mut self, comm: &'a Communicator, checked: Checked) {
        if !checked.call.is_empty() {
            let turn = self.lanes.iter().map(|lane| lane.calls.len()).sum();
            let lane = self.lane(comm);
            lane.calls.push(checked);
            lane.turns.push(turn);
        }
    }

    #[inline(always)]
    fn lane(&mut self, comm: &'a Communicator) -> &mut Lane<'a> {
        let index = self.lanes.iter().position(|lane| ptr::eq(lane.comm, comm)).unwrap_or_else(|| {
            let ((puts, calls, turns, waits), transfers) = (Default::default(), mem::take(&mut self.spare));
            // With room first, the lane is written in place.
            self.lanes.reserve(1);
            self.lanes.push(Lane { comm, puts, calls, turns, calls_made: Cell::new(0), transfers, waits });
            self.lanes.len() - 1
        });
        &mut self.lanes[index]
    }

    /// The same call of two ranks must be under way together, so it gets the turn of the rank that made it first.
    fn align_turns(&mut self) {
        for first in 0..self.lanes.len() {
            let (lane, later) = self.lanes[first..].split_first_mut().expect("the index is in range");
            for other in later.iter_mut().filter(|other| other.comm.id == lane.comm.id) {
                lane.turns.iter_mut().zip(&other.turns).for_each(|(ours, theirs)| *ours = *theirs.min(ours));
            }
            for other in later.iter_mut().filter(|other| other.comm.id == lane.comm.id) {
                other.turns.iter_mut().zip(&lane.turns).for_each(|(theirs, ours)| *theirs = *ours);
            }
        }
    }

    /// # Safety
    /// As for [`Self::submit`].
    unsafe fn advance_all(&self) -> Vec<Result<Option<Rejoin>>> {
        let progress = Cell::new(false);
        let start = |lane| {
            let (lane, pace): (&Lane<'_>, _) = (lane, Pace::Poll(&progress));
            let booking = lane.comm.lookout.get().map(|lookout| lookout.book());
            Box::pin(async move {
                let _until_its_end = booking;
                // SAFETY: the caller's promise.
                unsafe { self.advance(lane, pace) }.await
            })
        };
        let mut running: Vec<_> = self.lanes.iter().map(start).collect();
        let (mut ends, mut backoff) = (Vec::new(), Backoff::default());
        while !running.is_empty() {
            running.retain_mut(|lane| {
                let Poll::Ready(end) = lane.as_mut().poll(&mut Context::from_waker(Waker::noop())) else { return true };
                ends.push(end);
                progress.set(true);
                false
            });
            if progress.replace(false) { backoff = Backoff::default() } else { backoff.pause() }
        }
        ends
    }

    /// Makes a lane's collectives, and then its sends and receives.
    ///
    /// # Safety
    /// As for [`Self::submit`].
    #[expect(clippy::await_holding_lock, reason = "a communicator has one lane")]
    async unsafe fn advance(&self, lane: &Lane<'_>, pace: Pace<'_>) -> Result<Option<Rejoin>> {
        let Lane { comm, calls, calls_made, transfers, .. } = lane;
        while calls_made.get() < calls.len() {
            pace.until(|| Ok(!self.startable(lane).is_empty())).await?;
            let (first, following) = self.startable(lane).split_first().expect("it was just found");
            // SAFETY: the caller's promise.
            let made = unsafe { comm.run(&first.call, first.residence, following, pace) }.await;
            calls_made.set(made.as_ref().map_or(calls.len(), |made| calls_made.get() + made));
            made?;
        }
        if transfers.is_empty() {
            return Ok(None);
        }
        // On one stream, either lane's transfers could be stuck behind the other's.
        let shares_a_stream = |other: &Lane<'_>| {
            !ptr::eq(other, lane) && transfers.iter().any(|transfer| other.uses(comm.device(), transfer.stream))
        };
        let aside = comm.device() != Device::Cpu && self.lanes.iter().any(shares_a_stream);
        let mut engine = comm.engine()?;
        // SAFETY: the caller's promise.
        unsafe { engine.transfer(transfers, aside, pace) }.await
    }

    /// The lane's next calls, as far as they are on one stream and no other communicator's call is before them on it.
    fn startable<'l>(&self, lane: &'l Lane<'_>) -> &'l [Checked] {
        let (first, device) = (lane.calls_made.get(), lane.comm.device());
        let stream = lane.calls[first].call.stream;
        let rivals = self.lanes.iter().filter(|other| other.comm.id != lane.comm.id && other.comm.device() == device);
        let rival_turns = rivals.filter(|_| device != Device::Cpu).filter_map(|other| {
            other.remaining().find(|(checked, _)| checked.call.stream == stream).map(|(_, turn)| turn)
        });
        let limit = rival_turns.min().unwrap_or(usize::MAX);
        let ready = lane.remaining().take_while(|(checked, turn)| checked.call.stream == stream && *turn < limit);
        &lane.calls[first..][..ready.take(oxccl_gpu::MAX_FUSED).count()]
    }
}

impl Lane<'_> {
    /// The calls not yet made, with their turns.
    fn remaining(&self) -> impl Iterator<Item = (&Checked, usize)> {
        self.calls.iter().zip(self.turns.iter().copied()).skip(self.calls_made.get())
    }

    fn has_only_transfers(&self) -> bool {
        self.puts.is_empty() && self.calls.is_empty() && self.waits.is_empty() && !self.transfers.is_empty()
    }

    fn uses(&self, device: Device, stream: StreamHandle) -> bool {
        let streams = self.calls.iter().map(|checked| checked.call.stream);
        self.comm.device() == device && streams.chain(self.transfers.iter().map(|it| it.stream)).any(|it| it == stream)
    }

    fn estimate(&self) -> Duration {
        let (device, size) = (self.comm.device(), self.comm.size());
        let calls = self.calls.iter().map(|checked| route::traffic(&checked.call, size));
        let puts = self.puts.iter().map(Put::bytes).chain(self.waits.iter().map(|_| 0));
        let transfers = (!self.transfers.is_empty()).then(|| self.transfers.iter().map(Transfer::bytes).sum());
        calls.chain(puts).chain(transfers).map(|bytes| route::time(device, bytes)).sum()
    }
}
