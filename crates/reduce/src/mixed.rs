//! One step of a reduction that takes several, between which values may stay unrounded.

use std::ptr::null;

use oxccl_core::{DataType, MAX_LOCAL_RANKS, ReduceOp};

use crate::adjusted::Recipe;
use crate::float_mode::DefaultFloatMode;
use crate::kernel::Job;
use crate::number::MAX_DIVISOR;
use crate::{Adjustments, Reducer};

/// An input of [`Reducer::reduce_mixed`].
#[derive(Clone, Copy, Debug)]
pub struct Operand {
    /// The first element.
    pub start: *const u8,
    /// Whether it holds unrounded `f32`s in place of f16, bf16 or fp8. It is never set for other types.
    pub is_wide: bool,
}

/// What [`Reducer::reduce_mixed`] does besides combining, in the order of the fields. The default does nothing.
#[derive(Clone, Copy, Debug)]
pub struct Finish {
    /// What every input is first multiplied by: an element's bytes, followed by zeros.
    pub scale: Option<[u8; 8]>,
    /// The total is multiplied by two to this power, which is 0 for integers.
    pub exponent: i8,
    /// It is divided by this, which is from 1 to 2^20. Integers round toward zero.
    pub divisor: usize,
    /// Null, or values of the element type that are added to the result.
    pub bias: *const u8,
}

impl Default for Finish {
    fn default() -> Self {
        Self { scale: None, exponent: 0, divisor: 1, bias: null() }
    }
}

impl Reducer {
    /// Combines `count` elements of `inputs` in the fixed order, and finishes the total. An average only adds: its
    /// division is the caller's to ask for. An output that is not wide is always rounded, even from one input.
    ///
    /// # Safety
    /// As for [`Self::reduce`], with a bias counting as an input, and 4 bytes to each element of a wide operand. The
    /// output may be the very same range only as an input of its own width.
    ///
    /// # Panics
    /// Unless there are 1 to 64 inputs, and the operands and `finish` are as their fields say.
    pub unsafe fn reduce_mixed(
        self,
        (dtype, op): (DataType, ReduceOp),
        inputs: &[Operand],
        finish: Finish,
        output: *mut u8,
        output_is_wide: bool,
        count: usize,
    ) {
        use DataType::*;
        let (n, Finish { scale, exponent, divisor, bias }) = (inputs.len(), finish);
        assert!((1..=MAX_LOCAL_RANKS).contains(&n), "a reduction takes 1 to 64 inputs");
        assert!((1..=MAX_DIVISOR).contains(&divisor), "a divisor is from 1 to 2^20");
        let mut starts = [null(); MAX_LOCAL_RANKS];
        let mut wide_inputs = 0u64;
        for (index, input) in inputs.iter().enumerate() {
            starts[index] = input.start;
            wide_inputs |= u64::from(input.is_wide) << index;
        }
        let starts = &starts[..n];
        let all_narrow = wide_inputs == 0 && !output_is_wide;
        let all_wide = wide_inputs.count_ones() as usize == n && output_is_wide;
        let widens = matches!(dtype, F16 | Bf16) || dtype.is_fp8();
        assert!(widens || all_narrow, "{dtype} has no wide form");
        assert!(widens || matches!(dtype, F32 | F64) || exponent == 0, "{dtype} takes no exponent");

        let op = if op == ReduceOp::Avg { ReduceOp::Sum } else { op };
        let averages = op == ReduceOp::Sum && divisor == n;
        let is_plain = scale.is_none() && exponent == 0 && bias.is_null() && (divisor == 1 || averages);
        assert!(is_plain || op.is_arithmetic(dtype), "{op} of {dtype} takes no finish");
        if is_plain && n > 1 && (all_narrow || all_wide) {
            let (dtype, op) = (if all_wide { F32 } else { dtype }, if averages { ReduceOp::Avg } else { op });
            // SAFETY: all operands have this one type, and the caller vouches for them.
            return unsafe { self.reduce(dtype, op, starts, &[output], count) };
        }
        let scales = scale.map(|scale| [scale; MAX_LOCAL_RANKS]);
        let adjustments = Adjustments { scales: scales.as_ref().map(|scales| &scales[..n]), bias };
        let recipe = Recipe { op, adjustments, exponent, divisor, wide_inputs, output_is_wide };
        let job = Job::new(starts, &[output], count * dtype.size());
        let _mode = DefaultFloatMode::enter();
        // SAFETY: `new` found the table's instruction set on this processor, and the caller vouches for the memory.
        unsafe { (self.table[dtype as usize].adjusted)(&job, &recipe) }
    }
}
