//! The kernel that does the proxy's tasks while no application's kernel does, and the thread that launches it.

use std::sync::mpsc::{self, Receiver, RecvTimeoutError, SyncSender};
use std::thread;
use std::time::Duration;

use oxccl_core::{Error, Health, Result, Settings, error};

use super::layout::Handle;
use crate::Stream;
use crate::kernels::{Kernel, Kernels};
use crate::memory::{Allocation, Registered};

/// Small blocks find room beside other kernels, and this many fill PCIe.
const BLOCKS: usize = 16;
const THREADS: usize = 128;
const LOOK_EVERY: Duration = Duration::from_micros(50);
/// Freeing waits for all the context's kernels, which may take any time.
const FREE_PATIENCE: Duration = Duration::from_millis(300);

/// Its thread may block in the driver for any time, so nothing waits for that. It holds GIN's memory, which it frees
/// once this is dropped and no kernel runs.
#[derive(Debug)]
pub struct Porter {
    summons: SyncSender<()>,
    failure: Receiver<Error>,
}

impl Porter {
    /// The context must be current.
    pub(super) fn start(
        stream: Stream,
        handle: Handle,
        memory: (Allocation, Registered),
        (settings, health): (&Settings, &Health),
    ) -> Result<Self> {
        let kernels = Kernels::of(stream.gpu, settings)?;
        kernels.load_gin(settings)?;
        let (has_run, first_run) = mpsc::channel();
        let ((summons, summoned), (report, failure)) = (mpsc::sync_channel(1), mpsc::channel());
        oxccl_core::spawn("oxccl-porter", move || {
            let _ = has_run.send(run(kernels, &stream, handle));
            for () in summoned {
                let _ = run(kernels, &stream, handle).map_err(|error| report.send(error));
            }
            drop((stream, memory));
        })?;
        // A first launch may have to wait for other kernels, to make room for its stacks.
        loop {
            match first_run.recv_timeout(Duration::from_millis(10)) {
                Ok(outcome) => return outcome.map(|()| Self { summons, failure }),
                Err(RecvTimeoutError::Timeout) => health.check()?,
                Err(RecvTimeoutError::Disconnected) => return Err(error!(Internal, "the porter's thread panicked")),
            }
        }
    }

    /// Has it run once more, soon if it can. An error is that of an earlier run.
    pub fn summon(&self) -> Result<()> {
        let _ = self.summons.try_send(());
        self.failure.try_recv().map_or(Ok(()), Err)
    }

    /// Drops it, and waits a moment for the memory to be freed.
    pub fn dismiss(self) {
        drop(self.summons);
        while self.failure.recv_timeout(FREE_PATIENCE).is_ok() {}
    }
}

/// Only one is launched at a time: a second would wait for the first, in a hardware queue that others may share.
fn run(kernels: &Kernels, stream: &Stream, handle: Handle) -> Result<()> {
    let _context = stream.gpu.enter_relaxed()?;
    let grid = (BLOCKS.min(kernels.multiprocessors.div_ceil(2)), THREADS.min(kernels.threads_per_block));
    // SAFETY: the stream is ours, and the memory is freed only after the wait below.
    unsafe { kernels.launch(Kernel::Porter, grid, &handle, stream.as_raw())? };
    while !stream.is_idle()? {
        thread::sleep(LOOK_EVERY);
    }
    Ok(())
}
