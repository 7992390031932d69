//! Noticing that a rail has failed, and moving its work to the others.
//!
//! Either end may give up a rail, with no word from the other. It destroys its queue pairs there, repeats on the other
//! rails whatever was not confirmed, and says so in every bell. The peer destroys its own before it reads a record
//! that came with such a bell. So nothing still on its way over the lost rail can arrive after a put has landed.

use std::io;
use std::time::{Duration, Instant};

use oxccl_core::{Error, Result, ensure, error, log};
use oxccl_transport::Troubles;

use super::{Rail, Rails};
use crate::job::Purpose;
use crate::lane::Lane;
use crate::ports::MAX_PORTS;
use crate::verbs::abi::*;

/// How often the port of a lane that makes no progress is looked at.
pub const LOOK_INTERVAL: Duration = Duration::from_millis(200);

pub struct Failures {
    deadline: Duration,
    /// Why each rail has failed.
    causes: [Option<Error>; MAX_PORTS],
    /// A bit for each rail that has failed and is not closed yet.
    pending: u8,
    last: usize,
    /// The rails whose loss is in the log, or is the peer's to put there.
    reported: u8,
    looked: Instant,
    /// How often a job, or the end of the stream, has moved to another rail.
    repeats: u64,
}

impl Failures {
    pub fn new(deadline: Duration) -> Self {
        Self {
            deadline,
            causes: Default::default(),
            pending: 0,
            last: 0,
            reported: 0,
            looked: Instant::now(),
            repeats: 0,
        }
    }

    pub fn is_pending(&self, rail: usize) -> bool {
        self.pending & 1 << rail != 0
    }

    pub fn last_cause(&self) -> Option<&Error> {
        self.causes[self.last].as_ref()
    }

    /// A post has failed, maybe after a part of its chain was taken.
    #[cold]
    pub fn refused(&mut self, index: usize, rail: &Rail, cause: &io::Error) {
        self.add(1 << index, || error!(System, "RDMA over {} cannot post a request: {cause}", rail.port.name));
    }

    #[cold]
    pub fn failed(&mut self, index: usize, rail: &Rail, completion: &Completion, all: u8) {
        // These would only happen again on the next rail.
        let is_fault_of_request =
            [LOCAL_LENGTH_ERROR, LOCAL_PROTECTION_ERROR, REMOTE_INVALID_REQUEST, REMOTE_ACCESS_ERROR]
                .contains(&completion.status);
        self.add(if is_fault_of_request { all } else { 1 << index }, || {
            let cause = match completion.status {
                FLUSHED => "the NIC has ended the connection".to_owned(),
                _ => rail.device.verbs.explain(completion),
            };
            error!(Remote, "RDMA over {} has failed: {cause}", rail.port.name)
        });
    }

    /// The peer has been reached with these rails lost. Until then it might have left, which is no fault of a port.
    pub fn warn_of(&mut self, lost: u8) {
        while lost & !self.reported != 0 {
            let rail = (lost & !self.reported).trailing_zeros() as usize;
            self.reported |= 1 << rail;
            self.causes[rail].iter().for_each(|cause| log::warn(format_args!("{cause}; other ports take over")));
        }
    }

    /// A rail's first cause stands.
    fn add(&mut self, rails: u8, cause: impl Fn() -> Error) {
        for rail in (0..MAX_PORTS).filter(|rail| rails & 1 << rail != 0) {
            if self.causes[rail].is_none() {
                (self.causes[rail], self.pending, self.last) = (Some(cause()), self.pending | 1 << rail, rail);
            }
        }
    }
}

impl Rails {
    /// A rail's first error ends it, so each counts once. A NIC does not say how often it has sent a packet again.
    pub fn troubles(&self) -> Troubles {
        Troubles { retries: self.failures.repeats, errors: self.failures.causes.iter().flatten().count() as u64 }
    }

    /// The next poll closes it.
    pub fn give_up(&mut self, rail: usize, cause: &Error) {
        self.failures.add(1 << rail, || cause.clone());
    }

    /// Gives up the rails that have made no progress for too long, or whose port is down while another rail is left.
    /// Only the NICs are timed: no request waits for the peer's process.
    /// The queues were emptied after `now`, so time for which this process was stopped does not count against them.
    pub(super) fn watch(&mut self, now: Instant) {
        let Some(oldest) = self.lanes.iter().flatten().filter_map(Lane::waits_since).min() else { return };
        if now - oldest.max(self.failures.looked) < LOOK_INTERVAL {
            return;
        }
        self.failures.looked = now;
        for (lane, index) in self.lanes.iter().zip((0..self.rails.len()).cycle()) {
            let Some(waited) = lane.as_ref().and_then(Lane::waits_since).map(|since| now - since) else { continue };
            let Rail { port, device, .. } = &self.rails[index];
            let has_spare = self.all() & !(self.stream.lost() | self.failures.pending | 1 << index) != 0;
            if waited >= self.failures.deadline {
                let seconds = waited.as_secs_f64();
                self.failures.add(1 << index, || {
                    let advice = "see NCCL_IB_HCA, NCCL_IB_GID_INDEX and NCCL_IB_TIMEOUT";
                    error!(
                        Remote,
                        "RDMA over {} ({}) has had no answer for {seconds:.1} s ({advice})", port.name, port.address
                    )
                });
            } else if has_spare && !device.port(port.number).is_ok_and(|port| port.state == PORT_ACTIVE) {
                self.failures.add(1 << index, || error!(System, "the RDMA port {} has gone down", port.name));
            }
        }
    }

    /// Closes the rails that either end has given up. Returns whether there were any.
    pub fn fail_over(&mut self) -> Result<bool> {
        let mut has_closed = false;
        while self.failures.pending | self.stream.peer_lost() & !self.stream.lost() != 0 {
            self.close_failed()?;
            has_closed = true;
        }
        Ok(has_closed)
    }

    #[cold]
    fn close_failed(&mut self) -> Result<()> {
        let by_peer = self.stream.peer_lost() & !self.stream.lost();
        ensure!(by_peer & !self.all() == 0, Remote, "the peer has given up a rail that does not exist");
        self.failures.reported |= by_peer & !self.failures.pending;
        self.failures.add(by_peer, || error!(Remote, "the peer has given up the last RDMA port that worked"));

        let (closing, count) = (self.failures.pending, self.rails.len());
        let indices = (0..self.lanes.len()).filter(|index| closing & 1 << (index % count) != 0);
        indices.clone().for_each(|index| self.lanes[index].iter_mut().for_each(|lane| lane.queue_pair.halt()));
        // A bell that the NIC has acknowledged must be heard, and destroying its queue pair could discard it.
        self.collect()?;
        let jobs: Vec<_> =
            indices.clone().filter_map(|index| self.lanes[index].take()).flat_map(Lane::abandon).collect();
        indices.take_while(|&index| index < self.carried.len()).for_each(|index| self.scheduler.close(index));
        self.stream.lose(closing);
        self.failures.pending &= !closing;

        let Some(spare) = self.first_open() else { return Ok(()) };
        self.failures.repeats += 1 + jobs.len() as u64;
        for job in jobs {
            if let Purpose::Put { .. } = job.purpose {
                let lane = self.scheduler.pick(job.len);
                self.jobs -= 1;
                self.send(lane, job);
            } else {
                self.do_locally(spare, job)?;
            }
        }
        Ok(())
    }
}
