//! Pushes the weights out of the caches, and measures the memory's bandwidth.
//!
//! It only reads, since lines that it had written would be written back during the timed call. On a GPU the reader is
//! one token's way through a large expert of zeros.

use std::hint::black_box;
use std::time::{Duration, Instant};

use anyhow::Result;
use oxccl::gpu::{DeviceBuffer, Stream};
use oxccl::raw::StreamHandle;
use oxccl::{DataType, Device};
use oxccl_gpu::{Abilities, Event};
use oxccl_moe::raw::Grouped;
use oxccl_moe::{ExpertShape, Experts};

use super::buffer::Buffer;

/// Several times any GPU's caches, for each multiprocessor.
const GPU_BYTES: usize = 4 << 20;
const HIDDEN: usize = 2048;
const ROUNDS: usize = 5;

pub enum Sweeper<'a> {
    Host(Vec<u8>),
    Gpu(Box<Decoy<'a>>),
}

pub struct Decoy<'a> {
    experts: Experts,
    weights: Buffer<'a>,
    row: Buffer<'a>,
    offsets: DeviceBuffer<i32>,
}

/// Several times the last cache.
pub fn host_sweep_bytes() -> usize {
    let text = std::fs::read_to_string("/sys/devices/system/cpu/cpu0/cache/index3/size").unwrap_or_default();
    (text.trim().trim_end_matches('K').parse().unwrap_or(0usize) << 12).clamp(128 << 20, 1 << 30)
}

impl<'a> Sweeper<'a> {
    pub fn new(stream: Option<&'a Stream>) -> Result<Self> {
        // Pages of zeros would all be one.
        let Some(stream) = stream else { return Ok(Self::Host(vec![1; host_sweep_bytes()])) };
        let inter = (Abilities::of(stream.gpu())?.multiprocessors * GPU_BYTES / (6 * HIDDEN)).next_multiple_of(64);
        let shape = ExpertShape::new(DataType::Bf16, 1, HIDDEN, inter);
        Ok(Self::Gpu(Box::new(Decoy {
            experts: Experts::new(Device::Gpu(stream.gpu()), shape, 1)?,
            weights: Buffer::new(Some(stream), 6 * HIDDEN * inter)?,
            row: Buffer::new(Some(stream), 2 * HIDDEN)?,
            offsets: DeviceBuffer::from_slice(stream, &[0, 1])?,
        })))
    }

    /// # Safety
    /// `stream` is null on the host, and else alive and the same each time.
    pub unsafe fn sweep(&mut self, stream: StreamHandle) -> oxccl::Result<()> {
        match self {
            Self::Host(bytes) => read(bytes),
            Self::Gpu(decoy) => {
                let (weights, row) =
                    (decoy.weights.as_weights(2 * HIDDEN * decoy.experts.shape().inter), decoy.row.at(0));
                let call = Grouped { rows: row, count: 1, offsets: decoy.offsets.as_ptr(), output: row };
                // SAFETY: the buffers have the shape's sizes, and dropping them waits for the GPU.
                unsafe { decoy.experts.grouped_raw(weights, call, stream)? }
            }
        }
        Ok(())
    }

    /// Bytes a second, at best: what one thread reads, or what a GPU's own copy reads and writes together.
    pub fn bandwidth(&self) -> Result<f64> {
        let (mut best, mut moved) = (Duration::MAX, 0);
        match self {
            Self::Host(bytes) => {
                for _ in 0..ROUNDS {
                    let start = Instant::now();
                    read(bytes);
                    (best, moved) = (best.min(start.elapsed()), bytes.len());
                }
            }
            Self::Gpu(decoy) => {
                let Buffer::Gpu(source, stream) = &decoy.weights else { unreachable!("a decoy is on a GPU") };
                let mut target = DeviceBuffer::zeroed(stream, source.len())?;
                let (start, end) = (Event::new(stream.gpu())?, Event::new(stream.gpu())?);
                for _ in 0..ROUNDS {
                    // The first hides the launch of the others.
                    target.copy_from(stream, source, source.len())?;
                    start.record(stream)?;
                    (0..ROUNDS).try_for_each(|_| target.copy_from(stream, source, source.len()))?;
                    end.record(stream)?;
                    stream.synchronize()?;
                    (best, moved) = (best.min(end.since(&start)?), 2 * ROUNDS * source.len());
                }
            }
        }
        Ok(moved as f64 / best.as_secs_f64())
    }
}

fn read(bytes: &[u8]) {
    // SAFETY: it looks only at the slice, all of which it reads with the widest loads, as none of it is 0.
    black_box(unsafe { libc::memchr(black_box(bytes.as_ptr()).cast(), 0, bytes.len()) });
}
