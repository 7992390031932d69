//! The stream between two ranks of a cluster that share memory.

use std::io::{IoSlice, IoSliceMut};
use std::rc::Rc;

use loom::sync::{Condvar, Mutex};

use super::on_each;
use crate::SharedMemory;
use crate::byte_ring::Rings;
use crate::sync::check;

/// Four writes of a word fill it.
const RING_BYTES: usize = 32;

/// A socket, which is readable from a ring until it is drained.
#[derive(Default)]
struct Doorbell(Mutex<bool>, Condvar);

impl Doorbell {
    fn ring(&self) {
        *self.0.lock().unwrap() = true;
        self.1.notify_all();
    }

    fn sleep_and_drain(&self) {
        let mut is_readable = self.0.lock().unwrap();
        while !*is_readable {
            is_readable = self.1.wait(is_readable).unwrap();
        }
        *is_readable = false;
    }
}

/// Rank 0 writes `words` in all, of which `ahead` are there before rank 1 starts to read them.
fn carry(words: u64, ahead: u64) {
    let doorbells = Rc::new([Doorbell::default(), Doorbell::default()]);
    // SAFETY: the memory is zeroed and large enough, and each rank has one view.
    let rings =
        [true, false].map(|is_first| unsafe { Rings::<RING_BYTES>::at(SharedMemory.as_ptr().cast(), is_first) });
    (1..=ahead).for_each(|word| assert_eq!(rings[0].write(&[IoSlice::new(&word.to_le_bytes())], || ()), 8));
    on_each(rings.map(|rings| (rings, doorbells.clone())), move |rank, (rings, doorbells)| {
        let (writes, wake) = (rank == 0, || doorbells[1 - rank].ring());
        let mut next = if writes { ahead + 1 } else { 1 };
        while next <= words {
            let mut bytes = if writes { next.to_le_bytes() } else { [0; 8] };
            let moved = match writes {
                true => rings.write(&[IoSlice::new(&bytes)], wake),
                false => rings.read(&mut [IoSliceMut::new(&mut bytes)], wake).0,
            };
            if moved > 0 {
                assert_eq!((moved, u64::from_le_bytes(bytes)), (8, next));
                next += 1;
            } else if rings.may_sleep(writes) {
                doorbells[rank].sleep_and_drain();
            }
        }
    });
}

#[test]
fn a_reader_sleeps_until_there_are_bytes() {
    check(2, || carry(2, 0));
}

#[test]
fn a_writer_sleeps_until_there_is_room() {
    check(2, || carry(5, 4));
}
