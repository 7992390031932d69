//! The letters in which ranks that wait ask each other why, in shared memory.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU8, AtomicU32};

use oxccl_watch::{Lookout, MAX_ANSWER_BYTES, MAX_QUESTION_BYTES, Medium, Post};

use crate::SharedMemory;

/// Whose turn it is with a letter. Each end writes only in its own.
const EMPTY: u32 = 0;
const ASKED: u32 = 1;
const ANSWERED: u32 = 2;

/// These lie apart from the letters, whose pages take no memory until they are used.
#[repr(C)]
struct Flag {
    state: AtomicU32,
    len: AtomicU32,
}

/// A question, and then its answer.
type Letter = [AtomicU8; MAX_ANSWER_BYTES];
const _: () = assert!(MAX_QUESTION_BYTES <= MAX_ANSWER_BYTES);

/// One for each ordered pair of ranks.
pub struct Letterboxes {
    memory: Arc<SharedMemory>,
    offset: usize,
    rank: usize,
    members: Vec<usize>,
}

impl Letterboxes {
    pub fn bytes(size: usize) -> usize {
        size * size * (size_of::<Flag>() + size_of::<Letter>())
    }

    /// They are the last bytes of `memory`. `members` has each rank's number in the communicator.
    pub fn new(memory: Arc<SharedMemory>, rank: usize, members: Vec<usize>) -> Self {
        let offset = memory.bytes() - Self::bytes(members.len());
        assert!(offset.is_multiple_of(align_of::<Flag>()));
        Self { memory, offset, rank, members }
    }

    fn of(&self, asker: usize, peer: usize) -> (&Flag, &Letter) {
        let size = self.members.len();
        assert!(asker < size && peer < size);
        // SAFETY: `new` found room for all, aligned, and both are atomics.
        unsafe {
            let flags = self.memory.as_ptr().add(self.offset).cast::<Flag>();
            (&*flags.add(asker * size + peer), &*flags.add(size * size).cast::<Letter>().add(asker * size + peer))
        }
    }
}

impl Post for Letterboxes {
    fn exchange(&self, lookout: &Lookout) {
        for (peer, &number) in self.members.iter().enumerate().filter(|(peer, _)| *peer != self.rank) {
            if let Some(answer) = read(self.of(self.rank, peer), ANSWERED) {
                lookout.hear(number, &answer);
                write(self.of(self.rank, peer), &[], EMPTY);
            }
            if let Some(question) = read(self.of(peer, self.rank), ASKED) {
                write(self.of(peer, self.rank), &lookout.answer(number, &question), ANSWERED);
            }
        }
        for (number, question) in lookout.questions(Medium::SharedMemory) {
            let letterbox = self.members.binary_search(&number).map(|peer| self.of(self.rank, peer));
            letterbox.into_iter().filter(|it| read(*it, EMPTY).is_some()).for_each(|it| write(it, &question, ASKED));
        }
    }
}

fn read((flag, letter): (&Flag, &Letter), state: u32) -> Option<Vec<u8>> {
    // Acquire: pairs with the release in `write`.
    (flag.state.load(Acquire) == state)
        .then(|| letter.iter().take(flag.len.load(Relaxed) as usize).map(|byte| byte.load(Relaxed)).collect())
}

fn write((flag, letter): (&Flag, &Letter), bytes: &[u8], state: u32) {
    letter.iter().zip(bytes).for_each(|(place, &byte)| place.store(byte, Relaxed));
    flag.len.store(bytes.len() as u32, Relaxed);
    // Release: pairs with the acquire in `read`.
    flag.state.store(state, Release);
}
