//! The frames that wait to go into one stream.

use std::collections::VecDeque;
use std::io::IoSlice;
use std::slice;

use oxccl_transport::{Key, Memory, Sink};

use super::Pipe;
use super::frame::Header;

/// Entries in one write.
const BATCH: usize = 4;

#[derive(Default)]
pub struct Writer {
    queue: VecDeque<Entry>,
    /// Of the first entry.
    written: usize,
    spare: Vec<u8>,
}

/// Frames of our own, and then the body of the last, which stays where the caller has it.
struct Entry {
    frames: Vec<u8>,
    body: Option<(Key, Memory)>,
}

impl Entry {
    fn body(&self) -> &[u8] {
        match self.body {
            // SAFETY: the caller of `push_body` vouches for it until it is reported as reusable.
            Some((_, source)) if source.len > 0 => unsafe { slice::from_raw_parts(source.at(0), source.len) },
            _ => &[],
        }
    }
}

impl Writer {
    pub fn is_empty(&self) -> bool {
        self.queue.is_empty()
    }

    pub fn push(&mut self, header: Header, parts: &[&[u8]]) {
        // An entry that is partly written takes no more, so that its buffer is freed in the end.
        let is_begun = self.queue.len() == 1 && self.written > 0;
        if is_begun || self.queue.back().is_none_or(|last| last.body.is_some()) {
            self.queue.push_back(Entry { frames: std::mem::take(&mut self.spare), body: None });
        }
        let frames = &mut self.queue.back_mut().expect("there is an entry now").frames;
        frames.extend_from_slice(bytemuck::bytes_of(&header));
        parts.iter().for_each(|part| frames.extend_from_slice(part));
    }

    /// # Safety
    /// `source` is host memory, and stays valid until it is reported as reusable or the writer is dropped.
    pub unsafe fn push_body(&mut self, header: Header, source: Memory) {
        self.push(header, &[]);
        self.queue.back_mut().expect("it has the header").body = Some((header.key(), source));
    }

    /// Writes once. Returns whether anything went.
    pub fn flush(&mut self, pipe: &mut impl Pipe, sink: &mut dyn Sink) -> bool {
        if self.queue.is_empty() {
            return false;
        }
        let (mut slices, mut count) = ([IoSlice::new(&[]); 2 * BATCH], 0);
        for part in self.queue.iter().take(BATCH).flat_map(|entry| [&entry.frames[..], entry.body()]) {
            (slices[count], count) = (IoSlice::new(part), count + 1);
        }
        let mut slices = &mut slices[..count];
        IoSlice::advance_slices(&mut slices, self.written);
        let taken = pipe.write(slices);
        self.written += taken;
        while let Some(len) = self.queue.front().map(|first| first.frames.len() + first.body().len())
            && len <= self.written
        {
            let Entry { mut frames, body } = self.queue.pop_front().expect("it was just seen");
            frames.clear();
            (self.written, self.spare) = (self.written - len, frames);
            body.inspect(|(key, _)| sink.reusable(*key));
        }
        taken > 0
    }
}
