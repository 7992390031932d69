//! A rank's seat: how its peers learn that it is gone, and why.

use oxccl_core::error;

use super::on_each;
use crate::SharedMemory;
use crate::seat::{DEAD, FAILED, LEFT, PRESENT, Seat};
use crate::sync::{check, ptr};

fn seat() -> &'static Seat {
    // SAFETY: the memory is zeroed, and has room for a seat.
    unsafe { Seat::of(&SharedMemory, 0) }
}

/// Rank 0 sends a word and then does as `go` says. Each of its peers looks once, and tells `judge` what it has seen.
fn watch(peers: usize, go: fn(&Seat), judge: fn(&Seat, u32)) {
    let word = SharedMemory::window(8).cast::<u64>();
    seat().take().unwrap();
    on_each(0..=peers, move |rank, _| {
        if rank == 0 {
            // SAFETY: the window has room for a word.
            unsafe { ptr::write(word, 7) };
            return go(seat());
        }
        let state = seat().state();
        if state != PRESENT {
            // SAFETY: as above.
            assert_eq!(unsafe { ptr::read(word) }, 7);
            judge(seat(), state);
        }
    });
}

#[test]
fn a_failure_shows_its_whole_cause_and_outlasts_a_death() {
    let fail_and_die = |seat: &Seat| {
        seat.post_failure(&error!(Internal, "why"));
        seat.life.release();
    };
    check(3, move || watch(1, fail_and_die, |seat, state| assert_eq!((state, &*seat.cause()), (FAILED, "why"))));
}

#[test]
fn a_rank_that_leaves_is_never_taken_for_dead() {
    check(2, || watch(2, Seat::leave, |seat, state| assert!(state == LEFT && seat.end() != DEAD)));
}

#[test]
fn a_rank_that_has_ended_is_also_gone() {
    check(3, || {
        seat().take().unwrap();
        on_each([true, false], |_, leaves| match leaves {
            true => seat().leave(),
            false => assert!(seat().end() == PRESENT || seat().is_known_gone()),
        });
    });
}

#[test]
fn a_death_that_one_peer_finds_shows_the_others_all_that_was_sent() {
    check(2, || watch(2, |seat| seat.life.release(), |_, state| assert_eq!(state, DEAD)));
}

/// The third notice is on the first one's sheet.
#[test]
fn a_notice_is_never_read_torn() {
    check(2, || {
        seat().notice.post(&[1, 1]);
        on_each([true, false], |_, posts| match posts {
            true => [2, 3].into_iter().for_each(|nth| seat().notice.post(&[nth, nth])),
            false => assert!(matches!(seat().notice.read()[..], [one @ 1..=3, other] if one == other)),
        });
    });
}
