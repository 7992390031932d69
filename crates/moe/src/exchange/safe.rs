//! The calls on slices and on device buffers.

use std::ops::Deref;
use std::ptr;

use oxccl::gpu::{DeviceBuffer, Stream};
use oxccl::{Communicator, Device};
use oxccl_core::{Element, Result, StreamHandle, ensure};

use super::{Arrivals, Combine, Dispatch, Exchange, ExchangeConfig};
use crate::buffer::{Arguments, Buffer, Slice};

/// The way that each slot of a dispatch took, for its combine and for later dispatches. Any number may be alive.
#[derive(Debug)]
pub struct Routing {
    mark: u64,
    memory: Memory,
}

#[derive(Debug)]
enum Memory {
    Host(Vec<u64>),
    Gpu(DeviceBuffer<u8>),
}

impl Routing {
    fn as_ptr(&self) -> *const u8 {
        match &self.memory {
            Memory::Host(words) => words.as_ptr().cast(),
            Memory::Gpu(buffer) => buffer.as_ptr(),
        }
    }

    fn as_mut_ptr(&mut self) -> *mut u8 {
        match &mut self.memory {
            Memory::Host(words) => words.as_mut_ptr().cast(),
            Memory::Gpu(buffer) => buffer.as_ptr(),
        }
    }
}

/// Queues an exchange's calls on a stream. See [`Exchange::on`].
#[derive(Debug)]
pub struct ExchangeOnStream<'a, C: Deref<Target = Communicator>> {
    exchange: &'a mut Exchange<C>,
    stream: &'a Stream,
}

macro_rules! calls {
    ($buffer:ident) => {
        /// Sends each of `tokens` to the experts in its `topk` `ids`, of which -1 is none, and notes the way in
        /// `routing`. The `rows` that arrive are packed, and ordered by expert, source rank, token and slot. `offsets`
        /// gets the first row of each local expert, and then the number of rows.
        pub fn dispatch<T: Element>(
            &mut self,
            tokens: &$buffer<T>,
            ids: &$buffer<i64>,
            routing: &mut Routing,
            rows: &mut $buffer<T>,
            offsets: &mut $buffer<i32>,
        ) -> Result<()> {
            let exchange = self.exchange();
            let check = exchange.arguments::<T>("dispatch", routing)?;
            let (mut call, mut arrivals) = exchange.describe(check, tokens, rows)?;
            (call.ids, call.routing) =
                (check.input("ids", ids, call.tokens * exchange.config.topk)?, routing.as_mut_ptr());
            arrivals.offsets = check.output("offsets", offsets, exchange.local_experts() + 1)?;
            // SAFETY: the buffers stay borrowed until a host's call is done, and a GPU's memory outlasts its work.
            self.make(|exchange, stream| unsafe { exchange.dispatch_raw(&call, &arrivals, stream) })
        }

        /// Sends as many other `tokens` the same way, to the same rows.
        pub fn dispatch_again<T: Element>(
            &mut self,
            tokens: &$buffer<T>,
            routing: &Routing,
            rows: &mut $buffer<T>,
        ) -> Result<()> {
            let exchange = self.exchange();
            let (mut call, arrivals) =
                exchange.describe(exchange.arguments::<T>("dispatch", routing)?, tokens, rows)?;
            (call.routing, call.reuses_routing) = (routing.as_ptr().cast_mut(), true);
            // SAFETY: as in `dispatch`, and it only reads the routing.
            self.make(|exchange, stream| unsafe { exchange.dispatch_raw(&call, &arrivals, stream) })
        }

        /// Brings each of `rows` back to its token, and adds them up there: in `f32`, in the order of the slots, each
        /// times its slot's weight.
        pub fn combine<T: Element>(
            &mut self,
            routing: &Routing,
            rows: &$buffer<T>,
            weights: Option<&$buffer<f32>>,
            output: &mut $buffer<T>,
        ) -> Result<()> {
            let exchange = self.exchange();
            let (check, ExchangeConfig { hidden, topk, .. }) =
                (exchange.arguments::<T>("combine", routing)?, exchange.config);
            let tokens = check.rows("output", output.len(), hidden)?;
            let call = Combine {
                tokens,
                routing: routing.as_ptr(),
                capacity: Some(check.rows("rows", rows.len(), hidden)?),
                rows: check.input("rows", rows, rows.len())?.cast(),
                weights: weights.map_or(Ok(ptr::null()), |weights| check.input("weights", weights, tokens * topk))?,
                output: check.output("output", output, tokens * hidden)?.cast(),
                ..Combine::default()
            };
            // SAFETY: as in `dispatch`.
            self.make(|exchange, stream| unsafe { exchange.combine_raw(&call, stream) })
        }
    };
}

impl<C: Deref<Target = Communicator>> Exchange<C> {
    /// Room for a routing, on this rank's device. On a GPU, allocating can wait for its other work.
    pub fn routing(&self) -> Result<Routing> {
        let memory = match self.comm.device() {
            Device::Gpu(gpu) => Memory::Gpu(DeviceBuffer::zeroed(&Stream::new(gpu)?, self.routing_bytes())?),
            _ => Memory::Host(vec![0; self.routing_bytes() / size_of::<u64>()]),
        };
        Ok(Routing { mark: self.layout.mark, memory })
    }

    /// The same calls for a GPU's memory.
    pub fn on<'a>(&'a mut self, stream: &'a Stream) -> ExchangeOnStream<'a, C> {
        ExchangeOnStream { exchange: self, stream }
    }

    calls!(Slice);

    fn exchange(&self) -> &Self {
        self
    }

    fn make(&mut self, call: impl FnOnce(&mut Self, StreamHandle) -> Result<()>) -> Result<()> {
        call(self, ptr::null_mut())
    }

    fn arguments<T: Element>(&self, call: &'static str, routing: &Routing) -> Result<Arguments> {
        ensure!(routing.mark == self.layout.mark, InvalidArgument, "{call}: routing is another exchange's");
        Arguments { call, device: self.comm.device() }.of_type::<T>(self.config.dtype)
    }

    fn describe<T, B: Buffer<T> + ?Sized>(
        &self,
        check: Arguments,
        tokens: &B,
        rows: &mut B,
    ) -> Result<(Dispatch, Arrivals)> {
        let hidden = self.config.hidden;
        let (count, capacity) = (check.rows("tokens", tokens.len(), hidden)?, check.rows("rows", rows.len(), hidden)?);
        let (input, rows) =
            (check.input("tokens", tokens, count * hidden)?, check.output("rows", rows, capacity * hidden)?);
        let call = Dispatch { tokens: count, input: input.cast(), ..Dispatch::default() };
        Ok((call, Arrivals { capacity, rows: rows.cast(), ..Arrivals::default() }))
    }
}

impl<C: Deref<Target = Communicator>> ExchangeOnStream<'_, C> {
    calls!(DeviceBuffer);

    fn exchange(&self) -> &Exchange<C> {
        self.exchange
    }

    fn make(&mut self, call: impl FnOnce(&mut Exchange<C>, StreamHandle) -> Result<()>) -> Result<()> {
        let stream = Arguments { call: "exchange", device: self.exchange.comm.device() }.stream(self.stream)?;
        call(self.exchange, stream)
    }
}
