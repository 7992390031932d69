//! A channel over a plugin's connections.

use std::cell::Cell;
use std::slice;
use std::sync::Arc;
use std::time::{Duration, Instant};

use oxccl_core::{Error, Result, ensure, error};
use oxccl_transport::{Channel, Key, Matched, Matcher, Memory, Sink, Sleep, Troubles};
use rustc_hash::FxHashMap;

use crate::closing::Closer;
use crate::control::{Kind, MAX_BODY_BYTES, Reader, Writer};
use crate::data::{Mover, Place};
use crate::layout::Layout;
use crate::registry::Registry;
use crate::setup::Parts;

/// Connections are not in step, so one may fail at the peer's exit while another still brings what it sent. They are
/// given until all have been quiet for this long.
const LAST_WORDS: Duration = Duration::from_millis(200);

/// Each of its four parts is left alone once it fails, and the others go on.
pub struct PluginChannel {
    sender: Part<Mover>,
    receiver: Part<Mover>,
    writer: Part<Writer>,
    reader: Part<Reader>,
    closer: Arc<Closer>,
    failure: Option<Error>,
    /// Since when nothing has happened, once there is a reason to ask.
    quiet_since: Cell<Option<Instant>>,
    /// How many sleeps there have been since anything happened.
    naps: u32,
    registry: Arc<Registry>,
    matcher: Matcher<Layout>,
    offers: FxHashMap<Key, Place>,
    /// Puts that were copied into records, and are not yet reported.
    copied: Vec<Key>,
    scratch: Box<[u8; MAX_BODY_BYTES]>,
}

struct Part<T> {
    sound: Option<T>,
    /// It is not closed yet, since that may take the other parts with it.
    broken: Option<T>,
}

impl PluginChannel {
    pub fn new(parts: Parts, registry: Arc<Registry>, closer: Arc<Closer>) -> Self {
        Self {
            sender: Part::new(Some(parts.sender)),
            receiver: Part::new(Some(parts.receiver)),
            writer: Part::new(Some(parts.writer)),
            reader: Part::new(Some(parts.reader)),
            closer,
            failure: None,
            quiet_since: Cell::new(None),
            naps: 0,
            registry,
            matcher: Matcher::default(),
            offers: FxHashMap::default(),
            copied: Vec::new(),
            scratch: Box::new([0; MAX_BODY_BYTES]),
        }
    }

    /// Sends a put whose offer has come.
    fn start(&mut self, Matched { key, source, credit: target }: Matched<Layout>) -> Result<()> {
        let (Some(writer), Some(sender)) = (&mut self.writer.sound, &mut self.sender.sound) else { return Ok(()) };
        let place = sender.place(source, &self.registry)?;
        if place.layout.fits_in_a_record() && target.fits_in_a_record() {
            // SAFETY: it is host memory, which is valid and unchanged until the put has been reported.
            let bytes = if source.len == 0 { &[] } else { unsafe { slice::from_raw_parts(source.at(0), source.len) } };
            writer.push(Kind::Put, key, &[bytes]);
            self.copied.push(key);
        } else {
            writer.push(Kind::Start, key, &[place.layout.encode(&mut self.scratch)?]);
            sender.push(key, place, target);
        }
        Ok(())
    }

    /// Reads the frames that have come, but not for ever.
    fn read(&mut self, reader: &mut Part<Reader>, sink: &mut dyn Sink) -> Result<bool> {
        let mut has_worked = false;
        for _ in 0..crate::control::STANDING_RECEIVES {
            match reader.sound.as_mut().map_or(Ok(None), Reader::receive) {
                Ok(Some(mut frame)) => {
                    while let Some((kind, key, body)) = frame.next_record()? {
                        self.handle(kind, key, body, sink)?;
                    }
                }
                Ok(None) => break,
                Err(error) => {
                    self.failure.get_or_insert(error);
                    reader.broken = reader.sound.take();
                }
            }
            has_worked = true;
        }
        Ok(has_worked | reader.run(&mut self.failure, Reader::post))
    }

    fn handle(&mut self, kind: Kind, key: Key, body: &[u8], sink: &mut dyn Sink) -> Result<()> {
        match kind {
            Kind::Note => sink.note(key, body)?,
            Kind::Offer => {
                let target = Layout::decode(body)?;
                self.matcher.offer(key, target.len, target)?.map(|matched| self.start(matched)).transpose()?;
            }
            Kind::Put => {
                let Place { memory, layout, .. } = self.take_offer(key, body.len())?;
                ensure!(layout.fits_in_a_record(), Remote, "the peer sent a GPU's bytes through the host");
                if !body.is_empty() {
                    // SAFETY: it is host memory of this length, which is valid until it has landed.
                    unsafe { memory.at(0).copy_from_nonoverlapping(body.as_ptr(), body.len()) };
                }
                sink.landed(key);
            }
            Kind::Start => {
                let source = Layout::decode(body)?;
                ensure!(source.len > 0, Remote, "the peer started an empty put");
                let place = self.take_offer(key, source.len)?;
                if let Some(receiver) = &mut self.receiver.sound {
                    receiver.push(key, place, source);
                }
            }
            Kind::Greeting | Kind::Farewell => {}
        }
        Ok(())
    }

    fn take_offer(&mut self, key: Key, len: usize) -> Result<Place> {
        let place = self.offers.remove(&key).ok_or_else(|| error!(Remote, "the peer put what was not offered"))?;
        ensure!(place.memory.len == len, Remote, "the peer put {len} bytes into an offer of {}", place.memory.len);
        Ok(place)
    }

    fn has_been_quiet(&self) -> bool {
        let since = self.quiet_since.get().unwrap_or_else(Instant::now);
        self.quiet_since.set(Some(since));
        since.elapsed() >= LAST_WORDS
    }
}

impl Channel for PluginChannel {
    fn note_limit(&self) -> usize {
        MAX_BODY_BYTES
    }

    fn note(&mut self, key: Key, parts: &[&[u8]]) -> Result<()> {
        let len: usize = parts.iter().map(|part| part.len()).sum();
        ensure!(len <= MAX_BODY_BYTES, Internal, "a note of {len} bytes is too long");
        self.naps = 0;
        self.writer.run(&mut self.failure, |writer| {
            writer.push(Kind::Note, key, parts);
            writer.advance()
        });
        Ok(())
    }

    /// Offers wait for the next poll, so that many share a frame.
    unsafe fn offer(&mut self, key: Key, target: Memory) -> Result<()> {
        let (Some(writer), Some(receiver)) = (&mut self.writer.sound, &self.receiver.sound) else { return Ok(()) };
        let place = receiver.place(target, &self.registry)?;
        writer.push(Kind::Offer, key, &[place.layout.encode(&mut self.scratch)?]);
        self.offers.insert(key, place);
        Ok(())
    }

    unsafe fn put(&mut self, key: Key, source: Memory) -> Result<()> {
        self.naps = 0;
        self.matcher.put(key, source)?.map_or(Ok(()), |matched| self.start(matched))
    }

    fn poll(&mut self, sink: &mut dyn Sink) -> Result<bool> {
        // A frame borrows the reader while its records change the rest.
        let mut reader = std::mem::replace(&mut self.reader, Part::new(None));
        let has_read = self.read(&mut reader, sink);
        self.reader = reader;
        let mut has_worked = has_read? | !self.copied.is_empty();
        has_worked |= self.writer.run(&mut self.failure, Writer::advance);
        self.copied.drain(..).for_each(|key| sink.reusable(key));
        has_worked |= self.sender.run(&mut self.failure, |sender| sender.advance(|key| sink.reusable(key)));
        has_worked |= self.receiver.run(&mut self.failure, |receiver| receiver.advance(|key| sink.landed(key)));
        if has_worked {
            self.naps = 0;
            self.quiet_since.set(None);
        }
        self.failure
            .as_ref()
            .filter(|_| !has_worked && self.has_been_quiet())
            .map_or(Ok(has_worked), |first| Err(first.clone()))
    }

    /// The peer's own answer depends on this end's receives, so they are posted before it is left alone.
    fn is_delivered(&self) -> bool {
        self.writer.sound.as_ref().is_some_and(Writer::is_idle)
            && self.reader.sound.as_ref().is_none_or(Reader::is_ready)
    }

    fn has_more(&self) -> bool {
        let has_all_records = self.reader.sound.as_ref().is_none_or(Reader::has_heard_farewell);
        !(has_all_records && self.receiver.sound.as_ref().is_none_or(Mover::is_idle) || self.has_been_quiet())
    }

    /// A plugin keeps its retries to itself.
    fn troubles(&self) -> Troubles {
        let Self { sender, receiver, writer, reader, .. } = self;
        let broken =
            [sender.broken.is_some(), receiver.broken.is_some(), writer.broken.is_some(), reader.broken.is_some()];
        Troubles { retries: 0, errors: broken.into_iter().map(u64::from).sum() }
    }

    /// A plugin has nothing to sleep on. Naps double with every fourth, so a wait is overslept by about a fifth.
    fn prepare_sleep(&mut self, sleep: &mut Sleep) -> Result<()> {
        const SHORTEST: Duration = Duration::from_micros(8);
        sleep.at_most(if self.copied.is_empty() { SHORTEST * (1 << (self.naps / 4).min(7)) } else { Duration::ZERO });
        self.naps = self.naps.saturating_add(1);
        Ok(())
    }
}

impl Drop for PluginChannel {
    fn drop(&mut self) {
        // Only these touch the owner's memory, and closing them is the one way to stop them.
        drop([self.receiver.take(), self.sender.take()]);
        let is_broken = self.reader.broken.is_some() || self.writer.broken.is_some();
        if let (Some(reader), Some(writer)) = (self.reader.take(), self.writer.take()) {
            self.closer.keep(reader, writer, is_broken);
        }
    }
}

impl<T> Part<T> {
    fn new(sound: Option<T>) -> Self {
        Self { sound, broken: None }
    }

    fn take(&mut self) -> Option<T> {
        self.sound.take().or(self.broken.take())
    }

    /// Returns whether anything happened.
    fn run(&mut self, failure: &mut Option<Error>, step: impl FnOnce(&mut T) -> Result<bool>) -> bool {
        self.sound.as_mut().map_or(Ok(false), step).unwrap_or_else(|error| {
            failure.get_or_insert(error);
            self.broken = self.sound.take();
            true
        })
    }
}
