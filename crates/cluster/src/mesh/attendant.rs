//! The thread that attends to a mesh between calls.

use std::os::fd::{AsRawFd, RawFd};
use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, TryLockError};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use oxccl_core::{Result, error};
use oxccl_transport::Sleep;

use super::{Home, Mesh, Movement, sleep};

/// While a call holds the mesh, the attendant only tells it of events, this often at most.
const STAND_BY: Duration = Duration::from_millis(2);
/// A call may take the wake-up that a channel meant for the attendant.
const WHILE_BUSY: Duration = Duration::from_millis(5);

pub struct Attendant {
    home: Arc<Home>,
    is_dismissed: Arc<AtomicBool>,
    thread: Option<JoinHandle<()>>,
}

impl Attendant {
    pub fn start(mesh: Arc<Mutex<Mesh>>, home: Arc<Home>) -> Result<Self> {
        let is_dismissed = Arc::new(AtomicBool::new(false));
        let (own_home, dismissal) = (home.clone(), is_dismissed.clone());
        let events = mesh.lock().expect("nothing has used it yet").events.as_raw_fd();
        let work = move || {
            // After a panic it goes on, to tell the peers. A second one ends it.
            let _ = (0..2).find(|_| {
                let outcome = panic::catch_unwind(AssertUnwindSafe(|| serve((&mesh, events), &own_home, &dismissal)));
                outcome.map_err(|_| own_home.health.fail(error!(Internal, "the links' attendant panicked"))).is_ok()
            });
        };
        let thread = oxccl_core::spawn("oxccl-attendant", work);
        Ok(Self { home, is_dismissed, thread: Some(thread?) })
    }
}

impl Drop for Attendant {
    fn drop(&mut self) {
        self.is_dismissed.store(true, Ordering::Relaxed);
        self.home.ring();
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

fn serve((mesh, events): (&Mutex<Mesh>, RawFd), home: &Home, is_dismissed: &AtomicBool) {
    // How long to sleep while a call holds the mesh.
    let mut fallback = Some(Duration::ZERO);
    loop {
        let next = match mesh.try_lock() {
            Ok(mut mesh) => Some(mesh.serve()),
            Err(TryLockError::Poisoned(mesh)) => {
                home.health.fail(error!(Internal, "an earlier call panicked"));
                Some(mesh.into_inner().serve())
            }
            Err(TryLockError::WouldBlock) => None,
        };
        // After the turn, which may have taken the ring that goes with it.
        if is_dismissed.load(Ordering::Relaxed) {
            return;
        }
        let Some(next) = next else {
            home.has_events.store(true, Ordering::Relaxed);
            thread::sleep(STAND_BY);
            let limit = fallback.filter(|_| !home.is_occupied.load(Ordering::Relaxed));
            sleep(Sleep { readable: vec![events], limit, ..Sleep::default() });
            continue;
        };
        fallback = next.limit.map(|_| WHILE_BUSY);
        sleep(next);
    }
}

impl Mesh {
    /// One turn of the attendant's.
    fn serve(&mut self) -> Sleep {
        // An event that cannot be dealt with stays, and would end every sleep at once.
        let attended = self.attend().inspect_err(|_| thread::sleep(WHILE_BUSY));
        let outcome = attended.and_then(|_| self.home.health.check()).and_then(|()| self.poll());
        let has_moved = outcome.map(|movement| movement != Movement::None).unwrap_or_else(|error| {
            self.fail(error);
            false
        });
        let mut sleep = self.prepare_sleep();
        if has_moved {
            sleep.at_most(Duration::ZERO);
        } else if self.has_work() {
            sleep.at_most(WHILE_BUSY);
        }
        sleep
    }

    /// Whether something goes on that no call is driving.
    pub(super) fn has_work(&mut self) -> bool {
        let links = &mut self.links;
        self.active.retain(|&peer| {
            let link = links[peer].as_mut().expect("an active peer has a link");
            link.is_active = link.has_work();
            link.is_active
        });
        !self.active.is_empty() || !self.unsent_control.is_empty()
    }
}
