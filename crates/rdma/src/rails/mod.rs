//! The connections to one peer.
//!
//! A *rail* joins one of our ports to one of the peer's, and has one or more lanes. Lane `i` is on rail `i` modulo the
//! number of rails. The first lane of the first rail that is left carries the stream. After the peer's lanes comes one
//! more for each rail, which leads back to our own port, and is made when GPU memory first needs it.

mod failover;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{fmt, ptr, slice};

use oxccl_core::{Error, Result, log};
use oxccl_transport::Sleep;

use self::failover::Failures;
use crate::buffer::Buffer;
use crate::job::{Ends, Job, Purpose};
use crate::lane::{self, Cargo, Lane};
use crate::place::Place;
use crate::ports::Port;
use crate::scheduler::Scheduler;
use crate::stream::{OUTBOX_BYTES, RING_BYTES, Stream, Write};
use crate::verbs::abi::{Completion, Part, QpAttributes, SUCCESS, WRITE, WRITE_WITH_IMMEDIATE};
use crate::verbs::{CompletionQueue, Device, QueuePair, Request};

/// The ring, the outbox, and a place for the bytes that reads fetch.
pub const CONTROL_BYTES: usize = RING_BYTES + OUTBOX_BYTES + 64;
/// Beside a lane's number, marks the completion of a bell from the peer.
pub const BELL: u64 = 1 << 32;
/// Enough to keep a lane busy. The rest wait, to be scheduled on later measurements.
const JOBS_PER_LANE: usize = 16;

pub struct Rail {
    pub port: Port,
    pub device: Arc<Device>,
    pub completions: Arc<CompletionQueue>,
    pub loopback: QpAttributes,
    pub ends: Ends,
}

/// How far a job has got.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    /// Its bytes are in place before any record that is pushed from now on arrives.
    Placed,
    /// The NIC is done with it.
    Finished,
}

#[derive(Clone, Copy, Debug)]
pub struct Report {
    pub stage: Stage,
    pub purpose: Purpose,
    pub len: usize,
    pub rail: usize,
}

impl Report {
    fn new(stage: Stage, job: &Job, rail: usize) -> Self {
        Self { stage, purpose: job.purpose, len: job.len, rail }
    }
}

pub struct Rails {
    /// First, so that the NICs have stopped before any memory goes.
    lanes: Vec<Option<Lane>>,
    rails: Vec<Rail>,
    pub stream: Stream,
    pub scheduler: Scheduler,
    pub reports: VecDeque<Report>,
    control: Buffer,
    sink: Place,
    peer_ring: Place,
    failures: Failures,
    /// Those for the peer that have not finished.
    jobs: usize,
    /// The bytes of puts that each of the peer's lanes has carried.
    carried: Vec<u64>,
    completions: Vec<Completion>,
}

impl Rails {
    pub fn new(
        rails: Vec<Rail>,
        queue_pairs: Vec<QueuePair>,
        control: Buffer,
        peer_ring: Place,
        scheduler: Scheduler,
        deadline: Duration,
    ) -> Self {
        let carried = vec![0; queue_pairs.len()];
        let lanes = queue_pairs.into_iter().zip(rails.iter().cycle()).zip(0..);
        let lanes = lanes.map(|((queue_pair, rail), id)| Some(Lane::new(queue_pair, rail.ends, id)));
        Self {
            lanes: lanes.chain(rails.iter().map(|_| None)).collect(),
            rails,
            stream: Stream::default(),
            scheduler,
            reports: VecDeque::new(),
            sink: control.place.at(RING_BYTES + OUTBOX_BYTES),
            control,
            peer_ring,
            failures: Failures::new(deadline),
            jobs: 0,
            carried,
            completions: Vec::new(),
        }
    }

    /// A bit for each rail.
    pub fn all(&self) -> u8 {
        (1 << self.rails.len()) - 1
    }

    /// Why no rail is left, if none is.
    pub fn failure(&self) -> Option<&Error> {
        self.failures.last_cause().filter(|_| self.first_open().is_none())
    }

    /// Whether to [`Self::send`] more.
    pub fn wants_jobs(&self) -> bool {
        self.first_open().is_some() && self.jobs < JOBS_PER_LANE * self.carried.len()
    }

    /// `lane` is the scheduler's choice.
    pub fn send(&mut self, lane: usize, job: Job) {
        self.jobs += 1;
        self.lanes[lane].as_mut().expect("the scheduler knows of closed lanes").add(job);
    }

    /// Has the NIC of `rail` do a job within our own memory, or another NIC if that one is lost.
    pub fn do_locally(&mut self, rail: usize, job: Job) -> Result<()> {
        let Some(rail) = Some(rail).filter(|&rail| self.is_open(rail)).or(self.first_open()) else { return Ok(()) };
        let (index, Rail { completions, loopback, ends, .. }) = (self.carried.len() + rail, &self.rails[rail]);
        let lane = match &mut self.lanes[index] {
            Some(lane) => lane,
            unmade => {
                let mut queue_pair = QueuePair::new(completions, lane::DEPTH, 0)?;
                queue_pair.connect(loopback, queue_pair.endpoint)?;
                unmade.insert(Lane::new(queue_pair, Ends { own: ends.own, peer: ends.own }, index as u64))
            }
        };
        lane.add(job);
        Ok(())
    }

    /// Takes in what the NICs have done, and closes the rails that have failed. Returns whether anything happened.
    pub fn advance(&mut self) -> Result<bool> {
        let before = self.is_waiting().then(Instant::now);
        let has_news = self.collect()?;
        before.into_iter().for_each(|before| self.watch(before));
        Ok(self.fail_over()? || has_news)
    }

    /// Appends what has arrived on the stream.
    pub fn read(&mut self, inbox: &mut Vec<u8>) {
        let mut range = self.stream.take_arrived();
        while !range.is_empty() {
            let offset = (range.start % RING_BYTES as u64) as usize;
            let len = (RING_BYTES - offset).min((range.end - range.start) as usize);
            // SAFETY: the bell came after these bytes, and the peer has no credit to change them.
            inbox.extend_from_slice(unsafe { slice::from_raw_parts(self.control.bytes(offset, len), len) });
            range.start += len as u64;
        }
    }

    /// Posts the jobs that there is room for.
    pub fn post_jobs(&mut self) {
        // On a single lane, a record follows the bytes that it speaks of. Otherwise it waits until a read shows them
        // in place. That also keeps a put from landing while failover could yet write it again.
        let (peer_lanes, rails) = (self.carried.len(), self.rails.len());
        for (index, lane) in self.lanes.iter_mut().enumerate() {
            let Some(lane) = lane.as_mut().filter(|_| !self.failures.is_pending(index % rails)) else { continue };
            let probe = (index < peer_lanes && peer_lanes > 1).then_some(&self.peer_ring);
            let is_in_order = index == 0 && peer_lanes == 1;
            let on_posted = |job: &Job| self.reports.extend(is_in_order.then(|| Report::new(Stage::Placed, job, 0)));
            if let Err(cause) = lane.post_jobs(probe, &self.sink, on_posted) {
                self.failures.refused(index % rails, &self.rails[index % rails], &cause);
            }
        }
    }

    /// Posts what the stream has credit for.
    pub fn post_stream(&mut self) {
        let Some(rail) = self.first_open().filter(|&rail| !self.failures.is_pending(rail)) else { return };
        let lane = self.lanes[rail].as_mut().expect("an open rail has its lanes");
        while lane.has_room_for_stream() {
            let Some((Write { range, bell }, new_bytes)) = self.stream.next_write() else { return };
            let (offset, len) = (RING_BYTES + (range.start % OUTBOX_BYTES as u64) as usize, range.end - range.start);
            // SAFETY: the stream gives out only those parts of the outbox whose writes have completed.
            unsafe {
                ptr::copy_nonoverlapping(new_bytes.as_ptr(), self.control.bytes(offset, len as usize), new_bytes.len())
            };
            let (address, own, _) = self.control.place.locate(offset);
            let (remote_address, peer, _) = self.peer_ring.locate((range.start % RING_BYTES as u64) as usize);
            let request = Request {
                opcode: if bell.is_some() { WRITE_WITH_IMMEDIATE } else { WRITE },
                local: Part { address, len: len as u32, lkey: own.lkeys[lane.ends.own] },
                remote_address,
                rkey: peer.rkeys[lane.ends.peer],
                immediate: bell.unwrap_or(0),
            };
            if let Err(cause) = lane.post_stream(request, range.end, self.stream.lost()) {
                return self.failures.refused(rail, &self.rails[rail], &cause);
            }
        }
    }

    pub fn prepare_sleep(&mut self, sleep: &mut Sleep) -> Result<()> {
        for rail in (0..self.rails.len()).filter(|&rail| self.is_open(rail)) {
            sleep.readable.push(self.rails[rail].completions.arm()?);
        }
        if self.advance()? || self.stream.has_unread() || !self.reports.is_empty() {
            sleep.at_most(Duration::ZERO);
        } else if self.is_waiting() {
            sleep.at_most(failover::LOOK_INTERVAL);
        }
        Ok(())
    }

    /// Empties the completion queues. Returns whether they had anything.
    fn collect(&mut self) -> Result<bool> {
        let mut completions = std::mem::take(&mut self.completions);
        for rail in (0..self.rails.len()).filter(|&rail| self.is_open(rail)) {
            self.rails[rail].completions.drain(&mut completions)?;
        }
        let has_any = !completions.is_empty();
        if has_any {
            let now = Instant::now();
            completions.drain(..).try_for_each(|completion| self.take_in(&completion, now))?;
        }
        self.completions = completions;
        Ok(has_any)
    }

    fn take_in(&mut self, completion: &Completion, now: Instant) -> Result<()> {
        let index = (completion.id & !BELL) as usize;
        let rail = index % self.rails.len();
        let lane = self.lanes[index].as_mut().expect("only open rails are polled");
        if completion.status != SUCCESS {
            self.failures.failed(rail, &self.rails[rail], completion, self.all());
        } else if completion.id & BELL != 0 {
            if let Err(cause) = lane.queue_pair.expect(completion.id) {
                self.failures.refused(rail, &self.rails[rail], &cause);
            }
            self.stream.hear(u32::from_be(completion.immediate))?;
        } else if let Some(chain) = lane.complete(now) {
            if index < self.carried.len() && !matches!(chain.cargo, Cargo::Stream { .. }) {
                let speed = self.rails[rail].port.megabytes_per_s;
                let on_the_wire = speed.map_or(0, |speed| chain.bytes as u64 * 1000 / u64::from(speed));
                self.scheduler.measure(index, now - chain.posted, Duration::from_nanos(on_the_wire), now);
            }
            match chain.cargo {
                // What was posted before a loss is being repeated, and is confirmed then.
                Cargo::Stream { end, lost } if lost == self.stream.lost() => {
                    self.stream.complete(end);
                    self.failures.warn_of(lost);
                }
                Cargo::Stream { .. } | Cargo::Middle => {}
                Cargo::End(job) => self.finish(index, &job),
            }
        }
        Ok(())
    }

    fn finish(&mut self, lane: usize, job: &Job) {
        let (rail, is_one_of_several) = (lane % self.rails.len(), self.carried.len() > 1);
        if let Some(carried) = self.carried.get_mut(lane) {
            (*carried, self.jobs) = (*carried + job.len as u64, self.jobs - 1);
            self.reports.extend(is_one_of_several.then(|| Report::new(Stage::Placed, job, rail)));
        }
        self.reports.push_back(Report::new(Stage::Finished, job, rail));
    }

    fn is_waiting(&self) -> bool {
        self.lanes.iter().flatten().any(|lane| lane.waits_since().is_some())
    }

    fn is_open(&self, rail: usize) -> bool {
        self.stream.lost() & 1 << rail == 0
    }

    fn first_open(&self) -> Option<usize> {
        (0..self.rails.len()).find(|&rail| self.is_open(rail))
    }
}

impl fmt::Display for Rails {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ports: Vec<_> = self.rails.iter().map(|rail| rail.port.name.as_str()).collect();
        let (count, weighted) = (self.carried.len(), if self.scheduler.is_weighted { "weighted " } else { "" });
        write!(f, "{count} {weighted}queue pair{} on {}", if count == 1 { "" } else { "s" }, ports.join(", "))
    }
}

impl Drop for Rails {
    fn drop(&mut self) {
        if let records @ 1.. = self.stream.completed() {
            log!(Net, "IB: {records} bytes of records and {:?} of puts went over {self}", self.carried);
        }
    }
}
