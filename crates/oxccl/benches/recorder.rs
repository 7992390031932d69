//! What the flight recorder costs small calls: two ranks, as threads, on the device that `OXCCL_DEVICE` chooses.
//!
//! Batches with and without it take turns on one communicator, since where its memory lies matters more than the
//! recorder does. A third batch, also without it, shows the noise.

use std::thread;
use std::time::Instant;

use oxccl::gpu::{DeviceBuffer, Stream};
use oxccl::raw::{Call, Collective, Transfer};
use oxccl::{Communicator, Config, DataType, Device, ReduceOp, Result};

const ROUNDS: usize = 1500;
const CASES: [(&str, usize); 4] = [("all_reduce", 8), ("all_reduce", 1024), ("sendrecv", 8), ("sendrecv", 1024)];

fn main() -> Result<()> {
    let ranks = Communicator::local(2, &Config::new())?;
    println!("{:?}\ncall        bytes  without, ns  with, ns  ratio  noise", ranks[0].device());
    for (name, bytes) in CASES {
        let rounds = thread::scope(|scope| {
            let other = scope.spawn(|| measure(&ranks[1], name, bytes));
            measure(&ranks[0], name, bytes).and_then(|rounds| other.join().expect("it does not panic").map(|_| rounds))
        })?;
        let median = |figure: fn(&[f64; 3]) -> f64| {
            let mut figures = Vec::from_iter(rounds.iter().map(figure));
            *figures.select_nth_unstable_by(rounds.len() / 2, f64::total_cmp).1
        };
        let (without, with) = (median(|it| it[0]), median(|it| it[1]));
        let (ratio, noise) = (median(|it| it[1] / it[0]), median(|it| it[2] / it[0]));
        println!("{name:<10} {bytes:>6} {without:>12.1} {with:>9.1}  {ratio:.3}  {noise:.3}");
    }
    Ok(())
}

/// For each round, the nanoseconds of a call without the recorder, with it, and without it again.
fn measure(comm: &Communicator, name: &str, bytes: usize) -> Result<Vec<[f64; 3]>> {
    let stream = if let Device::Gpu(gpu) = comm.device() { Some(Stream::new(gpu)?) } else { None };
    let (count, peer, calls) = (bytes / size_of::<f32>(), 1 - comm.rank(), if stream.is_some() { 100 } else { 3000 });
    let mut on_host = [vec![comm.rank() as f32 + 1.0; count], vec![0.0; count]].concat();
    let on_gpu = stream.as_ref().map(|stream| DeviceBuffer::from_slice(stream, &on_host)).transpose()?;
    let input: *mut u8 = on_gpu.as_ref().map_or(on_host.as_mut_ptr(), DeviceBuffer::as_ptr).cast();
    let (output, raw) = (input.wrapping_add(bytes), stream.as_ref().map_or(std::ptr::null_mut(), Stream::as_raw));
    let sum = Call::new(Collective::AllReduce, input, output, count, DataType::F32).with_stream(raw);
    let messages =
        [Transfer::send(input, count, DataType::F32, peer), Transfer::recv(output, count, DataType::F32, peer)];
    let (messages, is_sum) = (messages.map(|message| message.with_stream(raw)), name == "all_reduce");

    let mut rounds = vec![[0.0; 3]; ROUNDS];
    for (round, times) in rounds.iter_mut().enumerate() {
        for which in (round..round + 3).map(|turn| turn % 3) {
            comm.pause_recorder(which != 1);
            let start = Instant::now();
            for _ in 0..calls {
                // SAFETY: the buffers have the calls' sizes, and outlive the wait below.
                unsafe { if is_sum { comm.submit(&sum) } else { comm.transfer(&messages) } }?;
            }
            stream.as_ref().map_or(Ok(()), Stream::synchronize)?;
            times[which] = start.elapsed().as_nanos() as f64 / f64::from(calls);
        }
    }
    if let Some((buffer, stream)) = on_gpu.as_ref().zip(stream.as_ref()) {
        on_host = buffer.to_vec(stream)?;
    }
    assert_eq!(on_host[count..], vec![if is_sum { 3.0 } else { peer as f32 + 1.0 }; count]);
    // No rank frees its memory while the other's kernels wait.
    comm.all_reduce_in_place(&mut [0u8], ReduceOp::Sum).map(|()| rounds)
}
