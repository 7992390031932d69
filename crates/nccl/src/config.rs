//! `ncclConfig_t`, from a caller built against any version of the header.

use std::ffi::{c_int, c_uint};
use std::mem::offset_of;

use oxccl::Result;
use oxccl_core::ensure;

/// The start of the struct. The rest tunes mechanisms of NCCL's, and is ignored.
#[repr(C)]
pub struct RawConfig {
    size: usize,
    magic: c_uint,
    version: c_uint,
    blocking: c_int,
}

const MAGIC: c_uint = 0xcafe_beef;
const UNSET: c_int = c_int::MIN;
const BLOCKING_SINCE: c_uint = 21400;

/// Refuses a config that is not initialised or makes no sense. A field counts only if the caller's size covers it and
/// the caller's version has it: in an older struct the same bytes may be padding.
///
/// # Safety
/// `config` is null, or starts with the number of its bytes that can be read.
pub unsafe fn check(config: *const RawConfig) -> Result<()> {
    if config.is_null() {
        return Ok(());
    }
    // SAFETY: the caller's promise; each field is read only if the size covers it.
    let blocking = unsafe {
        let (size, header) = ((*config).size, offset_of!(RawConfig, blocking));
        ensure!(
            size >= header && (*config).magic == MAGIC,
            InvalidArgument,
            "config was not set up with NCCL_CONFIG_INITIALIZER"
        );
        if size >= header + size_of::<c_int>() && (*config).version >= BLOCKING_SINCE {
            (*config).blocking
        } else {
            UNSET
        }
    };
    // Finishing before the return is one of the things that a non-blocking call may do, so 0 needs nothing more.
    ensure!(matches!(blocking, UNSET | 0 | 1), InvalidArgument, "config.blocking is {blocking}, not 0 or 1");
    Ok(())
}
