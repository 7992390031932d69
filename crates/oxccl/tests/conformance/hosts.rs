//! What the placement of ranks on hosts decides.

use std::{fs, iter, thread};

use oxccl::raw::Collective::{AllGather, AllReduce, AllToAll, Broadcast, Reduce, ReduceScatter};
use oxccl::raw::{Call, Put, Wait};
use oxccl::{DataType, ErrorKind, ReduceOp};
use oxccl_reference::encode;

use crate::buffer::Buffer;
use crate::case::{Case, Scale};
use crate::failures::{A_WHILE, assert_says, die};
use crate::numerics::DATA_COLLECTIVES;
use crate::rank::Rank;
use crate::scenario::{Scenario, scenario};
use crate::transfers::{complete, round_the_ring};
use crate::windows::{put, wait};

const LOG_LINKS: &[(&str, &str)] = &[("NCCL_DEBUG", "INFO"), ("NCCL_DEBUG_SUBSYS", "NET")];

pub fn all() -> Vec<Scenario> {
    vec![
        scenario!(hosts_add_first_and_round_their_partials, [], cluster_sizes: &[4]),
        scenario!(
            ranks_that_may_not_share_memory_use_tcp, [],
            cluster_sizes: &[3],
            applies: |platform| matches!(platform.name, "cpu_hosts" | "cpu_sockets"),
            env: LOG_LINKS,
            prints: &[(": Tcp", 6), (": Shared", 0)]
        ),
        scenario!(
            neighbours_share_memory, [],
            cluster_sizes: &[3],
            applies: |platform| platform.name == "cpu_uneven_hosts",
            env: LOG_LINKS,
            prints: &[(": Tcp", 4), (": Shared", 2)]
        ),
        scenario!(
            traffic_does_not_hide_a_death, [],
            cluster_sizes: &[3],
            applies: |platform| platform.name == "cpu_hosts",
            victim: Some(1)
        ),
        scenario!(splits_keep_their_ranks_hosts, [], cluster_sizes: &[6]),
        scenario!(more_ranks_than_a_host_holds, [], cluster_sizes: &[67]),
        scenario!(connections_do_not_grow_with_the_ranks, [], cluster_sizes: &[256]),
    ]
}

/// Rank 2 puts until rank 0 has failed.
fn traffic_does_not_hide_a_death(rank: &Rank) {
    const BYTES: usize = 256 << 10;
    let (comm, memory) = (rank.join(), Buffer::shareable(None, &[1; BYTES], 0));
    let (window, start) = memory.register(&comm);
    let error = match rank.rank {
        0 => wait(rank, &comm, Wait::new(1, 1)).unwrap_err(),
        1 => {
            thread::sleep(A_WHILE);
            die()
        }
        _ => {
            let again = || put(rank, &comm, Put::new(memory.as_ptr(), BYTES, DataType::U8, 0, window, start));
            iter::repeat_with(again).find_map(Result::err).unwrap()
        }
    };
    assert_says(&error, ErrorKind::Remote, &["needs rank 1, whose process has ended"]);
}

/// Results worked out by hand, with no help from the reference's arithmetic.
fn hosts_add_first_and_round_their_partials(rank: &Rank) {
    use {DataType::*, ReduceOp::*};
    const PLACEMENTS: [[usize; 4]; 5] = [[0, 0, 0, 0], [0, 1, 2, 3], [0, 0, 1, 1], [0, 1, 0, 1], [0, 1, 0, 2]];
    // In f32, big + 1 is a tie that rounds back to big, as 256 + 1 is in bf16. Half of the tiniest f16 rounds to 0.
    let (big, most, tiny, infinity) = (16_777_216.0, 65504.0, 2f64.powi(-24), f64::INFINITY);
    // Each rank's input, and the result for each placement.
    let cases = [
        (F32, Sum, [big, 1.0, 0.0, 1.0], [big, big, big, big + 2.0, big]),
        (F32, Sum, [1.0, big, 1.0, 0.0], [big, big, big, big + 2.0, big + 2.0]),
        (F32, Sum, [big, 0.0, 1.0, 1.0], [big + 2.0, big + 2.0, big + 2.0, big, big]),
        (Bf16, Sum, [256.0, 1.0, 1.0, 0.0], [258.0, 258.0, 256.0, 256.0, 256.0]),
        (F16, Sum, [most, most, -most, 0.0], [most, most, infinity, most, most]),
        (F16, Avg, [most; 4], [most; 5]),
        (F16, Avg, [tiny; 4], [tiny, tiny, tiny, tiny, 0.0]),
        (F8E4M3, Avg, [448.0; 4], [448.0; 5]),
        (F8E5M2, Sum, [infinity, -57344.0, 0.0, 0.0], [57344.0, 0.0, 57344.0, 0.0, 0.0]),
        (U8, Avg, [101.0, 100.0, 99.0, 3.0], [11.0; 5]),
    ];
    let number = |dtype: DataType, value: f64| {
        let mut bytes = vec![0; dtype.size()];
        encode(dtype, value, &mut bytes);
        // Encoding saturates.
        if dtype == F8E5M2 && value == infinity { vec![0x7c] } else { bytes }
    };
    let comm = rank.join();
    let placement = PLACEMENTS.iter().position(|hosts| comm.hosts() == hosts).unwrap();
    for (dtype, op, inputs, results) in cases {
        for (collective, count) in [(AllReduce, 131), (AllReduce, 200_003), (ReduceScatter, 131), (Reduce, 1031)] {
            let parts = if collective.has_parts() { rank.size } else { 1 };
            let send = rank.buffer(&number(dtype, inputs[rank.rank]).repeat(parts * count), 0);
            let recv = rank.buffer(&vec![1; count * dtype.size()], 0);
            let call = Call::new(collective, send.as_ptr(), recv.as_ptr(), count, dtype).with_op(op).with_root(3);
            rank.complete(&comm, call).unwrap();
            let is_right = recv.read() == number(dtype, results[placement]).repeat(count);
            assert!(is_right || collective == Reduce && rank.rank != 3, "{collective} {op} of {dtype} {inputs:?}");
        }
    }
}

fn ranks_that_may_not_share_memory_use_tcp(rank: &Rank) {
    neighbours_share_memory(rank);
}

/// Links every pair of one communicator.
fn neighbours_share_memory(rank: &Rank) {
    complete(rank, &rank.side, &round_the_ring(rank, None, 100, 0)).unwrap();
    rank.meet();
}

fn splits_keep_their_ranks_hosts(rank: &Rank) {
    let (comm, me) = (rank.join(), rank.rank);
    let hosts = comm.hosts();
    let place = |rank: usize| hosts[..rank].iter().filter(|&&host| host == hosts[rank]).count();
    // Each host alone, one rank from each host, all but one rank, and all.
    let colours: [&dyn Fn(usize) -> usize; 4] = [&|rank| hosts[rank], &place, &|rank| usize::from(rank == 2), &|_| 0];
    for colour in colours {
        // In reverse, which changes the order of the hosts too.
        let child = comm.split(Some(colour(me) as u32), -(me as i64), None).unwrap().unwrap();
        let members = (0..rank.size).rev().filter(|&other| colour(other) == colour(me));
        assert_eq!(child.hosts(), rank.platform.hosts(members));
        for (collective, count) in [(AllReduce, 1021), (ReduceScatter, 30_011), (AllToAll, 17)] {
            rank.verify(&child, Case { dtype: DataType::Bf16, ..Case::new(collective, count) });
        }
        rank.meet();
    }
    rank.verify(&comm, Case::new(AllReduce, 1021));
}

fn more_ranks_than_a_host_holds(rank: &Rank) {
    let (comm, root) = (rank.join(), rank.size - 1);
    for collective in DATA_COLLECTIVES {
        rank.verify(&comm, Case { root, dtype: DataType::F16, op: ReduceOp::Avg, ..Case::new(collective, 67) });
    }
    rank.verify(&comm, Case { in_place: true, ..Case::new(AllReduce, 10_007) });
    rank.verify(&comm, Case { scale: Scale::Value, bias: true, dtype: DataType::Bf16, ..Case::new(AllReduce, 5) });
    complete(rank, &comm, &round_the_ring(rank, None, 100, 0)).unwrap();
    let child = comm.split(Some((rank.rank / 65) as u32), 0, None).unwrap().unwrap();
    rank.verify(&child, Case::new(AllReduce, 5));
}

fn connections_do_not_grow_with_the_ranks(rank: &Rank) {
    // While the others wait at a barrier, whose own links exist by then.
    let sockets = || {
        rank.meet();
        let targets = fs::read_dir("/proc/self/fd").unwrap().filter_map(|entry| fs::read_link(entry.ok()?.path()).ok());
        (targets.filter(|target| target.to_string_lossy().starts_with("socket:")).count(), rank.meet()).0
    };
    let before = sockets();
    let comm = rank.join();
    for (collective, count) in
        [(AllReduce, 3), (AllReduce, 1021), (AllGather, 5), (ReduceScatter, 5), (Broadcast, 1021)]
    {
        rank.verify(&comm, Case { root: 100, ..Case::new(collective, count) });
    }
    let each = (sockets() - before) / rank.platform.ranks_per_process;
    assert!(each > 0 && each < rank.size / 2, "{each} sockets a rank");
}
