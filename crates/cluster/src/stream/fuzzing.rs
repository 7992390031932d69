//! The fuzzer's entry for the frames of a stream.

use std::io::{IoSlice, IoSliceMut, Read};

use oxccl_core::Result;
use oxccl_fuzzing::Input;
use oxccl_node::SharedMemory;
use oxccl_transport::{Channel, Key, Memory, Sink, Sleep};

use super::shared::Scratches;
use super::{Pipe, StreamChannel};

const NOTE_LIMIT: usize = 100;

/// What is reported and received does not depend on how the bytes were cut on their way.
pub fn frames(mut input: Input) {
    let (step, shares_memory) = (1 + input.below(64), input.flag());
    if let [Some(cut), Some(whole)] = [step, usize::MAX].map(|step| hear(input.0, step, shares_memory)) {
        assert_eq!(cut, whole);
    }
}

/// A channel whose peer sends `bytes`, `step` at a time, and then hangs up.
pub fn channel_hearing(bytes: &[u8], step: usize, scratches: Option<Scratches>) -> Box<dyn Channel + '_> {
    Box::new(StreamChannel::new(vec![Script { bytes, step, has_ended: false }], NOTE_LIMIT, scratches))
}

/// This end has offers and puts of a few sizes, whose keys are 0 and the size.
fn hear(bytes: &[u8], step: usize, shares_memory: bool) -> Option<(Events, [Vec<u8>; 4])> {
    let (mut targets, source, mut events) = ([0, 1, 40, 200].map(|len| vec![0; len]), [7; 200], Events::default());
    let scratches = shares_memory.then(|| Scratches { own: 0..0, peers: SharedMemory::private(4096).unwrap() });
    let mut channel = channel_hearing(bytes, step, scratches);
    for target in &mut targets {
        let (key, len) = (Key(0, target.len() as u64), target.len());
        // SAFETY: both outlive the channel.
        unsafe {
            channel.offer(key, Memory::host(target.as_mut_ptr(), len)).unwrap();
            channel.put(key, Memory::host(source.as_ptr(), len)).unwrap();
        }
    }
    // A bad place is found only when the put is made, which may be before or after later frames are read.
    let is_cut_short = loop {
        if let Err(error) = channel.poll(&mut events) {
            break error.message().contains("scratch") || error.message().contains("shared memory");
        }
    };
    drop(channel);
    (!is_cut_short).then_some((events, targets))
}

/// Each note, and each offer that has been filled.
#[derive(Debug, Default, PartialEq)]
struct Events(Vec<(Key, Option<Vec<u8>>)>);

impl Sink for Events {
    fn note(&mut self, key: Key, bytes: &[u8]) -> Result<()> {
        assert!(bytes.len() <= NOTE_LIMIT);
        self.0.push((key, Some(bytes.to_vec())));
        Ok(())
    }

    fn reusable(&mut self, _: Key) {}

    fn landed(&mut self, key: Key) {
        assert!(!self.0.contains(&(key, None)), "{key:?} has landed twice");
        self.0.push((key, None));
    }
}

struct Script<'a> {
    bytes: &'a [u8],
    step: usize,
    has_ended: bool,
}

impl Pipe for Script<'_> {
    fn write(&mut self, parts: &[IoSlice]) -> usize {
        parts.iter().map(|part| part.len()).sum::<usize>().min(self.step)
    }

    fn read(&mut self, parts: &mut [IoSliceMut]) -> usize {
        self.has_ended = self.bytes.is_empty();
        let len = (&self.bytes[..self.step.min(self.bytes.len())]).read_vectored(parts).unwrap();
        self.bytes = &self.bytes[len..];
        len
    }

    fn has_ended(&self) -> bool {
        self.has_ended
    }

    fn prepare_sleep(&mut self, _: &mut Sleep, _: bool, _: bool) {}
}
