//! The safe, typed calls, written once for every [`Target`].

use std::ops::Range;

use oxccl_core::Collective::{AllGather, AllReduce, AllToAll, Broadcast, Gather, Reduce, ReduceScatter, Scatter};
use oxccl_core::{Call, Collective, Element, Put, ReduceOp, Result, Transfer, Wait, ensure};
use oxccl_gpu::DeviceBuffer;

use crate::operator::Operator;
use crate::targets::{Buffer, Span, Target};
use crate::{Communicator, InGroup, InGroupOnStream, OnStream};

impl<T: Element> Span<T> {
    const NONE: Self = Self { start: std::ptr::null_mut(), len: 0 };

    /// The part that `comm`'s rank owns, of a buffer that has one for every rank.
    fn own_part(self, collective: Collective, comm: &Communicator) -> Result<Self> {
        let (whole, size) = (self.len, comm.size());
        ensure!(whole % size == 0, InvalidArgument, "{collective}: data has {whole} elements, for {size} ranks");
        Ok(Self { start: self.start.wrapping_add(whole / size * comm.rank()), len: whole / size })
    }

    /// One of `make`'s transfers for each rank's range.
    fn to_each(
        self,
        (name, ranges): (&str, &[Range<usize>]),
        size: usize,
        make: impl Fn(*mut u8, usize, usize) -> Transfer,
    ) -> Result<Vec<Transfer>> {
        ensure!(ranges.len() == size, InvalidArgument, "all_to_all_v: {name} has {} ranges, not {size}", ranges.len());
        let transfer = |(peer, range): (usize, &Range<usize>)| {
            let fits = range.start <= range.end && range.end <= self.len;
            ensure!(fits, InvalidArgument, "all_to_all_v: {name}[{peer}] is {range:?}, of {} elements", self.len);
            Ok(make(self.start.wrapping_add(range.start).cast(), range.len(), peer))
        };
        ranges.iter().enumerate().map(transfer).collect()
    }
}

/// Makes the call that uses all of `send` and `recv`, if this rank uses them.
#[inline]
fn collective<T: Element>(
    target: &impl Target,
    (collective, root): (Collective, usize),
    (send, recv): (Span<T>, Span<T>),
    complete: impl FnOnce(Call) -> Result<Call>,
) -> Result<()> {
    let (rank, size) = (target.comm().rank(), target.comm().size());
    let count = match collective {
        ReduceScatter | Broadcast | Scatter => recv.len,
        AllToAll => send.len / size,
        _ => send.len,
    };
    let call = Call::new(collective, send.start.cast(), recv.start.cast(), count, T::TYPE).with_root(root);
    for (name, span, bytes) in
        [("send", send, call.send_bytes(rank, size)), ("recv", recv, call.recv_bytes(rank, size))]
    {
        let (len, needed) = (span.len, bytes / size_of::<T>());
        let is_unused = collective.has_root() && rank != root && needed == 0;
        ensure!(len == needed || is_unused, InvalidArgument, "{collective}: {name} has {len} elements, not {needed}");
    }
    // SAFETY: the call has the spans' own lengths, and they are borrowed as the target needs.
    unsafe { target.take_call(complete(call)?) }
}

/// The calls of one target, on buffers that are borrowed for `$life`. A target that keeps nothing declares it anew for
/// each call.
macro_rules! calls {
    ($buffer:ty, $life:lifetime $(, for $own:lifetime)?) => {
        /// Gives every rank the reduction of all ranks' `send`. `recv` has the same length.
        pub fn all_reduce<$($own,)? T: Element>(
            &self,
            send: &$life $buffer,
            recv: &$life mut $buffer,
            op: impl Operator<$life, T>,
        ) -> Result<()> {
            collective(self, (AllReduce, 0), (send.input(self)?, recv.output(self)?), |call| op.apply(call, self.gpu()))
        }

        /// Replaces `data` on every rank with the reduction of all ranks' `data`.
        pub fn all_reduce_in_place<$($own,)? T: Element>(
            &self,
            data: &$life mut $buffer,
            op: impl Operator<$life, T>,
        ) -> Result<()> {
            let data = data.output(self)?;
            collective(self, (AllReduce, 0), (data, data), |call| op.apply(call, self.gpu()))
        }

        /// As [`Self::all_reduce`], with this rank's `bias` added to its result before that is rounded.
        pub fn all_reduce_with_bias<$($own,)? T: Element>(
            &self,
            send: &$life $buffer,
            recv: &$life mut $buffer,
            bias: &$life $buffer,
            op: ReduceOp,
        ) -> Result<()> {
            let (bias, len) = (bias.input(self)?, send.len());
            ensure!(bias.len == len, InvalidArgument, "all_reduce: bias has {} elements, not {len}", bias.len);
            let complete = |call: Call| Ok(call.with_op(op).with_bias(bias.start.cast()));
            collective(self, (AllReduce, 0), (send.input(self)?, recv.output(self)?), complete)
        }

        /// Gives rank r the r-th part of the reduction of all ranks' `send`, which has one `recv` for each rank.
        pub fn reduce_scatter<$($own,)? T: Element>(
            &self,
            send: &$life $buffer,
            recv: &$life mut $buffer,
            op: impl Operator<$life, T>,
        ) -> Result<()> {
            let spans = (send.input(self)?, recv.output(self)?);
            collective(self, (ReduceScatter, 0), spans, |call| op.apply(call, self.gpu()))
        }

        /// Replaces the r-th part of rank r's `data` with the reduction of that part of all ranks' `data`.
        pub fn reduce_scatter_in_place<$($own,)? T: Element>(
            &self,
            data: &$life mut $buffer,
            op: impl Operator<$life, T>,
        ) -> Result<()> {
            let data = data.output(self)?;
            let own = data.own_part(ReduceScatter, self.comm())?;
            collective(self, (ReduceScatter, 0), (data, own), |call| op.apply(call, self.gpu()))
        }

        /// Gives every rank all ranks' `send`, in rank order.
        pub fn all_gather<$($own,)? T: Element>(&self, send: &$life $buffer, recv: &$life mut $buffer) -> Result<()> {
            collective(self, (AllGather, 0), (send.input(self)?, recv.output(self)?), Ok)
        }

        /// Copies the r-th part of rank r's `data` to the same place on every rank.
        pub fn all_gather_in_place<$($own,)? T: Element>(&self, data: &$life mut $buffer) -> Result<()> {
            let data = data.output(self)?;
            collective(self, (AllGather, 0), (data.own_part(AllGather, self.comm())?, data), Ok)
        }

        /// Replaces `data` on every rank with that of `root`.
        pub fn broadcast<$($own,)? T: Element>(&self, data: &$life mut $buffer, root: usize) -> Result<()> {
            let data = data.output(self)?;
            collective(self, (Broadcast, root), (data, data), Ok)
        }

        /// Gives `root` the reduction of all ranks' `send`. The other ranks need no `recv`, and theirs stays as it is.
        pub fn reduce<$($own,)? T: Element>(
            &self,
            send: &$life $buffer,
            recv: Option<&$life mut $buffer>,
            op: impl Operator<$life, T>,
            root: usize,
        ) -> Result<()> {
            let recv = recv.map_or(Ok(Span::NONE), |recv| recv.output(self))?;
            collective(self, (Reduce, root), (send.input(self)?, recv), |call| op.apply(call, self.gpu()))
        }

        /// Replaces `data` on `root` with the reduction of all ranks' `data`.
        pub fn reduce_in_place<$($own,)? T: Element>(
            &self,
            data: &$life mut $buffer,
            op: impl Operator<$life, T>,
            root: usize,
        ) -> Result<()> {
            let data = data.output(self)?;
            collective(self, (Reduce, root), (data, data), |call| op.apply(call, self.gpu()))
        }

        /// Gives rank r the r-th part of every rank's `send`, in rank order. `recv` has the same length.
        pub fn all_to_all<$($own,)? T: Element>(&self, send: &$life $buffer, recv: &$life mut $buffer) -> Result<()> {
            collective(self, (AllToAll, 0), (send.input(self)?, recv.output(self)?), Ok)
        }

        /// Sends the elements `send_ranges[r]` to each rank r, and receives its own at `recv_ranges[r]`. These are
        /// sends and receives, so an empty range is a message too.
        pub fn all_to_all_v<$($own,)? T: Element>(
            &self,
            (send, send_ranges): (&$life $buffer, &[Range<usize>]),
            (recv, recv_ranges): (&$life mut $buffer, &[Range<usize>]),
        ) -> Result<()> {
            let size = self.comm().size();
            let to = |at: *mut u8, count, peer| Transfer::send(at, count, T::TYPE, peer);
            let from = |at, count, peer| Transfer::recv(at, count, T::TYPE, peer);
            let mut transfers = send.input(self)?.to_each(("send_ranges", send_ranges), size, to)?;
            transfers.extend(recv.output(self)?.to_each(("recv_ranges", recv_ranges), size, from)?);
            // SAFETY: every range lies within its buffer, and those are borrowed as the target needs.
            unsafe { self.take_transfers(&mut transfers) }
        }

        /// Gives `root` all ranks' `send`, in rank order. The other ranks need no `recv`, and theirs stays as it is.
        pub fn gather<$($own,)? T: Element>(
            &self,
            send: &$life $buffer,
            recv: Option<&$life mut $buffer>,
            root: usize,
        ) -> Result<()> {
            let recv = recv.map_or(Ok(Span::NONE), |recv| recv.output(self))?;
            collective(self, (Gather, root), (send.input(self)?, recv), Ok)
        }

        /// Gives rank r the r-th part of `root`'s `send`. The other ranks need no `send`.
        pub fn scatter<$($own,)? T: Element>(
            &self,
            send: Option<&$life $buffer>,
            recv: &$life mut $buffer,
            root: usize,
        ) -> Result<()> {
            let send = send.map_or(Ok(Span::NONE), |send| send.input(self))?;
            collective(self, (Scatter, root), (send, recv.output(self)?), Ok)
        }

        /// Nothing after it goes on until every rank has reached its own.
        pub fn barrier(&self) -> Result<()> {
            // SAFETY: it has no buffers.
            unsafe { self.take_call(Call::barrier()) }
        }

        /// Sends `data` to `peer`, whose next receive from this rank must have as many bytes. Unless it is small, it
        /// waits for that receive: ranks that send to each other need a [`Group`](crate::Group).
        pub fn send<$($own,)? T: Element>(&self, data: &$life $buffer, peer: usize) -> Result<()> {
            let data = data.input(self)?;
            // SAFETY: the transfer has the buffer's own length, and that is borrowed as the target needs.
            unsafe { self.take_transfers(&mut [Transfer::send(data.start.cast(), data.len, T::TYPE, peer)]) }
        }

        /// Fills `data` with the next message from `peer`.
        pub fn recv<$($own,)? T: Element>(&self, data: &$life mut $buffer, peer: usize) -> Result<()> {
            let data = data.output(self)?;
            // SAFETY: the transfer has the buffer's own length, and that is borrowed as the target needs.
            unsafe { self.take_transfers(&mut [Transfer::recv(data.start.cast(), data.len, T::TYPE, peer)]) }
        }

        /// Raises one of the [`SIGNALS`](crate::raw::SIGNALS) to `peer`, without waiting for it.
        pub fn signal(&self, peer: usize, signal: usize) -> Result<()> {
            let mut put = Put::signal_only(peer).with_signal(signal);
            put.is_streamless = self.gpu().is_none();
            self.take_signal(put)
        }

        /// Nothing after it goes on until `peer` has raised `signal` another `count` times.
        pub fn wait_signal(&self, peer: usize, signal: usize, count: u32) -> Result<()> {
            let mut wait = Wait::new(peer, count).with_signal(signal);
            wait.is_streamless = self.gpu().is_none();
            self.take_wait(wait)
        }
    };
}

impl Communicator {
    calls!([T], 'b, for 'b);
}

impl OnStream<'_> {
    calls!(DeviceBuffer<T>, 'b, for 'b);
}

impl<'a> InGroup<'_, 'a> {
    calls!([T], 'a);
}

impl<'a> InGroupOnStream<'_, 'a> {
    calls!(DeviceBuffer<T>, 'a);
}
