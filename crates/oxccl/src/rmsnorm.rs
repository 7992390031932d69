//! The safe, typed all-reduce with RMSNorm, written once for every [`Target`].

use std::ptr;

use oxccl_core::{ALL_REDUCE_RMSNORM, Call, Element, Norm, Result, ensure};
use oxccl_gpu::DeviceBuffer;

use crate::targets::{Buffer, Span, Target};
use crate::{Communicator, InGroup, InGroupOnStream, OnStream};

/// What an all-reduce with RMSNorm does with a model's residual stream.
#[derive(Debug)]
#[non_exhaustive]
pub enum Residual<'a, B: ?Sized> {
    /// There is none.
    None,
    /// The ranks' sum is written to it, as in a model's first layer.
    Start(&'a mut B),
    /// The ranks' sum is added to it, and the total is what is normalised. All ranks must pass the same values.
    Add(&'a mut B),
}

impl<B: ?Sized> Residual<'_, B> {
    /// Its buffer, and whether that is read too.
    fn span<T>(self, target: &impl Target) -> Result<Option<(Span<T>, bool)>>
    where
        B: Buffer<T>,
    {
        Ok(match self {
            Self::None => None,
            Self::Start(buffer) => Some((buffer.output(target)?, false)),
            Self::Add(buffer) => Some((buffer.output(target)?, true)),
        })
    }
}

/// Makes the call that uses all of each buffer.
fn rmsnorm<T: Element, O: Element>(
    target: &impl Target,
    (send, recv): (Span<T>, Span<O>),
    residual: Option<(Span<T>, bool)>,
    (weight, epsilon): (Span<T>, f32),
    scale: Option<Span<f32>>,
) -> Result<()> {
    let (count, hidden) = (send.len, weight.len);
    ensure!(hidden > 0, InvalidArgument, "{ALL_REDUCE_RMSNORM}: weight is empty");
    ensure!(
        count.is_multiple_of(hidden),
        InvalidArgument,
        "{ALL_REDUCE_RMSNORM}: {count} elements are no whole number of tokens as long as the weight, {hidden}"
    );
    let (residual_len, scale_len) = (residual.map(|(span, _)| span.len), scale.map(|span| span.len));
    for (name, len, needed) in
        [("recv", Some(recv.len), count), ("residual", residual_len, count), ("scale", scale_len, 1)]
    {
        let len = len.unwrap_or(needed);
        ensure!(len == needed, InvalidArgument, "{ALL_REDUCE_RMSNORM}: {name} has {len} elements, not {needed}");
    }
    let norm = Norm::new(hidden, weight.start.cast(), epsilon, recv.start.cast(), O::TYPE);
    let norm = norm.with_scale(scale.map_or(ptr::null(), |scale| scale.start));
    let written = residual.map_or(ptr::null_mut(), |(span, _)| span.start.cast::<u8>());
    let read = if matches!(residual, Some((_, true))) { written.cast_const() } else { ptr::null() };
    let call = Call::all_reduce_rmsnorm(send.start.cast(), (read, written), count / hidden, T::TYPE, norm)?;
    // SAFETY: the call has the spans' own lengths, and they are borrowed as the target needs.
    unsafe { target.take_call(call) }
}

/// As the macro of the other collectives, with a kind of buffer for any element type.
macro_rules! calls {
    ($buffer:ident, $life:lifetime $(, for $own:lifetime)?) => {
        /// Sums all ranks' `send`, adds the residual, and gives every rank the RMSNorm of each token of that in `recv`.
        /// A token is as long as the weight, and `T` is `f32`, `f16` or `bf16`.
        ///
        /// `O` is `T` or an fp8 type. That is first divided by the one element of `scale`, if there is one, and needs a
        /// residual other than [`Residual::None`]. All ranks must pass the same weight, epsilon and scale.
        pub fn all_reduce_rmsnorm<$($own,)? T: Element, O: Element>(
            &self,
            send: &$life $buffer<T>,
            recv: &$life mut $buffer<O>,
            residual: Residual<$life, $buffer<T>>,
            (weight, epsilon): (&$life $buffer<T>, f32),
            scale: Option<&$life $buffer<f32>>,
        ) -> Result<()> {
            let (spans, scale) = ((send.input(self)?, recv.output(self)?), scale.map(|it| it.input(self)).transpose()?);
            rmsnorm(self, spans, residual.span(self)?, (weight.input(self)?, epsilon), scale)
        }

        /// As [`Self::all_reduce_rmsnorm`], with the normalised tokens replacing `data`.
        pub fn all_reduce_rmsnorm_in_place<$($own,)? T: Element>(
            &self,
            data: &$life mut $buffer<T>,
            residual: Residual<$life, $buffer<T>>,
            (weight, epsilon): (&$life $buffer<T>, f32),
        ) -> Result<()> {
            let data = data.output(self)?;
            rmsnorm(self, (data, data), residual.span(self)?, (weight.input(self)?, epsilon), None)
        }
    };
}

type Slice<T> = [T];

impl Communicator {
    calls!(Slice, 'b, for 'b);
}

impl OnStream<'_> {
    calls!(DeviceBuffer, 'b, for 'b);
}

impl<'a> InGroup<'_, 'a> {
    calls!(Slice, 'a);
}

impl<'a> InGroupOnStream<'_, 'a> {
    calls!(DeviceBuffer, 'a);
}
