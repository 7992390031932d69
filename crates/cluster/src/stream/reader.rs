//! Cutting one stream into frames, and leading bodies to their targets.

use std::io::IoSliceMut;
use std::ops::Range;
use std::slice;

use oxccl_core::{Result, ensure};
use oxccl_transport::{Key, Memory};

use super::Pipe;
use super::frame::{HEADER_BYTES, Header, NOTE};

pub struct Reader {
    buffer: Box<[u8]>,
    unread: Range<usize>,
    /// What is left to fill of the body that is coming.
    body: Option<(Key, Memory)>,
}

pub enum Arrival<'a> {
    /// With its bytes, if it is a note.
    Frame(Header, &'a [u8]),
    Body(Key),
}

impl Reader {
    pub fn new(note_limit: usize) -> Self {
        Self { buffer: vec![0; HEADER_BYTES + note_limit].into(), unread: 0..0, body: None }
    }

    /// The bytes that follow the last frame go to `target`.
    ///
    /// # Safety
    /// That is host memory, which stays valid until its body has arrived or the reader is dropped.
    pub unsafe fn expect_body(&mut self, key: Key, target: Memory) {
        self.body = Some((key, target));
    }

    /// Reads once, after [`Self::next`] has given all that there was. Returns whether anything came.
    pub fn fill(&mut self, pipe: &mut impl Pipe) -> bool {
        self.buffer.copy_within(self.unread.clone(), 0);
        let kept = self.unread.len();
        let Some((_, rest)) = &mut self.body else {
            self.unread = 0..kept + pipe.read(&mut [IoSliceMut::new(&mut self.buffer[kept..])]);
            return self.unread.len() > kept;
        };
        // SAFETY: see `expect_body`. It is not empty, or `next` would have reported it.
        let target = unsafe { slice::from_raw_parts_mut(rest.at(0), rest.len) };
        // Another body may follow, which should not pass through the buffer.
        let came = pipe.read(&mut [IoSliceMut::new(target), IoSliceMut::new(&mut self.buffer[..HEADER_BYTES])]);
        let filled = came.min(rest.len);
        (*rest, self.unread) = (rest.part(filled, rest.len - filled), 0..came - filled);
        came > 0
    }

    pub fn next(&mut self) -> Result<Option<Arrival<'_>>> {
        let unread = &self.buffer[self.unread.clone()];
        if let Some((_, rest)) = &mut self.body {
            let here = unread.len().min(rest.len);
            if here > 0 {
                // SAFETY: see `expect_body`, and the buffer is ours.
                unsafe { unread.as_ptr().copy_to_nonoverlapping(rest.at(0), here) };
            }
            (*rest, self.unread.start) = (rest.part(here, rest.len - here), self.unread.start + here);
            return Ok(self.body.take_if(|(_, rest)| rest.len == 0).map(|(key, _)| Arrival::Body(key)));
        }
        let Some((header, after)) = unread.split_at_checked(HEADER_BYTES) else { return Ok(None) };
        let header: Header = bytemuck::pod_read_unaligned(header);
        let len = if header.kind == NOTE { header.len } else { 0 };
        ensure!(len <= (self.buffer.len() - HEADER_BYTES) as u64, Remote, "the peer sent a note of {len} bytes");
        let Some(bytes) = after.get(..len as usize) else { return Ok(None) };
        self.unread.start += HEADER_BYTES + bytes.len();
        Ok(Some(Arrival::Frame(header, bytes)))
    }
}
