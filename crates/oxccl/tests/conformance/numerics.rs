//! Results, bit for bit.

use oxccl::gpu::DeviceBuffer;
use oxccl::raw::Collective::{AllGather, AllReduce, AllToAll, Broadcast, Gather, Reduce, ReduceScatter, Scatter};
use oxccl::raw::{Call, Collective};
use oxccl::{DataType, ReduceOp};
use oxccl_reference::{Data, encode};

use crate::buffer::POISON;
use crate::case::{Case, Scale};
use crate::platform::{Backend, Platform};
use crate::rank::Rank;
use crate::scenario::{Scenario, scenario};

pub const DATA_COLLECTIVES: [Collective; 8] =
    [AllReduce, ReduceScatter, AllGather, Broadcast, Reduce, AllToAll, Gather, Scatter];

pub fn all() -> Vec<Scenario> {
    let main = |platform: &Platform| platform.name.ends_with("_threads") || platform.name.ends_with("_processes");
    vec![
        scenario!(every_size_and_alignment, [1, 2, 3], cluster_sizes: &[2, 4]),
        scenario!(every_type_and_operator, [2, 6], cluster_sizes: &[6], applies: each_kind),
        scenario!(types_and_operators_that_nccl_lacks, [3], cluster_sizes: &[4], applies: each_kind),
        scenario!(
            scales_and_biases_of_every_type, [1, 3],
            cluster_sizes: &[4],
            applies: |it| each_kind(it) || it.is_cluster
        ),
        scenario!(
            scales_and_biases_of_every_size, [2],
            cluster_sizes: &[3],
            applies: |platform| platform.takes_heavy_work() || platform.name == "sim_processes"
        ),
        scenario!(any_number_of_ranks, [4, 5, 7, 8, 9, 17, 64], cluster_sizes: &[3, 4, 6, 7, 9]),
        scenario!(many_rounds, [3], cluster_sizes: &[3], applies: Platform::takes_heavy_work),
        scenario!(many_rounds, [2], cluster_sizes: &[], applies: |it| it.takes_heavy_work() && it.name != "sim_gpus"),
        scenario!(known_values, [2]),
        scenario!(one_rank_bf16_avg, [1], applies: main),
        scenario!(ten_million_floats, [8], cluster_sizes: &[], applies: Platform::takes_heavy_work, gibibytes: 6),
        scenario!(
            more_than_four_billion_elements, [2],
            applies: |platform| platform.name.ends_with("_threads") && platform.backend != Backend::Simulated,
            gibibytes: 10
        ),
    ]
}

fn each_kind(platform: &Platform) -> bool {
    let is_first = platform.is_first_of_its_kind() || platform.name == "sim_hip_types";
    if platform.is_cluster { platform.has_two_levels() } else { is_first }
}

fn every_size_and_alignment(rank: &Rank) {
    let comm = rank.join();
    for (index, count) in [0, 1, 3, 10, 41, 255, 1024, 2049, 9001, 70_001, 300_007].into_iter().enumerate() {
        for collective in DATA_COLLECTIVES {
            for (dtype, in_place, misaligned) in [
                (DataType::F32, true, false),
                (DataType::F32, false, true),
                (DataType::Bf16, true, true),
                (DataType::U8, false, true),
            ] {
                let (root, data) = (index % rank.size, Data::Hostile);
                rank.verify(&comm, Case { dtype, root, in_place, misaligned, data, ..Case::new(collective, count) });
            }
        }
        rank.complete(&comm, Call::barrier()).unwrap();
    }
}

fn every_type_and_operator(rank: &Rank) {
    let comm = rank.join();
    for &dtype in DataType::NCCL {
        for &op in ReduceOp::NCCL {
            // Large enough to be past the small-message algorithm of every back end.
            let large = 1_100_000 / (rank.size - 1) / dtype.size() + 1;
            for (collective, count, data) in [
                (AllReduce, 1021, Data::Hostile),
                (AllReduce, large, Data::Hostile),
                (ReduceScatter, 517, Data::Ordinary),
                (Reduce, 2053, Data::Ordinary),
            ] {
                rank.verify(&comm, Case { dtype, op, data, root: 1, misaligned: true, ..Case::new(collective, count) });
            }
        }
    }
}

fn types_and_operators_that_nccl_lacks(rank: &Rank) {
    let comm = rank.join();
    for (&dtype, &op) in DataType::ALL.iter().flat_map(|dtype| ReduceOp::ALL.iter().map(move |op| (dtype, op))) {
        if !op.takes(dtype) || DataType::NCCL.contains(&dtype) && ReduceOp::NCCL.contains(&op) {
            continue;
        }
        let case = Case { dtype, op, data: Data::Hostile, root: 1, misaligned: true, ..Case::new(AllReduce, 1021) };
        rank.verify(&comm, case);
        if op.is_arithmetic(dtype) {
            rank.verify(
                &comm,
                Case { bias: true, scale: if op == ReduceOp::Sum { Scale::Value } else { case.scale }, ..case },
            );
        }
        if matches!((dtype, op), (DataType::I16, ReduceOp::Avg | ReduceOp::Xor) | (DataType::Bool, ReduceOp::Sum)) {
            for collective in [AllReduce, ReduceScatter, Reduce] {
                rank.verify(&comm, Case { collective, count: 1_100_000 / (rank.size - 1) / dtype.size() + 1, ..case });
            }
        }
    }
}

fn scales_and_biases_of_every_type(rank: &Rank) {
    let comm = rank.join();
    for &dtype in DataType::NCCL {
        let case = Case { dtype, data: Data::Hostile, misaligned: true, ..Case::new(AllReduce, 1021) };
        for scale in [Scale::Value, Scale::InMemory] {
            rank.verify(&comm, Case { scale, ..case });
        }
        rank.verify(&comm, Case { scale: Scale::Value, bias: true, count: 500_003 / dtype.size(), ..case });
        for &op in ReduceOp::NCCL {
            rank.verify(&comm, Case { op, bias: true, ..case });
        }
    }
}

fn scales_and_biases_of_every_size(rank: &Rank) {
    let comm = rank.join();
    for (count, in_place) in [(1, false), (9001, true), (1_100_003, false), (4_500_001, true)] {
        let case = Case { dtype: DataType::Bf16, root: 1, in_place, ..Case::new(AllReduce, count) };
        rank.verify(&comm, Case { bias: true, ..case });
        for (collective, scale) in [(AllReduce, Scale::InMemory), (ReduceScatter, Scale::Value), (Reduce, Scale::Value)]
        {
            rank.verify(&comm, Case { collective, scale, count: count.min(1_100_003), ..case });
        }
    }
}

fn any_number_of_ranks(rank: &Rank) {
    let comm = rank.join();
    for collective in DATA_COLLECTIVES {
        for (count, dtype, op) in
            [(5, DataType::F16, ReduceOp::Avg), (300_001 / rank.size, DataType::F32, ReduceOp::Sum)]
        {
            rank.verify(&comm, Case { dtype, op, root: rank.size - 1, in_place: true, ..Case::new(collective, count) });
        }
    }
}

/// More than the staging buffers hold, so that each is used again and again.
fn many_rounds(rank: &Rank) {
    let comm = rank.join();
    for collective in DATA_COLLECTIVES {
        let count = if collective.has_parts() { 13_000_003 / rank.size } else { 13_000_003 };
        rank.verify(&comm, Case { dtype: DataType::U32, root: 1, in_place: true, ..Case::new(collective, count) });
    }
}

/// Results worked out by hand, with no help from the reference's arithmetic.
fn known_values(rank: &Rank) {
    use {DataType::*, ReduceOp::*};
    let comm = rank.join();
    let bits = |dtype: DataType, value: u64| value.to_le_bytes()[..dtype.size()].to_vec();
    let number = |dtype: DataType, value: f64| {
        let mut bytes = vec![0; dtype.size()];
        encode(dtype, value, &mut bytes);
        bytes
    };
    let mut cases = vec![
        (F8E4M3, Avg, [0x38, 0x38, 0x38].map(|code| bits(F8E4M3, code))),
        (F8E5M2, Avg, [0x3c, 0x3c, 0x3c].map(|code| bits(F8E5M2, code))),
        (F8E4M3, Sum, [0x7e, 0x7e, 0x7e].map(|code| bits(F8E4M3, code))),
        (F16, Avg, [0x7bff, 0x7bff, 0x7bff].map(|code| bits(F16, code))),
        (I32, Avg, [-7i32, 0, -3].map(|value| value.to_le_bytes().to_vec())),
        (I8, Sum, [127, 1, 0x80].map(|code| bits(I8, code))),
        (I32, Prod, [0x4000_0001, 4, 4].map(|code| bits(I32, code))),
        (U64, Sum, [u64::MAX, u64::MAX, u64::MAX - 1].map(|code| bits(U64, code))),
        (F32, Sum, [0x8000_0000, 0x8000_0000, 0x8000_0000].map(|code| bits(F32, code))),
        (F32, Min, [0, 0x8000_0000, 0x8000_0000].map(|code| bits(F32, code))),
        (F32, Max, [0xffff_ffff, 0xbf80_0000, 0xbf80_0000].map(|code| bits(F32, code))),
        (F32, Sum, [1, 2, 3].map(|code| bits(F32, code))),
        (Bf16, Sum, [1, 2, 3].map(|code| bits(Bf16, code))),
    ];
    cases.extend(DataType::NCCL.iter().map(|&dtype| (dtype, Avg, [4.0, 8.0, 6.0].map(|value| number(dtype, value)))));
    cases.extend([U8, U32, U64].map(|dtype| (dtype, Min, [u64::MAX, 5, 5].map(|code| bits(dtype, code)))));
    cases.extend([U8, U32, U64].map(|dtype| (dtype, Min, [u64::MAX; 3].map(|code| bits(dtype, code)))));

    for (dtype, op, [first, second, expected]) in cases {
        // Both a vector body and a scalar tail.
        const COUNT: usize = 131;
        let data = rank.buffer(&[&first, &second][rank.rank].repeat(COUNT), 0);
        rank.complete(&comm, Call::new(AllReduce, data.as_ptr(), data.as_ptr(), COUNT, dtype).with_op(op)).unwrap();
        assert_eq!(data.read(), expected.repeat(COUNT), "{op} of {dtype} {first:02x?} and {second:02x?}");
    }
}

fn one_rank_bf16_avg(rank: &Rank) {
    rank.verify(&rank.join(), Case { dtype: DataType::Bf16, op: ReduceOp::Avg, ..Case::new(AllReduce, 262_152) });
}

fn ten_million_floats(rank: &Rank) {
    rank.verify(&rank.join(), Case::new(AllReduce, 10_556_587));
}

fn more_than_four_billion_elements(rank: &Rank) {
    const COUNT: usize = (1 << 32) + 1001;
    // A length that is not a power of two, so that an index which wraps at 2^32 finds other values.
    const PERIOD: usize = 251 << 16;
    let comm = rank.join();
    let period = |factor: usize| (0..PERIOD).map(|index| (index % 251 * factor) as u8).collect::<Vec<_>>();
    let (input, expected) = (period(rank.rank + 1), period(3));
    let parts = || (0..COUNT).step_by(PERIOD).map(|start| (start, PERIOD.min(COUNT - start)));
    if let Some(stream) = &rank.stream {
        let mut data = DeviceBuffer::zeroed(stream, COUNT).unwrap();
        parts().for_each(|(start, len)| data.write(stream, start, &input[..len]).unwrap());
        comm.on(stream).all_reduce_in_place(&mut data, ReduceOp::Sum).unwrap();
        comm.synchronize(stream).unwrap();
        let mut part = vec![POISON; PERIOD];
        for (start, len) in parts() {
            data.read(stream, start, &mut part[..len]).unwrap();
            assert!(part[..len] == expected[..len], "wrong near element {start}");
        }
    } else {
        let mut data = Vec::with_capacity(COUNT);
        parts().for_each(|(_, len)| data.extend_from_slice(&input[..len]));
        comm.all_reduce_in_place(&mut data, ReduceOp::Sum).unwrap();
        parts().for_each(|(start, len)| assert!(data[start..][..len] == expected[..len], "wrong near element {start}"));
    }
}
