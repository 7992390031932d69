//! Each thread's open group, and the ways into it.

use std::cell::{Cell, RefCell};
use std::ffi::c_uint;
use std::mem::ManuallyDrop;
use std::slice;

use oxccl::{Error, Result};
use oxccl_core::error;

use crate::entry::Entry;
use crate::export::export;
use crate::guard;
use crate::handle::Handle;
use crate::job::Job;
use crate::layout::SimInfo;
use crate::status::Progress;
use crate::target::Target;
use crate::versioned::{Versioned, field};
use crate::work::{Phase, Work};

const SIM_INFO_MAGIC: c_uint = 0x7468_5283;

#[derive(Default)]
struct OpenGroup {
    depth: usize,
    /// The first member to be refused, which cancels all the others.
    refusal: Option<Error>,
    work: Work,
}

thread_local! {
    // Without a destructor it stays usable while the thread exits, which is when C++ programs end their communicators.
    static OPEN: RefCell<ManuallyDrop<Option<Box<OpenGroup>>>> = const { RefCell::new(ManuallyDrop::new(None)) };
    // The last group to have ended, which is empty. With its memory, a group of small messages allocates nothing.
    static SPARE: Cell<Option<Box<OpenGroup>>> = const { Cell::new(None) };
}

export! {
    fn ncclGroupStart() -> Result<()> {
        let empty = || SPARE.try_with(Cell::take).ok().flatten().unwrap_or_default();
        OPEN.with_borrow_mut(|open| open.get_or_insert_with(empty).depth += 1);
        Ok(())
    }

    fn ncclGroupEnd() -> Result<Progress> {
        let Some(mut group) = leave()? else { return Ok(Progress::Done) };
        let outcome = group.work.run();
        _ = SPARE.try_with(|spare| spare.set(Some(group)));
        outcome
    }

    fn ncclGroupSimulateEnd(simInfo: *mut SimInfo) -> Result<()> {
        // SAFETY: the caller's promise.
        let info =
            member(|| unsafe { Versioned::new("simInfo", simInfo, SIM_INFO_MAGIC, "NCCL_SIM_INFO_INITIALIZER") });
        // The caller takes its group to be over. Left open, that would swallow all the thread's later calls.
        let (group, info) = (leave()?, info?);
        if let Some(OpenGroup { work, .. }) = group.as_deref() {
            let (estimatedTime, microseconds) = (field!(SimInfo, estimatedTime), work.estimate().as_secs_f32() * 1e6);
            // SAFETY: the caller's promise.
            unsafe { info.set(estimatedTime, microseconds) };
        }
        Ok(())
    }
}

/// Lets `make` make calls that move data, now or when this thread's group ends.
#[inline]
pub fn issue(comm: Handle, make: impl FnOnce(&Entry, Target) -> Result<()>) -> Result<()> {
    if is_open() {
        return member(|| defer(|work| work.add_calls(comm, make)));
    }
    let entry = comm.hold()?;
    guard::contain(slice::from_ref(&entry), || make(&entry, Target::Now(entry.ready()?)))
}

/// Has the jobs that `prepare` gives done when this thread's group ends. With no group they are one of their own, which
/// `end` ends.
pub fn schedule<T: Default, Jobs: IntoIterator<Item = Job>>(
    phase: Phase,
    end: fn(&mut Work) -> Result<T>,
    prepare: impl FnOnce() -> Result<Jobs>,
) -> Result<T> {
    member(|| {
        let jobs = prepare()?;
        let add = |work: &mut Work| jobs.into_iter().try_for_each(|job| work.add_job(phase, job));
        if is_open() {
            return defer(add).map(|()| T::default());
        }
        let mut work = Work::default();
        add(&mut work).and_then(|()| end(&mut work))
    })
}

/// Runs the body of a call that a group would defer. If it fails, so will the open group, if there is one.
#[inline]
pub fn member<T>(body: impl FnOnce() -> Result<T>) -> Result<T> {
    guard::contain(&[], body).inspect_err(|error| {
        OPEN.with_borrow_mut(|open| {
            if let Some(group) = open.as_mut() {
                group.refusal.get_or_insert_with(|| error.clone());
            }
        });
    })
}

#[inline]
fn is_open() -> bool {
    OPEN.with_borrow(|open| open.is_some())
}

#[inline]
fn defer(add: impl FnOnce(&mut Work) -> Result<()>) -> Result<()> {
    OPEN.with_borrow_mut(|open| add(&mut open.as_mut().expect("a group is open").work))
}

/// Ends one level of nesting. The outermost gives the group, or the refusal that has cancelled it.
#[inline(always)]
fn leave() -> Result<Option<Box<OpenGroup>>> {
    let ended = OPEN.with_borrow_mut(|open| {
        let group = open.as_mut().ok_or_else(|| error!(InvalidUsage, "ncclGroupEnd has no ncclGroupStart to end"))?;
        group.depth -= 1;
        Ok(open.take_if(|group| group.depth == 0))
    })?;
    ended.map(|mut group| group.refusal.take().map_or(Ok(group), Err)).transpose()
}
