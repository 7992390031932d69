//! Sends and receives.

use std::thread;

use oxccl::gpu::{DeviceBuffer, Stream};
use oxccl::raw::Collective::AllReduce;
use oxccl::raw::{Group, Transfer};
use oxccl::{Communicator, Config, DataType, ErrorKind, Result};
use oxccl_gpu::Graph;
use oxccl_reference::Random;

use crate::buffer::{Buffer, POISON};
use crate::case::{Case, Prepared};
use crate::failures::{A_WHILE, assert_says, die};
use crate::platform::Platform;
use crate::rank::{Rank, raw};
use crate::scenario::{Scenario, scenario};

/// More than any ring holds.
const LARGE: usize = 7 << 20;

pub fn all() -> Vec<Scenario> {
    vec![
        scenario!(messages_of_every_size_go_round_a_ring, [1, 2, 3], cluster_sizes: &[2, 4]),
        scenario!(a_group_takes_messages_in_any_order, [3, 9], cluster_sizes: &[3, 6]),
        scenario!(a_group_meets_calls_made_one_by_one, [2]),
        scenario!(small_sends_finish_without_their_receives, [2, 64], cluster_sizes: &[2, 5]),
        scenario!(a_group_spans_communicators_and_streams, [2]),
        scenario!(
            siblings_send_on_the_null_stream, [3],
            cluster_sizes: &[4],
            applies: |it| it.has_gpu() && it.ranks_per_process > 1
        ),
        scenario!(one_thread_sends_for_every_rank, [1], applies: Platform::has_one_process),
        scenario!(slices_are_sent_on_any_device, [1, 3]),
        scenario!(a_graph_replays_messages, [2], applies: Platform::has_gpu),
        scenario!(bad_messages_leave_the_communicator_usable, [2], applies: Platform::is_first_of_its_kind),
        scenario!(a_receive_names_its_killed_sender, [2], applies: Platform::has_processes, victim: Some(1)),
        scenario!(abort_ends_a_receive, [2]),
    ]
}

/// One end of a message whose contents follow from its ranks, its size and a number.
pub struct Message<'a> {
    pub transfer: Transfer,
    buffer: Buffer<'a>,
    contents: Vec<u8>,
}

impl<'a> Message<'a> {
    pub fn send(stream: Option<&'a Stream>, (from, to): (usize, usize), bytes: usize, nth: usize) -> Self {
        let contents = contents((from, to), bytes, nth);
        let buffer = Buffer::new(stream, &contents, nth % 3);
        let transfer = Transfer::send(buffer.as_ptr(), bytes, DataType::U8, to).with_stream(raw(stream));
        Self { transfer, buffer, contents }
    }

    pub fn recv(stream: Option<&'a Stream>, (from, to): (usize, usize), bytes: usize, nth: usize) -> Self {
        let buffer = Buffer::new(stream, &vec![POISON; bytes], nth % 2);
        let transfer = Transfer::recv(buffer.as_ptr(), bytes, DataType::U8, from).with_stream(raw(stream));
        Self { transfer, buffer, contents: contents((from, to), bytes, nth) }
    }

    pub fn verify(&self) {
        assert!(self.buffer.read() == self.contents, "{:?}", self.transfer);
    }
}

fn contents((from, to): (usize, usize), bytes: usize, nth: usize) -> Vec<u8> {
    Random(((nth * 64 + from) * 64 + to) as u64).bytes(bytes)
}

/// Makes the messages together, and waits for them.
pub fn complete(rank: &Rank, comm: &Communicator, messages: &[Message]) -> Result<()> {
    let transfers: Vec<_> = messages.iter().map(|message| message.transfer).collect();
    // SAFETY: the buffers outlive this wait or the communicator.
    unsafe { comm.transfer(&transfers)? };
    rank.settle(comm).map(|()| messages.iter().for_each(Message::verify))
}

/// A receive from the rank before, and a send to the one after.
pub fn round_the_ring<'a>(rank: &Rank, stream: Option<&'a Stream>, bytes: usize, nth: usize) -> [Message<'a>; 2] {
    let (next, previous) = rank.neighbours();
    [Message::recv(stream, (previous, rank.rank), bytes, nth), Message::send(stream, (rank.rank, next), bytes, nth)]
}

fn messages_of_every_size_go_round_a_ring(rank: &Rank) {
    let comm = rank.join();
    for (nth, bytes) in [LARGE, 0, 1, 17, 4096, 4097, 70_001, 1 << 20, LARGE + 3, 0].into_iter().enumerate() {
        let messages = round_the_ring(rank, rank.stream.as_ref(), bytes, nth);
        // A sibling that is still freeing the last buffers would wait for this rank's kernel, which may need its send.
        rank.meet();
        complete(rank, &comm, &messages).unwrap();
    }
}

fn a_group_takes_messages_in_any_order(rank: &Rank) {
    let (comm, stream, me) = (rank.join(), rank.stream.as_ref(), rank.rank);
    let (each, largest) = if rank.size == 3 { (60, LARGE / 2) } else { (3, 1 << 20) };
    let bytes =
        |from: usize, to: usize, nth: usize| if nth == 1 { largest } else { (from * 7 + to * 131 + nth * 997) % 9000 };
    // Each queue keeps its order, and a seeded choice interleaves them differently on every rank.
    let (mut made, mut messages, mut state) = (vec![0; 2 * rank.size], Vec::new(), me as u64 + 1);
    while messages.len() < made.len() * each {
        state = state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        let queue = (state >> 33) as usize % made.len();
        let (peer, nth) = (queue / 2, made[queue]);
        if nth < each {
            made[queue] += 1;
            messages.push(match queue % 2 {
                0 => Message::send(stream, (me, peer), bytes(me, peer, nth), nth),
                _ => Message::recv(stream, (peer, me), bytes(peer, me, nth), nth),
            });
        }
    }
    complete(rank, &comm, &messages).unwrap();
}

fn a_group_meets_calls_made_one_by_one(rank: &Rank) {
    let (comm, stream) = (rank.join(), rank.stream.as_ref());
    let end = |ends: (usize, usize), nth| match ends.0 == rank.rank {
        true => Message::send(stream, ends, LARGE, nth),
        false => Message::recv(stream, ends, LARGE, nth),
    };
    let mut messages = [end((0, 1), 0), end((0, 1), 1), end((1, 0), 2)];
    if rank.rank == 0 {
        messages.rotate_right(1);
    }
    messages.chunks(if rank.rank == 0 { 3 } else { 1 }).for_each(|some| complete(rank, &comm, some).unwrap());
}

fn small_sends_finish_without_their_receives(rank: &Rank) {
    let (comm, stream, (next, previous)) = (rank.join(), rank.stream.as_ref(), rank.neighbours());
    let send = |nth| complete(rank, &comm, &[Message::send(stream, (rank.rank, next), 4096, nth)]).unwrap();
    let recv = |comm, nth| complete(rank, comm, &[Message::recv(stream, (previous, rank.rank), 4096, nth)]).unwrap();
    (0..8).for_each(send);
    rank.meet();
    (0..8).for_each(|nth| recv(&comm, nth));
    rank.meet();
    // One even outlives its sender's communicator.
    if rank.rank == 0 {
        send(8);
        drop(comm);
        rank.meet();
    } else {
        rank.meet();
        (rank.rank == 1).then(|| recv(&comm, 8));
    }
}

fn a_group_spans_communicators_and_streams(rank: &Rank) {
    let (comms, other) = ([rank.join(), rank.join()], rank.new_stream());
    let streams = [rank.stream.as_ref(), other.as_ref()];
    let sum = Prepared::new(streams[0], &comms[0], Case::new(AllReduce, 1000));
    let messages = [0, 1].map(|which| [0, which].map(|stream| round_the_ring(rank, streams[stream], LARGE, which)));
    let mut group = Group::new();
    // The ranks take the communicators in opposite orders, and each has both on one stream.
    for which in [rank.rank, 1 - rank.rank] {
        for message in messages[which].iter().flatten() {
            group.push_transfers(&comms[which], &[message.transfer]).unwrap();
        }
    }
    group.push(&comms[0], &sum.call.with_stream(rank.raw_stream())).unwrap();
    // SAFETY: the buffers live until they have been read, on the streams of their calls.
    unsafe { group.submit().unwrap() };
    messages.iter().flatten().flatten().for_each(Message::verify);
    sum.verify();
}

/// A receive that waited on the GPU would keep the send behind it from starting.
fn siblings_send_on_the_null_stream(rank: &Rank) {
    let (comm, stream) = (rank.join(), rank.stream.as_ref());
    let message =
        if rank.rank == 0 { Message::send(stream, (0, 1), 8, 0) } else { Message::recv(stream, (0, 1), 8, 0) };
    if rank.rank < 2 {
        thread::sleep(A_WHILE * (1 - rank.rank as u32));
        // SAFETY: the buffer outlives the flush.
        unsafe { comm.transfer(&[message.transfer.with_stream(std::ptr::null_mut())]).unwrap() };
        comm.flush().unwrap();
        message.verify();
    }
    rank.meet();
}

fn one_thread_sends_for_every_rank(rank: &Rank) {
    let (comms, stream) = (Communicator::local(3, &Config::new()).unwrap(), rank.stream.as_ref());
    let (mut group, mut messages) = (Group::new(), Vec::new());
    for (me, comm) in comms.iter().enumerate() {
        messages.push(Message::recv(stream, ((me + 2) % 3, me), LARGE, 0));
        messages.push(Message::send(stream, (me, (me + 1) % 3), LARGE, 0));
        group.push_transfers(comm, &[messages[2 * me].transfer, messages[2 * me + 1].transfer]).unwrap();
    }
    // SAFETY: the buffers live until they have been read, on the stream of their calls.
    unsafe { group.submit().unwrap() };
    messages.iter().for_each(Message::verify);
}

fn slices_are_sent_on_any_device(rank: &Rank) {
    let (comm, me, (next, previous)) = (rank.join(), rank.rank, rank.neighbours());
    let (send, mut recv, group) = (vec![me as u32; 100_000], vec![99; 100_000], oxccl::Group::new());
    group.with(&comm).recv(&mut recv, previous).unwrap();
    group.with(&comm).send(&send, next).unwrap();
    assert!(group.estimate() > oxccl::Group::new().estimate());
    group.run().unwrap();
    assert!(recv == vec![previous as u32; 100_000]);

    // Rank r sends r + p elements to rank p, so that rank 0 sends nothing to itself.
    let ranges: Vec<_> = (0..rank.size).map(|peer| 10 * peer..10 * peer + me + peer).collect();
    let (send, mut recv): (Vec<_>, _) = ((0..30).map(|at| 100 * me as i32 + at).collect(), [-1; 30]);
    comm.all_to_all_v((&send, &ranges), (&mut recv, &ranges)).unwrap();
    let expected =
        |at: usize| ranges.get(at / 10).filter(|range| range.contains(&at)).map(|_| at / 10 * 100 + 10 * me + at % 10);
    assert!(recv.into_iter().eq((0..30).map(|at| expected(at).map_or(-1, |value| value as i32))), "{recv:?}");
}

fn a_graph_replays_messages(rank: &Rank) {
    let (comm, stream, other) = (rank.join(), rank.gpu_stream(), rank.new_stream().unwrap());
    let (peer, [forked, joined]) = (1 - rank.rank, [(); 2].map(|()| oxccl_gpu::Event::new(stream.gpu()).unwrap()));
    let buffers = |len| [(); 2].map(|()| DeviceBuffer::<u8>::zeroed(stream, len).unwrap());
    // More messages than a kernel's argument holds.
    let mut pairs: Vec<_> = [LARGE].into_iter().chain(1..20).map(buffers).collect();
    let graph = Graph::capture(stream, || {
        forked.record(stream).and_then(|()| forked.precede(&other))?;
        let group = oxccl::Group::new();
        for [send, recv] in &mut pairs {
            group.on(&comm, &other).recv(recv, peer)?;
            group.on(&comm, stream).send(send, peer)?;
        }
        group.run()?;
        joined.record(&other).and_then(|()| joined.precede(stream))
    });
    let graph = graph.unwrap();
    for replay in 0..3 {
        let data = |from, len| contents((from, 0), len, replay);
        pairs.iter_mut().for_each(|[send, _]| send.write(stream, 0, &data(rank.rank, send.len())).unwrap());
        rank.meet();
        // SAFETY: the buffers and the communicator outlive the wait below.
        unsafe { graph.launch(stream).unwrap() };
        comm.synchronize(stream).unwrap();
        assert!(
            pairs.iter().all(|[_, recv]| recv.to_vec(stream).unwrap() == data(peer, recv.len())),
            "replay {replay}"
        );
        complete(rank, &comm, &round_the_ring(rank, Some(stream), 100, replay)).unwrap();
    }
    rank.meet();
}

fn bad_messages_leave_the_communicator_usable(rank: &Rank) {
    let (comm, me, buffer) = (rank.join(), rank.rank, rank.buffer(&[1; 64], 0));
    let send = |buffer: *mut u8, count, peer| Transfer::send(buffer, count, DataType::F32, peer);
    let (data, null) = (buffer.as_ptr(), std::ptr::null_mut());
    for (transfers, kind, text) in [
        (vec![send(data, 1, 2)], ErrorKind::InvalidArgument, "peer 2 is out of range"),
        (vec![send(data, 1, 1 - me), send(null, 1, 0)], ErrorKind::InvalidArgument, "sendbuff is null"),
        (vec![send(data, usize::MAX, 0)], ErrorKind::InvalidArgument, "count"),
        (vec![send(data, 1, me)], ErrorKind::InvalidUsage, "1 sends to itself and 0 receives"),
        (vec![send(data, 1, me), Transfer::recv(data, 2, DataType::F32, me)], ErrorKind::InvalidUsage, "receives 8"),
    ] {
        // SAFETY: they are refused before any memory is used.
        assert_says(&unsafe { comm.transfer(&transfers) }.unwrap_err(), kind, &[text]);
    }
    if let Some(stream) = &rank.stream {
        // SAFETY: as above.
        let refusal = |transfers: &[Transfer]| unsafe { comm.transfer(transfers) }.unwrap_err();
        let one = send(data, 1, 1 - me);
        assert_says(&refusal(&vec![one; 40_000]), ErrorKind::InvalidUsage, &["can have 32768"]);
        let mixed = Graph::capture(stream, || Err(refusal(&[one, one.with_stream(stream.as_raw())])));
        assert_says(&mixed.unwrap_err(), ErrorKind::InvalidUsage, &["all must be captured or none"]);
    }
    complete(rank, &comm, &round_the_ring(rank, rank.stream.as_ref(), 100, 0)).unwrap();
}

fn a_receive_names_its_killed_sender(rank: &Rank) {
    let (comm, message) = (rank.join(), [Message::recv(rank.stream.as_ref(), (1, 0), 100, 0)]);
    if rank.rank == 1 {
        thread::sleep(A_WHILE);
        die();
    }
    let error = complete(rank, &comm, &message).unwrap_err();
    comm.abort();
    assert_says(&error, ErrorKind::Remote, &["recv", "rank 1, whose process has ended"]);
}

fn abort_ends_a_receive(rank: &Rank) {
    let (comm, message) = (rank.join(), [Message::recv(rank.stream.as_ref(), (1, 0), 100, 0)]);
    if rank.rank == 0 {
        let error = thread::scope(|scope| {
            scope.spawn(|| (thread::sleep(A_WHILE), comm.abort()));
            complete(rank, &comm, &message).unwrap_err()
        });
        assert_says(&error, ErrorKind::Aborted, &["rank 0 aborted"]);
        rank.stream.iter().for_each(|stream| stream.synchronize().unwrap());
    }
    rank.meet();
}
