//! Both directions between two ranks.

use std::sync::Arc;
use std::time::Duration;

use oxccl_core::{Error, ErrorKind, Result, ensure};
use oxccl_transport::{Channel, Key, Memory, Sink, Sleep, Troubles};

use crate::job::Purpose;
use crate::rails::Rails;
use crate::receiver::Receiver;
use crate::record::Record;
use crate::registry::Registry;
use crate::sender::Sender;

const NOTE_LIMIT: usize = (16 << 10) + 64;
/// What a sleeping channel keeps of its queues on the heap.
const IDLE_CAPACITY: usize = 8 << 10;

pub struct RdmaChannel {
    /// First, so that the NICs have stopped before the staging buffers go.
    rails: Rails,
    sender: Sender,
    receiver: Receiver,
    /// A private copy of what has arrived and has not been read as records.
    inbox: Vec<u8>,
    error: Option<Error>,
}

impl RdmaChannel {
    pub fn new(rails: Rails, registry: &Arc<Registry>, max_segments: usize, flushes: bool) -> Self {
        let sender = Sender::new(registry.clone(), max_segments);
        let receiver = Receiver::new(registry.clone(), max_segments, flushes);
        Self { rails, sender, receiver, inbox: Vec::new(), error: None }
    }

    /// Does `step`, and then posts what is due. The first error is the answer from then on.
    fn guarded<T>(&mut self, step: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        if let Some(error) = &self.error {
            return Err(error.clone());
        }
        let result = step(self).and_then(|value| self.post().map(|()| value));
        result.inspect_err(|error| self.error = Some(error.clone()))
    }

    fn post(&mut self) -> Result<()> {
        loop {
            self.take_reports()?;
            self.sender.feed(&mut self.rails);
            self.rails.post_jobs();
            self.take_reports()?;
            self.rails.post_stream();
            if !self.rails.fail_over()? {
                break;
            }
        }
        let Some(failure) = self.rails.failure().filter(|_| !self.rails.stream.has_unread()) else { return Ok(()) };
        // Credit cannot reach a peer that has left, which harms nobody. One that is still there finds out for itself.
        let is_owed = !(self.is_delivered() && self.sender.is_idle() && self.receiver.is_idle());
        if is_owed || failure.kind() != ErrorKind::Remote { Err(failure.clone()) } else { Ok(()) }
    }

    fn take_reports(&mut self) -> Result<()> {
        while let Some(report) = self.rails.reports.pop_front() {
            match report.purpose {
                Purpose::Put { .. } => self.sender.take_report(report, &mut self.rails),
                Purpose::Copy { .. } | Purpose::Flush { .. } => self.receiver.take_report(report, &mut self.rails)?,
            }
        }
        Ok(())
    }

    fn take_records(&mut self, sink: &mut dyn Sink) -> Result<()> {
        let Self { rails, sender, receiver, inbox, .. } = self;
        rails.read(inbox);
        let mut rest = &inbox[..];
        while let Some((record, bytes)) = Record::read(&mut rest)? {
            match record {
                Record::Note(key) => {
                    ensure!(bytes.len() <= NOTE_LIMIT, Remote, "the peer sent a note of {} bytes", bytes.len());
                    sink.note(key, bytes)
                }
                Record::Offer { key, len, target } => sender.take_offer(key, len, target, rails),
                Record::Staging(directions) => sender.take_staging(directions),
                Record::Emptied(slot) => sender.take_emptied(slot),
                Record::Written { key, len, rails: used } => receiver.take_written(key, len, used, rails),
                Record::Staged { key, offset, len, slot } => receiver.take_staged(key, offset, len, slot, rails),
            }?;
        }
        let taken = inbox.len() - rest.len();
        inbox.drain(..taken);
        Ok(())
    }

    fn has_events(&self) -> bool {
        !(self.sender.reusable.is_empty() && self.receiver.landed.is_empty())
    }
}

impl Channel for RdmaChannel {
    fn note_limit(&self) -> usize {
        NOTE_LIMIT
    }

    fn note(&mut self, key: Key, parts: &[&[u8]]) -> Result<()> {
        self.guarded(|channel| {
            let len: usize = parts.iter().map(|part| part.len()).sum();
            ensure!(len <= NOTE_LIMIT, Internal, "a note of {len} bytes is too long");
            channel.rails.stream.push(&Record::Note(key), parts);
            channel.rails.post_stream();
            // An owner that only sends may not have polled for a long time.
            if channel.rails.stream.backlog_len() > 0 { channel.rails.advance().map(drop) } else { Ok(()) }
        })
    }

    unsafe fn offer(&mut self, key: Key, target: Memory) -> Result<()> {
        self.guarded(|channel| channel.receiver.offer(key, target, &mut channel.rails))
    }

    unsafe fn put(&mut self, key: Key, source: Memory) -> Result<()> {
        self.guarded(|channel| channel.sender.put(key, source, &mut channel.rails))
    }

    fn poll(&mut self, sink: &mut dyn Sink) -> Result<bool> {
        let has_worked = self.guarded(|channel| {
            let has_news = channel.rails.advance()?;
            let has_unread = channel.rails.stream.has_unread();
            if has_unread {
                channel.take_records(sink)?;
            }
            Ok(has_news || has_unread)
        });
        // What has ended is reported even if the channel has failed since.
        let has_events = self.has_events();
        self.sender.reusable.drain(..).for_each(|key| sink.reusable(key));
        self.receiver.landed.drain(..).for_each(|key| sink.landed(key));
        Ok(has_worked? || has_events)
    }

    fn is_delivered(&self) -> bool {
        self.rails.stream.is_delivered()
    }

    fn has_more(&self) -> bool {
        self.error.is_none() && (self.has_events() || self.rails.stream.has_unread() || self.receiver.has_jobs())
    }

    fn troubles(&self) -> Troubles {
        self.rails.troubles()
    }

    fn prepare_sleep(&mut self, sleep: &mut Sleep) -> Result<()> {
        self.inbox.shrink_to(IDLE_CAPACITY);
        self.rails.stream.shrink(IDLE_CAPACITY);
        self.guarded(|channel| channel.rails.prepare_sleep(sleep))?;
        if self.has_events() {
            sleep.at_most(Duration::ZERO);
        }
        Ok(())
    }
}
