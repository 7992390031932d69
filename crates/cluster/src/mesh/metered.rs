//! A channel that counts its bytes, retries and errors in the flight recorder.
//!
//! Asking for the last two can cost system calls. So that is done before a sleep, at the end, and in one poll of many.

use std::sync::Arc;
use std::time::{Duration, Instant};

use oxccl_core::Result;
use oxccl_transport::{Channel, Key, Memory, Sink, Sleep, Troubles};
use oxccl_watch::{Counter, Lookout};
use rustc_hash::FxHashMap;

const POLLS_BETWEEN: u32 = 4096;
const TIME_BETWEEN: Duration = Duration::from_millis(20);

pub struct Metered {
    channel: Box<dyn Channel>,
    meter: Meter,
    recorded: Troubles,
    /// Since it was last asked for its troubles, and when that was.
    polls: u32,
    asked: Instant,
}

struct Meter {
    lookout: Arc<Lookout>,
    peer: usize,
    /// The lengths of those under way, which count when they end.
    puts: FxHashMap<Key, usize>,
    offers: FxHashMap<Key, usize>,
}

impl Meter {
    #[inline]
    fn count(&self, counter: Counter, amount: u64) {
        self.lookout.recorder.count(self.peer, counter, amount);
    }
}

impl Metered {
    pub fn new(channel: Box<dyn Channel>, lookout: Arc<Lookout>, peer: usize) -> Self {
        let meter = Meter { lookout, peer, puts: FxHashMap::default(), offers: FxHashMap::default() };
        Self { channel, meter, recorded: Troubles::default(), polls: 0, asked: Instant::now() }
    }

    fn ask_if_due(&mut self) {
        self.polls = 0;
        if self.asked.elapsed() >= TIME_BETWEEN {
            self.ask();
        }
    }

    fn ask(&mut self) {
        let troubles = self.channel.troubles();
        self.meter.count(Counter::Retries, troubles.retries.saturating_sub(self.recorded.retries));
        self.meter.count(Counter::Errors, troubles.errors.saturating_sub(self.recorded.errors));
        (self.recorded, self.asked) = (troubles, Instant::now());
    }
}

impl Channel for Metered {
    fn note_limit(&self) -> usize {
        self.channel.note_limit()
    }

    fn note(&mut self, key: Key, parts: &[&[u8]]) -> Result<()> {
        self.channel.note(key, parts)?;
        self.meter.count(Counter::SentBytes, parts.iter().map(|part| part.len() as u64).sum());
        Ok(())
    }

    unsafe fn offer(&mut self, key: Key, target: Memory) -> Result<()> {
        self.meter.offers.insert(key, target.len);
        // SAFETY: the caller's promise.
        unsafe { self.channel.offer(key, target) }
    }

    unsafe fn put(&mut self, key: Key, source: Memory) -> Result<()> {
        self.meter.puts.insert(key, source.len);
        // SAFETY: the caller's promise.
        unsafe { self.channel.put(key, source) }
    }

    fn poll(&mut self, sink: &mut dyn Sink) -> Result<bool> {
        self.polls += 1;
        if self.polls == POLLS_BETWEEN {
            self.ask_if_due();
        }
        self.channel.poll(&mut MeteredSink(&mut self.meter, sink))
    }

    fn is_delivered(&self) -> bool {
        self.channel.is_delivered()
    }

    fn has_more(&self) -> bool {
        self.channel.has_more()
    }

    fn hang_up(&mut self) {
        self.channel.hang_up();
    }

    fn troubles(&self) -> Troubles {
        self.channel.troubles()
    }

    fn prepare_sleep(&mut self, sleep: &mut Sleep) -> Result<()> {
        self.ask_if_due();
        self.channel.prepare_sleep(sleep)
    }
}

impl Drop for Metered {
    fn drop(&mut self) {
        self.ask();
    }
}

struct MeteredSink<'a>(&'a mut Meter, &'a mut dyn Sink);

impl Sink for MeteredSink<'_> {
    fn note(&mut self, key: Key, bytes: &[u8]) -> Result<()> {
        self.0.count(Counter::ReceivedBytes, bytes.len() as u64);
        self.1.note(key, bytes)
    }

    fn reusable(&mut self, key: Key) {
        let len = self.0.puts.remove(&key).unwrap_or(0);
        self.0.count(Counter::SentBytes, len as u64);
        self.1.reusable(key);
    }

    fn landed(&mut self, key: Key) {
        let len = self.0.offers.remove(&key).unwrap_or(0);
        self.0.count(Counter::ReceivedBytes, len as u64);
        self.1.landed(key);
    }
}
