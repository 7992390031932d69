//! How CPU ranks reach each other's windows: by stores on one host, and else by puts.
//!
//! Each exchange borrows one of the communicator's signals. On one host a rank raises it once for each peer and call.
//! Every put raises it too, so there the header goes first, and tells how many puts follow it.

use oxccl::raw::{Put, Wait};
use oxccl::{Communicator, HostBuffer};
use oxccl_core::{DataType, Result, Window};

use crate::exchange::fault::{self, explain, pair};
use crate::exchange::layout::{Header, Layout};

/// An offset in a half, a number of bytes, and what writes them.
pub type Part<'a> = (usize, usize, &'a dyn Fn(*mut u8));

pub struct Post {
    layout: Layout,
    window: Window,
    signal: usize,
    /// The address of each rank's window, or 0 where it takes a put.
    windows: Vec<usize>,
    /// The calls that have been begun.
    number: u64,
    staging: Vec<u64>,
    _memory: HostBuffer<u8>,
}

impl Post {
    /// Every rank calls this.
    pub fn open(comm: &Communicator, layout: Layout) -> Result<Self> {
        // The others would wait for ever for a rank that has no memory.
        let mut memory = HostBuffer::<u8>::zeroed(2 * layout.half_bytes as usize).map_err(|error| comm.fail(error))?;
        let signal = comm.borrow_signal()?;
        let window = comm.register_window(&memory).inspect_err(|_| comm.return_signal(signal))?;
        let (is_shared, own) = (comm.lsa_size()? == comm.size(), memory.as_mut_ptr().expose_provenance());
        let address = |rank| match rank {
            _ if rank == comm.rank() => Ok(own),
            _ if is_shared => comm.lsa_address(window, 0, rank),
            _ => Ok(0),
        };
        let windows = (0..comm.size()).map(address).collect::<Result<_>>()?;
        Ok(Self { layout, window, signal, windows, number: 0, staging: Vec::new(), _memory: memory })
    }

    /// Unless it `is_idle`, signals are left over, which another exchange would take for its own.
    pub fn close(&self, comm: &Communicator, is_idle: bool) -> Result<()> {
        if is_idle {
            comm.return_signal(self.signal);
        }
        comm.deregister_window(self.window)
    }

    pub fn number(&self) -> u64 {
        self.number
    }

    pub fn begin(&mut self) {
        self.number += 1;
    }

    /// Every rank, with this one last. Ranks start with different peers, which spreads the load.
    pub fn turns(&self) -> impl Iterator<Item = usize> + use<> {
        let (rank, size) = (self.layout.rank as usize, self.windows.len());
        (1..=size).map(move |turn| (rank + turn) % size)
    }

    pub fn own_half(&self) -> *const u8 {
        std::ptr::with_exposed_provenance(self.windows[self.layout.rank as usize] + self.half())
    }

    /// Sends `peer` its share of the call. Parts of no bytes are left out.
    pub fn send(&mut self, comm: &Communicator, peer: usize, header: Header, parts: &[Part]) -> Result<()> {
        let (header, half, rank) = (Header { number: self.number, ..header }, self.half(), comm.rank());
        let parts = parts.iter().filter(|part| part.1 > 0);
        if self.windows[peer] != 0 {
            let half = std::ptr::with_exposed_provenance_mut::<u8>(self.windows[peer] + half);
            parts.for_each(|(offset, _, fill)| fill(half.wrapping_add(*offset)));
            // SAFETY: a half starts with a header for each rank, and the peer is done with the last one there.
            unsafe { half.cast::<Header>().add(rank).write(header) };
            let signal = Put::signal_only(peer).with_signal(self.signal);
            // SAFETY: it has no data.
            return if peer == rank { Ok(()) } else { unsafe { comm.put_borrowed(&signal) } };
        }
        let (window, signal) = (self.window, self.signal);
        let put = |source: &[u8], offset| {
            let put = Put::new(source.as_ptr(), source.len(), DataType::U8, peer, window, half + offset);
            // SAFETY: a host's put is done with its source when it returns, and the peer is done with that half.
            unsafe { comm.put_borrowed(&put.with_signal(signal)) }
        };
        put(bytemuck::bytes_of(&header), rank * size_of::<Header>())?;
        for &(offset, bytes, fill) in parts {
            self.staging.resize(self.staging.len().max(bytes.div_ceil(size_of::<u64>())), 0);
            fill(self.staging.as_mut_ptr().cast());
            put(&bytemuck::cast_slice(&self.staging)[..bytes], offset)?;
        }
        Ok(())
    }

    /// Waits for every rank's header, checks that they agree, and waits for the number of `parts` that follow each.
    pub fn receive(&self, comm: &Communicator, parts: impl Fn(&Header) -> usize) -> Result<Vec<Header>> {
        let (rank, headers) = (comm.rank(), self.own_half().cast::<Header>());
        // SAFETY: it is read once its signal has come, and is next written two calls later.
        let header_of = |peer: usize| unsafe { headers.add(peer).read() };
        let wait = |peer, count| {
            let mut wait = Wait::new(peer, count).with_signal(self.signal);
            wait.needs_higher_ranks = true;
            // SAFETY: a host's wait has no stream.
            unsafe { comm.wait_borrowed(&wait) }
        };
        let (ours, call) = (header_of(rank), |header: Header| pair(header.form, header.routing));
        let receive = |peer| {
            if peer == rank {
                return Ok(ours);
            }
            wait(peer, 1)?;
            let theirs = header_of(peer);
            if theirs.number != self.number {
                return Err(explain(rank, [fault::GARBLED, peer as u64, 0, 0]));
            }
            if call(theirs) != call(ours) {
                let facts = [fault::DISAGREEMENT, pair(peer as u32, self.number), call(ours), call(theirs)];
                return Err(explain(rank, facts));
            }
            if self.windows[peer] == 0 && parts(&theirs) > 0 {
                wait(peer, parts(&theirs) as u32)?;
            }
            Ok(theirs)
        };
        (0..self.windows.len()).map(receive).collect()
    }

    fn half(&self) -> usize {
        (self.number % 2 * self.layout.half_bytes) as usize
    }
}
