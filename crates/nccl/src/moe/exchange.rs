//! `oxcclMoe_t`: an exchange, or a whole layer.

use std::ffi::c_int;
use std::ops::Deref;
use std::sync::atomic::Ordering;

use oxccl::raw::StreamHandle;
use oxccl::{Communicator, Result};
use oxccl_core::{ensure, error};
use oxccl_moe::raw::{Arrivals, Carries, Combine, Dispatch, Routed, Weights};
use oxccl_moe::{Exchange, ExchangeConfig, Layer};

use super::{Config, Objects};
use crate::argument::{self, index, put};
use crate::export::export;
use crate::handle::{Handle, Held};
use crate::registry::Token;

const FP8: c_int = 1;
const VALUES: c_int = 2;
const ONLY_VALUES: c_int = 4;
const REUSE_ROUTING: c_int = 8;

static MOES: Objects<(Handle, Moe)> = Objects::new("moe");

enum Moe {
    Exchange(Box<Exchange<Ready>>),
    Layer(Box<Layer<Ready>>),
}

/// A communicator whose set-up has succeeded.
struct Ready(Held);

impl Deref for Ready {
    type Target = Communicator;

    fn deref(&self) -> &Communicator {
        self.0.communicator().expect("the outcome of set-up never changes")
    }
}

/// Runs `body` as a call of the communicator, whose handle must still be good.
fn with_moe<T>(moe: Token, body: impl FnOnce(&mut Moe) -> Result<T>) -> Result<T> {
    MOES.with(moe, |(comm, moe)| comm.with(|_| body(moe)))
}

fn with_exchange<T>(moe: Token, body: impl FnOnce(&mut Exchange<Ready>) -> Result<T>) -> Result<T> {
    with_moe(moe, |moe| match moe {
        Moe::Exchange(exchange) => body(exchange),
        Moe::Layer(layer) => body(layer.exchange()),
    })
}

/// What travels under `flags`, which must be among the `allowed`.
fn carries(flags: c_int, allowed: c_int) -> Result<Carries> {
    ensure!(flags & !allowed == 0, InvalidArgument, "flags has {:#x}, which this call does not take", flags & !allowed);
    Ok(match (flags & VALUES, flags & ONLY_VALUES) {
        (0, 0) => Carries::Rows,
        (_, 0) => Carries::Both,
        _ => Carries::Values,
    })
}

export! {
    fn oxcclMoeCreate(moe: *mut Token, comm: Handle, config: *const Config) -> Result<()> {
        let make = |ranks: &Communicator| {
            // SAFETY: the caller's promise.
            let given = unsafe { Config::read(config)? };
            let Config { datatype, threads, experts, hidden, inter, topk, max_tokens, max_rows, .. } = given;
            let mut config = ExchangeConfig::new(argument::datatype(datatype)?, hidden, experts, topk, max_tokens);
            config.max_rows = (max_rows > 0).then_some(max_rows);
            let (threads, ready) = (index("threads", threads)?, Ready(comm.hold()?));
            ready.0.outlives_handle.store(true, Ordering::Relaxed);
            let all = ranks.confer("create_moe", &inter)?;
            if let Some(rank) = all.iter().position(|&other| other != all[0]) {
                let (first, other) = (all[0], all[rank]);
                return Err(error!(InvalidUsage, "ranks disagree: rank 0 has inter {first}, but rank {rank} {other}"));
            }
            if inter == 0 {
                return Ok((comm, Moe::Exchange(Exchange::new(ready, config)?.into())));
            }
            let mut layer = Layer::new(ready, config, inter)?;
            layer.set_threads(threads);
            Ok((comm, Moe::Layer(layer.into())))
        };
        // SAFETY: the caller's promise.
        unsafe { MOES.create(moe, || comm.with(make)) }
    }

    fn oxcclMoeDestroy(moe: Token) -> Result<()> {
        MOES.destroy(moe)
    }

    fn oxcclMoeExpertsOf(moe: Token, rank: c_int, first: *mut usize, count: *mut usize) -> Result<()> {
        let experts = with_exchange(moe, |exchange| {
            let (rank, size) = (index("rank", rank)?, exchange.comm().size());
            ensure!(rank < size, InvalidArgument, "rank {rank} is out of range for {size} ranks");
            Ok(exchange.experts_of(rank))
        })?;
        // SAFETY: the caller's promise.
        unsafe { put("first", first, experts.start).and_then(|()| put("count", count, experts.len())) }
    }

    fn oxcclMoeSizes(moe: Token, maxRows: *mut usize, routingBytes: *mut usize) -> Result<()> {
        let (rows, bytes) = with_exchange(moe, |exchange| Ok((exchange.max_rows(), exchange.routing_bytes())))?;
        // SAFETY: the caller's promise.
        unsafe { put("maxRows", maxRows, rows).and_then(|()| put("routingBytes", routingBytes, bytes)) }
    }

    fn oxcclMoeForward(
        moe: Token, gateUp: *const u8, down: *const u8, input: *const u8, ids: *const i64, routeWeights: *const f32,
        output: *mut u8, tokens: usize, flags: c_int, stream: StreamHandle,
    ) -> Result<()> {
        carries(flags, FP8)?;
        with_moe(moe, |moe| {
            let Moe::Layer(layer) = moe else {
                return Err(error!(InvalidArgument, "moe has no experts, since it was created with an inter of 0"));
            };
            let topk = layer.exchange().config().topk;
            let call = Routed { tokens: input, count: tokens, topk, ids, route_weights: routeWeights, output };
            layer.set_fp8(flags == FP8);
            // SAFETY: the caller's promise.
            unsafe { layer.forward_raw(Weights { gate_up: gateUp, down }, call, stream) }
        })
    }

    fn oxcclMoeDispatchSend(
        moe: Token, input: *const u8, inputScales: *const f32, ids: *const i64, values: *const f32, routing: *mut u8,
        tokens: usize, flags: c_int, stream: StreamHandle,
    ) -> Result<()> {
        let carries = carries(flags, FP8 | VALUES | ONLY_VALUES | REUSE_ROUTING)?;
        let (fp8, reuses_routing, input_scales) = (flags & FP8 != 0, flags & REUSE_ROUTING != 0, inputScales);
        let call = Dispatch { tokens, carries, fp8, input, input_scales, ids, values, routing, reuses_routing };
        // SAFETY: the caller's promise.
        with_exchange(moe, |exchange| unsafe { exchange.send_dispatch(&call, stream) })
    }

    fn oxcclMoeDispatchCount(moe: Token, offsets: *mut i32, stream: StreamHandle) -> Result<()> {
        // SAFETY: the caller's promise.
        with_exchange(moe, |exchange| unsafe { exchange.count_rows(offsets, stream) })
    }

    fn oxcclMoeDispatchRecv(
        moe: Token, rows: *mut u8, scales: *mut f32, values: *mut f32, offsets: *mut i32, capacity: usize,
        stream: StreamHandle,
    ) -> Result<()> {
        let arrivals = Arrivals { capacity, rows, scales, values, offsets };
        // SAFETY: the caller's promise.
        with_exchange(moe, |exchange| unsafe { exchange.receive_dispatch(&arrivals, stream) })
    }

    fn oxcclMoeCombineSend(
        moe: Token, routing: *const u8, rows: *const u8, rowValues: *const f32, capacity: usize,
        routeWeights: *const f32, output: *mut u8, values: *mut f32, tokens: usize, flags: c_int, stream: StreamHandle,
    ) -> Result<()> {
        let (carries, capacity) = (carries(flags, VALUES | ONLY_VALUES)?, Some(capacity));
        let (weights, row_values) = (routeWeights, rowValues);
        let call = Combine { tokens, carries, routing, capacity, rows, weights, output, row_values, values };
        // SAFETY: the caller's promise.
        with_exchange(moe, |exchange| unsafe { exchange.send_combine(&call, stream) })
    }

    fn oxcclMoeCombineRecv(moe: Token, stream: StreamHandle) -> Result<()> {
        // SAFETY: the caller's promise.
        with_exchange(moe, |exchange| unsafe { exchange.receive_combine(stream) })
    }
}
