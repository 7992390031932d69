//! The RMSNorm that an all-reduce can end with, and the checks on its arguments.

use std::ptr;

use crate::call::{overlap, validate_range};
use crate::{Call, Collective, DataType, ReduceOp, Result, ensure};

/// The name of an all-reduce that has a [`Norm`], in messages and records.
pub const ALL_REDUCE_RMSNORM: &str = "all_reduce_rmsnorm";

macro_rules! check {
    ($holds:expr, $($message:tt)*) => {
        ensure!($holds, InvalidArgument, "{ALL_REDUCE_RMSNORM}: {}", format_args!($($message)*))
    };
}

/// Makes an all-reduce go on to normalise each *token* of its result: each `hidden` elements in a row.
///
/// The call's bias is the residual, and its `recv` gets the new residual, unless that is `output` too. All ranks must
/// pass the same residual, weight and scale.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Norm {
    /// The elements of one token, and of the weight.
    pub hidden: usize,
    /// What each normalised token is multiplied by, in the call's type.
    pub weight: *const u8,
    /// What is added to a token's mean square.
    pub epsilon: f32,
    /// Gets the normalised tokens.
    pub output: *mut u8,
    /// The call's type, or an fp8 type.
    pub output_type: DataType,
    /// Null, or what an fp8 output is divided by. It is read when the call runs.
    pub scale: *const f32,
}

impl Norm {
    /// The element types that it takes.
    pub const TYPES: &[DataType] = &[DataType::F32, DataType::F16, DataType::Bf16];
    /// The most elements in a token.
    pub const MAX_HIDDEN: usize = (1 << Self::HIDDEN_BITS) - 1;
    /// A token's squares are added in runs of this many, and the runs' sums into so many partial sums.
    #[doc(hidden)]
    pub const RUN: usize = 256;
    #[doc(hidden)]
    pub const PARTIALS: usize = 32;
    /// A signature has room for no more, and these are exact as an `f32`.
    pub(crate) const HIDDEN_BITS: u32 = 24;

    /// One without a scale.
    pub fn new(hidden: usize, weight: *const u8, epsilon: f32, output: *mut u8, output_type: DataType) -> Self {
        Self { hidden, weight, epsilon, output, output_type, scale: ptr::null() }
    }

    /// The same with a scale.
    #[must_use]
    pub fn with_scale(self, scale: *const f32) -> Self {
        Self { scale, ..self }
    }

    /// The checks that do not concern the buffers.
    pub(crate) fn validate_counts(&self, call: &Call) -> Result<()> {
        let (Self { hidden, epsilon, output_type, .. }, Call { count, dtype, .. }) = (*self, *call);
        let sums = call.collective == Collective::AllReduce && call.op == ReduceOp::Sum && call.scale.is_none();
        check!(sums, "only the plain sum of an all_reduce can be normalised");
        check!(Self::TYPES.contains(&dtype), "the type is {dtype}, and must be f32, f16 or bf16");
        let is_fp8 = output_type.is_fp8();
        check!(is_fp8 || output_type == dtype, "the output's type is {output_type}, and must be {dtype} or fp8");
        check!(is_fp8 || self.scale.is_null(), "only an fp8 output takes a scale, and this one is {output_type}");
        let most = Self::MAX_HIDDEN;
        check!((1..=most).contains(&hidden), "hidden is {hidden}, and must be from 1 to {most}");
        check!(count / hidden <= i32::MAX as usize, "there are more than {} tokens", i32::MAX);
        check!(count % hidden == 0, "{count} elements are no whole number of tokens of {hidden}");
        check!(epsilon.is_finite() && epsilon >= 0.0, "epsilon is {epsilon}, and must be finite and not negative");
        Ok(())
    }

    /// In the place of the checks on the call's buffers, which have other names here.
    pub(crate) fn validate_buffers(&self, call: &Call) -> Result<()> {
        let (Self { hidden, output_type, .. }, Call { count, dtype, .. }) = (*self, *call);
        if count == 0 {
            return Ok(());
        }
        let keeps_residual = call.recv != self.output;
        check!(
            keeps_residual || output_type == dtype || call.recv.is_null(),
            "an fp8 output needs a residual_out for the sum"
        );

        // Each is a name, an address, a number of elements, their type, and whether it is written.
        let unless_null = |address: usize, count: usize| if address == 0 { 0 } else { count };
        let buffers = [
            ("input", call.send.addr(), count, dtype, false),
            ("output", self.output.addr(), count, output_type, true),
            ("residual", call.bias.addr(), unless_null(call.bias.addr(), count), dtype, false),
            ("residual_out", call.recv.addr(), if keeps_residual { count } else { 0 }, dtype, true),
            ("weight", self.weight.addr(), hidden, dtype, false),
            ("scale", self.scale.addr(), unless_null(self.scale.addr(), 1), DataType::F32, false),
        ];
        for (nth, &(name, address, count, dtype, is_written)) in buffers.iter().enumerate() {
            validate_range(ALL_REDUCE_RMSNORM, name, address, count * dtype.size())?;
            check!(address & (dtype.size() - 1) == 0, "{name} {address:#x} is not aligned for {dtype}");
            for &(other, at, len, of, other_is_written) in &buffers[..nth] {
                let collide =
                    (is_written || other_is_written) && overlap((address, count * dtype.size()), (at, len * of.size()));
                let replaces = (address, dtype) == (at, of) && !matches!(name, "weight" | "scale");
                check!(
                    !collide || replaces,
                    "{other} {at:#x} and {name} {address:#x} overlap, but not as an in-place call's do"
                );
            }
        }
        Ok(())
    }
}

impl Call {
    /// A sum of all ranks' `tokens` at `input`, plus `residual` unless that is null, which is written to `residual_out`
    /// unless that is null, and then normalised. The output and `residual_out` may each be the input or the residual,
    /// but not each other.
    pub fn all_reduce_rmsnorm(
        input: *const u8,
        (residual, residual_out): (*const u8, *mut u8),
        tokens: usize,
        dtype: DataType,
        norm: Norm,
    ) -> Result<Self> {
        let are_apart = residual_out != norm.output || residual_out.is_null() || tokens == 0;
        check!(are_apart, "the output and residual_out are both at {residual_out:p}");
        let recv = if residual_out.is_null() { norm.output } else { residual_out };
        let sum = Self::new(Collective::AllReduce, input, recv, tokens.saturating_mul(norm.hidden), dtype);
        Ok(Self { norm: Some(norm), ..sum.with_bias(residual) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::DataType::{Bf16, F8E4M3, F16, F64};

    fn at(address: usize) -> *mut u8 {
        ptr::without_provenance_mut(address)
    }

    /// Of 2 tokens of 4 elements, with the input at 0x100 and the weight at 0x200.
    fn call([residual, residual_out, output]: [usize; 3], change: fn(&mut Norm)) -> Call {
        let mut norm = Norm::new(4, at(0x200), 1e-6, at(output), Bf16);
        change(&mut norm);
        Call::all_reduce_rmsnorm(at(0x100), (at(residual), at(residual_out)), 2, Bf16, norm).unwrap()
    }

    #[test]
    fn bad_arguments_are_named() {
        let apart = [0x300, 0x400, 0x500];
        for (call, expected) in [
            (call(apart, |_| ()).with_op(ReduceOp::Avg), "only the plain sum"),
            (Call { dtype: F64, ..call(apart, |_| ()) }, "the type is f64"),
            (Call { count: 7, ..call(apart, |_| ()) }, "7 elements are no whole number of tokens of 4"),
            (Call { count: 4 << 32, ..call(apart, |_| ()) }, "more than 2147483647 tokens"),
            (Call { send: at(0), ..call(apart, |_| ()) }, "input is null"),
            (call(apart, |norm| norm.output_type = F16), "the output's type is f16"),
            (call(apart, |norm| norm.scale = at(0x600).cast()), "only an fp8 output takes a scale"),
            (call(apart, |norm| norm.hidden = 0), "hidden is 0"),
            (call(apart, |norm| norm.hidden = usize::MAX), "must be from 1 to 16777215"),
            (call(apart, |norm| norm.epsilon = f32::NAN), "epsilon is NaN"),
            (call(apart, |norm| norm.epsilon = -1.0), "epsilon is -1"),
            (call(apart, |norm| norm.weight = at(0)), "weight is null"),
            (call(apart, |norm| norm.weight = at(0x500)), "output 0x500 and weight 0x500 overlap"),
            (call(apart, |norm| (norm.output_type, norm.scale) = (F8E4M3, at(0x602).cast())), "scale 0x602 is not"),
            (call([0, 0, 0], |_| ()), "output is null"),
            (call([0, 0, 0x500], |norm| norm.output_type = F8E4M3), "an fp8 output needs a residual_out"),
            (call([0, 0x400, 0x100], |norm| norm.output_type = F8E4M3), "input 0x100 and output 0x100 overlap"),
            (call([0x301, 0, 0x500], |_| ()), "residual 0x301 is not aligned for bf16"),
            (call([0x300, 0x302, 0x500], |_| ()), "residual 0x300 and residual_out 0x302 overlap"),
            (call([0, 0x508, 0x500], |_| ()), "output 0x500 and residual_out 0x508 overlap"),
        ] {
            let error = call.validate(1, 4).unwrap_err();
            assert_eq!(error.kind(), crate::ErrorKind::InvalidArgument);
            assert!(error.message().starts_with(ALL_REDUCE_RMSNORM) && error.message().contains(expected), "{error}");
        }
    }

    #[test]
    fn either_output_may_replace_either_input() {
        for buffers in [[0, 0, 0x100], [0x300, 0x300, 0x100], [0x300, 0x100, 0x300], [0x100, 0, 0x100]] {
            assert_eq!(call(buffers, |_| ()).validate(1, 4), Ok(()), "{buffers:x?}");
        }
    }
}
