//! What a GPU rank's stream does after an abort, and what its peers make of that.

use std::ffi::{CStr, c_char, c_void};
use std::{env, ptr, thread};

use oxccl::gpu::{DeviceBuffer, Stream};
use oxccl::raw::Collective::AllReduce;
use oxccl::raw::{Call, Put, Wait};
use oxccl::{Config, DataType, ErrorKind, ReduceOp};
use oxccl_gpu::{Graph, Pinned};

use crate::buffer::Buffer;
use crate::case::Case;
use crate::failures::{A_WHILE, SMALL, assert_says};
use crate::platform::{Backend, Platform};
use crate::rank::Rank;
use crate::scenario::{Scenario, scenario};
use crate::transfers::{Message, complete};
use crate::windows::{large, put, wait};

pub fn all() -> Vec<Scenario> {
    let reach = |platform: &Platform| platform.has_gpu() && platform.reaches_peers();
    // Siblings' waits are on the host, and their frees wait for each other's kernels.
    let apart = |platform: &Platform| platform.has_gpu() && platform.reaches_peers() && platform.has_processes();
    // Most do not suit a cluster, where no rank maps another's memory and an abort may overtake the calls before it.
    vec![
        scenario!(
            a_rank_whose_gpu_has_faulted_can_leave, [3],
            applies: |it| it.has_gpu() && matches!(it.name.split_once('_').unwrap().1, "processes" | "hosts")
        ),
        scenario!(windows_outlast_the_work_of_an_aborted_rank, [2], cluster_sizes: &[], applies: apart),
        scenario!(puts_behind_an_aborted_wait_write_nothing, [2], cluster_sizes: &[], applies: apart),
        scenario!(a_late_rank_leaves_an_aborted_ranks_window_alone, [2], cluster_sizes: &[], applies: reach),
        scenario!(what_an_aborted_call_left_is_not_received, [2], applies: |it| it.has_gpu() && it.has_threads()),
        scenario!(
            buffers_do_not_wait_for_a_held_stream, [2],
            applies: |it| it.has_gpu() && it.is_first_of_its_kind(),
            env: &[("OXCCL_WARN_AFTER", "0.3")],
            prints: &[("its unfinished calls hold their streams", 2)]
        ),
        scenario!(
            a_free_that_has_begun_returns_at_a_failure, [2],
            applies: |it| matches!(it.name, "sim_processes" | "cuda_processes")
        ),
    ]
}

fn buffers_do_not_wait_for_a_held_stream(rank: &Rank) {
    const BYTES: usize = 8 << 20;
    let (comm, stream) = (rank.join(), rank.gpu_stream());
    let mut data = DeviceBuffer::<f32>::zeroed(stream, SMALL + rank.rank).unwrap();
    let large = [DeviceBuffer::<u8>::zeroed, DeviceBuffer::shareable].map(|make| make(stream, BYTES).unwrap());
    let [pinned, spare] = [4096; 2].map(|bytes| Pinned::new(stream.gpu(), bytes).unwrap());
    rank.meet();
    // Among siblings, the call itself may hear of the failure.
    let _ = comm.on(stream).all_reduce_in_place(&mut data, ReduceOp::Sum);
    let error = data.to_vec(stream).unwrap_err();
    assert_eq!(comm.check(), Err(error));

    let before = rank.free_gpu_memory();
    drop((data, large, pinned));
    assert_eq!(stream.is_idle(), Ok(false));
    rank.meet();
    comm.abort();
    rank.meet();
    // With no failure left, a free returns only after those before it.
    drop(spare);
    // A real GPU's free memory also changes with the other tests.
    if rank.platform.backend == Backend::Simulated {
        assert!(rank.free_gpu_memory() >= before + 2 * BYTES);
    }
    rank.meet();
}

fn a_free_that_has_begun_returns_at_a_failure(rank: &Rank) {
    let (comm, stream) = (rank.join(), rank.gpu_stream());
    let mut data = DeviceBuffer::<f32>::zeroed(stream, SMALL).unwrap();
    rank.meet();
    if rank.rank == 0 {
        comm.on(stream).all_reduce_in_place(&mut data, ReduceOp::Sum).unwrap();
        drop(data);
        assert_eq!(stream.is_idle(), Ok(false));
        assert_says(&comm.check().unwrap_err(), ErrorKind::Remote, &["rank 1, which aborted"]);
    } else {
        thread::sleep(A_WHILE);
        comm.abort();
    }
    rank.meet();
}

/// The put is a copy, which runs whatever has happened, behind another communicator's wait.
fn windows_outlast_the_work_of_an_aborted_rank(rank: &Rank) {
    let (comm, other, stream) = (rank.join_with(Config::new().zero_ctas()), rank.join(), rank.gpu_stream());
    let buffer = Buffer::shareable(Some(stream), &[rank.rank as u8; 64], 0);
    let (window, start) = buffer.register(&comm);
    if rank.rank == 0 {
        other.on(stream).wait_signal(1, 0, 1).unwrap();
        put(rank, &comm, Put::new(buffer.as_ptr(), 64, DataType::U8, 1, window, start)).unwrap();
        comm.abort();
        drop(comm);
        rank.meet();
    } else {
        rank.meet();
        other.on(stream).signal(0, 0).unwrap();
    }
    other.synchronize(stream).unwrap();
    rank.meet();
    assert_eq!(buffer.read(), [0; 64]);
}

/// The wait is a kernel's, or under the zero CTA policy that of a stream in a barrier.
fn puts_behind_an_aborted_wait_write_nothing(rank: &Rank) {
    for (zero_ctas, is_barrier) in [(false, false), (true, false), (true, true)] {
        let (comm, stream) =
            (rank.join_with(if zero_ctas { Config::new().zero_ctas() } else { Config::new() }), rank.gpu_stream());
        let (target, sources) =
            (Buffer::shareable(Some(stream), &[0; 8], 0), [1, 2].map(|it| rank.buffer(&[it; 8], 0)));
        let (window, start) = target.register(&comm);
        if rank.rank == 0 {
            let puts = sources.each_ref().map(|source| Put::new(source.as_ptr(), 8, DataType::U8, 1, window, start));
            // With nothing ahead of it, the policy leaves only the signal to a kernel.
            let launches = rank.count_launches(|| put(rank, &comm, puts[0]).and_then(|()| rank.settle(&comm)).unwrap());
            assert!(launches.is_none_or(|launches| launches == 2 - u64::from(zero_ctas)));
            if is_barrier { comm.on(stream).barrier() } else { comm.on(stream).wait_signal(1, 0, 1) }.unwrap();
            put(rank, &comm, puts[1]).unwrap();
            comm.abort();
            stream.synchronize().unwrap();
        }
        rank.meet();
        if rank.rank == 1 {
            wait(rank, &comm, Wait::new(0, 1)).unwrap();
            assert_eq!(target.read(), [1; 8]);
            let error = wait(rank, &comm, Wait::new(0, 1)).unwrap_err();
            comm.abort();
            assert_says(&error, ErrorKind::Remote, &["rank 0, which aborted"]);
        }
        rank.meet();
    }
}

/// After a kernel has trapped, the driver refuses all of its process's work.
fn a_rank_whose_gpu_has_faulted_can_leave(rank: &Rank) {
    let comms = [rank.join(), rank.join()];
    let (stream, buffer) = (rank.gpu_stream(), Buffer::shareable(rank.stream.as_ref(), &[0; 8], 0));
    buffer.register(&comms[0]);
    comms.iter().for_each(|comm| rank.verify(comm, Case::new(AllReduce, SMALL)));
    rank.meet();
    if rank.rank == 0 {
        trap(stream);
        assert_says(&stream.synchronize().unwrap_err(), ErrorKind::Device, &["CUDA_ERROR_"]);
        comms[1].abort();
        drop(comms);
    } else {
        for (comm, fate) in comms.iter().zip(["CUDA_ERROR_", "which aborted"]) {
            assert_says(&rank.complete(comm, Call::barrier()).unwrap_err(), ErrorKind::Remote, &["rank 0", fate]);
            let shrunk = comm.shrink(&comm.lost_ranks().unwrap(), None).unwrap();
            assert_eq!(shrunk.size(), 2);
            rank.verify(&shrunk, Case::new(AllReduce, SMALL));
        }
    }
    rank.meet();
}

fn trap(stream: &Stream) {
    const SOURCE: &CStr = c".version 7.0\n.target sm_70\n.address_size 64\n.visible .entry fall() { trap; }";
    type Handle = *mut c_void;
    type Launch = extern "C" fn(Handle, u32, u32, u32, u32, u32, u32, u32, Handle, Handle, Handle) -> i32;
    let simulator = env::var_os("OXCCL_CUDA_LIBRARY");
    // SAFETY: the library is loaded already, and the functions have these types.
    stream.gpu().run_in_context(&mut || unsafe {
        let driver = libloading::Library::new(simulator.clone().unwrap_or("libcuda.so.1".into())).unwrap();
        if let Ok(fault) = driver.get::<extern "C" fn()>("oxccl_sim_fault") {
            return fault();
        }
        let [mut module, mut kernel, null] = [ptr::null_mut(); 3];
        let load = driver.get::<extern "C" fn(&mut Handle, *const c_char) -> i32>("cuModuleLoadData").unwrap();
        let find =
            driver.get::<extern "C" fn(&mut Handle, Handle, *const c_char) -> i32>("cuModuleGetFunction").unwrap();
        assert_eq!(load(&mut module, SOURCE.as_ptr()), 0);
        assert_eq!(find(&mut kernel, module, c"fall".as_ptr()), 0);
        assert_eq!(
            driver.get::<Launch>("cuLaunchKernel").unwrap()(kernel, 1, 1, 1, 1, 1, 1, 0, stream.as_raw(), null, null),
            0
        );
    });
}

/// A graph, so that siblings do not meet on the host.
fn a_late_rank_leaves_an_aborted_ranks_window_alone(rank: &Rank) {
    let (comm, stream, bytes) = (rank.join(), rank.gpu_stream(), large(rank, DataType::U8));
    let mut buffer = Buffer::shareable(Some(stream), &vec![1; bytes], 0);
    buffer.register(&comm);
    let call = Call::new(AllReduce, buffer.as_ptr(), buffer.as_ptr(), bytes, DataType::U8).with_stream(stream.as_raw());
    // SAFETY: the buffer outlives the replay.
    let graph = Graph::capture(stream, || unsafe { comm.submit(&call) }).unwrap();
    for turn in 0..2 {
        if rank.rank == turn {
            // SAFETY: the buffer and the communicator outlive the wait below.
            unsafe { graph.launch(stream).unwrap() };
            thread::sleep(A_WHILE);
            let outcome = if turn == 0 { Ok(()) } else { comm.synchronize(stream) };
            comm.abort();
            stream.synchronize().unwrap();
            buffer.write(&vec![7; bytes]);
            assert_eq!(outcome.map_err(|error| error.kind()), [Ok(()), Err(ErrorKind::Remote)][turn]);
        }
        rank.meet();
    }
    assert!(buffer.read() == vec![7; bytes]);
}

/// Siblings' messages are copies, so this one is sent though the wait before it was given up.
fn what_an_aborted_call_left_is_not_received(rank: &Rank) {
    let (comm, stream) = (rank.join(), rank.gpu_stream());
    let message = [[Message::send, Message::recv][rank.rank](Some(stream), (0, 1), 8, 0)];
    rank.meet();
    if rank.rank == 0 {
        let graph = Graph::capture(stream, || comm.on(stream).wait_signal(1, 0, 1)).unwrap();
        // SAFETY: the buffer and the communicator outlive the wait below.
        unsafe { graph.launch(stream).and_then(|()| comm.transfer(&[message[0].transfer])).unwrap() };
        comm.abort();
        stream.synchronize().unwrap();
    }
    rank.meet();
    if rank.rank == 1 {
        let error = complete(rank, &comm, &message).unwrap_err();
        comm.abort();
        assert_says(&error, ErrorKind::Remote, &["rank 0, which aborted"]);
    }
    rank.meet();
}
