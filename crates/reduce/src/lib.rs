//! Ordered many-input reductions with run-time SIMD dispatch.
//!
//! There is one algorithm, in `kernel`. It is compiled for each element `format`, each `operator`, and each
//! instruction set's `vector`; `table` lists the results. `adjusted` is its variant for scales, biases and the
//! unrounded operands of `mixed`. `rmsnorm` has the kernels of the all-reduce with RMSNorm.

#[macro_use]
mod kernel;

mod adjusted;
mod float_mode;
mod format;
mod mixed;
mod number;
mod operator;
mod rmsnorm;
mod table;
mod vector;

use std::fmt;

use oxccl_core::{DataType, MAX_LOCAL_RANKS, ReduceOp, Result, Simd, error};

pub use crate::adjusted::Adjustments;
use crate::adjusted::Recipe;
pub use crate::float_mode::DefaultFloatMode;
use crate::kernel::Job;
pub use crate::mixed::{Finish, Operand};
pub use crate::rmsnorm::Token;
use crate::table::Table;

/// Reduces host memory with one instruction set. All instruction sets give the same bits.
#[derive(Clone, Copy)]
pub struct Reducer {
    simd: Simd,
    table: &'static Table,
}

impl Reducer {
    /// A reducer that uses `simd`, or the best that this processor has.
    ///
    /// # Errors
    /// `InvalidUsage` if this processor lacks `simd`.
    pub fn new(simd: Option<Simd>) -> Result<Self> {
        let supported = |simd| table::detect(simd).map(|table| Self { simd, table });
        let Some(simd) = simd else {
            let best = [Simd::Avx512, Simd::Avx2, Simd::Neon].into_iter().find_map(supported);
            return Ok(best.unwrap_or(Self { simd: Simd::Portable, table: &table::PORTABLE }));
        };
        supported(simd).ok_or_else(|| {
            let name = format!("{simd:?}").to_lowercase();
            error!(InvalidUsage, "OXCCL_SIMD is {name}, which this processor lacks; unset it to use the best there is")
        })
    }

    /// The instruction set in use.
    pub fn simd(self) -> Simd {
        self.simd
    }

    /// Combines `count` elements of `inputs`, which are in rank order, and writes the result to each of `outputs`.
    ///
    /// The thread's floating-point mode has no effect on the result, and is the same afterwards. A NaN result has all
    /// bits set but the sign.
    ///
    /// # Safety
    /// For `count` elements, each input must be readable and not written by others, and each output must be writable
    /// and not used by others. An output may be the very same range as an input, but must not overlap one otherwise.
    ///
    /// # Panics
    /// Unless there are 2 to 64 inputs and 1 or 2 outputs.
    #[inline]
    pub unsafe fn reduce(self, dtype: DataType, op: ReduceOp, inputs: &[*const u8], outputs: &[*mut u8], count: usize) {
        let job = Job::new(inputs, outputs, count * dtype.size());
        // SAFETY: the caller's promise.
        unsafe { self.run_plain((dtype, op), &job) }
    }

    /// As [`Self::reduce`], but the most common reductions of two inputs write their output past the caches.
    ///
    /// # Safety
    /// As for [`Self::reduce`].
    ///
    /// # Panics
    /// Unless there are 2 to 64 inputs.
    pub unsafe fn reduce_streaming(
        self,
        (dtype, op): (DataType, ReduceOp),
        inputs: &[*const u8],
        output: *mut u8,
        count: usize,
    ) {
        let job = Job { streams: true, ..Job::new(inputs, &[output], count * dtype.size()) };
        // SAFETY: the caller's promise.
        unsafe { self.run_plain((dtype, op), &job) }
    }

    /// # Safety
    /// As for [`Self::reduce`].
    #[inline(always)]
    unsafe fn run_plain(self, (dtype, op): (DataType, ReduceOp), job: &Job) {
        assert!((2..=MAX_LOCAL_RANKS).contains(&job.inputs.len()), "a reduction takes 2 to 64 inputs");
        let kernel = self.table[dtype as usize].plain[op as usize];
        let _mode = DefaultFloatMode::enter();
        // SAFETY: `new` found the table's instruction set on this processor, and the caller vouches for the memory.
        unsafe { kernel(job) }
    }

    /// As [`Self::reduce`], with `adjustments`. One input is enough.
    ///
    /// # Safety
    /// As for [`Self::reduce`], with a bias counting as an input.
    ///
    /// # Panics
    /// Unless there are 1 to 64 inputs, a scale for each or for none, and 1 or 2 outputs, and the operator is
    /// arithmetic.
    pub unsafe fn reduce_adjusted(
        self,
        (dtype, op): (DataType, ReduceOp),
        inputs: &[*const u8],
        adjustments: Adjustments,
        outputs: &[*mut u8],
        count: usize,
    ) {
        assert!((1..=MAX_LOCAL_RANKS).contains(&inputs.len()), "a reduction takes 1 to 64 inputs");
        assert!(op.is_arithmetic(dtype), "{op} of {dtype} takes no adjustments");
        assert!(adjustments.scales.is_none_or(|scales| scales.len() == inputs.len()), "each input needs one scale");
        let job = Job::new(inputs, outputs, count * dtype.size());
        let divisor = if op == ReduceOp::Avg { inputs.len() } else { 1 };
        let recipe = Recipe { op, adjustments, exponent: 0, divisor, wide_inputs: 0, output_is_wide: false };
        let _mode = DefaultFloatMode::enter();
        // SAFETY: as in `reduce`.
        unsafe { (self.table[dtype as usize].adjusted)(&job, &recipe) }
    }
}

impl fmt::Debug for Reducer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Reducer").field(&self.simd).finish()
    }
}
