//! Several calls that advance together.

use std::cell::Cell;
use std::pin::Pin;
use std::ptr;
use std::task::{Context, Poll, Waker};

use oxccl_core::{Call, Result};
use oxccl_node::{Backoff, Pace};

use crate::communicator::Checked;
use crate::{Communicator, Device};

/// Calls that are made together, so that one thread can drive several ranks, and several communicators in any order.
#[derive(Debug, Default)]
pub struct Group<'a> {
    calls: Vec<(&'a Communicator, Checked)>,
}

type Operation<'a> = Pin<Box<dyn Future<Output = Result<()>> + 'a>>;

impl<'a> Group<'a> {
    /// An empty group.
    pub fn new() -> Self {
        Self::default()
    }

    /// Checks `call` and adds it. A call that is refused leaves the group as it was.
    pub fn push(&mut self, comm: &'a Communicator, call: &Call) -> Result<()> {
        self.calls.push((comm, comm.check_call(call)?));
        Ok(())
    }

    /// Makes all the calls, and returns the first error. One communicator's failure does not stop another's calls.
    ///
    /// # Safety
    /// As for [`Communicator::submit`], for every call.
    pub unsafe fn submit(self) -> Result<()> {
        if let [(comm, checked)] = &self.calls[..] {
            // SAFETY: the caller's promise.
            return oxccl_node::block_on(unsafe { comm.run(checked, Pace::Block) });
        }
        let progress = Cell::new(false);
        let lanes = self.lanes();
        let start = |index: usize| -> Operation<'_> {
            let (comm, checked) = &self.calls[index];
            // SAFETY: the caller's promise.
            Box::pin(unsafe { comm.run(checked, Pace::Poll(&progress)) })
        };
        let mut schedule = Schedule::new(&self.calls, &lanes);
        let mut running: Vec<Option<Operation<'_>>> = lanes.iter().map(|_| None).collect();
        let (mut outcome, mut backoff) = (Ok(()), Backoff::default());
        while !schedule.is_done() {
            for (lane, operation) in running.iter_mut().enumerate() {
                if operation.is_none() {
                    *operation = schedule.startable(lane).map(start);
                }
                let Some(future) = operation else { continue };
                if let Poll::Ready(result) = future.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
                    (*operation, outcome) = (None, outcome.and(result));
                    schedule.finish(lane);
                    progress.set(true);
                }
            }
            if progress.replace(false) { backoff = Backoff::default() } else { backoff.pause() }
        }
        outcome
    }

    /// The indices of each communicator's calls.
    fn lanes(&self) -> Vec<Vec<usize>> {
        let mut lanes: Vec<Vec<usize>> = Vec::new();
        for (index, (comm, _)) in self.calls.iter().enumerate() {
            match lanes.iter_mut().find(|lane| ptr::eq(self.calls[lane[0]].0, *comm)) {
                Some(lane) => lane.push(index),
                None => lanes.push(vec![index]),
            }
        }
        lanes
    }
}

/// Which calls may start. A communicator's calls go one by one, and so do a stream's, in the order they were made.
/// The exception is the same call of two ranks, which must be under way together.
struct Schedule<'a> {
    calls: &'a [(&'a Communicator, Checked)],
    /// The calls that each communicator has yet to finish.
    remaining: Vec<&'a [usize]>,
    /// For each call, the index at which the first rank made it.
    turns: Vec<usize>,
}

impl<'a> Schedule<'a> {
    fn new(calls: &'a [(&'a Communicator, Checked)], lanes: &'a [Vec<usize>]) -> Self {
        let mut turns = vec![0; calls.len()];
        for lane in lanes {
            let ranks = lanes.iter().filter(|other| calls[other[0]].0.id == calls[lane[0]].0.id);
            for (nth, &index) in lane.iter().enumerate() {
                turns[index] = ranks.clone().filter_map(|other| other.get(nth)).fold(index, |a, &b| a.min(b));
            }
        }
        Self { calls, remaining: lanes.iter().map(Vec::as_slice).collect(), turns }
    }

    fn startable(&self, lane: usize) -> Option<usize> {
        let &index = self.remaining[lane].first()?;
        let queue = |index: usize| (self.calls[index].0.device(), self.calls[index].1.call.stream);
        let is_earlier = |other: &&usize| self.turns[**other] < self.turns[index];
        let mut earlier = self.remaining.iter().flat_map(|lane| lane.iter().take_while(is_earlier));
        (queue(index).0 == Device::Cpu || earlier.all(|&other| queue(other) != queue(index))).then_some(index)
    }

    fn finish(&mut self, lane: usize) {
        self.remaining[lane] = &self.remaining[lane][1..];
    }

    fn is_done(&self) -> bool {
        self.remaining.iter().all(|lane| lane.is_empty())
    }
}
