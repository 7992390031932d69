//! The whole layer, with ranks as threads.

use std::thread;

use oxccl::gpu::{DeviceBuffer, Gpu, Stream};
use oxccl::{Communicator, Config, Device, Element, ErrorKind, Result, bf16, f16};
use oxccl_moe::{Exchange, ExchangeConfig, ExpertWeights, Layer};

use crate::cpu_experts::routed;
use crate::support::{Batch, Model, assert_refused, bits, in_child, simulated};

/// Tokens of all ranks, hidden, inter, experts and top-k.
type Shape = (usize, usize, usize, usize, usize);

const SMALL: Shape = (64, 256, 128, 4, 2);
const MEDIUM: Shape = (129, 1024, 256, 8, 2);
const LARGE: Shape = (333, 4096, 2048, 17, 9);

fn on_ranks<R: Send>(device: Device, size: usize, body: impl Fn(&Communicator) -> R + Sync) -> Vec<R> {
    let ranks = Communicator::local(size, &Config::new().device(device)).unwrap();
    thread::scope(|scope| {
        let threads = Vec::from_iter(ranks.into_iter().map(|comm| {
            scope.spawn({
                let body = &body;
                move || body(&comm)
            })
        }));
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

fn layer_for<'a, T>(
    comm: &'a Communicator,
    model: &Model<T>,
    topk: usize,
    max_tokens: usize,
) -> Layer<&'a Communicator> {
    let shape = model.shape;
    Layer::new(comm, ExchangeConfig::new(shape.dtype, shape.hidden, shape.experts, topk, max_tokens), shape.inter)
        .unwrap()
}

/// One rank's call. The output starts as NaNs.
fn forward<T: Element>(layer: &mut Layer<&Communicator>, model: &Model<T>, batch: &Batch<T>) -> Result<Vec<T>> {
    let (exchange, matrix) = (layer.exchange(), model.shape.hidden * model.shape.inter);
    let (own, device) = (exchange.experts_of(exchange.comm().rank()), exchange.comm().device());
    let (gate_up, down) = (
        &model.gate_up[2 * matrix * own.start..2 * matrix * own.end],
        &model.down[matrix * own.start..matrix * own.end],
    );
    let mut output = bytemuck::pod_collect_to_vec(&vec![u16::MAX; batch.tokens.len()]);
    let Device::Gpu(gpu) = device else {
        let weights = ExpertWeights { gate_up, down };
        return layer.forward(weights, &batch.tokens, (&batch.ids, &batch.route_weights), &mut output).map(|()| output);
    };
    let stream = Stream::new(gpu)?;
    let [gate_up, down, tokens, mut output] =
        [gate_up, down, &batch.tokens, &output].map(|values| DeviceBuffer::from_slice(&stream, values).unwrap());
    let routing =
        (&DeviceBuffer::from_slice(&stream, &batch.ids)?, &DeviceBuffer::from_slice(&stream, &batch.route_weights)?);
    let weights = ExpertWeights { gate_up: &gate_up, down: &down };
    layer.on(&stream).forward(weights, &tokens, routing, &mut output)?;
    let comm = layer.exchange().comm();
    // Nothing may be freed while a peer has yet to launch.
    comm.synchronize(&stream).and_then(|()| comm.barrier())?;
    output.to_vec(&stream)
}

fn part_of<T: Element>(batch: &Batch<T>, hidden: usize, (first, end): (usize, usize)) -> Batch<T> {
    let (topk, slots) = (batch.topk, first * batch.topk..end * batch.topk);
    let (ids, route_weights) = (batch.ids[slots.clone()].into(), batch.route_weights[slots].into());
    Batch { tokens: batch.tokens[first * hidden..end * hidden].into(), topk, ids, route_weights }
}

/// The outputs of each batch. Rank 1 has no tokens, unless it is the last.
fn spread<T: Element>(device: Device, size: usize, model: &Model<T>, batches: &[Batch<T>]) -> Vec<Vec<T>> {
    let (hidden, topk) = (model.shape.hidden, batches[0].topk);
    let count = batches[0].ids.len() / topk;
    let edge = |rank: usize| count * if rank == 1 && size > 2 { 2 } else { rank } / size;
    let parts = on_ranks(device, size, |comm| {
        let (mut layer, own) = (layer_for(comm, model, topk, count), (edge(comm.rank()), edge(comm.rank() + 1)));
        Vec::from_iter(batches.iter().map(|batch| forward(&mut layer, model, &part_of(batch, hidden, own)).unwrap()))
    });
    (0..batches.len()).map(|nth| parts.iter().flat_map(|outputs| outputs[nth].iter().copied()).collect()).collect()
}

fn matches_f64<T: Element>(device: Device, size: usize, (count, hidden, inter, experts, topk): Shape, every: usize) {
    let model = Model::<T>::new(hidden, inter, experts);
    let batch = model.batch(0, count, topk);
    model.assert_close(&batch, &spread(device, size, &model, std::slice::from_ref(&batch))[0], every);
}

/// An expert that gets all and others none, dropped slots, and nothing at all, on up to more ranks than experts.
fn any_routing_gives_the_same_bits_on_any_ranks(device: Device, sizes: [usize; 2]) {
    let model = Model::<bf16>::new(48, 24, 3);
    let changes: [fn(usize, i64) -> i64; 4] =
        [|_, id| id, |_, _| 2, |slot, id| if slot % 5 < 2 { -1 } else { id }, |_, _| -1];
    let batches = changes.map(|change| {
        let mut batch = model.batch(1, 21, 2);
        batch.ids.iter_mut().enumerate().for_each(|(slot, id)| *id = change(slot, *id));
        batch
    });
    let [one, other] = sizes.map(|size| spread(device, size, &model, &batches));
    for ((batch, one), other) in batches.iter().zip(&one).zip(&other) {
        model.assert_close(batch, one, 1);
        assert_eq!(bits(one), bits(other));
        if device == Device::Cpu {
            assert_eq!(bits(one), bits(&routed(&model, batch, 1)));
        }
    }
}

#[test]
fn small_and_medium_layers_match_f64() {
    matches_f64::<bf16>(Device::Cpu, 4, SMALL, 1);
    matches_f64::<f16>(Device::Cpu, 2, SMALL, 1);
    matches_f64::<bf16>(Device::Cpu, 3, MEDIUM, 1);
    any_routing_gives_the_same_bits_on_any_ranks(Device::Cpu, [1, 5]);
}

#[test]
fn the_large_layer_matches_f64() {
    matches_f64::<bf16>(Device::Cpu, 3, LARGE, 83);
}

#[test]
#[ignore = "the reference takes minutes"]
fn every_token_of_the_large_layer_matches_f64() {
    matches_f64::<bf16>(Device::Cpu, 3, LARGE, 1);
}

fn on_a_gpu() -> Device {
    let gpu = Device::Gpu(Gpu::new(0).unwrap());
    matches_f64::<bf16>(gpu, 3, SMALL, 1);
    any_routing_gives_the_same_bits_on_any_ranks(gpu, [1, 4]);
    let model = Model::<f16>::new(16, 8, 4);
    let errors = on_ranks(gpu, 2, |comm| {
        let mut batch = model.batch(2, 3, 2);
        batch.ids[3] = if comm.rank() == 1 { 4 } else { 0 };
        forward(&mut layer_for(comm, &model, 2, 3), &model, &batch).unwrap_err()
    });
    assert!(errors[1].message().contains("token 1") && errors[0].message().contains("rank 1"), "{errors:?}");
    gpu
}

#[test]
fn on_the_simulated_gpu() {
    in_child("", &simulated(), || _ = on_a_gpu());
}

#[test]
#[ignore = "it needs a GPU"]
fn real_layers() {
    let gpu = on_a_gpu();
    matches_f64::<bf16>(gpu, 4, MEDIUM, 1);
    matches_f64::<bf16>(gpu, 3, LARGE, 83);
}

#[test]
fn bad_input_leaves_the_layer_usable() {
    let model = Model::<bf16>::new(16, 8, 4);
    on_ranks(Device::Cpu, 2, |comm| {
        let (mut layer, batch) = (layer_for(comm, &model, 2, 3), model.batch(2, 3, 2));
        // Only one rank errs, and the other waits for it meanwhile.
        if comm.rank() == 1 {
            assert_refused(forward(&mut layer, &model, &model.batch(3, 4, 2)), "4 tokens are more than");
            assert_refused(
                forward(&mut layer, &model, &Batch { ids: vec![0, 1, 2, 4, 0, 1], ..batch.clone() }),
                "token 1",
            );
            assert_refused(forward(&mut layer, &model, &model.batch(3, 3, 3)), "ids has 9 elements, not 6");
            assert_refused(
                layer.forward(model.weights(), &[], (&[], &[]), &mut []),
                "gate_up has 1024 elements, not 512",
            );
        }
        model.assert_close(&batch, &forward(&mut layer, &model, &batch).unwrap(), 1);
    });
}

#[test]
fn a_larger_exchange_in_its_place_is_refused() {
    let model = Model::<bf16>::new(16, 8, 4);
    on_ranks(Device::Cpu, 1, |comm| {
        let mut layer = layer_for(comm, &model, 2, 1);
        *layer.exchange() = Exchange::new(comm, ExchangeConfig::new(model.shape.dtype, 16, 4, 2, 9)).unwrap();
        assert_eq!(forward(&mut layer, &model, &model.batch(0, 9, 2)).unwrap_err().kind(), ErrorKind::InvalidUsage);
    });
}

#[test]
fn a_rank_that_cannot_make_its_experts_is_named() {
    let config = ExchangeConfig::new(oxccl::DataType::Bf16, 16, 4, 2, 3);
    let errors = on_ranks(Device::Cpu, 2, |comm| Layer::new(comm, config, 8 * comm.rank()).unwrap_err());
    assert_eq!([errors[0].kind(), errors[1].kind()], [ErrorKind::InvalidArgument, ErrorKind::Remote]);
    assert!(errors[1].message().contains("rank 0") && errors[1].message().contains("inter is 0"), "{errors:?}");
}
