//! The calls' buffers, of either kind, and their checks.

use oxccl::Device;
use oxccl::gpu::{DeviceBuffer, Stream};
use oxccl_core::{DataType, Element, Result, StreamHandle, ensure};

use crate::raw::Routed;

pub trait Buffer<T> {
    fn device(&self) -> Device;

    fn len(&self) -> usize;

    fn start(&self) -> *const T;

    fn start_mut(&mut self) -> *mut T;
}

impl<T> Buffer<T> for [T] {
    fn device(&self) -> Device {
        Device::Cpu
    }

    fn len(&self) -> usize {
        self.len()
    }

    fn start(&self) -> *const T {
        self.as_ptr()
    }

    fn start_mut(&mut self) -> *mut T {
        self.as_mut_ptr()
    }
}

impl<T: Element> Buffer<T> for DeviceBuffer<T> {
    fn device(&self) -> Device {
        Device::Gpu(self.gpu())
    }

    fn len(&self) -> usize {
        self.len()
    }

    fn start(&self) -> *const T {
        self.as_ptr()
    }

    fn start_mut(&mut self) -> *mut T {
        self.as_ptr()
    }
}

/// For the macros that write a call once for both kinds.
pub type Slice<T> = [T];

/// What a GPU's kernels load at once.
const GPU_ALIGNMENT: usize = 16;

/// Checks the buffers of one call.
#[derive(Clone, Copy)]
pub struct Arguments {
    pub call: &'static str,
    pub device: Device,
}

impl Arguments {
    pub fn input<T>(self, name: &str, buffer: &(impl Buffer<T> + ?Sized), needed: usize) -> Result<*const T> {
        let (Self { call, device }, place, len) = (self, buffer.device(), buffer.len());
        ensure!(place == device, InvalidArgument, "{call}: {name} is on {place:?}, and not on {device:?}");
        ensure!(len == needed, InvalidArgument, "{call}: {name} has {len} elements, not {needed}");
        Ok(buffer.start())
    }

    pub fn output<T>(self, name: &str, buffer: &mut (impl Buffer<T> + ?Sized), needed: usize) -> Result<*mut T> {
        self.input(name, buffer, needed).map(|_| buffer.start_mut())
    }

    /// How many rows of `width` there are in `len` elements.
    pub fn rows(self, name: &str, len: usize, width: usize) -> Result<usize> {
        let call = self.call;
        ensure!(
            len.is_multiple_of(width),
            InvalidArgument,
            "{call}: {name} has {len} elements, which are no whole number of rows of {width}"
        );
        Ok(len / width)
    }

    /// The call on `count` tokens, each of which has `topk` slots.
    pub fn routed<T, B: Buffer<T> + ?Sized>(
        self,
        (count, topk): (usize, usize),
        tokens: &B,
        (ids, route_weights): (&(impl Buffer<i64> + ?Sized), &(impl Buffer<f32> + ?Sized)),
        output: &mut B,
    ) -> Result<Routed> {
        Ok(Routed {
            tokens: self.input("tokens", tokens, tokens.len())?.cast(),
            count,
            topk,
            ids: self.input("ids", ids, count * topk)?,
            route_weights: self.input("route_weights", route_weights, count * topk)?,
            output: self.output("output", output, tokens.len())?.cast(),
        })
    }

    pub fn pointer<T>(self, name: &str, pointer: *const T) -> Result<()> {
        self.address(name, pointer.addr(), align_of::<T>())
    }

    /// For tokens and weights.
    pub fn elements(self, name: &str, pointer: *const u8) -> Result<()> {
        self.address(name, pointer.addr(), if self.device == Device::Cpu { 2 } else { GPU_ALIGNMENT })
    }

    pub fn address(self, name: &str, address: usize, alignment: usize) -> Result<()> {
        let call = self.call;
        ensure!(address != 0, InvalidArgument, "{call}: {name} is null");
        ensure!(
            address.is_multiple_of(alignment),
            InvalidArgument,
            "{call}: {name} is not aligned to {alignment} bytes"
        );
        if let Device::Gpu(gpu) = self.device {
            ensure!(
                gpu.knows_or_knew(address as u64)?,
                InvalidArgument,
                "{call}: {name} is pageable host memory, which a GPU cannot reach"
            );
        }
        Ok(())
    }

    pub fn stream(self, stream: &Stream) -> Result<StreamHandle> {
        let (Self { call, device }, gpu) = (self, stream.gpu());
        ensure!(device == Device::Gpu(gpu), InvalidArgument, "{call}: stream is on {gpu:?}, and not on {device:?}");
        Ok(stream.as_raw())
    }

    pub fn of_type<T: Element>(self, dtype: DataType) -> Result<Self> {
        ensure!(T::TYPE == dtype, InvalidArgument, "{}: the buffers hold {}, not {dtype}", self.call, T::TYPE);
        Ok(self)
    }
}
