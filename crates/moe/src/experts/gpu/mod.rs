//! The experts on a GPU.

use oxccl_core::{Result, StreamHandle, error};
use oxccl_gpu::Gpu;

use super::call::{ExpertShape, Grouped, Routed, Weights};

pub enum GpuExperts {}

impl GpuExperts {
    pub fn new(_: Gpu, _: ExpertShape, _: usize) -> Result<Self> {
        Err(error!(Unsupported, "experts: this version has no kernels for a GPU"))
    }

    pub unsafe fn routed(&mut self, _: Weights, _: Routed, _: StreamHandle) -> Result<()> {
        match *self {}
    }

    pub unsafe fn grouped(&mut self, _: Weights, _: Grouped, _: StreamHandle) -> Result<()> {
        match *self {}
    }

    pub fn check(&self) -> Result<()> {
        match *self {}
    }
}
