//! Uncached memory that the ranks on AMD's GPUs share.
//!
//! Only in uncached memory is a running kernel sure to see a peer's writes, and before HIP 7.0.2 such memory cannot be
//! mapped at a chosen address. So each rank's part lies where HIP puts it, and kernels look that up in a table.

use std::ffi::c_int;
use std::sync::{Arc, Mutex, Once, PoisonError, Weak};

use oxccl_core::{Exchange, Result, ensure, error, log};
use serde::{Deserialize, Serialize};

use crate::driver::hip::table::{self, IpcHandle};
use crate::driver::hip::{failure, hip};
use crate::driver::table::Address;
use crate::memory::Allocation;
use crate::{Gpu, GpuEngine, Site};

/// HIP does not open a process's own handles, so its ranks find each other's memory here.
static OFFERED: Mutex<Vec<Weak<Allocation>>> = Mutex::new(Vec::new());

#[derive(Clone, Copy, Serialize, Deserialize)]
struct Offer {
    site: Site,
    address: Address,
    /// Only if some rank is in another process.
    handle: Option<[[u8; 32]; 2]>,
}

/// A hold on one rank's memory, which outlasts that rank.
#[derive(Debug)]
pub enum Part {
    OfThisProcess(Arc<Allocation>),
    Opened(Gpu, Address),
}

impl Part {
    /// Collective: `bytes` from each rank, which has first run `prepare` on its own. The inner error is this rank's
    /// alone. The context must be current.
    pub fn of_all(
        exchange: &mut impl Exchange,
        gpu: Gpu,
        bytes: usize,
        prepare: impl FnOnce(Address) -> Result<()>,
    ) -> Result<Result<Vec<Self>>> {
        let site = Site::of(gpu)?;
        let own = Allocation::uncached(gpu, bytes).and_then(|own| prepare(own.address).map(|()| Arc::new(own)));
        let exports = exchange.all_gather(&site)?.into_iter().any(|other| !other.has_process_of(site));
        let offer = own.as_ref().map_err(Clone::clone).and_then(|own| Offer::of(own, site, exports));
        let offers = exchange.all_gather(&offer.as_ref().ok().copied())?;
        // A rank that offers nothing says why itself.
        let parts = offer.and_then(|_| offers.iter().flatten().map(|offer| offer.take(gpu, site)).collect());
        // Even if this rank has failed, its memory stays until all have had their turn at it.
        exchange.barrier().map(|()| parts)
    }

    pub fn address(&self) -> Address {
        match self {
            Self::OfThisProcess(allocation) => allocation.address,
            Self::Opened(_, address) => *address,
        }
    }
}

impl Drop for Part {
    fn drop(&mut self) {
        if let Self::Opened(gpu, address) = *self {
            // SAFETY: we opened it, and HIP first waits for the work that may use it.
            gpu.clean_up(|_| unsafe { hip!(hipIpcCloseMemHandle(address)) });
        }
    }
}

impl Offer {
    fn of(allocation: &Arc<Allocation>, site: Site, exports: bool) -> Result<Self> {
        let mut offered = OFFERED.lock().unwrap_or_else(PoisonError::into_inner);
        offered.retain(|earlier| earlier.strong_count() > 0);
        offered.push(Arc::downgrade(allocation));
        let (address, mut handle) = (allocation.address, IpcHandle(Default::default()));
        if exports {
            // SAFETY: the memory is alive, and the pointer is to a live local.
            unsafe { hip!(hipIpcGetMemHandle(&mut handle, address)) }.map_err(failure)?;
        }
        Ok(Self { site, address, handle: exports.then_some(handle.0) })
    }

    fn take(&self, gpu: Gpu, site: Site) -> Result<Part> {
        // A GPU that is hidden from this process cannot be asked about, but may still be reached.
        let is_owner = |other: &Gpu| Site::of(*other).is_ok_and(|other| other.has_gpu_of(self.site));
        let peer = (0..Gpu::count()?).flat_map(Gpu::new).find(is_owner).filter(|owner| *owner != gpu);
        if let Some(peer) = peer {
            ensure!(can_reach(gpu, peer.ordinal)?, Device, "{gpu:?} has no peer access to {peer:?}");
        }
        if self.site.has_process_of(site) {
            peer.map_or(Ok(()), |peer| enable_access_to(peer.ordinal))?;
            let offered = OFFERED.lock().unwrap_or_else(PoisonError::into_inner).clone();
            let found = offered.iter().filter_map(Weak::upgrade).find(|allocation| allocation.address == self.address);
            return found.map(Part::OfThisProcess).ok_or_else(|| error!(Device, "a rank has freed its inbox"));
        }
        let handle = self.handle.map(IpcHandle).ok_or_else(|| error!(Internal, "a rank has not exported its inbox"))?;
        let mut address = 0;
        // SAFETY: the pointer is to a live local.
        unsafe { hip!(hipIpcOpenMemHandle(&mut address, handle, table::IPC_LAZY_ENABLE_PEER_ACCESS)) }
            .map_err(failure)?;
        Ok(Part::Opened(gpu, address))
    }
}

impl GpuEngine {
    /// Once a process, as it makes a device communicator, whose barriers are words in a window.
    pub(crate) fn warn_of_cached_windows(&self) {
        static WARNING: Once = Once::new();
        if !self.topology.one_gpu && self.reaches_peers() && self.gpu.caches_windows() {
            WARNING.call_once(|| {
                log::warn(format_args!(
                    "this HIP caches windows, so a kernel may wait for ever for another GPU; use ROCm 7.0.2 or later"
                ));
            });
        }
    }
}

fn can_reach(gpu: Gpu, peer: c_int) -> Result<bool> {
    let mut can = 0;
    // SAFETY: the pointer is to a live local.
    unsafe { hip!(hipDeviceCanAccessPeer(&mut can, gpu.ordinal, peer)) }.map_err(failure).map(|()| can != 0)
}

fn enable_access_to(peer: c_int) -> Result<()> {
    // SAFETY: it takes no pointers.
    match unsafe { hip!(hipDeviceEnablePeerAccess(peer, 0)) } {
        Err(table::ERROR_PEER_ACCESS_ALREADY_ENABLED) => Ok(()),
        outcome => outcome.map_err(failure),
    }
}
