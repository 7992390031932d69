//! Each thread's open group.

use std::cell::RefCell;
use std::mem::ManuallyDrop;
use std::{ptr, slice};

use oxccl::raw::{Call, Group};
use oxccl::{Communicator, Error, Result};
use oxccl_core::error;

use crate::export::export;
use crate::guard;
use crate::handle::{Handle, Held};
use crate::join::{self, Join};

#[derive(Default)]
struct OpenGroup {
    depth: usize,
    /// The first member to be refused, which cancels all the others.
    refusal: Option<Error>,
    work: Work,
}

thread_local! {
    // Without a destructor it stays usable while the thread exits, which is when C++ programs end their communicators.
    static OPEN: RefCell<ManuallyDrop<Option<OpenGroup>>> = const { RefCell::new(ManuallyDrop::new(None)) };
}

export! {
    fn ncclGroupStart() -> Result<()> {
        OPEN.with_borrow_mut(|open| open.get_or_insert_default().depth += 1);
        Ok(())
    }

    fn ncclGroupEnd() -> Result<()> {
        match leave()? {
            Some(OpenGroup { refusal: Some(error), .. }) => Err(error),
            Some(OpenGroup { work, .. }) => work.run(),
            None => Ok(()),
        }
    }
}

#[inline]
pub fn is_open() -> bool {
    OPEN.with_borrow(|open| open.is_some())
}

/// Runs the body of a call that a group would defer. If it fails, so will the open group, if there is one.
#[inline]
pub fn member(body: impl FnOnce() -> Result<()>) -> Result<()> {
    guard::contain(&[], body).inspect_err(|error| {
        OPEN.with_borrow_mut(|open| {
            if let Some(group) = open.as_mut() {
                group.refusal.get_or_insert_with(|| error.clone());
            }
        });
    })
}

/// Adds to the work of the open group.
pub fn defer(add: impl FnOnce(&mut Work) -> Result<()>) -> Result<()> {
    OPEN.with_borrow_mut(|open| add(&mut open.as_mut().expect("a group is open").work))
}

/// Ends one level of nesting, and with the outermost forgets its work.
pub fn cancel() {
    drop(leave());
}

/// Ends one level of nesting, and returns the group if that was the outermost.
fn leave() -> Result<Option<OpenGroup>> {
    OPEN.with_borrow_mut(|open| {
        let group = open.as_mut().ok_or_else(|| error!(InvalidUsage, "ncclGroupEnd has no ncclGroupStart to end"))?;
        group.depth -= 1;
        Ok(open.take_if(|group| group.depth == 0))
    })
}

/// What the outermost `ncclGroupEnd` does.
#[derive(Default)]
pub struct Work {
    joins: Vec<Join>,
    /// Borrows from `comms`, so it comes first and is dropped first.
    calls: Group<'static>,
    comms: Vec<Held>,
    flushes: Vec<Held>,
}

impl Work {
    pub fn add_joins(&mut self, joins: Vec<Join>) -> Result<()> {
        self.joins.extend(joins);
        Ok(())
    }

    /// # Safety
    /// As for `Communicator::submit`, with the call made when the group ends.
    pub unsafe fn add_call(&mut self, comm: Handle, call: &Call) -> Result<()> {
        let held = comm.hold()?;
        // SAFETY: a held communicator does not move, and `calls` keeps the borrow only if `comms` gets to hold it.
        let comm: &'static Communicator = unsafe { &*ptr::from_ref(&*held) };
        guard::contain(slice::from_ref(&held), || self.calls.push(comm, call))?;
        self.comms.push(held);
        Ok(())
    }

    pub fn add_flush(&mut self, comm: Handle) -> Result<()> {
        self.flushes.push(comm.hold()?);
        Ok(())
    }

    /// Does all of it, and returns the first error.
    fn run(self) -> Result<()> {
        let Self { comms, flushes, joins, calls } = self;
        let joined = join::together(joins);
        // SAFETY: the promise made to `add_call`.
        let submitted = guard::contain(&comms, || unsafe { calls.submit() });
        let flushed = guard::contain(&flushes, || flushes.iter().map(|comm| comm.flush()).fold(Ok(()), Result::and));
        joined.and(submitted).and(flushed)
    }
}
