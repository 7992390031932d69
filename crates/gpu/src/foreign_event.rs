//! Events that belong to the caller.

use std::ffi::c_void;

use oxccl_core::{Result, StreamHandle};

use crate::Gpu;
use crate::driver::cuda;

impl Gpu {
    /// Records a `cudaEvent_t` at the present end of `stream`, which may be capturing.
    ///
    /// # Safety
    /// Both are alive, and belong to this GPU's context.
    #[doc(hidden)]
    pub unsafe fn record_raw_event(&self, event: *mut c_void, stream: StreamHandle) -> Result<()> {
        let _context = self.enter()?;
        // SAFETY: the caller's promise.
        unsafe { cuda!(self.driver, cuEventRecord(event, stream)) }
    }
}
