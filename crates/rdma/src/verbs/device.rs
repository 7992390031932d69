//! An open NIC, and the memory that is registered with it.

use std::ffi::CStr;
use std::ops::Range;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::{io, slice};

use oxccl_core::{Result, error, refused};
use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};

use super::abi::{self, *};
use super::{Verbs, checked, made};

/// A NIC, with one protection domain.
pub struct Device {
    pub name: String,
    pub attributes: DeviceAttributes,
    pub verbs: &'static Verbs,
    pub(super) context: NonNull<Context>,
    pub(super) domain: NonNull<Pd>,
}

// SAFETY: any thread may use a context and a domain at any time.
unsafe impl Send for Device {}
// SAFETY: as above.
unsafe impl Sync for Device {}

impl Device {
    /// The names of the machine's InfiniBand and RoCE devices. Others, such as iWARP and EFA, cannot be connected
    /// as they are.
    pub fn names(verbs: &'static Verbs) -> Vec<String> {
        with_list(verbs, |devices| devices.into_iter().map(|(name, _)| name).collect())
    }

    pub fn open(verbs: &'static Verbs, name: &str) -> Result<Arc<Self>> {
        let context = with_list(verbs, |devices| {
            let (_, device) = devices.into_iter().find(|(listed, _)| listed == name).ok_or(io::ErrorKind::NotFound)?;
            // SAFETY: the list holds the device.
            made(unsafe { (verbs.ibv_open_device)(device) })
        });
        let context = context.map_err(refused(&format!("open {name}")))?;
        let mut attributes = DeviceAttributes::default();
        // SAFETY: the context is open, and is closed only if nothing was made in it.
        let domain = unsafe {
            checked((verbs.ibv_query_device)(context.as_ptr(), &mut attributes))
                .and_then(|()| made((verbs.ibv_alloc_pd)(context.as_ptr())))
                .inspect_err(|_| _ = (verbs.ibv_close_device)(context.as_ptr()))
        };
        let domain = domain.map_err(refused(&format!("make a protection domain on {name}")))?;
        Ok(Arc::new(Self { name: name.to_owned(), attributes, verbs, context, domain }))
    }

    pub fn port(&self, number: u8) -> Result<PortAttributes> {
        let mut attributes = PortAttributes::default();
        // SAFETY: the context is open, and the attributes have room.
        let status = unsafe { (self.verbs.ibv_query_port)(self.context.as_ptr(), number, &mut attributes) };
        checked(status).map_err(refused(&format!("query {}:{number}", self.name)))?;
        Ok(attributes)
    }

    /// The port's address at `index`, unless that place is empty.
    pub fn gid(&self, port: u8, index: u8) -> Option<[u8; 16]> {
        let mut gid = Gid::default();
        // SAFETY: the context is open, and the pointer is to a live local.
        let status = unsafe { (self.verbs.ibv_query_gid)(self.context.as_ptr(), port, index.into(), &mut gid) };
        (status == 0 && gid.0 != [0; 16]).then_some(gid.0)
    }

    /// Pins `range` by its addresses. For a GPU's memory that takes the vendor's peer-memory module.
    pub fn register(self: &Arc<Self>, range: &Range<usize>, is_relaxed: bool) -> io::Result<MemoryRegion> {
        let (domain, start, len) = (self.domain.as_ptr(), range.start, range.len());
        // SAFETY: the kernel checks the range, and nothing touches it yet.
        self.own(unsafe {
            // Only the newer call leaves out a flag that the kernel does not know.
            match self.verbs.ibv_reg_mr_iova2 {
                Some(register) => register(domain, start, len, start as u64, access(is_relaxed)),
                None => (self.verbs.ibv_reg_mr)(domain, start, len, access(false)),
            }
        })
    }

    /// Pins `range`, which lies at an offset in a dma-buf.
    pub fn register_dma_buf(
        self: &Arc<Self>,
        range: &Range<usize>,
        (fd, offset): (BorrowedFd, u64),
        is_relaxed: bool,
    ) -> io::Result<MemoryRegion> {
        let register = self.verbs.ibv_reg_dmabuf_mr.ok_or_else(|| io::Error::other("libibverbs is too old"))?;
        let (domain, start) = (self.domain.as_ptr(), range.start as u64);
        // SAFETY: the kernel checks the descriptor and the range.
        self.own(unsafe { register(domain, offset, range.len(), start, fd.as_raw_fd(), access(is_relaxed)) })
    }

    fn own(self: &Arc<Self>, region: *mut Mr) -> io::Result<MemoryRegion> {
        made(region).map(|raw| MemoryRegion { raw, device: self.clone() })
    }

    /// The provider's calls for the data path.
    pub(super) fn operations(&self) -> &Context {
        // SAFETY: the context is open, and this part of it never changes.
        unsafe { self.context.as_ref() }
    }

    /// Fails if `status` says that `action` was refused.
    pub(super) fn check<T>(&self, action: &str, status: io::Result<T>) -> Result<T> {
        status.map_err(|cause| error!(System, "{}: cannot {action}: {}", self.name, refusal(&cause)))
    }
}

/// The same NIC, which may have been opened twice.
impl PartialEq for Device {
    fn eq(&self, other: &Self) -> bool {
        ptr::eq(self.verbs, other.verbs) && self.name == other.name
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        // SAFETY: whatever was made in them held this device.
        unsafe {
            (self.verbs.ibv_dealloc_pd)(self.domain.as_ptr());
            (self.verbs.ibv_close_device)(self.context.as_ptr());
        }
    }
}

/// Memory that one NIC can read and write.
pub struct MemoryRegion {
    raw: NonNull<Mr>,
    device: Arc<Device>,
}

// SAFETY: its fields never change, and any thread may free it.
unsafe impl Send for MemoryRegion {}
// SAFETY: as above.
unsafe impl Sync for MemoryRegion {}

impl MemoryRegion {
    /// The local key and the remote one.
    pub fn keys(&self) -> (u32, u32) {
        // SAFETY: it is registered.
        let raw = unsafe { self.raw.as_ref() };
        (raw.lkey, raw.rkey)
    }
}

impl Drop for MemoryRegion {
    fn drop(&mut self) {
        // SAFETY: it is registered, and nothing else frees it.
        unsafe { (self.device.verbs.ibv_dereg_mr)(self.raw.as_ptr()) };
    }
}

/// `cause`, with the limit that may lie behind it.
pub fn refusal(cause: &io::Error) -> String {
    match (Errno::from_io_error(cause), getrlimit(Resource::Memlock).current) {
        (Some(Errno::NOMEM), Some(limit)) => format!("{cause}; raise `ulimit -l` from {} KiB", limit >> 10),
        (Some(Errno::MFILE), _) => format!("{cause}; raise `ulimit -n`"),
        _ => cause.to_string(),
    }
}

fn access(is_relaxed: bool) -> u32 {
    ACCESS_LOCAL_WRITE | ACCESS_REMOTE_WRITE | ACCESS_REMOTE_READ | if is_relaxed { ACCESS_RELAXED_ORDERING } else { 0 }
}

fn with_list<T>(verbs: &Verbs, read: impl FnOnce(Vec<(String, *mut abi::Device)>) -> T) -> T {
    let mut count = 0;
    // SAFETY: the list has `count` devices, each with a name, until it is freed.
    unsafe {
        let list = (verbs.ibv_get_device_list)(&mut count);
        if list.is_null() {
            return read(Vec::new());
        }
        let name = |device| CStr::from_ptr((verbs.ibv_get_device_name)(device)).to_string_lossy().into_owned();
        let devices = slice::from_raw_parts(list, count as usize).iter().copied();
        let devices = devices.filter(|&device| (*device).transport == TRANSPORT_IB);
        let result = read(devices.map(|device| (name(device), device)).collect());
        (verbs.ibv_free_device_list)(list);
        result
    }
}
