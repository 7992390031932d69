//! The reduction with anything besides: scalars, a bias, any divisor, or operands that are not rounded.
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

/// All that [`run`] does to a job's operands.
#[derive(Clone, Copy)]
pub struct Recipe<'a> {
    /// An average only adds here.
    pub op: ReduceOp,
    pub adjustments: Adjustments<'a>,
    pub exponent: i8,
    pub divisor: usize,
    /// A bit for each input that has the combining type.
    pub wide_inputs: u64,
    pub output_is_wide: bool,
}

/// # Safety
/// The processor must support `V`, and the rest must meet the contract of
/// [`Reducer::reduce_adjusted`](crate::Reducer::reduce_adjusted). A wide operand has `K` times the job's bytes.
#[inline(always)]
pub unsafe fn run<V: Vector, F: Format<K>, const K: usize>(job: &Job, recipe: &Recipe) {
    let (job, n) = (*job, job.inputs.len());
    let Recipe { op, adjustments, exponent, divisor, wide_inputs, output_is_wide } = *recipe;
    // Multiplying by this repeats an element through 8 bytes.
    let repeat = u64::MAX / (u64::MAX >> (64 - 8 * F::BYTES));
    for at in (0..job.bytes).step_by(V::BYTES) {
        let short = Some(job.bytes - at).filter(|&bytes| bytes < V::BYTES);
        let mut total = kernel::tree::<V, K, 2>(
            n,
            #[inline(always)]
            |rank| {
                let input = job.inputs[rank];
                // SAFETY: the elements lie within each input.
                let mut values = unsafe {
                    if const { K > 1 } && wide_inputs >> rank & 1 != 0 {
                        F::arrange(load_wide::<V, K>(input.wrapping_add(K * at), short))
                    } else {
                        F::widen(kernel::load(input.wrapping_add(at), short))
                    }
                };
                if let Some(scales) = adjustments.scales {
                    let scale = F::widen(values[0].splat(u64::from_le_bytes(scales[rank]).wrapping_mul(repeat)))[0];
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
        if exponent != 0 {
            for_parts!(part in K => total[part] = F::Number::times_power_of_two(total[part], exponent));
        }
        if divisor > 1 {
            for_parts!(part in K => total[part] = F::Number::divide(total[part], divisor));
        }
        if !adjustments.bias.is_null() {
            // SAFETY: the bytes lie within the bias.
            let bias = F::widen::<V>(unsafe { kernel::load(adjustments.bias.wrapping_add(at), short) });
            for_parts!(part in K => total[part] = F::Number::add(total[part], bias[part]));
        }
        // SAFETY: the elements lie within each output.
        unsafe {
            if const { K > 1 } && output_is_wide {
                store_wide(F::in_order(total), job.output.wrapping_add(K * at), short);
            } else {
                job.store(F::narrow(total), at, short);
            }
        }
    }
}

/// Reads the `f32`s that stand for one vector of elements, or for its first `short` bytes.
#[inline(always)]
unsafe fn load_wide<V: Vector, const K: usize>(from: *const u8, short: Option<usize>) -> [V; K] {
    // SAFETY: the caller vouches for these bytes, and for the instruction set.
    unsafe {
        let mut parts = [V::load_short(from, 0); K];
        for_parts!(part in K => {
            parts[part] = kernel::load(from.wrapping_add(part * V::BYTES), share::<V, K>(part, short))
        });
        // Rounding to bf16 cannot take a signalling NaN.
        for_parts!(part in K => parts[part] = f32::canonical(parts[part]));
        parts
    }
}

/// The reverse of [`load_wide`].
#[inline(always)]
unsafe fn store_wide<V: Vector, const K: usize>(mut parts: [V; K], to: *mut u8, short: Option<usize>) {
    for_parts!(part in K => parts[part] = f32::canonical(parts[part]));
    // SAFETY: the caller vouches for these bytes.
    unsafe {
        for_parts!(part in K => {
            kernel::store(parts[part], to.wrapping_add(part * V::BYTES), share::<V, K>(part, short))
        });
    }
}

/// The bytes of wide vector number `part` that a short step covers, unless that is all of them.
#[inline(always)]
fn share<V: Vector, const K: usize>(part: usize, short: Option<usize>) -> Option<usize> {
    Some((K * short?).saturating_sub(part * V::BYTES)).filter(|&bytes| bytes < V::BYTES)
}
