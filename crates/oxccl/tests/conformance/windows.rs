//! Windows: collectives on them, puts and signals.

use std::thread;

use oxccl::raw::Collective::{AllReduce, AllToAll, Broadcast, Gather, Reduce, Scatter};
use oxccl::raw::{Algorithm, Call, Group, Memory, Put, SIGNALS, Wait};
use oxccl::{Communicator, DataType, ErrorKind, ReduceOp, Result, Window};
use oxccl_gpu::Graph;
use oxccl_reference::Data;

use crate::buffer::{Buffer, POISON};
use crate::case::{Case, Prepared};
use crate::failures::{A_WHILE, assert_says, die};
use crate::numerics::DATA_COLLECTIVES;
use crate::platform::Platform;
use crate::rank::Rank;
use crate::scenario::{Scenario, scenario};

pub fn all() -> Vec<Scenario> {
    let (reach, first) = (Platform::reaches_peers, Platform::is_first_of_its_kind);
    vec![
        scenario!(collectives_on_windows_are_direct, [2, 5], cluster_sizes: &[], applies: reach),
        scenario!(windows_take_every_type_and_many_ranks, [9], cluster_sizes: &[], applies: first),
        scenario!(collectives_take_windows_in_a_cluster, [], cluster_sizes: &[2, 4]),
        scenario!(a_buffer_that_only_the_root_has_needs_no_window, [3], applies: reach),
        scenario!(one_rank_is_outside_the_window, [2], applies: reach),
        scenario!(puts_arrive_before_their_signals, [1, 3], cluster_sizes: &[3, 4], applies: reach),
        scenario!(a_graph_replays_on_windows, [2], applies: |platform| platform.has_gpu() && platform.reaches_peers()),
        scenario!(bad_windows_leave_the_communicator_usable, [2], applies: first),
        scenario!(without_peer_access_windows_are_staged, [2], applies: |platform| !platform.reaches_peers()),
        scenario!(a_wait_names_its_killed_signaller, [2], applies: Platform::has_processes, victim: Some(1)),
    ]
}

/// Elements of `dtype` that are too many for packets, on every back end.
pub fn large(rank: &Rank, dtype: DataType) -> usize {
    (2 << 20) / rank.size / dtype.size() + 1001
}

fn register(comm: &Communicator, prepared: &Prepared) -> Vec<Window> {
    prepared.buffers.iter().map(|(buffer, _)| buffer.register(comm).0).collect()
}

/// Makes the call with its buffers in windows, and returns the algorithm that it took.
pub fn verify_on_windows(rank: &Rank, comm: &Communicator, case: Case) -> Algorithm {
    let prepared = Prepared::new(rank.stream.as_ref(), comm, Case { shareable: true, ..case });
    let windows = register(comm, &prepared);
    let algorithm = comm.route(&prepared.call).unwrap().algorithm;
    rank.complete(comm, prepared.call).unwrap();
    prepared.verify();
    windows.into_iter().for_each(|window| comm.deregister_window(window).unwrap());
    algorithm
}

fn collectives_on_windows_are_direct(rank: &Rank) {
    let comm = rank.join();
    for collective in DATA_COLLECTIVES {
        // The odd counts leave parts unaligned, and the even one takes the fast loops.
        for (dtype, extra, in_place, misaligned) in
            [(DataType::F32, 3, true, false), (DataType::Bf16, 0, false, true), (DataType::F32, 0, false, false)]
        {
            let case = Case::new(collective, large(rank, dtype) + extra);
            let case = Case { dtype, in_place, misaligned, root: 1, data: Data::Hostile, ..case };
            // In place, an all-to-all would overwrite what its peers are reading.
            let is_direct = verify_on_windows(rank, &comm, case) == Algorithm::Direct;
            assert_eq!(is_direct, !(collective == AllToAll && in_place), "{case:?}");
        }
        verify_on_windows(rank, &comm, Case::new(collective, 3));
    }
    let halves = Case { dtype: DataType::F16, ..Case::new(AllReduce, large(rank, DataType::F16)) };
    assert_eq!(verify_on_windows(rank, &comm, halves), Algorithm::Direct);

    // A block then runs several channels, and the ranks' grids differ.
    let mut narrow = Prepared::new(rank.stream.as_ref(), &comm, Case { shareable: true, ..halves });
    narrow.call.max_blocks = 1 + rank.rank as u16;
    register(&comm, &narrow);
    rank.complete(&comm, narrow.call).unwrap();
    narrow.verify();
}

fn collectives_take_windows_in_a_cluster(rank: &Rank) {
    let comm = rank.join();
    for (collective, in_place) in DATA_COLLECTIVES.into_iter().zip([true, true, false].into_iter().cycle()) {
        let case = Case::new(collective, large(rank, DataType::F32));
        verify_on_windows(rank, &comm, Case { in_place, misaligned: true, root: 1, ..case });
    }
}

fn windows_take_every_type_and_many_ranks(rank: &Rank) {
    let comm = rank.join();
    for (&dtype, &op) in DataType::NCCL.iter().zip(ReduceOp::NCCL.iter().cycle()) {
        let case = Case { dtype, op, in_place: true, data: Data::Hostile, ..Case::new(AllReduce, large(rank, dtype)) };
        assert_eq!(verify_on_windows(rank, &comm, case), Algorithm::Direct);
    }
}

fn a_buffer_that_only_the_root_has_needs_no_window(rank: &Rank) {
    let comm = rank.join();
    for (collective, common) in [(Reduce, 1), (Gather, 1), (Broadcast, 0), (Scatter, 0)] {
        let case = Case { shareable: true, root: 2, ..Case::new(collective, large(rank, DataType::F32)) };
        let prepared = Prepared::new(rank.stream.as_ref(), &comm, case);
        prepared.buffers[common].0.register(&comm);
        rank.complete(&comm, prepared.call).unwrap();
        prepared.verify();
    }
}

/// The host asks its peers first, and a cluster stages. One host's GPUs do neither, so there it is an error.
fn one_rank_is_outside_the_window(rank: &Rank) {
    let comm = rank.join();
    let case = Case { shareable: true, in_place: true, ..Case::new(AllReduce, large(rank, DataType::F32)) };
    let prepared = [(); 2].map(|()| Prepared::new(rank.stream.as_ref(), &comm, case));
    register(&comm, &prepared[0]);
    let outcome = rank.complete(&comm, prepared[rank.rank].call);
    if rank.stream.is_some() && !rank.platform.is_cluster {
        rank.meet();
        comm.abort();
        let error = outcome.unwrap_err();
        assert_says(&error, error.kind(), &["with memory in a symmetric window", "rank 1 with other memory"]);
    } else {
        outcome.unwrap();
        prepared[rank.rank].verify();
    }
}

pub fn put(rank: &Rank, comm: &Communicator, put: Put) -> Result<()> {
    // SAFETY: the tests' sources outlive the communicator's work, and nobody reads a target before its signal.
    unsafe { comm.put(&put.with_stream(rank.raw_stream())) }
}

pub fn wait(rank: &Rank, comm: &Communicator, wait: Wait) -> Result<()> {
    // SAFETY: the stream outlives the communicator.
    unsafe { comm.wait(&wait.with_stream(rank.raw_stream()))? };
    rank.settle(comm)
}

pub fn puts_arrive_before_their_signals(rank: &Rank) {
    const BYTES: usize = 100_003;
    let (comm, stream, (next, previous)) = (rank.join(), rank.stream.as_ref(), rank.neighbours());
    let target = Buffer::shareable(stream, &[POISON; 2 * BYTES], 0);
    let (window, start) = target.register(&comm);
    assert_eq!(comm.window_buffer(window).unwrap().start + start, target.as_ptr().addr());
    for round in 0..3 {
        let value = |rank: usize, half: usize| (round * 50 + rank * 2 + half) as u8;
        let sources = [0, 1].map(|half| rank.buffer(&[value(rank.rank, half); BYTES], half));
        let puts = [0, 1].map(|half| {
            let put = Put::new(sources[half].as_ptr(), BYTES, DataType::U8, next, window, start + half * BYTES);
            put.with_signal(SIGNALS - 1).with_stream(rank.raw_stream())
        });
        let both = Wait::new(previous, 2).with_signal(SIGNALS - 1).with_stream(rank.raw_stream());
        if rank.rank == round {
            thread::sleep(A_WHILE / 4);
        }
        // In a group the wait may come first.
        let mut group = Group::new();
        group.push_wait(&comm, &both).unwrap();
        puts.iter().for_each(|put| group.push_put(&comm, put).unwrap());
        // SAFETY: the sources outlive the wait below, and the signal below says that the target may be written again.
        unsafe { group.submit().unwrap() };
        rank.settle(&comm).unwrap();
        assert!(target.read() == [0, 1].map(|half| [value(previous, half); BYTES]).concat());
        put(rank, &comm, Put::signal_only(previous)).unwrap();
        wait(rank, &comm, Wait::new(next, 1)).unwrap();
    }
    // All have freed their sources, which would wait for a sibling's kernel.
    rank.meet();
    // Without a stream, the source may be pageable, and a wait has ended when its group has run.
    // Rank 1 is late, so that its sibling is already in a wait that needs this put.
    thread::sleep(A_WHILE * u32::from(rank.rank == 1));
    // SAFETY: a copy from pageable memory is done with it when it returns, and the last round's signal freed the
    // target.
    unsafe {
        comm.put(&Put::new([77u8; BYTES].as_ptr(), BYTES, DataType::U8, next, window, start).with_signal(1)).unwrap()
    };
    let group = oxccl::Group::new();
    group.with(&comm).wait_signal(previous, 1, 1).unwrap();
    group.run().unwrap();
    assert!(target.read()[..BYTES] == [77; BYTES]);
    comm.signal(next, 5).unwrap();
    comm.wait_signal(previous, 5, 1).unwrap();
}

fn a_graph_replays_on_windows(rank: &Rank) {
    let (comm, stream, peer) = (rank.join(), rank.gpu_stream(), 1 - rank.rank);
    let case = Case { shareable: true, ..Case::new(AllReduce, large(rank, DataType::F32)) };
    let mut sum = Prepared::new(Some(stream), &comm, case);
    let (mut source, target) = (rank.buffer(&[0; 8], 0), Buffer::shareable(Some(stream), &[0; 8], 0));
    register(&comm, &sum);
    let (window, start) = target.register(&comm);
    let graph = Graph::capture(stream, || {
        // SAFETY: the buffers outlive the replays, and the all-reduce says that the peer has read its target.
        unsafe { comm.submit(&sum.call.with_stream(stream.as_raw()))? };
        put(rank, &comm, Put::new(source.as_ptr(), 8, DataType::U8, peer, window, start))?;
        comm.on(stream).wait_signal(peer, 0, 1)
    });
    let graph = graph.unwrap();
    for replay in 0..3 {
        sum.reset();
        source.write(&[10 * replay + rank.rank as u8; 8]);
        rank.meet();
        // SAFETY: the buffers and the communicator outlive the wait below.
        unsafe { graph.launch(stream).unwrap() };
        comm.synchronize(stream).unwrap();
        sum.verify();
        assert_eq!(target.read(), [10 * replay + peer as u8; 8]);
    }
    rank.meet();
}

fn bad_windows_leave_the_communicator_usable(rank: &Rank) {
    let ([comm, other], peer) = ([rank.join(), rank.join()], 1 - rank.rank);
    let (plain, memory) = (rank.buffer(&[0; 64], 0), Memory::new(rank.device, 8192).unwrap());
    // SAFETY: the memory outlives its windows.
    let register = |start, bytes, symmetric| unsafe { comm.register_raw_window(start, bytes, symmetric) };
    let refused = |outcome: Result<()>, text| assert_says(&outcome.unwrap_err(), ErrorKind::InvalidArgument, &[text]);
    refused(register(plain.as_ptr(), 64, true).map(drop), "ncclMemAlloc");
    refused(register(memory.as_ptr(), 0, true).map(drop), "size 0");
    refused(register(memory.as_ptr(), 64, rank.rank == 0).map(drop), "symmetric flags, but rank 1 with default flags");

    // The parts differ in their lengths, and in their offsets within their allocations.
    let window = register(memory.as_ptr().wrapping_add(4096 * rank.rank), 100 + rank.rank, false).unwrap();
    let at = |offset| Put::new(plain.as_ptr(), 64, DataType::U8, peer, window, offset);
    refused(put(rank, &comm, at(37 + peer)), "do not fit");
    refused(put(rank, &comm, at(usize::MAX)), "do not fit");
    refused(put(rank, &comm, at(0).with_signal(SIGNALS)), "signal 128");
    refused(put(rank, &other, at(0)), "another communicator's");
    refused(wait(rank, &comm, Wait::new(peer, 0)), "is 0");
    refused(wait(rank, &comm, Wait::new(2, 1)), "peer 2");
    put(rank, &comm, at(36 + peer)).unwrap();
    wait(rank, &comm, Wait::new(peer, 1)).unwrap();

    comm.deregister_window(window).unwrap();
    refused(comm.deregister_window(window), "deregistered");
    rank.complete(&comm, Call::barrier()).unwrap();
}

fn without_peer_access_windows_are_staged(rank: &Rank) {
    let (comm, peer) = (rank.join(), 1 - rank.rank);
    assert_eq!(comm.reaches_peers(), Ok(false));
    assert_eq!(verify_on_windows(rank, &comm, Case::new(AllReduce, large(rank, DataType::F32))), Algorithm::Staged);
    let buffer = Buffer::shareable(rank.stream.as_ref(), &[0; 8], 0);
    let refusal = put(rank, &comm, Put::new(buffer.as_ptr(), 8, DataType::U8, peer, buffer.register(&comm).0, 0));
    assert_says(&refusal.unwrap_err(), ErrorKind::Unsupported, &["cannot reach"]);
    put(rank, &comm, Put::signal_only(peer)).unwrap();
    wait(rank, &comm, Wait::new(peer, 1)).unwrap();
}

fn a_wait_names_its_killed_signaller(rank: &Rank) {
    let comm = rank.join();
    if rank.rank == 1 {
        comm.signal(0, 0).and_then(|()| comm.flush()).unwrap();
        die();
    }
    thread::sleep(A_WHILE);
    wait(rank, &comm, Wait::new(1, 1)).unwrap();
    let error = wait(rank, &comm, Wait::new(1, 1)).unwrap_err();
    assert_says(&error, ErrorKind::Remote, &["wait_signal", "rank 1, whose process has ended"]);
}
