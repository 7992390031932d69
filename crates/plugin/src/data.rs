//! A data connection, which moves puts in pieces, in the order in which they were started.
//!
//! Registered memory is used where it lies. Other memory goes through the slots of a buffer, a piece to a slot.

use std::collections::VecDeque;
use std::sync::Arc;

use oxccl_core::{Direction, Result, ensure, error, log};
use oxccl_transport::{Key, Memory};

use crate::abi::Opaque;
use crate::buffer::Buffer;
use crate::connection::{Connection, Pinned, Request};
use crate::control::MAX_BODY_BYTES;
use crate::layout::Layout;
use crate::registry::{Registered, Registry, Span};

/// Pieces under way, each of which has one request at a time. Every version allows as many.
const DEPTH: usize = 8;
const SLOT_BYTES: usize = 256 << 10;

/// Sends or receives, by its connection's direction. After an error it is only dropped.
pub struct Mover {
    /// First, to be closed before the memory below is let go.
    connection: Connection,
    staging: Option<(Buffer, Opaque)>,
    /// In order, each with the peer's layout. All the pieces of the first `cut_up` have been started, and `offset`
    /// bytes of the next.
    messages: VecDeque<(Key, Place, Layout)>,
    cut_up: usize,
    offset: usize,
    /// Oldest first. The first `flushing` have been received, and their requests are now for flushes.
    pieces: VecDeque<Piece>,
    flushing: usize,
    started: usize,
    /// The next piece is in its slot already, but the plugin has not taken it.
    is_staged: bool,
}

/// This end's memory for a put.
pub struct Place {
    pub memory: Memory,
    pub layout: Layout,
    /// Without a region, it is staged.
    pins: Option<(Arc<Registered>, Vec<Span>)>,
}

struct Piece {
    request: Option<Request>,
    /// What the plugin was given.
    pinned: Pinned,
    /// Where a staged receive belongs.
    copy_to: Option<Memory>,
    is_last: bool,
}

impl Mover {
    pub fn new(connection: Connection) -> Self {
        let (messages, pieces) = (VecDeque::new(), VecDeque::new());
        Self {
            connection,
            staging: None,
            messages,
            cut_up: 0,
            offset: 0,
            pieces,
            flushing: 0,
            started: 0,
            is_staged: false,
        }
    }

    /// Decides how `memory` is to be moved.
    pub fn place(&self, memory: Memory, registry: &Registry) -> Result<Place> {
        let Memory { len, is_on_device, .. } = memory;
        let is_copied_anyway = len == 0 || (len <= MAX_BODY_BYTES && !is_on_device);
        let region = if is_copied_anyway { None } else { registry.find(memory) };
        let pins = match region.map(|region| region.pin(&self.connection, memory).map(|spans| (region, spans))) {
            Some(Ok(pins)) => Some(pins),
            Some(Err(error)) if is_on_device => return Err(error),
            None if is_on_device && len > 0 => return Err(error!(Internal, "{memory:?} is not registered")),
            Some(Err(error)) => {
                log!(Reg, "NET/Plugin: {len} bytes are staged, since {error}");
                None
            }
            None => None,
        };
        let max_piece = self.connection.max_send_bytes().min(if pins.is_some() { usize::MAX } else { SLOT_BYTES });
        let cuts = pins.iter().flat_map(|(_, spans)| spans).map(|span| span.end).filter(|&end| end < len).collect();
        Ok(Place { memory, layout: Layout { len, is_on_device, max_piece, cuts }, pins })
    }

    /// Adds a message that is not empty, and is as long as the peer's.
    pub fn push(&mut self, key: Key, place: Place, peer: Layout) {
        self.messages.push_back((key, place, peer));
    }

    pub fn is_idle(&self) -> bool {
        self.messages.is_empty()
    }

    /// Reports each message that ends. Returns whether anything happened.
    pub fn advance(&mut self, mut ended: impl FnMut(Key)) -> Result<bool> {
        let mut has_worked = false;
        while self.pieces.len() < DEPTH && self.start_piece()? {
            has_worked = true;
        }
        while self.end_transfer()? {
            has_worked = true;
        }
        while self.flushing > 0 && self.test(0)?.is_some() {
            (self.flushing, has_worked) = (self.flushing - 1, true);
            if self.pieces.pop_front().is_some_and(|piece| piece.is_last) {
                self.cut_up -= 1;
                // The region is let go before the owner hears, and may free it.
                let (key, ..) = self.messages.pop_front().expect("a piece has its message");
                ended(key);
            }
        }
        Ok(has_worked)
    }

    fn start_piece(&mut self) -> Result<bool> {
        let Some((_, place, peer)) = self.messages.get(self.cut_up) else { return Ok(false) };
        let end = place.layout.piece_end(self.offset).min(peer.piece_end(self.offset));
        let (memory, is_last) = (place.memory.part(self.offset, end - self.offset), end == place.memory.len);
        let span = place.pins.as_ref().map(|(_, spans)| spans[spans.partition_point(|span| span.end <= self.offset)]);
        let pinned = span.map_or_else(|| self.stage(memory), |span| Ok(Pinned { memory, handle: span.handle }))?;
        // SAFETY: the message holds its region, and the layouts and `DEPTH` keep to the plugin's limits.
        let Some(request) = (unsafe { self.connection.start(pinned) })? else { return Ok(false) };
        let copy_to = (span.is_none() && self.is_receiver()).then_some(memory);
        self.pieces.push_back(Piece { request: Some(request), pinned, copy_to, is_last });
        (self.started, self.is_staged) = (self.started + 1, false);
        (self.cut_up, self.offset) = if is_last { (self.cut_up + 1, 0) } else { (self.cut_up, end) };
        Ok(true)
    }

    /// The slot that stands in for `memory`.
    fn stage(&mut self, memory: Memory) -> Result<Pinned> {
        let is_due = !self.is_receiver() && !self.is_staged;
        let (buffer, handle) = match &mut self.staging {
            Some(staging) => staging,
            none => {
                let buffer = Buffer::new(DEPTH, SLOT_BYTES)?;
                // SAFETY: the order of the fields has the connection dropped first.
                let handle = unsafe { buffer.pin(&self.connection) }?;
                none.insert((buffer, handle))
            }
        };
        let slot = buffer.slot(self.started, memory.len);
        if is_due {
            // SAFETY: the source is host memory that is valid until the put ends, and the slot's last piece has ended.
            unsafe { slot.at(0).copy_from_nonoverlapping(memory.at(0), memory.len) };
            self.is_staged = true;
        }
        Ok(Pinned { memory: slot, handle: *handle })
    }

    /// If the oldest send or receive has ended, puts its bytes in place or starts their flush. A piece lies within one
    /// segment, so every segment that a put touches is flushed.
    fn end_transfer(&mut self) -> Result<bool> {
        if self.flushing == self.pieces.len() {
            return Ok(false);
        }
        let Some(received) = self.test(self.flushing)? else { return Ok(false) };
        let is_receiver = self.is_receiver();
        let piece = &mut self.pieces[self.flushing];
        let Memory { len, is_on_device, .. } = piece.pinned.memory;
        ensure!(!is_receiver || received == len, Remote, "{received} bytes came of a piece of {len}");
        if let Some(target) = piece.copy_to {
            // SAFETY: the target is host memory that is valid until it has landed, and the slot's receive has ended.
            unsafe { target.at(0).copy_from_nonoverlapping(piece.pinned.memory.at(0), len) };
        }
        piece.request = None;
        if is_receiver && is_on_device {
            // SAFETY: it takes the place of the receive's request, on the same memory.
            piece.request = unsafe { self.connection.flush(piece.pinned) }?;
        }
        self.flushing += 1;
        Ok(true)
    }

    fn test(&self, piece: usize) -> Result<Option<usize>> {
        // SAFETY: the callers replace or remove a request that has ended.
        self.pieces[piece].request.map_or(Ok(Some(0)), |request| unsafe { self.connection.test(request) })
    }

    fn is_receiver(&self) -> bool {
        self.connection.direction() == Direction::Recv
    }
}
