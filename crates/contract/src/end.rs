//! Drives one end of a channel as its owner would.

use std::collections::VecDeque;
use std::os::fd::{BorrowedFd, RawFd};
use std::time::{Duration, Instant};
use std::{panic, thread};

use oxccl_core::Result;
use oxccl_transport::{Channel, Key, Sink, Sleep};
use rustix::event::{PollFd, PollFlags, Timespec};

/// What a poll has reported.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Event {
    /// [`Sink::note`].
    Note(Key, Vec<u8>),
    /// [`Sink::reusable`].
    Reusable(Key),
    /// [`Sink::landed`].
    Landed(Key),
}

/// A channel, with the events that nobody has taken yet.
pub struct End {
    /// For notes, offers and puts.
    pub channel: Box<dyn Channel>,
    events: Events,
    patience: Duration,
}

impl End {
    /// A wait that lasts for `patience` panics.
    pub fn new(channel: Box<dyn Channel>, patience: Duration) -> Self {
        Self { channel, events: Events::default(), patience }
    }

    /// Polls once.
    pub fn poll(&mut self) -> Result<bool> {
        let earlier = self.events.0.len();
        let has_worked = self.channel.poll(&mut self.events)?;
        assert!(has_worked || self.events.0.len() == earlier, "a poll reported an event and said that it did nothing");
        Ok(has_worked)
    }

    /// The oldest event, if there is one without a poll.
    pub fn take(&mut self) -> Option<Event> {
        self.events.0.pop_front()
    }

    /// Polls and sleeps until there is an event or an error.
    pub fn try_wait(&mut self) -> Result<Event> {
        let deadline = Instant::now() + self.patience;
        loop {
            if let Some(event) = self.take() {
                return Ok(event);
            }
            if !self.poll()? {
                self.sleep(deadline.saturating_duration_since(Instant::now()))?;
            }
            if self.events.0.is_empty() && Instant::now() >= deadline {
                let cause = if self.poll()? { "a wake-up was lost" } else { "the channel is stuck" };
                panic!("nothing has happened for {:?}: {cause}", self.patience);
            }
        }
    }

    /// [`Self::try_wait`], which must succeed.
    #[track_caller]
    pub fn wait(&mut self) -> Event {
        self.try_wait().unwrap()
    }

    /// Polls until the channel `is_delivered`, for which no wake-up is promised.
    pub fn deliver(&mut self) {
        let deadline = Instant::now() + self.patience;
        while !self.channel.is_delivered() {
            assert!(Instant::now() < deadline, "not delivered after {:?}", self.patience);
            if !self.poll().unwrap() {
                self.sleep(Duration::from_millis(1)).unwrap();
            }
        }
    }

    /// Polls for `time`, or until there is an error.
    pub fn poll_for(&mut self, time: Duration) -> Result<()> {
        let deadline = Instant::now() + time;
        while let Some(left) = deadline.checked_duration_since(Instant::now()) {
            if !self.poll()? {
                self.sleep(left)?;
            }
        }
        Ok(())
    }

    fn sleep(&mut self, limit: Duration) -> Result<()> {
        let mut sleep = Sleep::default();
        self.channel.prepare_sleep(&mut sleep)?;
        sleep.at_most(limit);
        // SAFETY: the channel keeps its descriptors open until it is next called.
        let watch = |flags| move |&fd: &RawFd| PollFd::from_borrowed_fd(unsafe { BorrowedFd::borrow_raw(fd) }, flags);
        let readable = sleep.readable.iter().map(watch(PollFlags::IN));
        let mut fds: Vec<_> = readable.chain(sleep.writable.iter().map(watch(PollFlags::OUT))).collect();
        let limit = sleep.limit.map(|limit| Timespec::try_from(limit).unwrap());
        rustix::io::retry_on_intr(|| rustix::event::poll(&mut fds, limit.as_ref())).unwrap();
        assert!(fds.iter().all(|fd| !fd.revents().contains(PollFlags::NVAL)), "{sleep:?} has a closed descriptor");
        Ok(())
    }
}

/// Runs `script` for side 0 and side 1 at once. Each then delivers what it has sent, is left alone, and must have had
/// no event that the script did not take.
pub fn on_both(ends: &mut [End; 2], script: impl Fn(usize, &mut End) + Sync) {
    let play = |side, end: &mut End| {
        script(side, end);
        end.deliver();
        assert_eq!(end.take(), None, "side {side} has an event too many");
    };
    let [first, second] = ends;
    thread::scope(|scope| {
        let other = scope.spawn(|| play(1, second));
        play(0, first);
        other.join().unwrap_or_else(|failure| panic::resume_unwind(failure));
    });
}

#[derive(Default)]
struct Events(VecDeque<Event>);

impl Sink for Events {
    fn note(&mut self, key: Key, bytes: &[u8]) -> Result<()> {
        self.0.push_back(Event::Note(key, bytes.to_vec()));
        Ok(())
    }

    fn reusable(&mut self, key: Key) {
        self.0.push_back(Event::Reusable(key));
    }

    fn landed(&mut self, key: Key) {
        self.0.push_back(Event::Landed(key));
    }
}
