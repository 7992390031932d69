//! Stream capture. Work is recorded in issue order, which respects every dependency and serialises the branches.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::ffi::c_int;

use crate::abi::{Error, Handle, Out, Result, new_handle, require};
use crate::queue::Work;
use crate::stream::{Kind, Streams};
use crate::{context, graph};

const MODE_GLOBAL: c_int = 0;
const MODE_THREAD_LOCAL: c_int = 1;
const MODE_RELAXED: c_int = 2;

thread_local! {
    static MODE: Cell<c_int> = const { Cell::new(MODE_GLOBAL) };
}

pub struct Capture {
    pub origin: Handle,
    thread: Handle,
    mode: c_int,
    spoiled: bool,
    work: Vec<Work>,
    latest: Clock,
}

/// The place of a stream, or of an event, in a capture.
#[derive(Clone)]
pub struct Branch {
    pub capture: Handle,
    follows: Clock,
}

/// For each stream, the number of a piece of its work. All branches are joined when the origin follows the latest.
type Clock = BTreeMap<Handle, usize>;

impl Capture {
    pub fn append(&mut self, stream: Handle, branch: &mut Branch, work: Work) -> Result {
        self.check()?;
        branch.follows.insert(stream, self.work.len());
        self.latest.insert(stream, self.work.len());
        self.work.push(work);
        Ok(())
    }

    pub fn check(&self) -> Result {
        if self.spoiled { Err(Error::STREAM_CAPTURE_INVALIDATED) } else { Ok(()) }
    }

    /// Fails with `error` now, and makes the rest of the capture fail too.
    pub fn spoil(&mut self, error: Error) -> Result {
        self.spoiled = true;
        Err(error)
    }
}

impl Streams {
    /// Makes a stream follow a captured event, drawing it into the capture if need be.
    pub fn join(&mut self, stream: Handle, event: &Branch) -> Result {
        self.captures.get(&event.capture).ok_or(Error::CAPTURED_EVENT)?.check()?;
        let stream = self.get(stream);
        let error = if stream.kind == Kind::Legacy {
            Error::STREAM_CAPTURE_IMPLICIT
        } else {
            let branch = stream.branch.get_or_insert_with(|| event.clone());
            if branch.capture == event.capture {
                for (&other, &number) in &event.follows {
                    branch.follows.entry(other).and_modify(|own| *own = number.max(*own)).or_insert(number);
                }
                return Ok(());
            }
            Error::STREAM_CAPTURE_MERGE
        };
        self.captures.get_mut(&event.capture).expect("it was just found").spoil(error)
    }

    /// Ends a capturing stream's capture on all its streams. Also says whether that stream follows all the work.
    pub fn take_capture(&mut self, stream: Handle) -> (Capture, bool) {
        let own = self.get(stream).branch.take().expect("the stream is capturing");
        for stream in self.all() {
            stream.branch.take_if(|branch| branch.capture == own.capture);
        }
        let capture = self.captures.remove(&own.capture).expect("branches end with their capture");
        let joined = own.follows == capture.latest;
        (capture, joined)
    }
}

/// Guards a call that a graph would not replay, such as an allocation. Captures forbid these unless they, or the
/// calling thread, are relaxed.
pub fn check_mode() -> Result {
    let (mode, thread) = (MODE.get(), context::this_thread());
    let mut result = Ok(());
    for capture in Streams::lock().captures.values_mut() {
        let laxer = mode.max(capture.mode);
        if laxer == MODE_GLOBAL || (laxer == MODE_THREAD_LOCAL && capture.thread == thread) {
            result = capture.spoil(Error::STREAM_CAPTURE_UNSUPPORTED);
        }
    }
    result
}

#[unsafe(no_mangle)]
extern "C" fn cuThreadExchangeStreamCaptureMode(mode: Option<&mut c_int>) -> Result {
    let mode = mode.filter(|mode| (MODE_GLOBAL..=MODE_RELAXED).contains(mode)).ok_or(Error::INVALID_VALUE)?;
    *mode = MODE.replace(*mode);
    Ok(())
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamBeginCapture_v2(stream: Handle, mode: c_int) -> Result {
    require((MODE_GLOBAL..=MODE_RELAXED).contains(&mode))?;
    let mut streams = Streams::lock();
    let origin = streams.resolve(stream)?;
    let stream = streams.get(origin);
    if stream.kind == Kind::Legacy {
        return Err(Error::STREAM_CAPTURE_UNSUPPORTED);
    }
    if stream.branch.is_some() {
        return Err(Error::ILLEGAL_STATE);
    }
    let (id, thread) = (new_handle(), context::this_thread());
    stream.branch = Some(Branch { capture: id, follows: Clock::new() });
    let capture = Capture { origin, thread, mode, spoiled: false, work: Vec::new(), latest: Clock::new() };
    streams.captures.insert(id, capture);
    Ok(())
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamEndCapture(stream: Handle, graph: Out<Handle>) -> Result {
    let ended = end(stream).map(graph::create);
    graph.offer(ended.unwrap_or(0));
    ended.map(drop)
}

fn end(stream: Handle) -> Result<Vec<Work>> {
    let mut streams = Streams::lock();
    let stream = streams.resolve(stream)?;
    let (capture, _) = streams.capture_of(stream).ok_or(Error::ILLEGAL_STATE)?;
    if capture.origin != stream {
        capture.spoil(Error::STREAM_CAPTURE_UNMATCHED)?;
    }
    if capture.mode != MODE_RELAXED && capture.thread != context::this_thread() {
        capture.spoil(Error::STREAM_CAPTURE_WRONG_THREAD)?;
    }
    let (capture, joined) = streams.take_capture(stream);
    capture.check()?;
    if joined { Ok(capture.work) } else { Err(Error::STREAM_CAPTURE_UNJOINED) }
}

/// There are no nodes to name, so the graph is null and the dependencies are empty.
#[unsafe(no_mangle)]
extern "C" fn cuStreamGetCaptureInfo_v2(
    stream: Handle,
    status: Out<c_int>,
    id: Out<u64>,
    graph: Out<Handle>,
    dependencies: Out<*const Handle>,
    dependency_count: Out<usize>,
) -> Result {
    const NONE: c_int = 0;
    const ACTIVE: c_int = 1;
    const INVALIDATED: c_int = 2;

    let mut streams = Streams::lock();
    let stream = streams.resolve(stream)?;
    let Some((capture, branch)) = streams.capture_of(stream) else { return status.set(NONE) };
    id.offer(branch.capture as u64);
    graph.offer(0);
    dependencies.offer(std::ptr::null());
    dependency_count.offer(0);
    status.set(if capture.spoiled { INVALIDATED } else { ACTIVE })
}
