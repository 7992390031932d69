//! Streams: queues with a context, the legacy stream's implicit ordering, and a detour into captures.

use std::collections::BTreeMap;
use std::ffi::c_uint;
use std::sync::{Arc, Mutex, MutexGuard};

use crate::abi::{Error, Handle, Out, Result, lock, new_handle, require};
use crate::capture::{self, Branch, Capture};
use crate::context;
use crate::device::Gpu;
use crate::queue::{Mark, Queue, Work};

const NULL: Handle = 0;
const LEGACY: Handle = 1;
const PER_THREAD: Handle = 2;

/// All streams and captures. Their lock orders the calls that issue work, and is never held during a wait.
pub struct Streams {
    streams: BTreeMap<Handle, Stream>,
    /// Each GPU's legacy stream (with no thread) and per-thread streams, made on first use.
    defaults: BTreeMap<(Gpu, Option<Handle>), Handle>,
    pub captures: BTreeMap<Handle, Capture>,
}

pub struct Stream {
    pub gpu: Gpu,
    pub kind: Kind,
    pub queue: Arc<Queue>,
    pub branch: Option<Branch>,
    /// A destroyed stream stays until it is idle, since its context still waits for it.
    destroyed: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Legacy,
    Blocking,
    NonBlocking,
}

/// Issues work to a stream of the current context. Returns its end, unless it was captured. As in the driver, it
/// blocks while the stream is too far behind.
pub fn submit(stream: Handle, work: impl Fn() + Send + Sync + 'static) -> Result<Option<Mark>> {
    let mut streams = Streams::lock();
    let stream = streams.resolve(stream)?;
    let end = streams.submit(stream, Arc::new(work))?;
    drop(streams);
    end.iter().for_each(Mark::wait_for_room);
    Ok(end)
}

impl Streams {
    pub fn lock() -> MutexGuard<'static, Self> {
        static STREAMS: Mutex<Streams> =
            Mutex::new(Streams { streams: BTreeMap::new(), defaults: BTreeMap::new(), captures: BTreeMap::new() });
        lock(&STREAMS)
    }

    /// Checks a caller's handle against the current context, and gives the one that the other methods take.
    pub fn resolve(&mut self, handle: Handle) -> Result<Handle> {
        let gpu = context::working()?;
        let (kind, thread) = match handle {
            NULL | LEGACY => (Kind::Legacy, None),
            PER_THREAD => (Kind::Blocking, Some(context::this_thread())),
            _ => return if self.live(handle)?.gpu == gpu { Ok(handle) } else { Err(Error::INVALID_CONTEXT) },
        };
        let handle = *self.defaults.entry((gpu, thread)).or_insert_with(new_handle);
        self.streams.entry(handle).or_insert_with(|| Stream::new(gpu, kind));
        Ok(handle)
    }

    pub fn get(&mut self, stream: Handle) -> &mut Stream {
        self.streams.get_mut(&stream).expect("the handle was resolved")
    }

    pub fn all(&mut self) -> impl Iterator<Item = &mut Stream> {
        self.streams.values_mut()
    }

    pub fn submit(&mut self, stream: Handle, work: Work) -> Result<Option<Mark>> {
        if let Some((capture, branch)) = self.capture_of(stream) {
            return capture.append(stream, branch, work).map(|()| None);
        }
        let earlier = self.implicit_dependencies(stream)?;
        let queue = &self.get(stream).queue;
        earlier.into_iter().for_each(|mark| queue.push(mark.into_work()));
        queue.push(work);
        Ok(Some(queue.end()))
    }

    pub fn capture_of(&mut self, stream: Handle) -> Option<(&mut Capture, &mut Branch)> {
        let branch = self.streams.get_mut(&stream)?.branch.as_mut()?;
        Some((self.captures.get_mut(&branch.capture)?, branch))
    }

    /// The ends of the chosen streams that are busy.
    pub fn unfinished(&self, chosen: impl Fn(&Stream) -> bool) -> Vec<Mark> {
        let ends = self.streams.values().filter(|stream| chosen(stream)).map(|stream| stream.queue.end());
        ends.filter(|end| !end.reached()).collect()
    }

    /// Fails, and spoils their captures, if any of the chosen streams is capturing.
    pub fn forbid_captures(&mut self, error: Error, chosen: impl Fn(&Stream) -> bool) -> Result {
        let mut result = Ok(());
        for branch in self.streams.values().filter(|stream| chosen(stream)).flat_map(|stream| &stream.branch) {
            result = self.captures.get_mut(&branch.capture).expect("branches end with their capture").spoil(error);
        }
        result
    }

    fn implicit_dependencies(&mut self, stream: Handle) -> Result<Vec<Mark>> {
        let &mut Stream { gpu, kind, .. } = self.get(stream);
        let other_kind = match kind {
            Kind::Legacy => Kind::Blocking,
            Kind::Blocking => Kind::Legacy,
            Kind::NonBlocking => return Ok(Vec::new()),
        };
        let ordered = |other: &Stream| other.gpu == gpu && other.kind == other_kind;
        self.forbid_captures(Error::STREAM_CAPTURE_IMPLICIT, ordered)?;
        Ok(self.unfinished(ordered))
    }

    fn live(&mut self, handle: Handle) -> Result<&mut Stream> {
        self.streams.get_mut(&handle).filter(|stream| !stream.destroyed).ok_or(Error::INVALID_HANDLE)
    }
}

impl Stream {
    fn new(gpu: Gpu, kind: Kind) -> Self {
        Self { gpu, kind, queue: Arc::default(), branch: None, destroyed: false }
    }
}

/// What must finish before a stream counts as idle.
fn outstanding(stream: Handle) -> Result<Vec<Mark>> {
    let mut streams = Streams::lock();
    let stream = streams.resolve(stream)?;
    if let Some((capture, _)) = streams.capture_of(stream) {
        capture.spoil(Error::STREAM_CAPTURE_UNSUPPORTED)?;
    }
    let mut marks = vec![streams.get(stream).queue.end()];
    if streams.get(stream).kind == Kind::Legacy {
        marks.extend(streams.implicit_dependencies(stream)?);
    }
    Ok(marks)
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamCreate(stream: Out<Handle>, flags: c_uint) -> Result {
    let gpu = context::current()?;
    require(flags <= 1)?;
    let handle = new_handle();
    let kind = if flags == 0 { Kind::Blocking } else { Kind::NonBlocking };
    Streams::lock().streams.insert(handle, Stream::new(gpu, kind));
    stream.set(handle)
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamDestroy_v2(stream: Handle) -> Result {
    let mut streams = Streams::lock();
    streams.live(stream)?.destroyed = true;
    if streams.capture_of(stream).is_some_and(|(capture, _)| capture.origin == stream) {
        streams.take_capture(stream);
    }
    streams.streams.retain(|_, stream| !(stream.destroyed && stream.queue.end().reached()));
    Ok(())
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamGetId(stream: Handle, id: Out<u64>) -> Result {
    // Handles are never used twice, so they serve as ids.
    id.set(Streams::lock().resolve(stream)? as u64)
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamQuery(stream: Handle) -> Result {
    if outstanding(stream)?.iter().all(Mark::reached) { Ok(()) } else { Err(Error::NOT_READY) }
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamSynchronize(stream: Handle) -> Result {
    let marks = outstanding(stream)?;
    capture::check_mode()?;
    marks.iter().for_each(Mark::wait);
    Ok(())
}
