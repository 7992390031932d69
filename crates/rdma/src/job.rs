//! Work for a NIC, described so that any rail can do it, and cut into requests as there is room for them.

use oxccl_transport::Key;

use crate::place::Place;
use crate::verbs::Request;
use crate::verbs::abi::{Part, READ, WRITE};

pub struct Job {
    pub purpose: Purpose,
    /// With none, the job is a flush: it reads a byte of each of the target's segments.
    pub source: Option<Place>,
    pub target: Place,
    /// Never 0.
    pub len: usize,
}

/// What a job is a part of.
#[derive(Clone, Copy, Debug)]
pub enum Purpose {
    /// The bytes of a put from `offset` on, and the slots that they pass through at either end.
    Put { key: Key, offset: usize, own_slot: Option<u8>, peer_slot: Option<u8> },
    /// A copy from our staging buffer to an offer in GPU memory.
    Copy { key: Key, slot: u8 },
    /// Making an offer's bytes visible to the GPU.
    Flush { key: Key },
}

/// The places of a lane's two ports among their owners', which select the keys.
#[derive(Clone, Copy, Debug)]
pub struct Ends {
    pub own: usize,
    pub peer: usize,
}

impl Job {
    /// The request for the bytes from `offset` to the next boundary at either end, and how many those are. Reads go to
    /// `sink`.
    pub fn request(&self, offset: usize, ends: Ends, sink: &Place) -> (Request, usize) {
        let (remote_address, remote, room) = self.target.locate(offset);
        let len = room.min(self.len - offset);
        let Some(source) = &self.source else { return (read_byte(&self.target, offset + len - 1, ends, sink), len) };
        let (address, span, available) = source.locate(offset);
        let len = len.min(available);
        let local = Part { address, len: len as u32, lkey: span.lkeys[ends.own] };
        (Request { opcode: WRITE, local, remote_address, rkey: remote.rkeys[ends.peer], immediate: 0 }, len)
    }
}

/// A read is answered only once the NIC's earlier writes have reached the memory that it reads.
pub fn read_byte(from: &Place, offset: usize, ends: Ends, sink: &Place) -> Request {
    let (remote_address, remote, _) = from.locate(offset);
    let local = Part { address: sink.address, len: 1, lkey: sink.spans[0].lkeys[ends.own] };
    Request { opcode: READ, local, remote_address, rkey: remote.rkeys[ends.peer], immediate: 0 }
}
