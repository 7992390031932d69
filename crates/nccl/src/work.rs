//! What a group has collected, and the order in which its end does it.

use std::time::Duration;
use std::{mem, ptr, slice};

use oxccl::{Communicator, Result};
use oxccl_core::ensure;

use crate::entry::Entry;
use crate::guard;
use crate::handle::{Handle, Held};
use crate::job::{self, Job};
use crate::status::Progress;
use crate::target::{Batch, Target};

/// When a job runs, compared with the calls of its group that move data. It does not depend on the order of the two,
/// in which ranks may differ.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Phase {
    Before,
    After,
}

#[derive(Default)]
pub struct Work {
    /// Whether the communicators are blocking ones, once there is one.
    blocks: Option<bool>,
    before: Vec<Job>,
    /// Borrows from `comms`, so it comes first and is dropped first.
    batch: Batch,
    comms: Vec<Held>,
    after: Vec<Job>,
}

impl Work {
    /// Lets `add` put calls of `comm` in the batch.
    #[inline]
    pub fn add_calls(&mut self, comm: Handle, add: impl FnOnce(&Entry, Target) -> Result<()>) -> Result<()> {
        if !self.comms.last().is_some_and(|held| comm.names(held)) {
            let entry = comm.hold()?;
            self.admit(&entry)?;
            self.comms.push(entry);
        }
        let entry = self.comms.last().expect("it was just found or added");
        // SAFETY: a held communicator does not move, and `comms` holds this one for as long as the batch borrows it.
        let comm: &'static Communicator = unsafe { &*ptr::from_ref(entry.ready()?) };
        guard::contain(slice::from_ref(entry), || add(entry, Target::Later(comm, &mut self.batch)))
    }

    pub fn add_job(&mut self, phase: Phase, job: Job) -> Result<()> {
        self.admit(job.comm())?;
        // A communicator's jobs keep their order.
        let is_late = phase == Phase::After || self.after.iter().any(|earlier| earlier.shares_comm_with(&job));
        if is_late {
            self.after.push(job)
        } else {
            self.before.push(job)
        }
        Ok(())
    }

    pub fn estimate(&self) -> Duration {
        self.batch.calls.estimate()
    }

    /// As [`Self::finish`], except that jobs of non-blocking communicators are only started. Calls that move data have
    /// to be queued by this thread, so with any of them all is finished here, as a non-blocking call is free to do.
    #[inline(always)]
    pub fn run(&mut self) -> Result<Progress> {
        if self.blocks == Some(false) && self.comms.is_empty() {
            self.blocks = None;
            self.before.append(&mut self.after);
            job::start(mem::take(&mut self.before)).map(|()| Progress::Started)
        } else {
            self.finish().map(|()| Progress::Done)
        }
    }

    /// Does all of it, and returns the first error. That leaves it empty, but with its memory.
    #[inline(always)]
    pub fn finish(&mut self) -> Result<()> {
        let finish_jobs = |jobs: &mut Vec<Job>| if jobs.is_empty() { Ok(()) } else { job::finish(mem::take(jobs)) };
        let prepared = finish_jobs(&mut self.before);
        // SAFETY: the callers of `Target` promised that the calls' arguments last until the group ends.
        let submitted = guard::contain(&self.comms, || unsafe { self.batch.submit() });
        self.batch.clear();
        let concluded = finish_jobs(&mut self.after);
        self.comms.clear();
        self.blocks = None;
        prepared.and(submitted).and(concluded)
    }

    #[inline]
    fn admit(&mut self, entry: &Entry) -> Result<()> {
        let is_alike = *self.blocks.get_or_insert(entry.options.blocks) == entry.options.blocks;
        ensure!(is_alike, InvalidArgument, "blocking and non-blocking communicators cannot share a group");
        Ok(())
    }
}
