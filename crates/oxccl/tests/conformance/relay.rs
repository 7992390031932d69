//! What only a GPU rank in a cluster has: rails, pinned slots, and a proxy thread.

use std::ffi::c_char;
use std::process::Command;
use std::sync::atomic::{AtomicI64, Ordering};
use std::{fs, thread};

use oxccl::raw::Collective::{AllGather, AllReduce, ReduceScatter};
use oxccl::raw::{Algorithm, Call, Put, Transfer, Wait};
use oxccl::{Communicator, DataType, Device, ErrorKind, ReduceOp};
use oxccl_gpu::Graph;
use oxccl_reference::Data;

use crate::buffer::{Buffer, POISON};
use crate::case::{Case, Prepared, Scale};
use crate::failures::{A_WHILE, SMALL, assert_says};
use crate::numerics::DATA_COLLECTIVES;
use crate::platform::{Backend, Platform};
use crate::rank::{Rank, raw};
use crate::scenario::{Scenario, scenario};
use crate::transfers::{Message, complete};
use crate::windows::{put, puts_arrive_before_their_signals, wait};

pub fn all() -> Vec<Scenario> {
    let paired = |it: &Platform| it.name.ends_with("paired_hosts");
    let alternating = |it: &Platform| it.name.ends_with("alternating_hosts");
    let rails = |it: &Platform| it.name.ends_with("paired_hosts") || it.name.ends_with("alternating_hosts");
    let threads = |it: &Platform| it.has_gpu() && it.name.ends_with("_threads");
    let hosts = |it: &Platform| it.has_gpu() && it.is_first_of_its_kind();
    let simulated = |it: &Platform| it.backend == Backend::Simulated && it.is_first_of_its_kind();
    vec![
        scenario!(rails_give_the_same_bits, [], cluster_sizes: &[6], applies: rails),
        scenario!(rails_take_many_pieces, [], cluster_sizes: &[4], applies: paired),
        scenario!(rails_run_on_the_null_stream, [], cluster_sizes: &[4], applies: paired),
        scenario!(a_neighbour_that_fails_in_set_up_is_named, [], cluster_sizes: &[4], applies: alternating),
        scenario!(neighbours_are_named_by_their_ranks, [], cluster_sizes: &[4], applies: rails),
        scenario!(a_graph_replays_messages_near_and_far, [], cluster_sizes: &[4], applies: rails),
        scenario!(
            neighbours_without_peer_access_use_the_relay, [], cluster_sizes: &[4], applies: paired,
            env: &[("NCCL_P2P_DISABLE", "1")]
        ),
        scenario!(siblings_relay_to_a_rank_on_the_cpu, [3], cluster_sizes: &[], applies: threads),
        scenario!(a_group_has_more_queues_than_slots, [26], cluster_sizes: &[], applies: threads),
        scenario!(puts_pile_up_until_their_wait, [], cluster_sizes: &[2], applies: hosts),
        scenario!(a_deregistered_window_takes_no_more_puts, [], cluster_sizes: &[2], applies: hosts),
        scenario!(an_idle_proxy_sleeps, [], cluster_sizes: &[2], applies: simulated),
        scenario!(registered_device_memory_is_not_staged, [], cluster_sizes: &[2], applies: simulated),
    ]
}

/// Elements of each part that are enough for the rails.
fn enough(case: Case) -> Case {
    let bytes = if case.collective.has_parts() { 128 << 10 } else { 256 << 10 };
    Case { count: bytes / case.dtype.size() + case.count, ..case }
}

fn verify_on_rails(rank: &Rank, comm: &Communicator, case: Case) {
    let call = Call::new(case.collective, std::ptr::null(), std::ptr::null_mut(), case.count, case.dtype);
    assert_eq!(comm.route(&call).unwrap().algorithm, Algorithm::Rails, "{case:?}");
    rank.verify(comm, case);
}

/// Hosts of two ranks, and of three, whose averages are scaled otherwise.
fn rails_give_the_same_bits(rank: &Rank) {
    use {DataType::*, ReduceOp::*};
    let comm = rank.join();
    let kinds = [
        (F32, Sum),
        (Bf16, Avg),
        (F16, Avg),
        (F8E4M3, Avg),
        (F8E5M2, Avg),
        (F8E4M3Fnuz, Avg),
        (F8E5M2Fnuz, Avg),
        (I32, Avg),
        (F64, Prod),
        (F16, Min),
    ];
    for (nth, (dtype, op)) in kinds.into_iter().enumerate() {
        let (collective, in_place, misaligned) = ([AllReduce, ReduceScatter][nth % 2], nth % 3 == 0, nth % 4 == 1);
        let case = Case { dtype, op, in_place, misaligned, data: Data::Hostile, ..Case::new(collective, nth) };
        verify_on_rails(rank, &comm, enough(case));
    }
    for (collective, scale) in [(AllReduce, Scale::InMemory), (ReduceScatter, Scale::Value)] {
        verify_on_rails(rank, &comm, enough(Case { dtype: Bf16, scale, ..Case::new(collective, 5) }));
    }
    for (count, in_place) in [(0, false), (3, true)] {
        verify_on_rails(rank, &comm, enough(Case { dtype: U8, in_place, ..Case::new(AllGather, count) }));
    }
    rank.verify(&comm, enough(Case { bias: true, ..Case::new(AllReduce, 0) }));
    assert_eq!(comm.route(&Call::barrier()).unwrap().algorithm, Algorithm::Planned);
}

/// The all-reduce's second rail has a piece fewer than its first, and the reduce-scatter has two stretches.
fn rails_take_many_pieces(rank: &Rank) {
    let comm = rank.join();
    for (collective, count) in [(AllReduce, (3 << 20) + 1), (ReduceScatter, (1 << 20) + 3), (AllGather, 600_001)] {
        verify_on_rails(rank, &comm, Case { dtype: DataType::F64, in_place: true, ..Case::new(collective, count) });
    }
}

fn verify_on_the_null_stream(rank: &Rank, comm: &Communicator, case: Case) {
    let prepared = Prepared::new(rank.stream.as_ref().filter(|_| comm.device() != Device::Cpu), comm, case);
    // SAFETY: the buffers outlive the flush.
    unsafe { comm.submit(&prepared.call).unwrap() };
    comm.flush().unwrap();
    prepared.verify();
}

/// Siblings on one GPU share that stream, so no kernel may wait for one that is queued after it.
fn rails_run_on_the_null_stream(rank: &Rank) {
    let comm = rank.join();
    for collective in [AllReduce, ReduceScatter, AllGather] {
        verify_on_the_null_stream(rank, &comm, enough(Case::new(collective, 0)));
    }
}

/// Rank 3 is the second of its host.
fn a_neighbour_that_fails_in_set_up_is_named(rank: &Rank) {
    let settings =
        if rank.rank == 3 { ["OXCCL_NVRTC_LIBRARY", "OXCCL_KERNEL_PATH"] } else { ["CONFORMANCE_UNUSED"; 2] };
    let error = rank.join_under(&settings.map(|name| (name, "/no/such/library"))).unwrap_err();
    match rank.rank {
        3 => assert_says(&error, ErrorKind::Device, &["cannot load NVRTC"]),
        1 => assert_says(&error, ErrorKind::Remote, &["rank 3 failed during set-up", "cannot load NVRTC"]),
        _ => assert_says(&error, ErrorKind::Remote, &["cannot load NVRTC"]),
    }
}

fn neighbours_are_named_by_their_ranks(rank: &Rank) {
    let (comm, stream) = (rank.join(), rank.stream.as_ref());
    let sender = (0..3).find(|&other| comm.hosts()[other] == comm.hosts()[3]).unwrap();
    let message = [match rank.rank {
        3 => Message::recv(stream, (sender, 3), 9, 0),
        _ => Message::send(stream, (sender, 3), 8, 0),
    }];
    for turn in [sender, 3] {
        rank.meet();
        if rank.rank == turn {
            let outcome = complete(rank, &comm, &message);
            let texts = [&format!("rank {sender} called send"), "rank 3 called recv"];
            if turn == 3 { assert_says(&outcome.unwrap_err(), ErrorKind::Mismatch, &texts) } else { outcome.unwrap() }
        }
    }
    rank.meet();
    comm.abort();
}

/// No message fits its ring or its slots. Only rank 0 has a group, whose two messages must move together.
fn a_graph_replays_messages_near_and_far(rank: &Rank) {
    const BYTES: usize = 7 << 20;
    let (comm, stream, me) = (rank.join(), rank.gpu_stream(), rank.rank);
    let hosts = comm.hosts();
    let near = (0..4).find(|&other| other != me && hosts[other] == hosts[me]).unwrap();
    let place = |rank: usize| hosts[..rank].contains(&hosts[rank]);
    let far = (0..4).find(|&other| hosts[other] != hosts[me] && place(other) == place(me)).unwrap();
    let (send, recv) = (
        |to| Message::send(Some(stream), (me, to), BYTES, 1),
        |from| Message::recv(Some(stream), (from, me), BYTES, 1),
    );
    // Rank 0's far message has to pass before the others let its near one through.
    let messages = match (hosts[me], place(me)) {
        (0, false) => [send(near), send(far)],
        (1, false) => [recv(far), send(near)],
        (1, true) => [recv(near), send(far)],
        _ => [recv(far), recv(near)],
    };
    let transfers = messages.each_ref().map(|message| message.transfer);
    // SAFETY: the buffers outlive the replays.
    let queue = || transfers.chunks(if me == 0 { 2 } else { 1 }).try_for_each(|some| unsafe { comm.transfer(some) });
    let graph = Graph::capture(stream, queue).unwrap();
    for _ in 0..2 {
        rank.meet();
        // SAFETY: the buffers and the communicator outlive the wait below.
        unsafe { graph.launch(stream).unwrap() };
        comm.synchronize(stream).unwrap();
        messages.iter().for_each(Message::verify);
    }
    rank.meet();
}

fn neighbours_without_peer_access_use_the_relay(rank: &Rank) {
    puts_arrive_before_their_signals(rank);
    rank.verify(&rank.join(), enough(Case::new(AllReduce, 0)));
}

/// Here no other process has the GPU, so kernels wait for the proxy themselves.
fn siblings_relay_to_a_rank_on_the_cpu(rank: &Rank) {
    let comm = rank.join_on(if rank.rank == 1 { Device::Cpu } else { rank.device });
    let stream = rank.stream.as_ref().filter(|_| rank.rank != 1);
    for (nth, collective) in DATA_COLLECTIVES.into_iter().enumerate() {
        // The first has more pieces than there are slots for.
        let count = if nth == 0 { 3_200_000 } else { 1001 };
        let case = Case { root: nth % 3, misaligned: true, ..Case::new(collective, count) };
        verify_on_the_null_stream(rank, &comm, case);
        let prepared = Prepared::new(stream, &comm, case);
        // SAFETY: the buffers outlive the flush.
        unsafe { comm.submit(&prepared.call.with_stream(raw(stream))).unwrap() };
        comm.flush().unwrap();
        prepared.verify();
    }
}

/// The peers come one after the other, and the last first, while the GPU's other messages hold all that they can.
fn a_group_has_more_queues_than_slots(rank: &Rank) {
    let comm = rank.join_on(if rank.rank == 0 { rank.device } else { Device::Cpu });
    let (stream, me, bytes) = (rank.stream.as_ref().filter(|_| rank.rank == 0), rank.rank, 530_001);
    let both = |peer| [Message::send(stream, (me, peer), bytes, 1), Message::recv(stream, (peer, me), bytes, 1)];
    if me == 0 {
        complete(rank, &comm, &Vec::from_iter((1..rank.size).flat_map(both))).unwrap();
    } else {
        (me + 1 < rank.size).then(|| rank.side.wait_signal(me + 1, 0, 1).unwrap());
        complete(rank, &comm, &both(0)).unwrap();
        rank.side.signal(me - 1, 0).unwrap();
    }
    rank.meet();
}

/// More puts than the kernel takes tasks, more bytes than the slots hold, and later ones over an earlier one.
/// The target deregisters behind a queued receive, and may then use the memory for anything.
fn a_deregistered_window_takes_no_more_puts(rank: &Rank) {
    let comm = rank.join();
    let (target, data) = (Buffer::shareable(rank.stream.as_ref(), &[POISON; 64], 0), rank.buffer(&[7; 64], 0));
    let (window, start) = target.register(&comm);
    let end = if rank.rank == 0 {
        Transfer::send(data.as_ptr(), 64, DataType::U8, 1)
    } else {
        Transfer::recv(data.as_ptr(), 64, DataType::U8, 0)
    };
    if rank.rank == 0 {
        put(rank, &comm, Put::new(data.as_ptr(), 64, DataType::U8, 1, window, start)).unwrap();
        thread::sleep(A_WHILE);
    }
    // SAFETY: the buffer outlives the wait for the stream.
    unsafe { comm.transfer(&[end.with_stream(rank.raw_stream())]).unwrap() };
    if rank.rank == 1 {
        comm.deregister_window(window).unwrap();
        wait(rank, &comm, Wait::new(0, 1)).unwrap();
        assert!(target.read() == [POISON; 64]);
    }
    rank.settle(&comm).unwrap();
    rank.meet();
}

fn puts_pile_up_until_their_wait(rank: &Rank) {
    const BYTES: usize = 13 << 20;
    const SMALL_PUTS: usize = 600;
    let (comm, stream) = (rank.join(), rank.stream.as_ref());
    let pattern = Vec::from_iter((0..BYTES).map(|at| (at % 251) as u8));
    let target = Buffer::shareable(stream, &vec![POISON; 2 * BYTES], 0);
    let (window, start) = target.register(&comm);
    let places =
        [(0, BYTES), (BYTES, BYTES)].into_iter().chain((0..SMALL_PUTS).map(|nth| (2 * BYTES - 3 * nth - 4, 3)));
    if rank.rank == 0 {
        let source = rank.buffer(&pattern, 1);
        for (offset, bytes) in places {
            put(rank, &comm, Put::new(source.as_ptr(), bytes, DataType::U8, 1, window, start + offset)).unwrap();
        }
        comm.flush().unwrap();
    } else {
        let mut expected = vec![0; 2 * BYTES];
        places.for_each(|(offset, bytes)| expected[offset..][..bytes].copy_from_slice(&pattern[..bytes]));
        wait(rank, &comm, Wait::new(0, 2 + SMALL_PUTS as u32)).unwrap();
        assert!(target.read() == expected);
    }
    rank.meet();
}

fn an_idle_proxy_sleeps(rank: &Rank) {
    let comm = rank.join();
    let switches = || {
        let statuses = fs::read_dir("/proc/self/task").unwrap().flatten().map(|task| task.path().join("status"));
        let status = statuses.flat_map(fs::read_to_string).find(|status| status.contains("oxccl-proxy")).unwrap();
        let is_asleep = status.contains("S (sleeping)");
        is_asleep.then(|| String::from_iter(status.lines().filter(|line| line.contains("ctxt_switches"))))
    };
    for _ in 0..2 {
        rank.verify(&comm, Case::new(AllReduce, SMALL));
        let stays_asleep = |_| {
            let before = switches();
            thread::sleep(A_WHILE / 4);
            before.is_some() && switches() == before
        };
        assert!((0..200).any(stays_asleep));
    }
}

/// The test plugin's NIC sees a GPU's memory shifted, which shows whether it or a kernel moved the bytes.
fn registered_device_memory_is_not_staged(rank: &Rank) {
    const BYTES: usize = 700_000;
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let path = folder.path().join("libnccl-net-toy.so");
    let sources = ["table.c", "connection.c"];
    let mut cc = Command::new(std::env::var_os("CC").unwrap_or("cc".into()));
    cc.current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../plugin/tests/plugin/c"));
    assert!(cc.args(["-shared", "-fPIC", "-DVERSION=10", "-o"]).arg(&path).args(sources).status().unwrap().success());
    // SAFETY: it has no initializer.
    let toy = unsafe { libloading::Library::new(&path) }.unwrap();
    // SAFETY: that is the function's type, and it returns one of the library's atomic variables.
    let set = |name: &std::ffi::CStr, value: usize| unsafe {
        let find = toy.get::<unsafe extern "C" fn(*const c_char) -> *const AtomicI64>("toy_variable").unwrap();
        (*find(name.as_ptr())).store(value as i64, Ordering::SeqCst);
    };
    // Host and device memory, but not the simulator's dma-bufs, which nothing can map.
    set(c"memory_kinds", 3);
    set(c"device_shift", BYTES);

    let comm = rank.join_under(&[("NCCL_NET_PLUGIN", path.to_str().unwrap())]).unwrap();
    let halves = |first: u8, second: u8| [vec![first; BYTES], vec![second; BYTES]].concat();
    let (before, is_sender) = ([halves(1, 2), halves(0, 0)][rank.rank].clone(), rank.rank == 0);
    let mut buffer = Buffer::shareable(rank.stream.as_ref(), &before, 0);
    let end = if is_sender {
        Transfer::send(buffer.as_ptr(), BYTES, DataType::U8, 1)
    } else {
        Transfer::recv(buffer.as_ptr(), BYTES, DataType::U8, 0)
    };
    for (registered, (first, second)) in [([0, 1], (0, 1)), ([1, 0], (2, 0)), ([1, 1], (0, 2)), ([0, 0], (1, 0))] {
        buffer.write(&before);
        // SAFETY: the buffer outlives the registration and the wait below.
        unsafe {
            let _held = comm.register_buffer(buffer.as_ptr(), registered[rank.rank] * BYTES).unwrap();
            comm.transfer(&[end.with_stream(rank.raw_stream())]).and_then(|()| rank.settle(&comm)).unwrap();
        }
        assert!(is_sender || buffer.read() == halves(first, second), "{registered:?}");
    }
    buffer.write(&before);
    let (window, start) = buffer.register(&comm);
    if is_sender {
        put(rank, &comm, Put::new(buffer.as_ptr(), BYTES, DataType::U8, 1, window, start)).unwrap();
        comm.flush().unwrap();
    } else {
        wait(rank, &comm, Wait::new(0, 1)).unwrap();
        assert!(buffer.read() == halves(0, 2));
    }
    rank.meet();
}
