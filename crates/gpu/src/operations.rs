//! Waits and writes in a stream.
//!
//! CUDA's use no compute unit. HIP's are a kernel each, compare without a sign, and run at once in a stream that is
//! capturing. So on AMD's GPUs one thread of a kernel of ours does a whole batch, by CUDA's rules.

use std::ffi::c_int;

use oxccl_core::{Result, StreamHandle};

use crate::driver::table::{self, Address, MemOp};
use crate::driver::{Vendor, cuda};
use crate::kernels::{Kernel, Kernels};
use crate::layout::{MAX_OPERATIONS, Operations};

impl Kernels {
    /// # Safety
    /// The context is current, `stream` is alive, and the words stay in place until it has passed them.
    pub unsafe fn operate(&self, stream: StreamHandle, operations: &mut [MemOp]) -> Result<()> {
        const MOST_IN_A_BATCH: usize = 255;
        let driver = self.gpu.driver;
        // SAFETY: the caller's promise, and the driver copies each list.
        unsafe {
            match driver.vendor() {
                Vendor::Nvidia => operations.chunks_mut(MOST_IN_A_BATCH).try_for_each(|batch| {
                    cuda!(driver, cuStreamBatchMemOp_v2(stream, batch.len() as u32, batch.as_mut_ptr(), 0))
                }),
                Vendor::Amd => operations
                    .chunks(MAX_OPERATIONS)
                    .try_for_each(|batch| self.launch(Kernel::Operate, (1, 1), &Operations::of(batch), stream)),
            }
        }
    }
}

impl Operations {
    fn of(batch: &[MemOp]) -> Self {
        let mut list = Self { count: batch.len() as u64, addresses: [0; _], values: [0; _], kinds: [0; _] };
        for (nth, it) in batch.iter().enumerate() {
            (list.addresses[nth], list.values[nth], list.kinds[nth]) = (it.address, it.value, it.operation as u32);
        }
        list
    }
}

impl MemOp {
    /// Holds the stream until the word has reached `value`.
    pub(crate) fn wait(address: Address, value: u32) -> Self {
        Self { flags: table::WAIT_VALUE_GEQ, ..Self::new(table::MEM_OP_WAIT_VALUE_32, address, value.into()) }
    }

    pub(crate) fn wait_64(address: Address, value: u64) -> Self {
        Self { flags: table::WAIT_VALUE_GEQ, ..Self::new(table::MEM_OP_WAIT_VALUE_64, address, value) }
    }

    /// Writes the word once all the stream's earlier work is visible.
    pub(crate) fn write(address: Address, value: u32) -> Self {
        Self::new(table::MEM_OP_WRITE_VALUE_32, address, value.into())
    }

    pub(crate) fn write_64(address: Address, value: u64) -> Self {
        Self::new(table::MEM_OP_WRITE_VALUE_64, address, value)
    }

    fn new(operation: c_int, address: Address, value: u64) -> Self {
        Self { operation, address, value, flags: 0, reserved: [0; 2] }
    }
}
