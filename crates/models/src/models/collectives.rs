//! Steps: two mailboxes, three slots, and the bell that all share.

use oxccl_core::{Call, Collective, DataType, ErrorKind, Result};

use super::on_each;
use crate::stand_ins::Waits;
use crate::sync::check;
use crate::tuning::CACHE_LINE;
use crate::{HostEngine, Pace, block_on};

/// Words that fit a mailbox, and words that need a slot.
const INLINE: usize = 1;
const IN_A_SLOT: usize = 6;

/// An all-reduce of words that differ by rank, place and step. It takes the two-shot if they pass a cache line.
fn all_reduce(engine: &mut HostEngine, count: usize) -> Result<()> {
    let (rank, size, step) = (engine.roster.rank() as u64, engine.roster.size() as u64, engine.step);
    let word = |rank: u64, index: usize| (step << 8 | index as u64) << (16 * rank);
    let (input, mut output) = (Vec::from_iter((0..count).map(|index| word(rank, index))), vec![0u64; count]);
    let call =
        Call::new(Collective::AllReduce, input.as_ptr().cast(), output.as_mut_ptr().cast(), count, DataType::U64);
    // SAFETY: the buffers have the call's size.
    unsafe {
        match call.bytes() {
            ..CACHE_LINE => {
                let step = engine.share_input(&call, &call);
                engine.finish_only_step(&call, call.bytes())?;
                engine.combine_inputs(&call, step, false);
            }
            _ => block_on(engine.two_shot(&call, Pace::Block))?,
        }
    }
    assert!(
        (0..count).all(|index| output[index] == (0..size).map(|rank| word(rank, index)).sum::<u64>()),
        "{output:x?}"
    );
    Ok(())
}

fn all_reduces(size: usize, waits: Waits, counts: &'static [usize]) {
    on_each(HostEngine::all(size, waits), move |_, mut engine| {
        counts.iter().for_each(|&count| all_reduce(&mut engine, count).unwrap());
    });
}

#[test]
fn a_mailbox_is_written_again_only_once_it_has_been_read() {
    check(3, || all_reduces(2, Waits::Spinning, &[INLINE, IN_A_SLOT, INLINE, INLINE]));
}

/// Each kind of step that trades its slots, and then enough steps to use them again.
#[test]
fn traded_slots_are_written_only_once_they_have_been_read() {
    const PART: usize = 2 * CACHE_LINE / size_of::<u64>();
    for collective in [Collective::AllGather, Collective::ReduceScatter] {
        check(2, move || {
            on_each(HostEngine::all(2, Waits::Spinning), move |rank, mut engine| {
                all_reduce(&mut engine, IN_A_SLOT).unwrap();
                let (input, mut output) = ([rank as u64 + 1; 2 * PART], [0u64; 2 * PART]);
                let call =
                    Call::new(collective, input.as_ptr().cast(), output.as_mut_ptr().cast(), PART, DataType::U64);
                // SAFETY: both buffers have two parts.
                let expected = unsafe {
                    match collective {
                        Collective::AllGather => block_on(engine.stage_moves(&call, Pace::Block)).map(|()| [1, 2]),
                        _ => block_on(engine.two_shot(&call, Pace::Block)).map(|()| [3, 0]),
                    }
                };
                assert_eq!(output, expected.unwrap().map(|word| [word; PART]).as_flattened());
                (0..2).for_each(|_| all_reduce(&mut engine, IN_A_SLOT).unwrap());
            });
        });
    }
}

/// With two ranks nobody reads a third's slot. The call that follows writes while the last round is gathered.
#[test]
fn three_slots_hold_the_three_rounds_of_a_two_shot() {
    const THREE_ROUNDS: usize = 3 * 3 * CACHE_LINE / size_of::<u64>();
    check(0, || all_reduces(3, Waits::Spinning, &[THREE_ROUNDS, IN_A_SLOT]));
}

#[test]
fn ranks_that_chose_different_algorithms_both_see_it() {
    check(3, || {
        on_each(HostEngine::all(2, Waits::Sleeping), |rank, mut engine| {
            assert_eq!(all_reduce(&mut engine, [INLINE, 64][rank]).unwrap_err().kind(), ErrorKind::Mismatch);
        });
    });
}

#[test]
fn a_ring_for_one_step_does_not_use_up_that_for_the_next() {
    check(2, || all_reduces(2, Waits::Sleeping, &[INLINE, INLINE]));
}

#[test]
fn the_last_rank_to_come_wakes_all_the_others() {
    check(1, || all_reduces(3, Waits::Sleeping, &[INLINE]));
}
