//! What the driver knows about an address.

use std::cell::RefCell;
use std::ffi::c_int;
use std::ops::Range;
use std::time::{Duration, Instant};

use oxccl_core::Result;

use crate::Gpu;
use crate::driver::cuda;
use crate::driver::table::{self, Address};

/// Long enough for a burst of calls, and too short for freed device addresses to come back as pageable memory unseen.
const REMEMBER_FOR: Duration = Duration::from_millis(10);

/// A device allocation, and when the driver confirmed it.
type Sighting = (Range<Address>, Instant);

thread_local! {
    /// The device allocations that this thread used last, the newest first.
    static RECENT: RefCell<[Option<Sighting>; 2]> = const { RefCell::new([None, None]) };
}

impl Gpu {
    /// Whether kernels can reach `address`, because it is device, pinned or managed memory.
    #[doc(hidden)]
    pub fn knows(&self, address: Address) -> Result<bool> {
        self.memory_type(address).map(|kind| kind.is_some())
    }

    /// As [`Self::knows`], where "no" is only ever the caller's mistake. It may trust a recent answer, because threads
    /// that ask at the same moment queue for a lock in the driver, which costs more than their launches.
    #[doc(hidden)]
    #[inline]
    pub fn knows_or_knew(&self, address: Address) -> Result<bool> {
        let holds = |(range, when): &Sighting| range.contains(&address) && when.elapsed() < REMEMBER_FOR;
        if RECENT.with_borrow(|recent| recent.iter().flatten().any(holds)) {
            return Ok(true);
        }
        let kind = self.memory_type(address)?;
        if kind == Some(table::MEMORY_TYPE_DEVICE)
            && let Ok(range) = self.allocation_around(address)
        {
            RECENT.with_borrow_mut(|recent| *recent = [Some((range, Instant::now())), recent[0].take()]);
        }
        Ok(kind.is_some())
    }

    /// The device allocation that holds `address`.
    pub(crate) fn allocation_around(&self, address: Address) -> Result<Range<Address>> {
        let _context = self.enter()?;
        let (mut start, mut bytes) = (0, 0);
        // SAFETY: the driver only looks the address up, and the pointers are to live locals.
        unsafe { cuda!(self.driver, cuMemGetAddressRange_v2(&mut start, &mut bytes, address))? };
        Ok(start..start + bytes as u64)
    }

    pub(crate) fn memory_type(&self, address: Address) -> Result<Option<u32>> {
        self.pointer_attribute(table::POINTER_MEMORY_TYPE, address)
    }

    /// An attribute of at most 32 bits, or `None` for pageable memory.
    pub(crate) fn pointer_attribute(&self, attribute: c_int, address: Address) -> Result<Option<u32>> {
        let (_context, mut value) = (self.enter()?, 0u32);
        // SAFETY: the driver only looks the address up, and writes at most an unsigned int.
        match unsafe { (self.driver.cuPointerGetAttribute)((&raw mut value).cast(), attribute, address) } {
            0 => Ok(Some(value)),
            table::ERROR_INVALID_VALUE => Ok(None),
            status => Err(self.driver.error("cuPointerGetAttribute", status)),
        }
    }
}
