//! Sends and receives: getting those that are made together onto one stream, and onto memory that the GPU can reach.

use oxccl_core::{Direction, MAX_LOCAL_RANKS, Result, StreamHandle, Transfer, ensure};
use oxccl_node::Pace;

use crate::driver::table::Address;
use crate::kernels::Kernel;
use crate::layout::{Launch, MAX_MESSAGES, TRANSFERS_SHAPE};
use crate::order::Queue;
use crate::pageable::StandIn;
use crate::resources::Side;
use crate::{Event, Gpu, GpuEngine};

/// Transfers that run beside their streams, which do not yet wait for them.
#[derive(Debug)]
#[must_use]
pub struct Rejoin {
    done: Event,
    streams: Vec<StreamHandle>,
}

impl Rejoin {
    /// Makes the streams wait.
    ///
    /// # Safety
    /// They are still alive.
    pub unsafe fn finish(self) -> Result<()> {
        // SAFETY: the caller's promise.
        self.streams.iter().try_for_each(|&stream| unsafe { self.done.precede_raw(stream) })
    }
}

/// The streams that order any of `transfers`, once each.
fn streams_of(transfers: &[Transfer]) -> Vec<StreamHandle> {
    let mut streams: Vec<_> = transfers.iter().filter(|it| !it.blocks).map(|it| it.stream).collect();
    streams.sort_unstable();
    streams.dedup();
    streams
}

impl Gpu {
    /// Refuses transfers that cannot be made together.
    ///
    /// # Safety
    /// Their streams are alive.
    #[doc(hidden)]
    pub unsafe fn check_transfers(self, transfers: &[Transfer]) -> Result<()> {
        let count = transfers.len();
        ensure!(
            count <= MAX_MESSAGES,
            InvalidUsage,
            "a group has {count} sends and receives, and can have {MAX_MESSAGES}"
        );
        let (streams, blocks) = (streams_of(transfers), transfers.iter().any(|transfer| transfer.blocks));
        if streams.len() + usize::from(blocks) > 1 {
            // SAFETY: the caller's promise.
            let captured = streams.iter().map(|&stream| unsafe { self.is_captured(stream) }.map(usize::from));
            let captured = captured.sum::<Result<usize>>()?;
            let agree = captured == 0 || captured == streams.len() && !blocks;
            ensure!(agree, InvalidUsage, "of the sends and receives in a group, all must be captured or none");
        }
        Ok(())
    }

    /// # Safety
    /// `stream` is alive.
    unsafe fn is_captured(self, stream: StreamHandle) -> Result<bool> {
        // SAFETY: the caller's promise.
        unsafe { Queue::of(self, stream) }.map(|queue| matches!(queue, Queue::Capture(_)))
    }
}

impl GpuEngine {
    /// Queues all of `transfers` together, and waits for them if any blocks. If `aside`, their streams go on without
    /// them until the result is finished. The future must be polled to its end.
    ///
    /// # Safety
    /// They have passed [`Transfer::validate`], [`Transfer::validate_together`] and [`Gpu::check_transfers`]. The
    /// buffer of one that blocks is host memory, and kernels can reach the others'. Buffers and streams live until the
    /// transfers are done.
    pub async unsafe fn transfer(
        &mut self,
        transfers: &[Transfer],
        aside: bool,
        pace: Pace<'_>,
    ) -> Result<Option<Rejoin>> {
        let (gpu, blocks) = (self.gpu, transfers.iter().any(|transfer| transfer.blocks));
        let streams = streams_of(transfers);
        self.roster.lookout().transfers(transfers);
        // SAFETY: the caller's promise, and the other streams are ours.
        unsafe {
            if let ([stream], false) = (&streams[..], aside || blocks) {
                return self.queue_transfers(transfers, *stream, pace).await.map(|()| None);
            }
            let is_captured = !blocks && gpu.is_captured(streams[0])?;
            let own = self.resources().side_stream(if is_captured { Side::Captured } else { Side::Eager })?;
            streams.iter().try_for_each(|&stream| Event::at_end_of(gpu, stream)?.precede_raw(own))?;
            match blocks {
                true => self.transfer_to_end(transfers, own, pace).await?,
                false => self.queue_transfers(transfers, own, pace).await?,
            }
            let rejoin = Rejoin { done: Event::at_end_of(gpu, own)?, streams };
            if aside { Ok(Some(rejoin)) } else { rejoin.finish().map(|()| None) }
        }
    }

    /// # Safety
    /// As for [`Self::transfer`], and `stream` is ours.
    async unsafe fn transfer_to_end(
        &mut self,
        transfers: &[Transfer],
        stream: StreamHandle,
        pace: Pace<'_>,
    ) -> Result<()> {
        let (gpu, mut on_device, mut stand_ins) = (self.gpu, transfers.to_vec(), Vec::new());
        // SAFETY: the caller's promise. The stand-ins have the buffers' sizes, and outlive the work on the stream.
        unsafe {
            // Copies of pageable memory wait for the stream in the driver, where no failure can end the wait.
            self.finish(stream, pace).await?;
            for transfer in on_device.iter_mut().filter(|transfer| transfer.blocks && transfer.count > 0) {
                let stand_in = match transfer.direction {
                    Direction::Send => StandIn::copy_of(gpu, transfer.buffer, transfer.bytes(), stream)?,
                    Direction::Recv => StandIn::new(gpu, transfer.bytes(), stream)?,
                };
                let original = *transfer;
                transfer.buffer = stand_in.address as *mut u8;
                stand_ins.push((original, stand_in));
            }
            self.queue_transfers(&on_device, stream, pace).await?;
            let _following = self.roster.lookout().follow();
            self.finish(stream, pace).await?;
            for (transfer, stand_in) in stand_ins.iter().filter(|(it, _)| it.direction == Direction::Recv) {
                gpu.copy(transfer.buffer as Address, stand_in.address, transfer.bytes(), stream)?;
            }
            // Pinned memory is copied later, and even after a failure. Nothing on this stream can hold that up.
            gpu.drain(stream, pace, || Ok(())).await
        }
    }

    /// # Safety
    /// As for [`Self::transfer`], with every buffer within the kernels' reach, and ready when `stream` gets there.
    async unsafe fn queue_transfers(
        &mut self,
        transfers: &[Transfer],
        stream: StreamHandle,
        pace: Pace<'_>,
    ) -> Result<()> {
        let (gpu, rank) = (self.gpu, self.roster.number());
        // SAFETY: the caller's promise, and the side stream is ours.
        unsafe {
            let (context, queue) = (gpu.enter()?, Queue::of(gpu, stream)?);
            self.order.before_call(queue, stream)?;
            for (send, recv) in Transfer::to_self(transfers, rank) {
                gpu.copy(recv.buffer as Address, send.buffer as Address, send.bytes(), stream)?;
            }
            let (mut near, mut ringed, mut relayed) = (Vec::new(), Vec::new(), Vec::new());
            for mut transfer in transfers.iter().copied().filter(|transfer| transfer.peer != rank) {
                let Some(peer) = self.roster.find(transfer.peer) else {
                    relayed.push(transfer);
                    continue;
                };
                transfer.peer = peer;
                if self.uses_switchboard(peer, queue) { near.push(transfer) } else { ringed.push(transfer) }
            }
            let mut launch = self.other_call(TRANSFERS_SHAPE, queue);
            let (has_far, far) = (!ringed.is_empty() || !relayed.is_empty(), (&mut ringed[..], relayed));
            if near.is_empty() && has_far {
                self.launch_transfers(far, launch, (queue, stream))?;
                return self.order.after_call(queue, stream);
            }
            let mut rings_stream = None;
            if has_far {
                let side = self.resources().side_stream(Side::Rings)?;
                Event::at_end_of(gpu, stream)?.precede_raw(side)?;
                self.launch_transfers(far, Launch { ticket: 0, ..launch }, (queue, side))?;
                rings_stream = Some(side);
            }
            drop(context);
            let matched =
                if near.is_empty() { Ok(()) } else { self.switchboard.transfer(self, &near, stream, pace).await };
            // Only now, since whatever waits for the rings' kernel may hold up a sibling's copies in a hardware queue.
            rings_stream.map_or(Ok(()), |side| Event::at_end_of(gpu, side)?.precede_raw(stream)).and(matched)?;

            let _context = gpu.enter()?;
            let senders = near.iter().filter(|transfer| transfer.direction == Direction::Recv);
            launch.count = senders.fold(0, |bits, transfer| bits | 1 << transfer.peer);
            if launch.count == 0 {
                return self.order.after_copies(queue, stream);
            }
            self.kernels.launch(Kernel::Confirm, (1, MAX_LOCAL_RANKS), &launch, stream)?;
            self.order.after_call(queue, stream)
        }
    }
}
