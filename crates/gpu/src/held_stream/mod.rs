//! A call that fails holds its stream until its communicator is aborted, revoked or dropped. The thread that would do
//! so must not meanwhile wait for that stream, or for the whole GPU.

mod free;
mod siblings;

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use oxccl_core::{Error, ForkSafe, Health, Result};
use oxccl_node::{Pace, Roster, block_on};

pub use self::free::free;
pub use self::siblings::watch_siblings;
use crate::kernels::Kernels;
use crate::sharers::Sharers;
use crate::{Gpu, Stream};

/// The host cannot tell which streams a failed call holds, so it takes one that stays busy this long for held.
const HELD_AFTER: Duration = Duration::from_secs(1);

static HOLDERS: ForkSafe<Vec<Weak<Holder>>> = ForkSafe::new(Vec::new);

/// A rank whose calls could hold a stream.
pub struct Holder {
    gpu: Gpu,
    sharers: &'static Sharers,
    health: Arc<Health>,
}

impl Holder {
    /// It counts for as long as the result lives.
    pub fn enrol(roster: &Roster, Kernels { gpu, sharers, .. }: &'static Kernels) -> Arc<Self> {
        let holder = Arc::new(Self { gpu: *gpu, sharers, health: roster.lookout().health.clone() });
        let mut all = HOLDERS.lock();
        all.retain(|earlier| earlier.strong_count() > 0);
        all.push(Arc::downgrade(&holder));
        holder
    }

    fn all_on(gpu: Gpu) -> Vec<Arc<Self>> {
        HOLDERS.lock().iter().filter_map(Weak::upgrade).filter(|holder| holder.gpu == gpu).collect()
    }
}

/// A failure that may be holding a stream of `gpu`.
fn failure_on(gpu: Gpu) -> Option<Error> {
    Holder::all_on(gpu).iter().filter(|it| !it.health.is_aborted()).find_map(|it| it.health.check().err())
}

/// Waits until `stream` has done its work, or gives the failure that holds it.
pub fn await_stream(stream: &Stream) -> Result<()> {
    let (_context, mut first_seen) = (stream.gpu.enter_relaxed()?, None);
    block_on(Pace::Block.until(|| {
        if stream.is_idle()? {
            return Ok(true);
        }
        let failure = failure_on(stream.gpu);
        first_seen = failure.as_ref().map(|_| first_seen.unwrap_or_else(Instant::now));
        failure.filter(|_| first_seen.is_some_and(|time| time.elapsed() >= HELD_AFTER)).map_or(Ok(false), Err)
    }))
}
