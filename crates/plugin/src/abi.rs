//! The layout of `ncclNetPlugin_v6` to `ncclNetPlugin_v12`.
//!
//! Each version keeps the slots of the one before in their places. Where a function's arguments have changed, its slot
//! is a union, with a member named after the first version that has each form.

use std::ffi::{c_char, c_int, c_ulong, c_void};
use std::ops::RangeInclusive;
use std::ptr;

pub const VERSIONS: RangeInclusive<u32> = 6..=12;

/// The most that one send may move, since `test` reports it as an `int`.
pub const MAX_SEND_BYTES: usize = 1 << 30;

/// Kinds of memory, as bits.
pub const HOST: c_int = 1;
pub const DEVICE: c_int = 2;
pub const DMA_BUF: c_int = 4;

/// How many requests a connection can have under way.
pub fn max_requests(version: u32) -> usize {
    if version < 7 { 8 } else { 32 }
}

/// An `ncclResult_t`.
pub type Code = c_int;

/// Something of the plugin's, which is only ever given back to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(transparent)]
pub struct Opaque(*mut c_void);

// SAFETY: NCCL, too, makes these on one thread and uses them on another.
unsafe impl Send for Opaque {}
// SAFETY: it is never dereferenced here.
unsafe impl Sync for Opaque {}

impl Opaque {
    pub const NULL: Self = Self(ptr::null_mut());

    /// Null means "not yet".
    pub fn if_ready(self) -> Option<Self> {
        (self != Self::NULL).then_some(self)
    }
}

/// The 128 bytes by which a listener is found. `connect` keeps its own state in them from one call to the next.
pub type Address = [u64; 16];

/// A communicator's configuration.
#[repr(C)]
pub struct Config {
    pub traffic_class: c_int,
}

impl Config {
    pub const DEFAULT: Self = Self { traffic_class: -1 };
}

/// Level, subsystems, file, line and a `printf` format, whose arguments follow.
pub type Logger = unsafe extern "C" fn(c_int, c_ulong, *const c_char, c_int, *const c_char);
pub type Profiler = extern "C" fn(*mut Opaque, c_int, Opaque, i64, Opaque) -> Code;

macro_rules! function {
    ($($argument:ty),*) => { unsafe extern "C" fn($($argument),*) -> Code };
}

/// What every version has. A slot that may be null is an `Option`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Table {
    pub name: *const c_char,
    pub init: Init,
    pub devices: function!(*mut c_int),
    pub get_properties: function!(c_int, *mut c_void),
    pub listen: Listen,
    pub connect: Connect,
    pub accept: Accept,
    pub reg_mr: RegMr,
    pub reg_mr_dma_buf: Option<function!(Opaque, *mut u8, usize, c_int, u64, c_int, *mut Opaque)>,
    pub dereg_mr: function!(Opaque, Opaque),
    pub isend: Isend,
    pub irecv: Irecv,
    pub iflush: Option<function!(Opaque, c_int, *mut *mut u8, *mut c_int, *mut Opaque, *mut Opaque)>,
    pub test: function!(Opaque, *mut c_int, *mut c_int),
    pub close_send: function!(Opaque),
    pub close_recv: function!(Opaque),
    pub close_listen: function!(Opaque),
    _get_device_mr: usize,
    /// From version 7.
    pub irecv_consumed: Option<function!(Opaque, c_int, Opaque)>,
    _make_virtual_device: usize,
    /// From version 11.
    pub finalize: Option<function!(Opaque)>,
}

// SAFETY: the name is constant.
unsafe impl Send for Table {}
// SAFETY: likewise.
unsafe impl Sync for Table {}

const SLOTS: usize = size_of::<Table>() / size_of::<usize>();

impl Table {
    /// Copies the slots that `version` has, and leaves the others null. The error names a slot that must not be.
    ///
    /// # Safety
    /// `symbol` is the table of that version.
    pub unsafe fn read(symbol: *const c_void, version: u32) -> Result<Self, &'static str> {
        const NEEDED: &str = "name init devices getProperties listen connect accept regMr - deregMr isend irecv - test \
            closeSend closeRecv closeListen";
        let mut slots = [ptr::null::<c_void>(); SLOTS];
        // SAFETY: the table has that many slots.
        unsafe { slots.as_mut_ptr().copy_from(symbol.cast(), slots_in(version)) };
        match NEEDED.split(' ').zip(slots).find(|(name, slot)| *name != "-" && slot.is_null()) {
            Some((name, _)) => Err(name),
            // SAFETY: every slot whose type cannot be null is not.
            None => Ok(unsafe { std::mem::transmute::<[*const c_void; SLOTS], Self>(slots) }),
        }
    }
}

fn slots_in(version: u32) -> usize {
    match version {
        ..7 => 17,
        7..9 => 19,
        9..11 => 20,
        11.. => SLOTS,
    }
}

#[derive(Clone, Copy)]
#[repr(C)]
pub union Init {
    pub v6: function!(Logger),
    pub v10: function!(Logger, Profiler),
    pub v11: function!(*mut Opaque, u64, *mut Config, Logger, Profiler),
}

#[derive(Clone, Copy)]
#[repr(C)]
pub union Listen {
    pub v6: function!(c_int, *mut Address, *mut Opaque),
    pub v11: function!(Opaque, c_int, *mut Address, *mut Opaque),
}

/// From version 7 the last argument leads to a null, which declines to have kernels drive the connection.
#[derive(Clone, Copy)]
#[repr(C)]
pub union Connect {
    pub v6: function!(c_int, *mut Address, *mut Opaque),
    pub v7: function!(c_int, *mut Address, *mut Opaque, *mut Opaque),
    pub v10: function!(c_int, *mut Config, *mut Address, *mut Opaque, *mut Opaque),
    pub v11: function!(Opaque, c_int, *mut Address, *mut Opaque, *mut Opaque),
}

#[derive(Clone, Copy)]
#[repr(C)]
pub union Accept {
    pub v6: function!(Opaque, *mut Opaque),
    pub v7: function!(Opaque, *mut Opaque, *mut Opaque),
}

#[derive(Clone, Copy)]
#[repr(C)]
pub union RegMr {
    pub v6: function!(Opaque, *mut u8, c_int, c_int, *mut Opaque),
    pub v8: function!(Opaque, *mut u8, usize, c_int, *mut Opaque),
}

/// Version 10 adds the profiler's handle, before the request.
#[derive(Clone, Copy)]
#[repr(C)]
pub union Isend {
    pub v6: function!(Opaque, *mut u8, c_int, c_int, Opaque, *mut Opaque),
    pub v9: function!(Opaque, *mut u8, usize, c_int, Opaque, *mut Opaque),
    pub v10: function!(Opaque, *mut u8, usize, c_int, Opaque, Opaque, *mut Opaque),
}

/// As [`Isend`], with a count and arrays.
#[derive(Clone, Copy)]
#[repr(C)]
pub union Irecv {
    pub v6: function!(Opaque, c_int, *mut *mut u8, *mut c_int, *mut c_int, *mut Opaque, *mut Opaque),
    pub v9: function!(Opaque, c_int, *mut *mut u8, *mut usize, *mut c_int, *mut Opaque, *mut Opaque),
    pub v10: function!(Opaque, c_int, *mut *mut u8, *mut usize, *mut c_int, *mut Opaque, *mut Opaque, *mut Opaque),
}

/// A device's properties. Later versions have added flags in the middle, and a list of the devices fused in this one.
/// An earlier version fills only the start.
#[repr(C)]
pub struct Properties<const FLAGS: usize, const FUSED: usize> {
    pub name: *const c_char,
    pub pci_path: *const c_char,
    _guid: u64,
    pub memory_kinds: c_int,
    _flags: [c_int; FLAGS],
    pub megabits_per_s: c_int,
    _port_latency_and_limits: [c_int; 4],
    /// From version 7: other than 0 if NCCL's kernels must take part.
    pub offload: c_int,
    _offload_version: c_int,
    _fused: [c_int; FUSED],
    /// From version 9.
    pub max_send_bytes: usize,
    _rest: [usize; 2],
}

pub type PropertiesV6 = Properties<0, 0>;
pub type PropertiesV8 = Properties<1, 0>;
pub type PropertiesV9 = Properties<2, 5>;
pub type PropertiesV12 = Properties<2, 9>;

/// The figures were measured with `sizeof` and `offsetof` on the headers of NCCL 2.30.7, on x86-64.
#[cfg(test)]
mod tests {
    use std::mem::offset_of;

    use super::*;

    #[test]
    fn the_tables_are_nccls() {
        macro_rules! offsets {
            ($($slot:ident: $offset:literal),+) => { $(assert_eq!(offset_of!(Table, $slot), $offset);)+ };
        }
        offsets!(name: 0, init: 8, devices: 16, get_properties: 24, listen: 32, connect: 40, accept: 48, reg_mr: 56);
        offsets!(reg_mr_dma_buf: 64, dereg_mr: 72, isend: 80, irecv: 88, iflush: 96, test: 104, close_send: 112);
        offsets!(close_recv: 120, close_listen: 128, irecv_consumed: 144, finalize: 160);
        for (version, size) in VERSIONS.zip([136, 152, 152, 160, 160, 176, 176]) {
            assert_eq!(8 * slots_in(version), size.min(size_of::<Table>()), "version {version}");
        }
    }

    #[test]
    fn the_properties_are_nccls() {
        fn check<const FLAGS: usize, const FUSED: usize>(
            _: Option<Properties<FLAGS, FUSED>>,
            [size, speed, offload]: [usize; 3],
            max_send_bytes: Option<usize>,
        ) {
            macro_rules! at {
                ($field:ident) => { offset_of!(Properties<FLAGS, FUSED>, $field) };
            }
            assert!(size_of::<Properties<FLAGS, FUSED>>() >= size);
            assert_eq!([at!(name), at!(pci_path), at!(memory_kinds)], [0, 8, 24]);
            assert_eq!([at!(megabits_per_s), at!(offload)], [speed, offload]);
            assert!(max_send_bytes.is_none_or(|offset| offset == at!(max_send_bytes)));
        }
        // Each size is that of the last version with the layout.
        check(None::<PropertiesV6>, [56, 28, 48], None);
        check(None::<PropertiesV8>, [64, 32, 52], None);
        check(None::<PropertiesV9>, [112, 36, 56], Some(88));
        check(None::<PropertiesV12>, [128, 36, 56], Some(104));
    }
}
