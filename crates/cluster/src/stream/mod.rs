//! A channel over byte streams: TCP connections, or a ring in shared memory.
//!
//! The first stream carries notes, offers and small bodies. Large bodies take the least busy of the others, as the
//! receiver chooses, so that they hold nothing up and the receiver knows which streams to read. A body is only sent
//! once it has been offered a target, so every stream can always be read to its end.

mod frame;
#[cfg(any(test, feature = "fuzzing"))]
pub mod fuzzing;
mod reader;
mod ring;
pub mod shared;
pub mod tcp;
#[cfg(test)]
mod tests;
mod writer;

use std::io::{IoSlice, IoSliceMut};
use std::time::{Duration, Instant};

use oxccl_core::{Result, ensure, error};
use oxccl_transport::{Channel, Key, Matched, Matcher, Memory, Sink, Sleep, Troubles};
use rustc_hash::FxHashMap;

use self::frame::Header;
use self::reader::{Arrival, Reader};
use self::shared::Scratches;
use self::writer::Writer;

/// A peer closes all its streams when it ends, or finds one broken. The rest are waited for this long.
const CLOSING_TIME: Duration = Duration::from_secs(10);

/// Nothing ends a sleep when a pipe has sent all.
const SENDING_TIME: Duration = Duration::from_micros(200);

/// Both directions of one stream. It never blocks, and any fault ends it.
pub trait Pipe: Send {
    /// Returns how many bytes it took.
    fn write(&mut self, parts: &[IoSlice]) -> usize;

    /// Returns how many bytes it gave.
    fn read(&mut self, parts: &mut [IoSliceMut]) -> usize;

    /// Whether a read has found that nothing more will come.
    fn has_ended(&self) -> bool;

    /// Whether a read or a write has found that it is closed.
    fn is_broken(&self) -> bool {
        self.has_ended()
    }

    /// Whether what it has taken reaches the peer even if this process now ends.
    fn has_sent_all(&self) -> bool {
        true
    }

    /// How many packets it has sent again.
    fn retries(&self) -> u64 {
        0
    }

    /// Ends this direction alone.
    fn hang_up(&mut self) {}

    fn prepare_sleep(&mut self, sleep: &mut Sleep, reads: bool, writes: bool);
}

pub struct StreamChannel<P> {
    streams: Vec<Stream<P>>,
    note_limit: usize,
    /// This end's offers, with their streams.
    targets: FxHashMap<Key, (Memory, usize)>,
    matcher: Matcher<Header>,
    /// Puts that have been offered a place in shared memory.
    copies: Vec<Matched<Header>>,
    scratches: Option<Scratches>,
    closing_since: Option<Instant>,
}

struct Stream<P> {
    pipe: P,
    reader: Reader,
    writer: Writer,
    open_offers: usize,
}

impl<P: Pipe> StreamChannel<P> {
    fn new(pipes: Vec<P>, note_limit: usize, scratches: Option<Scratches>) -> Self {
        let stream = |(index, pipe)| {
            let reader = Reader::new(if index == 0 { note_limit } else { 0 });
            Stream { pipe, reader, writer: Writer::default(), open_offers: 0 }
        };
        let streams = pipes.into_iter().enumerate().map(stream).collect();
        let (targets, matcher, copies) = Default::default();
        Self { streams, note_limit, targets, matcher, copies, scratches, closing_since: None }
    }

    fn start(&mut self, put: Option<Matched<Header>>) -> Result<()> {
        let Some(put) = put else { return Ok(()) };
        if put.credit.place != 0 {
            self.copies.push(put);
            return Ok(());
        }
        let index = put.credit.stream;
        let stream = self.streams.get_mut(usize::from(index));
        let stream = stream.ok_or_else(|| error!(Remote, "the peer asked for stream {index}, which does not exist"))?;
        // SAFETY: the promise of the caller of `put`.
        unsafe { stream.writer.push_body(Header::new(frame::BODY, put.key, put.source.len), put.source) };
        Ok(())
    }

    fn send(&mut self, sink: &mut dyn Sink) -> Result<bool> {
        let mut has_moved = false;
        for Matched { key, source, credit } in self.copies.drain(..) {
            let scratches = self.scratches.as_ref().ok_or_else(|| error!(Remote, "the peer offered shared memory"))?;
            // SAFETY: the promise of the caller of `put`.
            unsafe { scratches.write(credit.place, source)? };
            sink.reusable(key);
            let Stream { pipe, writer, .. } = &mut self.streams[0];
            writer.push(Header::new(frame::FILLED, key, source.len), &[]);
            writer.flush(pipe, sink);
            has_moved = true;
        }
        for Stream { pipe, writer, .. } in &mut self.streams {
            has_moved |= writer.flush(pipe, sink);
        }
        Ok(has_moved)
    }

    fn receive(&mut self, index: usize, sink: &mut dyn Sink) -> Result<bool> {
        let Stream { pipe, reader, .. } = &mut self.streams[index];
        if !reader.fill(pipe) {
            return Ok(false);
        }
        while let Some(arrival) = self.streams[index].reader.next()? {
            let landed = match arrival {
                Arrival::Body(key) => key,
                Arrival::Frame(header, bytes) => match header.kind {
                    frame::NOTE => {
                        sink.note(header.key(), bytes)?;
                        continue;
                    }
                    frame::OFFER => {
                        let put = self.matcher.offer(header.key(), header.len as usize, header)?;
                        self.start(put)?;
                        continue;
                    }
                    frame::BODY => {
                        let target = self.take_target(header, index)?;
                        // SAFETY: the promise of the caller of `offer`.
                        unsafe { self.streams[index].reader.expect_body(header.key(), target) };
                        continue;
                    }
                    frame::FILLED if self.scratches.is_some() => {
                        self.take_target(header, index).map(|_| header.key())?
                    }
                    kind => return Err(error!(Remote, "the peer sent a frame of the unknown kind {kind}")),
                },
            };
            self.streams[index].open_offers -= 1;
            sink.landed(landed);
        }
        Ok(true)
    }

    fn take_target(&mut self, header: Header, index: usize) -> Result<Memory> {
        let fits = |(target, stream): &(Memory, usize)| target.len as u64 == header.len && *stream == index;
        let target = self.targets.remove(&header.key()).filter(fits);
        target.map(|(target, _)| target).ok_or_else(|| error!(Remote, "the peer sent bytes that were not asked for"))
    }

    fn is_read(&self, index: usize) -> bool {
        (index == 0 || self.streams[index].open_offers > 0) && !self.streams[index].pipe.has_ended()
    }
}

impl<P: Pipe> Channel for StreamChannel<P> {
    fn note_limit(&self) -> usize {
        self.note_limit
    }

    fn note(&mut self, key: Key, parts: &[&[u8]]) -> Result<()> {
        let len = parts.iter().map(|part| part.len()).sum();
        ensure!(len <= self.note_limit, Internal, "a note of {len} bytes is too long");
        self.streams[0].writer.push(Header::new(frame::NOTE, key, len), parts);
        Ok(())
    }

    unsafe fn offer(&mut self, key: Key, target: Memory) -> Result<()> {
        ensure!(!target.is_on_device, Internal, "a stream cannot write a GPU's memory");
        let least_busy = (1..self.streams.len()).min_by_key(|&index| self.streams[index].open_offers);
        let stream = least_busy.filter(|_| target.len > self.note_limit).unwrap_or(0);
        self.targets.insert(key, (target, stream));
        self.streams[stream].open_offers += 1;
        let mut header = Header::new(frame::OFFER, key, target.len);
        header.stream = stream as u16;
        header.place = self.scratches.as_ref().map_or(0, |scratches| scratches.place_of(target));
        self.streams[0].writer.push(header, &[]);
        Ok(())
    }

    unsafe fn put(&mut self, key: Key, source: Memory) -> Result<()> {
        ensure!(!source.is_on_device, Internal, "a stream cannot read a GPU's memory");
        self.matcher.put(key, source).and_then(|put| self.start(put))
    }

    fn poll(&mut self, sink: &mut dyn Sink) -> Result<bool> {
        let mut has_moved = self.send(sink)?;
        for index in 0..self.streams.len() {
            has_moved |= self.is_read(index) && self.receive(index, sink)?;
        }
        if has_moved {
            self.closing_since = None;
        } else if self.streams.iter().any(|stream| stream.pipe.is_broken()) {
            self.hang_up();
            let is_recent = self.closing_since.get_or_insert_with(Instant::now).elapsed() < CLOSING_TIME;
            let is_open = is_recent && (0..self.streams.len()).any(|index| self.is_read(index));
            ensure!(is_open, Remote, "the connection was closed");
        }
        Ok(has_moved)
    }

    fn is_delivered(&self) -> bool {
        self.streams[0].writer.is_empty() && self.streams[0].pipe.has_sent_all()
    }

    fn hang_up(&mut self) {
        self.streams.iter_mut().for_each(|stream| stream.pipe.hang_up());
    }

    fn has_more(&self) -> bool {
        // Nothing is on its way to an empty ring.
        self.scratches.is_none()
    }

    fn troubles(&self) -> Troubles {
        Troubles { retries: self.streams.iter().map(|stream| stream.pipe.retries()).sum(), errors: 0 }
    }

    fn prepare_sleep(&mut self, sleep: &mut Sleep) -> Result<()> {
        for index in 0..self.streams.len() {
            let reads = self.is_read(index);
            let Stream { pipe, writer, .. } = &mut self.streams[index];
            pipe.prepare_sleep(sleep, reads, !writer.is_empty());
        }
        if self.streams[0].writer.is_empty() && !self.is_delivered() {
            sleep.at_most(SENDING_TIME);
        }
        if self.closing_since.is_some() {
            sleep.at_most(CLOSING_TIME / 10);
        }
        Ok(())
    }
}
