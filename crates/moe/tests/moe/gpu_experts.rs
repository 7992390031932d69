//! The experts alone, on the simulated GPU with each matrix unit. The ignored tests need a real one.

use std::path::Path;
use std::{fs, ptr};

use oxccl::gpu::{DeviceBuffer, Gpu, Stream};
use oxccl::{Device, Element, bf16, f16};
use oxccl_core::Settings;
use oxccl_gpu::Graph;
use oxccl_moe::kernels::SOURCES;
use oxccl_moe::{ExpertShape, ExpertWeights, Experts, raw};
use oxccl_packs::{Image, Pack, Supply, Target};

use crate::support::{Batch, Model, assert_refused, bits, in_child, simulated};

/// Tokens, hidden, inter, experts and top-k.
type Shape = (usize, usize, usize, usize, usize);

/// A model on a GPU.
struct Loaded<T> {
    model: Model<T>,
    stream: Stream,
    weights: [DeviceBuffer<T>; 2],
    experts: Experts,
}

impl<T: Element> Loaded<T> {
    fn new(model: Model<T>, max_rows: usize) -> Self {
        let stream = Stream::new(Gpu::new(0).unwrap()).unwrap();
        let weights = [&model.gate_up, &model.down].map(|values| DeviceBuffer::from_slice(&stream, values).unwrap());
        Self {
            experts: Experts::new(Device::Gpu(stream.gpu()), model.shape, max_rows).unwrap(),
            model,
            stream,
            weights,
        }
    }

    fn upload<E: Element>(&self, values: &[E]) -> DeviceBuffer<E> {
        DeviceBuffer::from_slice(&self.stream, values).unwrap()
    }

    /// The output starts as NaNs, and has a row on either side that must stay so.
    fn routed(&mut self, batch: &Batch<T>) -> Vec<T> {
        let (hidden, len) = (self.model.shape.hidden, batch.tokens.len());
        let output = self.upload::<T>(&bytemuck::pod_collect_to_vec(&vec![u16::MAX; len + 2 * hidden]));
        let inputs = (self.upload(&batch.tokens), self.upload(&batch.ids), self.upload(&batch.route_weights));
        let call = raw::Routed {
            tokens: inputs.0.as_ptr().cast(),
            count: len / hidden,
            topk: batch.topk,
            ids: inputs.1.as_ptr(),
            route_weights: inputs.2.as_ptr(),
            output: output.as_ptr().wrapping_add(hidden).cast(),
        };
        // SAFETY: the buffers have the call's sizes, and outlive it.
        unsafe { self.experts.routed_raw(self.raw_weights(), call, self.stream.as_raw()) }.unwrap();
        let all = output.to_vec(&self.stream).unwrap();
        assert!([&all[..hidden], &all[hidden + len..]].into_iter().flat_map(bits).all(|&it| it == u16::MAX));
        all[hidden..hidden + len].into()
    }

    fn grouped(&mut self, rows: &[T], offsets: &[i32]) -> Vec<T> {
        let (mut rows, offsets, [gate_up, down]) = (self.upload(rows), self.upload(offsets), &self.weights);
        self.experts.on(&self.stream).grouped(ExpertWeights { gate_up, down }, &mut rows, &offsets).unwrap();
        rows.to_vec(&self.stream).unwrap()
    }

    fn raw_weights(&self) -> raw::Weights {
        raw::Weights { gate_up: self.weights[0].as_ptr().cast(), down: self.weights[1].as_ptr().cast() }
    }
}

fn matches_f64<T: Element>((count, hidden, inter, experts, topk): Shape, every: usize) {
    let mut gpu = Loaded::new(Model::<T>::new(hidden, inter, experts), count * topk);
    let batch = gpu.model.batch(0, count, topk);
    let output = gpu.routed(&batch);
    gpu.model.assert_close(&batch, &output, every);
    gpu.experts.check().unwrap();
}

/// The sizes leave a part of a step, a chunk, a strip and a block, and the first product is split. The experts get
/// tiles of every width, several tiles, and no rows.
fn ragged_tiles_are_right_in_any_batch<T: Element>(hidden: usize) {
    let counts = [1, 0, 20, 107];
    let mut gpu = Loaded::new(Model::<T>::new(hidden, 72, counts.len()), 132);
    let mut batch = gpu.model.batch(1, 132, 1);
    batch.ids = Vec::from_iter((0..).zip(counts).flat_map(|(id, count)| vec![id; count]).chain([-1; 4]));
    let output = gpu.routed(&batch);
    gpu.model.assert_close(&batch, &output, 1);

    // Tokens 20 and 21 are now each alone in a tile.
    let rows = &batch.tokens[19 * hidden..23 * hidden];
    let expected = [&rows[..hidden], &output[20 * hidden..22 * hidden], &rows[3 * hidden..]].concat();
    assert_eq!(bits(&gpu.grouped(rows, &[1, 1, 1, 2, 3])), bits(&expected));
}

fn the_matrix_unit_is_right() {
    matches_f64::<bf16>((64, 256, 128, 4, 2), 1);
    matches_f64::<bf16>((129, 1024, 256, 8, 2), 1);
    ragged_tiles_are_right_in_any_batch::<f16>(1096);
}

fn slots_may_be_dropped_or_name_one_expert() {
    // It has more tiles than its grid.
    let mut gpu = Loaded::new(Model::<bf16>::new(32, 32, 2), 16000);
    let mut batch = gpu.model.batch(2, 8000, 2);
    batch.ids.iter_mut().enumerate().for_each(|(slot, id)| *id = if slot % 5 < 2 { -1 } else { 1 });
    // A dropped slot's weight is not looked at.
    batch.route_weights[0] = f32::NAN;
    let output = gpu.routed(&batch);
    gpu.model.assert_close(&batch, &output, 1);
    assert_eq!(bits(&gpu.routed(&batch)), bits(&output));

    batch.ids.fill(-1);
    assert!(bits(&gpu.routed(&batch)).iter().all(|&it| it == 0));
    assert!(gpu.routed(&gpu.model.batch(3, 0, 2)).is_empty());
    gpu.experts.check().unwrap();
}

fn a_graph_follows_its_routing() {
    let mut gpu = Loaded::new(Model::<bf16>::new(64, 32, 7), 30);
    let first = gpu.model.batch(4, 6, 5);
    let (tokens, route_weights) = (gpu.upload(&first.tokens), gpu.upload(&first.route_weights));
    let (mut ids, mut output) = (gpu.upload(&first.ids), gpu.upload(&first.tokens));
    let Loaded { model, stream, weights: [gate_up, down], experts } = &mut gpu;
    let (weights, routing) = (ExpertWeights { gate_up: &*gate_up, down: &*down }, (&ids, &route_weights));
    let graph = Graph::capture(stream, || experts.on(stream).routed(weights, &tokens, routing, &mut output)).unwrap();
    for seed in 5..8 {
        let batch = Batch { ids: model.batch(seed, 6, 5).ids, ..first.clone() };
        ids.write(stream, 0, &batch.ids).unwrap();
        // SAFETY: the buffers outlive the replay, for which the read waits.
        unsafe { graph.launch(stream) }.unwrap();
        model.assert_close(&batch, &output.to_vec(stream).unwrap(), 1);
    }
}

/// The first call is slow, and the second reads its last row.
fn calls_on_two_streams_keep_their_order() {
    let mut gpu = Loaded::new(Model::<bf16>::new(512, 256, 1), 500);
    let (tokens, both) = (gpu.model.batch(9, 500, 1).tokens, [[0, 500], [499, 500]]);
    let expected = both.iter().fold(tokens.clone(), |rows, offsets| gpu.grouped(&rows, offsets));
    let (mut rows, offsets) = (gpu.upload(&tokens), both.map(|offsets| gpu.upload(&offsets)));
    let (other, [gate_up, down]) = (Stream::new(gpu.stream.gpu()).unwrap(), &gpu.weights);
    for (stream, offsets) in [&gpu.stream, &other].into_iter().zip(&offsets) {
        gpu.experts.on(stream).grouped(ExpertWeights { gate_up, down }, &mut rows, offsets).unwrap();
    }
    assert!(bits(&rows.to_vec(&other).unwrap()) == bits(&expected));
}

fn bad_input_is_named_and_harms_nothing_else() {
    let mut gpu = Loaded::new(Model::<f16>::new(16, 8, 4), 6);
    let good = gpu.model.batch(8, 3, 2);
    let right = gpu.routed(&good);
    for id in [4, -2, 1 << 32, i64::MIN] {
        let mut batch = good.clone();
        batch.ids[3] = id;
        let output = gpu.routed(&batch);
        assert!(output[16..32].iter().all(|it| it.is_nan()));
        assert_eq!([&output[..16], &output[32..]], [&right[..16], &right[32..]]);
        assert_refused(gpu.experts.check(), &format!("slot 1 of token 1 has the expert id {id},"));
        gpu.experts.check().unwrap();
    }
    for (offsets, words) in [
        ([0, 1, 0, 2, 2], "expert 1 the rows from 1 up to 0,"),
        ([0, 1, 2, 2, 4], "expert 3 the rows from 2 up to 4, but must ascend within 0 to 3"),
        ([-1, 0, 0, 0, 0], "expert 0 the rows from -1 up to 0,"),
    ] {
        assert!(gpu.grouped(&good.tokens, &offsets).iter().all(|it| it.is_nan()));
        assert_refused(gpu.experts.check(), words);
    }

    let (shape, rows) = (gpu.model.shape, gpu.upload(&good.tokens));
    let new = |shape| Experts::new(Device::Gpu(gpu.stream.gpu()), shape, 1);
    assert_refused(
        new(ExpertShape::new(shape.dtype, shape.experts, 12, shape.inter)),
        "hidden is 12, but on a GPU must be a multiple of 8",
    );
    assert_refused(new(ExpertShape::new(shape.dtype, shape.experts, shape.hidden, 1)), "inter is 1, but on a GPU");
    assert_refused(new(ExpertShape::new(shape.dtype, 4097, shape.hidden, shape.inter)), "at most 4096");
    let (output, offsets) = (rows.as_ptr().cast(), [0; 5]);
    let call = raw::Grouped { rows: output, count: 1, offsets: offsets.as_ptr(), output };
    // SAFETY: it is refused.
    assert_refused(unsafe { gpu.experts.grouped_raw(gpu.raw_weights(), call, ptr::null_mut()) }, "offsets is pageable");
}

fn the_calls_are_right() {
    // With four splits, where the others have two.
    ragged_tiles_are_right_in_any_batch::<bf16>(2056);
    calls_on_two_streams_keep_their_order();
    slots_may_be_dropped_or_name_one_expert();
    a_graph_follows_its_routing();
    bad_input_is_named_and_harms_nothing_else();
}

macro_rules! on_simulated {
    ($($unit:ident at $wave:literal),*) => {$(
        #[test]
        fn $unit() {
            let unit = [("OXCCL_SIM_MATRIX", stringify!($unit).into()), ("OXCCL_SIM_WAVE", $wave.to_string())];
            in_child("", &[&simulated()[..], &unit].concat(), the_matrix_unit_is_right);
        }
    )*};
}

on_simulated!(mma at 32, rdna3 at 32, rdna4 at 32, gfx1250 at 32, cdna at 64, cdna1 at 64, none at 32);

#[test]
fn calls() {
    in_child("", &simulated(), the_calls_are_right);
}

#[test]
fn a_pack_of_their_own_needs_no_compiler() {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("moe-packs");
    let settings = [&simulated()[..], &[("OXCCL_KERNEL_PATH", folder.display().to_string())]].concat();
    let without_compiler = [&settings[..], &[("OXCCL_NVRTC_LIBRARY", "/absent.so".into())]].concat();
    in_child("no pack", &without_compiler, || {
        let _ = fs::remove_dir_all(&folder);
        let error = Experts::new(Device::Gpu(Gpu::new(0).unwrap()), Model::<f16>::new(8, 8, 1).shape, 1).unwrap_err();
        assert!(error.message().contains("`oxccl kernels build --targets sm_032 --moe --out DIR`"), "{error}");
    });
    in_child("build", &settings, || {
        let (settings, target) = (Settings::from_env().unwrap(), Target::of_gpu("sm_032").unwrap());
        let supply = Supply { sources: &SOURCES, settings: &settings, driver_release: None };
        let code = supply.image(*SOURCES.programs.iter().find(|it| it.0 == "experts.cu").unwrap(), &target).unwrap();
        let image = Image { program: "experts", compiler: "c++".into(), cuda_release: 0, code };
        let pack = Pack::new(&target, &SOURCES, &[image]).unwrap();
        fs::create_dir_all(&folder).and(pack.save(&folder.join("oxccl-moe-sm_032.pack"))).unwrap();
    });
    in_child("pack", &without_compiler, || matches_f64::<f16>((2, 64, 32, 2, 1), 1));
}

#[test]
#[ignore = "it needs a GPU"]
fn real_small_layers() {
    the_matrix_unit_is_right();
    the_calls_are_right();
}

#[test]
#[ignore = "it needs a GPU"]
fn real_large_layer() {
    matches_f64::<bf16>((333, 4096, 2048, 17, 9), 1);
    matches_f64::<f16>((333, 4096, 2048, 17, 9), 83);
}

/// Each width of tile and a split, in as little work as an emulator can do.
#[test]
#[ignore = "it needs a GPU"]
fn real_tiny_layers() {
    matches_f64::<bf16>((3, 1032, 16, 1, 1), 1);
    matches_f64::<bf16>((40, 72, 24, 1, 1), 1);
    matches_f64::<f16>((20, 72, 24, 2, 2), 1);
}
