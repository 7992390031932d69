//! Where the safe calls go: straight to a communicator or into a group, on slices or on device buffers.

use std::cell::RefCell;

use oxccl_core::{Call, Element, Put, Result, Transfer, Wait, ensure};
use oxccl_gpu::{DeviceBuffer, Residence, Stream};

use crate::submit::Checked;
use crate::{Communicator, Device, raw};

/// A communicator's calls on device buffers, from [`Communicator::on`].
///
/// The calls return once they are queued. Wait with [`Communicator::synchronize`] before reading a result.
#[derive(Clone, Copy, Debug)]
pub struct OnStream<'a> {
    pub(crate) comm: &'a Communicator,
    stream: &'a Stream,
}

/// Calls that are made together when it is run, and until then only borrow their buffers.
///
/// One thread can drive several ranks with it, sends and receives may come in any order, and on a GPU small
/// collectives share a launch.
///
/// ```
/// # use oxccl::{Communicator, Config, Device, Group};
/// let ranks = Communicator::local(2, &Config::new().device(Device::Cpu))?;
/// let (mut left, mut right) = ([0], [0]);
/// let group = Group::new();
/// group.with(&ranks[0]).recv(&mut left, 1)?;
/// group.with(&ranks[0]).send(&[10], 1)?;
/// group.with(&ranks[1]).recv(&mut right, 0)?;
/// group.with(&ranks[1]).send(&[11], 0)?;
/// group.run()?;
/// assert_eq!((left, right), ([11], [10]));
/// # Ok::<(), oxccl::Error>(())
/// ```
#[derive(Debug, Default)]
pub struct Group<'a> {
    calls: RefCell<raw::Group<'a>>,
    /// Those whose waits for signals must have ended when the group has run.
    waiters: RefCell<Vec<&'a Communicator>>,
}

/// Adds one rank's calls on slices to a [`Group`].
#[derive(Clone, Copy, Debug)]
pub struct InGroup<'g, 'a> {
    group: &'g Group<'a>,
    comm: &'a Communicator,
}

/// Adds one rank's calls on device buffers to a [`Group`].
#[derive(Clone, Copy, Debug)]
pub struct InGroupOnStream<'g, 'a> {
    group: &'g Group<'a>,
    on: OnStream<'a>,
}

impl Communicator {
    /// The calls on device buffers, queued on `stream`.
    pub fn on<'a>(&'a self, stream: &'a Stream) -> OnStream<'a> {
        OnStream { comm: self, stream }
    }
}

impl<'a> Group<'a> {
    /// An empty group.
    pub fn new() -> Self {
        Self::default()
    }

    /// For calls of `comm` on slices.
    pub fn with<'g>(&'g self, comm: &'a Communicator) -> InGroup<'g, 'a> {
        InGroup { group: self, comm }
    }

    /// For calls of `comm` on device buffers, queued on `stream`.
    pub fn on<'g>(&'g self, comm: &'a Communicator, stream: &'a Stream) -> InGroupOnStream<'g, 'a> {
        InGroupOnStream { group: self, on: comm.on(stream) }
    }

    /// Roughly how long the calls would take once every rank has come. It is a model, and makes none of them.
    pub fn estimate(&self) -> std::time::Duration {
        self.calls.borrow().estimate()
    }

    /// Makes all the calls, and returns the first error. Those on slices have then finished, and the others are queued.
    pub fn run(self) -> Result<()> {
        // SAFETY: every call came through a `Target` below, with buffers that are borrowed for `'a`.
        unsafe { self.calls.into_inner().submit()? };
        self.waiters.into_inner().into_iter().try_for_each(Communicator::flush)
    }
}

/// A borrowed buffer of either kind.
#[derive(Clone, Copy)]
pub struct Span<T> {
    pub start: *mut T,
    pub len: usize,
}

/// Takes calls whose buffers have their own lengths, and are borrowed for as long as the target needs.
///
/// A slice may be pinned memory, which would be queued on and outlive its borrow, so calls on slices are made to block.
/// Device buffers may be dropped at any time, since their memory outlasts the GPU's work. Other streams may race on
/// them, but the host only ever sees copies, in which any bits are valid elements.
pub trait Target {
    fn comm(&self) -> &Communicator;

    /// Where the buffers must be, unless they are slices.
    fn gpu(&self) -> Option<Device> {
        None
    }

    /// # Safety
    /// See the trait.
    unsafe fn take_call(&self, call: Call) -> Result<()>;

    /// # Safety
    /// See the trait.
    unsafe fn take_transfers(&self, transfers: &mut [Transfer]) -> Result<()>;

    fn take_signal(&self, signal: Put) -> Result<()>;

    fn take_wait(&self, wait: Wait) -> Result<()>;
}

pub trait Buffer<T> {
    fn input(&self, target: &impl Target) -> Result<Span<T>>;

    fn output(&mut self, target: &impl Target) -> Result<Span<T>>;
}

impl<T> Buffer<T> for [T] {
    fn input(&self, _: &impl Target) -> Result<Span<T>> {
        Ok(Span { start: self.as_ptr().cast_mut(), len: self.len() })
    }

    fn output(&mut self, _: &impl Target) -> Result<Span<T>> {
        Ok(Span { start: self.as_mut_ptr(), len: self.len() })
    }
}

impl<T: Element> Buffer<T> for DeviceBuffer<T> {
    fn input(&self, target: &impl Target) -> Result<Span<T>> {
        let (gpu, device) = (self.gpu(), target.comm().device());
        ensure!(device == Device::Gpu(gpu), InvalidArgument, "a buffer is on {gpu:?}, and the rank on {device:?}");
        Ok(Span { start: self.as_ptr(), len: self.len() })
    }

    fn output(&mut self, target: &impl Target) -> Result<Span<T>> {
        self.input(target)
    }
}

fn blocking(transfers: &mut [Transfer]) -> &[Transfer] {
    transfers.iter_mut().for_each(|transfer| transfer.blocks = true);
    transfers
}

impl Target for Communicator {
    fn comm(&self) -> &Self {
        self
    }

    #[inline]
    unsafe fn take_call(&self, call: Call) -> Result<()> {
        // SAFETY: see the trait.
        unsafe { self.check_call(&call).and_then(|_| self.submit_checked(&call, Residence::HOST)) }
    }

    #[inline]
    unsafe fn take_transfers(&self, transfers: &mut [Transfer]) -> Result<()> {
        // SAFETY: see the trait.
        unsafe { self.transfer(blocking(transfers)) }
    }

    fn take_signal(&self, signal: Put) -> Result<()> {
        // SAFETY: it has no data and no stream.
        unsafe { self.put(&signal) }
    }

    fn take_wait(&self, wait: Wait) -> Result<()> {
        // SAFETY: it has no stream.
        unsafe { self.wait(&wait) }.and_then(|()| self.flush())
    }
}

impl Target for InGroup<'_, '_> {
    fn comm(&self) -> &Communicator {
        self.comm
    }

    unsafe fn take_call(&self, call: Call) -> Result<()> {
        self.comm.check_call(&call).map(|_| {
            self.group.calls.borrow_mut().push_checked(self.comm, Checked { call, residence: Residence::HOST })
        })
    }

    unsafe fn take_transfers(&self, transfers: &mut [Transfer]) -> Result<()> {
        self.group.calls.borrow_mut().push_transfers(self.comm, blocking(transfers))
    }

    fn take_signal(&self, signal: Put) -> Result<()> {
        self.group.calls.borrow_mut().push_put(self.comm, &signal)
    }

    fn take_wait(&self, wait: Wait) -> Result<()> {
        self.group
            .calls
            .borrow_mut()
            .push_wait(self.comm, &wait)
            .map(|()| self.group.waiters.borrow_mut().push(self.comm))
    }
}

impl OnStream<'_> {
    fn raw_stream(&self) -> Result<raw::StreamHandle> {
        let (gpu, device) = (self.stream.gpu(), self.comm.device());
        ensure!(device == Device::Gpu(gpu), InvalidArgument, "stream is on {gpu:?}, and the rank on {device:?}");
        Ok(self.stream.as_raw())
    }

    fn queued<'t>(&self, transfers: &'t mut [Transfer]) -> Result<&'t [Transfer]> {
        let stream = self.raw_stream()?;
        transfers.iter_mut().for_each(|transfer| transfer.stream = stream);
        Ok(transfers)
    }
}

impl Target for OnStream<'_> {
    fn comm(&self) -> &Communicator {
        self.comm
    }

    fn gpu(&self) -> Option<Device> {
        Some(self.comm.device())
    }

    unsafe fn take_call(&self, call: Call) -> Result<()> {
        // SAFETY: see the trait.
        unsafe { self.comm.submit(&call.with_stream(self.raw_stream()?)) }
    }

    unsafe fn take_transfers(&self, transfers: &mut [Transfer]) -> Result<()> {
        // SAFETY: see the trait.
        unsafe { self.comm.transfer(self.queued(transfers)?) }
    }

    fn take_signal(&self, signal: Put) -> Result<()> {
        // SAFETY: it has no data, and the driver lets a destroyed stream finish its work.
        unsafe { self.comm.put(&signal.with_stream(self.raw_stream()?)) }
    }

    fn take_wait(&self, wait: Wait) -> Result<()> {
        // SAFETY: the driver lets a destroyed stream finish its work.
        unsafe { self.comm.wait(&wait.with_stream(self.raw_stream()?)) }
    }
}

impl Target for InGroupOnStream<'_, '_> {
    fn comm(&self) -> &Communicator {
        self.on.comm
    }

    fn gpu(&self) -> Option<Device> {
        self.on.gpu()
    }

    unsafe fn take_call(&self, call: Call) -> Result<()> {
        self.group.calls.borrow_mut().push(self.on.comm, &call.with_stream(self.on.raw_stream()?))
    }

    unsafe fn take_transfers(&self, transfers: &mut [Transfer]) -> Result<()> {
        self.group.calls.borrow_mut().push_transfers(self.on.comm, self.on.queued(transfers)?)
    }

    fn take_signal(&self, signal: Put) -> Result<()> {
        self.group.calls.borrow_mut().push_put(self.on.comm, &signal.with_stream(self.on.raw_stream()?))
    }

    fn take_wait(&self, wait: Wait) -> Result<()> {
        self.group.calls.borrow_mut().push_wait(self.on.comm, &wait.with_stream(self.on.raw_stream()?))
    }
}
