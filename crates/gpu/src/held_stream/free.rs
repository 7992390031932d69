//! Frees that do not wait behind a held stream.
//!
//! A free waits in the driver for all the GPU's work, and cannot be called back. So another thread makes it, for which
//! the caller waits only while no failure may be holding a stream.

use std::mem;
use std::sync::mpsc::{self, RecvTimeoutError, Sender, TryRecvError};
use std::thread::{self, ThreadId};
use std::time::Duration;

use oxccl_core::{ForkSafe, spawn};

use super::{Holder, failure_on};
use crate::Gpu;
use crate::driver::table::Cuda;
use crate::sharers::Sharer;

/// Long enough for a free that nothing holds up.
const LOOK_EVERY: Duration = Duration::from_millis(50);

type Job = Box<dyn FnOnce(&Cuda) + Send>;

/// The frees that a thread is to make once it gets out of the one in which it is stuck.
struct Backlog {
    gpu: Gpu,
    thread: ThreadId,
    jobs: Vec<Job>,
}

/// At most one for each GPU.
static BACKLOGS: ForkSafe<Vec<Backlog>> = ForkSafe::new(Vec::new);

/// Runs `job` in the context. It has run on return, unless a failure holds it up: then it runs once that lets go.
pub fn free(gpu: Gpu, job: impl FnOnce(&Cuda) + Send + 'static) {
    let Some(sharers) = Holder::all_on(gpu).first().map(|holder| holder.sharers) else { return gpu.clean_up(job) };
    let mut backlogs = BACKLOGS.lock();
    if let Some(backlog) = backlogs.iter_mut().find(|it| it.gpu == gpu) {
        backlog.jobs.push(Box::new(job));
        drop(backlogs);
        while failure_on(gpu).is_none() && BACKLOGS.lock().iter().any(|it| it.gpu == gpu) {
            thread::sleep(Duration::from_millis(1));
        }
        return;
    }
    drop(backlogs);
    let ((give, take), (busy, done)) = (mpsc::channel::<Job>(), mpsc::channel());
    let Ok(thread) = spawn("oxccl-free", move || take.recv().map(|job| work(gpu, job, busy))) else {
        return gpu.clean_up(job);
    };
    give.send(Box::new(job)).expect("the thread waits for it");
    while done.recv_timeout(LOOK_EVERY) == Err(RecvTimeoutError::Timeout) {
        let mut backlogs = BACKLOGS.lock();
        if failure_on(gpu).is_some() && done.try_recv() == Err(TryRecvError::Empty) {
            if backlogs.iter().all(|it| it.gpu != gpu) {
                backlogs.push(Backlog { gpu, thread: thread.thread().id(), jobs: Vec::new() });
            }
            // The frees may now come between the launches of siblings, whose gate must count one more thread.
            return drop(spawn("oxccl-free", move || drop((Sharer::closing(sharers), done.recv()))));
        }
    }
    let _ = thread.join();
}

/// Runs the first job and then any backlog. `busy` is dropped under the lock, so that none is started too late.
fn work(gpu: Gpu, first: Job, busy: Sender<()>) {
    let (own, mut jobs, mut waits_first) = (thread::current().id(), vec![first], failure_on(gpu).is_some());
    loop {
        gpu.clean_up(|driver| {
            // A free that waits also holds up other threads' launches, and not every job of a backlog waits by itself.
            if waits_first {
                // SAFETY: it takes no arguments.
                unsafe { (driver.cuCtxSynchronize)() };
            }
            jobs.into_iter().for_each(|job| job(driver));
        });
        let mut backlogs = BACKLOGS.lock();
        let backlog = backlogs.iter_mut().find(|it| it.thread == own).map(|it| mem::take(&mut it.jobs));
        (jobs, waits_first) = (backlog.unwrap_or_default(), true);
        if jobs.is_empty() {
            backlogs.retain(|it| it.thread != own);
            return drop(busy);
        }
    }
}
