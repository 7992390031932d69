//! The typed calls, on slices and on device buffers.

use oxccl::gpu::DeviceBuffer;
use oxccl::{ErrorKind, PreMulSum, ReduceOp};

use crate::platform::Platform;
use crate::rank::Rank;
use crate::scenario::{Scenario, scenario};

pub fn all() -> Vec<Scenario> {
    vec![
        scenario!(slices_work_on_any_device, [1, 3]),
        scenario!(device_buffers_have_every_collective, [2], applies: Platform::has_gpu),
    ]
}

fn slices_work_on_any_device(rank: &Rank) {
    let (comm, n, me) = (rank.join(), rank.size as i32, rank.rank as i32);
    let (send, total) = (vec![me + 1; rank.size], n * (n + 1) / 2);
    let mut recv = vec![0; rank.size];
    comm.all_reduce(&send, &mut recv, ReduceOp::Sum).unwrap();
    assert_eq!(recv, vec![total; rank.size]);
    comm.all_reduce_in_place(&mut recv, ReduceOp::Sum).unwrap();
    assert_eq!(recv, vec![n * total; rank.size]);
    comm.all_gather(&[me], &mut recv).unwrap();
    assert!(recv.iter().copied().eq(0..n));
    let mut own = [0];
    comm.reduce_scatter(&recv, &mut own, ReduceOp::Sum).unwrap();
    assert_eq!(own, [n * me]);
    comm.reduce_scatter_in_place(&mut recv, ReduceOp::Sum).unwrap();
    comm.all_gather_in_place(&mut recv).unwrap();
    assert!(recv.iter().copied().eq((0..n).map(|r| n * r)));
    comm.reduce(&send, (me == 0).then_some(&mut recv), ReduceOp::Max, 0).unwrap();
    comm.broadcast(&mut recv, 0).unwrap();
    assert_eq!(recv, vec![n; rank.size]);
    comm.reduce_in_place(&mut recv, ReduceOp::Sum, 0).unwrap();
    assert_eq!(recv, vec![if me == 0 { n * n } else { n }; rank.size]);
    comm.all_to_all(&(0..n).map(|to| 10 * me + to).collect::<Vec<_>>(), &mut recv).unwrap();
    assert!(recv.iter().copied().eq((0..n).map(|from| 10 * from + me)));
    comm.scatter((me == 0).then_some(&recv), &mut own, 0).unwrap();
    assert_eq!(own, [10 * me]);
    comm.gather(&[7 * me], (me == 0).then_some(&mut recv), 0).unwrap();
    assert!(me > 0 || recv.iter().copied().eq((0..n).map(|from| 7 * from)));
    comm.all_reduce_with_bias(&[me + 1], &mut own, &[100 * me], ReduceOp::Sum).unwrap();
    assert_eq!(own, [total + 100 * me]);
    comm.all_reduce(&[2], &mut own, PreMulSum(me + 1)).unwrap();
    assert_eq!(own, [2 * total]);
    comm.barrier().unwrap();
}

fn device_buffers_have_every_collective(rank: &Rank) {
    let (comm, stream, me) = (rank.join(), rank.gpu_stream(), rank.rank as u64);
    let on = comm.on(stream);
    let [mut one, mut two, mut other] = [1, 2, 2].map(|len| DeviceBuffer::<u64>::zeroed(stream, len).unwrap());
    one.write(stream, 0, &[me + 1]).unwrap();
    on.all_gather(&one, &mut two).unwrap();
    on.all_reduce(&two, &mut other, ReduceOp::Sum).unwrap();
    on.reduce_scatter(&other, &mut one, ReduceOp::Prod).unwrap();
    on.reduce_in_place(&mut one, ReduceOp::Sum, 1).unwrap();
    on.barrier().unwrap();
    on.broadcast(&mut one, 1).unwrap();
    comm.flush().unwrap();
    assert_eq!((other.to_vec(stream).unwrap(), one.to_vec(stream).unwrap()), (vec![2, 4], vec![4 + 16]));
    on.all_to_all(&other, &mut two).unwrap();
    on.all_reduce_in_place(&mut two, PreMulSum(&one)).unwrap();
    comm.flush().unwrap();
    assert_eq!(two.to_vec(stream).unwrap(), [20 * (2 + 4); 2]);
    assert_eq!(on.all_reduce(&one, &mut two, ReduceOp::Sum).unwrap_err().kind(), ErrorKind::InvalidArgument);
    assert_eq!(one.write(stream, 1, &[0]).unwrap_err().kind(), ErrorKind::InvalidArgument);
}
