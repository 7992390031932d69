//! Queues, graphs and kinds of memory.

use std::sync::Barrier;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Duration;

use oxccl::gpu::{DeviceBuffer, Stream};
use oxccl::raw::Call;
use oxccl::raw::Collective::AllReduce;
use oxccl::{DataType, ErrorKind, ReduceOp};
use oxccl_gpu::{Event, Graph};

use crate::buffer::Buffer;
use crate::case::{Case, Prepared};
use crate::numerics::DATA_COLLECTIVES;
use crate::platform::{Backend, Platform};
use crate::rank::Rank;
use crate::scenario::{Scenario, scenario};

/// Elements that go as packets, and elements that are staged.
pub const COUNTS: [usize; 2] = [100, 300_000];
const A_WHILE: Duration = Duration::from_millis(30);

pub fn all() -> Vec<Scenario> {
    let gpu = Platform::has_gpu;
    let gpu_threads = |platform: &Platform| platform.has_gpu() && platform.name.ends_with("_threads");
    let first_gpu = |platform: &Platform| platform.has_gpu() && platform.is_first_of_its_kind();
    let gpu_siblings = |it: &Platform| it.has_gpu() && (it.has_two_levels() || it.name.ends_with("_threads"));
    vec![
        scenario!(a_graph_replays_with_new_input_while_a_rank_lags, [2, 4, 8], cluster_sizes: &[2, 4], applies: gpu),
        scenario!(ten_thousand_calls_are_queued_without_a_wait, [8], cluster_sizes: &[2], applies: first_gpu),
        scenario!(calls_keep_their_order_across_streams, [2], applies: gpu),
        scenario!(the_null_stream_orders_device_memory, [3], cluster_sizes: &[3, 4], applies: gpu),
        scenario!(ranks_pass_different_kinds_of_memory, [3], cluster_sizes: &[3, 4], applies: gpu),
        scenario!(a_late_rank_may_allocate_and_free, [4], applies: gpu_siblings),
        scenario!(another_communicators_threads_may_allocate_and_free, [2], applies: gpu_threads),
        scenario!(
            communicators_run_side_by_side, [4],
            applies: gpu_siblings,
            env: &[("CUDA_DEVICE_MAX_CONNECTIONS", "32")]
        ),
        scenario!(a_failed_call_holds_its_stream, [2], applies: gpu, prints: &[("ranks disagree", 2)]),
        scenario!(
            a_replay_during_another_call_is_refused, [2],
            applies: |platform| platform.has_gpu() && platform.name.ends_with("gpus") || platform.name == "cuda_threads"
        ),
        scenario!(
            sharing_a_gpu_is_reported_once, [4],
            cluster_sizes: &[],
            applies: |platform| platform.has_gpu() && !platform.name.contains("gpus"),
            prints: &[("share a GPU", 1)]
        ),
        scenario!(
            device_memory_is_bounded_and_given_back, [1, 4],
            // A real GPU's free memory also changes with the other tests.
            applies: |platform| platform.has_threads() && platform.backend == Backend::Simulated
        ),
    ]
}

fn sum_of_ranks(rank: &Rank) -> u32 {
    (0..rank.size as u32).sum()
}

fn a_graph_replays_with_new_input_while_a_rank_lags(rank: &Rank) {
    let (comm, stream, n) = (rank.join(), rank.gpu_stream(), rank.size as u32);
    let (branch, [forked, joined]) =
        (Stream::new(stream.gpu()).unwrap(), [(); 2].map(|()| Event::new(stream.gpu()).unwrap()));
    let [mut small, mut large] = COUNTS.map(|count| DeviceBuffer::<u32>::zeroed(stream, count).unwrap());
    let mut eager = DeviceBuffer::<u32>::zeroed(stream, 1).unwrap();
    // Three calls, so that each replay starts on the other set of buffers. One is on a branch that nothing else orders.
    let graph = Graph::capture(stream, || {
        forked.record(stream).and_then(|()| forked.precede(&branch))?;
        comm.on(stream).all_reduce_in_place(&mut small, ReduceOp::Sum)?;
        comm.on(&branch).all_reduce_in_place(&mut large, ReduceOp::Sum)?;
        comm.on(stream).all_reduce_in_place(&mut small, ReduceOp::Sum)?;
        joined.record(&branch).and_then(|()| joined.precede(stream))
    });
    let graph = graph.unwrap();
    rank.meet();
    for replay in 0..6 {
        for buffer in [&mut small, &mut large] {
            buffer.write(stream, 0, &vec![replay + rank.rank as u32; buffer.len()]).unwrap();
        }
        if rank.rank == replay as usize % rank.size {
            thread::sleep(A_WHILE);
        }
        // SAFETY: the buffers and the communicator outlive the wait below.
        unsafe { graph.launch(stream).unwrap() };
        if replay % 3 == 0 {
            comm.on(stream).broadcast(&mut eager, 0).unwrap();
        }
        comm.synchronize(stream).unwrap();
        let sum = n * replay + sum_of_ranks(rank);
        assert!(small.to_vec(stream).unwrap() == vec![n * sum; small.len()], "replay {replay}");
        assert!(large.to_vec(stream).unwrap() == vec![sum; large.len()], "replay {replay}");
    }
    rank.meet();
}

fn ten_thousand_calls_are_queued_without_a_wait(rank: &Rank) {
    const CALLS: u32 = 10_000;
    let (comm, stream) = (rank.join(), rank.gpu_stream());
    // Each call adds rank 1's 1 to rank 0's running total, so none can be lost or repeated.
    let mut total = DeviceBuffer::from_slice(stream, &[u32::from(rank.rank == 1); 4]).unwrap();
    for _ in 0..CALLS {
        comm.on(stream).reduce_in_place(&mut total, ReduceOp::Sum, 0).unwrap();
    }
    comm.on(stream).all_reduce_in_place(&mut total, ReduceOp::Max).unwrap();
    comm.synchronize(stream).unwrap();
    assert_eq!(total.to_vec(stream).unwrap(), [CALLS; 4]);
}

fn calls_keep_their_order_across_streams(rank: &Rank) {
    let (comm, stream) = (rank.join(), rank.gpu_stream());
    let streams = [(); 3].map(|()| Stream::new(stream.gpu()).unwrap());
    for count in COUNTS {
        let mut data = DeviceBuffer::from_slice(stream, &vec![1u32; count]).unwrap();
        thread::sleep(A_WHILE * rank.rank as u32);
        for stream in streams.iter().cycle().take(12) {
            comm.on(stream).all_reduce_in_place(&mut data, ReduceOp::Sum).unwrap();
        }
        comm.flush().unwrap();
        assert!(data.to_vec(stream).unwrap() == vec![1 << 12; count]);
    }
}

/// Threads share the null stream, so their kernels cannot run at the same time.
fn the_null_stream_orders_device_memory(rank: &Rank) {
    let comm = rank.join();
    for (collective, count) in DATA_COLLECTIVES.into_iter().flat_map(|collective| COUNTS.map(|n| (collective, n))) {
        let prepared = Prepared::new(rank.stream.as_ref(), &comm, Case::new(collective, count));
        // SAFETY: the buffers outlive the flush.
        unsafe { comm.submit(&prepared.call).unwrap() };
        comm.flush().unwrap();
        prepared.verify();
    }
}

fn ranks_pass_different_kinds_of_memory(rank: &Rank) {
    let comm = rank.join();
    for count in COUNTS {
        // Rank 0 has device memory, rank 1 pageable memory, and the others one of each.
        let memory = |on_device: bool| rank.stream.as_ref().filter(|_| on_device);
        let send = Buffer::new(memory(rank.rank != 1), &vec![rank.rank as u8 + 1; count], 0);
        let recv = Buffer::new(memory(rank.rank == 0), &vec![0; count], 0);
        let call = Call::new(AllReduce, send.as_ptr(), recv.as_ptr(), count, DataType::U8);
        if rank.rank == 0 {
            rank.complete(&comm, call).unwrap();
        } else {
            // SAFETY: the buffers have `count` bytes, and a call on pageable memory has finished when it returns.
            unsafe { comm.submit(&call).unwrap() };
        }
        assert!(recv.read() == vec![(sum_of_ranks(rank) as usize + rank.size) as u8; count]);
    }
}

/// A free waits for every kernel of the process, among them any that waits for the rank that frees.
fn a_late_rank_may_allocate_and_free(rank: &Rank) {
    let (comm, stream) = (rank.join(), rank.gpu_stream());
    let mut data = DeviceBuffer::from_slice(stream, &[1u32]).unwrap();
    for late in 0..rank.size {
        if rank.rank == late {
            thread::sleep(A_WHILE);
            drop(DeviceBuffer::<u8>::zeroed(stream, 1 << 20).unwrap());
        }
        comm.on(stream).all_reduce_in_place(&mut data, ReduceOp::Sum).unwrap();
    }
    comm.synchronize(stream).unwrap();
    assert_eq!(data.to_vec(stream).unwrap(), [4 * 4 * 4 * 4]);
}

/// A free between two siblings' launches waits for the first kernel, and holds up the second launch.
fn another_communicators_threads_may_allocate_and_free(rank: &Rank) {
    let (comm, other, stream) = (rank.join(), rank.join(), rank.gpu_stream());
    let mut data = DeviceBuffer::from_slice(stream, &[0u32]).unwrap();
    let mut launches =
        || rank.count_launches(|| comm.on(stream).all_reduce_in_place(&mut data, ReduceOp::Sum).unwrap());
    assert!(launches().is_none_or(|launches| launches == 1));
    let (has_begun, is_over) = (Barrier::new(2), AtomicBool::new(false));
    let gpu = stream.gpu();
    thread::scope(|scope| {
        scope.spawn(|| {
            let stream = Stream::new(gpu).unwrap();
            other.on(&stream).barrier().unwrap();
            has_begun.wait();
            while !is_over.load(Ordering::Relaxed) {
                drop(DeviceBuffer::<u8>::zeroed(&stream, 4 << 20).unwrap());
            }
        });
        has_begun.wait();
        assert!((0..100).all(|_| launches().is_none_or(|launches| launches == 2)));
        is_over.store(true, Ordering::Relaxed);
    });
    comm.synchronize(stream).unwrap();
}

/// Together they have more blocks than the GPU can hold, unless each rank shrinks its grid.
fn communicators_run_side_by_side(rank: &Rank) {
    let comms = [(); 6].map(|()| rank.join());
    let gpu = rank.gpu_stream().gpu();
    // Across hosts, no thread may free memory while another's call waits.
    let streams = [(); 6].map(|()| Stream::new(gpu).unwrap());
    let mut buffers = streams.each_ref().map(|stream| DeviceBuffer::from_slice(stream, &vec![1f32; 1 << 20]).unwrap());
    rank.meet();
    thread::scope(|scope| {
        for ((comm, stream), data) in comms.iter().zip(&streams).zip(&mut buffers) {
            scope.spawn(move || {
                for _ in 0..5 {
                    comm.on(stream).all_reduce_in_place(data, ReduceOp::Sum).unwrap();
                }
                comm.synchronize(stream).unwrap();
                assert!(data.to_vec(stream).unwrap() == vec![1024.0; 1 << 20]);
            });
        }
    });
    rank.meet();
}

fn a_failed_call_holds_its_stream(rank: &Rank) {
    let (comm, stream) = (rank.join(), rank.gpu_stream());
    let mut data = DeviceBuffer::<f32>::zeroed(stream, 10 + rank.rank).unwrap();
    let queued = comm.on(stream).all_reduce_in_place(&mut data, ReduceOp::Sum);
    assert!(queued.and_then(|()| comm.synchronize(stream)).unwrap_err().message().contains("ranks disagree"));
    thread::sleep(10 * A_WHILE);
    assert!(!stream.is_idle().unwrap());
    rank.meet();
    drop(comm);
    stream.synchronize().unwrap();
}

fn a_replay_during_another_call_is_refused(rank: &Rank) {
    let (comm, stream) = (rank.join(), rank.gpu_stream());
    if rank.rank == 0 {
        let other = Stream::new(stream.gpu()).unwrap();
        let graphs = [(); 2].map(|()| Graph::capture(stream, || comm.on(stream).barrier()).unwrap());
        // SAFETY: dropping the communicator waits for the replays.
        unsafe { graphs[0].launch(stream).and_then(|()| graphs[1].launch(&other)).unwrap() };
        let error = comm.synchronize(stream).unwrap_err();
        comm.abort();
        assert!(error.kind() == ErrorKind::InvalidUsage && error.message().contains("during another call"), "{error}");
    }
    rank.meet();
}

fn sharing_a_gpu_is_reported_once(rank: &Rank) {
    (0..2).for_each(|_| rank.verify(&rank.join(), Case::new(AllReduce, 1)));
}

fn device_memory_is_bounded_and_given_back(rank: &Rank) {
    let free = || rank.free_gpu_memory();
    let before = free();
    let comm = rank.join();
    let used = (before - free()) / rank.size;
    assert!(if rank.size == 1 { used == 0 } else { used > 0 && used <= 64 << 20 }, "{used} bytes a rank");
    drop(comm);
    assert_eq!(free(), before);
}
