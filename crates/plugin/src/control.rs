//! The control connections, which carry frames of records.
//!
//! The receiver keeps [`STANDING_RECEIVES`] posted, so that so many frames reach it while nobody polls there. If one
//! connection cannot hold as many requests, frames take several *lanes* in turn.

use std::collections::VecDeque;
use std::io::Read;
use std::slice;

use bytemuck::{Pod, Zeroable};
use oxccl_core::{Result, ensure, error};
use oxccl_transport::Key;

use crate::abi::Opaque;
use crate::buffer::Buffer;
use crate::connection::{Connection, Pinned, Request};

pub const MAX_BODY_BYTES: usize = FRAME_BYTES - size_of::<Header>();
/// Room for 16 KiB and the headers, in whole multiples of 128 bytes.
pub const FRAME_BYTES: usize = (16 << 10) + 128;
pub const STANDING_RECEIVES: usize = 32;
/// Every version allows as many on one connection.
const SENDS: usize = 8;

/// What a record's body is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// The note.
    Note,
    /// The target's layout.
    Offer,
    /// A whole put.
    Put,
    /// The source's layout. The put is next on the data connection.
    Start,
    /// Nothing. It is the first record, and ends set-up.
    Greeting,
    /// Nothing. It has a frame to itself, and is sent once for each standing receive when the channel has been dropped.
    Farewell,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Header {
    key: [u64; 2],
    kind: u32,
    body_bytes: u32,
}

/// The connections of one direction, and their frames.
struct Lanes {
    /// Before the buffer, to be closed first.
    lanes: Vec<(Connection, Opaque)>,
    frames: Buffer,
    /// Oldest first.
    requests: VecDeque<Request>,
    ended: usize,
}

impl Lanes {
    fn new(connections: Vec<Connection>, frames: usize) -> Result<Self> {
        let frames = Buffer::new(frames, FRAME_BYTES)?;
        let mut this = Self { lanes: Vec::new(), frames, requests: VecDeque::new(), ended: 0 };
        for connection in connections {
            // SAFETY: the order of the fields has the connection dropped first.
            let handle = unsafe { this.frames.pin(&connection) }?;
            this.lanes.push((connection, handle));
        }
        Ok(this)
    }

    fn started(&self) -> usize {
        self.ended + self.requests.len()
    }

    /// Starts on the next frame, which is free, if the plugin can.
    fn start(&mut self, len: usize) -> Result<bool> {
        let (connection, handle) = &self.lanes[self.started() % self.lanes.len()];
        // SAFETY: the frames stay pinned, and there are lanes enough for a request on each of them.
        let request =
            unsafe { connection.start(Pinned { memory: self.frames.slot(self.started(), len), handle: *handle }) }?;
        self.requests.extend(request);
        Ok(request.is_some())
    }

    /// If the oldest request has ended, how many bytes it has received.
    fn end(&mut self) -> Result<Option<usize>> {
        let Some(&request) = self.requests.front() else { return Ok(None) };
        // SAFETY: it was started on this lane, is removed once it ends, and after a failure nothing here is called.
        let len = unsafe { self.lanes[self.ended % self.lanes.len()].0.test(request) }?;
        if len.is_some() {
            self.requests.pop_front();
            self.ended += 1;
        }
        Ok(len)
    }
}

/// Sends records. After an error it is only dropped.
pub struct Writer {
    lanes: Lanes,
    /// The records that are in no frame yet, and their lengths.
    queue: VecDeque<u8>,
    queued: VecDeque<usize>,
    /// The length of the next frame, which the plugin has not taken yet.
    filled: usize,
    farewells: usize,
}

impl Writer {
    pub fn new(connections: Vec<Connection>) -> Result<Self> {
        let lanes = Lanes::new(connections, SENDS)?;
        Ok(Self { lanes, queue: VecDeque::new(), queued: VecDeque::new(), filled: 0, farewells: 0 })
    }

    pub fn push(&mut self, kind: Kind, key: Key, parts: &[&[u8]]) {
        let body_bytes: usize = parts.iter().map(|part| part.len()).sum();
        assert!(body_bytes <= MAX_BODY_BYTES);
        let header = Header { key: [key.0, key.1], kind: kind as u32, body_bytes: body_bytes as u32 };
        self.queue.extend(bytemuck::bytes_of(&header));
        parts.iter().for_each(|part| self.queue.extend(*part));
        self.queued.push_back(size_of::<Header>() + body_bytes);
    }

    /// Forgets what is queued, and ends every receive that the peer has posted or has yet to.
    pub fn say_farewell(&mut self) {
        (self.queue, self.queued, self.filled) = Default::default();
        self.farewells = STANDING_RECEIVES;
    }

    /// Whether the plugin has finished with everything.
    pub fn is_idle(&self) -> bool {
        self.lanes.requests.is_empty() && self.queued.is_empty() && self.filled == 0 && self.farewells == 0
    }

    pub fn advance(&mut self) -> Result<bool> {
        let mut has_worked = self.send()?;
        while self.lanes.end()?.is_some() {
            has_worked = true;
            self.send()?;
        }
        Ok(has_worked)
    }

    fn send(&mut self) -> Result<bool> {
        let mut has_sent = false;
        while self.lanes.requests.len() < SENDS {
            if self.filled == 0 && self.farewells > 0 {
                self.farewells -= 1;
                self.push(Kind::Farewell, Key(0, 0), &[]);
            }
            let slot = self.lanes.frames.slot(self.lanes.started(), FRAME_BYTES);
            // SAFETY: the last send from this slot has ended.
            let frame = unsafe { slice::from_raw_parts_mut(slot.at(0), slot.len) };
            while let Some(room) = self.queued.front().and_then(|len| frame.get_mut(self.filled..self.filled + len)) {
                self.queue.read_exact(room).expect("the queue holds its records");
                self.filled += room.len();
                self.queued.pop_front();
            }
            if self.filled == 0 || !self.lanes.start(self.filled)? {
                break;
            }
            (self.filled, has_sent) = (0, true);
        }
        Ok(has_sent)
    }
}

/// Receives frames. After an error it is only dropped.
pub struct Reader {
    lanes: Lanes,
    /// How many frames came before the first farewell.
    last: Option<usize>,
}

/// The records of one frame.
pub struct Frame<'a>(pub &'a [u8]);

impl Reader {
    pub fn new(connections: Vec<Connection>) -> Result<Self> {
        Ok(Self { lanes: Lanes::new(connections, STANDING_RECEIVES)?, last: None })
    }

    /// Whether every receive that should be posted is.
    pub fn is_ready(&self) -> bool {
        self.lanes.started() == self.last.unwrap_or(self.lanes.ended) + STANDING_RECEIVES
    }

    /// Whether the peer has dropped its end.
    pub fn has_heard_farewell(&self) -> bool {
        self.last.is_some()
    }

    /// Whether the farewells have ended every receive.
    pub fn is_idle(&self) -> bool {
        self.is_ready() && self.lanes.requests.is_empty()
    }

    /// Posts receives. Returns whether it did.
    pub fn post(&mut self) -> Result<bool> {
        let earlier = self.lanes.started();
        while !self.is_ready() && self.lanes.start(FRAME_BYTES)? {}
        Ok(self.lanes.started() > earlier)
    }

    /// The next frame, whose slot is posted again by the next call of this or [`Self::post`].
    pub fn receive(&mut self) -> Result<Option<Frame<'_>>> {
        self.post()?;
        let turn = self.lanes.ended;
        let Some(len) = self.lanes.end()? else { return Ok(None) };
        ensure!(len <= FRAME_BYTES, System, "the network plugin says that it put {len} bytes into {FRAME_BYTES}");
        // SAFETY: its receive has ended, so nothing writes it while `self` is borrowed.
        let bytes = unsafe { slice::from_raw_parts(self.lanes.frames.slot(turn, len).at(0), len) };
        if matches!(Frame(bytes).next_record(), Ok(Some((Kind::Farewell, ..)))) {
            self.last.get_or_insert(turn);
        }
        Ok(Some(Frame(bytes)))
    }
}

impl<'a> Frame<'a> {
    pub fn next_record(&mut self) -> Result<Option<(Kind, Key, &'a [u8])>> {
        const KINDS: [Kind; 6] = [Kind::Note, Kind::Offer, Kind::Put, Kind::Start, Kind::Greeting, Kind::Farewell];
        if self.0.is_empty() {
            return Ok(None);
        }
        let record = self.0.split_at_checked(size_of::<Header>()).and_then(|(header, rest)| {
            let Header { key, kind, body_bytes } = bytemuck::pod_read_unaligned(header);
            let (body, rest) = rest.split_at_checked(body_bytes as usize)?;
            self.0 = rest;
            Some((*KINDS.get(kind as usize)?, Key(key[0], key[1]), body))
        });
        record.map(Some).ok_or_else(|| error!(Remote, "the peer's frame is garbled"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_garbled_frame_is_refused() {
        let frame = |kind, body_bytes| [bytemuck::bytes_of(&Header { key: [1, 2], kind, body_bytes }), b"abc"].concat();
        assert_eq!(Frame(&frame(2, 3)).next_record().unwrap(), Some((Kind::Put, Key(1, 2), &b"abc"[..])));
        for bytes in [&frame(6, 3), &frame(0, 4), &frame(0, u32::MAX), &frame(0, 0)[..23]] {
            assert!(Frame(bytes).next_record().is_err());
        }
    }
}
