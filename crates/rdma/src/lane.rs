//! One queue pair, and the jobs that wait for room in it.

use std::collections::VecDeque;
use std::io;
use std::time::Instant;

use crate::job::{Ends, Job, read_byte};
use crate::place::Place;
use crate::verbs::{MAX_CHAIN, QueuePair, Request};

/// The requests that jobs may have under way. A longer job goes on as they complete.
const JOB_DEPTH: usize = 64;
/// The same for the stream, which jobs cannot crowd out.
const STREAM_DEPTH: usize = 32;
pub const DEPTH: usize = JOB_DEPTH + STREAM_DEPTH;

pub struct Lane {
    pub queue_pair: QueuePair,
    pub ends: Ends,
    id: u64,
    waiting: VecDeque<Job>,
    /// The bytes of the first of those that are posted.
    offset: usize,
    chains: VecDeque<Chain>,
    job_requests: usize,
    stream_requests: usize,
    /// When it last completed something, or stopped being idle.
    progressed: Instant,
}

/// Requests that were posted together, and complete as one.
pub struct Chain {
    pub cargo: Cargo,
    pub posted: Instant,
    pub bytes: usize,
    requests: usize,
}

pub enum Cargo {
    /// The stream up to this position, as it was when these rails were lost.
    Stream {
        end: u64,
        lost: u8,
    },
    /// A job that has more to come.
    Middle,
    End(Job),
}

impl Lane {
    /// Its chains complete as `id`.
    pub fn new(queue_pair: QueuePair, ends: Ends, id: u64) -> Self {
        let (waiting, chains, progressed) = (VecDeque::new(), VecDeque::new(), Instant::now());
        Self { queue_pair, ends, id, waiting, offset: 0, chains, job_requests: 0, stream_requests: 0, progressed }
    }

    pub fn add(&mut self, job: Job) {
        self.waiting.push_back(job);
    }

    /// Posts what there is room for, and calls `on_posted` after each job's last request. That is a read of `probe`, if
    /// there is one. Reads go to `sink`.
    pub fn post_jobs(
        &mut self,
        probe: Option<&Place>,
        sink: &Place,
        mut on_posted: impl FnMut(&Job),
    ) -> io::Result<()> {
        while let Some(job) = self.waiting.front().filter(|_| self.job_requests + MAX_CHAIN <= JOB_DEPTH) {
            let (mut requests, mut count, mut end) = ([Request::default(); MAX_CHAIN], 0, self.offset);
            while end < job.len && count < MAX_CHAIN - 1 {
                let (request, len) = job.request(end, self.ends, sink);
                (requests[count], count, end) = (request, count + 1, end + len);
            }
            let is_last = end == job.len;
            if let Some(probe) = probe.filter(|_| is_last) {
                (requests[count], count) = (read_byte(probe, 0, self.ends, sink), count + 1);
            }
            // SAFETY: a job's memory stays valid until it is reported, which is after it completes or the lane is gone.
            unsafe { self.queue_pair.post(self.id, &requests[..count], false) }?;
            let bytes = end - self.offset;
            (self.offset, self.job_requests) = (if is_last { 0 } else { end }, self.job_requests + count);
            let ended = if is_last { self.waiting.pop_front().inspect(&mut on_posted) } else { None };
            self.record(ended.map_or(Cargo::Middle, Cargo::End), bytes, count);
        }
        Ok(())
    }

    pub fn has_room_for_stream(&self) -> bool {
        self.stream_requests < STREAM_DEPTH
    }

    /// `request` reads the outbox.
    pub fn post_stream(&mut self, request: Request, end: u64, lost: u8) -> io::Result<()> {
        // SAFETY: the outbox outlives the lane, and the stream leaves these bytes alone until they complete.
        unsafe { self.queue_pair.post(self.id, &[request], true) }?;
        self.stream_requests += 1;
        self.record(Cargo::Stream { end, lost }, request.local.len as usize, 1);
        Ok(())
    }

    /// The oldest chain has completed.
    pub fn complete(&mut self, now: Instant) -> Option<Chain> {
        let chain = self.chains.pop_front()?;
        match chain.cargo {
            Cargo::Stream { .. } => self.stream_requests -= chain.requests,
            Cargo::Middle | Cargo::End(_) => self.job_requests -= chain.requests,
        }
        self.progressed = now;
        Some(chain)
    }

    /// Since when it has waited for the NIC, if it does.
    pub fn waits_since(&self) -> Option<Instant> {
        (!self.chains.is_empty()).then_some(self.progressed)
    }

    /// Destroys the queue pair, and returns the jobs that did not complete.
    pub fn abandon(self) -> impl Iterator<Item = Job> {
        drop(self.queue_pair);
        let posted = self.chains.into_iter().filter_map(|chain| match chain.cargo {
            Cargo::End(job) => Some(job),
            Cargo::Stream { .. } | Cargo::Middle => None,
        });
        posted.chain(self.waiting)
    }

    fn record(&mut self, cargo: Cargo, bytes: usize, requests: usize) {
        let posted = Instant::now();
        if self.chains.is_empty() {
            self.progressed = posted;
        }
        self.chains.push_back(Chain { cargo, posted, bytes, requests });
    }
}
