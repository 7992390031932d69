//! Sends and receives: getting those that are made together onto one stream, and onto memory that the GPU can reach.

use oxccl_core::{Direction, Result, StreamHandle, Transfer, ensure};
use oxccl_node::Pace;

use crate::driver::table::Address;
use crate::order::Queue;
use crate::pageable::StandIn;
use crate::{Event, GpuEngine};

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

impl GpuEngine {
    /// Queues all of `transfers` together, and waits for them if any blocks. If `aside`, their streams go on without
    /// them until the result is finished. The future must be polled to its end.
    ///
    /// # Safety
    /// They have passed [`Transfer::validate`] and [`Transfer::validate_together`]. The buffer of one that blocks is
    /// host memory, and kernels can reach the others'. Buffers and streams live until the transfers are done.
    pub async unsafe fn transfer(
        &mut self,
        transfers: &[Transfer],
        aside: bool,
        pace: Pace<'_>,
    ) -> Result<Option<Rejoin>> {
        let (gpu, blocks) = (self.gpu, transfers.iter().any(|transfer| transfer.blocks));
        let mut streams: Vec<_> = transfers.iter().filter(|it| !it.blocks).map(|it| it.stream).collect();
        streams.sort_unstable();
        streams.dedup();
        // SAFETY: the caller's promise, and the other streams are ours.
        unsafe {
            if let ([stream], false) = (&streams[..], aside || blocks) {
                return self.queue_transfers(transfers, *stream, pace).await.map(|()| None);
            }
            let captures = streams.iter().map(|&stream| Ok(matches!(Queue::of(gpu, stream)?, Queue::Capture(_))));
            let captures = captures.chain(blocks.then_some(Ok(false))).collect::<Result<Vec<_>>>()?;
            let agree = captures.iter().all(|is_captured| *is_captured == captures[0]);
            ensure!(agree, InvalidUsage, "of the sends and receives in a group, all must be captured or none");
            let own = if captures[0] { &self.resources().captured_stream } else { &self.resources().stream }.as_raw();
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
            self.finish(stream, pace).await?;
            for (transfer, stand_in) in stand_ins.iter().filter(|(it, _)| it.direction == Direction::Recv) {
                gpu.copy(transfer.buffer as Address, stand_in.address, transfer.bytes(), stream)?;
            }
            self.finish(stream, pace).await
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
        let (gpu, rank) = (self.gpu, self.roster.rank());
        let mut remote: Vec<_> = transfers.iter().filter(|transfer| transfer.peer != rank).collect();
        // SAFETY: the caller's promise.
        unsafe {
            let (context, queue) = (gpu.enter()?, Queue::of(gpu, stream)?);
            self.order.before_call(queue, stream)?;
            for (send, recv) in Transfer::to_self(transfers, rank) {
                gpu.copy(recv.buffer as Address, send.buffer as Address, send.bytes(), stream)?;
            }
            drop(context);
            match (&self.switchboard, queue) {
                _ if remote.is_empty() => {}
                (Some(switchboard), Queue::Eager(_)) => switchboard.transfer(self, &remote, stream, pace).await?,
                _ => return self.launch_transfers(&mut remote, queue, stream),
            }
            let _context = gpu.enter()?;
            self.order.after_copies(queue, stream)
        }
    }
}
