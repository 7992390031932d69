//! The host's one wait for other ranks: spin, yield, then sleep, always watching for failure.

use std::cell::Cell;
use std::pin::pin;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};
use std::{future, hint, thread};

use oxccl_core::{Patience, Result, interrupt};
use oxccl_watch::{Counter, Medium, Needs, Sight, Stall, Waiter};

use crate::{Bell, RankSet, Roster};

/// Polls before the first system call, when every rank has a core: some tens of microseconds.
const SPINS: u32 = 1000;
/// Ranks that keep step meet within this many.
const FIRST_SPINS: u32 = 100;
/// A yield is cheaper than a sleep and its wake-up, so waits shorter than this only yield.
const YIELD_FOR: Duration = Duration::from_micros(500);
/// The longest that a death or an abort goes unnoticed.
const CHECK_EVERY: Duration = Duration::from_millis(20);
/// A shorter wait is not reported, and so allocates nothing.
const REPORT_AFTER: Duration = Duration::from_millis(200);

/// How an operation waits.
#[derive(Clone, Copy, Debug)]
pub enum Pace<'a> {
    /// It has the thread to itself, and its future is ready when first polled.
    Block,
    /// It shares the thread: it returns `Pending` where it would wait, and sets the flag whenever a wait ends.
    Poll(&'a Cell<bool>),
}

impl Pace<'_> {
    /// Tells whoever shares the thread that this operation has got further.
    #[inline]
    pub fn note_progress(self) {
        if let Self::Poll(progress) = self {
            progress.set(true);
        }
    }

    /// Lets the other operations on the thread have a turn.
    #[inline]
    pub async fn give_way(self) {
        self.note_progress();
        let mut is_back = matches!(self, Self::Block);
        future::poll_fn(|_| if std::mem::replace(&mut is_back, true) { Poll::Ready(()) } else { Poll::Pending }).await;
    }

    /// Waits until `done` says so or fails, for things that ring no bell.
    pub async fn until(self, mut done: impl FnMut() -> Result<bool>) -> Result<()> {
        let mut backoff = Backoff::default();
        future::poll_fn(|_| {
            while !done()? {
                match self {
                    Self::Block => backoff.pause_unless_interrupted()?,
                    Self::Poll(_) => return Poll::Pending,
                }
            }
            Poll::Ready(Ok(()))
        })
        .await
    }
}

/// Runs an operation whose pace is [`Pace::Block`].
#[inline(always)]
pub fn block_on<T>(operation: impl Future<Output = T>) -> T {
    match pin!(operation).poll(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(outcome) => outcome,
        Poll::Pending => unreachable!("an operation that may block has no reason to return early"),
    }
}

impl Roster {
    /// Waits until `arrived` holds for all of `peers`, after this rank has announced its own arrival.
    ///
    /// Every rank on `bell` must wait for all the others, because it is the end of one rank's wait that wakes the rest.
    /// `call` names the operation in messages. An error fails the communicator.
    #[inline]
    pub async fn meet(
        &self,
        peers: RankSet,
        bell: &Bell,
        pace: Pace<'_>,
        arrived: impl Fn(usize) -> bool,
        call: impl Fn() -> String,
    ) -> Result<()> {
        self.wait(Awaited { missing: peers, arrived, needs_all: true }, bell, pace, call).await?;
        Bell::ring([bell]);
        Ok(())
    }

    /// The spinning part of [`Self::meet`]. Returns whether that was enough. If not, `meet` must follow.
    #[inline(always)]
    pub fn meets_soon(&self, bell: &Bell, pace: Pace<'_>, arrived: impl Fn(usize) -> bool) -> Result<bool> {
        self.check()?;
        let awaited = Awaited { missing: self.peers(), arrived, needs_all: true };
        let have_met = bell.ring_after(
            #[inline(always)]
            || self.spin(awaited, pace, FIRST_SPINS).is_empty(),
        );
        if have_met {
            pace.note_progress();
        }
        Ok(have_met)
    }

    /// Spins until `arrived` holds for all of `peers`, but no longer than it takes ranks that keep step.
    #[inline(always)]
    pub fn linger(&self, peers: RankSet, pace: Pace<'_>, arrived: impl Fn(usize) -> bool) {
        self.spin(Awaited { missing: peers, arrived, needs_all: true }, pace, FIRST_SPINS);
    }

    /// Whether `arrived` comes to hold for one of `peers` within the spinning part of a wait.
    #[inline]
    pub fn any_comes_soon(&self, peers: RankSet, pace: Pace<'_>, arrived: impl Fn(usize) -> bool) -> bool {
        self.spin(Awaited { missing: peers, arrived, needs_all: false }, pace, SPINS).is_empty()
    }

    /// Waits until `arrived` holds for one of `peers`, each of which rings `bell` when it may have made that so.
    ///
    /// All of them are needed in the end, so the loss of any is an error. Otherwise it is as [`Self::meet`].
    #[inline]
    pub async fn wait_for_any(
        &self,
        peers: RankSet,
        bell: &Bell,
        pace: Pace<'_>,
        arrived: impl Fn(usize) -> bool,
        call: impl Fn() -> String,
    ) -> Result<()> {
        self.wait(Awaited { missing: peers, arrived, needs_all: false }, bell, pace, call).await
    }

    /// Tells of a wait in `call` that still lacks the `missing`. The error is a deadlock or the timeout.
    pub fn report_wait(
        &self,
        stall: &Stall,
        call: String,
        missing: RankSet,
        (waited, patience): (Duration, &mut Patience),
    ) -> Result<()> {
        let missing = &Vec::from_iter(missing.map(|peer| self.number_of(peer)));
        stall.look(Sight { call, missing, waited, needs: Needs::Everyone, receives: None })?;
        patience.check(self.number(), waited, || stall.story())
    }

    #[inline]
    async fn wait(
        &self,
        awaited: Awaited<impl Fn(usize) -> bool>,
        bell: &Bell,
        pace: Pace<'_>,
        call: impl Fn() -> String,
    ) -> Result<()> {
        self.check()?;
        let Awaited { missing, ref arrived, needs_all } = awaited;
        let missing = self.spin(Awaited { missing, arrived, needs_all }, pace, SPINS);
        if !missing.is_empty() {
            LongWait::new(self, Awaited { missing, arrived, needs_all }, &call).finish(bell, pace).await?;
        }
        pace.note_progress();
        Ok(())
    }

    /// The first part of a wait. Returns the ranks that it still needs. It is no future, since most waits end here, and
    /// moving arguments into one costs as much as a short wait does.
    #[inline(always)]
    fn spin(&self, mut awaited: Awaited<impl Fn(usize) -> bool>, pace: Pace<'_>, spins: u32) -> RankSet {
        let spins = if self.is_crowded() || matches!(pace, Pace::Poll(_)) { 1 } else { spins };
        for _ in 0..spins {
            if awaited.is_over() {
                break;
            }
            hint::spin_loop();
        }
        awaited.missing
    }
}

/// What ends a wait: the arrival of all the `missing` ranks, or of any.
struct Awaited<F> {
    missing: RankSet,
    arrived: F,
    needs_all: bool,
}

impl<F: Fn(usize) -> bool> Awaited<F> {
    /// Once it is, it stays so.
    #[inline(always)]
    fn is_over(&mut self) -> bool {
        let missing = self.missing.such_that(|peer| !(self.arrived)(peer));
        self.missing = if self.needs_all || missing == self.missing { missing } else { RankSet::default() };
        self.missing.is_empty()
    }
}

struct LongWait<'a> {
    roster: &'a Roster,
    awaited: Awaited<&'a dyn Fn(usize) -> bool>,
    call: &'a dyn Fn() -> String,
    start: Instant,
    next_check: Duration,
    patience: Patience,
    /// Those that it lacked when it last looked for trouble.
    late: RankSet,
    stall: Option<Stall>,
}

impl<'a> LongWait<'a> {
    fn new(roster: &'a Roster, awaited: Awaited<&'a dyn Fn(usize) -> bool>, call: &'a dyn Fn() -> String) -> Self {
        roster.lookout().recorder.time_the_end();
        let patience = Patience::new(roster.settings());
        let (start, late) = (Instant::now(), RankSet::default());
        Self { roster, awaited, call, start, next_check: YIELD_FOR, patience, late, stall: None }
    }

    async fn finish(mut self, bell: &Bell, pace: Pace<'_>) -> Result<()> {
        match pace {
            Pace::Block => self.block(bell),
            Pace::Poll(_) => future::poll_fn(|_| self.poll()).await,
        }
    }

    #[inline(never)]
    fn block(&mut self, bell: &Bell) -> Result<()> {
        loop {
            if self.start.elapsed() < YIELD_FOR {
                thread::yield_now();
            } else {
                bell.sleep_unless(CHECK_EVERY, || self.awaited.is_over());
            }
            if let Poll::Ready(outcome) = self.poll() {
                return outcome;
            }
        }
    }

    fn poll(&mut self) -> Poll<Result<()>> {
        if self.awaited.is_over() {
            return Poll::Ready(Ok(()));
        }
        let waited = self.start.elapsed();
        if waited >= self.next_check {
            self.next_check = waited + CHECK_EVERY;
            self.look_for_trouble(waited).map_err(|error| self.roster.fail(error))?;
        }
        Poll::Pending
    }

    fn look_for_trouble(&mut self, waited: Duration) -> Result<()> {
        self.roster.check()?;
        let Awaited { missing, arrived, .. } = self.awaited;
        // In this order: a rank may do its part and then exit.
        let gone = missing.such_that(|peer| self.roster.is_gone(peer) && !arrived(peer));
        if !gone.is_empty() {
            return Err(self.roster.loss(gone, &(self.call)()));
        }
        self.late = missing;
        if waited < REPORT_AFTER && self.patience.lasts(waited) {
            return Ok(());
        }
        let stall = self.stall.get_or_insert_with(|| self.roster.lookout().stall(Waiter::Thread, Medium::SharedMemory));
        self.roster.report_wait(stall, (self.call)(), missing, (waited, &mut self.patience))
    }
}

impl Drop for LongWait<'_> {
    fn drop(&mut self) {
        // A stall counts its own time.
        for peer in self.late.filter(|_| self.stall.is_none()) {
            let (recorder, waited) = (&self.roster.lookout().recorder, self.start.elapsed().as_nanos() as u64);
            recorder.count(self.roster.number_of(peer), Counter::WaitedNanoseconds, waited);
        }
    }
}

/// The pause between polls of things that ring no bell. Make a new one after any progress.
#[derive(Debug, Default)]
pub struct Backoff {
    idle_since: Option<Instant>,
}

impl Backoff {
    fn pause_unless_interrupted(&mut self) -> Result<()> {
        if self.idle_since.is_some_and(|since| since.elapsed() >= interrupt::ASK_AFTER) {
            interrupt::check(|| "a thread has waited for a GPU's calls".into())?;
        }
        self.pause();
        Ok(())
    }

    /// Yields at first, then sleeps for a small share of the time waited so far.
    pub fn pause(&mut self) {
        let idle = self.idle_since.get_or_insert_with(Instant::now).elapsed();
        if idle < YIELD_FOR { thread::yield_now() } else { thread::sleep((idle / 16).min(CHECK_EVERY / 4)) }
    }
}
