//! What the safe reductions take as their operator.

use oxccl_core::{Call, Element, ReduceOp, Result, Scalar, ensure};
use oxccl_gpu::DeviceBuffer;

use crate::Device;

/// A sum in which each rank's input is first multiplied by that rank's own scalar, in the combining width.
///
/// The scalar is a `T`, or for device buffers a `&DeviceBuffer<T>`, whose first element is read in stream order.
#[derive(Clone, Copy, Debug)]
pub struct PreMulSum<S>(pub S);

/// A [`ReduceOp`] or a [`PreMulSum`] for elements `T`, borrowed for `'a`.
pub trait Operator<'a, T>: Sealed<T> + 'a {}

pub trait Sealed<T> {
    /// `gpu` is the device of the call's buffers, unless they are slices.
    fn apply(self, call: Call, gpu: Option<Device>) -> Result<Call>;
}

impl<T> Operator<'_, T> for ReduceOp {}

impl<T> Sealed<T> for ReduceOp {
    #[inline]
    fn apply(self, call: Call, _: Option<Device>) -> Result<Call> {
        Ok(call.with_op(self))
    }
}

impl<T: Element> Operator<'_, T> for PreMulSum<T> {}

impl<T: Element> Sealed<T> for PreMulSum<T> {
    fn apply(self, call: Call, _: Option<Device>) -> Result<Call> {
        Ok(call.with_scale(Scalar::of(self.0)))
    }
}

impl<'a, 'b: 'a, T: Element> Operator<'a, T> for PreMulSum<&'b DeviceBuffer<T>> {}

impl<T: Element> Sealed<T> for PreMulSum<&DeviceBuffer<T>> {
    fn apply(self, call: Call, gpu: Option<Device>) -> Result<Call> {
        let (collective, scalar) = (call.collective, self.0);
        ensure!(!scalar.is_empty(), InvalidArgument, "{collective}: the scalar's buffer is empty");
        let is_beside = gpu == Some(Device::Gpu(scalar.gpu()));
        ensure!(is_beside, InvalidArgument, "{collective}: the scalar is on {:?}, and the data is not", scalar.gpu());
        Ok(call.with_scale(Scalar::At(scalar.as_ptr().cast())))
    }
}
