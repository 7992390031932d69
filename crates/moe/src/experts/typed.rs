//! The experts' safe calls, on slices and on device buffers.

use std::ptr;

use oxccl::gpu::{DeviceBuffer, Stream};
use oxccl_core::{Element, Result, StreamHandle};

use super::Experts;
use super::call::{ExpertShape, Grouped, Weights};
use crate::buffer::{Arguments, Buffer, Slice};

/// The weights of one rank's experts, as PyTorch holds them, in slices or in device buffers.
#[derive(Debug)]
pub struct ExpertWeights<'a, B: ?Sized> {
    /// `[experts, 2 * inter, hidden]`, with each expert's gate rows first.
    pub gate_up: &'a B,
    /// `[experts, hidden, inter]`.
    pub down: &'a B,
}

impl<B: ?Sized> Clone for ExpertWeights<'_, B> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<B: ?Sized> Copy for ExpertWeights<'_, B> {}

impl<B: ?Sized> ExpertWeights<'_, B> {
    pub(crate) fn raw<T>(self, arguments: Arguments, shape: ExpertShape) -> Result<Weights>
    where
        B: Buffer<T>,
    {
        let [gate_up, down] = shape.weight_lens();
        Ok(Weights {
            gate_up: arguments.input("gate_up", self.gate_up, gate_up)?.cast(),
            down: arguments.input("down", self.down, down)?.cast(),
        })
    }
}

/// The experts' calls on device buffers, from [`Experts::on`]. They return once they are queued.
///
/// They run in the order in which they are made, whatever their streams, since they share scratch memory.
#[derive(Debug)]
pub struct ExpertsOnStream<'a> {
    experts: &'a mut Experts,
    stream: &'a Stream,
}

macro_rules! calls {
    ($buffer:ident) => {
        /// Gives each token the weighted sum of its experts' results, added in `f32` in the order of its slots. `ids`
        /// and `route_weights` are `[tokens, topk]`, and an id of -1 drops its slot.
        pub fn routed<T: Element>(
            &mut self,
            weights: ExpertWeights<'_, $buffer<T>>,
            tokens: &$buffer<T>,
            (ids, route_weights): (&$buffer<i64>, &$buffer<f32>),
            output: &mut $buffer<T>,
        ) -> Result<()> {
            let (experts, stream) = self.target()?;
            let arguments = experts.arguments().of_type::<T>(experts.shape.dtype)?;
            let count = arguments.rows("tokens", tokens.len(), experts.shape.hidden)?;
            let topk = if count == 0 { 1 } else { arguments.rows("ids", ids.len(), count)? };
            let call = arguments.routed((count, topk), tokens, (ids, route_weights), output)?;
            // SAFETY: the sizes are checked. Slices are done with on return, and device memory outlasts queued work.
            unsafe { experts.routed_raw(weights.raw(arguments, experts.shape)?, call, stream) }
        }

        /// Replaces rows with their expert's results. Expert `e` has those from `offsets[e]` up to `offsets[e + 1]`,
        /// and others are left alone.
        pub fn grouped<T: Element>(
            &mut self,
            weights: ExpertWeights<'_, $buffer<T>>,
            rows: &mut $buffer<T>,
            offsets: &$buffer<i32>,
        ) -> Result<()> {
            let (experts, stream) = self.target()?;
            let arguments = experts.arguments().of_type::<T>(experts.shape.dtype)?;
            let output = arguments.output("rows", rows, rows.len())?.cast();
            let call = Grouped {
                rows: output,
                count: arguments.rows("rows", rows.len(), experts.shape.hidden)?,
                offsets: arguments.input("offsets", offsets, experts.shape.experts + 1)?,
                output,
            };
            // SAFETY: as above.
            unsafe { experts.grouped_raw(weights.raw(arguments, experts.shape)?, call, stream) }
        }
    };
}

impl Experts {
    calls!(Slice);

    /// The calls on device buffers, queued on `stream`.
    pub fn on<'a>(&'a mut self, stream: &'a Stream) -> ExpertsOnStream<'a> {
        ExpertsOnStream { experts: self, stream }
    }

    fn target(&mut self) -> Result<(&mut Self, StreamHandle)> {
        Ok((self, ptr::null_mut()))
    }
}

impl ExpertsOnStream<'_> {
    calls!(DeviceBuffer);

    fn target(&mut self) -> Result<(&mut Experts, StreamHandle)> {
        let stream = self.experts.arguments().stream(self.stream)?;
        Ok((self.experts, stream))
    }
}
