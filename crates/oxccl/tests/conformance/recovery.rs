//! Revoking, agreeing on the lost ranks, shrinking and growing.

use std::time::Duration;
use std::{process, thread};

use oxccl::raw::Collective::{AllReduce, AllToAll, ReduceScatter};
use oxccl::{Communicator, Config, DataType, ErrorKind, Result, UniqueId};

use crate::case::Case;
use crate::failures::{A_WHILE, LARGE, SMALL, assert_says, die, in_place};
use crate::platform::{Backend, Platform};
use crate::rank::Rank;
use crate::scenario::{Scenario, scenario};

pub fn all() -> Vec<Scenario> {
    let processes = Platform::has_processes;
    // Who has come, and who is lost, is found out in one way on a host and in another in a cluster, on any device.
    let both_ways = |platform: &Platform| matches!(platform.name, "cpu_processes" | "cpu_hosts");
    let gpus = |it: &Platform| {
        it.has_gpu() && it.backend == Backend::Cuda || matches!(it.name, "sim_threads" | "sim_processes" | "sim_hosts")
    };
    let most = |it: &Platform| !matches!(it.name, "sim_mixed" | "sim_gpus_no_access" | "cpu_threads" | "cpu_sockets");
    vec![
        scenario!(ranks_leave_and_come_back, [3], cluster_sizes: &[4], applies: most),
        scenario!(ranks_leave_and_come_back, [], cluster_sizes: &[3], applies: |it| *it.ranks.end() == 3),
        scenario!(
            survivors_go_on_without_a_killed_rank, [3],
            cluster_sizes: &[3, 6],
            applies: processes,
            victim: Some(0)
        ),
        scenario!(a_revoke_ends_a_wait_and_keeps_the_rank, [3], applies: both_ways),
        scenario!(a_revoke_ends_a_wait_and_keeps_the_rank, [3], cluster_sizes: &[3, 4], applies: gpus),
        scenario!(a_split_after_a_revoke_fails_on_all_ranks, [3], applies: both_ways),
        scenario!(many_survivors_go_on, [], cluster_sizes: &[67]),
        scenario!(
            a_stopped_rank_is_excluded_and_later_told, [3],
            applies: |it| it.name.ends_with("_processes") || it.name == "cpu_hosts"
        ),
        scenario!(a_rank_that_dies_in_a_shrink_is_named, [4], applies: both_ways, victim: Some(2)),
        scenario!(a_rank_that_dies_in_a_grow_is_named, [4], applies: both_ways, victim: Some(1)),
        scenario!(a_rank_that_dies_after_the_roll_call_is_named, [4], applies: both_ways, victim: Some(1)),
        scenario!(a_grow_ends_with_its_parent, [2], applies: both_ways),
        scenario!(survivors_agree_although_their_leader_dies, [5], applies: both_ways, victim: Some(0)),
        scenario!(different_changes_of_membership_are_named, [4], applies: both_ways),
        scenario!(a_shrink_can_be_given_up, [3], applies: both_ways),
    ]
}

/// `members` are the test's numbers of the communicator's ranks. Their hosts decide the bits.
fn verify(rank: &Rank, comm: &Communicator, members: &[usize]) {
    assert_eq!((members[comm.rank()], comm.size(), comm.device()), (rank.rank, members.len(), rank.device));
    assert_eq!(comm.hosts(), rank.platform.hosts(members.iter().copied()));
    for (collective, count) in [(AllReduce, 1021), (ReduceScatter, 30_011), (AllToAll, 17)] {
        rank.verify(comm, Case { dtype: DataType::Bf16, ..Case::new(collective, count) });
    }
}

/// An id that `maker` makes.
fn new_id(rank: &Rank, maker: usize) -> UniqueId {
    let mut bytes = if rank.rank == maker { *UniqueId::new().unwrap().as_bytes() } else { [0; UniqueId::BYTES] };
    rank.side.broadcast(&mut bytes, maker).unwrap();
    UniqueId::from_bytes(&bytes).unwrap()
}

fn join_as(rank: &Rank, id: &UniqueId, (number, size): (usize, usize)) -> Result<Communicator> {
    Communicator::join(id, number, size, &Config::new().device(rank.device))
}

/// The process dies a moment after it has begun `call`.
fn die_during(call: impl FnOnce() + Send) -> ! {
    thread::scope(|scope| {
        scope.spawn(call);
        thread::sleep(A_WHILE);
        die()
    })
}

fn await_stop(process: u32) {
    while !std::fs::read_to_string(format!("/proc/{process}/stat")).unwrap().contains(") T ") {
        thread::sleep(A_WHILE / 20);
    }
}

fn ranks_leave_and_come_back(rank: &Rank) {
    let (comm, me, size) = (rank.join(), rank.rank, rank.size);
    let (id, stayers) = (new_id(rank, size - 1), Vec::from_iter(1..size));
    let shrunk = (me > 0).then(|| comm.shrink(&[0], None).unwrap());
    // Rank 0 is here while the others are still in the first shrink.
    if me != 1 {
        verify(rank, &comm.shrink(&[1], None).unwrap(), &Vec::from_iter((0..size).filter(|&it| it != 1)));
    }
    assert_eq!(comm.lost_ranks().unwrap(), [0; 0]);
    rank.verify(&comm, Case::new(AllReduce, SMALL));
    drop(comm);

    let grown = match &shrunk {
        Some(shrunk) => {
            verify(rank, shrunk, &stayers);
            shrunk.grow((me == size - 1).then_some(&id), size, None).unwrap()
        }
        None => join_as(rank, &id, (size - 1, size)).unwrap(),
    };
    drop(shrunk);
    let members = [&stayers[..], &[0]].concat();
    verify(rank, &grown, &members);
    let reversed = grown.split(Some(0), -(grown.rank() as i64), None).unwrap().unwrap();
    let members = Vec::from_iter(members.into_iter().rev());
    (reversed.rank() > 0).then(|| verify(rank, &reversed.shrink(&[0], None).unwrap(), &members[1..]));
    rank.meet();
}

fn survivors_go_on_without_a_killed_rank(rank: &Rank) {
    let comm = rank.join();
    rank.verify(&comm, Case::new(AllReduce, SMALL));
    if rank.rank == 0 {
        thread::sleep(A_WHILE);
        die();
    }
    let data = rank.buffer(&vec![0; 4 * LARGE], 0);
    let error = rank.complete(&comm, in_place(AllReduce, LARGE)(data.as_ptr())).unwrap_err();
    assert_says(&error, ErrorKind::Remote, &["rank 0"]);
    let lost = comm.lost_ranks().unwrap();
    assert_eq!(lost, [0]);
    rank.stream.iter().for_each(|stream| assert!(!stream.is_idle().unwrap(), "a failed call holds its stream"));
    let shrunk = comm.shrink(&lost, None).unwrap();
    verify(rank, &shrunk, &Vec::from_iter(1..rank.size));
    assert_eq!(comm.check(), Err(error));
}

/// The last rank makes no call. Under the zero CTA policy it is the streams that wait for it, and else the kernels.
fn a_revoke_ends_a_wait_and_keeps_the_rank(rank: &Rank) {
    let policies = [Config::new(), Config::new().zero_ctas()];
    let has_both = rank.stream.is_some() && !rank.platform.is_cluster;
    for config in policies.into_iter().take(1 + usize::from(has_both)) {
        let (comm, last) = (rank.join_with(config), rank.size - 1);
        let data = rank.buffer(&vec![0; 4 * LARGE], 0);
        rank.meet();
        if rank.rank < last {
            let error = thread::scope(|scope| {
                (rank.rank == 0).then(|| scope.spawn(|| (thread::sleep(A_WHILE), comm.revoke())));
                // Only a call that needs rank 0 hears of its revoke.
                (rank.rank > 0).then(|| scope.spawn(|| (thread::sleep(2 * A_WHILE), comm.revoke())));
                rank.complete(&comm, in_place(AllReduce, LARGE)(data.as_ptr())).unwrap_err()
            });
            assert_says(&error, [ErrorKind::Revoked, error.kind()][rank.rank.min(1)], &["revoked"]);
            assert_eq!(comm.barrier(), Err(error));
            verify(rank, &comm.shrink(&[last], None).unwrap(), &Vec::from_iter(0..last));
        }
        rank.meet();
    }
    let comm = rank.join();
    if rank.rank > 0 {
        let error = rank.complete(&comm, oxccl::raw::Call::barrier()).unwrap_err();
        assert_says(&error, ErrorKind::Remote, &["which revoked its communicator"]);
    }
    comm.revoke();
    verify(rank, &comm.split_or_recover(Some(0), 0, None).unwrap().unwrap(), &Vec::from_iter(0..rank.size));
    rank.meet();
}

/// As when another thread revokes just before it. No rank goes on until all splits have returned.
fn a_split_after_a_revoke_fails_on_all_ranks(rank: &Rank) {
    let comm = rank.join();
    rank.meet();
    (rank.rank == 0).then(|| comm.revoke());
    let error = comm.split(Some(0), 0, None).unwrap_err();
    assert_says(&error, [ErrorKind::Revoked, ErrorKind::Remote][rank.rank.min(1)], &["rank 0", "revoked"]);
    rank.meet();
    verify(rank, &comm.shrink(&[], None).unwrap(), &Vec::from_iter(0..rank.size));
    rank.meet();
}

/// More than a notice names, and than one hub of a set-up serves. The first leader is among the lost.
fn many_survivors_go_on(rank: &Rank) {
    const LOST: [usize; 2] = [0, 41];
    let comm = rank.join();
    rank.meet();
    if LOST.contains(&rank.rank) {
        comm.abort();
    } else {
        assert_says(&comm.barrier().unwrap_err(), ErrorKind::Remote, &["abort"]);
        assert_eq!(comm.lost_ranks().unwrap(), LOST);
        let shrunk = comm.shrink(&LOST, None).unwrap();
        assert_eq!(shrunk.hosts(), rank.platform.hosts((0..rank.size).filter(|it| !LOST.contains(it))));
        rank.verify(&shrunk, Case::new(AllReduce, 1021));
    }
    rank.meet();
}

fn a_stopped_rank_is_excluded_and_later_told(rank: &Rank) {
    // Set-up has the same timeout, so the kernels have to be loaded by then.
    let (patient, ()) = (rank.join(), rank.meet());
    let comm = rank.join_with(Config::new().timeout(Duration::from_secs(2)));
    let mut stopped = [process::id()];
    rank.side.broadcast(&mut stopped, 0).unwrap();
    // SAFETY: it takes no pointers.
    let signal = |signal| unsafe { libc::kill(stopped[0] as i32, signal) };
    if rank.rank == 0 {
        signal(libc::SIGSTOP);
        rank.meet();
        assert_says(&comm.lost_ranks().unwrap_err(), ErrorKind::Remote, &["has counted it as lost"]);
        let error = patient.shrink(&[2], None).unwrap_err();
        assert_says(&error, ErrorKind::Mismatch, &["rank 1 called shrink excluding rank 0"]);
    } else {
        await_stop(stopped[0]);
        patient.revoke();
        let shrunk = patient.shrink(&[0], None).unwrap();
        verify(rank, &shrunk, &[1, 2]);
        assert_eq!(comm.lost_ranks().unwrap(), [0]);
        rank.verify(&shrunk, Case::new(AllReduce, SMALL));
        signal(libc::SIGCONT);
        rank.meet();
    }
    rank.meet();
}

/// Rank 0 leaves, so the others' numbers change. Rank 3 comes only after the death.
fn a_rank_that_dies_in_a_shrink_is_named(rank: &Rank) {
    let comm = rank.join();
    match rank.rank {
        0 => return,
        2 => die_during(|| drop(comm.shrink(&[0], None))),
        3 => drop(rank.side.recv(&mut [0u8], 1)),
        _ => {}
    }
    let error = comm.shrink(&[0], None).unwrap_err();
    assert_says(&error, ErrorKind::Remote, &["shrink", "rank 2, whose process has ended"]);
    (rank.rank == 1).then(|| rank.side.send(&[0u8], 3));
    let lost = comm.lost_ranks().unwrap();
    assert_eq!(lost, [0, 2]);
    verify(rank, &comm.shrink(&lost, None).unwrap(), &[1, 3]);
}

/// One grow has begun its set-up, and lacks a newcomer. The other's rank 1 never comes.
fn a_rank_that_dies_in_a_grow_is_named(rank: &Rank) {
    let (comm, ids) = (rank.join(), [new_id(rank, 0), new_id(rank, 0)]);
    let parents = [(); 2].map(|()| comm.split((rank.rank < 3).then_some(0), 0, None).unwrap());
    rank.meet();
    let grow = |nth: usize| match &parents[nth] {
        Some(parent) => parent.grow((rank.rank == 0).then_some(&ids[nth]), 5, None),
        None => Communicator::join(&ids[nth], 3, 5, &Config::new()),
    };
    if rank.rank == 1 {
        let parent = parents[0].as_ref().unwrap();
        thread::scope(|scope| {
            scope.spawn(|| parent.grow(None, 5, None));
            thread::sleep(4 * A_WHILE);
            die()
        })
    }
    let (me, id, parent) = (rank.rank, ids[1], parents[1].as_ref());
    thread::scope(|scope| {
        let second = scope.spawn(move || match parent {
            Some(parent) => parent.grow((me == 0).then_some(&id), 4, None),
            None => Communicator::join(&id, 3, 4, &Config::new()),
        });
        for outcome in [grow(0), second.join().unwrap()] {
            assert_says(&outcome.unwrap_err(), ErrorKind::Remote, &["rank 1"]);
        }
    });
    for parent in parents.iter().flatten() {
        let lost = parent.lost_ranks().unwrap();
        verify(rank, &parent.shrink(&lost, None).unwrap(), &[0, 2]);
    }
}

/// Rank 1 is seen to have come, and is stopped before rank 2 comes. The newcomer has been in set-up all along.
fn a_rank_that_dies_after_the_roll_call_is_named(rank: &Rank) {
    let (id, mut victim) = (new_id(rank, 3), [process::id()]);
    let parent = rank.join().split((rank.rank < 3).then_some(0), 0, None).unwrap();
    rank.side.broadcast(&mut victim, 1).unwrap();
    // SAFETY: it takes no pointers.
    let signal_later = |signal| (thread::sleep(2 * A_WHILE), unsafe { libc::kill(victim[0] as i32, signal) });
    rank.meet();
    let outcome = thread::scope(|scope| {
        if rank.rank == 1 {
            scope.spawn(|| signal_later(libc::SIGSTOP));
        } else if rank.rank == 2 {
            await_stop(victim[0]);
            scope.spawn(|| signal_later(libc::SIGKILL));
        }
        parent.as_ref().map_or_else(|| join_as(rank, &id, (3, 4)), |parent| parent.grow(Some(&id), 4, None))
    });
    assert_says(&outcome.unwrap_err(), ErrorKind::Remote, &["rank 1"]);
    // Rank 1 is the only one that is lost, for as long as the others look.
    parent.iter().for_each(|parent| assert_eq!(parent.lost_ranks().unwrap(), [1]));
}

/// Rank 1 makes no call.
fn a_grow_ends_with_its_parent(rank: &Rank) {
    let comm = rank.join();
    if rank.rank == 0 {
        let grow_until = |end: &dyn Fn()| {
            thread::scope(|scope| {
                let (comm, outset) = (&comm, comm.outset());
                let grow = scope.spawn(move || comm.grow_from(outset, None, 3, None));
                thread::sleep(A_WHILE);
                end();
                grow.join().unwrap().unwrap_err()
            })
        };
        let cause = oxccl::Error::new(ErrorKind::Timeout, "a call was late");
        assert_eq!(grow_until(&|| comm.abort_with(cause.clone())), cause);
        assert_eq!(comm.split_or_recover(None, 0, None).unwrap_err(), cause, "that of a revoked one would wait");
        // These revoke it by themselves.
        for _ in 0..2 {
            assert_eq!(grow_until(&|| comm.revoke()).kind(), ErrorKind::Revoked);
        }
    }
    rank.meet();
}

/// Rank 1 aborts, and rank 4 comes when rank 0 has died.
fn survivors_agree_although_their_leader_dies(rank: &Rank) {
    let comm = rank.join();
    match rank.rank {
        0 => die_during(|| drop(comm.lost_ranks())),
        1 => {
            comm.abort();
            assert_says(&comm.lost_ranks().unwrap_err(), ErrorKind::Aborted, &["rank 1 aborted"]);
            return assert_eq!(comm.shrink(&[0], None).unwrap_err().kind(), ErrorKind::Aborted);
        }
        4 => drop(rank.side.recv(&mut [0u8], 0)),
        _ => {}
    }
    // Each leaves as soon as it has the list, which must not put it on the others'.
    assert_eq!(comm.lost_ranks().unwrap(), [0, 1]);
}

fn different_changes_of_membership_are_named(rank: &Rank) {
    let (comm, me) = (rank.join(), rank.rank);
    let disagree = |outcome: Option<Result<Communicator>>, words: &[&str]| {
        outcome.into_iter().for_each(|outcome| assert_says(&outcome.unwrap_err(), ErrorKind::Mismatch, words));
        rank.meet();
    };
    // Rank 2 comes when the others have failed, and rank 3 never.
    let early = (me < 2).then(|| comm.shrink([&[3][..], &[2, 3]][me], None));
    let words = ["rank 0 called shrink excluding rank 3, but rank 1 called shrink excluding rank 2, rank 3"];
    disagree(early, &words);
    disagree((me == 2).then(|| comm.shrink(&[3], None)), &words);
    (me < 3).then(|| verify(rank, &comm.shrink(&[3], None).unwrap(), &[0, 1, 2]));

    // No two are in each other's shrink, but each waits for the next.
    let comm = rank.join();
    disagree((me < 3).then(|| comm.shrink(&[(me + 1) % 3, 3], None)), &["ranks disagree"]);

    let (comm, ids) = (rank.join(), [new_id(rank, 0), new_id(rank, 0)]);
    disagree(Some(comm.grow(None, 5, None)), &["no rank passed grow the id"]);
    disagree(Some(comm.grow(ids.get(me), 5, None)), &["different unique ids"]);
    disagree(Some(comm.grow(None, 5 + me / 3, None)), &["grow to 5 ranks", "rank 3 called grow to 6 ranks"]);
    disagree(Some(if me == 0 { comm.grow(None, 5, None) } else { comm.shrink(&[], None) }), &["excluding no rank"]);

    for (excluded, words) in [([4, 4], "out of range"), ([me, me], "an excluded rank"), ([me ^ 1; 2], "twice")] {
        assert_says(&comm.shrink(&excluded, None).unwrap_err(), ErrorKind::InvalidArgument, &["excluded has", words]);
    }
    assert_says(&comm.grow(None, 4, None).unwrap_err(), ErrorKind::InvalidArgument, &["size 4 is out of range"]);
    verify(rank, &comm, &[0, 1, 2, 3]);
}

fn a_shrink_can_be_given_up(rank: &Rank) {
    type End = fn(&Communicator);
    for (end, kind) in [(Communicator::revoke as End, ErrorKind::Revoked), (Communicator::abort, ErrorKind::Aborted)] {
        let comm = rank.join();
        if rank.rank == 0 {
            thread::scope(|scope| {
                let shrink = scope.spawn(|| comm.shrink(&[2], None));
                thread::sleep(A_WHILE);
                end(&comm);
                assert_eq!(shrink.join().unwrap().unwrap_err().kind(), kind);
            });
        }
        rank.meet();
        if rank.rank == 1 {
            assert_says(&comm.shrink(&[2], None).unwrap_err(), ErrorKind::Remote, &["shrink needs rank 0"]);
        }
        rank.meet();
    }
    let (comm, hasty) = (rank.join(), Config::new().timeout(A_WHILE));
    if rank.rank == 0 {
        assert_says(&comm.shrink(&[2], Some(&hasty)).unwrap_err(), ErrorKind::Timeout, &["for rank 1 in shrink"]);
    }
    rank.meet();
}
