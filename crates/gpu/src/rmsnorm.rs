//! From an all-reduce with RMSNorm to its launches.
//!
//! Ranks that share memory make it in one kernel. Through a relay or the copy engines, or if a token is too large to be
//! staged, it is an all-reduce with the residual as its bias, and then a kernel that normalises.

use std::ptr;

use oxccl_core::tuning::Key;
use oxccl_core::{Algorithm, Call, MAX_LOCAL_RANKS, Result, Settings, Signature, Windows};

use crate::collective::Turn;
use crate::kernels::{Kernel, Kernels, NormKernel};
use crate::layout::{Launch, NORM_RUN, Norm, Normed, PAYLOAD_BYTES, ROLE_RELAY, SPAN_RUNS, VECTOR_BYTES};
use crate::order::Queue;
use crate::plan::{Plan, Planner};
use crate::{Gpu, GpuEngine};

/// The threads that take one run.
const LANES: usize = 32;
/// A group for each of a multiprocessor's four schedulers. Fewer would gain nothing by spreading out.
const LEAST_THREADS: usize = 4 * LANES;

pub struct NormedPlan {
    plan: Plan,
    norm: Norm,
}

impl NormedPlan {
    pub fn route(&self) -> (Algorithm, usize) {
        let algorithm = match self.plan.kernel {
            Kernel::Norm(NormKernel::Packets, _) => Algorithm::Packets,
            _ if self.plan.launch.extras[0] != 0 => Algorithm::Direct,
            _ => Algorithm::Staged,
        };
        (algorithm, self.plan.blocks)
    }
}

impl GpuEngine {
    /// `None` unless one kernel does all of `call`. Ranks that agree on the call agree on that.
    #[inline]
    pub(crate) fn plan_normed(&self, call: &Call, windows: &Windows) -> Option<NormedPlan> {
        if call.norm.is_none() || self.relay.is_some() || self.topology.zero_ctas || call.zero_ctas {
            return None;
        }
        let (planner, threads) = (&self.planner, self.kernels.threads_per_block);
        let launch = Launch { uncounted_calls: self.copied_calls, ..planner.describe(call) };
        let blocks = self.resident_blocks(planner.channels.min(call.max_blocks.max(1).into()));
        let norm = describe(call, threads, SPAN_RUNS);
        let runs = norm.tokens as usize * norm.runs as usize;
        let most_sent =
            planner.packet_limit.max(planner.tuning[Key::NormPacketTraffic] / (launch.size as usize - 1).max(1));
        if runs * NORM_RUN * call.dtype.size() > most_sent.min(launch.packets_per_source as usize * PAYLOAD_BYTES) {
            let (launch, norm) = planner.normed_rounds(call, windows, launch, norm)?;
            let (kernel, blocks) = (Kernel::Norm(NormKernel::Staged, call.dtype), blocks.min(launch.channels as usize));
            return Some(NormedPlan { plan: Plan { kernel, blocks, threads, launch }, norm });
        }
        // A block needs a thread for each peer's signature.
        let threads = (runs.div_ceil(blocks) * LANES).max(LEAST_THREADS).next_multiple_of(MAX_LOCAL_RANKS).min(threads);
        let (kernel, blocks) =
            (Kernel::Norm(NormKernel::Packets, call.dtype), blocks.min(runs.div_ceil(threads / LANES)));
        Some(NormedPlan { plan: Plan { kernel, blocks, threads, launch: Launch { steps: 2, ..launch } }, norm })
    }

    /// # Safety
    /// As for [`Self::queue`], and the plan is that of the turn's call.
    pub(crate) async unsafe fn launch_normed(&mut self, normed: NormedPlan, turn: Turn<'_>) -> Result<()> {
        let NormedPlan { plan, norm } = normed;
        // SAFETY: the caller's promise, and that is the kernels' argument.
        unsafe { self.launch_steps_with(plan, |&launch| Normed { launch, norm }, turn) }.await
    }

    /// Queues the norm of `call`, if it has one, behind its sum. If the rank is alone, that is all of it.
    ///
    /// # Safety
    /// As for [`Self::queue`], and `queue` is that of the call's stream.
    #[inline]
    pub(crate) unsafe fn normalize(&mut self, call: &Call, queue: Queue) -> Result<()> {
        if call.norm.is_none() {
            return Ok(());
        }
        let mut rest = *call;
        if self.rank_and_size().1 > 1 {
            (rest.send, rest.bias) = (call.recv, ptr::null());
        }
        // Like the relay's kernels, it meets no peer and takes no call number. It leaves a ticket of its own.
        let Signature { shape, count } = Signature::of(call);
        let launch = Launch { count, role: ROLE_RELAY, ..self.other_call(shape, queue) };
        let (kernel, grid, normed) = alone(&rest, launch, self.kernels);
        let _context = self.gpu.enter()?;
        // SAFETY: the caller's promise, and that is the kernel's argument.
        unsafe {
            self.order.before_call(queue, call.stream)?;
            self.kernels.launch(kernel, grid, &normed, call.stream)?;
            self.order.after_call(queue, call.stream)
        }
    }
}

impl Planner {
    /// `None` if a token does not fit the staging buffers.
    fn normed_rounds(&self, call: &Call, windows: &Windows, launch: Launch, norm: Norm) -> Option<(Launch, Norm)> {
        let (size, tokens, spans) = (launch.size as usize, norm.tokens as usize, norm.spans as usize);
        let span_bytes = SPAN_RUNS * NORM_RUN * call.dtype.size();
        let piece = |batch: usize| (batch * spans).div_ceil(size) * span_bytes;
        // Each channel has a slot for every rank, and one more for the sums.
        let room = launch.staging_half_bytes as usize / (size + 1);
        let most_piece = self.most_piece(call.bytes() / size).next_multiple_of(span_bytes);
        let most_batch = (most_piece.min(room / self.channels) / span_bytes * size / spans).max(1);
        let channels = Some(self.channels.min(room / piece(most_batch))).filter(|&channels| channels > 0)?;
        let batch = tokens.div_ceil(tokens.div_ceil(channels * most_batch) * channels);
        let (channels, rounds) = (channels.min(tokens.div_ceil(batch)), tokens.div_ceil(batch * channels));
        let place = windows.input_place(call);
        let launch = Launch {
            extras: [place.0, 0],
            shape: Signature::of(call).with_route(place.exists(), false).shape,
            channels: channels as u32,
            piece_bytes: piece(batch) as u32,
            rounds: rounds as u32,
            steps: rounds as u32 + 2,
            ..launch
        };
        Some((launch, Norm { batch_tokens: batch as u32, ..norm }))
    }
}

/// The kernel that adds a residual and normalises, outside any communicator. Benchmarks run it after an all-reduce.
#[derive(Clone, Copy, Debug)]
pub struct LoneNorm(Gpu, &'static Kernels);

impl LoneNorm {
    /// It may load the kernels, which can wait for all that runs on `gpu`.
    pub fn new(gpu: Gpu) -> Result<Self> {
        let _context = gpu.enter_relaxed()?;
        Kernels::of(gpu, &Settings::from_env()?).map(|kernels| Self(gpu, kernels))
    }

    /// Queues what `call` does on a rank that is alone.
    ///
    /// # Safety
    /// `call` has a norm and has passed [`Call::validate`], and kernels can reach its buffers. Those and the stream
    /// live until it is done.
    pub unsafe fn queue(self, call: &Call) -> Result<()> {
        let (_context, (kernel, grid, normed)) = (self.0.enter()?, alone(call, Launch::default(), self.1));
        // SAFETY: the caller's promise, and that is the kernel's argument.
        unsafe { self.1.launch(kernel, grid, &normed, call.stream) }
    }
}

/// A block for each token or few, with no more threads than hold those.
fn alone(call: &Call, launch: Launch, kernels: &Kernels) -> (Kernel, (usize, usize), Normed) {
    let (most, short) = (kernels.threads_per_block, describe(call, kernels.threads_per_block, SPAN_RUNS / 2));
    let span_runs = if short.tile_tokens > 0 { SPAN_RUNS / 2 } else { SPAN_RUNS };
    let threads = ((short.runs as usize).div_ceil(span_runs) * LANES).next_multiple_of(LEAST_THREADS).min(most);
    let mut norm = describe(call, threads, span_runs);
    norm.batch_tokens = norm.tile_tokens.max(1);
    let blocks = norm.tokens.div_ceil(norm.batch_tokens) as usize;
    let (send, recv, bias, dtype) = (call.send as u64, call.recv as u64, call.bias as u64, call.dtype as u32);
    let normed = Normed { launch: Launch { send, recv, bias, dtype, ..launch }, norm };
    (Kernel::Norm(NormKernel::Alone, call.dtype), (blocks, threads), normed)
}

fn describe(call: &Call, threads: usize, span_runs: usize) -> Norm {
    let norm = call.norm.as_ref().expect("the call has a norm");
    let (runs, buffers) = (norm.hidden.div_ceil(NORM_RUN), [call.send, call.recv, call.bias, norm.weight, norm.output]);
    let spans = runs.div_ceil(span_runs);
    let is_aligned =
        norm.hidden.is_multiple_of(NORM_RUN / LANES) && buffers.iter().all(|it| it.addr().is_multiple_of(VECTOR_BYTES));
    Norm {
        weight: norm.weight as u64,
        output: norm.output as u64,
        scale: norm.scale as u64,
        epsilon: norm.epsilon.to_bits(),
        output_type: norm.output_type as u32,
        hidden: norm.hidden as u32,
        tokens: (call.count / norm.hidden) as u32,
        is_aligned: is_aligned.into(),
        runs: runs as u32,
        span_runs: span_runs as u32,
        spans: spans as u32,
        spans_reciprocal: (1_usize << 16).div_ceil(spans) as u32,
        tile_tokens: (threads / LANES / spans) as u32,
        batch_tokens: 0,
    }
}
