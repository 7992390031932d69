//! What passes between two ranks: the rings of sends and receives, and puts with their signals.

use oxccl_core::{DataType, Put, Transfer, Wait};

use super::on_each;
use crate::ring::CELLS;
use crate::stand_ins::Waits;
use crate::sync::{check, ptr};
use crate::{HostEngine, Pace, SharedMemory, block_on};

/// Bytes that fit a cell, and bytes that need a buffer.
const INLINE: usize = 8;
const IN_A_BUFFER: usize = 56;

fn send(engine: &mut HostEngine, nth: usize, bytes: usize) {
    let message = vec![nth as u8 + 1; bytes];
    let send = Transfer::send(message.as_ptr(), bytes, DataType::U8, 1 - engine.roster.rank());
    // SAFETY: the buffer has the transfer's size.
    unsafe { block_on(engine.transfer(&[send], Pace::Block)) }.unwrap();
}

fn receive(engine: &mut HostEngine, nth: usize, bytes: usize) {
    let mut message = vec![0; bytes];
    let recv = Transfer::recv(message.as_mut_ptr(), bytes, DataType::U8, 1 - engine.roster.rank());
    // SAFETY: the buffer has the transfer's size.
    unsafe { block_on(engine.transfer(&[recv], Pace::Block)) }.unwrap();
    assert_eq!(message, vec![nth as u8 + 1; bytes]);
}

/// Rank 0 has filled its ring, and sends `more` messages while rank 1 receives as many, and then the rest.
fn past_a_full_ring(waits: Waits, more: usize, bytes: usize) {
    let mut engines = HostEngine::all(2, waits);
    (0..CELLS).for_each(|nth| send(&mut engines[0], nth, bytes));
    let mut engines = on_each(engines, move |rank, mut engine| {
        for nth in 0..more {
            if rank == 0 { send(&mut engine, CELLS + nth, bytes) } else { receive(&mut engine, nth, bytes) }
        }
        engine
    });
    (more..CELLS + more).for_each(|nth| receive(&mut engines[1], nth, bytes));
}

#[test]
fn a_sender_sleeps_until_a_cell_has_been_emptied() {
    check(2, || past_a_full_ring(Waits::Sleeping, 2, INLINE));
}

/// The third send is the first to get a buffer that held a message.
#[test]
fn a_buffer_is_filled_again_only_once_it_has_been_read() {
    check(2, || past_a_full_ring(Waits::Spinning, 3, IN_A_BUFFER));
}

/// Each answer goes in the buffer that has just come.
#[test]
fn a_receiver_sleeps_until_a_message_is_whole() {
    check(2, || {
        on_each(HostEngine::all(2, Waits::Sleeping), |rank, mut engine| {
            for (nth, sender) in [0, 1].into_iter().enumerate() {
                if rank == sender {
                    send(&mut engine, nth, IN_A_BUFFER)
                } else {
                    receive(&mut engine, nth, IN_A_BUFFER)
                }
            }
        });
    });
}

#[test]
fn each_signal_shows_its_put() {
    check(3, || {
        on_each(HostEngine::all(2, Waits::Sleeping), |rank, mut engine| {
            for value in [1u64, 2] {
                let target = SharedMemory::window(8 * value as usize);
                if rank == 0 {
                    let mut put = Put::signal_only(1);
                    (put.source, put.count) = ((&raw const value).cast(), size_of_val(&value));
                    // SAFETY: the window has room for the value.
                    unsafe { engine.put(&put, target.expose_provenance()) };
                } else {
                    engine.wait(&Wait::new(0, 1)).unwrap();
                    // SAFETY: as above.
                    assert_eq!(unsafe { ptr::read(target.cast::<u64>()) }, value);
                }
            }
        });
    });
}
