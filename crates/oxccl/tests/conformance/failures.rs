//! Bad input, death, lateness and abort.

use std::time::{Duration, Instant};
use std::{process, ptr, thread};

use oxccl::raw::Collective::{AllReduce, Broadcast};
use oxccl::raw::{Call, Collective};
use oxccl::{Communicator, Config, DataType, Error, ErrorKind};

use crate::case::Case;
use crate::platform::Platform;
use crate::rank::Rank;
use crate::scenario::{Scenario, scenario};

/// The contract is one second, but a test on a loaded machine can only tell "soon" from "never".
const SOON: Duration = Duration::from_secs(20);
pub const A_WHILE: Duration = Duration::from_millis(200);
/// Elements of f32 that take a back end's algorithm for small messages, and the one for large.
pub const SMALL: usize = 16;
pub const LARGE: usize = 1 << 20;

pub fn all() -> Vec<Scenario> {
    let processes = Platform::has_processes;
    vec![
        scenario!(bad_input_leaves_the_communicator_usable, [1, 2]),
        scenario!(a_killed_rank_is_named, [3], cluster_sizes: &[3, 4, 8], applies: processes, victim: Some(2)),
        scenario!(a_forked_child_neither_hides_nor_fakes_a_death, [2], applies: processes, victim: Some(1)),
        scenario!(an_exit_after_the_last_call_is_no_error, [2], applies: processes),
        scenario!(a_rank_that_has_left_is_named, [2]),
        scenario!(abort_ends_a_wait_from_another_thread, [2]),
        scenario!(
            a_late_rank_is_reported_once_and_waited_for, [2],
            env: &[("OXCCL_WARN_AFTER", "0.3")],
            prints: &[("all_reduce", 1)]
        ),
        scenario!(a_late_rank_is_an_error_past_the_timeout, [2]),
    ]
}

/// Makes a call that must fail soon, and lets its kernel go before its buffer does.
pub fn failure(rank: &Rank, comm: &Communicator, call: impl Fn(*mut u8) -> Call) -> Error {
    let sizes = call(ptr::null_mut());
    let buffer = rank.buffer(&vec![1; sizes.bytes() * if sizes.collective.has_parts() { rank.size } else { 1 }], 0);
    let start = Instant::now();
    let call = call(buffer.as_ptr());
    let mut outcome = rank.complete(comm, call);
    // In a cluster, a rank may have done its part of a call with a root before it hears from those that differ.
    if outcome.is_ok() && rank.platform.is_cluster && call.collective.has_root() {
        outcome = rank.complete(comm, Call::barrier());
    }
    let error = outcome.unwrap_err();
    assert!(start.elapsed() < SOON);
    assert_eq!(comm.check(), Err(error.clone()));
    assert_eq!(comm.barrier(), Err(error.clone()), "later calls give the first cause");
    comm.abort();
    assert_eq!(comm.check(), Err(error.clone()));
    error
}

pub fn in_place(collective: Collective, count: usize) -> impl Fn(*mut u8) -> Call {
    move |data| Call::new(collective, data, data, count, DataType::F32)
}

#[track_caller]
pub fn assert_says(error: &Error, kind: ErrorKind, texts: &[&str]) {
    assert!(error.kind() == kind && texts.iter().all(|text| error.message().contains(text)), "{error:?}");
}

fn bad_input_leaves_the_communicator_usable(rank: &Rank) {
    let comm = rank.join();
    let buffer = rank.buffer(&[1; 256], 0);
    let good = in_place(AllReduce, 8)(buffer.as_ptr());
    let with = |send: *const u8, recv: *mut u8| Call::new(AllReduce, send, recv, 8, DataType::F32);
    let bad = [
        (with(ptr::null(), good.recv), "sendbuff is null"),
        (with(good.send, ptr::null_mut()), "recvbuff is null"),
        (with(good.send, good.recv.wrapping_add(4)), "overlap"),
        (in_place(Broadcast, 8)(good.recv).with_root(rank.size), "root"),
        (in_place(AllReduce, usize::MAX)(good.recv), "count"),
    ];
    // Only one rank errs, and one alone makes an empty call: neither may use up a call number.
    if rank.rank == 0 {
        for (call, text) in bad {
            assert_says(&rank.complete(&comm, call).unwrap_err(), ErrorKind::InvalidArgument, &[text]);
        }
        let error = comm.all_gather(&[1u8; 4], &mut [0; 5]).unwrap_err();
        assert_says(&error, ErrorKind::InvalidArgument, &["recv has 5 elements"]);

        let mut host = [0f32; 8];
        let stream = if rank.stream.is_some() { rank.raw_stream() } else { ptr::dangling_mut() };
        // SAFETY: the buffer is as long as the call says, and the stream is refused before it is used.
        let error = unsafe { comm.submit(&in_place(AllReduce, 8)(host.as_mut_ptr().cast()).with_stream(stream)) };
        assert_says(&error.unwrap_err(), ErrorKind::InvalidArgument, &["stream must be null"]);
        rank.complete(&comm, in_place(AllReduce, 0)(ptr::null_mut())).unwrap();
    }
    rank.verify(&comm, Case::new(AllReduce, SMALL));
}

pub fn die() -> ! {
    // SAFETY: it takes no pointers.
    unsafe { libc::raise(libc::SIGKILL) };
    unreachable!()
}

fn a_killed_rank_is_named(rank: &Rank) {
    let comms = [rank.join(), rank.join()];
    rank.verify(&comms[0], Case::new(AllReduce, SMALL));
    if rank.rank == 2 {
        thread::sleep(A_WHILE);
        die();
    }
    // The first call is waiting when the rank dies, and the second comes later.
    for (comm, count) in comms.iter().zip([LARGE, SMALL]) {
        let error = failure(rank, comm, in_place(AllReduce, count));
        assert_says(&error, ErrorKind::Remote, &["all_reduce #", "rank 2, whose process has ended"]);
    }
}

fn a_forked_child_neither_hides_nor_fakes_a_death(rank: &Rank) {
    let comm = rank.join();
    if rank.rank == 0 {
        rank.verify(&comm, Case::new(AllReduce, SMALL));
        let error = failure(rank, &comm, in_place(AllReduce, SMALL));
        return assert_says(&error, ErrorKind::Remote, &["rank 1, whose process has ended"]);
    }
    // SAFETY: the children touch only the communicator, which is what is tested, and end with `_exit`.
    unsafe {
        let child = libc::fork();
        if child == 0 {
            let refused = comm.barrier().is_err_and(|error| error.message().contains("forked"));
            comm.abort();
            drop(comm);
            libc::_exit(if refused { 0 } else { 1 });
        }
        let mut status = -1;
        libc::waitpid(child, &mut status, 0);
        assert_eq!(status, 0);
        rank.verify(&comm, Case::new(AllReduce, SMALL));

        // This child outlives its parent for as long as rank 0 waits.
        if libc::fork() == 0 {
            (0..3).for_each(|fd| _ = libc::close(fd));
            thread::sleep(SOON);
            libc::_exit(0);
        }
    }
    die();
}

fn an_exit_after_the_last_call_is_no_error(rank: &Rank) {
    let comm = rank.join();
    rank.verify(&comm, Case { root: 1, ..Case::new(Broadcast, LARGE) });
    if rank.rank == 1 {
        process::exit(0);
    }
    thread::sleep(A_WHILE);
    assert_eq!(comm.check(), Ok(()));
}

fn a_rank_that_has_left_is_named(rank: &Rank) {
    let comm = rank.join();
    if rank.rank == 0 {
        let error = failure(rank, &comm, in_place(AllReduce, SMALL));
        assert_says(&error, ErrorKind::Remote, &["rank 1, which has destroyed"]);
    }
}

fn abort_ends_a_wait_from_another_thread(rank: &Rank) {
    for count in [SMALL, LARGE] {
        let comm = rank.join();
        if rank.rank == 0 {
            let error = thread::scope(|scope| {
                scope.spawn(|| (thread::sleep(A_WHILE), comm.abort()));
                failure(rank, &comm, in_place(AllReduce, count))
            });
            assert_says(&error, ErrorKind::Aborted, &["rank 0 aborted"]);
            rank.stream.iter().for_each(|stream| stream.synchronize().unwrap());
        }
        rank.meet();
        if rank.rank == 1 {
            // Rank 0 may have done its part of one call.
            let (data, call) = (rank.buffer(&vec![1; 4 * count], 0), in_place(AllReduce, count));
            let error = (0..2).find_map(|_| rank.complete(&comm, call(data.as_ptr())).err());
            comm.abort();
            assert_says(&error.unwrap(), ErrorKind::Remote, &["rank 0, which aborted"]);
        }
    }
}

fn a_late_rank_is_reported_once_and_waited_for(rank: &Rank) {
    let comm = rank.join();
    let data = rank.buffer(&[1, 0, 0, 0], 0);
    rank.meet();
    if rank.rank == 1 {
        thread::sleep(Duration::from_secs(2));
    }
    rank.complete(&comm, Call::new(AllReduce, data.as_ptr(), data.as_ptr(), 1, DataType::U32)).unwrap();
    assert_eq!(data.read(), [2, 0, 0, 0]);
}

fn a_late_rank_is_an_error_past_the_timeout(rank: &Rank) {
    // Set-up has the same timeout, so the kernels have to be loaded by then.
    drop(rank.join());
    rank.meet();
    let comm = rank.join_with(Config::new().timeout(Duration::from_secs(3)));
    if rank.rank == 0 {
        let error = failure(rank, &comm, in_place(AllReduce, SMALL));
        assert_says(&error, ErrorKind::Timeout, &["for rank 1 in", "all_reduce", "past its timeout"]);
    }
    rank.meet();
}
