//! The whole layer: dispatch, the experts, and combine.

use std::ops::Deref;
use std::{fmt, ptr};

use oxccl::gpu::{DeviceBuffer, Stream};
use oxccl::raw::Memory;
use oxccl::{Communicator, Device};
use oxccl_core::{Element, Error, Result, StreamHandle, ensure, error, quote_failure};

use crate::buffer::{Arguments, Slice};
use crate::raw::{Arrivals, Combine, Dispatch, Grouped, Routed, Weights};
use crate::{Exchange, ExchangeConfig, ExpertShape, ExpertWeights, Experts};

/// An expert-parallel layer. It holds buffers but no weights, so the layers of a model can share it. `C` is any pointer
/// to a communicator.
///
/// Its output has the bits that [`Experts::routed`] gives on one device with all the experts, if the ranks have its
/// kind of processor. The rules of an [`Exchange`] hold: on a GPU a call needs no host synchronisation, and can be
/// captured in a graph.
pub struct Layer<C: Deref<Target = Communicator>> {
    exchange: Exchange<C>,
    own: Own,
    fp8: bool,
}

/// What a rank makes by itself.
struct Own {
    /// All that its sizes follow from.
    made_for: Terms,
    shape: ExpertShape,
    /// With fewer experts than ranks, some have none.
    experts: Option<Experts>,
    rows: Memory,
    offsets: Memory,
    routing: Memory,
}

type Terms = (ExchangeConfig, Device, usize, usize);

fn terms(exchange: &Exchange<impl Deref<Target = Communicator>>) -> Terms {
    let comm = exchange.comm();
    (*exchange.config(), comm.device(), comm.rank(), comm.size())
}

/// A layer's call on device buffers, from [`Layer::on`]. It returns once it is queued.
#[derive(Debug)]
pub struct LayerOnStream<'a, C: Deref<Target = Communicator>> {
    layer: &'a mut Layer<C>,
    stream: &'a Stream,
}

macro_rules! forward {
    ($buffer:ident) => {
        /// Gives each of this rank's tokens the weighted sum of its experts' results. All ranks call it. `weights` are
        /// those of this rank's experts. `ids` and `route_weights` are `[tokens, topk]`, and an id of -1 drops its
        /// slot.
        pub fn forward<T: Element>(
            &mut self,
            weights: ExpertWeights<'_, $buffer<T>>,
            tokens: &$buffer<T>,
            (ids, route_weights): (&$buffer<i64>, &$buffer<f32>),
            output: &mut $buffer<T>,
        ) -> Result<()> {
            let (layer, stream) = self.target()?;
            let (shape, topk) = (layer.own.shape, layer.exchange.config().topk);
            let arguments = layer.arguments().of_type::<T>(shape.dtype)?;
            let count = arguments.rows("tokens", tokens.len(), shape.hidden)?;
            let call = arguments.routed((count, topk), tokens, (ids, route_weights), output)?;
            // SAFETY: the sizes are checked. Slices are done with on return, and device memory outlasts queued work.
            unsafe { layer.forward_raw(weights.raw(arguments, shape)?, call, stream) }
        }
    };
}

impl<C: Deref<Target = Communicator>> Layer<C> {
    /// For experts of `inter` elements between their two products. Every rank calls it, and it returns when all have.
    pub fn new(comm: C, config: ExchangeConfig, inter: usize) -> Result<Self> {
        let exchange = Exchange::new(comm, config)?;
        let own = Own::new(&exchange, inter);
        // A rank that goes on alone would wait for ever, and on a shared GPU keep the others from allocating.
        let failures: Vec<Option<Error>> = exchange.comm().confer("create_layer", &own.as_ref().err().cloned())?;
        let own = own?;
        if let Some((rank, cause)) = failures.iter().enumerate().find_map(|(rank, it)| Some((rank, it.as_ref()?))) {
            return Err(error!(Remote, "the layer needs rank {rank}, {}", quote_failure(cause.message())));
        }
        Ok(Self { exchange, own, fp8: false })
    }

    /// Its exchange, which says who holds which experts, and can make calls of its own between the layer's.
    pub fn exchange(&mut self) -> &mut Exchange<C> {
        &mut self.exchange
    }

    /// Whether later calls send the tokens as scaled fp8. All ranks must choose alike. Results keep their type.
    pub fn set_fp8(&mut self, fp8: bool) {
        self.fp8 = fp8;
    }

    /// See [`Experts::set_threads`].
    pub fn set_threads(&mut self, threads: usize) {
        self.own.experts.iter_mut().for_each(|experts| experts.set_threads(threads));
    }

    forward!(Slice);

    /// The call on device buffers, queued on `stream`.
    pub fn on<'a>(&'a mut self, stream: &'a Stream) -> LayerOnStream<'a, C> {
        LayerOnStream { layer: self, stream }
    }

    /// As [`Self::forward`], on pointers. On a GPU it is queued on `stream`; on the CPU that must be null.
    ///
    /// # Safety
    /// As for [`Experts::routed_raw`].
    pub unsafe fn forward_raw(&mut self, weights: Weights, call: Routed, stream: StreamHandle) -> Result<()> {
        self.check(weights, call)?;
        let Self { exchange, own, fp8 } = self;
        let (tokens, routing, rows, capacity) =
            (call.count, own.routing.as_ptr(), own.rows.as_ptr(), exchange.max_rows());
        let offsets = own.offsets.as_ptr().cast();
        let dispatch =
            Dispatch { tokens, fp8: *fp8, input: call.tokens, ids: call.ids, routing, ..Dispatch::default() };
        let grouped = Grouped { rows, count: capacity, offsets, output: rows };
        let combine =
            Combine { tokens, routing, rows, weights: call.route_weights, output: call.output, ..Combine::default() };
        // SAFETY: the caller's promise, and our own buffers have the exchange's sizes.
        unsafe {
            exchange.dispatch_raw(&dispatch, &Arrivals { capacity, rows, offsets, ..Arrivals::default() }, stream)?;
            let computed = own.experts.iter_mut().try_for_each(|experts| experts.grouped_raw(weights, grouped, stream));
            // The other ranks wait for this one's results by now.
            computed.and_then(|()| exchange.combine_raw(&combine, stream)).map_err(|error| exchange.comm().fail(error))
        }
    }

    /// What the later parts would refuse, when that can still leave the communicator usable.
    fn check(&self, weights: Weights, call: Routed) -> Result<()> {
        let (arguments, topk) = (self.arguments(), self.exchange.config().topk);
        ensure!(terms(&self.exchange) == self.own.made_for, InvalidUsage, "layer: its exchange has been replaced");
        ensure!(call.topk == topk, InvalidArgument, "layer: topk is {}, but the layer's is {topk}", call.topk);
        if self.own.experts.is_some() {
            arguments.elements("gate_up", weights.gate_up)?;
            arguments.elements("down", weights.down)?;
        }
        if call.count > 0 {
            arguments.pointer("route_weights", call.route_weights)?;
            arguments.elements("output", call.output)?;
        }
        Ok(())
    }

    fn arguments(&self) -> Arguments {
        Arguments { call: "layer", device: self.exchange.comm().device() }
    }

    fn target(&mut self) -> Result<(&mut Self, StreamHandle)> {
        Ok((self, ptr::null_mut()))
    }
}

impl<C: Deref<Target = Communicator>> LayerOnStream<'_, C> {
    forward!(DeviceBuffer);

    fn target(&mut self) -> Result<(&mut Layer<C>, StreamHandle)> {
        let stream = self.layer.arguments().stream(self.stream)?;
        Ok((self.layer, stream))
    }
}

impl Own {
    fn new(exchange: &Exchange<impl Deref<Target = Communicator>>, inter: usize) -> Result<Self> {
        let (&ExchangeConfig { dtype, hidden, .. }, device) = (exchange.config(), exchange.comm().device());
        let (shape, rows) = (ExpertShape::new(dtype, exchange.local_experts(), hidden, inter), exchange.max_rows());
        Ok(Self {
            made_for: terms(exchange),
            shape,
            experts: (shape.experts > 0).then(|| Experts::new(device, shape, rows)).transpose()?,
            rows: Memory::new(device, dtype.bytes_of(rows * hidden)?)?,
            offsets: Memory::new(device, (shape.experts + 1) * size_of::<i32>())?,
            routing: Memory::new(device, exchange.routing_bytes())?,
        })
    }
}

impl<C: Deref<Target = Communicator>> fmt::Debug for Layer<C> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Layer").field(&self.exchange).field(&self.own.shape).finish()
    }
}
