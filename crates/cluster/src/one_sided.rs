//! Windows, puts, and waits for their signals. [`mesh`](crate::mesh) has the target's side of a put.
//!
//! A small put is one note, which the target reads when it next waits. A large one is a header and a knock, upon which
//! the target's attendant offers the window's memory. So no peer holds a key to memory that it is not about to write.

use std::any::Any;
use std::sync::Arc;

use oxccl_core::{Exchange, Mapping, Put, Region, Result, SMALL_SEND_BYTES, Wait, ensure, error};
use oxccl_node::Pace;
use oxccl_transport::Memory;
use oxccl_watch::{Act, Position};

use crate::chunks::Progress;
use crate::mesh::{Home, Mesh, Purpose, PutHeader, WindowPart};
use crate::transfer::{as_slice, put_chunks};
use crate::{Chunks, Cluster, Parcel, Route, keys};

/// Once it is dropped, puts to the window in this slot are too.
struct Lease(Arc<Home>, usize);

impl Drop for Lease {
    fn drop(&mut self) {
        self.0.windows.remove(self.1);
    }
}

impl Cluster {
    /// Lets peers put to `region`, this rank's part of a window, until the result is dropped. Every rank calls this,
    /// and none puts before all have. The views are offsets, since no part is mapped.
    ///
    /// Puts to a GPU's memory become [parcels](Self::take_parcels), unless the network can write them there.
    ///
    /// # Safety
    /// The memory is valid until `keep` is dropped, which may happen on any thread.
    pub unsafe fn share_window(
        &self,
        exchange: &mut impl Exchange,
        slot: usize,
        region: &Region,
        keep: Box<dyn Any + Send + Sync>,
    ) -> Result<Mapping> {
        // SAFETY: the caller's promise.
        let (range, registration) = (region.range(), unsafe { self.register(region) });
        let memory = Memory { address: range.start, len: range.len(), is_on_device: region.is_on_device };
        let is_registered_on_device = region.is_on_device && registration.is_some();
        let parts = exchange.all_gather(&WindowPart { bytes: range.len(), is_registered_on_device })?;
        let views = parts.iter().map(|part| 0..part.bytes).collect();
        self.home.windows.add(slot, memory, parts, Box::new((registration, keep)));
        Ok(Mapping { views, owner: Box::new(Lease(self.home.clone(), slot)) })
    }

    /// Sends the put, as message 0 of `chunks`. It waits for the peer's attendant, but for no call of the peer's. The
    /// future must be polled to its end. An error fails the communicator.
    ///
    /// # Safety
    /// `put` is validated and fits its window, and each chunk is memory that nothing writes until it is finished.
    #[expect(clippy::await_holding_lock, reason = "a communicator makes one call at a time")]
    pub async unsafe fn put(&self, put: &Put, chunks: &mut impl Chunks, pace: Pace<'_>) -> Result<()> {
        let (home, peer, bytes, mut mesh) = (&self.home, put.peer, put.bytes(), self.mesh()?);
        let (mut header, mut is_small) = (PutHeader { signal: put.signal as u64, ..PutHeader::default() }, true);
        if let Some((window, offset)) = put.target.filter(|_| bytes > 0) {
            let gone = || error!(InvalidUsage, "put_signal: its window was deregistered before it ran");
            let window = home.windows.in_slot(window.slot()).ok_or_else(|| mesh.fail(gone()))?;
            (header.window, header.offset, header.bytes) = (window.serial, offset as u64, bytes as u64);
            // One peer's puts are all written by the network or all parcels, so that they keep their order.
            let is_written = window.parts[peer].is_registered_on_device;
            is_small =
                bytes <= SMALL_SEND_BYTES && !(is_written && home.directory.route(home.rank, peer) == Route::Network);
        }
        let (mut progress, mut has_header, mut copy) = (Progress::new(bytes), false, Vec::new());
        let advance = |mesh: &mut Mesh| {
            if peer == home.rank {
                // A copy, since the source may overlap the target.
                // SAFETY: the caller's promise.
                mesh.must_poll = !unsafe { collect(&mut copy, &mut progress, chunks) };
                return Ok(
                    !mesh.must_poll && mesh.link(peer)?.landing.land(header, &copy, &home.windows).map(|()| true)?
                );
            }
            if !has_header {
                if let link = mesh.link(peer)?
                    && (link.note_limit().is_none() || link.fate.is_some())
                {
                    mesh.await_peer(peer);
                    return Ok(false);
                }
                let inline = if is_small { chunks.chunk(0, 0..bytes) } else { Some(Memory::host(std::ptr::null(), 0)) };
                mesh.must_poll = inline.is_none();
                let Some(inline) = inline else { return Ok(false) };
                // SAFETY: the caller's promise.
                let parts = [bytemuck::bytes_of(&header), unsafe { as_slice(inline) }];
                if !mesh.link(peer)?.note(keys::PUT_HEADER, &parts) {
                    mesh.await_peer(peer);
                    return Ok(false);
                }
                if is_small {
                    chunks.finished(0, 0..bytes);
                    return Ok(true);
                }
                mesh.knock(peer, None);
                has_header = true;
            }
            // SAFETY: the caller's promise.
            unsafe { put_chunks(mesh, peer, &mut progress, chunks) }
        };
        mesh.drive(pace, Purpose::Other(&|| "put_signal".into()), advance).await
    }

    /// Waits for validated signals. The future must be polled to its end. An error fails the communicator.
    #[expect(clippy::await_holding_lock, reason = "a communicator makes one call at a time")]
    pub async fn wait(&self, wait: &Wait, pace: Pace<'_>) -> Result<()> {
        let (rank, Wait { peer, signal, count, .. }) = (self.home.rank, *wait);
        let advance = |mesh: &mut Mesh| {
            let link = mesh.link(peer)?;
            let (has_come, used) =
                (link.landing.take_signals(signal, count), link.counts.signals.entry(signal).or_default());
            let number = *used + u64::from(count);
            if has_come {
                *used = number;
            }
            mesh.position = Position::With(Act::Wait(signal as u8), peer, number);
            ensure!(
                has_come || peer != rank,
                InvalidUsage,
                "wait_signal: rank {rank} would wait for ever for its own signal {signal}; raise it first"
            );
            if !has_come {
                mesh.await_peer(peer);
                let end = if wait.needs_higher_ranks { self.size() } else { peer };
                for other in (peer + 1..end).filter(|&other| other != rank) {
                    if !mesh.link(other)?.landing.has_signal(signal) {
                        mesh.await_peer(other);
                    }
                }
            }
            Ok(has_come)
        };
        self.mesh()?.drive(pace, Purpose::Other(&|| format!("wait_signal for signal {signal}")), advance).await
    }

    /// What `peer` has put to this rank's GPU so far, and the caller has to write there, in this order.
    pub fn take_parcels(&self, peer: usize) -> Result<Vec<Parcel>> {
        Ok(self.mesh()?.link(peer)?.landing.take_parcels(&self.home.windows))
    }
}

/// Copies the chunks that are ready to the end of `bytes`. Returns whether all have been.
///
/// # Safety
/// As for [`Cluster::put`].
unsafe fn collect(bytes: &mut Vec<u8>, progress: &mut Progress, chunks: &mut impl Chunks) -> bool {
    while let Some(index) = progress.next() {
        let Some(source) = chunks.chunk(0, progress.range(index)) else { return false };
        // SAFETY: the caller's promise.
        bytes.extend_from_slice(unsafe { as_slice(source) });
        chunks.finished(0, progress.range(index));
        (progress.started, progress.finished) = (index + 1, index + 1);
    }
    true
}
