//! The loaded kernels of one context.

use std::sync::{Mutex, OnceLock, PoisonError};
use std::{panic, thread};

use oxccl_core::{DataType, Norm, Result, Settings, StreamHandle};

use crate::driver::table;
use crate::layout::MAX_THREADS;
use crate::sharers::Sharers;
use crate::{Function, Gpu, Program, Vendor, compile};

/// The element types that have sum kernels of their own, and the kernel for all else.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flavour {
    Any,
    F32,
    F16,
    Bf16,
}

const FLAVOUR_NAMES: [&str; 4] = ["any", "f32", "f16", "bf16"];
const OTHER_NAMES: [&str; 7] = ["fused", "transfers", "confirm", "upload", "put", "signal", "probe"];

/// The kernels of the all-reduce with RMSNorm, of which each of its types has one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NormKernel {
    Packets,
    Staged,
    Alone,
}

const NORM_NAMES: [&str; 3] = ["packets", "staged", "alone"];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kernel {
    Norm(NormKernel, DataType),
    Packets(Flavour),
    Staged(Flavour),
    Direct(Flavour),
    Fused,
    Transfers,
    Confirm,
    Upload,
    Put,
    Signal,
    Probe,
    /// Only on AMD's GPUs.
    Operate,
    Relay,
    RelayAndRings,
    Porter,
}

/// Loaded once a context and kept, since unloading would wait for every running kernel.
#[derive(Debug)]
pub struct Kernels {
    pub gpu: Gpu,
    packets: Vec<Function>,
    staged: Vec<Function>,
    direct: Vec<Function>,
    others: Vec<Function>,
    operate: Option<Function>,
    norms: Vec<Function>,
    relay: OnceLock<Result<[Function; 2]>>,
    porter: OnceLock<Result<Function>>,
    /// Whether `await_kernel_before` waits on this GPU.
    pub can_start_early: bool,
    pub threads_per_block: usize,
    pub multiprocessors: usize,
    pub sharers: Sharers,
}

impl Kernels {
    /// Loads all of them now, because a first use could block behind a kernel that waits for it.
    /// The context must be current.
    pub fn of(gpu: Gpu, settings: &Settings) -> Result<&'static Self> {
        static LOADED: Mutex<Vec<&'static Kernels>> = Mutex::new(Vec::new());
        let mut loaded = LOADED.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(kernels) = loaded.iter().find(|kernels| kernels.gpu == gpu) {
            return Ok(kernels);
        }
        let kernels = Box::leak(Box::new(Self::load(gpu, settings)?));
        loaded.push(kernels);
        Ok(kernels)
    }

    /// Loads the relay's too, which few jobs need. The context must be current.
    pub fn load_relay(&self, settings: &Settings) -> Result<()> {
        let load = || {
            let find = self.load_program(compile::RELAY, settings)?;
            Ok([find("oxccl_relay".into())?, find("oxccl_relay_and_rings".into())?])
        };
        self.relay.get_or_init(load).clone().map(drop)
    }

    /// The same for GIN's.
    pub fn load_gin(&self, settings: &Settings) -> Result<()> {
        let load = || self.load_program(compile::GIN, settings)?("oxccl_porter".into());
        self.porter.get_or_init(load).clone().map(drop)
    }

    fn load_program(
        &self,
        source: compile::Source,
        settings: &Settings,
    ) -> Result<impl Fn(String) -> Result<Function>> {
        load_module(self.gpu, compile::kernel_image(source, &self.gpu.target()?, settings)?)
    }

    fn load(gpu: Gpu, settings: &Settings) -> Result<Self> {
        // The second program takes less time than the first, so with a core to spare it costs none.
        let target = &gpu.target()?;
        let (collectives, norms) = thread::scope(|scope| {
            let compile_norms = || compile::kernel_image(compile::RMSNORM, target, settings);
            let beside = oxccl_core::spawn_scoped(scope, "oxccl-compile", compile_norms);
            let collectives = compile::kernel_image(compile::COLLECTIVES, target, settings);
            (collectives, beside.and_then(|thread| thread.join().unwrap_or_else(|panic| panic::resume_unwind(panic))))
        });
        let (find, find_norm) = (&load_module(gpu, collectives?)?, &load_module(gpu, norms?)?);
        let norms = |name| Norm::TYPES.iter().map(move |dtype| find_norm(format!("oxccl_norm_{name}_{dtype}")));
        let family = |family| FLAVOUR_NAMES.iter().map(move |flavour| find(format!("oxccl_{family}_{flavour}")));
        Ok(Self {
            gpu,
            packets: family("packets").collect::<Result<_>>()?,
            staged: family("staged").collect::<Result<_>>()?,
            direct: family("direct").collect::<Result<_>>()?,
            others: OTHER_NAMES.iter().map(|name| find(format!("oxccl_{name}"))).collect::<Result<_>>()?,
            operate: (gpu.vendor() == Vendor::Amd).then(|| find("oxccl_operate".into())).transpose()?,
            norms: NORM_NAMES.iter().flat_map(norms).collect::<Result<_>>()?,
            relay: OnceLock::new(),
            porter: OnceLock::new(),
            can_start_early: gpu.vendor() == Vendor::Nvidia
                && gpu.attribute(table::ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)? >= 9,
            threads_per_block: gpu.attribute(table::ATTRIBUTE_MAX_THREADS_PER_BLOCK)?.min(MAX_THREADS),
            multiprocessors: gpu.attribute(table::ATTRIBUTE_MULTIPROCESSOR_COUNT)?,
            sharers: Sharers::default(),
        })
    }

    /// # Safety
    /// The context is current, `stream` is alive, and `argument` has the kernel's type. The addresses in it stay valid
    /// until the kernel ends.
    #[inline]
    pub unsafe fn launch<T>(
        &self,
        kernel: Kernel,
        grid: (usize, usize),
        argument: &T,
        stream: StreamHandle,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.function(kernel)?.launch_in_context(grid, argument, stream, false) }
    }

    #[inline]
    pub fn function(&self, kernel: Kernel) -> Result<Function> {
        Ok(match kernel {
            Kernel::Norm(kernel, dtype) => {
                let nth = Norm::TYPES.iter().position(|&it| it == dtype).expect("the call has been validated");
                self.norms[kernel as usize * Norm::TYPES.len() + nth]
            }
            Kernel::Packets(flavour) => self.packets[flavour as usize],
            Kernel::Staged(flavour) => self.staged[flavour as usize],
            Kernel::Direct(flavour) => self.direct[flavour as usize],
            Kernel::Fused => self.others[0],
            Kernel::Transfers => self.others[1],
            Kernel::Confirm => self.others[2],
            Kernel::Upload => self.others[3],
            Kernel::Put => self.others[4],
            Kernel::Signal => self.others[5],
            Kernel::Probe => self.others[6],
            Kernel::Porter => self.porter.get().expect("GIN loads it").clone()?,
            Kernel::Operate => self.operate.expect("other GPUs do not launch it"),
            Kernel::Relay | Kernel::RelayAndRings => {
                self.relay.get().expect("a relay loads them").clone()?[usize::from(kernel == Kernel::RelayAndRings)]
            }
        })
    }
}

/// Returns what finds a kernel in it by name.
fn load_module(gpu: Gpu, image: Vec<u8>) -> Result<impl Fn(String) -> Result<Function>> {
    Program::load(gpu, image).map(|program| move |name: String| program.function(&name))
}
