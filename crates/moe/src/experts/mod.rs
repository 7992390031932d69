//! One rank's experts, which need no communicator.

pub(crate) mod call;
mod cpu;
pub(crate) mod gpu;
mod typed;

use std::fmt;

use oxccl::Device;
use oxccl_core::{Result, StreamHandle, ensure};

pub use self::call::ExpertShape;
use self::call::{Grouped, Routed, Weights};
use self::cpu::CpuExperts;
use self::gpu::GpuExperts;
pub use self::typed::{ExpertWeights, ExpertsOnStream};
use crate::buffer::Arguments;

/// Computes `down(silu(gate(x)) * up(x))` for each of a rank's experts. It holds kernels and scratch memory, but no
/// weights, so the layers of a model can share it.
///
/// Products are accumulated in `f32`, and each expert's middle and result are rounded to the element type. On one kind
/// of processor, a token's bits are the same on every run and in any batch.
///
/// ```
/// use oxccl::{DataType, Device, bf16};
/// use oxccl_moe::{ExpertShape, ExpertWeights, Experts};
///
/// let shape = ExpertShape::new(DataType::Bf16, 4, 64, 32);
/// let (gate_up, down) = (vec![bf16::ONE; 4 * 2 * 32 * 64], vec![bf16::ONE; 4 * 64 * 32]);
/// let weights = ExpertWeights { gate_up: &gate_up[..], down: &down[..] };
/// let mut output = [bf16::ZERO; 64];
/// Experts::new(Device::Cpu, shape, 2)?.routed(weights, &[bf16::ONE; 64], (&[3, 1], &[0.25, 0.75]), &mut output)?;
/// assert_eq!(output[0].to_f32(), 32.0 * 64.0 * 64.0);
/// # Ok::<(), oxccl::Error>(())
/// ```
pub struct Experts {
    device: Device,
    shape: ExpertShape,
    max_rows: usize,
    backend: Backend,
}

enum Backend {
    Cpu(CpuExperts),
    Gpu(Box<GpuExperts>),
}

impl Experts {
    /// For calls of up to `max_rows` grouped rows, or as many tokens times their slots.
    pub fn new(device: Device, shape: ExpertShape, max_rows: usize) -> Result<Self> {
        shape.check(max_rows)?;
        let backend = match device {
            Device::Gpu(gpu) => Backend::Gpu(Box::new(GpuExperts::new(gpu, shape, max_rows)?)),
            _ => Backend::Cpu(CpuExperts::new(shape)?),
        };
        Ok(Self { device, shape, max_rows, backend })
    }

    /// On the CPU, lets later calls use up to `threads`, the caller's among them. It is 1 at first, and does not change
    /// the results.
    pub fn set_threads(&mut self, threads: usize) {
        if let Backend::Cpu(cpu) = &mut self.backend {
            cpu.threads = threads.max(1);
        }
    }

    /// Its sizes.
    pub fn shape(&self) -> ExpertShape {
        self.shape
    }

    /// Reports, once, an expert id or an offset that a GPU has found to be out of range since the last check. Such a
    /// call leaves NaNs in its output, and writes nothing outside it. On the CPU the call itself fails.
    pub fn check(&self) -> Result<()> {
        if let Backend::Gpu(gpu) = &self.backend { gpu.check() } else { Ok(()) }
    }

    /// As [`Self::routed`], on pointers. On a GPU it is queued on `stream`; on the CPU that must be null.
    ///
    /// # Safety
    /// The buffers have the sizes that the call implies. They and the stream stay valid until the call is done, and
    /// nothing else writes them or reads the output meanwhile. A captured call must not run beside another.
    pub unsafe fn routed_raw(&mut self, weights: Weights, call: Routed, stream: StreamHandle) -> Result<()> {
        let Routed { count, topk, .. } = call;
        ensure!(topk > 0, InvalidArgument, "experts: topk is 0");
        ensure!(
            count.saturating_mul(topk) <= self.max_rows,
            InvalidArgument,
            "experts: {count} tokens of {topk} slots are more than the capacity, {} rows",
            self.max_rows
        );
        if !self.has_work(weights, count, [("tokens", call.tokens), ("output", call.output)], stream)? {
            return Ok(());
        }
        self.arguments().pointer("ids", call.ids)?;
        self.arguments().pointer("route_weights", call.route_weights)?;
        // SAFETY: the caller's promise, and the checks above.
        unsafe {
            match &mut self.backend {
                Backend::Cpu(cpu) => cpu.routed(weights, call),
                Backend::Gpu(gpu) => gpu.routed(weights, call, stream),
            }
        }
    }

    /// As [`Self::grouped`], on pointers. On a GPU it is queued on `stream`; on the CPU that must be null.
    ///
    /// # Safety
    /// As for [`Self::routed_raw`].
    pub unsafe fn grouped_raw(&mut self, weights: Weights, call: Grouped, stream: StreamHandle) -> Result<()> {
        let (count, most) = (call.count, self.max_rows);
        ensure!(count <= most, InvalidArgument, "experts: {count} rows are more than the capacity, {most}");
        if !self.has_work(weights, count, [("rows", call.rows), ("output", call.output)], stream)? {
            return Ok(());
        }
        self.arguments().pointer("offsets", call.offsets)?;
        // SAFETY: the caller's promise, and the checks above.
        unsafe {
            match &mut self.backend {
                Backend::Cpu(cpu) => cpu.grouped(weights, call),
                Backend::Gpu(gpu) => gpu.grouped(weights, call, stream),
            }
        }
    }

    /// Checks what both kinds of call have. One with no rows may have null buffers.
    fn has_work(
        &self,
        weights: Weights,
        count: usize,
        buffers: [(&str, *const u8); 2],
        stream: StreamHandle,
    ) -> Result<bool> {
        self.check()?;
        ensure!(
            stream.is_null() || self.device != Device::Cpu,
            InvalidArgument,
            "experts: stream must be null on the CPU"
        );
        if count == 0 {
            return Ok(false);
        }
        let mut all = [("gate_up", weights.gate_up), ("down", weights.down)].into_iter().chain(buffers);
        all.try_for_each(|(name, pointer)| self.arguments().elements(name, pointer)).map(|()| true)
    }

    fn arguments(&self) -> Arguments {
        Arguments { call: "experts", device: self.device }
    }
}

impl fmt::Debug for Experts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Experts({:?} on {:?}, for {} rows)", self.shape, self.device, self.max_rows)
    }
}
