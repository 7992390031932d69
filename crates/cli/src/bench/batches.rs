//! How a case's iterations are cut into batches.
//!
//! A call in place destroys its input, and repeating it would soon time infinities or zeros. So every call of a batch
//! has its own slot, and the slots are rewritten between batches, while the clock is stopped.

use oxccl::Device;

use super::Args;
use super::slot::Placement;

/// By default a size gets as many iterations as move this much, within these limits.
const ITERATED_BYTES: usize = 32 << 20;
const FEWEST_ITERS: usize = 5;
const MOST_ITERS: usize = 200;

#[derive(Clone, Copy, Debug)]
pub struct Batches {
    /// Calls in each batch.
    pub calls: usize,
    /// How many batches come first, untimed.
    pub warm_up: usize,
    pub timed: usize,
    /// How many more `--check` asks for.
    pub extra: usize,
}

impl Batches {
    /// Batches are equal, so that one graph serves all. That can round the iterations up a little.
    pub fn new(args: &Args, device: Device, bytes: usize, placement: Placement) -> Self {
        let iters = args.iters.unwrap_or((ITERATED_BYTES / bytes.max(1)).clamp(FEWEST_ITERS, MOST_ITERS));
        let fitting = (batch_bytes(device) / placement.slot_bytes(args.operation, bytes) / args.agg_iters).max(1);
        let batches = iters.div_ceil(fitting);
        let each = iters.div_ceil(batches);
        let (warm_up, timed) = (args.warmup_iters.div_ceil(each), batches * usize::from(args.cudagraph.max(1)));
        Self { calls: each * args.agg_iters, warm_up, timed, extra: args.check.div_ceil(each).saturating_sub(timed) }
    }

    /// The most memory that a batch of one rank takes, for sizes up to `largest`.
    pub fn most_bytes(args: &Args, device: Device, largest: usize) -> usize {
        let iteration = Placement::OutOfPlace.slot_bytes(args.operation, largest).saturating_mul(args.agg_iters);
        iteration.saturating_mul(args.iters.unwrap_or(MOST_ITERS)).min(batch_bytes(device)).max(iteration)
    }
}

/// Enough work to hide the clock and the ranks' skew; on the host, little enough to stay in a core's cache.
fn batch_bytes(device: Device) -> usize {
    if device == Device::Cpu { 512 << 10 } else { 64 << 20 }
}
