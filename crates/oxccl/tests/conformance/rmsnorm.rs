//! The all-reduce with RMSNorm.

use oxccl::DataType::{Bf16, F8E4M3, F16, F32};
use oxccl::gpu::DeviceBuffer;
use oxccl::raw::Collective::AllReduce;
use oxccl::raw::{Algorithm, Call, Group};
use oxccl::{Config, Device, ErrorKind, Residual};
use oxccl_gpu::Graph;
use oxccl_reference::Data;

use crate::case::{self, Case};
use crate::failures::{SMALL, assert_says};
use crate::normed::{Buffers, Normed, Prepared, variants};
use crate::platform::{Backend, Platform};
use crate::rank::Rank;
use crate::scenario::{Scenario, scenario};

pub fn all() -> Vec<Scenario> {
    let on_gpus = |it: &Platform| it.has_gpu() && it.is_first_of_its_kind();
    let maps_windows = |it: &Platform| it.reaches_peers() && it.name != "sim_mixed";
    let has_time = |it: &Platform| it.takes_heavy_work() && it.name != "sim_hosts";
    let has_little_room = |it: &Platform| matches!(it.name, "cpu_threads" | "sim_gpus_no_access" | "cuda_through_host");
    let is_typical = |it: &Platform| it.takes_heavy_work() || it.is_first_of_its_kind();
    let signs_its_own_way = |it: &Platform| it.is_first_of_its_kind() || it.name.ends_with("with_cpu");
    let record = |_| &["were all_reduce_rmsnorm #1, "][..];
    vec![
        scenario!(rmsnorm_of_any_shape, [1, 2, 3], cluster_sizes: &[4], applies: has_time),
        scenario!(rmsnorm_of_any_number_of_ranks, [2, 5, 9], cluster_sizes: &[2, 6]),
        scenario!(rmsnorm_of_huge_tokens, [3], cluster_sizes: &[], applies: has_little_room),
        scenario!(rmsnorm_reads_windows, [3], cluster_sizes: &[], applies: maps_windows),
        scenario!(rmsnorm_joins_groups_and_graphs, [2], applies: is_typical),
        scenario!(rmsnorm_follows_the_copy_engines, [2], cluster_sizes: &[], applies: on_gpus),
        scenario!(rmsnorm_takes_slices_and_device_buffers, [2], applies: Platform::is_first_of_its_kind),
        scenario!(rmsnorm_disagreements_are_named, [2], applies: signs_its_own_way, mentions: record),
    ]
}

/// Tokens of 1,024 elements that are too many for a GPU's packets, even by half.
const MANY: usize = 1300;

/// Only a real GPU has the time for every variant of every shape.
fn rmsnorm_of_any_shape(rank: &Rank) {
    let (comm, has_time) = (rank.join(), rank.platform.backend == Backend::Cuda);
    let small = [(1, 1), (5, 7), (2, 255), (9, 264), (1, 2048), (40, 1024), (3, 4099), (2, 8192), (1, 16392)];
    let large = [(500, 1001), (310, 2560), (MANY, 1024), (31, 20_008), (201, 3001)];
    let mut nth = 0;
    for (shapes, most) in [(&small[..], if has_time { 21 } else { 4 }), (&large, if has_time { 4 } else { 1 })] {
        for &(tokens, hidden) in shapes {
            for case in variants(tokens, hidden).collect::<Vec<_>>().into_iter().cycle().skip(nth).take(most) {
                let data = if nth % 2 == 1 { Data::Hostile } else { Data::Ordinary };
                let (misaligned, epsilon) = ([0, 0, 0, 1, usize::MAX][nth % 5], [1e-5, 0.0, 0.5, 1e-6][nth % 4]);
                rank.verify_normed(&comm, Normed { data, misaligned, epsilon, ..case });
                nth += 1;
            }
        }
    }
    rank.verify_normed(&comm, Normed::new(0, 8, Bf16));
    if has_time {
        // It takes many rounds on one host, and two stretches on the rails.
        rank.verify_normed(&comm, Normed::new(5000, 4096, Bf16));
    }
}

/// Plain calls come between, which use the same staging buffers in other ways.
fn rmsnorm_of_any_number_of_ranks(rank: &Rank) {
    let (comm, mut types) = (rank.join(), [Bf16, F16, F32].into_iter().cycle().skip(rank.size));
    // The last is too large for a GPU's packets, and large enough for the rails.
    for tokens in [1, 9, (520 / (rank.size - 1)).max(130)] {
        let dtype = types.next().unwrap();
        rank.verify_normed(&comm, Normed::new(tokens, 2048 / dtype.size(), dtype));
        rank.verify(&comm, Case::new(AllReduce, tokens * 100));
    }
}

/// GPUs have small staging buffers if those are on the host. A token is larger than they are, and than a round of the
/// CPU's. Then a call takes enough rounds to use each slot again.
fn rmsnorm_of_huge_tokens(rank: &Rank) {
    let comm = rank.join();
    rank.verify_normed(&comm, Normed::new(1, 800_001, F32));
    rank.verify_normed(&comm, Normed::new(2500, 1024, F32));
}

fn rmsnorm_reads_windows(rank: &Rank) {
    let comm = rank.join();
    let cases = [Normed::new(MANY / 2, 1024, Bf16), Normed { misaligned: 2, ..Normed::new(540, 1001, F32) }];
    for case in cases.into_iter().chain([Normed::new(2, 256, F16)]) {
        let prepared = Prepared::new(rank.stream.as_ref(), &comm, Normed { shareable: true, ..case });
        let (window, _) = prepared.buffers[0].buffer.register(&comm);
        assert_eq!(comm.route(&prepared.call).unwrap().algorithm == Algorithm::Direct, case.tokens > 2);
        rank.complete(&comm, prepared.call).unwrap();
        prepared.verify();
        comm.deregister_window(window).unwrap();
    }
}

fn rmsnorm_joins_groups_and_graphs(rank: &Rank) {
    let (comm, stream) = (rank.join(), rank.stream.as_ref());
    let fp8 = Normed { fp8: Some(F8E4M3), has_scale: true, ..Normed::new(2, 512, F16) };
    let mut normed =
        [Normed::new(1, 256, Bf16), fp8, Normed::new(520, 1024, Bf16)].map(|it| Prepared::new(stream, &comm, it));
    let mut plain = case::Prepared::new(stream, &comm, Case::new(AllReduce, SMALL));
    let calls = [plain.call, normed[0].call, normed[1].call, plain.call, normed[2].call];
    let submit = || {
        let mut group = Group::new();
        calls.iter().try_for_each(|call| group.push(&comm, &call.with_stream(rank.raw_stream())))?;
        // SAFETY: the buffers outlive the waits below.
        unsafe { group.submit() }
    };
    let graph = stream.map(|stream| Graph::capture(stream, submit).unwrap());
    for replays in [false, true, true] {
        rank.meet();
        match graph.as_ref().zip(stream).filter(|_| replays) {
            // SAFETY: as above.
            Some((graph, stream)) => unsafe { graph.launch(stream).unwrap() },
            None => submit().unwrap(),
        }
        rank.settle(&comm).unwrap();
        normed.iter().for_each(Prepared::verify);
        plain.verify();
        normed.iter_mut().for_each(Prepared::reset);
        plain.reset();
    }
}

fn rmsnorm_follows_the_copy_engines(rank: &Rank) {
    let comm = rank.join_with(Config::new().zero_ctas());
    variants(30, 1000).take(4).for_each(|case| rank.verify_normed(&comm, case));
}

/// On a GPU, slices are pageable memory.
fn rmsnorm_takes_slices_and_device_buffers(rank: &Rank) {
    let comm = rank.join();
    // With the residual the sum is [1, -7, 2, 2], whose tokens have mean squares of 25 and 4.
    let (input, old) = ([[1f32, -3.0, 0.0, 1.0], [-1.0, -3.0, 1.0, 1.0]][rank.rank], [1f32, -1.0, 1.0, 0.0]);
    let (weight, new, normed) = ([5f32, 10.0], [1f32, -7.0, 2.0, 2.0], [1f32, -14.0, 5.0, 10.0]);
    let (mut data, mut residual) = (input, old);
    comm.all_reduce_rmsnorm_in_place(&mut data, Residual::Add(&mut residual[..]), (&weight, 0.0)).unwrap();
    assert_eq!((data, residual), (normed, new));

    let (mut codes, half) = ([oxccl::F8E4M3(0); 4], new.map(|it| it / 2.0));
    comm.all_reduce_rmsnorm(&half, &mut codes, Residual::Start(&mut data[..]), (&weight, 0.0), Some(&[0.5])).unwrap();
    assert_eq!((codes.map(|code| code.0), data), ([0x40, 0xde, 0x52, 0x5a], new), "2, -28, 10 and 20");

    let mut refuses = |data: &[f32], weight: &[f32], text: &str| {
        let error = comm.all_reduce_rmsnorm(data, &mut codes, Residual::None, (weight, 0.0), None).unwrap_err();
        assert_says(&error, ErrorKind::InvalidArgument, &["all_reduce_rmsnorm", text]);
    };
    refuses(&input, &[], "weight is empty");
    refuses(&input, &[1.0; 3], "4 elements are no whole number of tokens");
    refuses(&weight, &weight, "recv has 4 elements, not 2");
    refuses(&input, &weight, "an fp8 output needs a residual_out");

    let Device::Gpu(_) = rank.device else { return };
    let stream = rank.gpu_stream();
    let [mut data, mut residual, weight] = [&input[..], &old, &weight].map(|values| {
        let mut buffer = DeviceBuffer::zeroed(stream, values.len()).unwrap();
        buffer.write(stream, 0, values).map(|()| buffer).unwrap()
    });
    comm.on(stream).all_reduce_rmsnorm_in_place(&mut data, Residual::Add(&mut residual), (&weight, 0.0)).unwrap();
    comm.synchronize(stream).unwrap();
    assert_eq!([data, residual].map(|it| it.to_vec(stream).unwrap()), [normed, new]);

    let mut prepared = Prepared::new(Some(stream), &comm, Normed::new(1, 2, F32));
    prepared.call.norm.iter_mut().for_each(|norm| norm.weight = normed.as_ptr().cast());
    assert_says(&rank.complete(&comm, prepared.call).unwrap_err(), ErrorKind::InvalidArgument, &["weight is pageable"]);
}

/// The failure also prints the recorder's last calls.
fn rmsnorm_disagreements_are_named(rank: &Rank) {
    let usual = Normed::new(4, 64, Bf16);
    let cases = [
        (Some(Normed::new(2, 128, Bf16)), ["4 tokens and hidden size 64", "2 tokens and hidden size 128"]),
        (Some(Normed::new(9000, 64, Bf16)), ["4 tokens", "9000 tokens"]),
        (Some(Normed::new(4, 64, F16)), ["type bf16", "type f16"]),
        (Some(Normed { epsilon: 1.000_000_1e-5, ..usual }), ["epsilon 1e-5", "epsilon 1.0000001e-5"]),
        (Some(Normed { fp8: Some(F8E4M3), ..usual }), ["output type bf16", "output type f8e4m3"]),
        (Some(Normed { buffers: Buffers::FirstLayer, ..usual }), ["a residual", "no residual"]),
        (None, ["rank 0 called all_reduce_rmsnorm", "rank 1 called all_reduce"]),
    ];
    for (odd, [ours, theirs]) in cases {
        let comm = rank.join();
        rank.verify_normed(&comm, usual);
        let prepared = Prepared::new(rank.stream.as_ref(), &comm, odd.filter(|_| rank.rank == 1).unwrap_or(usual));
        let Call { recv, count, dtype, .. } = prepared.call;
        let plain = (odd.is_none() && rank.rank == 1).then(|| Call::new(AllReduce, recv, recv, count, dtype));
        let error = rank.complete(&comm, plain.unwrap_or(prepared.call)).unwrap_err();
        comm.abort();
        assert_says(&error, error.kind(), &["ranks disagree", "all_reduce_rmsnorm #2", ours, theirs]);
    }
}
