//! Calls that must succeed, with the reference's bits.

use std::thread::sleep;
use std::time::Duration;

use oxccl::DataType::{Bf16, F16};
use oxccl::gpu::{DeviceBuffer, Stream};
use oxccl::{Element, bf16};
use oxccl_gpu::Graph;
use oxccl_moe::ExchangeConfig;
use oxccl_moe::raw::Carries;

use super::case::{Case, Exchange, Ids, Prepared, Wire};
use super::ranks::Rank;

const WIRES: [Wire; 4] = [Wire::Plain, Wire::Fp8Between, Wire::Fp8Out, Wire::Fp8Throughout];

pub fn tiny() -> ExchangeConfig {
    ExchangeConfig::new(Bf16, 48, 7, 3, 5)
}

pub fn every_form(rank: &Rank) {
    let comm = rank.join();
    let run = |config, cases: &dyn Fn(Case) -> Vec<Case>| {
        let mut exchange = Exchange::new(&comm, config).unwrap();
        for (seed, case) in (0..).zip(cases(Case::new(config, 0))) {
            let capacity = (seed % 2 == 0).then(|| exchange.max_rows());
            Prepared::new(rank, &exchange, Case { seeds: (seed, seed), ..case }, capacity).run(&mut exchange);
        }
    };
    let routings = |case| {
        [Ids::Ragged, Ids::Ragged, Ids::Ragged, Ids::Full, Ids::OneExpert, Ids::AllDropped]
            .map(|ids| Case { ids, ..case })
            .into()
    };
    run(tiny(), &routings);
    // Ranks with no expert, and rows of one vector.
    run(ExchangeConfig::new(F16, 8, 2, 1, 3), &routings);
    // More slots, experts and tokens than a block has threads.
    run(ExchangeConfig::new(Bf16, 8, 131, 2, 140), &|case| vec![case, Case { ids: Ids::Full, ..case }]);
    run(ExchangeConfig::new(F16, 16, 17, 64, 2), &|case| vec![case, Case { is_weighted: false, ..case }]);
    run(tiny(), &|case| [Carries::Rows, Carries::Values].map(|carries| Case { carries, ..case }).into());
    for dtype in [Bf16, F16] {
        // The last group of a row is short, and a block takes several turns over it.
        run(ExchangeConfig::new(dtype, 4240, 5, 2, 2), &|case| WIRES.map(|wire| Case { wire, ..case }).into());
        let hostile = |case| WIRES.map(|wire| Case { wire, ids: Ids::Full, is_hostile: true, ..case }).into();
        run(ExchangeConfig::new(dtype, 272, 4, 9, 3), &hostile);
    }
}

/// For a run under a memory checker.
pub fn small(rank: &Rank) {
    let comm = rank.join();
    let mut exchange = Exchange::new(&comm, tiny()).unwrap();
    for (seed, wire) in (0..).zip(WIRES) {
        Prepared::new(rank, &exchange, Case { wire, ..Case::new(tiny(), seed) }, None).run(&mut exchange);
    }
}

/// A large model's sizes.
pub fn large(rank: &Rank) {
    queue_many(rank, ExchangeConfig::new(Bf16, 7168, 256, 8, 128), 2, false);
}

/// Ranks that share a GPU act as if they did not, so that no barrier orders their kernels.
pub fn racing(rank: &Rank) {
    queue_many(rank, ExchangeConfig::new(Bf16, 1024, 16, 4, 24), 12, true);
}

/// Each round has its own data and outputs, so that a half of a window that is used too soon shows. It has three calls,
/// so that each kind meets both halves.
fn queue_many(rank: &Rank, config: ExchangeConfig, rounds: u64, races: bool) {
    let comm = rank.join();
    let mut exchange = Exchange::new(&comm, config).unwrap();
    if races {
        exchange.pretend_own_gpus();
    }
    let round = |seed| {
        let case = Case { ids: if seed % 2 == 0 { Ids::Full } else { Ids::Ragged }, ..Case::new(config, seed) };
        let first = Prepared::new(rank, &exchange, case, None);
        let again = Prepared::new(rank, &exchange, Case { seeds: (seed, 100 + seed), ..case }, None).reusing(&first);
        (first, again)
    };
    let all = Vec::from_iter((0..rounds).map(round));
    rank.meet();
    for (first, again) in &all {
        first.dispatch(&mut exchange).and_then(|()| first.combine(&mut exchange)).unwrap();
        again.dispatch(&mut exchange).unwrap();
    }
    all.iter().for_each(|(_, again)| again.combine(&mut exchange).unwrap());
    rank.settle(&comm).unwrap();
    rank.meet();
    all.iter().for_each(|(first, again)| _ = (first.verify(), again.verify()));
}

/// Two exchanges overlap, several routings are alive and used again, and each rank lags in its turn.
pub fn halves(rank: &Rank) {
    let (comm, stream) = (rank.join(), rank.raw_stream());
    let arrived = |rank_of| Case::new(tiny(), 1).arrivals(rank_of, rank.size).0.len();
    let tight = tiny().max_rows((0..rank.size).map(arrived).max().unwrap());
    let [mut one, mut other] = [tiny(), tight].map(|config| Exchange::new(&comm, config).unwrap());
    for round in 0..rank.size {
        let lag = |step| sleep(Duration::from_millis(if (round + step) % rank.size == rank.rank { 10 } else { 0 }));
        let first = Prepared::new(rank, &one, Case::new(tiny(), 2 + round as u64), None);
        let second = Prepared::new(rank, &other, Case::new(tiny(), 1), None);
        let third = Prepared::new(rank, &one, Case::new(tiny(), 9), None);
        let again = Case { seeds: (first.case.seeds.0, 77), wire: Wire::Fp8Out, ..first.case };
        let again = Prepared::new(rank, &one, again, None).reusing(&first);
        let counted = rank.blank(4 * (one.local_experts() + 1));
        // SAFETY: the buffers have the calls' sizes, and outlive them.
        unsafe {
            // A send waits for nobody.
            if rank.rank == round {
                rank.meet();
            }
            one.send_dispatch(&first.dispatch, stream).unwrap();
            other.send_dispatch(&second.dispatch, stream).unwrap();
            if rank.rank != round {
                rank.settle(&comm).unwrap();
                rank.meet();
            }
            other.receive_dispatch(&second.arrivals, stream).unwrap();
            other.send_combine(&second.combine, stream).unwrap();
            one.count_rows(counted.at(), stream).unwrap();
            rank.settle(&comm).unwrap();
            counted.assert_holds(&first.case.arrivals(rank.rank, rank.size).1, format_args!("the counted rows"));
            lag(0);
            one.receive_dispatch(&first.arrivals, stream).unwrap();
            third.dispatch(&mut one).unwrap();
            one.send_combine(&first.combine, stream).unwrap();
            lag(1);
            other.receive_combine(stream).unwrap();
            one.receive_combine(stream).unwrap();
        }
        again.dispatch(&mut one).unwrap();
        third.combine(&mut one).unwrap();
        again.combine(&mut one).unwrap();
        rank.settle(&comm).unwrap();
        [&first, &second, &third, &again].into_iter().for_each(Prepared::verify);
    }
}

/// Each replay has new ids. With three calls in it, replays start in both halves of the windows.
pub fn graphs(rank: &Rank) {
    let (comm, stream) = (rank.join(), rank.stream.as_ref().unwrap());
    let mut exchange = Exchange::new(&comm, tiny()).unwrap();
    let case = |seed| Case { ids: Ids::Full, wire: Wire::Fp8Between, ..Case::new(tiny(), seed) };
    let mut prepared = Prepared::new(rank, &exchange, case(0), Some(exchange.max_rows()));
    let calls = || {
        prepared.dispatch(&mut exchange)?;
        prepared.combine(&mut exchange).and_then(|()| prepared.combine(&mut exchange))
    };
    let graph = Graph::capture(stream, calls).unwrap();
    for seed in 1..5 {
        prepared.clear();
        prepared.load(case(seed));
        rank.meet();
        sleep(Duration::from_millis(if seed as usize % rank.size == rank.rank { 10 } else { 0 }));
        // SAFETY: the buffers outlive the replay.
        unsafe { graph.launch(stream).unwrap() };
        rank.settle(&comm).unwrap();
        prepared.verify();
    }
    rank.meet();
    prepared.run(&mut exchange);
}

pub fn safe_calls(rank: &Rank) {
    let (comm, case) = (rank.join(), Case { ids: Ids::Full, ..Case::new(tiny(), 3) });
    let mut exchange = Exchange::new(&comm, tiny()).unwrap();
    let typed = |rows: Vec<Vec<u8>>| bytemuck::pod_collect_to_vec::<u8, bf16>(&rows.concat());
    let (ids, (arrived, right_offsets)) = (case.ids_of(rank.rank), case.arrivals(rank.rank, rank.size));
    let tokens = typed((0..5).map(|token| case.row(rank.rank, token, false)).collect());
    let results = typed(arrived.iter().map(|&(source, slot)| case.row(source, slot, true)).collect());
    let weights = Vec::from_iter((0..ids.len()).map(|slot| case.weight(rank.rank, slot)));
    let (mut rows, mut again, mut output) = (results.clone(), results.clone(), tokens.clone());
    let (mut routing, mut offsets) = (exchange.routing().unwrap(), vec![-1; right_offsets.len()]);
    if let Some(stream) = &rank.stream {
        fn up<T: Element>(stream: &Stream, values: &[T]) -> DeviceBuffer<T> {
            DeviceBuffer::from_slice(stream, values).unwrap()
        }
        let [tokens, results, mut rows_there, mut again_there, mut output_there] =
            [&tokens, &results, &rows, &again, &output].map(|values| up(stream, values));
        let (ids, weights, mut offsets_there) = (up(stream, &ids), up(stream, &weights), up(stream, &offsets));
        // The second call must wait for the first, whose stream is held up by the last rank.
        let other = Stream::new(stream.gpu()).unwrap();
        rank.meet();
        exchange.pretend_own_gpus();
        sleep(Duration::from_millis(if rank.is_last() { 50 } else { 0 }));
        exchange.on(&other).dispatch(&tokens, &ids, &mut routing, &mut rows_there, &mut offsets_there).unwrap();
        let mut queue = exchange.on(stream);
        queue.dispatch_again(&tokens, &routing, &mut again_there).unwrap();
        queue.combine(&routing, &results, Some(&weights), &mut output_there).unwrap();
        rank.settle(&comm).unwrap();
        rank.meet();
        [rows, again, output] = [rows_there, again_there, output_there].map(|buffer| buffer.to_vec(stream).unwrap());
        offsets = offsets_there.to_vec(stream).unwrap();
    } else {
        exchange.dispatch(&tokens, &ids, &mut routing, &mut rows, &mut offsets).unwrap();
        exchange.dispatch_again(&tokens, &routing, &mut again).unwrap();
        exchange.combine(&routing, &results, Some(&weights), &mut output).unwrap();
    }
    let right_rows = typed(arrived.iter().map(|&(source, slot)| case.row(source, slot / 3, false)).collect());
    assert_eq!((offsets, &rows, &again), (right_offsets, &right_rows, &right_rows));
    assert_eq!(output, typed(vec![case.combined(rank.rank)]));
}
