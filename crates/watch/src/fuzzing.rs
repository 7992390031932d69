//! The fuzzer's entry: a letter, which comes to a rank that waits in a receive.

use std::ptr;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use oxccl_core::{DataType, Settings, Transfer};
use oxccl_fuzzing::Input;

use crate::letter::{Question, Reply};
use crate::{Lookout, MAX_ANSWER_BYTES, Medium, Needs, Sight, Waiter};

/// An answer keeps to its size and can be read, the recorder stays readable, and no deadlock follows without facts.
pub fn run(letter: &[u8]) {
    static SETTINGS: LazyLock<Settings> =
        LazyLock::new(|| Settings::parse(|name| (name == "OXCCL_DUMP").then(|| "never".into())).unwrap());
    let replies: Vec<Reply> = Input(letter).value().unwrap_or_default();
    if replies.is_empty() && Input(letter).value::<Vec<Question>>().is_none_or(|questions| questions.is_empty()) {
        return;
    }
    let lookout = Lookout::new(1, (0, 4), None, Arc::default(), &SETTINGS).unwrap();
    lookout.transfers(&[Transfer::recv(ptr::null_mut(), 0, DataType::U8, 1)]);
    let (stall, waited) = (lookout.stall(Waiter::Thread, Medium::Links), Duration::from_secs(1));
    let look =
        || stall.look(Sight { call: "recv".into(), missing: &[1], waited, needs: Needs::Missing, receives: None });
    look().unwrap();
    lookout.hear(1, letter);
    assert!(look().is_ok() || replies.iter().flat_map(|reply| &reply.facts).any(|fact| fact.call.rank == 0));
    assert!(stall.story().contains("in recv"));
    for question in [letter, &lookout.questions(Medium::Links)[0].1] {
        let answer = lookout.answer(2, question);
        assert!(answer.len() <= MAX_ANSWER_BYTES && Input(&answer).value::<Vec<Reply>>().is_some());
    }
    lookout.recorder.record().unwrap();
}

#[test]
fn the_seeds_pass() {
    oxccl_fuzzing::replay("links", run);
}
