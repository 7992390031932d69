//! What a rank tells its director, one line of JSON at a time.

use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};

use crate::census::Census;
use crate::trial::Moment;

#[derive(Debug, Serialize, Deserialize)]
pub enum Event {
    /// It waits for an id. The maker has one, or else has failed.
    Ready(Option<String>),
    Progress(Census),
    /// The director is to do its part of the fault now.
    Struck(Strike),
    /// The seconds that an abort or a revoke took to return.
    Aborted(f64),
    Outcome(Outcome),
    /// The ranks with which it has gone on, or why it could not.
    Recovered(Result<Vec<usize>, String>),
    /// It has destroyed its communicators in so many seconds, and still has these.
    Left(f64, Vec<String>),
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Strike {
    pub at: f64,
    /// Where the victim had got to.
    pub moment: Moment,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Outcome {
    Finished,
    Failed(Failure),
    /// A call succeeded, and should not have.
    Wrong(String),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Failure {
    pub at: f64,
    /// Where the rank had got to, and when.
    pub moment: Moment,
    pub since: f64,
    pub kind: String,
    pub message: String,
    /// The job's number for each rank of the communicator that failed.
    pub members: Vec<usize>,
    /// The job's own communicator had not failed, so the others can learn only that this rank has left it.
    pub is_aside: bool,
}

impl Event {
    pub fn tell(&self) {
        println!("{}", serde_json::to_string(self).expect("an event is plain data"));
    }
}

/// Seconds on a clock that all processes share.
pub fn now() -> f64 {
    let time = clock_gettime(ClockId::Monotonic);
    time.tv_sec as f64 + time.tv_nsec as f64 / 1e9
}
