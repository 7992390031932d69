//! The experts alone, on the CPU.

use std::ptr;

use oxccl::{DataType, Device, Element, bf16, f16};
use oxccl_moe::{ExpertShape, ExpertWeights, Experts, raw};

use crate::support::{Batch, Model, assert_refused, bits, in_child};

pub fn routed<T: Element>(model: &Model<T>, batch: &Batch<T>, threads: usize) -> Vec<T> {
    let mut experts = Experts::new(Device::Cpu, model.shape, batch.ids.len().max(1)).unwrap();
    experts.set_threads(threads);
    // NaNs, which show where nothing was written.
    let mut output = bytemuck::pod_collect_to_vec(&vec![u16::MAX; batch.tokens.len()]);
    experts.routed(model.weights(), &batch.tokens, (&batch.ids, &batch.route_weights), &mut output).unwrap();
    output
}

fn matches_f64<T: Element>((count, hidden, inter, experts, topk): (usize, usize, usize, usize, usize), every: usize) {
    let model = Model::<T>::new(hidden, inter, experts);
    let batch = model.batch(0, count, topk);
    model.assert_close(&batch, &routed(&model, &batch, 2), every);
}

#[test]
fn small_and_medium_layers_match_f64() {
    matches_f64::<bf16>((64, 256, 128, 4, 2), 1);
    matches_f64::<f16>((64, 256, 128, 4, 2), 1);
    matches_f64::<bf16>((129, 1024, 256, 8, 2), 1);
}

#[test]
fn every_instruction_set_takes_any_sizes() {
    let mut sets = vec!["portable"];
    #[cfg(target_arch = "x86_64")]
    for (name, is_here) in
        [("avx2", is_x86_feature_detected!("avx2")), ("avx512", is_x86_feature_detected!("avx512vl"))]
    {
        if is_here { sets.push(name) } else { eprintln!("skipped {name}, which this processor lacks") }
    }
    for set in sets {
        in_child(set, &[("OXCCL_SIMD", set.into())], || {
            // Tails of vectors, tiles, panels, stretches, tasks and blocks.
            for shape in [(5, 15, 33, 3, 2), (3, 1067, 50, 2, 1), (6, 41, 1030, 1, 1), (199, 49, 23, 2, 2)] {
                matches_f64::<bf16>(shape, 1);
                matches_f64::<f16>(shape, 1);
            }
            // Subnormal and infinite weights: silu(32) is 32.
            let shape = ExpertShape::new(DataType::F16, 1, 3, 1);
            let [token, gate_up, down] =
                [&[1.0, 0.0, 0.0][..], &[32.0, 0.0, 0.0, 1.0, 0.0, 0.0], &[-(0.5f32.powi(24)), f32::INFINITY, 3.0]]
                    .map(|values| Vec::from_iter(values.iter().copied().map(f16::from_f32)));
            let batch = Batch { tokens: token, topk: 1, ids: vec![0], route_weights: vec![1.0] };
            let output = routed(&Model { shape, gate_up, down }, &batch, 1);
            assert_eq!(output, [-(0.5f32.powi(19)), f32::INFINITY, 96.0].map(f16::from_f32));
        });
    }
}

#[test]
fn a_tokens_bits_depend_on_neither_its_batch_nor_the_threads() {
    let model = Model::<bf16>::new(1100, 500, 4);
    let batch = model.batch(1, 11, 2);
    let together = routed(&model, &batch, 1);
    assert_eq!(bits(&together), bits(&routed(&model, &batch, 3)));
    for token in [0, 10] {
        let (row, slots) = (token * 1100..(token + 1) * 1100, 2 * token..2 * token + 2);
        let (ids, route_weights) = (batch.ids[slots.clone()].into(), batch.route_weights[slots].into());
        let alone = Batch { tokens: batch.tokens[row.clone()].into(), topk: 2, ids, route_weights };
        assert_eq!(bits(&routed(&model, &alone, 1)), bits(&together[row]));
    }
}

#[test]
fn slots_may_be_dropped_or_name_one_expert() {
    let model = Model::<bf16>::new(64, 32, 4);
    let mut batch = model.batch(2, 120, 2);
    batch.ids.iter_mut().enumerate().for_each(|(slot, id)| *id = if slot % 5 < 2 { -1 } else { 3 });
    // A dropped slot's weight is not looked at.
    batch.route_weights[0] = f32::NAN;
    model.assert_close(&batch, &routed(&model, &batch, 1), 1);
    assert!(routed(&model, &model.batch(3, 0, 2), 1).is_empty());
}

#[test]
fn grouped_rows_get_their_experts_results_and_others_are_left() {
    let model = Model::<f16>::new(64, 32, 4);
    let mut batch = model.batch(4, 12, 1);
    (batch.ids, batch.route_weights) = (vec![-1, 0, 0, 0, 0, 0, 2, 3, 3, -1, -1, -1], vec![1.0; 12]);
    let (mut rows, mut experts) = (batch.tokens.clone(), Experts::new(Device::Cpu, model.shape, 12).unwrap());
    experts.grouped(model.weights(), &mut rows, &[1, 6, 6, 7, 9]).unwrap();
    let mut expected = batch.tokens.clone();
    expected[64..9 * 64].copy_from_slice(&routed(&model, &batch, 1)[64..9 * 64]);
    assert_eq!(rows, expected);
}

#[test]
fn bad_input_is_named_and_writes_nothing() {
    let model = Model::<bf16>::new(16, 8, 4);
    let (shape, weights, Batch { tokens, route_weights, .. }) = (model.shape, model.weights(), model.batch(5, 2, 2));
    let new = |shape, max_rows| Experts::new(Device::Cpu, shape, max_rows);
    assert_refused(
        new(ExpertShape::new(DataType::F32, shape.experts, shape.hidden, shape.inter), 1),
        "the type is f32",
    );
    assert_refused(new(ExpertShape::new(shape.dtype, shape.experts, shape.hidden, 0), 1), "inter is 0");
    assert_refused(new(ExpertShape::new(shape.dtype, 1 << 30, 1 << 30, shape.inter), 1), "no memory holds");

    let (mut experts, mut output) = (new(shape, 4).unwrap(), tokens.clone());
    let mut with_ids = |ids: &[i64]| experts.routed(weights, &tokens, (ids, &vec![1.0; ids.len()]), &mut output);
    assert_refused(with_ids(&[0, 1, 2, 4]), "slot 1 of token 1 has the expert id 4");
    assert_refused(with_ids(&[-2, 1, 2, 3]), "slot 0 of token 0 has the expert id -2");
    assert_refused(with_ids(&[0; 6]), "2 tokens of 3 slots are more than the capacity, 4 rows");
    assert_refused(with_ids(&[0; 3]), "ids has 3 elements");
    assert_refused(with_ids(&[]), "topk is 0");
    let short = ExpertWeights { down: &model.down[1..], ..weights };
    assert_refused(experts.routed(short, &tokens, (&[0; 4], &route_weights), &mut output), "down has 511 elements");
    for offsets in [[0, 1, 0, 2, 2], [0, 1, 2, 2, 3], [-1, 0, 0, 0, 0]] {
        assert_refused(experts.grouped(weights, &mut output, &offsets), "must ascend within 0 to 2");
    }
    assert_refused(experts.grouped(weights, &mut [bf16::ONE; 80], &[0; 5]), "5 rows are more than the capacity");
    let other = Model::<f16>::new(16, 8, 4);
    assert_refused(experts.grouped(other.weights(), &mut [], &[0; 5]), "hold f16, not bf16");

    let raw_weights = raw::Weights { gate_up: model.gate_up.as_ptr().cast(), down: model.down.as_ptr().cast() };
    let call = raw::Grouped { rows: ptr::null(), count: 1, offsets: ptr::null(), output: ptr::null_mut() };
    // SAFETY: it is refused.
    assert_refused(unsafe { experts.grouped_raw(raw_weights, call, ptr::null_mut()) }, "rows is null");
    assert_eq!(output, tokens);
}
