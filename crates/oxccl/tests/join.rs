//! Set-up, and what can go wrong in it.

use std::thread;
use std::time::Duration;

use oxccl::{Communicator, Config, Device, ErrorKind, ReduceOp, Result, UniqueId};

fn on_cpu() -> Config {
    Config::new().device(Device::Cpu)
}

fn join_in_background(id: UniqueId, rank: usize, size: usize) -> thread::JoinHandle<Result<Communicator>> {
    thread::spawn(move || Communicator::join(&id, rank, size, &on_cpu()))
}

#[track_caller]
fn assert_invalid<T: std::fmt::Debug>(outcome: Result<T>, text: &str) {
    let error = outcome.unwrap_err();
    assert!(error.kind() == ErrorKind::InvalidArgument && error.message().contains(text), "{error:?}");
}

#[test]
fn ranks_and_sizes_out_of_range_are_refused() {
    let id = UniqueId::new().unwrap();
    assert_invalid(Communicator::join(&id, 2, 2, &on_cpu()), "rank 2 is out of range");
    assert_invalid(Communicator::join(&id, 0, 0, &on_cpu()), "nranks is 0");
    assert_invalid(Communicator::local(65, &on_cpu()), "nranks is 65");
}

#[test]
fn a_second_claim_is_refused_and_the_first_goes_on() {
    let id = UniqueId::new().unwrap();
    let mut claims = vec![join_in_background(id, 1, 2), join_in_background(id, 1, 2)];
    let refused = loop {
        match claims.iter().position(|claim| claim.is_finished()) {
            Some(index) => break claims.remove(index),
            None => thread::yield_now(),
        }
    };
    assert_invalid(refused.join().unwrap(), "rank 1 is claimed twice");

    let zero = Communicator::join(&id, 0, 2, &on_cpu()).unwrap();
    let one = claims.remove(0).join().unwrap().unwrap();
    assert_invalid(Communicator::join(&id, 0, 2, &on_cpu()), "rank 0 is claimed twice");
    thread::scope(|scope| {
        for comm in [zero, one] {
            scope.spawn(move || {
                let mut data = [comm.rank() as u8 + 1];
                comm.all_reduce_in_place(&mut data, ReduceOp::Sum).unwrap();
                assert_eq!(data, [3]);
            });
        }
    });
}

#[test]
fn after_a_refused_claim_nobody_waits_for_ever() {
    let cases = [([(0, 2), (0, 2)], "rank 0 is claimed twice"), ([(0, 2), (1, 3)], "disagree on nranks")];
    let started = cases.map(|(claims, text)| {
        let id = UniqueId::new().unwrap();
        (claims.map(|(rank, size)| join_in_background(id, rank, size)), text)
    });
    for (claims, text) in started {
        claims.into_iter().for_each(|claim| assert_invalid(claim.join().unwrap(), text));
    }
}

#[test]
fn a_rank_that_never_comes_is_named_at_the_timeout() {
    let id = UniqueId::new().unwrap();
    let patient = join_in_background(id, 0, 3);
    let error = Communicator::join(&id, 1, 3, &on_cpu().timeout(Duration::from_secs(2))).unwrap_err();
    assert!(error.kind() == ErrorKind::Timeout && error.message().contains("for rank 2 in set-up"), "{error:?}");
    assert_eq!(patient.join().unwrap().unwrap_err(), error);
}

#[test]
fn a_rank_out_of_range_ends_the_wait_for_the_right_one() {
    let id = UniqueId::new().unwrap();
    // Its coming retracts the excuses that this process has made before.
    let waiting = join_in_background(id, 1, 2);
    while !waiting.is_finished() {
        thread::sleep(Duration::from_millis(500));
        assert_invalid(Communicator::join(&id, 2, 2, &on_cpu()), "rank 2 is out of range");
    }
    let expected = "rank 0 did not come, and a rank failed during set-up: rank 2 is out of range for 2 ranks";
    assert_eq!(waiting.join().unwrap().unwrap_err().message(), expected);
}

#[test]
fn a_second_try_retracts_a_refused_one() {
    let ids = [UniqueId::new().unwrap(), UniqueId::local().unwrap()];
    let mended = ids.map(|id| {
        assert_invalid(Communicator::join(&id, 7, 2, &on_cpu()), "rank 7 is out of range");
        assert_invalid(Communicator::join(&id, 0, 2, &on_cpu().max_blocks(0)), "max_blocks is 0");
        join_in_background(id, 0, 2)
    });
    // Longer than a standing excuse lets ranks wait.
    thread::sleep(Duration::from_secs(6));
    for (id, zero) in ids.into_iter().zip(mended) {
        Communicator::join(&id, 1, 2, &on_cpu()).unwrap();
        zero.join().unwrap().unwrap();
    }
}
