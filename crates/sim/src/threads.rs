//! The OS threads that run streams and blocks, and how they wait.

use std::ffi::c_uint;
use std::sync::Mutex;
use std::sync::mpsc::{self, Sender};
use std::thread;
use std::time::Duration;

use crate::abi::lock;

type Job = Box<dyn FnOnce() + Send>;

/// The most recently used thread is last, and is taken first: its fibers' stacks are still in cache.
static IDLE: Mutex<Vec<Sender<Job>>> = Mutex::new(Vec::new());

/// Starts a job at once, since jobs wait for each other. No thread is ever joined, so none can hold up an exit.
pub fn spawn(job: impl FnOnce() + Send + 'static) {
    let idle = lock(&IDLE).pop();
    idle.unwrap_or_else(new_thread).send(Box::new(job)).expect("pooled threads never end");
}

/// Gives up the processor after `idle_turns` polls in vain: there are far more spinning threads than cores.
pub extern "C" fn back_off(idle_turns: c_uint) {
    const YIELDS: c_uint = 4;
    match idle_turns.checked_sub(YIELDS) {
        None => thread::yield_now(),
        Some(sleeps) => thread::sleep(Duration::from_micros(20) * (1 + sleeps.min(100))),
    }
}

fn new_thread() -> Sender<Job> {
    let (sender, jobs) = mpsc::channel::<Job>();
    let own = sender.clone();
    let serve = move || {
        for job in jobs {
            job();
            lock(&IDLE).push(own.clone());
        }
    };
    // It is named like the driver's, by which the library knows that it makes no calls.
    thread::Builder::new().name("cuda00000000000".into()).spawn(serve).expect("the system allows another thread");
    sender
}
