//! What an application's own kernels need of the engine: `include/nccl_device.h` is their side of it.
//!
//! An *LSA team* is a run of consecutive ranks that all map each other's windows. Every team has the same size.

mod flats;
mod multicast;
mod records;
mod watcher;

use std::any::Any;
use std::collections::BTreeMap;
use std::mem::offset_of;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use oxccl_core::{Exchange, Result, ensure, log};

use self::flats::{Flats, Place};
pub use self::records::Record;
use self::records::Records;
pub(crate) use self::watcher::Watcher;
pub use self::watcher::{GinLosses, NARRATOR, Narrator};
use crate::driver::cuda;
use crate::driver::table::Address;
use crate::inbox::Inboxes;
use crate::layout::{Control, Launch};
pub use crate::layout::{DEVICE_MAGIC, DevComm, WindowRecord};
use crate::monitor::Boards;
use crate::shareable::AddressRange;
use crate::{Gpu, GpuEngine};

/// How long the end of a communicator waits for an application's kernels.
const LAST_KERNELS: Duration = Duration::from_secs(5);

/// Where one rank has mapped its communicator's windows.
pub(crate) struct WindowSpace {
    /// They go before the memory that is bound to them.
    teams: Vec<multicast::Team>,
    pub flats: Flats,
    /// The LSA team, among the roster's ranks.
    pub lsa: Range<usize>,
    /// Whether all of the communicator's ranks are on GPUs.
    is_all_gpus: bool,
    records: Records,
    windows: BTreeMap<usize, (Placed, WindowRecord)>,
    registrations: u32,
}

/// A window that has been mapped.
pub(crate) struct Placed {
    pub record: Record,
    pub place: Place,
    /// From this rank's start in `place` to its buffer.
    pub lead: usize,
    /// Whether that is the same for the whole LSA team.
    pub is_even: bool,
    pub buffer: Range<usize>,
    /// The offset from that start, and the bytes, of each of its allocations.
    pub segments: Vec<(usize, usize)>,
    /// Of each rank of the roster: the bytes of its part, and if it can be reached, their addresses.
    pub sizes: Vec<usize>,
    pub views: Vec<Range<usize>>,
}

impl WindowSpace {
    pub fn new(gpu: Gpu, launch: &Launch, inboxes: &Inboxes) -> Self {
        let (rank, size) = (launch.rank as usize, launch.size as usize);
        Self {
            teams: Vec::new(),
            flats: Flats::new(gpu, size),
            lsa: if inboxes.are_on_devices() { 0..size } else { rank..rank + 1 },
            is_all_gpus: true,
            records: Records::new(inboxes.inbox(rank) + offset_of!(Control, records) as u64),
            windows: BTreeMap::new(),
            registrations: 0,
        }
    }

    /// No kernel may use the window any more.
    pub fn remove(&mut self, slot: usize) {
        if let Some((window, _)) = self.windows.remove(&slot) {
            self.teams.iter_mut().for_each(|team| team.remove(slot, &window));
            self.flats.release(window.place);
        }
    }
}

impl GpuEngine {
    /// Finds the largest teams that fit. `circles` has the same number for ranks that map each other's memory, and none
    /// for a rank on a CPU. No team has multimem unless all do.
    pub fn divide_into_lsa_teams(&mut self, circles: &[Option<usize>], all_multicast: bool) {
        self.topology.can_multicast = all_multicast;
        let (size, rank, number) = (lsa_size(circles), self.roster.rank(), self.roster.number());
        let space = &mut self.resources_mut().windows;
        space.lsa = rank - number % size..rank - number % size + size;
        space.is_all_gpus = circles.iter().all(Option::is_some);
    }

    /// The ranks in an LSA team, unless the communicator has ranks that can run no kernel.
    pub fn lsa_size(&self) -> Option<usize> {
        let space = &self.resources().windows;
        space.is_all_gpus.then_some(space.lsa.len())
    }

    /// Has waits in GIN calls end when `losses` says so. Only the first call counts.
    pub fn heed(&self, losses: Arc<dyn GinLosses>) {
        let _ = self.boards.gin_losses.set(losses);
    }

    /// A place for the record of a window that is yet to be registered.
    pub fn reserve_record(&self) -> Result<Record> {
        self.resources().windows.records.reserve()
    }

    /// The address and the text of a window's record.
    pub fn window_record(&self, slot: usize) -> (Address, WindowRecord) {
        let (window, text) = &self.resources().windows.windows[&slot];
        (window.record.address(), *text)
    }

    /// What `ncclGetLsaPointer` gives a kernel.
    pub fn lsa_address(&self, slot: usize, offset: usize, lsa_rank: usize) -> Result<Address> {
        let space = &self.resources().windows;
        let ((window, text), rank) = (&space.windows[&slot], space.lsa.start + lsa_rank);
        let bytes = window.sizes[rank];
        ensure!(offset < bytes, InvalidArgument, "offset {offset} is outside that rank's {bytes} bytes of the window");
        let flat = text.lsa_flat_base + ((u64::from(text.stride_4g) * lsa_rank as u64) << 32);
        Ok(if window.is_even { flat } else { window.views[rank].start as Address } + offset as u64)
    }

    /// Zeroed memory for a device communicator's resources, and its owner, whose drop waits for no kernel.
    pub fn allocate_resources(&self, bytes: usize) -> Result<(Address, Box<dyn Any + Send>)> {
        self.warn_of_cached_windows();
        let _context = self.gpu.enter_relaxed()?;
        let whole = bytes.next_multiple_of(self.gpu.granularity()?);
        let mut range = AddressRange::reserve(self.gpu, whole)?;
        range.create(0, whole)?;
        // SAFETY: the memory is new, and has that size.
        unsafe { self.resources().stream.fill(range.address, bytes, 0)? };
        Ok((range.address, Box::new(range)))
    }

    /// Gives an application's kernels a while to end. Nothing tells them from the rest of the GPU's work, which may be
    /// another communicator's and be held for good, so the wait has a limit.
    pub fn await_last_kernels(&self) {
        let (roster, start) = (&self.roster, Instant::now());
        self.gpu.await_idleness(|| {
            if roster.check().is_err() || roster.peers().any(|peer| roster.is_gone(peer) && !roster.has_left(peer)) {
                return false;
            }
            let has_time = start.elapsed() <= LAST_KERNELS;
            if !has_time {
                log::warn(format_args!(
                    "rank {} destroys its communicator while the GPU is busy: any kernel that still uses its device \
                     communicators will give wrong results",
                    roster.number()
                ));
            }
            has_time
        });
    }

    /// A device communicator with nothing but the resources in the window in `slot`, which start with a word of its
    /// own.
    pub fn bare_dev_comm(&self, slot: usize) -> DevComm {
        let ((address, window), launch) = (self.window_record(slot), &self.resources().launch);
        let (rank, size) = self.rank_and_size();
        let watch = launch.boards + Boards::watch_offset(self.roster.rank(), self.roster.size()) as u64;
        self.boards.watch().lsa_size.store(self.resources().windows.lsa.len() as u64, Ordering::Relaxed);
        DevComm {
            magic: DEVICE_MAGIC,
            rank: rank as u32,
            n_ranks: size as u32,
            lsa_rank: window.lsa_rank,
            lsa_size: self.resources().windows.lsa.len() as u32,
            resource_window: address,
            resource_flat_base: window.lsa_flat_base,
            resource_stride_4g: window.stride_4g,
            resource_mc_offset_4k: window.mc_offset_4k,
            windows: self.control_address(offset_of!(Control, record_addresses)),
            watch,
            // The clock's high half.
            abort_flag: watch + 4,
            has_stopped: window.user_ptr,
            ..DevComm::default()
        }
    }

    /// Every rank of the roster calls this.
    pub(crate) fn publish_window(&mut self, exchange: &mut impl Exchange, slot: usize, window: Placed) -> Result<()> {
        let (rank, world_rank, views) = (self.roster.rank(), self.roster.number() as u32, self.views_address(slot));
        let space = &mut self.resources_mut().windows;
        let first = space.lsa.start;
        space.registrations += 1;
        let text = WindowRecord {
            lsa_flat_base: space.flats.range(&window.place).address
                + (window.place.offset_of(first) + window.lead) as u64,
            lsa_rank: (rank - first) as u32,
            world_rank,
            stride_4g: (window.place.stride >> 32) as u32,
            mc_offset_4k: ((window.place.multicast_offset + window.lead) >> 12) as u32,
            id: space.registrations,
            slot: slot as u32,
            user_ptr: window.buffer.start as u64,
            bytes: window.buffer.len() as u64,
            lsa_parts: if window.is_even { 0 } else { views + (first * size_of::<Address>()) as u64 },
            ..WindowRecord::default()
        };
        space.windows.insert(slot, (window, text));
        (0..space.teams.len()).try_for_each(|team| self.multicast(exchange, team, slot))?;
        self.describe_window(slot, Some(text))
    }

    /// Shows kernels the window in `slot`, or without a `text` that there is none.
    pub(crate) fn describe_window(&self, slot: usize, text: Option<WindowRecord>) -> Result<()> {
        let window = &self.resources().windows.windows[&slot].0;
        let (record, shown) = (window.record.address(), |address| if text.is_some() { address } else { 0 });
        let views = Vec::from_iter(window.views.iter().map(|view| shown(view.start as Address)));
        let entry = self.control_address(offset_of!(Control, record_addresses) + slot * size_of::<Address>());
        // SAFETY: the tables have room for every slot, and no kernel uses a window as it comes or goes.
        unsafe {
            self.write_tables(&[
                (self.views_address(slot), bytemuck::cast_slice(&views)),
                (record, bytemuck::bytes_of(&text.unwrap_or_default())),
                (entry, &shown(record).to_ne_bytes()),
            ])
        }
    }

    fn views_address(&self, slot: usize) -> Address {
        self.control_address(offset_of!(Control, windows) + slot * self.roster.size() * size_of::<Address>())
    }

    fn control_address(&self, offset: usize) -> Address {
        self.resources().inboxes.inbox(self.roster.rank()) + offset as u64
    }
}

impl Gpu {
    /// Waits for all work in the context, for as long as `goes_on`. Returns whether that is done.
    #[doc(hidden)]
    pub fn await_idleness(self, mut goes_on: impl FnMut() -> bool) -> bool {
        let (is_idle, news) = mpsc::channel();
        let _ = oxccl_core::spawn("oxccl-idle", move || {
            // SAFETY: it takes no arguments.
            self.clean_up(|driver| unsafe { cuda!(driver, cuCtxSynchronize()) });
            let _ = is_idle.send(());
        });
        loop {
            match news.recv_timeout(Duration::from_millis(10)) {
                Err(RecvTimeoutError::Timeout) if goes_on() => {}
                news => return news.is_ok(),
            }
        }
    }
}

/// The greatest size that divides every run of equal `circles`.
fn lsa_size(circles: &[Option<usize>]) -> usize {
    fn gcd(a: usize, b: usize) -> usize {
        if b == 0 { a } else { gcd(b, a % b) }
    }
    circles.chunk_by(|a, b| a.is_some() && a == b).map(<[_]>::len).fold(0, gcd)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lsa_teams_are_equal_runs_of_ranks_that_reach_each_other() {
        let size = |circles: &[usize]| lsa_size(&Vec::from_iter(circles.iter().copied().map(Some)));
        assert_eq!([size(&[0, 0, 0]), size(&[0, 0, 2, 2]), size(&[0, 0, 0, 0, 4, 4])], [3, 2, 2]);
        assert_eq!([size(&[0, 1, 0, 1]), size(&[0, 0, 2, 2, 2]), lsa_size(&[None, None])], [1; 3]);
    }
}
