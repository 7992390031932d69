//! The one thread on which a communicator starts a plugin, and makes and closes its connections.
//!
//! NCCL has such a thread, with its GPU's context current, and plugins count on both. aws-ofi-nccl keeps an endpoint
//! for each thread that listens or connects, and allocates device memory for it.

use std::sync::{Arc, mpsc};

use oxccl_core::Result;

/// Runs its argument once, with the rank's GPU current on the calling thread.
pub type OnGpu = Arc<dyn Fn(&mut dyn FnMut()) + Send + Sync>;

type Job<'a> = Box<dyn FnOnce() + Send + 'a>;

/// The thread ends when this is dropped.
pub struct Worker {
    jobs: mpsc::Sender<Job<'static>>,
    on_gpu: Option<OnGpu>,
}

impl Worker {
    pub fn start(on_gpu: Option<OnGpu>) -> Result<Self> {
        let (jobs, queue) = mpsc::channel::<Job>();
        let work = move || queue.into_iter().for_each(|job| job());
        oxccl_core::spawn("oxccl-plugin", work)?;
        Ok(Self { jobs, on_gpu })
    }

    /// Waits for the thread to run `job`.
    pub fn run<T: Send + 'static>(&self, job: impl FnOnce() -> T + Send) -> T {
        let (report, outcome) = mpsc::sync_channel(1);
        let job: Job = Box::new(move || _ = report.send(self.run_here(job)));
        // SAFETY: the wait below ends only when the job has been run or dropped, so what it borrows outlives its use.
        let _ = self.jobs.send(unsafe { std::mem::transmute::<Job<'_>, Job<'static>>(job) });
        outcome.recv().expect("the plugin's thread has not panicked")
    }

    /// Runs `job` on the calling thread, with the rank's GPU current if it has one.
    pub fn run_here<T>(&self, job: impl FnOnce() -> T) -> T {
        let Some(on_gpu) = &self.on_gpu else { return job() };
        let (mut job, mut outcome) = (Some(job), None);
        on_gpu(&mut || outcome = job.take().map(|job| job()));
        outcome.expect("the job is run")
    }
}
