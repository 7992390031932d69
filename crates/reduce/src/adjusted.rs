//! The reduction with a scalar for each input, or a bias.
//!
//! These are rare, so each format has one kernel, which chooses its operator as it goes. The branches always go the
//! same way, and cost less than the memory does. As in `kernel`, everything here must be inlined.

use oxccl_core::ReduceOp;

use crate::format::Format;
use crate::kernel::{self, Job};
use crate::number::Number;
use crate::vector::Vector;

/// What is done to the inputs before they are combined, and to the total before it is rounded.
#[derive(Clone, Copy, Debug)]
pub struct Adjustments<'a> {
    /// What each input is multiplied by: an element's bytes, followed by zeros.
    pub scales: Option<&'a [[u8; 8]]>,
    /// Null, or elements that are added to the result.
    pub bias: *const u8,
}

/// # Safety
/// The processor must support `V`, and the rest must meet the contract of
/// [`Reducer::reduce_adjusted`](crate::Reducer::reduce_adjusted).
#[inline(always)]
pub unsafe fn run<V: Vector, F: Format<K>, const K: usize>(job: &Job, op: ReduceOp, adjustments: Adjustments) {
    let (job, n) = (*job, job.inputs.len());
    // Multiplying by this repeats an element through 8 bytes.
    let repeat = u64::MAX / (u64::MAX >> (64 - 8 * F::BYTES));
    for at in (0..job.bytes).step_by(V::BYTES) {
        let short = Some(job.bytes - at).filter(|&bytes| bytes < V::BYTES);
        let mut total = kernel::tree::<V, K, 2>(
            n,
            #[inline(always)]
            |rank| {
                // SAFETY: the bytes lie within each input.
                let elements: V = unsafe { kernel::load(job.inputs[rank].wrapping_add(at), short) };
                let mut values = F::widen(elements);
                if let Some(scales) = adjustments.scales {
                    let scale = F::widen(elements.splat(u64::from_le_bytes(scales[rank]).wrapping_mul(repeat)))[0];
                    for_parts!(part in K => values[part] = F::Number::mul(values[part], scale));
                }
                values
            },
            #[inline(always)]
            |left, right| match op {
                ReduceOp::Prod => F::Number::mul(left, right),
                ReduceOp::Max => F::Number::max(left, right),
                ReduceOp::Min => F::Number::min(left, right),
                _ => F::Number::add(left, right),
            },
        );
        if op == ReduceOp::Avg && n > 1 {
            for_parts!(part in K => total[part] = F::Number::divide(total[part], n));
        }
        if !adjustments.bias.is_null() {
            // SAFETY: the bytes lie within the bias.
            let bias = F::widen::<V>(unsafe { kernel::load(adjustments.bias.wrapping_add(at), short) });
            for_parts!(part in K => total[part] = F::Number::add(total[part], bias[part]));
        }
        // SAFETY: the bytes lie within each output.
        unsafe { job.store(F::narrow(total), at, short) };
    }
}
