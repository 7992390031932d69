//! Graphs: captured work, replayed as one operation.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use crate::abi::{Error, Handle, Out, Result, lock, new_handle};
use crate::context;
use crate::queue::{Mark, Work};
use crate::stream::Streams;

struct Executable {
    work: Arc<[Work]>,
    /// Launches of one executable never overlap, whatever their streams.
    last_launch: Option<Mark>,
}

static GRAPHS: Mutex<BTreeMap<Handle, Arc<[Work]>>> = Mutex::new(BTreeMap::new());
static EXECUTABLES: Mutex<BTreeMap<Handle, Executable>> = Mutex::new(BTreeMap::new());

pub fn create(work: Vec<Work>) -> Handle {
    let handle = new_handle();
    lock(&GRAPHS).insert(handle, work.into());
    handle
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphInstantiateWithFlags(executable: Out<Handle>, graph: Handle, _flags: u64) -> Result {
    context::current()?;
    let work = lock(&GRAPHS).get(&graph).ok_or(Error::INVALID_VALUE)?.clone();
    let handle = new_handle();
    lock(&EXECUTABLES).insert(handle, Executable { work, last_launch: None });
    executable.set(handle)
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphLaunch(executable: Handle, stream: Handle) -> Result {
    let mut executables = lock(&EXECUTABLES);
    let executable = executables.get_mut(&executable).ok_or(Error::INVALID_VALUE)?;
    let mut streams = Streams::lock();
    let stream = streams.resolve(stream)?;
    if let Some((capture, _)) = streams.capture_of(stream) {
        return capture.spoil(Error::STREAM_CAPTURE_UNSUPPORTED);
    }
    let (work, previous) = (executable.work.clone(), executable.last_launch.clone());
    let replay = move || {
        previous.iter().for_each(Mark::wait);
        work.iter().for_each(|work| work());
    };
    executable.last_launch = streams.submit(stream, Arc::new(replay))?;
    Ok(())
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphExecDestroy(executable: Handle) -> Result {
    lock(&EXECUTABLES).remove(&executable).map(drop).ok_or(Error::INVALID_VALUE)
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphDestroy(graph: Handle) -> Result {
    lock(&GRAPHS).remove(&graph).map(drop).ok_or(Error::INVALID_VALUE)
}
