//! `oxcclExperts_t`.

use std::ffi::c_int;

use oxccl::Device;
use oxccl::gpu::Gpu;
use oxccl::raw::StreamHandle;
use oxccl_moe::raw::{Grouped, Routed, Weights};
use oxccl_moe::{ExpertShape, Experts};

use super::{Config, Objects};
use crate::argument::{self, index};
use crate::export::export;
use crate::registry::Token;

const CPU: c_int = -1;

static EXPERTS: Objects<Experts> = Objects::new("experts");

export! {
    fn oxcclExpertsCreate(experts: *mut Token, device: c_int, config: *const Config) -> Result<()> {
        let make = || {
            // SAFETY: the caller's promise.
            let Config { datatype, threads, experts, hidden, inter, max_rows, .. } = unsafe { Config::read(config)? };
            let device = if device == CPU { Device::Cpu } else { Device::Gpu(Gpu::new(index("device", device)?)?) };
            let shape = ExpertShape::new(argument::datatype(datatype)?, experts, hidden, inter);
            let mut experts = Experts::new(device, shape, max_rows)?;
            experts.set_threads(index("threads", threads)?);
            Ok(experts)
        };
        // SAFETY: the caller's promise.
        unsafe { EXPERTS.create(experts, make) }
    }

    fn oxcclExpertsDestroy(experts: Token) -> Result<()> {
        EXPERTS.destroy(experts)
    }

    fn oxcclExpertsRouted(
        experts: Token, gateUp: *const u8, down: *const u8, input: *const u8, ids: *const i64,
        routeWeights: *const f32, output: *mut u8, tokens: usize, topk: usize, stream: StreamHandle,
    ) -> Result<()> {
        let call = Routed { tokens: input, count: tokens, topk, ids, route_weights: routeWeights, output };
        // SAFETY: the caller's promise.
        EXPERTS.with(experts, |experts| unsafe { experts.routed_raw(Weights { gate_up: gateUp, down }, call, stream) })
    }

    fn oxcclExpertsGrouped(
        experts: Token, gateUp: *const u8, down: *const u8, input: *const u8, offsets: *const i32, output: *mut u8,
        rows: usize, stream: StreamHandle,
    ) -> Result<()> {
        let call = Grouped { rows: input, count: rows, offsets, output };
        // SAFETY: the caller's promise.
        EXPERTS.with(experts, |experts| unsafe { experts.grouped_raw(Weights { gate_up: gateUp, down }, call, stream) })
    }

    fn oxcclExpertsCheck(experts: Token) -> Result<()> {
        EXPERTS.with(experts, |experts| experts.check())
    }
}
