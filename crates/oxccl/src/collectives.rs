//! The safe, typed collectives, on slices and on device buffers.

use oxccl_core::Collective::{AllGather, AllReduce, Broadcast, Reduce, ReduceScatter};
use oxccl_core::{Call, Collective, Element, ReduceOp, Result, ensure};
use oxccl_gpu::{DeviceBuffer, Stream};
use oxccl_node::{Pace, block_on};

use crate::{Communicator, Device};

/// A communicator's collectives on device buffers, from [`Communicator::on`].
///
/// The calls return once they are queued. Wait with [`Communicator::synchronize`] before reading a result.
#[derive(Clone, Copy, Debug)]
pub struct OnStream<'a> {
    comm: &'a Communicator,
    stream: &'a Stream,
}

/// A borrowed buffer of either kind.
#[derive(Clone, Copy)]
struct Span<T> {
    start: *mut T,
    len: usize,
}

impl<T: Element> Span<T> {
    const NONE: Self = Self { start: std::ptr::null_mut(), len: 0 };

    /// The part that `comm`'s rank owns, of a buffer that has one for every rank.
    fn own_part(self, collective: Collective, comm: &Communicator) -> Result<Self> {
        let (whole, size) = (self.len, comm.size());
        ensure!(whole % size == 0, InvalidArgument, "{collective}: data has {whole} elements, for {size} ranks");
        Ok(Self { start: self.start.wrapping_add(whole / size * comm.rank()), len: whole / size })
    }
}

/// The call that uses all of `send` and `recv`, if this rank uses them.
fn call<T: Element>(
    comm: &Communicator,
    collective: Collective,
    root: usize,
    send: Span<T>,
    recv: Span<T>,
) -> Result<Call> {
    let (rank, size) = (comm.rank(), comm.size());
    let count = if matches!(collective, ReduceScatter | Broadcast) { recv.len } else { send.len };
    let call = Call::new(collective, send.start.cast(), recv.start.cast(), count, T::TYPE).with_root(root);
    for (name, span, bytes) in
        [("send", send, call.send_bytes(rank, size)), ("recv", recv, call.recv_bytes(rank, size))]
    {
        let (len, needed) = (span.len, bytes / size_of::<T>());
        let is_unused = collective.has_root() && rank != root && needed == 0;
        ensure!(len == needed || is_unused, InvalidArgument, "{collective}: {name} has {len} elements, not {needed}");
    }
    Ok(call)
}

/// The collectives of one kind of buffer. The type needs `comm`, `input`, `output` and `submit_borrowed`.
macro_rules! collectives {
    ($buffer:ty) => {
        /// Gives every rank the reduction of all ranks' `send`. `recv` has the same length.
        pub fn all_reduce<T: Element>(&self, send: &$buffer, recv: &mut $buffer, op: ReduceOp) -> Result<()> {
            self.submit_borrowed(call(self.comm(), AllReduce, 0, self.input(send)?, self.output(recv)?)?.with_op(op))
        }

        /// Replaces `data` on every rank with the reduction of all ranks' `data`.
        pub fn all_reduce_in_place<T: Element>(&self, data: &mut $buffer, op: ReduceOp) -> Result<()> {
            let data = self.output(data)?;
            self.submit_borrowed(call(self.comm(), AllReduce, 0, data, data)?.with_op(op))
        }

        /// Gives rank r the r-th part of the reduction of all ranks' `send`, which has one `recv` for each rank.
        pub fn reduce_scatter<T: Element>(&self, send: &$buffer, recv: &mut $buffer, op: ReduceOp) -> Result<()> {
            let call = call(self.comm(), ReduceScatter, 0, self.input(send)?, self.output(recv)?)?;
            self.submit_borrowed(call.with_op(op))
        }

        /// Replaces the r-th part of rank r's `data` with the reduction of that part of all ranks' `data`.
        pub fn reduce_scatter_in_place<T: Element>(&self, data: &mut $buffer, op: ReduceOp) -> Result<()> {
            let data = self.output(data)?;
            let own = data.own_part(ReduceScatter, self.comm())?;
            self.submit_borrowed(call(self.comm(), ReduceScatter, 0, data, own)?.with_op(op))
        }

        /// Gives every rank all ranks' `send`, in rank order.
        pub fn all_gather<T: Element>(&self, send: &$buffer, recv: &mut $buffer) -> Result<()> {
            self.submit_borrowed(call(self.comm(), AllGather, 0, self.input(send)?, self.output(recv)?)?)
        }

        /// Copies the r-th part of rank r's `data` to the same place on every rank.
        pub fn all_gather_in_place<T: Element>(&self, data: &mut $buffer) -> Result<()> {
            let data = self.output(data)?;
            self.submit_borrowed(call(self.comm(), AllGather, 0, data.own_part(AllGather, self.comm())?, data)?)
        }

        /// Replaces `data` on every rank with that of `root`.
        pub fn broadcast<T: Element>(&self, data: &mut $buffer, root: usize) -> Result<()> {
            let data = self.output(data)?;
            self.submit_borrowed(call(self.comm(), Broadcast, root, data, data)?)
        }

        /// Gives `root` the reduction of all ranks' `send`. The other ranks need no `recv`, and theirs stays as it is.
        pub fn reduce<T: Element>(
            &self,
            send: &$buffer,
            recv: Option<&mut $buffer>,
            op: ReduceOp,
            root: usize,
        ) -> Result<()> {
            let recv = recv.map_or(Ok(Span::NONE), |recv| self.output(recv))?;
            self.submit_borrowed(call(self.comm(), Reduce, root, self.input(send)?, recv)?.with_op(op))
        }

        /// Replaces `data` on `root` with the reduction of all ranks' `data`.
        pub fn reduce_in_place<T: Element>(&self, data: &mut $buffer, op: ReduceOp, root: usize) -> Result<()> {
            let data = self.output(data)?;
            self.submit_borrowed(call(self.comm(), Reduce, root, data, data)?.with_op(op))
        }
    };
}

impl Communicator {
    collectives!([T]);

    /// Returns once every rank has called it.
    pub fn barrier(&self) -> Result<()> {
        self.submit_borrowed(Call::barrier())
    }

    /// The collectives on device buffers, queued on `stream`.
    pub fn on<'a>(&'a self, stream: &'a Stream) -> OnStream<'a> {
        OnStream { comm: self, stream }
    }

    fn comm(&self) -> &Self {
        self
    }

    fn input<T>(&self, slice: &[T]) -> Result<Span<T>> {
        Ok(Span { start: slice.as_ptr().cast_mut(), len: slice.len() })
    }

    fn output<T>(&self, slice: &mut [T]) -> Result<Span<T>> {
        Ok(Span { start: slice.as_mut_ptr(), len: slice.len() })
    }

    #[inline]
    fn submit_borrowed(&self, call: Call) -> Result<()> {
        // A slice may be pinned memory, which would be queued on, and outlive its borrow.
        let checked = self.check_call(&call)?.blocking();
        // SAFETY: `call` has the slices' own lengths, they are borrowed until this returns, and then it has finished.
        block_on(unsafe { self.run(&checked, Pace::Block) })
    }
}

impl OnStream<'_> {
    collectives!(DeviceBuffer<T>);

    /// Holds the stream until every rank's stream has reached its barrier.
    pub fn barrier(&self) -> Result<()> {
        self.submit_borrowed(Call::barrier())
    }

    fn comm(&self) -> &Communicator {
        self.comm
    }

    fn input<T: Element>(&self, buffer: &DeviceBuffer<T>) -> Result<Span<T>> {
        let (gpu, device) = (buffer.gpu(), self.comm.device());
        ensure!(device == Device::Gpu(gpu), InvalidArgument, "a buffer is on {gpu:?}, and the rank on {device:?}");
        Ok(Span { start: buffer.as_ptr(), len: buffer.len() })
    }

    fn output<T: Element>(&self, buffer: &mut DeviceBuffer<T>) -> Result<Span<T>> {
        self.input(buffer)
    }

    fn submit_borrowed(&self, call: Call) -> Result<()> {
        let (gpu, device) = (self.stream.gpu(), self.comm.device());
        ensure!(device == Device::Gpu(gpu), InvalidArgument, "stream is on {gpu:?}, and the rank on {device:?}");
        // SAFETY: `call` has the buffers' own lengths, and dropping a buffer waits for the GPU. Other streams may race
        // on them, but the host only ever sees copies, in which any bits are valid elements.
        unsafe { self.comm.submit(&call.with_stream(self.stream.as_raw())) }
    }
}
