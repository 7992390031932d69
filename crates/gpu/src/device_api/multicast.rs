//! Multimem: addresses that stand for the same spot in the windows of a whole team.
//!
//! A team has one range of addresses, and for each window a multicast object that is mapped there. Once a team has been
//! asked for, it lasts as long as the communicator, and gets every window that is or will be registered.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::c_int;

use oxccl_core::{Exchange, Result, Settings, ensure, error};

use super::Placed;
use crate::driver::table::{self, Address, Multicast, MulticastProperties, Status};
use crate::shareable::{AddressRange, Physical};
use crate::{Gpu, GpuEngine};

/// The room for a team's windows.
const ADDRESSES: usize = 1 << 40;

/// The size of a team, and the distance between its ranks.
pub type Shape = (usize, usize);

pub struct Team {
    shape: Shape,
    /// It is unmapped before the objects go.
    range: AddressRange,
    objects: BTreeMap<usize, Object>,
}

/// This rank's hold on a multicast object, and the stretches of it that it has bound memory to.
struct Object {
    gpu: Gpu,
    calls: &'static Multicast,
    hold: Physical,
    bound: Vec<(usize, usize)>,
}

impl Gpu {
    /// Whether the GPU and the driver can take part in a multicast.
    pub(crate) fn can_multicast(self, settings: &Settings) -> bool {
        self.attribute(table::ATTRIBUTE_MULTICAST_SUPPORTED) == Ok(1) && Multicast::get(settings).is_ok()
    }

    fn check(self, function: &str, status: Status) -> Result<()> {
        if status == 0 { Ok(()) } else { Err(self.driver.error(function, status)) }
    }
}

impl GpuEngine {
    /// Whether this rank's LSA team has a GPU for each rank, and those can multicast.
    pub fn can_multicast(&self) -> bool {
        self.topology.can_multicast && self.resources().windows.lsa.len() > 1
    }

    /// Returns the start of the addresses of this rank's team of that shape. Every rank of the roster calls this.
    pub fn add_multicast_team(&mut self, exchange: &mut impl Exchange, shape: Shape) -> Result<Address> {
        let (gpu, space) = (self.gpu, &mut self.resources_mut().windows);
        if let Some(team) = space.teams.iter().find(|team| team.shape == shape) {
            return Ok(team.range.address);
        }
        let _context = gpu.enter_relaxed()?;
        let range = AddressRange::reserve(gpu, ADDRESSES)?;
        let (address, team) = (range.address, space.teams.len());
        space.teams.push(Team { shape, range, objects: BTreeMap::new() });
        // Some ranks may have deregistered a window already.
        let slots = exchange.all_gather(&Vec::from_iter(space.windows.keys().copied()))?;
        for &slot in slots[0].iter().filter(|slot| slots.iter().all(|theirs| theirs.contains(slot))) {
            self.multicast(exchange, team, slot)?;
        }
        Ok(address)
    }

    /// What `ncclGetMultimemPointer` gives a kernel for the team at `base`, or else for the LSA team if that has one.
    pub fn multimem_address(&self, slot: usize, offset: usize, base: Option<Address>) -> Result<Option<Address>> {
        let space = &self.resources().windows;
        let is_meant =
            |team: &&Team| base.map_or(team.shape == (space.lsa.len(), 1), |base| base == team.range.address);
        let Some(team) = space.teams.iter().find(is_meant) else {
            ensure!(base.is_none(), InvalidArgument, "multimem is not a handle of the window's communicator");
            return Ok(None);
        };
        let window = &space.windows[&slot].0;
        ensure!(offset < window.buffer.len(), InvalidArgument, "offset {offset} is outside the window");
        ensure!(
            team.objects.contains_key(&slot),
            Unsupported,
            "the window has no multimem: its parts start at different offsets in their pages, or a rank had \
             deregistered it"
        );
        Ok(Some(team.range.address + (window.place.multicast_offset + window.lead + offset) as u64))
    }

    /// Gives the window in `slot` to a team. Every rank of the roster calls this.
    pub(super) fn multicast(&mut self, exchange: &mut impl Exchange, team: usize, slot: usize) -> Result<()> {
        let (gpu, rank, calls) = (self.gpu, self.roster.rank(), Multicast::get(self.roster.settings())?);
        let space = &mut self.resources_mut().windows;
        let (window, team) = (&space.windows[&slot].0, &mut space.teams[team]);
        let (size, stride) = team.shape;
        let (offset, bytes) = (window.place.multicast_offset, window.place.bytes);
        ensure!(offset + bytes <= ADDRESSES, Unsupported, "multimem has room for {ADDRESSES} bytes of windows");
        let leader = window.is_even.then(|| rank - (rank - space.lsa.start) / stride % size * stride);

        let mut object = (leader == Some(rank)).then(|| Object::create(gpu, calls, size, bytes)).transpose()?;
        for owner in BTreeSet::from_iter(exchange.all_gather(&leader)?.into_iter().flatten()) {
            let ours = object.as_ref().filter(|_| owner == rank).map(|object| object.hold.export()).transpose()?;
            let (_, file) = exchange.exchange(Vec::new(), ours)?;
            if leader == Some(owner) && owner != rank {
                let file = file.ok_or_else(|| error!(Internal, "a team's leader sent no multicast object"))?;
                object = Some(Object { gpu, calls, hold: Physical::import(gpu, &file)?, bound: Vec::new() });
            }
        }
        object.iter().try_for_each(Object::join)?;
        // Binding blocks until every GPU has joined, where no failure could end the wait.
        exchange.barrier()?;
        let own = space.flats.range(&window.place).address + window.place.offset_of(rank) as u64;
        object.iter_mut().try_for_each(|object| object.bind(own, window))?;
        exchange.barrier()?;
        let Some(object) = object else { return Ok(()) };
        team.range.map(offset, bytes, &object.hold)?;
        team.objects.insert(slot, object);
        Ok(())
    }
}

impl Team {
    pub fn remove(&mut self, slot: usize, window: &Placed) {
        self.range.unmap_where(|offset| offset == window.place.multicast_offset);
        self.objects.remove(&slot);
    }
}

impl Object {
    fn create(gpu: Gpu, calls: &'static Multicast, gpus: usize, bytes: usize) -> Result<Self> {
        let handle_types = table::HANDLE_TYPE_POSIX_FD as u64;
        let properties = MulticastProperties { gpus: gpus as u32, bytes, handle_types, flags: 0 };
        let (mut unit, mut handle) = (0, 0);
        // SAFETY: the pointers are to live locals, and a successful creation leaves a hold that is ours.
        unsafe {
            gpu.check("cuMulticastGetGranularity", (calls.cuMulticastGetGranularity)(&mut unit, &properties, 0))?;
            ensure!(
                gpu.granularity()?.is_multiple_of(unit),
                Unsupported,
                "the GPU multicasts in units of {unit} bytes"
            );
            gpu.check("cuMulticastCreate", (calls.cuMulticastCreate)(&mut handle, &properties))?;
            Ok(Self { gpu, calls, hold: Physical::from_handle(gpu, handle), bound: Vec::new() })
        }
    }

    fn join(&self) -> Result<()> {
        // SAFETY: it takes no pointers.
        let status = unsafe { (self.calls.cuMulticastAddDevice)(self.hold.handle(), self.gpu.ordinal as c_int) };
        self.gpu.check("cuMulticastAddDevice", status)
    }

    /// Binds this rank's allocations of `window`, whose stretch is mapped at `own`.
    fn bind(&mut self, own: Address, window: &Placed) -> Result<()> {
        for &(offset, bytes) in &window.segments {
            let memory = Physical::at(self.gpu, own + offset as u64)?;
            // SAFETY: it takes no pointers.
            let status =
                unsafe { (self.calls.cuMulticastBindMem)(self.hold.handle(), offset, memory.handle(), 0, bytes, 0) };
            self.gpu.check("cuMulticastBindMem", status)?;
            self.bound.push((offset, bytes));
        }
        Ok(())
    }
}

impl Drop for Object {
    fn drop(&mut self) {
        let (handle, device) = (self.hold.handle(), self.gpu.ordinal as c_int);
        for &(offset, bytes) in &self.bound {
            // SAFETY: the binding is ours.
            self.gpu.clean_up(|_| unsafe { (self.calls.cuMulticastUnbind)(handle, device, offset, bytes) });
        }
    }
}
