//! Events: a point in a stream, or in a capture.

use std::collections::BTreeMap;
use std::ffi::c_uint;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Instant;

use crate::abi::{Error, Handle, Out, Result, lock, new_handle, require};
use crate::capture::Branch;
use crate::context;
use crate::device::Gpu;
use crate::queue::Mark;
use crate::stream::Streams;

const DISABLE_TIMING: c_uint = 2;

struct Event {
    gpu: Gpu,
    timed: bool,
    record: Option<Record>,
}

#[derive(Clone)]
enum Record {
    Issued { mark: Mark, time: Arc<OnceLock<Instant>> },
    Captured(Branch),
}

static EVENTS: Mutex<BTreeMap<Handle, Event>> = Mutex::new(BTreeMap::new());

#[unsafe(no_mangle)]
extern "C" fn cuEventCreate(event: Out<Handle>, flags: c_uint) -> Result {
    let (gpu, handle) = (context::current()?, new_handle());
    lock(&EVENTS).insert(handle, Event { gpu, timed: flags & DISABLE_TIMING == 0, record: None });
    event.set(handle)
}

#[unsafe(no_mangle)]
extern "C" fn cuEventDestroy_v2(event: Handle) -> Result {
    lock(&EVENTS).remove(&event).map(drop).ok_or(Error::INVALID_HANDLE)
}

#[unsafe(no_mangle)]
extern "C" fn cuEventRecord(event: Handle, stream: Handle) -> Result {
    let mut events = lock(&EVENTS);
    let mut streams = Streams::lock();
    let stream = streams.resolve(stream)?;
    let gpu = streams.get(stream).gpu;
    let event = events.get_mut(&event).filter(|event| event.gpu == gpu).ok_or(Error::INVALID_HANDLE)?;
    event.record = if let Some((capture, branch)) = streams.capture_of(stream) {
        capture.check()?;
        Some(Record::Captured(branch.clone()))
    } else {
        let time = Arc::new(OnceLock::new());
        let stamp = time.clone();
        let mark = streams.submit(stream, Arc::new(move || _ = stamp.set(Instant::now())))?;
        mark.map(|mark| Record::Issued { mark, time })
    };
    Ok(())
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamWaitEvent(stream: Handle, event: Handle, flags: c_uint) -> Result {
    require(flags == 0)?;
    let record = lock(&EVENTS).get(&event).ok_or(Error::INVALID_HANDLE)?.record.clone();
    let mut streams = Streams::lock();
    let stream = streams.resolve(stream)?;
    match record {
        None => Ok(()),
        Some(Record::Captured(branch)) => streams.join(stream, &branch),
        Some(Record::Issued { mark, .. }) => match streams.capture_of(stream) {
            Some((capture, _)) => capture.spoil(Error::STREAM_CAPTURE_ISOLATION),
            None => streams.submit(stream, mark.into_work()).map(drop),
        },
    }
}

#[unsafe(no_mangle)]
extern "C" fn cuEventQuery(event: Handle) -> Result {
    match &lock(&EVENTS).get(&event).ok_or(Error::INVALID_HANDLE)?.record {
        Some(Record::Issued { mark, .. }) if !mark.reached() => Err(Error::NOT_READY),
        Some(Record::Captured(_)) => Err(Error::CAPTURED_EVENT),
        _ => Ok(()),
    }
}

#[unsafe(no_mangle)]
extern "C" fn cuEventElapsedTime(milliseconds: Out<f32>, start: Handle, end: Handle) -> Result {
    let events = lock(&EVENTS);
    let time = |event| match events.get(&event).filter(|event| event.timed).and_then(|event| event.record.as_ref()) {
        Some(Record::Issued { time, .. }) => time.get().copied().ok_or(Error::NOT_READY),
        Some(Record::Captured(_)) => Err(Error::CAPTURED_EVENT),
        None => Err(Error::INVALID_HANDLE),
    };
    let (start, end) = (time(start)?, time(end)?);
    // One of the two differences saturates at zero.
    milliseconds.set(((end - start).as_secs_f32() - (start - end).as_secs_f32()) * 1e3)
}
