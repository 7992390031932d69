//! The host's half of the device API, for the C ABI. `include/nccl_device/host.h` describes the calls and their types.
//!
//! A device communicator's buffers and barriers are its *resources*, which lie in a window of their own.

#![allow(missing_docs)]

mod requirements;

use oxccl_core::{Exchange, Place, Result, Window, ensure, error, log};
use oxccl_gpu::GpuEngine;
pub use oxccl_gpu::device_api::{DEVICE_MAGIC, DevComm, Record};

pub use self::requirements::{Grant, Requirements, Resource};
use crate::gin::Gin;
use crate::meeting::Forum;
use crate::{Communicator, Device};

/// The meeting's name, which the recorder would cut after 16 letters.
const CREATE: &str = "create_dev_comm";

/// What a rank holds for a device communicator.
pub(crate) struct DeviceComm {
    described: DevComm,
    resources: Window,
    _gin: Option<Gin>,
}

/// A new device communicator, with the answers to its lists.
#[derive(Clone, Debug)]
pub struct Created {
    pub comm: DevComm,
    pub grants: Vec<Grant>,
    pub multimem_bases: Vec<u64>,
}

#[doc(hidden)]
impl Communicator {
    /// Whether all ranks are on GPUs.
    pub fn has_device_api(&self) -> Result<bool> {
        Ok(self.on_gpu(|gpu| gpu.lsa_size())?.flatten().is_some())
    }

    /// Whether every LSA team can multicast.
    pub fn has_multimem(&self) -> Result<bool> {
        Ok(self.on_gpu(|gpu| gpu.can_multicast())? == Some(true))
    }

    /// The ranks in an LSA team. A team's ranks are consecutive.
    pub fn lsa_size(&self) -> Result<usize> {
        let on_cpus = if self.device() == Device::Cpu && self.cluster().is_none() { self.size() } else { 1 };
        Ok(self.on_gpu(|gpu| gpu.lsa_size())?.flatten().unwrap_or(on_cpus))
    }

    /// On a GPU, the record for a window that is about to be registered.
    pub fn reserve_record(&self) -> Result<Option<Record>> {
        self.on_gpu(|gpu| gpu.reserve_record())?.transpose()
    }

    /// The address of a spot in the part of `window` that a rank of the LSA team has.
    pub fn lsa_address(&self, window: Window, offset: usize, lsa_rank: usize) -> Result<usize> {
        let size = self.lsa_size()?;
        ensure!(lsa_rank < size, InvalidArgument, "lsaRank {lsa_rank} is out of range: the LSA team has {size} ranks");
        let mut engine = self.engine()?;
        let own = engine.windows.buffer(window)?;
        if let Some((gpu, _)) = engine.on_gpu() {
            return gpu.lsa_address(window.slot(), offset, lsa_rank).map(|address| address as usize);
        }
        let address = match size {
            1 => (offset < own.len()).then(|| own.start + offset),
            _ => Place::new(window, offset).and_then(|place| engine.windows.address(lsa_rank, place, 1)),
        };
        address.ok_or_else(|| error!(InvalidArgument, "offset {offset} is outside that rank's part of the window"))
    }

    /// The multicast address of a spot in `window`, for the team whose handle is `base`, or else for the LSA team if
    /// that has multimem.
    pub fn multimem_address(&self, window: Window, offset: usize, base: Option<u64>) -> Result<Option<usize>> {
        self.window_buffer(window)?;
        let address = self.on_gpu(|gpu| gpu.multimem_address(window.slot(), offset, base))?.transpose()?;
        ensure!(address.is_some() || base.is_none(), Unsupported, "multimem is not supported on the CPU");
        Ok(address.flatten().map(|address| address as usize))
    }

    /// The checks of [`Self::create_dev_comm`] that need no other rank.
    pub fn check_requirements(&self, needs: &Requirements) -> Result<()> {
        ensure!(self.has_device_api()?, Unsupported, "the device API is not supported unless all ranks are on GPUs");
        ensure!(
            self.has_multimem()? || !needs.lsa_multimem && needs.multimem_teams.is_empty(),
            Unsupported,
            "multimem is not supported here: it needs an LSA team of at least 2 ranks, a GPU for each, and a switch \
             that can multicast. Ask ncclCommQueryProperties for multimemSupport first"
        );
        needs.lay_out(&mut self.blank_dev_comm()?).map(drop)
    }

    /// Every rank calls it.
    pub fn create_dev_comm(&self, needs: &Requirements) -> Result<Created> {
        self.check_requirements(needs)?;
        let bytes = needs.lay_out(&mut self.blank_dev_comm()?)?.0.bytes;
        // The inner error is the same on every rank, and leaves the communicator usable.
        self.meet(CREATE, &self.config, |forum, id| {
            if let Err(disagreement) = Requirements::compare(&forum.all_gather(needs)?) {
                return Ok(Err(disagreement));
            }
            let (start, memory) = self.with_gpu(|gpu| gpu.allocate_resources(bytes))??;
            let buffer = start as usize..start as usize + bytes;
            let resources = match self.register_in(forum, buffer, false, (None, memory))? {
                Ok(window) => window,
                Err(refusal) => return Ok(Err(refusal)),
            };
            let mut comm = self.with_gpu(|gpu| gpu.bare_dev_comm(resources.slot()))?;
            let (budget, grants) = needs.lay_out(&mut comm)?;
            if needs.lsa_multimem {
                comm.lsa_multimem = self.add_multicast_team(forum, (comm.lsa_size as usize, 1))?;
            }
            let teams = needs.multimem_teams.iter().map(|&shape| self.add_multicast_team(forum, shape));
            let multimem_bases = teams.collect::<Result<_>>()?;
            let gin = needs.gin(&budget).map(|gin| Gin::open(self, (forum, id), gin, &mut comm)).transpose()?;
            log!(Init, "{self:?}: a device communicator has {bytes} bytes of resources, for {needs:?}");
            self.engine()?.device_comms.push(DeviceComm { described: comm, resources, _gin: gin });
            Ok(Ok(Created { comm, grants, multimem_bases }))
        })?
    }

    /// Frees a device communicator whose kernels have ended on this rank. Peers' mappings keep the memory alive for
    /// theirs.
    pub fn destroy_dev_comm(&self, comm: &DevComm) -> Result<()> {
        self.check()?;
        let mut engine = self.engine()?;
        let place = engine.device_comms.iter().position(|it| it.described.resource_window == comm.resource_window);
        let place =
            place.ok_or_else(|| error!(InvalidArgument, "devComm has been destroyed, or is another communicator's"))?;
        let resources = engine.device_comms.remove(place).resources;
        drop(engine);
        self.deregister_window(resources)
    }

    /// Every rank calls this.
    fn add_multicast_team(&self, forum: &mut Forum, shape: (usize, usize)) -> Result<u64> {
        match self.engine()?.on_gpu() {
            Some((gpu, Some(proxy))) => {
                proxy.among_neighbours(CREATE, |session| gpu.add_multicast_team(session, shape))
            }
            Some((gpu, None)) => gpu.add_multicast_team(forum, shape),
            None => Err(error!(Internal, "a rank on the CPU has no multimem")),
        }
    }

    fn blank_dev_comm(&self) -> Result<DevComm> {
        Ok(DevComm { n_ranks: self.size() as u32, lsa_size: self.lsa_size()? as u32, ..DevComm::default() })
    }

    /// Asks this rank's engine, if it is a GPU's.
    fn on_gpu<T>(&self, ask: impl FnOnce(&mut GpuEngine) -> T) -> Result<Option<T>> {
        self.check()?;
        if self.device() == Device::Cpu {
            return Ok(None);
        }
        Ok(self.engine()?.on_gpu().map(|(gpu, _)| ask(gpu)))
    }

    pub(crate) fn with_gpu<T>(&self, ask: impl FnOnce(&mut GpuEngine) -> T) -> Result<T> {
        self.on_gpu(ask)?.ok_or_else(|| error!(Internal, "a rank on the CPU has no device communicators"))
    }
}
