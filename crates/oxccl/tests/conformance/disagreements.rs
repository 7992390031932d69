//! Ranks whose calls do not agree.

use oxccl::raw::Collective::{AllGather, AllReduce, AllToAll, Broadcast, Gather, Reduce, ReduceScatter, Scatter};
use oxccl::raw::{Call, Group, Scalar};
use oxccl::{DataType, Error, ErrorKind, ReduceOp};
use oxccl_gpu::Graph;

use crate::buffer::Buffer;
use crate::case::Case;
use crate::failures::{LARGE, SMALL, assert_says, failure, in_place};
use crate::platform::Platform;
use crate::rank::Rank;
use crate::scenario::{Scenario, scenario};
use crate::transfers::{Message, complete};

pub fn all() -> Vec<Scenario> {
    let maps_windows = |platform: &Platform| platform.reaches_peers() && platform.name != "sim_mixed";
    vec![
        scenario!(every_disagreement_is_named, [3], cluster_sizes: &[3, 4, 8]),
        scenario!(different_algorithms_meet, [2], cluster_sizes: &[4]),
        scenario!(equal_bytes_of_different_types_agree, [2], cluster_sizes: &[2, 4]),
        scenario!(a_disagreement_in_a_group_is_named, [2]),
        scenario!(
            ranks_disagree_on_the_null_stream, [2],
            cluster_sizes: &[4],
            applies: |it| it.has_gpu() && it.ranks_per_process > 1
        ),
        scenario!(a_replay_disagrees_with_an_eager_call, [2], applies: |it| it.has_gpu() && it.has_processes()),
        scenario!(a_meeting_disagrees_with_a_collective, [], cluster_sizes: &[2]),
        scenario!(different_window_flags_are_named, [2], applies: Platform::is_first_of_its_kind),
        scenario!(a_window_that_a_peer_has_left_is_named, [2], cluster_sizes: &[], applies: maps_windows),
        scenario!(messages_of_different_sizes_are_named, [2]),
        scenario!(one_wrong_count_among_all_pairs_is_named, [3], cluster_sizes: &[3, 4]),
    ]
}

/// A rank may hear of a peer's failure before it sees the disagreement itself, and then it quotes the peer.
#[track_caller]
fn assert_disagree(error: &Error, texts: &[&str]) {
    assert!(matches!(error.kind(), ErrorKind::Mismatch | ErrorKind::Remote), "{error:?}");
    assert_says(error, error.kind(), &[&["ranks disagree"], texts].concat());
}

type Make<'a> = &'a dyn Fn(*mut u8) -> Call;

/// In each case rank 1 makes the second call and all others the first, and the error has the two texts.
fn name_each(rank: &Rank, cases: &[(Make, Make, [&str; 2])]) {
    for &(usual, odd, values) in cases {
        let comm = rank.join();
        rank.verify(&comm, Case::new(AllReduce, SMALL));
        let error = failure(rank, &comm, if rank.rank == 1 { odd } else { usual });
        assert_disagree(&error, &["#2", "rank 1", values[0], values[1]]);
    }
}

fn every_disagreement_is_named(rank: &Rank) {
    let typed = |dtype| move |data: *mut u8| Call::new(AllReduce, data, data, SMALL, dtype);
    // In place, a rank's own part of a gather or a scatter is where it lies among all.
    let own = |data: *mut u8| data.wrapping_add(4 * SMALL * rank.rank);
    let gather = |root| move |data| Call::new(Gather, own(data), data, SMALL, DataType::F32).with_root(root);
    let scatter = |data: *mut u8| Call::new(Scatter, data, own(data), SMALL, DataType::F32);
    let scaled = |data| typed(DataType::U8)(data).with_scale(Scalar::of(2u8));
    name_each(
        rank,
        &[
            (&in_place(AllReduce, SMALL), &in_place(AllReduce, SMALL + 1), ["count 16", "count 17"]),
            (&in_place(AllReduce, LARGE), &in_place(AllReduce, 2 * LARGE), ["count 1048576", "count 2097152"]),
            (&typed(DataType::F32), &typed(DataType::I32), ["type f32", "type i32"]),
            (&typed(DataType::F16), &|data| typed(DataType::F16)(data).with_op(ReduceOp::Max), ["sum", "max"]),
            (&in_place(Broadcast, SMALL), &|data| in_place(Broadcast, SMALL)(data).with_root(1), ["root 0", "root 1"]),
            (&gather(0), &gather(2), ["root 0", "root 2"]),
            (&scatter, &gather(0), ["scatter", "gather"]),
            (&in_place(Reduce, LARGE), &in_place(Broadcast, LARGE), ["reduce", "broadcast"]),
            (&in_place(AllReduce, SMALL), &|_| Call::barrier(), ["all_reduce", "barrier"]),
            (&in_place(AllToAll, SMALL), &in_place(AllGather, SMALL), ["all_to_all", "all_gather"]),
            (&typed(DataType::F32), &|data| typed(DataType::F32)(data).with_bias(data), ["no bias", "a bias"]),
            (&scaled, &typed(DataType::U8), ["pre-multiplied", "r sum"]),
        ],
    );
}

/// Large calls take the two-shot, staging or the rails, and small ones do not. Nor does one with a bias.
fn different_algorithms_meet(rank: &Rank) {
    let biased = |data| in_place(AllReduce, LARGE)(data).with_bias(data);
    name_each(
        rank,
        &[
            (&in_place(AllReduce, SMALL), &in_place(AllReduce, LARGE), ["count 16", "count 1048576"]),
            (&in_place(AllGather, LARGE), &in_place(AllGather, 1), ["count 4194304 bytes", "count 4 bytes"]),
            (&in_place(ReduceScatter, LARGE), &in_place(AllReduce, LARGE), ["reduce_scatter", "all_reduce"]),
            (&in_place(AllReduce, LARGE), &biased, ["no bias", "a bias"]),
        ],
    );
}

fn equal_bytes_of_different_types_agree(rank: &Rank) {
    let (comm, dtype) = (rank.join(), [DataType::F64, DataType::U8][rank.rank % 2]);
    for (collective, bytes) in [(Broadcast, 8), (Broadcast, 4 * LARGE), (AllGather, 8), (AllGather, LARGE + 8)] {
        let sources = if collective == Broadcast { 1 } else { rank.size };
        let expected = Vec::from_iter((1..=sources as u8).map(|value| vec![value; bytes])).concat();
        let (send, recv) =
            (rank.buffer(&vec![rank.rank as u8 + 1; bytes], 0), rank.buffer(&vec![0; expected.len()], 0));
        rank.complete(&comm, Call::new(collective, send.as_ptr(), recv.as_ptr(), bytes / dtype.size(), dtype)).unwrap();
        assert!(recv.read() == expected);
    }
}

/// On a GPU, rank 0's calls share a launch, and rank 1 makes its own one by one.
fn a_disagreement_in_a_group_is_named(rank: &Rank) {
    let (comm, data) = (rank.join(), rank.buffer(&[0; 8 * SMALL], 0));
    let counts = [SMALL, SMALL, SMALL + rank.rank, SMALL];
    let calls = counts.map(|count| in_place(AllReduce, count)(data.as_ptr()).with_stream(rank.raw_stream()));
    // SAFETY: the buffer outlives the abort.
    let outcome = unsafe {
        if rank.rank == 0 {
            let mut group = Group::new();
            calls.iter().try_for_each(|call| group.push(&comm, call)).and_then(|()| group.submit())
        } else {
            calls.iter().try_for_each(|call| comm.submit(call))
        }
    };
    let error = outcome.and_then(|()| rank.settle(&comm)).unwrap_err();
    comm.abort();
    assert_disagree(&error, &["rank 0 called all_reduce #3 with count 16, but rank 1 with count 17"]);
}

/// There threads launch a step at a time, and meet after each. They differ in how many steps there are.
fn ranks_disagree_on_the_null_stream(rank: &Rank) {
    let (comm, data) = (rank.join(), rank.buffer(&vec![0; 4 * LARGE], 0));
    rank.meet();
    let call = in_place(AllReduce, if rank.rank == 1 { LARGE } else { SMALL })(data.as_ptr());
    // SAFETY: the buffer outlives the abort.
    let error = unsafe { comm.submit(&call) }.and_then(|()| comm.flush()).unwrap_err();
    rank.meet();
    comm.abort();
    assert_disagree(&error, &["all_reduce #1", "rank 1", "count 16", "count 1048576"]);
}

/// Only the device knows how many calls have been replayed.
fn a_replay_disagrees_with_an_eager_call(rank: &Rank) {
    let (comm, stream, data) = (rank.join(), rank.gpu_stream(), rank.buffer(&vec![0; 4 * LARGE], 0));
    let call = |count| in_place(AllReduce, count)(data.as_ptr()).with_stream(stream.as_raw());
    // SAFETY: the buffer, and the graph, outlive the abort.
    let (outcome, _graph) = unsafe {
        if rank.rank == 0 {
            let graph = Graph::capture(stream, || comm.submit(&call(SMALL))).unwrap();
            ((0..3).try_for_each(|_| graph.launch(stream)), Some(graph))
        } else {
            ([SMALL, SMALL, LARGE].into_iter().try_for_each(|count| comm.submit(&call(count))), None)
        }
    };
    let error = outcome.and_then(|()| rank.settle(&comm)).unwrap_err();
    comm.abort();
    assert_disagree(&error, &["rank 0 called all_reduce #3 with count 16, but rank 1 with count 1048576"]);
}

/// In a cluster, a meeting takes its turn among the collectives.
fn a_meeting_disagrees_with_a_collective(rank: &Rank) {
    for purpose in ["split", "register_window"] {
        let (comm, buffer) = (rank.join(), Buffer::shareable(rank.stream.as_ref(), &[0; 64], 0));
        let error = match (rank.rank, purpose) {
            (0, "split") => comm.split(Some(0), 0, None).unwrap_err(),
            // SAFETY: the buffer outlives the communicator's use.
            (0, _) => unsafe { comm.register_raw_window(buffer.as_ptr(), 64, true) }.unwrap_err(),
            _ => failure(rank, &comm, in_place(AllGather, 1)),
        };
        assert_disagree(&error, &[&format!("rank 0 called {purpose}, but rank 1 called all_gather #1")]);
    }
}

fn different_window_flags_are_named(rank: &Rank) {
    let (comm, buffer) = (rank.join(), Buffer::shareable(rank.stream.as_ref(), &[0; 64], 0));
    // SAFETY: no window is made.
    let error = unsafe { comm.register_raw_window(buffer.as_ptr(), 64, rank.rank == 1) }.unwrap_err();
    let text = "rank 0 called register_window with default flags, but rank 1 with symmetric flags";
    assert_says(&error, ErrorKind::InvalidArgument, &[text]);
    rank.verify(&comm, Case::new(AllReduce, SMALL));
}

fn a_window_that_a_peer_has_left_is_named(rank: &Rank) {
    let comm = rank.join();
    let buffers = [(); 2].map(|()| Buffer::shareable(rank.stream.as_ref(), &vec![0; 4 * LARGE], 0));
    let [(first, start), _] = buffers.each_ref().map(|buffer| buffer.register(&comm));
    if rank.rank == 1 {
        comm.deregister_window(first).unwrap();
    }
    let error = failure(rank, &comm, |_| in_place(AllReduce, LARGE)(buffers[rank.rank].as_ptr()));
    let text = format!("rank 0 called all_reduce #1 with offset {start} of window 0, but rank 1 has deregistered");
    assert_disagree(&error, &[&text]);
}

/// Small messages and large ones travel in different ways. Two that agree go first, and one follows, which no part of
/// the receiver may take for the one that differs.
fn messages_of_different_sizes_are_named(rank: &Rank) {
    const LONG: usize = 7 << 20;
    for (sent, room) in [(100, 101), (LONG, 0), (8, LONG)] {
        let (comm, stream) = (rank.join(), rank.stream.as_ref());
        let message = |bytes| [Message::send, Message::recv][rank.rank](stream, (0, 1), bytes, 0);
        let (earlier, later) = ([0, 1 << 20].map(message), [[sent, room][rank.rank], 1 << 20].map(message));
        complete(rank, &comm, &earlier).unwrap();
        rank.meet();
        let outcome = complete(rank, &comm, &later);
        rank.meet();
        comm.abort();
        // A small send need not hear of it.
        if rank.rank == 1 || sent == LONG {
            let send = format!("message #3 from rank 0 to rank 1: rank 0 called send with count {sent} bytes");
            assert_disagree(&outcome.unwrap_err(), &[&send, &format!("rank 1 called recv with count {room} bytes")]);
        }
    }
}

/// An all-to-all with a count for each pair. Ranks that have all their messages may succeed, and are then checked.
fn one_wrong_count_among_all_pairs_is_named(rank: &Rank) {
    let (comm, stream) = (rank.join(), rank.stream.as_ref());
    let bytes = |from: usize, to: usize| from * to * 3001;
    let ends = |peer| {
        let room = bytes(peer, rank.rank) + usize::from((peer, rank.rank) == (0, 2));
        [
            Message::send(stream, (rank.rank, peer), bytes(rank.rank, peer), 0),
            Message::recv(stream, (peer, rank.rank), room, 0),
        ]
    };
    let messages = Vec::from_iter((0..rank.size).flat_map(ends));
    rank.meet();
    let outcome = complete(rank, &comm, &messages);
    rank.meet();
    comm.abort();
    if rank.rank == 2 || outcome.is_err() {
        assert_disagree(&outcome.unwrap_err(), &["message #1 from rank 0 to rank 2", "count 0 bytes", "count 1 bytes"]);
    }
}
