//! The proxy thread's loop. It never calls the GPU's driver.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{PoisonError, RwLock};
use std::thread;
use std::time::{Duration, Instant};

use oxccl_cluster::Conduit;
use oxccl_core::Result;
use oxccl_gpu::gin::{Depot, Mark, Porter};

use super::Shared;
use super::atlas::Atlas;
use super::inbound::Inbound;
use super::outbound::Outbound;

/// A kernel cannot wake a thread, and may start at any time. So the proxy yields for this long, and then sleeps for a
/// small share of the time that it has been idle.
const YIELD_FOR: Duration = Duration::from_micros(500);
const IDLE_SHARE: u32 = 256;
const LONGEST_NAP: Duration = Duration::from_millis(4);

/// The porter is summoned when no task has been done for this long, or this many are waiting.
const NEGLECT: Duration = Duration::from_micros(50);
const HEAP: usize = 32;
/// After this long it is taken to be unable to start.
const LONG_NEGLECT: Duration = Duration::from_millis(1);

const LOOK_EVERY: Duration = Duration::from_millis(20);

pub struct Proxy<'a> {
    pub conduit: Conduit<'a>,
    pub depot: Depot,
    pub porter: &'a Porter,
    pub atlas: &'a RwLock<Atlas>,
    pub shared: &'a Shared,
    pub outbound: Outbound,
    pub inbound: Inbound,
}

/// A request to settle: its number, the descriptors before it, and once those are finished, the tasks.
struct Goal {
    request: u64,
    descriptors: u64,
    tasks: Option<Mark>,
}

impl Proxy<'_> {
    /// Serves until it is dismissed or the communicator fails.
    pub fn run(&mut self) -> Result<()> {
        let start = Instant::now();
        let (mut idle_since, mut served_since, mut last_look, mut goal) = (start, start, start, None);
        while !self.shared.is_dismissed.load(Relaxed) {
            // Acquire: pairs with the release in `settle`, so that the turn finds what was posted before.
            let (request, now) = (self.shared.requests.load(Acquire), Instant::now());
            if self.depot.refresh() || self.depot.backlog() == 0 {
                served_since = now;
            }
            let has_worked = self.turn()?;
            if self.depot.backlog() >= HEAP || now - served_since > NEGLECT {
                self.porter.summon()?;
            }
            if now - served_since > LONG_NEGLECT {
                self.depot.call_for_help();
            }
            self.pursue(&mut goal, request);
            if now - last_look >= LOOK_EVERY {
                last_look = now;
                self.look_for_losses()?;
            }
            if self.conduit.poll()? || has_worked {
                idle_since = now;
            } else if now - idle_since < YIELD_FOR {
                thread::yield_now();
            } else {
                self.conduit.sleep(((now - idle_since) / IDLE_SHARE).min(LONGEST_NAP));
            }
        }
        Ok(())
    }

    /// Returns whether anything was done.
    fn turn(&mut self) -> Result<bool> {
        let Self { conduit, depot, outbound, inbound, .. } = self;
        let (atlas, before) = (self.atlas.read().unwrap_or_else(PoisonError::into_inner), depot.taken());
        while let Some(posted) = depot.take() {
            outbound.admit(posted, depot, &atlas, inbound)?;
        }
        // A kernel that has given up a wait runs on with wrong data, which must reach no peer.
        self.shared.health.check()?;
        let mut has_worked = depot.taken() > before;
        has_worked |= outbound.cut(depot, &atlas, conduit)?;
        has_worked |= outbound.send(depot, conduit, inbound)?;
        inbound.receive(conduit)?;
        has_worked |= inbound.deliver(depot, &atlas, outbound)?;
        depot.publish();
        Ok(has_worked)
    }

    fn pursue(&self, goal: &mut Option<Goal>, request: u64) {
        if request == self.shared.settled.load(Relaxed) {
            return;
        }
        let depot = &self.depot;
        let Goal { request, descriptors, tasks } =
            goal.get_or_insert(Goal { request, descriptors: depot.taken(), tasks: None });
        if depot.finished() >= *descriptors
            && depot.is_done(*tasks.get_or_insert(depot.mark()))
            && self.conduit.is_delivered()
        {
            // Release: pairs with the acquire in `settle`.
            self.shared.settled.store(*request, Release);
            *goal = None;
        }
    }

    /// It must follow a turn, which has taken all the letters that have come.
    fn look_for_losses(&mut self) -> Result<()> {
        let Self { conduit, depot, outbound, inbound, .. } = self;
        for peer in Vec::from_iter(outbound.awaited()) {
            match conduit.absence(Some(peer))? {
                Some(absence) if absence.is_orderly() => outbound.discard(peer, depot, inbound),
                Some(absence) => return Err(absence.error("a kernel's GIN call")),
                None => {}
            }
        }
        let answerers = Vec::from_iter(inbound.awaited());
        // A peer may have sent all that is needed before it went.
        let mut loss =
            |peer| Ok(conduit.absence(peer)?.filter(|it| it.ranks().all(|it| inbound.has_drained(it, depot))));
        self.shared.losses.answer(&mut loss)?;
        answerers
            .into_iter()
            .try_for_each(|it| loss(Some(it))?.map_or(Ok(()), |it| Err(it.error("a kernel's GIN get"))))
    }
}
