//! The thread that stands for a rank's presence.

use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::thread::JoinHandle;
use std::time::Duration;

use oxccl_core::{Result, error, refused};

use crate::Roster;

const CHORE_INTERVAL: Duration = Duration::from_millis(20);

type Chore = Box<dyn FnMut() + Send>;

/// Holds a rank's seat on a thread of its own, since the threads that make its calls may come and go.
/// Dropping it tells the peers that the rank has left.
#[derive(Debug)]
pub struct Lifeline(Option<(Sender<Chore>, JoinHandle<()>)>);

impl Lifeline {
    pub(crate) fn start(roster: Arc<Roster>) -> Result<Self> {
        let (sender, new_chores) = mpsc::channel::<Chore>();
        let (report, seated) = mpsc::channel();
        let live = move || {
            let seat = roster.seat(roster.rank());
            let taken = seat.take();
            let is_seated = taken.is_ok();
            let _ = report.send(taken);
            if is_seated {
                run_chores(&new_chores);
                seat.leave();
            }
        };
        let lifeline = Self(Some((sender, spawn(live)?)));
        let taken = seated.recv().map_err(|_| error!(Internal, "the lifeline thread ended as it began"))?;
        taken.map_err(refused("lock a robust mutex"))?;
        Ok(lifeline)
    }

    /// One that only runs chores, for a rank whose peers see its presence otherwise.
    pub fn without_seat() -> Result<Self> {
        let (sender, new_chores) = mpsc::channel::<Chore>();
        Ok(Self(Some((sender, spawn(move || run_chores(&new_chores))?))))
    }

    /// Runs `chore` every few milliseconds from now on. It must not block for long.
    pub fn add_chore(&self, chore: impl FnMut() + Send + 'static) {
        if let Some((sender, _)) = &self.0 {
            let _ = sender.send(Box::new(chore));
        }
    }
}

impl Drop for Lifeline {
    fn drop(&mut self) {
        if let Some((sender, thread)) = self.0.take() {
            drop(sender);
            let _ = thread.join();
        }
    }
}

fn spawn(live: impl FnOnce() + Send + 'static) -> Result<JoinHandle<()>> {
    oxccl_core::spawn("oxccl-lifeline", live)
}

fn run_chores(new_chores: &mpsc::Receiver<Chore>) {
    let mut chores: Vec<Chore> = Vec::new();
    loop {
        match new_chores.recv_timeout(if chores.is_empty() { Duration::MAX } else { CHORE_INTERVAL }) {
            Ok(chore) => chores.push(chore),
            Err(RecvTimeoutError::Timeout) => chores.iter_mut().for_each(|chore| chore()),
            Err(RecvTimeoutError::Disconnected) => return,
        }
    }
}
