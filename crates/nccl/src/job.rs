//! The calls that wait for other ranks on the host: set-up, splitting, registering a window and the like.
//!
//! One thread may have made them for several ranks, so each communicator's get a thread of their own.

use std::ptr;
use std::sync::OnceLock;
use std::{slice, thread};

use oxccl::Result;
use oxccl_core::error;

use crate::busy::Claim;
use crate::entry::Entry;
use crate::guard;
use crate::handle::Held;

pub struct Job {
    task: Task,
    promise: Promise,
}

/// The part of a job that can go to another thread.
struct Task {
    comm: Held,
    /// A second communicator, which the task makes.
    child: Option<Held>,
    /// Whether an error leaves `comm` usable.
    spares_comm: bool,
    body: Body,
}

type Body = Box<dyn FnOnce(&Entry) -> Result<()> + Send>;

/// A handle that the caller already has. Unless the promise is kept, dropping it takes the handle back.
#[derive(Default)]
pub struct Promise(Option<Box<dyn FnOnce()>>);

impl Job {
    pub fn new(comm: Held, body: impl FnOnce(&Entry) -> Result<()> + Send + 'static) -> Self {
        Self { task: Task { comm, child: None, spares_comm: false, body: Box::new(body) }, promise: Promise::default() }
    }

    /// The same, with a promise that is kept if it succeeds.
    pub fn keeping(self, promise: Promise) -> Self {
        Self { promise, ..self }
    }

    /// The same, with `child` in progress for as long as it is.
    pub fn making(mut self, child: Held) -> Self {
        self.task.child = Some(child);
        self
    }

    /// The same, but an error in the background fails only the child.
    pub fn sparing_comm(mut self) -> Self {
        self.task.spares_comm = true;
        self
    }

    pub fn comm(&self) -> &Entry {
        &self.task.comm
    }

    pub fn shares_comm_with(&self, other: &Self) -> bool {
        ptr::eq(self.comm(), other.comm())
    }
}

impl Promise {
    pub fn new(take_back: impl FnOnce() + 'static) -> Self {
        Self(Some(Box::new(take_back)))
    }

    fn keep(mut self) {
        self.0 = None;
    }
}

impl Drop for Promise {
    fn drop(&mut self) {
        if let Some(take_back) = self.0.take() {
            take_back();
        }
    }
}

/// Does the jobs, and returns the first error.
pub fn finish(jobs: Vec<Job>) -> Result<()> {
    let (tasks, promises) = part(jobs);
    let settle = |(outcome, promise): (Result<()>, Promise)| outcome.map(|()| promise.keep());
    together(tasks).into_iter().zip(promises).map(settle).fold(Ok(()), Result::and)
}

/// Starts the jobs on a thread. Their communicators are in progress until all are done, and an error fails its own.
/// Handles are never taken back, since the caller's variables may be gone by then.
pub fn start(jobs: Vec<Job>) -> Result<()> {
    let (tasks, promises) = part(jobs);
    let comms: Vec<_> = tasks.iter().map(|task| (task.comm.clone(), task.child.clone(), task.spares_comm)).collect();
    let all = comms.iter().flat_map(|(comm, child, _)| [comm].into_iter().chain(child));
    let claim = Claim::new(all.map(|comm| comm.busy.clone()).collect());
    let work = move || {
        for (outcome, (comm, child, spares_comm)) in together(tasks).into_iter().zip(comms) {
            let Err(error) = outcome else { continue };
            if spares_comm {
                comm.note_outcome(Err(error.clone()))
            } else {
                comm.fail_in_background(&error)
            }
            child.iter().for_each(|child| child.fail_in_background(&error));
        }
        drop(claim);
    };
    oxccl_core::spawn("oxccl-job", work)?;
    promises.into_iter().for_each(Promise::keep);
    Ok(())
}

fn part(jobs: Vec<Job>) -> (Vec<Task>, Vec<Promise>) {
    jobs.into_iter().map(|job| (job.task, job.promise)).unzip()
}

/// One communicator's tasks in order, each with its place among all.
type Lane = Vec<(usize, Task)>;

/// Runs the communicators' tasks side by side, and returns each task's outcome.
fn together(tasks: Vec<Task>) -> Vec<Result<()>> {
    let mut outcomes = vec![Err(error!(Internal, "a rank's thread ended before its call did")); tasks.len()];
    let mut lanes = Vec::<Lane>::new();
    for (place, task) in tasks.into_iter().enumerate() {
        match lanes.iter_mut().find(|lane| ptr::eq::<Entry>(&*lane[0].1.comm, &*task.comm)) {
            Some(lane) => lane.push((place, task)),
            None => lanes.push(vec![(place, task)]),
        }
    }
    let own = lanes.pop().unwrap_or_default();
    // No rank may start to wait for the others before all their threads exist.
    let all_started = &OnceLock::<bool>::new();
    thread::scope(|scope| {
        let start = |lane| {
            let work = move || all_started.wait().then(|| run(lane));
            oxccl_core::spawn_scoped(scope, "oxccl-lane", work)
        };
        let threads = guard::contain(&[], || lanes.into_iter().map(start).collect::<Result<Vec<_>>>());
        all_started.get_or_init(|| threads.is_ok());
        match threads {
            Ok(threads) => {
                let theirs = threads.into_iter().filter_map(|thread| thread.join().ok().flatten());
                run(own).into_iter().chain(theirs.flatten()).for_each(|(place, outcome)| outcomes[place] = outcome);
            }
            Err(error) => outcomes.fill(Err(error)),
        }
    });
    outcomes
}

fn run(lane: Lane) -> Vec<(usize, Result<()>)> {
    let run_one = |Task { comm, body, .. }| {
        comm.note_outcome(Ok(()));
        guard::contain(slice::from_ref(&comm), || body(&comm))
    };
    lane.into_iter().map(|(place, task)| (place, run_one(task))).collect()
}
