//! Models to test with, and processes with other settings.

use std::path::Path;
use std::process::Command;
use std::{env, thread};

use oxccl::{Element, Error, ErrorKind};
use oxccl_moe::{ExpertShape, ExpertWeights};
use oxccl_reference::moe::{Layer, relative_error, routing, values};

const LABEL: &str = "MOE_TEST_CHILD";
const HANG_SECONDS: u32 = 300;

/// Reruns the calling test in a process that has `settings`. There only the `body` of this `label` runs.
pub fn in_child(label: &str, settings: &[(&str, String)], body: impl FnOnce()) {
    if let Ok(wanted) = env::var(LABEL) {
        // Even a hang in the driver becomes a failure.
        // SAFETY: it takes no pointers.
        unsafe { libc::alarm(HANG_SECONDS) };
        return if wanted == label {
            body()
        };
    }
    let mut command = Command::new(env::current_exe().unwrap());
    command.args([thread::current().name().unwrap(), "--exact", "--include-ignored", "--nocapture"]);
    command.env(LABEL, label).env("OXCCL_TIMEOUT", "120").env("NCCL_SOCKET_IFNAME", "=lo");
    let output = command.envs(settings.iter().cloned()).output().unwrap();
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(output.status.success() && text.contains(" 1 passed"), "{label}: {}\n{text}", output.status);
}

/// The settings that give a process the simulated GPU.
pub fn simulated() -> Vec<(&'static str, String)> {
    let (library, cache) = (oxccl_sim::library(), Path::new(env!("CARGO_TARGET_TMPDIR")).join("kernels"));
    let paths = [("OXCCL_CUDA_LIBRARY", &library), ("OXCCL_NVRTC_LIBRARY", &library), ("OXCCL_CACHE_DIR", &cache)];
    paths.map(|(name, path)| (name, path.display().to_string())).into()
}

#[track_caller]
pub fn assert_refused<T: std::fmt::Debug>(outcome: Result<T, Error>, words: &str) {
    let error = outcome.unwrap_err();
    assert!(error.kind() == ErrorKind::InvalidArgument && error.message().contains(words), "not {words:?}: {error:?}");
}

/// Random weights, which keep a token's size.
pub struct Model<T> {
    pub shape: ExpertShape,
    pub gate_up: Vec<T>,
    pub down: Vec<T>,
}

/// Random tokens and their routing.
#[derive(Clone)]
pub struct Batch<T> {
    pub tokens: Vec<T>,
    pub topk: usize,
    pub ids: Vec<i64>,
    pub route_weights: Vec<f32>,
}

fn draw<T: Element>(seed: u64, len: usize, columns: usize) -> Vec<T> {
    bytemuck::pod_collect_to_vec(&values(T::TYPE, seed, len, (columns as f64).powf(-0.5)))
}

impl<T: Element> Model<T> {
    pub fn new(hidden: usize, inter: usize, experts: usize) -> Self {
        let (shape, len) = (ExpertShape::new(T::TYPE, experts, hidden, inter), experts * hidden * inter);
        Self { shape, gate_up: draw(1, 2 * len, hidden), down: draw(2, len, inter) }
    }

    pub fn weights(&self) -> ExpertWeights<'_, [T]> {
        ExpertWeights { gate_up: &self.gate_up, down: &self.down }
    }

    pub fn batch(&self, seed: u64, count: usize, topk: usize) -> Batch<T> {
        let (ids, route_weights) = routing(seed, count, self.shape.experts, topk);
        Batch { tokens: draw(100 + seed, count * self.shape.hidden, 1), topk, ids, route_weights }
    }

    /// Compares one token in `every` with `f64`. The bounds are a few roundings of the type.
    #[track_caller]
    pub fn assert_close(&self, batch: &Batch<T>, output: &[T], every: usize) {
        let ExpertShape { experts, hidden, inter, dtype, .. } = self.shape;
        let (gate_up, down) = (bytemuck::cast_slice(&self.gate_up), bytemuck::cast_slice(&self.down));
        let layer = Layer { dtype, experts, hidden, inter, gate_up, down };
        assert_eq!(output.len(), batch.tokens.len());
        let error_of = |token: usize| {
            let (row, slots) = (token * hidden..(token + 1) * hidden, token * batch.topk..(token + 1) * batch.topk);
            let input = bytemuck::cast_slice(&batch.tokens[row.clone()]);
            let right = layer.token(input, &batch.ids[slots.clone()], &batch.route_weights[slots]);
            (token, relative_error(dtype, bytemuck::cast_slice(&output[row]), &right))
        };
        let tokens = Vec::from_iter((0..output.len() / hidden).step_by(every));
        let share = tokens.len().div_ceil(thread::available_parallelism().unwrap().get()).max(1);
        let errors = thread::scope(|scope| {
            let parts =
                tokens.chunks(share).map(|part| scope.spawn(|| Vec::from_iter(part.iter().copied().map(error_of))));
            Vec::from_iter(Vec::from_iter(parts).into_iter().flat_map(|part| part.join().unwrap()))
        });
        for (token, error) in errors {
            assert!(error < if dtype == oxccl::DataType::F16 { 2e-3 } else { 1e-2 }, "token {token}: {error:e}");
        }
    }
}

pub fn bits<T: Element>(values: &[T]) -> &[u16] {
    bytemuck::cast_slice(values)
}
