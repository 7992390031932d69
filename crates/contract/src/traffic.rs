//! The memory of some puts in one direction, and what it must come to hold.

use std::slice;

use oxccl_transport::{Key, Memory};

use crate::{End, Random};

/// Sources and targets at any alignment, with a few bytes between each two that nothing may change. It is declared
/// before the channels that use it, and so outlives them.
pub struct Traffic {
    pub messages: Vec<Message>,
    pub sources: Vec<u8>,
    pub targets: Vec<u8>,
    /// The targets and the bytes around them, once everything has landed.
    expected: Vec<u8>,
}

pub struct Message {
    pub key: Key,
    pub source: Memory,
    pub target: Memory,
    /// Where the target is among the targets.
    offset: usize,
}

impl Traffic {
    pub fn new(random: &mut Random, lens: &[usize], key: impl Fn(u64) -> Key) -> Self {
        const MAX_GAP: usize = 64;
        let total = lens.iter().sum::<usize>() + MAX_GAP * (lens.len() + 1);
        let (mut sources, mut targets) = (random.bytes(total), random.bytes(total));
        let mut expected = targets.clone();
        let (mut from, mut to, mut messages) = (0, 0, Vec::new());
        for (index, &len) in lens.iter().enumerate() {
            (from, to) = (from + MAX_GAP - random.up_to(MAX_GAP - 1), to + MAX_GAP - random.up_to(MAX_GAP - 1));
            expected[to..to + len].copy_from_slice(&sources[from..from + len]);
            // The address of empty memory means nothing.
            let place = |all: &mut Vec<u8>, offset| match len {
                0 => Memory::host(std::ptr::null(), 0),
                _ => Memory::host(all.as_mut_ptr().wrapping_add(offset), len),
            };
            let (source, target) = (place(&mut sources, from), place(&mut targets, to));
            messages.push(Message { key: key(index as u64), source, target, offset: to });
            (from, to) = (from + len, to + len);
        }
        Self { messages, sources, targets, expected }
    }

    /// Spoils a source that its channel has done with.
    pub fn reuse(&self, message: &Message) {
        if message.source.len > 0 {
            // SAFETY: it lies in `self.sources`, and nothing else uses it now.
            unsafe { message.source.at(0).write_bytes(SPOILED, message.source.len) };
        }
    }

    /// Checks a target that has landed.
    pub fn check(&self, message: &Message) {
        let Message { key, target, offset, .. } = *message;
        if target.len > 0 {
            // SAFETY: it lies in `self.targets`, and nothing writes it now.
            let found = unsafe { slice::from_raw_parts(target.at(0), target.len) };
            assert_eq!(first_difference(found, &self.expected[offset..][..target.len]), None, "in {key:?}, {target:?}");
        }
    }

    /// Checks every target, and the bytes around it.
    pub fn check_all(&self) {
        self.messages.iter().for_each(|message| self.check(message));
        assert_eq!(first_difference(&self.targets, &self.expected), None, "a byte between the targets has changed");
    }
}

impl Message {
    pub fn put(&self, end: &mut End) {
        // SAFETY: the traffic outlives the channel, and the source is left alone until it is reusable.
        unsafe { end.channel.put(self.key, self.source) }.unwrap();
    }

    pub fn offer(&self, end: &mut End) {
        // SAFETY: the traffic outlives the channel, and only the channel writes the target.
        unsafe { end.channel.offer(self.key, self.target) }.unwrap();
    }
}

/// What a source holds once it has been reused.
pub const SPOILED: u8 = 0xdd;

pub fn first_difference(found: &[u8], expected: &[u8]) -> Option<usize> {
    (found != expected).then(|| found.iter().zip(expected).take_while(|(a, b)| a == b).count())
}
